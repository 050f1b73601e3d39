"""Adam and SGD, in epochs that are undone if they raise the loss."""

import numpy as np

from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.gcp.problem import Problem
from tcompiler.algorithms.gcp.settings import Settings
from tcompiler.algorithms.gcp.stepper import Stepper
from tcompiler.algorithms.models.cp import CPModel
from tcompiler.native.memory import Array


class Epochs:
    """An epoch fails if it raises the loss, and is then undone, or if it gains next to nothing."""

    def __init__(self, problem: Problem, stepper: Stepper, settings: Settings) -> None:
        self._problem, self._stepper, self._settings = problem, stepper, settings
        loss = problem.starting_loss(stepper.factors)
        self._state: State = {"epochs": 0, "fails": 0, "first": loss, "loss": loss}
        self._state["stepper"] = stepper.state()

    def step(self) -> Record:
        state, settings = self._state, self._settings
        rate, steps = settings.rate * settings.decay ** state["fails"], settings.epoch_iters
        seconds = self._stepper.run(1 + state["epochs"] * steps, steps, rate)
        loss = self._problem.judge(self._stepper.factors)
        is_finite = self._problem.team.everyones(np.isfinite(self._stepper.factors.vector).all())
        accepted = bool(-np.inf < loss <= state["loss"] and all(is_finite))
        gained = accepted and state["loss"] - loss > settings.tol * (state["first"] - loss)
        state = state | {"epochs": state["epochs"] + 1, "fails": state["fails"] + (not gained)}
        if accepted:
            state |= {"loss": loss, "stepper": self._stepper.state()}
        else:
            self._stepper.restore(state["stepper"])
        self._state = state
        return {"loss": state["loss"], "accepted": accepted, "rate": rate, **seconds}

    def stopped(self) -> str | None:
        state = self._state
        if state["fails"] <= self._settings.max_fails:
            return None
        return "converged" if state["loss"] < state["first"] else "stalled"

    def state(self) -> State:
        return self._state

    def restore(self, state: State) -> None:
        self._stepper.restore(state["stepper"])
        # Another grid judges by another sample, and its losses compare only with each other.
        loss = self._problem.judge(self._stepper.factors)
        self._state = state | {"loss": loss, "first": state["first"] + (loss - state["loss"])}

    def matrices(self) -> list[Array]:
        """Copies of the whole factors."""
        return [*map(gathered, self._problem.team.kept(self._stepper.factors))]

    def model(self) -> CPModel:
        return self._problem.model(self._stepper.factors)
