"""Choosing a stage's layout by its predicted cycles.

Each strategy descends from a plain first choice, one decision at a time, on estimates. The best
are then cut from the real entries and priced again.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import field

from tcompiler.errors import InvalidValue
from tcompiler.ir.expr import Access, Apply, Expr
from tcompiler.ir.rewrites import as_product
from tcompiler.planner.mesh.entries import Entries
from tcompiler.planner.mesh.layout import ENTRIES, Choice, Grid, Layout, Order, grid_for
from tcompiler.planner.mesh.partition import Parts, X, Y, estimated_partition, exact_partition
from tcompiler.planner.mesh.stage import Stage
from tcompiler.planner.mesh.strategies import STRATEGIES
from tcompiler.planner.tensors import written_name
from tcompiler.records import record, replace

# The operators that have an instruction over descriptors, with the language's meaning for NaN.
IN_LANES = frozenset({"add", "sub", "mul", "neg", "abs", "square"})

# The total cycles of a first call.
Price = Callable[[Layout], float]

# A strategy is cut from the real entries if its estimate is within this of the best.
_NEAR = 1.3
# A dense result may take this share of a PE; past it, only the rows that have entries are held.
_WHOLE_SHARE = 0.75
# A round of a summed index copies the whole result out again, so it must save more memory.
_SUMMED_ROUND = 0.5
_SWEEPS, _MOST_DIMENSIONS = 4, 6
# Of dense indices, in a PE. The host loops over any others, as rounds.
_MOST_LOOPS = 14
# A PE counts in 16 bits. Past as many terms, the host adds too, in double precision.
_MOST_COUNT = 32_767


@record
class Room:
    """What a stage may use. `lasting` names the operands that cannot change between calls."""

    mesh: tuple[int, int]
    words: int
    lasting: frozenset[str]


def best_layout(
    stage: Stage, entries: Entries, strategy: str, room: Room, price: Price
) -> tuple[Layout, dict[str, float]]:
    """The layout, and the cycles of each strategy that was tried."""
    strategies = STRATEGIES[::-1] if strategy == "auto" else (strategy,)
    if stage.fold == "prod" or (stage.fold is None and strategy == "auto"):
        # The host multiplies nothing, so a product's terms stay together.
        strategies = ("fibres",)
    search = _Search(stage, entries, room, price, all_pes=strategy != "auto")
    found = {name: layout for name in strategies if (layout := search.descend(name))}
    cycles = {name: price(layout) for name, layout in found.items()}
    if entries.listing:
        exact: dict[str, Layout] = {}
        for name in sorted(cycles, key=cycles.__getitem__):
            near = all(cycles[name] <= _NEAR * cycles[other] for other in exact)
            if near and (layout := search.cut(found[name])):
                exact[name], cycles[name] = layout, price(layout)
        found = exact
    if not found:
        name = written_name(stage.target.name)
        raise InvalidValue(
            f"each product of {name} must lie on one PE, and has more terms than a PE holds"
            if stage.fold == "prod"
            else f"{name} reads too many tensors for one PE; compute some of its parts first"
        )
    return found[min(found, key=cycles.__getitem__)], cycles


def lane_indices(stage: Stage) -> list[str]:
    """The dense indices along which the whole body can run as descriptor operations."""
    return [i for i in stage.dense if stage.extents[i] > 1 and _runs_in_lanes(stage, {i})]


def _runs_in_lanes(stage: Stage, indices: set[str]) -> bool:
    """Whether all the work that varies with these indices has descriptor operations."""

    def runs(expr: Expr) -> bool:
        if indices.isdisjoint(expr.free) or isinstance(expr, Access):
            return True
        plain = isinstance(expr, Apply) and expr.op in IN_LANES and expr not in stage.guards
        return plain and all(map(runs, expr.children))

    if stage.fold not in (None, "sum") or indices.isdisjoint(stage.body.free):
        return False
    factors = as_product(stage.body).factors if stage.fold else [(stage.body, False)]
    return all(indices.isdisjoint(f.free) if divides else runs(f) for f, divides in factors)


def _orders(stage: Stage) -> list[Order]:
    """Entries can be lanes in a plain sum, where all that an entry settles varies with it."""
    plain = stage.fold == "sum" and not (stage.dense or stage.guards)
    plain = plain and all(stage.is_keyed(access) == bool(access.free) for access in stage.reads)
    return [*Order] if plain and _runs_in_lanes(stage, {*stage.spine}) else [*Order][:2]


@record(frozen=False)
class _Search:
    stage: Stage
    entries: Entries
    room: Room
    price: Price
    # A strategy that is asked for by name takes the whole mesh, if it has work for it.
    all_pes: bool
    _priced: dict[Choice, tuple[float, Layout | None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        stage = self.stage
        self.extents = {ENTRIES: self.entries.count} if stage.has_entries else {}
        self.extents |= {index: stage.extents[index] for index in stage.dense}
        self.lanes, self.orders = lane_indices(stage), _orders(stage)
        self.least_rounds = dict.fromkeys(self.extents, 1)
        loops = sorted(
            stage.dense, key=lambda index: (self._stays_whole(index), self.extents[index])
        )
        for index in loops[:-_MOST_LOOPS]:
            self.least_rounds[index] = 1 if self._stays_whole(index) else self.extents[index]

    def descend(self, strategy: str) -> Layout | None:
        dims = self._cuttable(strategy)
        first, second = (*dims, None, None)[:2]
        kept = [index for index in self.lanes if index not in self.stage.summed]
        choice = Choice(
            strategy,
            (first, first) if first == ENTRIES else (second or first, first),
            self.room.mesh,
            (X | Y,) * len(self.stage.reads),
            lane=kept[-1] if kept else None,
        )
        moves = (self._spreading, self._cutting, self._sizing, self._nesting)
        for _ in range(_SWEEPS):
            before = choice
            for move in moves:
                choice = min((choice, *move(choice)), key=lambda c: self._tried(c)[0])
            if choice == before:
                break
        return self._tried(choice)[1]

    def cut(self, estimated: Layout) -> Layout | None:
        """The same choice on the real entries, with more rounds if they need them."""
        choice, rounds = estimated.grid.choice, _rounds_of(estimated.grid)
        longest = 0
        if choice.strategy == "fibres":
            # Half of what a PE would hold, so that a row and an even share both fit.
            density = estimated.partition.entries / estimated.words
            longest = max(int(min(self.room.words * density, _MOST_COUNT) / 2), 1)
            longest = self.entries.count if self.stage.fold == "prod" else longest
        while True:
            grid = self._grid(choice, rounds)
            parts = grid.parts[ENTRIES]
            partition = exact_partition(self.stage, self.entries, parts, grid.tables, longest)
            layout = Layout(grid, partition, self.room.lasting)
            if (fullness := self._fullness(layout)) <= 1:
                return layout
            if grid.in_diagonals and grid.rounds == 1:
                choice = replace(choice, order=Order.RUNS)
                continue
            if not (more := self._more_rounds(self._estimated(choice, rounds), fullness)):
                return None
            rounds, longest = more, longest if self.stage.fold == "prod" else longest * 3 // 4

    def _cuttable(self, strategy: str) -> list[str]:
        """The dimensions that may lie along the mesh, the entries and then the longest first."""
        dims = [dim for dim, extent in self.extents.items() if extent > 1]
        if strategy == "fibres":
            dims = [dim for dim in dims if not self._is_summed(dim)]
        return sorted(dims, key=lambda d: (d != ENTRIES, -self.extents[d]))[:_MOST_DIMENSIONS]

    def _is_summed(self, dim: str) -> bool:
        return not self.stage.key_modes if dim == ENTRIES else dim in self.stage.summed

    def _stays_whole(self, dim: str) -> bool:
        return self.stage.fold == "prod" and self._is_summed(dim)

    def _spreading(self, choice: Choice) -> Iterator[Choice]:
        count = len(choice.broadcast)
        for axes in (0, X, Y, X | Y):
            yield replace(choice, broadcast=(axes,) * count)
            for n in range(count if 1 < count <= _MOST_DIMENSIONS else 0):
                changed = (*choice.broadcast[:n], axes, *choice.broadcast[n + 1 :])
                yield replace(choice, broadcast=changed)

    def _cutting(self, choice: Choice) -> Iterator[Choice]:
        dims = self._cuttable(choice.strategy)
        if self.all_pes and ENTRIES in dims and self.entries.count >= math.prod(self.room.mesh):
            return
        for x, y in itertools.product(dims, repeat=2):
            yield replace(choice, cuts=(x, y))

    def _sizing(self, choice: Choice) -> Iterator[Choice]:
        if self.all_pes:
            return
        (width, height), (widths, heights) = choice.size, map(_halvings, self.room.mesh)
        sizes = [*((w, height) for w in widths), *((width, h) for h in heights)]
        for size in (*sizes, *zip(widths, heights, strict=False)):
            yield replace(choice, size=size)

    def _nesting(self, choice: Choice) -> Iterator[Choice]:
        yield from (replace(choice, order=order) for order in self.orders)
        inner = self.stage.dense[-_MOST_DIMENSIONS:] if len(self.stage.dense) > 1 else ()
        yield from (replace(choice, inner=index) for index in inner)
        yield from (replace(choice, lane=i) for i in (None, *self.lanes[-_MOST_DIMENSIONS:]))

    def _tried(self, choice: Choice) -> tuple[float, Layout | None]:
        if choice not in self._priced:
            layout = self._fitted(choice)
            if layout and self._evicts(layout):
                layout = None
            self._priced[choice] = math.inf if layout is None else self.price(layout), layout
        return self._priced[choice]

    def _evicts(self, layout: Layout) -> bool:
        """Whether it is only for the memory of its diagonals that a tensor would not stay."""
        grid, lasting = layout.grid, self.room.lasting.intersection(self.stage.tensors)
        if not (lasting and grid.in_diagonals and grid.rounds > 1):
            return False
        in_runs = self._tried(replace(grid.choice, order=Order.RUNS))[1]
        return in_runs is not None and in_runs.grid.rounds == 1

    def _fitted(self, choice: Choice) -> Layout | None:
        """The choice with about the fewest rounds that fit in a PE."""
        layout = self._estimated(choice, self.least_rounds)
        while (fullness := self._fullness(layout)) > 1:
            if not (rounds := self._more_rounds(layout, fullness)):
                return None
            layout = self._estimated(choice, rounds)
        return layout

    def _fullness(self, layout: Layout) -> float:
        """Above one, the layout outgrows a PE's memory or its counters."""
        too_many = sum(count for count in layout.counts if count > _MOST_COUNT)
        return max(layout.words / self.room.words, too_many / _MOST_COUNT)

    def _more_rounds(self, layout: Layout, excess: float) -> dict[str, int] | None:
        """More rounds of the dimension that frees most room, for a layout that is this full."""
        rounds = _rounds_of(layout.grid)
        # Far from fitting, longer steps keep a plan for a vast tensor quick.
        factor = max(min(excess, 2), excess**0.25) * 1.01
        options = []
        for dim, count in rounds.items():
            if count < self.extents[dim] and not self._stays_whole(dim):
                more = rounds | {dim: min(math.ceil(count * factor), self.extents[dim])}
                options.append((dim, more, _SUMMED_ROUND if self._is_summed(dim) else 1.0))
        if len(options) < 2:
            return options[0][1] if options else None

        def worth(dim: str, weight: float) -> tuple[float, float]:
            doubled = rounds | {dim: min(2 * rounds[dim], self.extents[dim])}
            smaller = self._estimated(layout.grid.choice, doubled)
            saved = self._fullness(layout) - self._fullness(smaller)
            return saved * weight, self.extents[dim] / rounds[dim]

        return max(options, key=lambda option: worth(option[0], option[2]))[1]

    def _grid(self, choice: Choice, rounds: Mapping[str, int]) -> Grid:
        grid, target = grid_for(self.stage, self.entries, choice, rounds), self.stage.target
        if choice.strategy != "reduce" or not grid.tables.get(target):
            return grid
        fits = math.prod(self.stage.shape) <= _WHOLE_SHARE * self.room.words
        return replace(grid, whole=True) if fits else grid

    def _estimated(self, choice: Choice, rounds: Mapping[str, int]) -> Layout:
        grid = self._grid(choice, rounds)
        parts = grid.parts.get(ENTRIES, Parts())
        row = self.entries.count / max(self.entries.rows.get(self.stage.target, 1), 1)
        together = choice.strategy == "fibres" and row < self.room.words / 8
        partition = estimated_partition(self.stage, self.entries, parts, grid.tables, together)
        return Layout(grid, partition, self.room.lasting)


def _rounds_of(grid: Grid) -> dict[str, int]:
    return {dim: parts.rounds for dim, parts in grid.parts.items()}


def _halvings(count: int) -> list[int]:
    return [count, *_halvings((count + 1) // 2)] if count > 1 else [1]
