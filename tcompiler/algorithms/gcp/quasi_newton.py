"""L-BFGS-B on the full gradient."""

import math
import time

import numpy as np

from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.gcp.objective import Objective
from tcompiler.algorithms.gcp.problem import Problem
from tcompiler.algorithms.gcp.start import Start
from tcompiler.algorithms.models.cp import CPModel
from tcompiler.forking import no_fork
from tcompiler.native.memory import Array


class QuasiNewton:
    """An epoch is one call of SciPy's solver, so the factors are all its state.

    The solver sees each entry in units of its scale, and the loss in units of the first gradient.
    Every process runs it on the whole factors, with the same gradient.
    `gained` is how far another method has lowered the loss to reach `start`.
    """

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        start: Start,
        iterations: int,
        tol: float,
        gained: float = 0.0,
    ) -> None:
        self._problem, self._objective = problem, objective
        self._iterations, self._tol = iterations, tol
        self._factors, self._gradient = start.factors, start.factors.like()
        loss = objective.with_gradient(self._factors, self._gradient)
        if not gained:
            problem.starting_loss(problem.team.block_of(start.factors))
            problem.check_gradient(self._gradient)
        # The gaps between the factors have no scale.
        scales = np.where(start.scales.vector > 0, start.scales.vector, 1)
        self._state: State = {
            "values": self._factors.vector.copy(),
            "scales": scales,
            "unit": float(np.linalg.norm(self._gradient.vector * scales)) or 1.0,
            "first": loss + gained,
            "loss": loss,
            "done": False,
        }

    def step(self) -> Record:
        with no_fork():
            import threadpoolctl
            from scipy import optimize

        state, bound = self._state, self._problem.loss.bound
        scales, unit = state["scales"], state["unit"]
        lowest, values, seconds = state["loss"], state["values"], 0.0

        def evaluate(point: Array) -> tuple[float, Array]:
            nonlocal lowest, values, seconds
            started = time.perf_counter()
            np.maximum(
                point * scales, -math.inf if bound is None else bound, out=self._factors.vector
            )
            loss = self._objective.with_gradient(self._factors, self._gradient)
            seconds += time.perf_counter() - started
            if not (math.isfinite(loss) and np.isfinite(self._gradient.vector).all()):
                # The line search backs away from a large value, but not from an infinite one.
                return 2 * (state["first"] - state["loss"]) / unit + 1, np.zeros_like(point)
            if loss < lowest:
                lowest, values = loss, self._factors.vector.copy()
            return (loss - state["loss"]) / unit, self._gradient.vector * (scales / unit)

        began = time.perf_counter()
        # Its vector operations gain nothing from threads, which would spin on the kernels' cores.
        with threadpoolctl.threadpool_limits(1, "blas"):
            result = optimize.minimize(
                evaluate,
                values / scales,
                jac=True,
                method="L-BFGS-B",
                bounds=None if bound is None else optimize.Bounds(bound / scales, np.inf),
                options={"maxiter": self._iterations, "ftol": 0, "gtol": 0, "maxls": 50},
            )
        done = not state["loss"] - lowest > self._tol * (state["first"] - lowest)
        self.restore(state | {"values": values, "loss": lowest, "done": done})
        return {
            "loss": lowest,
            "evaluations": int(result.nfev),
            "gradient_seconds": seconds,
            "update_seconds": time.perf_counter() - began - seconds,
        }

    def stopped(self) -> str | None:
        return "converged" if self._state["done"] else None

    def state(self) -> State:
        return self._state

    def restore(self, state: State) -> None:
        self._factors.vector[...] = state["values"]
        self._state = state

    def model(self) -> CPModel:
        return self._problem.model(self._problem.team.block_of(self._factors))
