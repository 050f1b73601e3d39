"""Moment and cumulant tensors of a matrix whose rows are samples."""

from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.moments import summaries
from tcompiler.algorithms.moments.programs import MAX_ORDER
from tcompiler.algorithms.moments.samples import Samples
from tcompiler.algorithms.moments.shared_rows import SharedRows
from tcompiler.algorithms.targets import collective
from tcompiler.arguments import checked_count, checked_flag
from tcompiler.errors import InvalidValue
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import DType
from tcompiler.storage.symmetric import SymmetricTensor, in_type


@collective
def moment(
    X: Any, order: int, center: bool = False, *, target: Target | None = None
) -> SymmetricTensor:
    """The mean over the rows of `X` of their outer power, as in `X[n,a] * X[n,b] / size(n)`.

    With `center`, each column's mean is taken off first. `order` is from 2 to 6, and `X` is dense
    or sparse. The work is in float64, and so is the result unless `X` is float32. On an MPI
    target the ranks share the rows, and each gets the whole result.
    """
    order, center = checked_order(order), checked_flag(center, "center")
    rows = _with_rows(X, target)
    Team(target).check_same(order, center)
    if center:
        found = summaries.summarise(rows, [order]).central[order]
    else:
        found = summaries.mean_power([rows], order)
    return in_type(found, result_type(rows.own))


@collective
def cumulant(X: Any, order: int, *, target: Target | None = None) -> SymmetricTensor:
    """The joint cumulants of the columns of `X`, with no correction for the size of the sample.

    Order 2 is the covariance, and order 3 the third central moment. Otherwise as `moment`.
    """
    order, rows = checked_order(order), _with_rows(X, target)
    Team(target).check_same(order)
    summary = summaries.summarise(rows, summaries.cumulant_orders(order))
    return in_type(summaries.cumulant_of(summary, order, rows.cores), result_type(rows.own))


def checked_order(order: Any) -> int:
    return checked_count(order, "order", 2, MAX_ORDER)


def result_type(samples: Samples) -> DType:
    return np.dtype(np.float32 if samples.dtype.char == "f" else np.float64)


def _with_rows(X: Any, target: Target | None) -> SharedRows:
    rows = SharedRows(X, target)
    if not rows.shape[0]:
        raise InvalidValue(f"X has no rows: its shape is {rows.shape}")
    return rows
