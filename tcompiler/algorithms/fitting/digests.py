"""A tensor's fingerprint, which is the same however it lies in memory or on ranks."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.blocks import is_sparse, own_block
from tcompiler.algorithms.fitting.team import Team
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.native.memory import Array

_AT_ONCE = 1 << 14
# The constants of SplitMix64.
_STEP, _MIXERS = np.uint64(0x9E3779B97F4A7C15), (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def digest(tensor: Any, team: Team) -> str:
    """Of the shape, the type, and a sum over the entries of a hash of each. It is collective."""
    total = 0
    for places, values in _runs(*own_block(tensor)):
        bits = values.astype(np.float64).view(np.uint64)
        total += int(_mixed(_mixed(places.copy()) ^ bits).sum())
    if isinstance(tensor, DistributedTensor):
        total = sum(team.everyones(total))
    facts = f"{is_sparse(tensor)} {tuple(tensor.shape)} {tensor.dtype.name} {total % 2**64}"
    return hashlib.sha256(facts.encode()).hexdigest()


def _runs(block: Any, corner: Sequence[int]) -> Iterator[tuple[Array, Array]]:
    """Some entries at a time: a number for the place of each, and its value."""
    weights = _mixed(np.arange(1, block.ndim + 1, dtype=np.uint64) * _STEP) | np.uint64(1)

    def weighed(columns: Sequence[Array]) -> list[Array]:
        moved = zip(columns, corner, weights, strict=True)
        return [(column.astype(np.uint64) + np.uint64(at)) * w for column, at, w in moved]

    if is_sparse(block):
        coords, values = block.coords, block.values
        for start in range(0, len(values), _AT_ONCE):
            run = slice(start, start + _AT_ONCE)
            yield np.asarray(sum(weighed([column[run] for column in coords]))), values[run]
        return
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    axes = weighed(np.indices(block.shape, sparse=True))
    for values, *terms in np.nditer([block, *axes], flags, buffersize=_AT_ONCE):
        yield np.asarray(sum(terms)), values


def _mixed(words: Array) -> Array:
    for shift, mixer in zip((30, 27), _MIXERS, strict=True):
        words ^= words >> shift
        words *= np.uint64(mixer)
    words ^= words >> 31
    return words
