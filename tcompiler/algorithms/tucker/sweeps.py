"""What the drivers of Tucker decompositions share: sweeps over the modes, and the fit."""

import abc
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.tucker.products import Products
from tcompiler.algorithms.tucker.programs import Programs
from tcompiler.native.blas import serially


class Sweeps(abc.ABC):
    def __init__(
        self,
        run: Programs,
        data: Data,
        ranks: Mapping[int, int],
        tol: float,
        start: Mapping[int, Any],
    ) -> None:
        self.run, self.data, self.ranks, self.tol = run, data, ranks, tol
        self.products = Products(run, data.tensor, ranks)
        # Below this share of the norm, too few digits survive a subtraction from the whole.
        self._cancelled = -math.inf if data.is_sparse else float(np.finfo(data.dtype).eps) ** 0.5
        self.factors: dict[int, Any] = {}
        self.core: Any = None
        self.sweeps = 0
        self.fit: float | None = None
        self.change: float | None = None
        serially(self.begin, start)

    @abc.abstractmethod
    def begin(self, start: Mapping[int, Any]) -> None:
        """Set the factors. One that `start` lacks is made from the HOSVD's."""

    @abc.abstractmethod
    def sweep(self) -> float:
        """Update each factor and the core, and give the fit."""

    def step(self) -> Record:
        fit = serially(self.sweep)
        self.change = None if self.fit is None else abs(fit - self.fit)
        self.fit, self.sweeps = fit, self.sweeps + 1
        return {"fit": fit}

    def stopped(self) -> str | None:
        return "converged" if self.change is not None and self.change < self.tol else None

    def state(self) -> State:
        return {
            "factors": [self.factors.get(mode) for mode in self.ranks],
            "core": self.core,
            "progress": [self.sweeps, self.fit, self.change],
        }

    def restore(self, state: State) -> None:
        pairs = zip(self.ranks, state["factors"], strict=True)
        self.factors = {mode: factor for mode, factor in pairs if factor is not None}
        self.core = state["core"]
        self.sweeps, self.fit, self.change = state["progress"]
        self.products.forget()

    def fit_of(self, core: Any, factors: Mapping[int, Any], explained: float) -> float:
        """`explained` is how much of the data's squared norm the model takes away."""
        data = self.data
        left = 1 - explained / data.squared_norm
        if left < self._cancelled:
            M = self.run.expanded(core, {mode: factors[mode] for mode in self.ranks})
            left = self.run.total("((X[] - M[]) * one)^2", X=data.tensor, M=M) / data.squared_norm
        return 1 - math.sqrt(max(left, 0))
