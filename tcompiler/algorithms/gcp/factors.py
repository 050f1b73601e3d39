"""The factors of all modes in one vector, so that one pass updates them all."""

import itertools
from collections.abc import Sequence

import numpy as np

from tcompiler.native.memory import CACHE_LINE, Array, allocate

_FLOAT64 = np.dtype(np.float64)
_LINE = CACHE_LINE // _FLOAT64.itemsize


class Factors:
    """`matrices` are views of `vector` that start on cache lines. It starts as zeros."""

    def __init__(self, shape: Sequence[int], rank: int) -> None:
        self.shape, self.rank = tuple(shape), rank
        *starts, length = 0, *itertools.accumulate(-(-n * rank // _LINE) * _LINE for n in shape)
        self.vector = allocate((length,), _FLOAT64, f"factors of rank {rank}", zeroed=True)
        self._starts = starts
        self.matrices = [
            self.vector[start : start + extent * rank].reshape(extent, rank)
            for start, extent in zip(starts, shape, strict=True)
        ]

    def span(self, mode: int, rows: slice) -> slice:
        """Where some rows of a matrix lie in `vector`."""
        start = self._starts[mode]
        return slice(start + rows.start * self.rank, start + rows.stop * self.rank)

    def named(self, stem: str) -> dict[str, Array]:
        """The matrices as operands."""
        return {f"{stem}{mode}": matrix for mode, matrix in enumerate(self.matrices)}

    def like(self, matrices: Sequence[Array | float] | None = None) -> "Factors":
        """New factors of this shape, which are zero or have `matrices` broadcast over them."""
        new = Factors(self.shape, self.rank)
        for matrix, given in zip(new.matrices, matrices or (), strict=False):
            matrix[...] = given
        return new
