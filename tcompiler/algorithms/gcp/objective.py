"""The loss of a model on the data: exact, or estimated from one fixed sample."""

import functools
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.gcp import programs
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.losses import Loss
from tcompiler.algorithms.gcp.observations import Census, Observations, is_scarce
from tcompiler.algorithms.gcp.partition import Partition
from tcompiler.algorithms.gcp.sampling import NONZEROS, UNIFORM, batch_of, drawing_scheme, sampler
from tcompiler.backends.cpu.target import CPU
from tcompiler.frontends.derivatives.reverse import derivative
from tcompiler.frontends.parser import parse
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.spec import Spec
from tcompiler.native.host import usable_cores

# A program, and its operands but the factors.
Part = tuple[str, dict[str, Any]]
# Every run judges by the same sample, so that their losses can be compared.
_SEED = 0x6C0557
_CALLS, _GRADIENT_CALLS = 200, 1000


class Objective:
    """The sum of the parts of all processes. It takes each one's block of the factors."""

    def __init__(self, parts: list[Part], target: CPU, team: Partition, *, is_exact: bool) -> None:
        self._parts, self._target, self._team = parts, target, team
        self.is_exact = all(team.everyones(is_exact))

    def __call__(self, factors: Factors) -> float:
        named = factors.named("A")
        own = sum(float(gathered(_kernel(s, self._target)(o | named))) for s, o in self._parts)
        return float(sum(self._team.everyones(own)))

    def with_gradient(self, factors: Factors, gradient: Factors) -> float:
        """The loss, with its gradient written to `gradient`. Both have all rows."""
        total, named = 0.0, self._team.block_of(factors).named("A")
        gradient.vector[...] = 0
        own = self._team.block_of(gradient)
        for source, operands in self._parts:
            value, *slopes = _derived(source, len(named), self._target)(operands | named)
            total += float(gathered(value))
            for matrix, slope in zip(own.matrices, slopes, strict=True):
                matrix += gathered(slope)
        for mode, matrix in enumerate(own.matrices if own is not gradient else ()):
            gradient.matrices[mode][...] = self._team.summed(mode, matrix)
        return sum(self._team.everyones(total))


def _kernel(source: str, target: CPU) -> Kernel:
    return driver_kernel(source, target, calls=_CALLS)


@functools.lru_cache(maxsize=32)
def _derived(source: str, order: int, target: CPU) -> Kernel:
    derived = derivative(parse(source), ["loss"], [f"A{mode}" for mode in range(order)])
    results = ("loss", *derived.gradients.values())
    return driver_kernel(derived.program.source, target, *results, calls=_GRADIENT_CALLS)


def work_on_zeros(observed: Observations | Census, loss: Loss, rank: int) -> float:
    """The cost of `loss_of_zeros`, in visits to a cell. It must not depend on the threads."""
    shape = observed.shape
    factors = {f"A{mode}": Spec((extent, rank)) for mode, extent in enumerate(shape)}
    flops = _kernel(programs.loss_of_zeros(loss, len(shape)), CPU(1)).plan(factors).flops
    if flops >= observed.count * rank:
        return observed.count
    # It has collapsed to sums and matrix products, whose flops are quicker than a gather's.
    return flops / (rank * len(shape) * 4)


def _is_read_as_array(observed: Observations) -> bool:
    """An array of few nonzeros is taken for their list, as evenly drawn cells would miss them."""
    return observed.is_dense and not is_scarce(observed)


def work(observed: Observations, loss: Loss, rank: int) -> float:
    """About how many cells the exact loss visits."""
    if _is_read_as_array(observed) or observed.is_masked or not observed.count:
        return observed.count
    return observed.nonzero_count + work_on_zeros(observed, loss, rank)


def exact(observed: Observations, loss: Loss, target: CPU, team: Partition) -> Objective:
    order, parts = len(observed.shape), list[Part]()
    if observed.count and _is_read_as_array(observed):
        source = programs.dense_loss(loss, order, observed.nonzero_count < observed.count)
        parts = [(source, {"x": observed.tensor})]
    elif observed.count:
        coords, values = observed.listed
        is_whole = len(values) == observed.count
        batch = batch_of(coords, values.astype(np.float64, copy=False), 1.0, 1.0)
        parts = [(programs.sampled_loss(loss, order, not is_whole), batch)] * bool(len(values))
        if not is_whole:
            parts.append((programs.loss_of_zeros(loss, order), {}))
    return Objective(parts, target, team, is_exact=True)


def within(
    cells: int, observed: Observations, loss: Loss, rank: int, target: CPU, team: Partition
) -> Objective:
    """An estimate from about so many cells of this block: exact, if they are enough."""
    if work(observed, loss, rank) <= cells:
        return exact(observed, loss, target, team)
    order, threads = len(observed.shape), target.threads or usable_cores()
    parts, seed = list[Part](), _SEED ^ team.rank
    if _is_read_as_array(observed):
        scheme = UNIFORM
    elif observed.is_masked or work_on_zeros(observed, loss, rank) > cells:
        scheme = drawing_scheme(observed)
    else:
        scheme = NONZEROS
        parts.append((programs.loss_of_zeros(loss, order), {}))
    drawn = sampler(observed, scheme, cells, seed, threads)
    if drawn.size:
        source = programs.sampled_loss(loss, order, drawn.corrected, drawn.weighted)
        parts.append((source, drawn.batch(0)))
    return Objective(parts, target, team, is_exact=False)
