"""A loss against the data: whether it takes them, and what bound its factors need."""

from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.gcp import programs
from tcompiler.algorithms.gcp.losses import NAMED, REAL, Loss
from tcompiler.algorithms.gcp.observations import Observations
from tcompiler.algorithms.gcp.partition import Partition
from tcompiler.algorithms.gcp.sampling import Sampler
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidValue
from tcompiler.kernel.drivers import driver_kernel

_CHECKED_AT_ONCE = 1 << 16
# None is so large that an exponential of it overflows.
_PROBED_MODELS = (1e-3, 0.5, 2.0, 20.0)


def natural_bound(observed: Observations, loss: Loss, target: CPU, team: Partition) -> float | None:
    """A named loss's own. For an expression, zero if a negative model makes it undefined."""
    if loss.name.partition("(")[0] in NAMED:
        return loss.bound
    values = observed.tensor if observed.is_dense else observed.listed.values
    ends = np.concatenate(team.everyones([values.min(), values.max()] if values.size else []))
    x, m = np.meshgrid([ends.min(), ends.max()], _PROBED_MODELS)
    kernel = driver_kernel(programs.undefined_below_zero(loss), target, calls=1)
    return 0.0 if gathered(kernel(x=x.ravel(), m=m.ravel())) else None


def check_domain(observed: Observations, loss: Loss, team: Partition) -> None:
    """Refuse data that the loss is not meant for, naming an entry."""
    if loss.domain is REAL:
        return
    holds = loss.domain.holds
    values = observed.tensor if observed.is_dense else observed.listed.values
    runs: Any = np.nditer(
        values, ["external_loop", "buffered", "zerosize_ok"], buffersize=_CHECKED_AT_ONCE
    )
    if not all(holds(run).all() for run in runs):
        first = np.unravel_index(np.argmin(holds(values)), values.shape)
        place = first if observed.is_dense else [c[first] for c in observed.listed.coords]
        value = float(values[first])
    elif values.size < observed.count and not holds(np.zeros(1))[0]:
        zero = Sampler(len(observed.shape), [observed.zeros], [1], 0, 1).batch(0)
        place, value = [zero[f"I{mode}"][0] for mode in range(len(observed.shape))], 0.0
    else:
        return
    advice = "; if zeros stand for missing values, leave them out with a mask" * (value == 0)
    place = [index + span.start for index, span in zip(place, team.box, strict=True)]
    raise InvalidValue(
        f"the {loss.name} loss takes {loss.domain.description}, "
        f"and X holds {value!r} at {tuple(map(int, place))}{advice}"
    )
