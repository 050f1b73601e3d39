"""The loss of a model on the data: exact, or estimated from one fixed sample."""

import functools
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.values import local
from tcompiler.algorithms.gcp import programs
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.losses import Loss
from tcompiler.algorithms.gcp.observations import Observations
from tcompiler.algorithms.gcp.sampling import STRATIFIED, UNIFORM, Sampler, batch_of, sampler
from tcompiler.backends.cpu.target import CPU
from tcompiler.frontends.derivatives.reverse import derivative
from tcompiler.frontends.parser import parse
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.spec import Spec
from tcompiler.native.host import usable_cores

# A program, and its operands but the factors.
Part = tuple[str, dict[str, Any]]
# Every run judges by the same sample, so that their losses can be compared.
_SEED = 0x6C0557
_CALLS, _GRADIENT_CALLS = 200, 1000


class Objective:
    """The sum of its parts."""

    def __init__(self, parts: list[Part], target: Target, *, is_exact: bool) -> None:
        self.is_exact, self._parts, self._target = is_exact, parts, target

    def __call__(self, factors: Factors) -> float:
        named = factors.named("A")
        return sum(float(local(_kernel(s, self._target)(o | named))) for s, o in self._parts)

    def with_gradient(self, factors: Factors, gradient: Factors) -> float:
        """The loss, with its gradient written to `gradient`."""
        total, named = 0.0, factors.named("A")
        gradient.vector[...] = 0
        for source, operands in self._parts:
            value, *slopes = _derived(source, len(named), self._target)(operands | named)
            total += float(local(value))
            for matrix, slope in zip(gradient.matrices, slopes, strict=True):
                matrix += local(slope)
        return total


def _kernel(source: str, target: Target) -> Kernel:
    return driver_kernel(source, target, calls=_CALLS)


@functools.lru_cache(maxsize=32)
def _derived(source: str, order: int, target: Target) -> Kernel:
    derived = derivative(parse(source), ["loss"], [f"A{mode}" for mode in range(order)])
    results = ("loss", *derived.gradients.values())
    return driver_kernel(derived.program.source, target, *results, calls=_GRADIENT_CALLS)


def _work_on_zeros(observed: Observations, loss: Loss, rank: int) -> float:
    """The cost of `loss_of_zeros`, in visits to a cell. It must not depend on the threads."""
    shape = observed.shape
    factors = {f"A{mode}": Spec((extent, rank)) for mode, extent in enumerate(shape)}
    flops = _kernel(programs.loss_of_zeros(loss, len(shape)), CPU(1)).plan(factors).flops
    if flops >= observed.count * rank:
        return observed.count
    # It has collapsed to sums and matrix products, whose flops are quicker than a gather's.
    return flops / (rank * len(shape) * 4)


def work(observed: Observations, loss: Loss, rank: int) -> float:
    """About how many cells the exact loss visits."""
    if observed.is_dense or observed.is_masked:
        return observed.count
    return observed.nonzero_count + _work_on_zeros(observed, loss, rank)


def exact(observed: Observations, loss: Loss, target: Target) -> Objective:
    order = len(observed.shape)
    if observed.is_dense:
        source = programs.dense_loss(loss, order, observed.nonzero_count < observed.count)
        parts: list[Part] = [(source, {"x": observed.tensor})]
    else:
        coords, values = observed.listed
        is_whole = len(values) == observed.count
        batch = batch_of(coords, values.astype(np.float64, copy=False), 1.0, 1.0)
        parts = [(programs.sampled_loss(loss, order, not is_whole), batch)]
        if not is_whole:
            parts.append((programs.loss_of_zeros(loss, order), {}))
    return Objective(parts, target, is_exact=True)


def within(cells: int, observed: Observations, loss: Loss, rank: int, target: Target) -> Objective:
    """The best estimate that visits about so many cells, which is exact if they are enough."""
    if work(observed, loss, rank) <= cells:
        return exact(observed, loss, target)
    order, threads = len(observed.shape), target.threads or usable_cores()
    parts: list[Part] = []
    if observed.is_dense or observed.is_masked or _work_on_zeros(observed, loss, rank) > cells:
        scheme = UNIFORM if observed.is_dense else STRATIFIED
        drawn = sampler(observed, scheme, cells, _SEED, threads)
    else:
        count = min(cells, observed.nonzero_count)
        drawn = Sampler(order, [observed.nonzeros], [count], _SEED, threads, corrected=True)
        parts.append((programs.loss_of_zeros(loss, order), {}))
    parts.append((programs.sampled_loss(loss, order, drawn.corrected), drawn.batch(0)))
    return Objective(parts, target, is_exact=False)
