"""Full gradients after sampled ones, whose noise stops a run short of the minimum."""

from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.gcp import objective
from tcompiler.algorithms.gcp.contest import Contest
from tcompiler.algorithms.gcp.problem import Problem
from tcompiler.algorithms.gcp.quasi_newton import QuasiNewton
from tcompiler.algorithms.gcp.settings import SOLVER_ITERATIONS, Settings
from tcompiler.algorithms.gcp.start import given_start
from tcompiler.algorithms.gcp.stepper import PHASES
from tcompiler.algorithms.gcp.stochastic import Epochs
from tcompiler.algorithms.models.cp import CPModel

# It may visit so many cells, which takes seconds, or as many as so many sampled epochs do.
_CELLS, _SAMPLED_EPOCHS = 10**8, 20
_MOST_EPOCHS, _MOST_ENTRIES = 6, 2 * 10**6
# What the solver spends on a factor entry, in visits to a cell.
_CELLS_AN_ENTRY = 3


class Polished:
    """Once `sampled` has converged, some epochs of L-BFGS-B follow, if they are cheap."""

    def __init__(self, problem: Problem, sampled: Contest[Epochs], settings: Settings) -> None:
        self._problem, self._sampled, self._tol = problem, sampled, settings.tol
        self._allowed, self._epochs = _affordable(problem, settings) if settings.polish else 0, 0
        self._solver: QuasiNewton | None = None

    def _new_solver(self) -> QuasiNewton:
        problem, leader = self._problem, self._sampled.leader
        exact = objective.exact(problem.observed, problem.loss, problem.target, problem.team)
        start = given_start(leader.matrices(), problem.loss.bound)
        gained = leader.state()["first"] - leader.state()["loss"]
        return QuasiNewton(problem, exact, start, SOLVER_ITERATIONS, self._tol, gained)

    def step(self) -> Record:
        if not self._sampled.stopped():
            return self._sampled.step()
        self._solver = self._solver or self._new_solver()
        record, state = self._solver.step(), self._solver.state()
        self._epochs += 1
        # Earlier losses may be estimates, and this one must compare with them.
        loss = self._sampled.leader.state()["first"] - (state["first"] - state["loss"])
        loss = min(loss, self._sampled.leader.state()["loss"])
        unsampled = {"accepted": True, "rate": 0.0, "samples": 0, **dict.fromkeys(PHASES, 0.0)}
        return unsampled | record | {"loss": loss}

    def stopped(self) -> str | None:
        reason = self._sampled.stopped()
        if reason != "converged" or self._epochs >= self._allowed:
            return reason
        return self._solver.stopped() if self._solver else None

    def state(self) -> State:
        solver = self._solver and self._solver.state()
        return {"sampled": self._sampled.state(), "epochs": self._epochs, "solver": solver}

    def restore(self, state: State) -> None:
        self._sampled.restore(state["sampled"])
        self._epochs, self._solver = state["epochs"], state["solver"] and self._new_solver()
        if self._solver:
            self._solver.restore(state["solver"])

    def model(self) -> CPModel:
        return (self._solver or self._sampled).model()


def _affordable(problem: Problem, settings: Settings) -> int:
    """How many epochs."""
    entries = problem.rank * sum(problem.team.shape)
    own = objective.work(problem.observed, problem.loss, problem.rank)
    cost = SOLVER_ITERATIONS * (sum(problem.team.everyones(own)) + _CELLS_AN_ENTRY * entries)
    budget = max(_CELLS, _SAMPLED_EPOCHS * settings.batch_size * settings.epoch_iters)
    return min(int(budget / cost), _MOST_EPOCHS) if entries <= _MOST_ENTRIES else 0
