"""Batches of drawn cells, with the weights that make a sum over one an unbiased estimate."""

from typing import Any, TypeAlias

import numpy as np

from tcompiler.algorithms.gcp.observations import Observations
from tcompiler.algorithms.gcp.strata import COORDINATE, Cells, Stratum
from tcompiler.native.memory import allocate

SCHEMES = UNIFORM, STRATIFIED, SEMI_STRATIFIED = "uniform", "stratified", "semi-stratified"

# The operands of a sampled program: coordinates I0, I1, ..., values x, and two weights.
Batch: TypeAlias = dict[str, Any]

# Small batches are drawn several at a time, which shares Python's cost and still fits a cache.
_DRAWS_AT_ONCE = 1 << 15
_DRAWS_A_TASK = 1 << 12


def batch_of(coords: Any, values: Any, nonzero_weight: float, zero_weight: float) -> Batch:
    indices = {f"I{mode}": column for mode, column in enumerate(coords)}
    return {**indices, "x": values, "nonzero_weight": nonzero_weight, "zero_weight": zero_weight}


class Sampler:
    """Draws `counts[n]` cells from `strata[n]`. The first has all the nonzeros that are drawn.

    With `corrected`, the last stratum takes nonzeros for zeros, so each term of the first must
    have its value at zero subtracted. Batch `n` depends only on `n` and `seed`, of 62 bits.
    """

    def __init__(
        self,
        order: int,
        strata: list[Stratum],
        counts: list[int],
        seed: int,
        threads: int,
        *,
        corrected: bool = False,
    ) -> None:
        self.size, self.seed, self.corrected = sum(counts), seed, corrected
        self._threads, self._first = threads, -1
        at_once, what = (
            max(_DRAWS_AT_ONCE // self.size, 1) if self.size else 1,
            f"{self.size:,} samples",
        )
        coords = allocate((at_once, order, self.size), COORDINATE, what)
        values = allocate((at_once, self.size), np.dtype(np.float64), what)
        weights = [
            stratum.size / max(count, 1) for stratum, count in zip(strata, counts, strict=True)
        ]
        self._batches = [
            batch_of(c, v, weights[0], weights[-1]) for c, v in zip(coords, values, strict=True)
        ]
        self._jobs = []
        for n, (stratum, count) in enumerate(zip(strata, counts, strict=True)):
            buffers = [array.reshape(-1)[sum(counts[:n]) :] for array in (coords, values)]
            parts = max(min(threads, count * at_once // _DRAWS_A_TASK), 1)
            spans = [(count * k // parts, count * (k + 1) // parts, count) for k in range(parts)]
            for routine, arguments in stratum.passes() if count else ():
                self._jobs.append((routine, n, spans, (at_once, *buffers, *arguments)))

    def batch(self, number: int) -> Batch:
        """Its arrays are overwritten by a later call."""
        place = number % len(self._batches)
        if self._first != (first := number - place):
            self._first = -1
            for routine, stratum, spans, rest in self._jobs:
                tasks = [
                    (*span, self.size, self.seed ^ stratum << 62, first, *rest) for span in spans
                ]
                routine.map(tasks, self._threads)
            self._first = first
        return self._batches[place]

    def reseed(self, seed: int) -> None:
        self.seed, self._first = seed, -1


def sampler(observed: Observations, scheme: str, size: int, seed: int, threads: int) -> Sampler:
    """Batches of `size` draws; or of two, if there are two strata and `size` is 1."""
    order = len(observed.shape)
    if not observed.count:
        return Sampler(order, [Cells(observed.shape)], [0], seed, threads)
    if scheme == UNIFORM:
        return Sampler(order, [observed.everything], [size], seed, threads)
    nonzeros = observed.nonzero_count
    zeros = observed.count - nonzeros
    # Where the zeros are listed, nothing is rejected, and there is no look-up to save.
    corrected = scheme == SEMI_STRATIFIED and not observed.is_masked and zeros > nonzeros
    first = min(nonzeros, max((size + 1) // 2, size - zeros)) if zeros else size
    counts = [first, max(size - first, 1) if zeros else 0]
    strata = [observed.nonzeros, Cells(observed.shape) if corrected else observed.zeros]
    return Sampler(order, strata, counts, seed, threads, corrected=corrected)
