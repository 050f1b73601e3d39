"""How a stage lies on the mesh: its cuts, its rounds, and the arrays of a PE."""

import enum
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tcompiler.ir.expr import Access, Apply, walk
from tcompiler.lazy import lazy
from tcompiler.planner.mesh.entries import Entries
from tcompiler.planner.mesh.partition import AXES, Jagged, Partition, Parts, X, Y, jagged
from tcompiler.planner.mesh.presence import Presence
from tcompiler.planner.mesh.stage import Stage
from tcompiler.records import record

# The list of entries is one dimension of a stage, and each dense index is another.
ENTRIES = "#"
# The `level` of what no later call copies again, and of what each call copies once.
LASTING, EACH_CALL = -2, -1


class Order(enum.Enum):
    """How a PE goes through its entries. Only the first needs each one's row of the result."""

    LISTED = ""
    RUNS = ", by rows of the result"
    # The first entry of each row, then the second, and so on, with the longest rows first.
    DIAGONALS = ", as descriptor operations on jagged diagonals"


@record
class Choice:
    """A point in the search.

    `cuts` names the dimensions that lie along x and y. `broadcast` gives, for each operand, the
    axes along which the fabric may spread it. `inner` is the innermost of the dense loops.
    """

    strategy: str
    cuts: tuple[str | None, str | None]
    size: tuple[int, int]
    broadcast: tuple[int, ...]
    lane: str | None = None
    inner: str | None = None
    order: Order = Order.LISTED


class Kind(enum.Enum):
    VALUES = "elements of a tensor"
    PLACES = "for each entry, where its row starts among those elements"
    FLAGS = "for each entry, whether a part of the expression is present"
    STARTS = "the first entry of each row of the result, and the end of the last"
    LENGTHS = "how many rows of the result have a first entry, a second, and so on"
    COUNT = "how much of a dimension this PE has"


Subject = Access | Presence | str


class Piece(NamedTuple):
    """An array on each PE: of float32 for `VALUES`, and otherwise of 16-bit integers.

    It has `shape` along the dimensions `dims`, and is the same along the mesh axes `shared`.
    It changes when the round of dimension number `level` does, or that of an earlier one.
    """

    kind: Kind
    of: Subject
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    shared: int
    level: int = EACH_CALL

    @property
    def words(self) -> int:
        return math.prod(self.shape) if self.kind is Kind.VALUES else (self.shape[0] + 1) // 2


