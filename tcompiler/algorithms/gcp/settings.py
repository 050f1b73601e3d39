"""The options of a method, checked, and with defaults that follow the data."""

from typing import Any, NamedTuple

from tcompiler.algorithms.gcp.losses import Loss
from tcompiler.algorithms.gcp.objective import work_on_zeros
from tcompiler.algorithms.gcp.observations import Census
from tcompiler.algorithms.gcp.sampling import (
    NONZEROS,
    SCHEMES,
    STRATIFIED,
    WEIGHTED,
    drawing_scheme,
)
from tcompiler.arguments import checked_choice, checked_count, checked_flag, checked_number
from tcompiler.errors import InvalidValue
from tcompiler.records import record

LOCAL_SGD, ELASTIC = "local-sgd", "elastic"
METHODS = ("adam", LOCAL_SGD, ELASTIC, "sgd", "lbfgsb")
_PERIODS = {LOCAL_SGD: 8, ELASTIC: 4}
_RATE, _LEAST_BATCH, _LEAST_STEPS, SOLVER_ITERATIONS = 0.1, 2000, 200, 50
# An epoch of more samples than both of these may have fewer than the least steps.
_AMPLE_EPOCH, _AMPLE_A_NONZERO = 4 * 10**6, 30
_DECAY, _FAILS = 0.3, 4
# The zeros' exact term may cost this many visits to a cell for each sample, as they are quicker.
_EXACT_WORK = 32
_STARTS_IF_SMALL, MAX_STARTS = 4, 1000


class Asked(NamedTuple):
    """What the caller passed."""

    sampling: Any
    batch_size: Any
    epoch_iters: Any
    starts: Any
    rate: Any
    decay: Any
    max_fails: Any
    tol: Any
    period: Any
    polish: Any


@record
class Settings:
    method: str
    sampling: str
    batch_size: int
    epoch_iters: int
    starts: int
    rate: float
    decay: float
    max_fails: int
    tol: float
    period: int
    polish: bool


def checked_method(method: Any) -> str:
    if isinstance(method, str) and method.lower().replace("-", "") in ("lbfgs", "lbfgsb"):
        return "lbfgsb"
    return checked_choice(method, "method", METHODS)


def settled(
    asked: Asked, method: str, observed: Census, loss: Loss, rank: int, *, is_random: bool
) -> Settings:
    for name in (
        ("batch_size", "sampling", "rate", "decay", "max_fails", "period")
        if method == "lbfgsb"
        else ()
    ):
        if getattr(asked, name) is not None:
            raise InvalidValue(
                f"{name} is for the methods that sample; 'lbfgsb' takes full gradients"
            )
    # An update costs about half a sample for each factor row, and should not outweigh the batch.
    usual = max(_LEAST_BATCH, sum(observed.shape))
    size = checked_count(_or(asked.batch_size, usual), "batch_size")
    ample = max(_AMPLE_EPOCH, _AMPLE_A_NONZERO * observed.nonzero_count) // usual
    steps = max(
        min(_LEAST_STEPS, max(ample, _LEAST_STEPS // 4)),
        2 * observed.nonzero_count // max(size, usual),
    )
    is_small = usual * steps == _LEAST_BATCH * _LEAST_STEPS
    is_untuned = is_random and asked.batch_size is None and asked.epoch_iters is None
    steps = SOLVER_ITERATIONS if method == "lbfgsb" else steps
    starts = _STARTS_IF_SMALL if is_small and is_untuned and method != "lbfgsb" else 1
    settings = Settings(
        method,
        _scheme(asked.sampling, observed, loss, rank, _EXACT_WORK * usual),
        size,
        checked_count(_or(asked.epoch_iters, steps), "epoch_iters"),
        checked_count(_or(asked.starts, starts), "starts", most=MAX_STARTS),
        checked_number(_or(asked.rate, _RATE), "rate", positive=True),
        checked_number(_or(asked.decay, _DECAY), "decay", positive=True),
        checked_count(_or(asked.max_fails, _FAILS), "max_fails", 0),
        checked_number(asked.tol, "tol"),
        checked_count(_or(asked.period, _PERIODS.get(method, 1)), "period"),
        checked_flag(asked.polish, "polish"),
    )
    if settings.decay > 1:
        raise InvalidValue(f"decay must be at most 1, not {asked.decay}")
    if settings.starts > 1 and not is_random:
        raise InvalidValue(f"init gives one start, so starts cannot be {settings.starts}")
    return settings


def _or(given: Any, default: Any) -> Any:
    return default if given is None else given


def _scheme(asked: Any, observed: Census, loss: Loss, rank: int, cheap: int) -> str:
    """`cheap` is the work that a step can spend on the exact term of the zeros."""
    if asked is not None:
        if (scheme := checked_choice(asked, "sampling", SCHEMES)) == NONZEROS:
            _check_exact_zeros(observed, loss, rank, cheap)
        return scheme
    if (scheme := drawing_scheme(observed)) != WEIGHTED or observed.is_masked:
        return scheme
    collapses = work_on_zeros(observed, loss, rank) < min(cheap, observed.count)
    return NONZEROS if collapses else scheme


def _check_exact_zeros(observed: Census, loss: Loss, rank: int, cheap: int) -> None:
    if observed.is_masked:
        raise InvalidValue(f"sampling={NONZEROS!r} cannot be used with a mask; try {STRATIFIED!r}")
    if work_on_zeros(observed, loss, rank) >= observed.count > cheap:
        raise InvalidValue(
            f"sampling={NONZEROS!r} would visit all {observed.count:.1e} cells at each step, as "
            f"{loss.name!r} is no polynomial in m where x is 0, or one of too high a degree for "
            f"rank {rank}; try {WEIGHTED!r}"
        )
