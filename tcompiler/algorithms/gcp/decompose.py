"""`gcp`: its options, their defaults, and the driver that they select."""

import math
import numbers
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.arguments import (
    checked_choice,
    checked_count,
    checked_number,
    checked_rank,
    checked_seed,
)
from tcompiler.algorithms.fitting.data import checked_data
from tcompiler.algorithms.fitting.driver import Driver
from tcompiler.algorithms.fitting.loop import run
from tcompiler.algorithms.gcp import objective
from tcompiler.algorithms.gcp.losses import Loss, checked_loss
from tcompiler.algorithms.gcp.observations import Observations
from tcompiler.algorithms.gcp.problem import Problem, check_domain
from tcompiler.algorithms.gcp.quasi_newton import QuasiNewton
from tcompiler.algorithms.gcp.sampling import SCHEMES, STRATIFIED, UNIFORM, sampler
from tcompiler.algorithms.gcp.start import given_start, random_start
from tcompiler.algorithms.gcp.stochastic import Epochs, Schedule, SerialStepper
from tcompiler.algorithms.models.cp import CPModel, starting_factors
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.io.problems import PathName
from tcompiler.kernel.kernel import checked_target
from tcompiler.native.host import usable_cores

METHODS = ("adam", "sgd", "lbfgsb")
_FLOAT64 = np.dtype(np.float64)
_RATES = {"adam": 0.03, "sgd": 0.03}
_LEAST_BATCH, _LEAST_STEPS, _SOLVER_ITERATIONS = 2000, 200, 50
# Cells that an estimate visits: at least, to compare epochs; and to size the start.
_JUDGED_CELLS, _START_CELLS = 200_000, 50_000
# A full gradient that visits more takes minutes, and hundreds are needed.
MAX_FULL_CELLS = 10**10
# Factors, gradient, scales, moments and saved copies; and SciPy's workspace.
_COPIES = {"adam": 12, "sgd": 8, "lbfgsb": 40}


