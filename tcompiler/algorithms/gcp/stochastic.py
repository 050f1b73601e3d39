"""Adam and SGD, in epochs that are undone if they raise the loss."""

import time
from typing import Protocol

import numpy as np

from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.problem import Problem
from tcompiler.algorithms.gcp.sampling import Sampler
from tcompiler.algorithms.gcp.settings import Settings
from tcompiler.algorithms.gcp.start import Start
from tcompiler.algorithms.gcp.steps import Adam, Descent, Gradient, Update
from tcompiler.algorithms.models.cp import CPModel
from tcompiler.native.memory import Array


class Stepper(Protocol):
    """Whatever changes the factors during an epoch."""

    factors: Factors

    def run(self, first: int, steps: int, rate: float) -> Record:
        """Take steps on the batches numbered from `first`, and give the seconds of each phase."""

    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...


class SerialStepper:
    """Draws, takes the gradient and updates, in one process."""

    def __init__(self, problem: Problem, start: Start, sampler: Sampler, method: str) -> None:
        self.factors, self._sampler = start.factors, sampler
        self._gradient = Gradient(problem.loss, self.factors, sampler.corrected, problem.target)
        total, scales = self._gradient.total, start.scales.vector
        vectors = (self.factors.vector, total.vector, scales, problem.loss.bound, problem.target)
        self._gradient.add(sampler.batch(0))
        problem.check_gradient(total)
        self._update: Update = (
            Adam(*vectors) if method == "adam" else Descent(*vectors, _gains(total))
        )
        total.vector[...] = 0

    def run(self, first: int, steps: int, rate: float) -> Record:
        clock, sampling, gradient, update = time.perf_counter, 0.0, 0.0, 0.0
        began = clock()
        for number in range(first, first + steps):
            batch = self._sampler.batch(number)
            drawn = clock()
            self._gradient.add(batch)
            derived = clock()
            self._update.apply(rate)
            sampling, gradient = sampling + drawn - began, gradient + derived - drawn
            began = clock()
            update += began - derived
        return {
            "samples": steps * self._sampler.size,
            "sampling_seconds": sampling,
            "gradient_seconds": gradient,
            "update_seconds": update,
        }

    def state(self) -> State:
        return {"seed": self._sampler.seed, "update": self._update.state()}

    def restore(self, state: State) -> None:
        self._sampler.reseed(state["seed"])
        self._update.restore(state["update"])


def _gains(gradient: Factors) -> Array:
    sizes = [float(np.sqrt(np.mean(matrix**2))) for matrix in gradient.matrices]
    return gradient.like([1 / (size or 1) for size in sizes]).vector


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
        accepted = bool(
            -np.inf < loss <= state["loss"] and np.isfinite(self._stepper.factors.vector).all()
        )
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
        return "converged" if state["loss"] < state["first"] else "no epoch lowered the loss"

    def state(self) -> State:
        return self._state

    def restore(self, state: State) -> None:
        self._stepper.restore(state["stepper"])
        self._state = state

    def model(self) -> CPModel:
        return self._problem.model(self._stepper.factors)
