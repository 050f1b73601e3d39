"""`gcp`: its checks, and the driver that its options select."""

import contextlib
import math
import numbers
from dataclasses import asdict
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.arguments import checked_rank, checked_seed
from tcompiler.algorithms.fitting.data import checked_data
from tcompiler.algorithms.fitting.driver import Driver
from tcompiler.algorithms.fitting.loop import run
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.gcp import centre, objective
from tcompiler.algorithms.gcp.contest import Contest
from tcompiler.algorithms.gcp.domains import check_domain, natural_bound
from tcompiler.algorithms.gcp.grids import divided
from tcompiler.algorithms.gcp.losses import Loss, checked_loss
from tcompiler.algorithms.gcp.observations import Observations, census
from tcompiler.algorithms.gcp.partition import MPIPartition
from tcompiler.algorithms.gcp.polish import Polished
from tcompiler.algorithms.gcp.problem import Problem
from tcompiler.algorithms.gcp.quasi_newton import QuasiNewton
from tcompiler.algorithms.gcp.settings import (
    ELASTIC,
    LOCAL_SGD,
    Asked,
    Settings,
    checked_method,
    settled,
)
from tcompiler.algorithms.gcp.sharing import Elastic
from tcompiler.algorithms.gcp.start import given_start, random_starts
from tcompiler.algorithms.gcp.stepper import Stepper
from tcompiler.algorithms.gcp.stochastic import Epochs
from tcompiler.algorithms.models.cp import CPModel, starting_factors
from tcompiler.arguments import checked_choice, checked_count, checked_flag
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.io.problems import PathName
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import checked_target
from tcompiler.native.memory import Array
from tcompiler.native.shortage import within_memory
from tcompiler.records import replace

_FLOAT64 = np.dtype(np.float64)
# The fewest cells by which epochs are compared.
_JUDGED_CELLS = 200_000
# A full gradient that visits more absent cells takes minutes, and hundreds are needed.
MAX_FULL_CELLS = 2 * 10**9
# Factors, gradient, scales, moments and saved copies; and SciPy's workspace.
_COPIES = {"adam": 12, LOCAL_SGD: 14, ELASTIC: 16, "sgd": 8, "lbfgsb": 40}
# Every rank has all rows of the start and of the model.
_WHOLE_COPIES = 4


