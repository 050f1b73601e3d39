"""Where a run starts, and how large each factor entry can be expected to be."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.problem import Problem
from tcompiler.algorithms.modes import indices_for
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.native.memory import Array

# Sizes of the model are tried in these steps, to so many times the data's or so small a part.
_STRIDE, _MOST_STRIDES = 2.0, 60
# A gain or a cost of less than this part of the loss of a zero model counts as none.
_SLIGHT = 0.1
_SIZING_CELLS = 30_000
# No row's scale is less than this part of the mean.
_LEAST_ROW = 0.1


class Start(NamedTuple):
    factors: Factors
    scales: Factors


def _profiles(problem: Problem) -> tuple[list[Array], float]:
    """Each slice's mean magnitude as a multiple of the tensor's, in columns; and the tensor's."""
    observed, team = problem.observed, problem.team
    modes, profiles, count = indices_for(len(team.shape)), [], sum(team.everyones(observed.count))
    for n, mode in enumerate(modes):
        source = (
            f"y[{mode}] = sum[{','.join(modes[:n] + modes[n + 1 :])}](abs(X[{','.join(modes)}]))"
        )
        own = np.zeros((observed.shape[n], 2))
        if observed.count:
            kernel = driver_kernel(source, problem.target, "y", calls=10)
            own[:, 0] = gathered(kernel(X=observed.tensor))
        if observed.is_masked:
            own[:, 1] = np.bincount(observed.listed.coords[n], minlength=len(own))
        sums, counts = team.summed(n, own).T
        shares = np.maximum(counts, 1) * (len(sums) / count) if observed.is_masked else 1
        profiles.append(((sums / sums.mean() / shares + _LEAST_ROW) / (1 + _LEAST_ROW))[:, None])
    return profiles, math.exp(math.log(sums.sum()) - math.log(count))


def random_starts(problem: Problem, count: int, rng: np.random.Generator) -> list[Start]:
    """Uniform entries, in the size that suits the loss.

    Rows follow the weight of their slices if that lowers the loss, as it does for skewed counts.
    """
    shape, rank, bound = problem.team.shape, problem.rank, problem.loss.bound
    profiles, mean = _profiles(problem)
    objective = problem.estimate(_SIZING_CELLS)
    drawn, *others = ([2 * rng.random((extent, rank)) for extent in shape] for _ in range(count))
    factors, candidates = Factors(shape, rank), []
    for profile in (profiles, [np.ones((1, 1))] * len(shape)):
        rows = [*map(np.multiply, drawn, profile)]

        def loss_at(size: float, rows: list[Array] = rows) -> float:
            _fill(factors, rows, size, bound)
            loss = objective(problem.team.block_of(factors))
            return math.inf if math.isnan(loss) else loss

        size, loss = _best_size(loss_at, mean, bound is None or bound < 0)
        candidates.append((loss, size, profile))
    _, size, profile = min(candidates, key=lambda candidate: candidate[0])
    starts = [factors, *(factors.like() for _ in others)]
    for start, matrices in zip(starts, [drawn, *others], strict=True):
        each = _fill(start, [*map(np.multiply, matrices, profile)], size, bound)
    scales = factors.like([max(each, bound or 0) * column for column in profile])
    return [Start(start, scales) for start in starts]


def _fill(factors: Factors, rows: list[Array], size: float, bound: float | None) -> float:
    """Make a model whose mean is about `size`, and give the number that multiplies the rows."""
    each = float((abs(size) / factors.rank) ** (1 / len(rows)))
    for mode, (matrix, given) in enumerate(zip(factors.matrices, rows, strict=True)):
        np.multiply(given, each if mode else math.copysign(each, size), out=matrix)
    if bound is not None and (bound > 0 or size < 0):
        np.maximum(factors.vector, bound, out=factors.vector)
    return each


def _best_size(loss_at: Callable[[float], float], mean: float, signed: bool) -> tuple[float, float]:
    size, loss = _descend(loss_at, mean)
    if not signed or not math.isfinite(zero := loss_at(0.0)):
        return size, loss
    size, loss = min((size, loss), _descend(loss_at, -mean), key=lambda pair: pair[1])
    if loss < zero - _SLIGHT * abs(zero):
        return size, loss
    # The best multiple is near zero, which sets no scale: take one that starts to hurt.
    size, limit = mean, zero + _SLIGHT * abs(zero)
    grows = loss_at(size) <= limit
    for _ in range(_MOST_STRIDES):
        size *= _STRIDE if grows else 1 / _STRIDE
        if ((loss := loss_at(size)) <= limit) != grows:
            return size, loss
    return mean, loss_at(mean)


def _descend(loss_at: Callable[[float], float], size: float) -> tuple[float, float]:
    """The best of `size` times the powers of the stride, if the loss has one valley."""
    loss = loss_at(size)
    for stride in (_STRIDE, 1 / _STRIDE):
        for _ in range(_MOST_STRIDES):
            new = loss_at(size * stride)
            if not (new < loss - 1e-4 * abs(loss) or (stride < 1 and loss == math.inf)):
                break
            size, loss = size * stride, new
    return size, loss


def given_start(matrices: list[Array], bound: float | None) -> Start:
    """The same tensor, with entries of about one size in all modes, then brought within `bound`."""
    sizes = np.array([np.sqrt(np.mean(matrix**2, 0)) for matrix in matrices])
    alive = (sizes > 0).all(0)
    if not bound:
        balanced = np.exp(np.log(sizes[:, alive]).mean(0))
        for matrix, size in zip(matrices, sizes, strict=True):
            matrix[:, alive] *= balanced / size[alive]
    if bound is not None:
        matrices = [np.maximum(matrix, bound) for matrix in matrices]
    rows = [np.abs(matrix).mean(1, keepdims=True) for matrix in matrices]
    blank = Factors([len(matrix) for matrix in matrices], matrices[0].shape[1])
    return Start(blank.like(matrices), blank.like([r + (_LEAST_ROW * r.mean() or 1) for r in rows]))
