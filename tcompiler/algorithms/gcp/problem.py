"""What is to be fitted, and what every method needs to know of it."""

import math
from typing import NoReturn

import numpy as np

from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.gcp import objective
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.losses import REAL, Loss, checked_loss
from tcompiler.algorithms.gcp.observations import Observations
from tcompiler.algorithms.gcp.partition import Partition
from tcompiler.algorithms.models.cp import CPModel
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidValue
from tcompiler.lazy import lazy

# The returned model's loss is exact if that visits no more cells than this, or than twice the
# stored entries; and is otherwise estimated from so many.
_CHEAP_CELLS, _FINAL_SAMPLES = 10**8, 4 * 10**6


class Problem:
    """`observed` is this process's block, and `target` what it runs kernels on.

    `judge` compares epochs, and visits about `cells` cells on all processes together.
    """

    def __init__(
        self,
        data: Data,
        team: Partition,
        observed: Observations,
        loss: Loss,
        rank: int,
        cells: int,
        target: CPU,
    ) -> None:
        self.data, self.team, self.observed, self.loss = data, team, observed, loss
        self.rank, self.target, self._cells = rank, target, cells

    def estimate(self, cells: int) -> objective.Objective:
        own = self.team.part_of(cells)
        return objective.within(own, self.observed, self.loss, self.rank, self.target, self.team)

    @lazy
    def judge(self) -> objective.Objective:
        return self.estimate(self._cells)

    @lazy
    def _final(self) -> objective.Objective:
        observed = self.observed
        work = objective.work(observed, self.loss, self.rank)
        if all(self.team.everyones(work <= max(_CHEAP_CELLS, 2 * observed.stored, self._cells))):
            return objective.exact(observed, self.loss, self.target, self.team)
        return self.estimate(max(_FINAL_SAMPLES, self._cells))

    def starting_loss(self, factors: Factors) -> float:
        """By the `judge`. A user's expression may fail on any value, so it is tried on all."""
        loss = self.judge(factors)
        unknown = self.loss.domain is REAL and not self.judge.is_exact
        if not math.isfinite(loss) or (unknown and not math.isfinite(self._final(factors))):
            self._refuse("the loss")
        return loss

    def check_gradient(self, gradient: Factors) -> None:
        if not np.isfinite(gradient.vector).all():
            self._refuse("the derivative of the loss")

    def _refuse(self, what: str) -> NoReturn:
        raise InvalidValue(
            f"{what} {self.loss.name!r} is not finite on X at the start; it must be defined for "
            "every observed x, zeros too, and every m that the bound allows "
            "(write log(m + 1e-10) for log(m), for example)"
        )

    def model(self, factors: Factors) -> CPModel:
        """From this process's block of the factors."""
        gaussian = checked_loss("gaussian")
        squares = objective.exact(self.observed, gaussian, self.target, self.team)(factors)
        return CPModel(
            np.ones(self.rank),
            [*map(gathered, self.team.kept(factors))],
            fit=1 - math.sqrt(max(squares, 0)) / self.data.norm,
            loss=self._final(factors),
            loss_is_exact=self._final.is_exact,
        ).sorted()
