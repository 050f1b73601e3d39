"""Batches of drawn cells, with the weights that make a sum over one an unbiased estimate."""

from typing import Any, TypeAlias

import numpy as np

from tcompiler.algorithms.gcp.observations import Census, Observations, is_scarce
from tcompiler.algorithms.gcp.strata import COORDINATE, Cells, Stratum, Tickets
from tcompiler.native.memory import allocate

SCHEMES = ("uniform", "stratified", "semi-stratified", "weighted", "nonzeros")
UNIFORM, STRATIFIED, SEMI_STRATIFIED, WEIGHTED, NONZEROS = SCHEMES

# The operands of a sampled program: coordinates I0, I1, ..., values x, and two weights.
# If cells are not equally likely, w multiplies the weight of each zero.
Batch: TypeAlias = dict[str, Any]

# Small batches are drawn several at a time, which shares Python's cost and still fits a cache.
_DRAWS_AT_ONCE = 1 << 15
_DRAWS_A_TASK = 1 << 12


def batch_of(coords: Any, values: Any, nonzero_weight: float, zero_weight: float) -> Batch:
    indices = {f"I{mode}": column for mode, column in enumerate(coords)}
    return {**indices, "x": values, "nonzero_weight": nonzero_weight, "zero_weight": zero_weight}


class Sampler:
    """Draws `counts[n]` cells from `strata[n]`. The first has all the nonzeros that are drawn.

    With `corrected`, each term of the first must have its value at zero subtracted, as every cell
    is also taken for a zero: by a second stratum, or else by the caller.
    Batch `n` depends only on `n` and `seed`, of 62 bits.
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
        self.omits_zeros = corrected and len(strata) == 1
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
        self._tickets = None
        if isinstance(tickets := strata[-1], Tickets):
            shares = allocate((at_once, self.size), np.dtype(np.float64), what, zeroed=True)
            self._tickets = tickets, coords[..., counts[0] :], shares[:, counts[0] :]
            self._batches = [b | {"w": w} for b, w in zip(self._batches, shares, strict=True)]
        self.weighted = self._tickets is not None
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
            if self._tickets:
                Tickets.redeem(*self._tickets)
            self._first = first
        return self._batches[place]

    def reseed(self, seed: int) -> None:
        self.seed, self._first = seed, -1


def drawing_scheme(observed: Observations | Census) -> str:
    """The best scheme of those that draw zeros too."""
    # Among few nonzeros, to look them up costs more than the little variance that it saves.
    if is_scarce(observed):
        return WEIGHTED
    is_sparse = not (observed.is_dense or observed.is_masked)
    return STRATIFIED if is_sparse or 2 * observed.nonzero_count < observed.count else UNIFORM


def sampler(observed: Observations, scheme: str, size: int, seed: int, threads: int) -> Sampler:
    """Batches of `size` draws; or of two, if there are two strata and `size` is 1."""
    order = len(observed.shape)
    if not observed.count:
        return Sampler(order, [Cells(observed.shape)], [0], seed, threads)
    if scheme == UNIFORM:
        return Sampler(order, [observed.everything], [size], seed, threads)
    nonzeros = observed.nonzero_count
    if scheme == NONZEROS:
        count = min(size, nonzeros)
        return Sampler(order, [observed.nonzeros], [count], seed, threads, corrected=True)
    zeros = observed.count - nonzeros
    # Where the zeros are listed, nothing is rejected, and there is no look-up to save.
    corrected = scheme != STRATIFIED and not observed.is_masked and zeros > nonzeros
    first = min(nonzeros, max((size + 1) // 2, size - zeros)) if zeros else size
    counts = [first, max(size - first, 1) if zeros else 0]
    others: Stratum
    if not corrected:
        others = observed.zeros
    else:
        others = observed.tickets if scheme == WEIGHTED else Cells(observed.shape)
    return Sampler(order, [observed.nonzeros, others], counts, seed, threads, corrected=corrected)
