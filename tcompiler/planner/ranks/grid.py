"""Processor grids: which box of an index space, or of a tensor, each rank has."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from tcompiler.lazy import lazy
from tcompiler.native.memory import Array
from tcompiler.records import record

Box = tuple[slice, ...]

# A block is shared out by rows unless that leaves some rank this much more than its due.
_UNEVEN = 1.05


def prime_factors(number: int) -> list[int]:
    """From the largest down."""
    found, divisor = [], 2
    while divisor * divisor <= number:
        while number % divisor == 0:
            found.append(divisor)
            number //= divisor
        divisor += 1
    return (found + [number] * (number > 1))[::-1]


def even_cuts(extent: int, parts: int) -> Array:
    return _divided(np.array([0, extent]), parts)


def _divided(cuts: Array, parts: int) -> Array:
    """With each part cut evenly into so many."""
    steps = np.arange(parts)
    whole, rest = (x[:, None] for x in np.divmod(np.diff(cuts), parts))
    return np.append(cuts[:-1, None] + whole * steps + rest * steps // parts, cuts[-1])


@record(eq=False)
class Grid:
    """Along axis `a`, rank `r` has part `cells[r, a]`, which starts at that one of `cuts[a]`.

    Ranks with the same box form a group, and all groups are equally large.
    """

    cuts: tuple[Array, ...]
    cells: Array

    @staticmethod
    def of(cuts: Sequence[Array], ranks: int) -> "Grid":
        """Ranks in row-major order. With one box in all, every rank has it."""
        cells, left = np.zeros((ranks, len(cuts)), np.int64), np.arange(ranks)
        for axis in reversed(range(len(cuts))):
            left, cells[:, axis] = np.divmod(left, len(cuts[axis]) - 1)
        return Grid(tuple(cuts), cells)

    @staticmethod
    def whole(shape: Sequence[int], ranks: int) -> "Grid":
        return Grid.of([even_cuts(extent, 1) for extent in shape], ranks)

    @property
    def ranks(self) -> int:
        return len(self.cells)

    @lazy
    def parts(self) -> tuple[int, ...]:
        return tuple(len(cuts) - 1 for cuts in self.cuts)

    @lazy
    def key(self) -> Hashable:
        """Equal for grids that give every rank the same box."""
        return self.ranks, *(cuts.tobytes() for cuts in self.cuts), self.cells.tobytes()

    def _ends(self, side: int) -> Array:
        ends = np.empty_like(self.cells)
        for axis, cuts in enumerate(self.cuts):
            ends[:, axis] = cuts[self.cells[:, axis] + side]
        return ends

    @lazy
    def low(self) -> Array:
        return self._ends(0)

    @lazy
    def high(self) -> Array:
        return self._ends(1)

    @lazy
    def sizes(self) -> Array:
        """The cells in each rank's box, as floats, since a sparse tensor's overflow integers."""
        return np.asarray(np.prod(self.high - self.low, axis=1, dtype=np.float64))

    def box(self, rank: int) -> Box:
        return tuple(map(slice, self.low[rank].tolist(), self.high[rank].tolist()))

    def shape(self, rank: int) -> tuple[int, ...]:
        return tuple((self.high[rank] - self.low[rank]).tolist())

    def along(self, axes: Sequence[int | tuple[int, int]]) -> "Grid":
        """A grid of some of these axes. A pair is a new axis, with that range for every rank."""
        cuts, cells = [], np.zeros((self.ranks, len(axes)), np.int64)
        for place, axis in enumerate(axes):
            cuts.append(self.cuts[axis] if isinstance(axis, int) else np.array(axis))
            cells[:, place] = self.cells[:, axis] if isinstance(axis, int) else 0
        return Grid(tuple(cuts), cells)

    @lazy
    def groups(self) -> Array:
        """A row for each group, with its ranks in ascending order."""
        order = np.lexsort([np.arange(self.ranks), *self.cells.T[::-1]])
        return order.reshape(-1, int((self.cells == self.cells[0]).all(axis=1).sum()))

    @property
    def copies(self) -> int:
        """How many ranks have each box."""
        return int(self.groups.shape[1])

    def group_of(self, rank: int) -> list[int]:
        return np.flatnonzero((self.cells == self.cells[rank]).all(axis=1)).tolist()

    @lazy
    def shares(self) -> "Grid":
        """Each box cut up among its group, by the leading axes where that is even enough."""
        if self.copies == 1 or not self.cuts:
            return self
        lengths, pieces = [int(np.diff(cuts).max()) for cuts in self.cuts], [1] * len(self.cuts)
        for prime in prime_factors(self.copies):
            waste = [
                _waste(n, p * prime) / _waste(n, p) for n, p in zip(lengths, pieces, strict=True)
            ]
            pieces[next(a for a, w in enumerate(waste) if w <= min(waste) * _UNEVEN)] *= prime
        places = np.empty(self.ranks, np.int64)
        places[self.groups] = np.arange(self.copies)
        within = np.stack(np.unravel_index(places, pieces), axis=1)
        return Grid(tuple(map(_divided, self.cuts, pieces)), self.cells * pieces + within)

    @lazy
    def uncut(self) -> "Grid":
        """Every rank has all the boxes together."""
        return Grid.of([cuts[[0, -1]] for cuts in self.cuts], self.ranks)

    def holds(self, other: "Grid") -> bool:
        """Whether each rank's box here contains its box there."""
        return bool((self.low <= other.low).all() and (other.high <= self.high).all())

    def tiles(self, shape: Sequence[int]) -> bool:
        """Whether every cell of a tensor of this shape is in some rank's box."""
        spans = [(int(cuts[0]), int(cuts[-1])) for cuts in self.cuts]
        return spans == [(0, n) for n in shape] and len(self.groups) == math.prod(self.parts)


def _waste(length: int, pieces: int) -> float:
    return -(-length // pieces) * pieces / length if length else pieces
