"""What is to be fitted, and what every method needs to know of it."""

import math
from typing import Any, NoReturn

import numpy as np

from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.values import local
from tcompiler.algorithms.gcp import objective, programs
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.losses import NAMED, REAL, Loss, checked_loss
from tcompiler.algorithms.gcp.observations import Observations
from tcompiler.algorithms.gcp.sampling import Sampler
from tcompiler.algorithms.models.cp import CPModel
from tcompiler.errors import InvalidValue
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.ranks import Target
from tcompiler.lazy import lazy

# The returned model's loss is exact if that visits no more cells than this, or than twice the
# stored entries; and is otherwise estimated from so many.
_CHEAP_CELLS, _FINAL_SAMPLES = 10**8, 4 * 10**6
_CHECKED_AT_ONCE = 1 << 16
# None is so large that an exponential of it overflows.
_PROBED_MODELS = (1e-3, 0.5, 2.0, 20.0)


class Problem:
    """`judge` compares epochs, and visits about `cells` cells."""

    def __init__(
        self, data: Data, observed: Observations, loss: Loss, rank: int, cells: int, target: Target
    ) -> None:
        self.data, self.observed, self.loss = data, observed, loss
        self.rank, self.target, self._cells = rank, target, cells

    def estimate(self, cells: int) -> objective.Objective:
        return objective.within(cells, self.observed, self.loss, self.rank, self.target)

    @lazy
    def judge(self) -> objective.Objective:
        return self.estimate(self._cells)

    @lazy
    def _final(self) -> objective.Objective:
        observed = self.observed
        work = objective.work(observed, self.loss, self.rank)
        if work <= max(_CHEAP_CELLS, 2 * observed.stored, self._cells):
            return objective.exact(observed, self.loss, self.target)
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
        squares = objective.exact(self.observed, checked_loss("gaussian"), self.target)(factors)
        return CPModel(
            np.ones(self.rank),
            factors.matrices,
            fit=1 - math.sqrt(max(squares, 0)) / self.data.norm,
            loss=self._final(factors),
            loss_is_exact=self._final.is_exact,
        ).sorted()


def natural_bound(observed: Observations, loss: Loss, target: Target) -> float | None:
    """A named loss's own. For an expression, zero if a negative model makes it undefined."""
    if loss.name.partition("(")[0] in NAMED:
        return loss.bound
    values = observed.tensor if observed.is_dense else observed.listed.values
    x, m = np.meshgrid([values.min(), values.max()], _PROBED_MODELS)
    kernel = driver_kernel(programs.undefined_below_zero(loss), target, calls=1)
    return 0.0 if local(kernel(x=x.ravel(), m=m.ravel())) else None


def check_domain(observed: Observations, loss: Loss) -> None:
    """Refuse data that the loss is not meant for, naming an entry."""
    if loss.domain is REAL:
        return
    holds = loss.domain.holds
    values = observed.tensor if observed.is_dense else observed.listed.values
    runs: Any = np.nditer(values, ["external_loop", "buffered"], buffersize=_CHECKED_AT_ONCE)
    if not all(holds(run).all() for run in runs):
        first = np.unravel_index(np.argmin(holds(values)), values.shape)
        place = first if observed.is_dense else [c[first] for c in observed.listed.coords]
        value = float(values[first])
    elif values.size < observed.count and not holds(np.zeros(1))[0]:
        zero = Sampler(len(observed.shape), [observed.zeros], [1], 0, 1).batch(0)
        place, value = [zero[f"I{mode}"][0] for mode in range(len(observed.shape))], 0.0
    else:
        return
    advice = "; if zeros stand for missing values, leave them out with a mask" * (value == 0)
    raise InvalidValue(
        f"the {loss.name} loss takes {loss.domain.description}, "
        f"and X holds {value!r} at {tuple(map(int, place))}{advice}"
    )
