"""Lists of coordinates, and the joins and unions that find where a product or a sum is present."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from tcompiler.native.memory import Array, require
from tcompiler.records import record

_LARGEST_KEY = 1 << 62
# The host holds several arrays of this many bytes an entry while it partitions them.
_BYTES_A_COORDINATE = 32


@record
class Relation:
    """`count` points, with a column of coordinates for each of some indices."""

    count: int
    columns: Mapping[str, Array]

    def take(self, rows: Array) -> "Relation":
        return Relation(len(rows), {index: column[rows] for index, column in self.columns.items()})


def keys(columns: Sequence[Array], count: int) -> Array:
    """One number for each point, in the points' lexicographic order. It never overflows."""
    key, span = np.zeros(count, np.int64), 1
    for column in columns:
        size = int(column.max(initial=0)) + 1
        if span * size >= _LARGEST_KEY:
            key, column = (np.unique(part, return_inverse=True)[1] for part in (key, column))
            span, size = (int(part.max(initial=0)) + 1 for part in (key, column))
        key, span = key * size + column, span * size
    return key


def matches(
    left: Sequence[Array], right: Sequence[Array], counts: tuple[int, int]
) -> tuple[Array, Array]:
    """The rows, in each list of points, of every pair of equal ones."""
    both = keys([np.concatenate(pair) for pair in zip(left, right, strict=True)], sum(counts))
    sought, order = both[: counts[0]], np.argsort(both[counts[0] :], kind="stable")
    offered = both[counts[0] :][order]
    first = offered.searchsorted(sought, "left")
    lengths = offered.searchsorted(sought, "right") - first
    _require(total := int(lengths.sum()), len(left) + 2)
    skipped = np.repeat(first - (np.cumsum(lengths) - lengths), lengths)
    return np.repeat(np.arange(counts[0]), lengths), order[np.arange(total) + skipped]


def joined(a: Relation, b: Relation) -> Relation:
    if not a.columns and a.count == 1:
        return b
    common = [index for index in a.columns if index in b.columns]
    left, right = ([side.columns[index] for index in common] for side in (a, b))
    in_a, in_b = matches(left, right, (a.count, b.count))
    return Relation(len(in_a), {**a.take(in_a).columns, **b.take(in_b).columns})


def every_cell(indices: Iterable[str], extents: Mapping[str, int]) -> Relation:
    shape = {index: extents[index] for index in indices}
    _require(count := math.prod(shape.values()), len(shape))
    grid = np.indices(tuple(shape.values()) if count else [0] * len(shape))
    return Relation(count, dict(zip(shape, grid.reshape(len(shape), count), strict=True)))


def union(parts: Sequence[Relation], indices: Sequence[str]) -> Relation:
    """The distinct points of relations over the same indices, sorted."""
    columns = {i: np.concatenate([part.columns[i] for part in parts]) for i in indices}
    whole = Relation(sum(part.count for part in parts), columns)
    return whole.take(np.unique(keys([*columns.values()], whole.count), return_index=True)[1])


def _require(count: int, columns: int) -> None:
    require(count * columns * _BYTES_A_COORDINATE, f"listing {count:,} entries for the mesh")
