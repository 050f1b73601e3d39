"""Non-negative Tucker: HALS for each factor, and ADMM for the core.

Factors have columns of unit length, and the core carries the scale.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.algorithms.cp.updates import Hals
from tcompiler.algorithms.fitting.driver import State
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.models.tucker import TuckerModel
from tcompiler.algorithms.tucker.hooi import completed
from tcompiler.algorithms.tucker.programs import Programs
from tcompiler.algorithms.tucker.sweeps import Sweeps
from tcompiler.algorithms.tucker.unfolding import Unfolding
from tcompiler.algorithms.tucker.vectors import inner
from tcompiler.native.memory import Array

_CORE_STEPS, _FIRST_CORE_STEPS = 10, 50
# Roughly, for each stored value and each column of a factor.
_PRODUCT_SECONDS = 2e-10
_LEAST_EIGENVALUE = 1e-3


class NonNegative(Sweeps):
    def begin(self, start: Mapping[int, Any]) -> None:
        run, data, ranks = self.run, self.data, self.ranks
        values = data.tensor.nnz if data.is_sparse else math.prod(data.shape)
        self._updates = {
            mode: Hals(1.0, rank, values * rank * _PRODUCT_SECONDS, run.target)
            for mode, rank in ranks.items()
        }
        self._before: list[Any] = []
        self._streak = 0
        self.fit = self._start(start)

    def _start(self, start: Mapping[int, Any]) -> float:
        run = self.run
        for mode, factor in completed(run, self.data, self.ranks, start).items():
            # The heavier sign's part keeps columns further apart than their absolute values would.
            signs = np.where(
                gathered(run("Y[r] = sum[i](U[i,r] * abs(U[i,r]))", U=factor)) < 0, -1.0, 1.0
            )
            part = run("Y[i,r] = max(U[i,r] * s[r], 0)", U=factor, s=signs)
            self.factors[mode] = self._normalised(part)[0]
        grams = {mode: inner(run, self.factors[mode], self.factors[mode]) for mode in self.ranks}
        projected = run.once.contracted(self.data.tensor, {n: self.factors[n] for n in self.ranks})
        problem = _CoreProblem(run, projected, grams)
        self.core, explained = problem.improved(problem.zeros(), _FIRST_CORE_STEPS)
        return self.fit_of(self.core, self.factors, explained)

    def sweep(self) -> float:
        """From a point beyond the model along its last change, unless that ends worse."""
        factors, core, before = self.factors, self.core, self._before
        self._before = [*(factors[mode] for mode in self.ranks), core]
        if before and self.fit is not None:
            source, reach = "max(A[] + reach * (A[] - B[]), 0)", self._streak / (self._streak + 3)
            pairs = zip(self._before, before, strict=True)
            *ahead, start = (self.run.cellwise(source, A=A, B=B, reach=reach) for A, B in pairs)
            fit = self._swept(dict(zip(self.ranks, ahead, strict=True)), start)
            if fit >= self.fit:
                self._streak += 1
                return fit
        self._streak = 1
        return self._swept(dict(factors), core)

    def state(self) -> State:
        return super().state() | {"before": self._before, "streak": self._streak}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._before, self._streak = state["before"], state["streak"]

    def _swept(self, factors: dict[int, Any], core: Any) -> float:
        run, self.factors = self.run, factors
        self.products.forget()
        grams = {mode: inner(run, factors[mode], factors[mode]) for mode in self.ranks}
        for mode in self.ranks:
            matrix = self.products.without(mode, self.sweeps, factors)
            weighted = run.contracted(core, {n: grams[n] for n in self.ranks if n != mode})
            gram = gathered(Unfolding(run, weighted, (mode,)).times_slices(core).value())
            wanted = matrix.times_slices(core)
            updated = self._updates[mode](0, [factors[mode]], wanted, gram).factor
            factors[mode], lengths = self._normalised(updated, factors[mode])
            core = run.contracted(core, {mode: np.diag(lengths)})
            grams[mode] = inner(run, factors[mode], factors[mode])
        problem = _CoreProblem(run, matrix.projected(factors[mode]), grams)
        self.core, explained = problem.improved(core, _CORE_STEPS)
        return self.fit_of(self.core, factors, explained)

    def _normalised(self, factor: Any, old: Any = None) -> tuple[Any, Array]:
        """Also the lengths. A column that has vanished stays as it was, so that it can return."""
        lengths = np.sqrt(inner(self.run, factor, factor).diagonal())
        source = "Y[i,r] = where(length[r] > 0, U[i,r] / length[r], old[i,r])"
        return self.run(
            source, U=factor, length=lengths, old=factor if old is None else old
        ), lengths

    def model(self) -> TuckerModel:
        factors = [gathered(self.factors[mode]) for mode in self.ranks]
        return TuckerModel(
            gathered(self.core) * self.data.scale, factors, tuple(self.ranks), fit=self.fit
        )


class _CoreProblem:
    """The best core G >= 0, where T is the data times the factors, and K their Gram matrices'
    Kronecker product. It makes 2 <T, G> - <G, K G> largest."""

    def __init__(self, run: Programs, projected: Any, grams: Mapping[int, Array]) -> None:
        self.run, self.T, self.grams = run, projected, grams
        self.cellwise = run.cellwise

    def zeros(self) -> Any:
        return self.cellwise("0 * abs(T[])", T=self.T)

    def improved(self, core: Any, steps: int) -> tuple[Any, float]:
        """A core that is no worse, and how much it explains."""
        run, T = self.run, self.T
        spectra = run.agreed({mode: np.linalg.eigh(gram) for mode, gram in self.grams.items()})
        values = {f"l{n}": np.maximum(pair[0], _LEAST_EIGENVALUE) for n, pair in spectra.items()}
        largest = math.prod(float(each[-1]) for each in values.values())
        rho = math.sqrt(largest * math.prod(float(each[0]) for each in values.values()))
        values = {f"l{n}": np.maximum(pair[0], 0) for n, pair in spectra.items()}
        bases = {mode: np.ascontiguousarray(pair[1]) for mode, pair in spectra.items()}
        inverses = {mode: np.ascontiguousarray(basis.T) for mode, basis in bases.items()}
        solve = f"H[] / ({' * '.join(f'l{n}[i{n}]' for n in spectra)} + rho)"

        KG = run.contracted(core, self.grams)
        # The positive part of S is the core, and the negative part the scaled multipliers.
        S = self.cellwise(
            "where(G[] > 0, G[], min(T[] - KG[], 0) / rho)", G=core, T=T, KG=KG, rho=rho
        )
        for _ in range(steps):
            H = run.contracted(self.cellwise("T[] + rho * abs(S[])", T=T, S=S, rho=rho), bases)
            H = run.contracted(self.cellwise(solve, H=H, rho=rho, **values), inverses)
            S = self.cellwise("H[] + min(S[], 0)", H=H, S=S)
        # ADMM need not improve at each step, and a short step along the gradient does.
        descent = "max(G[] + (T[] - KG[]) / largest, 0)"
        rivals = (
            self.cellwise("max(S[], 0)", S=S),
            self.cellwise(descent, G=core, T=T, KG=KG, largest=largest),
        )
        return max(((G, self.explained(G)) for G in rivals), key=lambda pair: pair[1])

    def explained(self, G: Any) -> float:
        KG = self.run.contracted(G, self.grams)
        return self.run.total("G[] * (T[] + (T[] - KG[]))", G=G, T=self.T, KG=KG)
