"""Moments and cumulants of rows that come in batches."""

from typing import Any, Self

import numpy as np

from tcompiler.algorithms import summaries
from tcompiler.algorithms.moments import checked_flag, checked_order
from tcompiler.algorithms.samples import checked_samples
from tcompiler.algorithms.summaries import Summary
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.kernel.kernel import checked_target
from tcompiler.native.memory import Array
from tcompiler.storage.symmetric import SymmetricTensor


class MomentAccumulator:
    """Takes rows in batches, and gives their moments and cumulants up to `order`, in float64.

    It keeps the mean and the central moments, so its size does not depend on the rows.
    """

    def __init__(self, order: int, *, target: CPU | None = None) -> None:
        self._order, self._target = checked_order(order), checked_target(target)
        self._summary: Summary | None = None

    @property
    def order(self) -> int:
        return self._order

    @property
    def count(self) -> int:
        """The number of rows so far."""
        return self._summary.rows if self._summary else 0

    @property
    def mean(self) -> Array:
        return self._so_far().mean.high.copy()

    def update(self, X: Any) -> Self:
        """Take in the rows of a dense or sparse matrix."""
        samples = checked_samples(X)
        self._check_columns(samples.shape[1], "X")
        if samples.shape[0]:
            self._absorb(summaries.summarise(samples, range(2, self.order + 1), self._target))
        return self

    def merge(self, other: "MomentAccumulator") -> Self:
        """Take in the rows of another accumulator, of this order or more, which is not changed."""
        if not isinstance(other, MomentAccumulator):
            raise InvalidType(f"merge takes a MomentAccumulator, not {type(other).__name__}")
        if other.order < self.order:
            raise InvalidValue(
                f"an accumulator of order {self.order} cannot take in one of order {other.order}"
            )
        if theirs := other._summary:
            self._check_columns(len(theirs.mean.high), "the other accumulator")
            central = {order: theirs.central[order] for order in range(2, self.order + 1)}
            self._absorb(theirs._replace(central=central))
        return self

    def moment(self, order: int | None = None, center: bool = False) -> SymmetricTensor:
        """As `tcompiler.moment` of all the rows; by default, of the accumulator's order."""
        order, summary = self._kept(order), self._so_far()
        if checked_flag(center):
            return summary.central[order]
        return summaries.shifted(summary.central, order, summary.mean.high, self._target)

    def cumulant(self, order: int | None = None) -> SymmetricTensor:
        """As `tcompiler.cumulant` of all the rows; by default, of the accumulator's order."""
        return summaries.cumulant_of(self._so_far(), self._kept(order), self._target)

    def __repr__(self) -> str:
        return f"MomentAccumulator(order={self.order}, count={self.count})"

    def _absorb(self, more: Summary) -> None:
        known = self._summary
        self._summary = summaries.merged(known, more, self._target) if known else more

    def _check_columns(self, columns: int, what: str) -> None:
        if self._summary and columns != (known := np.size(self._summary.mean.high)):
            raise InvalidValue(f"{what} has {columns} columns, and the rows so far have {known}")

    def _kept(self, order: int | None) -> int:
        order = self.order if order is None else checked_order(order)
        if order > self.order:
            raise InvalidValue(f"the accumulator keeps orders up to {self.order}, not {order}")
        return order

    def _so_far(self) -> Summary:
        if self._summary is None:
            raise InvalidValue("the accumulator has no rows yet; call update() first")
        return self._summary