@record
class Grid:
    """A choice with its rounds settled. `parts` is in the order in which rounds are nested."""

    stage: Stage
    entries: Entries
    choice: Choice
    size: tuple[int, int]
    parts: Mapping[str, Parts]
    # Each PE holds every cell of the result, whether or not an entry reaches it.
    whole: bool = False

    @property
    def rounds(self) -> int:
        return math.prod(parts.rounds for parts in self.parts.values())

    @lazy
    def tiles(self) -> dict[str, int]:
        return {i: -(-self.stage.extents[i] // self.parts[i].count) for i in self.stage.dense}

    @lazy
    def loops(self) -> tuple[str, ...]:
        """The dense indices from the outermost, with the result's outside the sums."""
        last = (self.choice.inner, self.choice.lane)
        return tuple(sorted(self.stage.dense, key=lambda i: (i == last[1], i == last[0])))

    def dims_of(self, access: Access) -> tuple[str, ...]:
        return (ENTRIES,) * self.stage.is_keyed(access) + (
            *filter(access.free.__contains__, self.loops),
        )

    def axes_without(self, dims: tuple[str, ...]) -> int:
        """The axes, of more than one PE, along which none of `dims` is cut."""
        along = zip(AXES, self.choice.cuts, self.size, strict=True)
        return sum(axis for axis, dim, pes in along if pes > 1 and dim not in dims)

    @lazy
    def shared(self) -> dict[Access, int]:
        """The axes along which each operand is broadcast, and the result is reduced."""
        stage = self.stage
        on_fabric = self.choice.strategy == "reduce" and stage.fold == "sum"
        wanted = zip(
            (*stage.reads, stage.target), (*self.choice.broadcast, (X | Y) * on_fabric), strict=True
        )
        # The PEs that share a table hold the rows of all their entries.
        return {
            a: axes & self.axes_without(self.dims_of(a)[self.is_table(a) :]) for a, axes in wanted
        }

    def is_table(self, access: Access) -> bool:
        return self.stage.is_keyed(access) and not self.stage.is_own(access)

    @lazy
    def tables(self) -> dict[Access, int]:
        return {access: axes for access, axes in self.shared.items() if self.is_table(access)}

    @lazy
    def order(self) -> Order:
        """The chosen one, if each PE's rows of the result are its own."""
        is_compact = self.tables.get(self.stage.target) == 0 and not self.whole
        return self.choice.order if is_compact else Order.LISTED

    @property
    def in_runs(self) -> bool:
        return self.order is Order.RUNS

    @property
    def in_diagonals(self) -> bool:
        return self.order is Order.DIAGONALS

    @lazy
    def key_cells(self) -> int:
        return math.prod(self.stage.shape[mode] for mode in self.stage.key_modes)


@record
class Layout:
    """`lasting` names the operands that cannot change between calls."""

    grid: Grid
    partition: Partition
    lasting: frozenset[str]

    @lazy
    def result(self) -> Piece:
        return self._values(self.grid.stage.target)

    @lazy
    def pieces(self) -> tuple[Piece, ...]:
        """The inputs. Those that are copied together lie together, with the most lasting first."""
        values = [self._values(access) for access in self.grid.stage.reads]
        regions = {piece.shared for piece in values if piece.dims}
        pieces = []
        for piece in (*self._structure(), *values):
            if piece.kind is not Kind.VALUES or not piece.dims:
                # A small array joins another's copy.
                free = self.grid.axes_without(piece.dims)
                joins = max((axes for axes in regions if not axes & ~free), default=free)
                piece = piece._replace(shared=joins)
            pieces.append(piece._replace(level=self._level(piece)))
        return tuple(sorted(pieces, key=lambda piece: (piece.shared, piece.level)))

    @lazy
    def regions(self) -> dict[int, tuple[Piece, ...]]:
        """The pieces of each host copy, by the axes along which the fabric then spreads them."""
        found = dict.fromkeys(piece.shared for piece in self.pieces)
        return {axes: tuple(p for p in self.pieces if p.shared == axes) for axes in found}

    @lazy
    def scratch_words(self) -> int:
        """Room for the lanes of each partial result."""
        grid, lane = self.grid, self.grid.choice.lane
        parts = {node for node in walk(grid.stage.body) if isinstance(node, Apply)}
        if grid.in_diagonals:
            gathered, computed = len(grid.tables) - 1, sum(bool(node.free) for node in parts)
            # The last operation writes over what was gathered.
            return self.partition.entries * (gathered + computed - bool(gathered and computed))
        return grid.tiles[lane] * sum(lane in node.free for node in parts) if lane else 0

    @property
    def diagonals(self) -> int:
        return min(self.partition.entries, self.grid.entries.longest_row)

    @lazy
    def jagged(self) -> Jagged | None:
        """Where the entries lie in diagonals, their order. They must be known."""
        if not self.grid.in_diagonals:
            return None
        assert self.partition.tables is not None
        return jagged(self.partition.tables[self.grid.stage.target], self.partition.loads[0])

    @lazy
    def words(self) -> int:
        return sum(piece.words for piece in (*self.pieces, self.result)) + self.scratch_words

    @lazy
    def counts(self) -> list[int]:
        """The most turns of each of a PE's loops, and about the most terms of one of its sums."""
        grid, (entries, rows) = self.grid, self.partition.loads
        counts = [self.partition.entries, *grid.tiles.values()]
        summed = [grid.tiles[index] for index in grid.stage.summed if index in grid.tiles]
        if grid.stage.fold == "sum" and summed:
            counts.append(math.prod(summed) * int((entries // rows.clip(1)).max()))
        return counts

    def block(self, axes: int) -> tuple[int, int]:
        """The PEs that the host copies to or from, of those that are the same along `axes`."""
        width, height = self.grid.size
        return 1 if axes & X else width, 1 if axes & Y else height

    def _values(self, access: Access) -> Piece:
        grid = self.grid
        rows = self.partition.rows.get(access, self.partition.entries)
        if grid.whole and access == grid.stage.target:
            rows = grid.key_cells
        dims = grid.dims_of(access)
        shape = tuple(rows if dim == ENTRIES else grid.tiles[dim] for dim in dims)
        return Piece(Kind.VALUES, access, dims, shape, grid.shared[access])

    def _structure(self) -> Iterator[Piece]:
        grid, stage = self.grid, self.grid.stage
        for index in stage.summed:
            if index in stage.dense and stage.extents[index] % grid.parts[index].count:
                yield Piece(Kind.COUNT, index, (index,), (1,), 0)
        if not stage.has_entries:
            return
        column = Piece(Kind.COUNT, ENTRIES, (ENTRIES,), (self.partition.entries,), 0)
        if grid.in_diagonals:
            yield column._replace(kind=Kind.LENGTHS, shape=(self.diagonals,))
        else:
            yield column._replace(shape=(1,))
        for access in grid.tables:
            if access != stage.target or grid.order is Order.LISTED:
                yield column._replace(kind=Kind.PLACES, of=access)
            elif grid.in_runs:
                yield column._replace(kind=Kind.STARTS, shape=(self.partition.rows[access] + 1,))
        yield from (column._replace(kind=Kind.FLAGS, of=presence) for presence in stage.flags)

    def _level(self, piece: Piece) -> int:
        changing = [
            level
            for level, (dim, parts) in enumerate(self.grid.parts.items())
            if dim in piece.dims and parts.rounds > 1
        ]
        of = piece.of
        lasts = piece.kind is not Kind.VALUES or (
            isinstance(of, Access) and of.name in self.lasting
        )
        return max(changing, default=LASTING if lasts else EACH_CALL)


def grid_for(stage: Stage, entries: Entries, choice: Choice, rounds: Mapping[str, int]) -> Grid:
    """The grid on as much of the chosen rectangle as has work in each round."""
    extents = {ENTRIES: entries.count} | {index: stage.extents[index] for index in stage.dense}
    size = [pes if dim else 1 for dim, pes in zip(choice.cuts, choice.size, strict=True)]
    parts = {}
    for dim, count in rounds.items():
        on_x, on_y = (cut == dim for cut in choice.cuts)
        wanted = -(-extents[dim] // count)
        if dim != ENTRIES:
            tile = -(-wanted // ((size[0] if on_x else 1) * (size[1] if on_y else 1)))
            wanted = -(-wanted // tile)
        if on_y:
            size[1] = min(size[1], wanted)
            wanted = -(-wanted // size[1])
        if on_x:
            size[0] = min(size[0], wanted)
        parts[dim] = Parts(count, size[1] if on_y else 1, size[0] if on_x else 1)
    return Grid(stage, entries, choice, (size[0], size[1]), parts)
