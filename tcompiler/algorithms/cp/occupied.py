"""Leaving out the empty slices of a sparse tensor, whose rows least squares makes zero."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.blocks import Blocks, own_block
from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.native import blas
from tcompiler.native.memory import Array, allocate
from tcompiler.records import replace
from tcompiler.storage.tensor import sparse

# An entry costs an iteration as much as so many elements of a factor. This share must be saved.
_ELEMENTS_AN_ENTRY, _WORTHWHILE = 8, 0.04


class Occupied:
    """The problem on the slices that `kept` flags, which takes the same steps as the whole.

    A start's other rows matter only through their Gram matrix. The triangle of their QR
    factorization has the same, and stands in for them at the end of each mode.
    """

    def __init__(self, data: Data, start: Sequence[Array], kept: Sequence[Array]) -> None:
        self._start, self._kept = start, kept
        self.factors = [*map(_reduced, start, kept)]
        places = [np.append(0, np.cumsum(flags)) for flags in kept]
        for factor, moved in zip(self.factors, places, strict=True):
            moved[-1] = len(factor)
        block, corner = own_block(data.tensor)
        blocks = Blocks(data.tensor, data.target).moved(places)
        coords = [
            (moved[at:] - moved[at])[column]
            for moved, at, column in zip(places, corner, block.coords, strict=True)
        ]
        self.data = replace(data, tensor=blocks.whole(sparse(coords, block.values, blocks.extents)))

    def whole(self, factors: Sequence[Any], is_start: bool) -> list[Array]:
        """The factors of the whole tensor."""
        if is_start:
            return [*self._start]
        found = [np.zeros(factor.shape) for factor in self._start]
        for rows, flags, factor in zip(found, self._kept, factors, strict=True):
            rows[flags] = gathered(factor)[: np.count_nonzero(flags)]
        return found


def occupied(data: Data, start: Sequence[Array]) -> Occupied | None:
    """None unless enough slices are empty."""
    if not data.is_sparse:
        return None
    rank, rows = start[0].shape[1], sum(data.shape)
    needed = rank * len(start) + _WORTHWHILE * (rows + _ELEMENTS_AN_ENTRY * data.tensor.nnz / rank)
    if rows < needed:
        return None
    (block, corner), team, kept = own_block(data.tensor), Team(data.target), []
    for extent, at, column in zip(data.shape, corner, block.coords, strict=True):
        flags = np.zeros(extent, bool)
        flags[at:][column] = True
        bits = np.bitwise_or.reduce(team.everyones(np.packbits(flags)))
        kept.append(np.unpackbits(bits, count=extent).view(bool))
    return Occupied(data, start, kept) if rows - sum(map(np.sum, kept)) >= needed else None


def _reduced(factor: Array, kept: Array) -> Array:
    parts = [factor[kept]]
    if not kept.all():
        parts.append(blas.serially(lambda: np.asarray(np.linalg.qr(factor[~kept], "r"))))
    room = allocate((sum(map(len, parts)), factor.shape[1]), factor.dtype, "a factor")
    return np.concatenate(parts, out=room)
