"""How a contraction is mapped to matrix products, as part of a plan."""

import math
from collections.abc import Iterable, Mapping

from tcompiler.ir.expr import Access, Apply, Expr, Reduce, type_of
from tcompiler.records import record
from tcompiler.storage.packing import packed_size

# Indices that are counted through as one, the last of them fastest.
Group = tuple[str, ...]


@record
class Axis:
    """How the cells of a group are counted, and cut into blocks and the panels of a tile.

    With a `run`, only so many coordinates of the last index are taken before the others move.
    That serves two tensors which are each contiguous along a different index of the group.
    """

    group: Group
    block: int
    panel: int = 1
    run: int = 0


@record
class Packing:
    """A factor's block is computed into panels, `chunk` steps of the depth at a time."""

    chunk: int
    in_lanes: bool


@record
class Ahead:
    """While a block is multiplied, the next one along `group` of this operand is asked for.

    One of every `across` cells of its side and of every `along` steps of the depth will do.
    """

    access: Access
    group: Group
    across: int
    along: int


@record
class Tiles:
    """A tile of sums stays in registers, within blocks that stay in caches.

    Every element is found through tables of offsets, so no strides are too awkward.
    """

    rows: Axis
    columns: Axis
    depth: Axis
    # A left factor without a packing is read in place.
    left: Packing | None
    right: Packing
    ahead: Ahead | None
    # Whether the next tile's rows of the left factor are asked for.
    asks_for_rows: bool
    # The steps along the depth for each line that is asked for.
    unroll: int
    # Whether what is done with a finished sum has a form in vector lanes.
    finishes_in_lanes: bool
    # The tile of the result that is asked for lies so many rows and columns on.
    result_ahead: tuple[int, int] | None
    # Tiles are written to memory past the caches.
    streams: bool = False


@record
class Blas:
    """One call for each cell of the batch, and of the leading `looped` indices of the depth."""

    looped: int
    # Whether each factor's unit stride is in its first group: the rows, or the right one's depth.
    transposed: tuple[bool, bool]


@record
class Contraction:
    """For each cell of `batch`, a `rows` by `depth` matrix times a `depth` by `columns` one.

    The factors are elementwise expressions. The indices of a chain take only ascending
    coordinates. They come last in the rows or the columns, or else one chain is all of both.
    """

    left: Expr
    right: Expr
    batch: Group
    rows: Group
    columns: Group
    depth: Group
    method: Tiles | Blas | None = None
    chains: tuple[Group, ...] = ()

    def chained(self, group: Group) -> Group:
        return tuple(index for index in group if any(index in chain for chain in self.chains))

    @property
    def has_stairs(self) -> bool:
        """Whether a row has only the columns whose coordinates are no greater than its own."""
        return any(chain[0] in self.columns and chain[-1] in self.rows for chain in self.chains)

    def cells(self, indices: Iterable[str], extents: Mapping[str, int]) -> int:
        rest, count = set(indices), 1
        for chain in self.chains:
            length = len(rest.intersection(chain))
            count *= packed_size(length, extents[chain[0]])
            rest.difference_update(chain)
        return count * math.prod(extents[index] for index in rest)

    @property
    def total(self) -> Reduce:
        """The sum, as it stands in the nest's body."""
        return Reduce("sum", self.depth, Apply("mul", (self.left, self.right), type_of(self.left)))