@within_memory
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
    starts: int | None = None,
    bound: float | None = None,
    sampling: str | None = None,
    rate: float | None = None,
    decay: float | None = None,
    max_fails: int | None = None,
    tol: float = 1e-4,
    polish: bool = True,
    period: int | None = None,
    tune_grid: bool = False,
    progress: bool | None = None,
    checkpoint: PathName | None = None,
    target: Target | None = None,
) -> CPModel:
    """The CP model of this `rank` that minimizes the sum of `loss` over the observed cells of `X`.

    `loss` is a name, such as "bernoulli-odds" or "huber(0.25)", or an expression in the datum `x`
    and the model's value `m`. `bound` is the least factor entry: by default 0 if the loss is
    undefined for a negative `m`, and otherwise none.
    `mask` is true where `X` is observed. `init` is "random", a list of factors, or a model. Several
    random `starts` run side by side for a few epochs, and the best goes on.

    "adam" and "sgd" take `epoch_iters` steps an epoch, each on `batch_size` samples, nonzero and
    zero together. `sampling` is "uniform", "stratified", "semi-stratified", "weighted" (zeros by
    their slices' nonzeros) or "nonzeros" (the zeros' term is exact).
    A step moves an entry by about `rate` times its row's size at the start.
    An epoch fails if it raises the loss, and is then undone, or if it gains less than `tol` times
    all the gain so far. Each failure multiplies the rate by `decay`, and the one after `max_fails`
    ends the sampling. With `polish`, a few epochs of "lbfgsb" follow, if they are cheap.

    "lbfgsb" takes epochs of `epoch_iters` full iterations, until one gains that little.

    On the MPI target, each rank samples its own block. "adam" and "sgd" sum the gradients at every
    step. With "local-sgd" and "elastic", ranks take Adam steps alone, and every `period` steps they
    average their factors, or pull them toward a shared centre; on one process both are "adam".
    The grid gives each rank the fewest factor rows, or with `tune_grid`, is the quickest near that.
    """
    target = checked_target(target)
    with contextlib.ExitStack() as stack:
        stack.enter_context(Team(target).together("gcp"))
        method, tune = (
            checked_method(method),
            checked_flag(tune_grid, "tune_grid"),
        )
        chosen, seed = _bounded(checked_loss(loss), bound), checked_seed(seed)
        max_epochs = checked_count(max_epochs, "max_epochs", 0)
        data = checked_data(X, mask, target=target, dtype=_FLOAT64)
        rank = checked_rank(rank, data.shape, _WHOLE_COPIES)
        team, observed = divided(data, rank, target, tune)
        cpu, whole = CPU(target.threads), census(observed, team)
        chosen = _bounded(checked_loss(loss, data.norm / math.sqrt(whole.nonzero_count)), bound)
        check_domain(observed, chosen, team)
        if bound is None:
            chosen = replace(chosen, bound=natural_bound(observed, chosen, cpu, team))
        given = None
        if isinstance(init, str):
            checked_choice(init, "init", ["random"])
        else:
            given = starting_factors(init, data.shape, rank, _FLOAT64)
        asked = Asked(
            sampling, batch_size, epoch_iters, starts, rate, decay, max_fails, tol, period, polish
        )
        settings = settled(asked, method, whole, chosen, rank, is_random=given is None)
        checked_rank(rank, data.shape, _WHOLE_COPIES * settings.starts)
        rows = data.shape if method == "lbfgsb" else observed.shape
        checked_rank(rank, rows, _COPIES[method] * settings.starts)
        if method == "lbfgsb":
            # Any block may be the one that needs the most.
            cells = team.size * max(team.everyones(_full_gradient_cells(observed, chosen, rank)))
        else:
            cells = max(_JUDGED_CELLS, settings.batch_size * settings.epoch_iters // 4)
        problem, window = Problem(data, team, observed, chosen, rank, cells, cpu), None
        team.check_same(rank, chosen.name, chosen.bound, settings)
        if method == ELASTIC and isinstance(team, MPIPartition):
            window = stack.enter_context(centre.window(team, rank, Elastic.CENTRES))
        rng = np.random.default_rng(team.seed(seed))
        given = team.agreed(given)
        options = {"rank": rank, "loss": chosen.name, "bound": chosen.bound, "seed": seed}
        return run(
            lambda: _driver(problem, settings, given, rng, window),
            data,
            name="gcp",
            options=options | {"init": given} | asdict(settings),
            limit=max_epochs,
            unit="epoch",
            progress=progress,
            checkpoint=checkpoint,
        )


def _driver(
    problem: Problem,
    settings: Settings,
    given: list[Array] | None,
    rng: np.random.Generator,
    window: Any,
) -> Driver[CPModel]:
    if given is None:
        starts = random_starts(problem, settings.starts, rng)
    else:
        starts = [given_start(given, problem.loss.bound)]

    if settings.method == "lbfgsb":
        iterations, tol = settings.epoch_iters, settings.tol
        return Contest([QuasiNewton(problem, problem.judge, s, iterations, tol) for s in starts])
    steppers = (Stepper(problem, s, settings, int(rng.integers(1 << 62)), window) for s in starts)
    contest = Contest([Epochs(problem, stepper, settings) for stepper in steppers])
    return Polished(problem, contest, settings)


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


def _full_gradient_cells(observed: Observations, loss: Loss, rank: int) -> int:
    cells = math.ceil(objective.work(observed, loss, rank))
    if cells - observed.stored > MAX_FULL_CELLS:
        raise InvalidValue(
            f"the full gradient of {loss.name!r} visits all {observed.count:.1e} cells of X, "
            f"and the limit is {MAX_FULL_CELLS:.0e}; use method='adam', which samples them"
        )
    return cells
