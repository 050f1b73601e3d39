"""Higher-order orthogonal iteration, and the higher-order SVD that starts it."""

from collections.abc import Mapping
from typing import Any

from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.models.columns import peak_signs
from tcompiler.algorithms.models.tucker import TuckerModel
from tcompiler.algorithms.tucker.programs import Programs
from tcompiler.algorithms.tucker.singular import left_vectors
from tcompiler.algorithms.tucker.sweeps import Sweeps
from tcompiler.algorithms.tucker.unfolding import Unfolding
from tcompiler.algorithms.tucker.vectors import orthonormal
from tcompiler.native.blas import serially


class HOOI(Sweeps):
    def begin(self, start: Mapping[int, Any]) -> None:
        # The first update does not read its own mode's factor.
        later = dict([*self.ranks.items()][1:])
        self.factors = completed(self.run, self.data, later, start)

    def sweep(self) -> float:
        factors = self.factors
        for mode, rank in self.ranks.items():
            # Let go of one product before the next is made.
            matrix = None
            matrix = self.products.without(mode, self.sweeps, factors)
            factors[mode] = left_vectors(matrix, rank, factors[mode] if self.sweeps else None)
        assert matrix is not None
        self.core = matrix.projected(factors[mode])
        return self.fit_of(self.core, factors, self.run.squared_norm(self.core))

    def model(self) -> TuckerModel:
        core, factors, fit = (self.core, self.factors, self.fit) if self.sweeps else self._start()
        core, matrices = gathered(core), []
        for mode in self.ranks:
            # A vector's sign is free, so its entry of the largest size is made positive.
            factor = gathered(factors[mode])
            signs = peak_signs(factor)
            matrices.append(factor * signs)
            core = core * signs.reshape(-1, *[1] * (core.ndim - mode - 1))
        return TuckerModel(core * self.data.scale, matrices, tuple(self.ranks), fit=fit)

    def _start(self) -> tuple[Any, dict[int, Any], float]:
        def projected() -> tuple[Any, dict[int, Any], float]:
            run = self.run.once
            start = completed(run, self.data, self.ranks, self.factors)
            factors = {mode: orthonormal(run, start[mode]) for mode in self.ranks}
            core = run.contracted(self.data.tensor, factors)
            return core, factors, self.fit_of(core, factors, run.squared_norm(core))

        return serially(projected)


def completed(
    run: Programs, data: Data, ranks: Mapping[int, int], factors: Mapping[int, Any]
) -> dict[int, Any]:
    """`factors`, and those of the HOSVD for the other modes in `ranks`."""
    missing = (mode for mode in ranks if mode not in factors)
    found = {n: left_vectors(Unfolding(run.once, data.tensor, (n,)), ranks[n]) for n in missing}
    return {**factors, **found}
