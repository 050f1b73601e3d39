"""How a contraction is mapped to matrix products, as part of a plan."""

from dataclasses import dataclass

from tcompiler.ir.expr import Apply, Expr, Reduce, type_of

# Indices that are counted through as one, the last of them fastest.
Group = tuple[str, ...]


@dataclass(frozen=True)
class Tiles:
    """A `height` by `width` tile of sums stays in registers, within blocks that stay in caches.

    Every element is found through tables of offsets, so no strides are too awkward. A block of
    the right factor is packed; one of the left is if `packs_left`, and is otherwise read in place.
    """

    height: int
    width: int
    row_block: int
    column_block: int
    depth_block: int
    packs_left: bool
    # How much of the depth a packing loop takes at a time, before it moves across the block.
    left_chunk: int
    right_chunk: int
    # The steps along the depth for each line of the next tile's rows that is asked for.
    unroll: int
    # Whether the right factor, and what is done with a finished sum, have forms in vector lanes.
    packs_in_lanes: bool
    finishes_in_lanes: bool


@dataclass(frozen=True)
class Blas:
    """One call for each cell of the batch, and of the leading `looped` indices of the depth."""

    looped: int
    # Whether each factor's unit stride is in its first group: the rows, or the right one's depth.
    transposed: tuple[bool, bool]


@dataclass(frozen=True)
class Contraction:
    """For each cell of `batch`, a `rows` by `depth` matrix times a `depth` by `columns` one.

    The factors are elementwise expressions.
    """

    left: Expr
    right: Expr
    batch: Group
    rows: Group
    columns: Group
    depth: Group
    method: Tiles | Blas | None = None

    @property
    def total(self) -> Reduce:
        """The sum, as it stands in the nest's body."""
        return Reduce("sum", self.depth, Apply("mul", (self.left, self.right), type_of(self.left)))
