"""The iterations of alternating least squares, and the fit after each."""

import functools
import math
from typing import Any

import numpy as np

from tcompiler.algorithms.cp import programs
from tcompiler.algorithms.cp.masked import RowWise, shares_seen
from tcompiler.algorithms.cp.occupied import occupied
from tcompiler.algorithms.cp.partials import Partials
from tcompiler.algorithms.cp.updates import DOT, Hals, LeastSquares, Update, Updated, gram_of
from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.models.cp import CPModel
from tcompiler.kernel.devices import Device
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array
from tcompiler.records import replace

# A squared error below this share of the terms that it is the difference of has lost half its
# digits, and is summed cell by cell: for sparse data, if there are not many more than it stores.
_CANCELLED, _CANCELLED_ON_DEVICE = 1e-9, 1e-3
_FEW_CELLS, _CELLS_AN_ENTRY = 1 << 22, 30
# Above this share, the rounding of the last solve does not show in the error.
_FAR = 1e-2
# Seconds for a column of an MTTKRP: for each sparse entry, and each dense cell.
_ENTRY, _CELL = 3e-10, 3e-11


class Alternation:
    """The driver. Its factors model the data divided by its norm.

    Columns are not normalised between updates, which would take two more passes over a factor.
    Their lengths are in the Gram matrices, where the solvers take them out.
    `init` names the start, unless the caller gave it.
    """

    _factors: list[Any]
    _grams: list[Array]
    _iterations: int
    # Those of the last two iterations.
    _fits: list[float]

    def __init__(
        self,
        data: Data,
        factors: list[Any],
        target: Target | None,
        device: Device | None = None,
        *,
        tol: float,
        nonnegative: bool,
        init: str | None,
    ) -> None:
        self._occupied = None if nonnegative or data.mask is not None else occupied(data, factors)
        if self._occupied:
            data, factors = self._occupied.data, self._occupied.factors
        self._data, self._tol, self._target, self._init = data, tol, target, init
        self._modes, rank = range(len(factors)), factors[0].shape[1]
        self._dot = driver_kernel(DOT, target)
        self._partials = Partials(data, factors, target, device)
        self._cancelled = _CANCELLED_ON_DEVICE if device else _CANCELLED
        self._update: Update = LeastSquares(data.norm, rank, target)
        if data.mask is not None:
            seen = shares_seen(data, target)
            self._update = RowWise(data, seen, nonnegative, target)
            cleared = driver_kernel("N[i,r] = where(seen[i] > 0, A[i,r], 0)", target)
            factors = [cleared(A=A, seen=share) for A, share in zip(factors, seen, strict=True)]
        elif nonnegative:
            # By sizes alone, so that every target takes the same steps.
            column = _ENTRY * data.tensor.nnz if data.is_sparse else _CELL * data.observed
            self._update = Hals(data.norm, rank, rank * column, target)
        self._start = factors
        self.restore({"iterations": 0, "fits": []})

    def step(self) -> Record:
        factors, grams = self._factors, self._grams
        if not self._iterations and not isinstance(self._update, LeastSquares):
            self._scale_to_data()
        elif not self._iterations and self._init == "random":
            self._spread()
        if isinstance(self._update, RowWise) and self._init:
            self._update.restrain(self._iterations, self._fits[-1] if self._fits else 0.0)
        for mode in self._modes:
            mttkrp = self._partials.mttkrp(self._iterations * len(factors) + mode, factors)
            others = functools.reduce(np.multiply, grams[:mode] + grams[mode + 1 :])
            updated = self._update(mode, factors, mttkrp, others)
            # Or its partial result would be held during the next pass.
            del mttkrp
            factors[mode], grams[mode] = updated.factor, updated.gram
        self._iterations += 1
        self._fits = [*self._fits[-1:], self._fit(updated)]
        return {"fit": self._fits[-1]}

    def stopped(self) -> str | None:
        settled = len(self._fits) > 1 and abs(self._fits[1] - self._fits[0]) < self._tol
        return "converged" if settled else None

    def state(self) -> State:
        matrices = {"factors": [*self._factors], "grams": [*self._grams]}
        return matrices | {"iterations": self._iterations, "fits": self._fits}

    def restore(self, state: State) -> None:
        self._iterations, self._fits = state["iterations"], state["fits"]
        if self._iterations:
            self._factors, self._grams = [*state["factors"]], [*state["grams"]]
        else:
            self._factors = [*self._start]
            self._grams = [gram_of(factor, self._target) for factor in self._start]
        if [A.shape for A in self._factors] != [A.shape for A in self._start]:
            raise ValueError("the factors have other shapes")
        self._partials.forget()

    def model(self) -> CPModel:
        factors = self._factors
        fit = self._fits[-1] if self._fits else self._fit(self._first_mode())
        self._partials.forget()
        if self._occupied:
            factors = self._occupied.whole(factors, not self._iterations)
        model = CPModel(np.full(len(self._grams[0]), self._data.norm), factors, fit=fit).sorted()
        return replace(model, weights=model.weights * self._data.scale)

    def _first_mode(self) -> Updated:
        mttkrp = self._partials.mttkrp(0, self._factors).value()
        return Updated(self._factors[0], self._grams[0], mttkrp)

    def _inner(self, mode: Updated) -> float:
        """The inner product of the model with the data."""
        dot = self._dot(A=mode.factor, K=mode.mttkrp) if mode.dot is None else mode.dot
        return float(dot) / self._data.norm

    def _spread(self) -> None:
        """A sweep that keeps columns apart, as random ones all chase the heaviest component."""
        assert isinstance(self._update, LeastSquares)
        for mode in self._modes:
            if self._data.shape[mode] >= len(self._grams[mode]):
                found = self._update.orthonormal(self._partials.mttkrp(mode, self._factors).value())
                if found:
                    self._factors[mode], self._grams[mode] = found.factor, found.gram
        self._partials.forget()

    def _scale_to_data(self) -> None:
        """Updates that go on from the old factor would take many steps to mend a start's scale."""
        inner = self._inner(self._first_mode())
        if self._data.mask is None:
            squared_norm = float(np.sum(math.prod(self._grams)))
        else:
            squared_norm = self._squared_error(0.0)
        if inner > 0 and squared_norm > 0:
            scaled = driver_kernel("N[i,r] = A[i,r] * scale", self._target)
            self._factors[0] = scaled(A=self._factors[0], scale=inner / squared_norm)

    def _fit(self, mode: Updated) -> float:
        """From any mode's factor and MTTKRP, in the cheapest way that is accurate."""
        data = self._data
        if data.mask is None:
            terms = functools.reduce(np.multiply, self._grams)
            squared_norm, rounding = float(terms.sum()), float(np.abs(terms).sum())
            # A least-squares residual is orthogonal to the model.
            is_projection = self._iterations and isinstance(self._update, LeastSquares)
            if is_projection and 1 - squared_norm > _FAR * rounding:
                return 1 - math.sqrt(1 - squared_norm)
            error = 1 + squared_norm - 2 * self._inner(mode)
            vast = data.is_sparse and data.observed > _FEW_CELLS + _CELLS_AN_ENTRY * data.tensor.nnz
            if error > self._cancelled * rounding or vast:
                return 1 - math.sqrt(max(error, 0))
        return 1 - math.sqrt(self._squared_error(1 / data.norm))

    def _squared_error(self, scale: float) -> float:
        """Of the model against the data times `scale`, summed over the observed cells."""
        cell, mask = programs.subscripts(self._modes), self._data.mask
        difference = f"X[{cell}] * scale - {programs.model(len(self._modes))}"
        operands = {"X": self._data.tensor, **programs.named(self._factors, self._modes)}
        # The maximum keeps the planner from multiplying the square out, which would cancel.
        term = f"max(({difference})^2, 0)"
        if mask is not None:
            term, operands["W"] = f"W[{cell}] * {term}", mask
        kernel = driver_kernel(f"error = sum[{cell}]({term})", self._target)
        return float(gathered(kernel(operands, scale=np.float64(scale))))
