"""The steps of an epoch on one process: draw, take the gradient, communicate, update."""

import time
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.gcp import sharing
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.partition import MPIPartition, Partition
from tcompiler.algorithms.gcp.problem import Problem
from tcompiler.algorithms.gcp.sampling import sampler
from tcompiler.algorithms.gcp.settings import ELASTIC, LOCAL_SGD, Settings
from tcompiler.algorithms.gcp.start import Start
from tcompiler.algorithms.gcp.steps import Adam, Descent, Gradient, Update
from tcompiler.native.host import usable_cores

PHASES = ("sampling_seconds", "gradient_seconds", "communication_seconds", "update_seconds")


class Stepper:
    """`factors` are this process's rows. A state does not depend on the number of processes.

    Each process weighs its samples by the counts of its own block, so the sum of the gradients is
    unbiased however uneven the blocks are. `window` is for the centre of elastic averaging.
    """

    def __init__(
        self, problem: Problem, start: Start, settings: Settings, seed: int, window: Any
    ) -> None:
        team, target, loss = problem.team, problem.target, problem.loss
        self.factors, self._team, self._seed = team.block_of(start.factors), team, seed
        size, threads = team.part_of(settings.batch_size), target.threads or usable_cores()
        self._sampler = sampler(
            problem.observed, settings.sampling, size, seed ^ team.rank, threads
        )
        self._gradient = Gradient(loss, self.factors, self._sampler, target)
        total, fixed = self._gradient.total, {"S": team.block_of(start.scales)}
        self._gradient.add(self._sampler.batch(0))
        problem.check_gradient(total)
        if settings.method == "sgd":
            fixed["H"] = _gains(total, team)
        total.vector[...] = 0
        kind = Descent if settings.method == "sgd" else Adam
        self._update = kind(self.factors, total, fixed, loss.bound, target)
        self._fixed = {name: team.kept(block) for name, block in fixed.items()}
        self._sharing = _sharing(team, self._update, settings, window)

    def run(self, first: int, steps: int, rate: float) -> Record:
        """Take steps on the batches numbered from `first`. Times are means over the processes."""
        clock, sampling, gradient, update = time.perf_counter, 0.0, 0.0, 0.0
        started = clock()
        self._sharing.start()
        for step in range(steps):
            began = clock()
            batch = self._sampler.batch(first + step)
            drawn = clock()
            self._gradient.add(batch)
            derived = clock()
            self._sharing.before_update()
            summed = clock()
            self._update.apply(rate)
            update += clock() - summed
            sampling, gradient = sampling + drawn - began, gradient + derived - drawn
            self._sharing.after_update(step + 1)
        self._sharing.finish(steps)
        rest = clock() - started - sampling - gradient - update
        own = sampling, gradient, rest if self._team.size > 1 else 0.0, update
        sizes, seconds = zip(*self._team.everyones((self._sampler.size, own)), strict=True)
        means = np.mean(seconds, axis=0).tolist()
        return {"samples": steps * sum(sizes), **dict(zip(PHASES, means, strict=True))}

    def state(self) -> State:
        changing = {name: self._team.kept(block) for name, block in self._update.changing.items()}
        return {"seed": self._seed, "steps": self._update.steps, **changing, **self._fixed}

    def restore(self, state: State) -> None:
        update = self._update
        for name, block in (update.changing | update.fixed).items():
            self._team.restore(block, state[name])
        self._fixed = {name: state[name] for name in self._fixed}
        self._seed, update.steps, update.gradient.vector[...] = state["seed"], state["steps"], 0
        self._sampler.reseed(self._seed ^ self._team.rank)


def _gains(gradient: Factors, team: Partition) -> Factors:
    wholes = (team.summed(mode, matrix) for mode, matrix in enumerate(gradient.matrices))
    return gradient.like([1 / (float(np.sqrt(np.mean(whole**2))) or 1) for whole in wholes])


def _sharing(team: Partition, update: Update, settings: Settings, window: Any) -> sharing.Sharing:
    if not isinstance(team, MPIPartition):
        return sharing.Sharing()
    if settings.method == LOCAL_SGD:
        return sharing.Averaged(team, update, settings.period)
    if settings.method == ELASTIC:
        return sharing.Elastic(team, update, settings.period, window)
    return sharing.Summed(team, update)