def gcp(
    X: Any,
    rank: int,
    *,
    loss: str = "poisson",
    method: str = "adam",
    batch_size: int | None = None,
    epoch_iters: int | None = None,
    max_epochs: int = 100,
    seed: int | None = None,
    mask: Any = None,
    init: Any = "random",
    bound: float | None = None,
    sampling: str | None = None,
    rate: float | None = None,
    decay: float = 0.3,
    max_fails: int = 4,
    tol: float = 1e-4,
    progress: bool | None = None,
    checkpoint: PathName | None = None,
    target: CPU | None = None,
) -> CPModel:
    """The CP model of this `rank` that minimizes the sum of `loss` over the observed cells of `X`.

    `loss` is a name, such as "bernoulli-odds" or "huber(0.25)", or an expression in the datum `x`
    and the model's value `m`. `bound` is the least factor entry; a named loss has its own.
    `mask` is true where `X` is observed. `init` is "random", a list of factors, or a model.

    "adam" and "sgd" take `epoch_iters` steps an epoch, each on `batch_size` samples, nonzero and
    zero together, by "uniform", "stratified" or "semi-stratified" `sampling`. A step moves an entry
    by about `rate` times its row's size at the start. An epoch fails if it raises the loss, and is
    then undone, or if it gains less than `tol` times all the gain so far. Each failure multiplies
    the rate by `decay`, and the one after `max_fails` ends the run.

    "lbfgsb" takes epochs of `epoch_iters` full iterations, until one gains that little.
    """
    method, target = checked_choice(method, "method", METHODS), checked_target(target)
    chosen, seed = _bounded(checked_loss(loss), bound), checked_seed(seed)
    max_epochs = checked_count(max_epochs, "max_epochs", 0)
    if method == "lbfgsb":
        for name, value in {"batch_size": batch_size, "sampling": sampling, "rate": rate}.items():
            if value is not None:
                raise InvalidValue(f"{name} is for 'adam' and 'sgd'; 'lbfgsb' takes full gradients")
    data = checked_data(X, mask, target=target, dtype=_FLOAT64)
    rank = checked_rank(rank, data.shape, _COPIES[method])
    observed = Observations(data.tensor, data.mask)
    check_domain(observed, chosen)
    if isinstance(init, str):
        checked_choice(init, "init", ["random"])
    given = None if isinstance(init, str) else starting_factors(init, data.shape, rank, _FLOAT64)

    if sampling is None:
        sampling = STRATIFIED if 2 * observed.nonzero_count < observed.count else UNIFORM
    scheme = checked_choice(sampling, "sampling", SCHEMES)
    size = _batch_size(observed) if batch_size is None else checked_count(batch_size, "batch_size")
    if epoch_iters is None:
        passes = max(_LEAST_STEPS, 2 * observed.nonzero_count // max(size, _batch_size(observed)))
        epoch_iters = _SOLVER_ITERATIONS if method == "lbfgsb" else passes
    schedule = Schedule(
        checked_count(epoch_iters, "epoch_iters"),
        checked_number(_RATES.get(method, 1) if rate is None else rate, "rate", positive=True),
        checked_number(decay, "decay", positive=True),
        checked_count(max_fails, "max_fails", 0),
        checked_number(tol, "tol"),
    )
    if decay > 1:
        raise InvalidValue(f"decay must be at most 1, not {decay}")
    cells = max(_JUDGED_CELLS, size * schedule.epoch_iters // 4)
    if method == "lbfgsb":
        cells = _full_gradient_cells(observed, chosen, rank)
    problem = Problem(data, observed, chosen, rank, cells, target)

    def driver() -> Driver[CPModel]:
        rng = np.random.default_rng(seed)
        if given is None:
            estimate = problem.estimate(_START_CELLS)
            start = random_start(observed, rank, chosen.bound, estimate, rng, target)
        else:
            start = given_start(given, chosen.bound)
        if method == "lbfgsb":
            return QuasiNewton(problem, start, schedule.epoch_iters, schedule.tol)
        threads = target.threads or usable_cores()
        drawn = sampler(observed, scheme, size, int(rng.integers(1 << 62)), threads)
        return Epochs(problem, SerialStepper(problem, start, drawn, method), schedule)

    options = {"rank": rank, "loss": chosen.name, "bound": chosen.bound, "method": method}
    options |= {"seed": seed, "init": given, "sampling": scheme, "batch_size": size}
    return run(
        driver,
        data,
        name="gcp",
        options=options | asdict(schedule),
        limit=max_epochs,
        unit="epoch",
        progress=progress,
        checkpoint=checkpoint,
    )


def _bounded(loss: Loss, bound: Any) -> Loss:
    if bound is None:
        return loss
    if isinstance(bound, bool) or not isinstance(bound, numbers.Real):
        raise InvalidType(f"bound is a number, the least that a factor entry may be, not {bound!r}")
    if not float(bound) < math.inf:
        raise InvalidValue(f"bound must be finite, not {bound}")
    if loss.bound is not None and float(bound) < loss.bound:
        raise InvalidValue(f"the {loss.name} loss needs a bound of at least 0, not {bound}")
    return replace(loss, bound=float(bound) if math.isfinite(bound) else None)


def _batch_size(observed: Observations) -> int:
    """An update costs as much as half a sample a factor row, and should not outweigh the batch."""
    return max(_LEAST_BATCH, sum(observed.shape))


def _full_gradient_cells(observed: Observations, loss: Loss, rank: int) -> int:
    cells = math.ceil(objective.work(observed, loss, rank))
    if cells > MAX_FULL_CELLS:
        raise InvalidValue(
            f"the full gradient of {loss.name!r} visits all {observed.count:.1e} cells of X, "
            f"and the limit is {MAX_FULL_CELLS:.0e}; use method='adam', which samples them"
        )
    return cells
