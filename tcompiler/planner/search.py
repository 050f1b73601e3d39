"""The search for the cheapest nest: over the lead operand's formats, loop orders and lanes."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator

from tcompiler.errors import InvalidValue
from tcompiler.ir.expr import Access, accesses, type_of
from tcompiler.ir.printing import show
from tcompiler.lazy import lazy
from tcompiler.planner import chains, joining, traffic
from tcompiler.planner.compiling import (
    counts_compiling,
    is_brief,
    joined_choices,
    share_of_compiling,
    with_compiling,
)
from tcompiler.planner.cost import Priced, price
from tcompiler.planner.cursors import can_merge, with_dense_levels
from tcompiler.planner.dense.choice import best_mapping, least_price
from tcompiler.planner.lanes import lane_widths
from tcompiler.planner.loop import MAX_LOOP_DEPTH
from tcompiler.planner.nest import draft
from tcompiler.planner.problem import Choice, Problem, Unit
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record, replace
from tcompiler.storage.formats import Format, Level, Tiling, csf

# The search prices at most this many nodes of expressions, and nests.
_BUDGET = 6_000
_MOST_NESTS = 200
_MOST_LEADS = 3
_MODES_TO_PERMUTE = 3
# A rival must be this much cheaper, so that estimates that are level leave things as they are.
_MARGIN = 0.98
# Measured gains from tiles are smaller than estimated, and the copy serves one mode alone.
_TILING_MARGIN = 0.8
# A mapping whose price is this many times its running is as quick to compile as any nest.
_COMPILING_OUTWEIGHS = 2
# A first nest within this factor of any mapping's price may well be refined to beat them all.
_NEAR_FLOOR = 3


@record
class Found:
    """The best nest, and the best price seen for each other format of its lead operand."""

    best: Priced
    rivals: dict[Format, Priced]
    nests_priced: int


def best_nest(problem: Problem, *, may_pack: bool = True) -> Found:
    if longer := joining.joined(problem):
        return _searched(longer, may_pack=False)
    found = _searched(chains.flattened(problem), may_pack)
    if folded := chains.folded(problem):
        with contextlib.suppress(InvalidValue):
            rival = _searched(chains.flattened(folded), may_pack)
            best = rival if _better(found.best, rival.best) is rival.best else found
            return replace(best, nests_priced=found.nests_priced + rival.nests_priced)
    return found


def _searched(problem: Problem, may_pack: bool) -> Found:
    """A part is searched to price it, again to use it, and again in each rival plan."""
    known, key = problem.setting.searched, (problem.identity(), may_pack)
    if key not in known:
        known[key] = _Search(problem, may_pack).run()
    found: Found = known[key]
    return replace(
        found, best=replace(found.best, draft=replace(found.best.draft, problem=problem))
    )


def _better(a: Priced | None, b: Priced | None) -> Priced | None:
    return b if a is None or (b is not None and b.total < a.total * _MARGIN) else a


class _Search:
    def __init__(self, problem: Problem, may_pack: bool) -> None:
        self.problem, self.may_pack = problem, may_pack
        self.widths = lane_widths(problem)
        self.priced: dict[Choice, Priced | None] = {}
        self.patience = min(max(_BUDGET // problem.expr.weight, 8), _MOST_NESTS)
        self.cheapest = math.inf
        self.counts_compiling = counts_compiling(problem)

    def run(self) -> Found:
        problem, best = self.problem, None
        joined = self.best_joined() if self.counts_compiling else None
        if joined and is_brief(joined):
            return Found(joined, {}, len(self.priced))
        floor = least_price(problem)
        if floor < math.inf and not joined:
            # Loops can factor a product that a mapping must multiply out.
            first = self.evaluate(start := self.start(None, None))
            best = self.refined(start) if first and first.total < _NEAR_FLOOR * floor else None
        mapped = None if best and best.total < floor else self.charged(best_mapping(problem))
        if mapped := _better(joined, mapped):
            self.cheapest = min(self.cheapest, mapped.total)
            if (
                problem.setting.lifetime
                and mapped.total > _COMPILING_OUTWEIGHS * mapped.cost.seconds
                and not (mapped.copies or best)
            ):
                return Found(mapped, {}, len(self.priced))
        leads = sorted(problem.sparse, key=lambda a: -traffic.tensor_bytes(problem.tensor(a)))
        if problem.destination.sparse:
            # A new pattern is listed in order only under an operand whose rows are the result's.
            leads.sort(key=lambda a: not self.selects_rows(a, problem.tensor(a).format))
        for lead in leads[:_MOST_LEADS]:
            best = self.best_format(lead, best)
        if best is None:
            # The usual start where all operands are dense.
            self.patience += len(self.priced)
            best = self.refined(self.start(None, None))
        best = _better(mapped, best)
        if best is None and (plain := self.start(None, None, frozenset())):
            # With the result's loops outermost and no lanes, only depth can make a nest illegal.
            results = problem.destination.target.free
            units = sorted(plain.units, key=lambda unit: unit[0] not in results)
            self.patience = len(self.priced) + _MOST_NESTS
            best = self.refined(replace(plain, units=tuple(units)))
        if best is None:
            raise InvalidValue(
                f"{show(problem.destination.target)} needs more than {MAX_LOOP_DEPTH} nested "
                "loops, which is the limit; split it into several statements"
            )
        rivals: dict[Format, Priced] = {}
        for choice, priced in self.priced.items():
            if priced and choice.lead and choice.lead == best.draft.choice.lead:
                format = priced.draft.formats[choice.lead]
                if format not in rivals or priced.total < rivals[format].total:
                    rivals[format] = priced
        return Found(best, rivals, len(self.priced))

    def best_joined(self) -> Priced | None:
        plain, best = self.start(None, None, frozenset()), None
        for choice in joined_choices(self.problem, plain.units) if plain else ():
            best = _better(best, self.evaluate(choice))
        return best

    def charged(self, priced: Priced | None) -> Priced | None:
        return with_compiling(priced) if priced and self.counts_compiling else priced

    def evaluate(self, choice: Choice | None) -> Priced | None:
        if choice is None:
            return None
        if choice not in self.priced and not self.exhausted():
            drafted = draft(self.problem, choice, self.widths)
            priced = self.charged(price(drafted, may_pack=self.may_pack) if drafted else None)
            if priced:
                self.cheapest = min(self.cheapest, priced.total)
                compiling = share_of_compiling(self.problem, priced.draft.nest)
                priced = replace(priced, total=priced.total + compiling) if compiling else priced
            self.priced[choice] = priced
        return self.priced.get(choice)

    def exhausted(self) -> bool:
        count = len(self.priced)
        return count >= self.patience or not self.problem.repays(self.cheapest, count or 1)

    def best_format(self, lead: Access, best: Priced | None) -> Priced | None:
        tensor = self.problem.tensor(lead)
        assert tensor.format is not None
        assert tensor.statistics is not None
        for held in tensor.walkable:
            best = _better(best, self.refined(self.start(lead, held)))
            if tensor.fixed and best and best.draft.formats[lead] == held:
                return best
        for order in self.orders(lead, tensor):
            if self.exhausted():
                break
            tree = csf(order, tensor.format.block)
            passes = traffic.passes_needed(tensor, tree)
            sorting = traffic.sorting(tensor.statistics.entries, len(order) + 1, passes)
            if best is None or best.total > sorting * 1e-9 / tensor.calls:
                best = _better(best, self.best_grouping(lead, tree))
        if best and best.draft.choice.lead == lead and not tensor.fixed:
            for tiled in self.tilings(best, tensor):
                if (priced := self.evaluate(tiled)) and priced.total < best.total * _TILING_MARGIN:
                    best = priced
        return best

    def orders(self, lead: Access, tensor: Tensor) -> list[tuple[int, ...]]:
        """Mode orders worth pricing: those at hand, and those with the result's modes first."""
        assert tensor.format is not None
        spine = tensor.varying_modes or ()
        held = [f.order[: len(spine)] for f in (tensor.format, *tensor.copies)]
        if tensor.fixed:
            return held[:1]
        results = self.problem.destination.target.free

        def group(mode: int) -> int:
            subscript = lead.subscripts[mode]
            return 0 if not isinstance(subscript, str) else 1 if subscript in results else 2

        found = [tuple(sorted(spine, key=group))]
        found.append(tuple(sorted(spine, key=lambda mode: (group(mode), tensor.shape[mode]))))
        found.append(tuple(sorted(spine, key=lambda mode: (group(mode), -tensor.shape[mode]))))
        if len(spine) <= _MODES_TO_PERMUTE:
            found += itertools.permutations(spine)
        return list(dict.fromkeys(order for order in held + found if set(order) == set(spine)))

    def best_grouping(self, lead: Access, tree: Format) -> Priced | None:
        """Start from a level a mode, and join neighbouring levels while that pays."""
        format = tree
        best = self.refined(self.start(lead, self.rooted(lead, format)))
        for depth in reversed(range(1, len(tree.spine))):
            above, level = format.levels[depth - 1 : depth + 1]
            joined = Level(above.modes + level.modes)
            trial = Format((*format.levels[: depth - 1], joined, *format.levels[depth + 1 :]))
            lanes = best.draft.choice.lanes if best else None
            priced = self.refined(self.start(lead, self.rooted(lead, trial), lanes), lanes is None)
            if best is None or (priced and priced.total <= best.total):
                best, format = priced, trial
        return best

    def selects_rows(self, lead: Access, format: Format | None) -> bool:
        assert format is not None
        return lead.subscripts[format.order[0]] in self.problem.destination.target.subscripts

    def rooted(self, lead: Access, format: Format) -> Format:
        """A dense root saves clearing a dense result, and listing the rows of a new pattern."""
        shares_pattern = self.problem.destination.sparse and len(self.problem.sparse) == 1
        if self.selects_rows(lead, format) and not shares_pattern:
            return with_dense_levels(format, self.problem.tensor(lead))
        return format

    def tilings(self, best: Priced, tensor: Tensor) -> Iterator[Choice]:
        """Tiles of a gathered mode whose dense operands outgrow a cache."""
        choice = best.draft.choice
        if choice.lead is None or choice.format is None or len(choice.format.spine) < 2:
            return
        root, *rest = choice.format.levels
        for mode in (mode for level in choice.format.spine[1:] for mode in level.modes):
            index = choice.lead.subscripts[mode]
            users = (a for a in self.problem.accesses if index in a.subscripts)
            dense = [t for a in users if (t := self.problem.tensor(a)).format is None]
            size = sum(map(traffic.tensor_bytes, dense))
            for cache in traffic.usable_caches(self.problem.setting.machine.processor)[1:]:
                if size > 2 * cache and (rows := int(tensor.shape[mode] * cache / size)):
                    tiling = Tiling(mode, rows.bit_length() - 1)
                    yield replace(choice, format=Format((Level(root.modes), *rest), tiling))

    def start(
        self, lead: Access | None, format: Format | None, lanes: frozenset[str] | None = None
    ) -> Choice | None:
        """The lead's levels in order, then the other sparse operands', then dense indices."""
        problem, units = self.problem, list[Unit]()
        placed: set[str] = set()

        def place(indices: Iterable[object]) -> None:
            for index in indices:
                if isinstance(index, str) and index not in placed:
                    placed.add(index)
                    units.append((index,))

        for level in format.spine if lead and format else ():
            assert lead is not None
            part = lead.along(level.modes)
            if len(level.modes) == 1:
                place(s for access in accesses(part) for s in access.subscripts)
            elif part.is_plain and placed.isdisjoint(part.free):
                placed |= part.free
                units.append(tuple(map(str, part.subscripts)))
            else:
                return None
        for access in problem.sparse:
            place(access.subscripts[mode] for mode in problem.tensor(access).varying_modes or ())
        sparse_units = len(units)
        place(index for index in problem.owners if problem.is_idle(index))
        place(sorted(problem.owners, key=lambda index: -self.strides.get(index, 0.0)))
        if lanes is None:
            # The index that the dense operands are most nearly contiguous in; one-panel ones first.
            eligible = [u[0] for u in reversed(units) if u[0] in self.widths]
            order = [index for unit in units for index in unit]
            outer = {i for chain in problem.chains for i in sorted(chain, key=order.index)[:-1]}
            eligible = [index for index in eligible if index not in outer]
            lanes = frozenset(
                sorted(eligible, key=lambda i: self.widths[i][-1] == 1)[:1]
                if lead
                else eligible[:1]
            )
        while len(units) > MAX_LOOP_DEPTH and self.join_dense(units, sparse_units, lanes):
            pass
        choice = Choice(tuple(units), lanes, lead, format)
        alike = lead is not None and any(a.free == lead.free for a in self.mergeable(choice))
        return replace(choice, merges=True) if alike else choice

    def mergeable(self, choice: Choice) -> list[Access]:
        """The operands that could be walked beside a level of several modes of the lead's."""
        lead, levels = choice.lead, choice.format.spine if choice.format else ()
        others = [access for access in self.problem.sparse if access != lead]
        flat = [lead.along(level.modes).subscripts for level in levels] if lead and others else []
        units = [unit for unit in choice.units if unit in flat]
        return [a for a in others if any(can_merge(self.problem, a, unit) for unit in units)]

    def join_dense(self, units: list[Unit], first: int, lanes: frozenset[str]) -> bool:
        """Make one loop of two dense ones, in a nest that would be too deep."""
        owners, results = self.problem.owners, self.problem.destination.target.free
        lanes = lanes.union(*self.problem.chains)
        for a, b in itertools.combinations(range(first, len(units)), 2):
            x, y = units[a][0], units[b][0]
            if owners[x] == owners[y] and (x in results) == (y in results) and not {x, y} & lanes:
                units[a] += units.pop(b)
                return True
        return False

    @lazy
    def strides(self) -> dict[str, float]:
        """For each index, the strides that it has in dense tensors, weighted by their sizes."""
        problem, destination = self.problem, self.problem.destination
        views = [(access, problem.tensor(access).strides) for access in problem.accesses]
        views.append((destination.target, destination.dense(type_of(problem.expr)).strides))
        total: dict[str, float] = {}
        for access, strides in views:
            size = max(map(abs, strides), default=0)
            for subscript, stride in zip(access.subscripts, strides, strict=False):
                if isinstance(subscript, str):
                    total[subscript] = total.get(subscript, 0.0) + size * float(abs(stride) - 1)
        return total

    def refined(self, choice: Choice | None, try_lanes: bool = True) -> Priced | None:
        """Change one thing at a time, for as long as that helps."""
        if choice is None:
            return None
        best, start = self.evaluate(choice), None
        while choice != start and not self.exhausted():
            start = choice
            for neighbour in self.neighbours(start, try_lanes or best is None):
                priced = self.evaluate(neighbour)
                if priced and _better(best, priced) is priced:
                    best, choice = priced, neighbour
        return best

    def neighbours(self, choice: Choice, try_lanes: bool) -> Iterator[Choice]:
        extents, results = self.problem.extents, self.problem.destination.target.free
        whole = {i for i in choice.lanes if self.widths[i] == (extents[i],)}
        if self.mergeable(choice):
            yield replace(choice, merges=not choice.merges)
        for index in self.widths if try_lanes else ():
            if index not in whole or extents[index] < 4 or self.priced.get(choice) is None:
                yield replace(choice, lanes=choice.lanes ^ {index})
            if index not in choice.lanes:
                yield replace(choice, lanes=frozenset({index}))
        modes = [m for level in choice.format.spine for m in level.modes] if choice.format else []
        walked = {choice.lead.subscripts[mode] for mode in modes} if choice.lead else set()
        for unit in choice.units:
            if self.problem.is_idle(unit[0]):
                continue
            if unit[0] not in walked and unit[0] not in whole & results:
                rest = tuple(other for other in choice.units if other != unit)
                for place in range(len(choice.units)):
                    yield replace(choice, units=(*rest[:place], unit, *rest[place:]))
