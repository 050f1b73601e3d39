"""Moments and cumulants of rows that come in batches."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np

from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.moments import summaries
from tcompiler.algorithms.moments.shared_rows import SharedRows
from tcompiler.algorithms.moments.summaries import Point, Summary
from tcompiler.algorithms.moments.tensors import checked_order
from tcompiler.algorithms.targets import own_cores
from tcompiler.arguments import checked_choice, checked_flag
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import checked_target
from tcompiler.native.memory import Array
from tcompiler.native.shortage import within_memory
from tcompiler.storage.symmetric import SymmetricTensor, from_packed, packed_of

_STATE_VERSION = 1
_KINDS = ("both", "raw", "central")


class MomentAccumulator:
    """Takes rows in batches, and gives their moments and cumulants up to `order`, in float64.

    Raw and central moments cannot be had from each other without cancellation, so it sums both.
    `keep="raw"` or `"central"` halves the work. Its size does not depend on the rows.
    """

    def __init__(
        self,
        order: int,
        *,
        keep: Literal["both", "raw", "central"] = "both",
        target: Target | None = None,
    ) -> None:
        checked_choice(keep, "keep", _KINDS)
        self._order, self._keep, self._target = checked_order(order), keep, checked_target(target)
        self._rows = self._columns = 0
        # Neither is changed in place, so accumulators may share them. The sums start at order 1.
        self._sums: Mapping[int, Array] = {}
        self._summary: Summary | None = None

    @property
    def order(self) -> int:
        """The highest order that it can give."""
        return self._order

    @property
    def count(self) -> int:
        """The number of rows so far."""
        return self._rows

    @property
    def mean(self) -> Array:
        """Each column's mean so far."""
        self._check_rows()
        return self._summary.mean.high.copy() if self._summary else self._sums[1] / self._rows

    @within_memory
    def update(self, X: Any) -> Self:
        """Take in the rows of a dense or sparse matrix. On an MPI target, all ranks call this."""
        orders, sums, summary = range(1, self.order + 1), {}, None
        with Team(self._target).together("update", self._order, self._keep):
            rows, columns = (samples := SharedRows(X, self._target)).shape
            self._check_columns(columns, "X")
            if rows and self._keep != "central":
                sums = summaries.power_sums(samples, orders)
            if rows and self._keep != "raw":
                summary = summaries.summarise(samples, orders[1:])
        if rows:
            self._absorb(rows, columns, sums, summary)
        return self

    @within_memory
    def merge(self, other: "MomentAccumulator") -> Self:
        """Take in the rows of another accumulator, of this order or more, which is not changed."""
        if not isinstance(other, MomentAccumulator):
            raise InvalidType(f"merge takes a MomentAccumulator, not {type(other).__name__}")
        if other.order < self.order:
            raise InvalidValue(
                f"an accumulator of order {self.order} cannot take in one of order {other.order}"
            )
        if other._keep not in (self._keep, "both"):
            raise InvalidValue(
                f"an accumulator with keep={self._keep!r} cannot take in one with "
                f"keep={other._keep!r}"
            )
        if other.count:
            self._check_columns(other._columns, "the other accumulator")
            orders, sums, summary = range(1, self.order + 1), {}, None
            if self._keep != "central":
                sums = {order: other._sums[order] for order in orders}
            if self._keep != "raw":
                theirs = other._central()
                summary = theirs._replace(central={n: theirs.central[n] for n in orders[1:]})
            self._absorb(other.count, other._columns, sums, summary)
        return self

    @within_memory
    def moment(self, order: int | None = None, center: bool = False) -> SymmetricTensor:
        """As `tcompiler.moment` of all the rows; by default, of the accumulator's order."""
        order = self._kept(order)
        if checked_flag(center, "center"):
            return self._central().central[order]
        if self._keep == "central":
            raise InvalidValue(
                'an accumulator with keep="central" has no raw moments; pass center=True'
            )
        self._check_rows()
        return from_packed(self._sums[order] / self._rows, order, self._columns)

    @within_memory
    def cumulant(self, order: int | None = None) -> SymmetricTensor:
        """As `tcompiler.cumulant` of all the rows; by default, of the accumulator's order."""
        return summaries.cumulant_of(self._central(), self._kept(order), own_cores(self._target))

    def __getstate__(self) -> dict[str, Any]:
        """Users store this, so it has a version and names none of our private types."""
        summary = self._summary
        return {
            "version": _STATE_VERSION,
            "order": self._order,
            "keep": self._keep,
            "threads": self._target.threads,
            "shape": (self._rows, self._columns),
            "sums": dict(self._sums),
            "mean": summary and tuple(summary.mean),
            "central": summary and {n: packed_of(tensor) for n, tensor in summary.central.items()},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != _STATE_VERSION:
            raise InvalidValue(
                f"the accumulator was saved in version {version} of its state, and this "
                f"tcompiler reads version {_STATE_VERSION}; upgrade tcompiler"
            )
        self._order, self._keep, self._target = state["order"], state["keep"], CPU(state["threads"])
        self._rows, self._columns = state["shape"]
        # Copies, as buffers that travel out of band belong to the caller.
        self._sums, self._summary = {n: total.copy() for n, total in state["sums"].items()}, None
        if packed := state["central"]:
            central = {n: from_packed(packed[n].copy(), n, self._columns) for n in packed}
            self._summary = Summary(self._rows, Point(*map(np.copy, state["mean"])), central)

    def __repr__(self) -> str:
        return f"MomentAccumulator(order={self.order}, count={self.count})"

    def _absorb(
        self, rows: int, columns: int, sums: Mapping[int, Array], summary: Summary | None
    ) -> None:
        if self._summary and summary:
            summary = summaries.merged(self._summary, summary, own_cores(self._target))
        if self._sums:
            with np.errstate(all="ignore"):
                sums = {order: total + sums[order] for order, total in self._sums.items()}
        self._rows, self._columns = self._rows + rows, columns
        self._sums, self._summary = sums, summary

    def _check_columns(self, columns: int, what: str) -> None:
        if self._rows and columns != self._columns:
            raise InvalidValue(
                f"{what} has {counted(columns, 'column')}, and the rows so far have {self._columns}"
            )

    def _kept(self, order: int | None) -> int:
        order = self.order if order is None else checked_order(order)
        if order > self.order:
            raise InvalidValue(f"the accumulator keeps orders up to {self.order}, not {order}")
        return order

    def _check_rows(self) -> None:
        if not self._rows:
            raise InvalidValue("the accumulator has no rows yet; call update() first")

    def _central(self) -> Summary:
        if self._keep == "raw":
            raise InvalidValue('an accumulator with keep="raw" has no central moments or cumulants')
        self._check_rows()
        assert self._summary is not None
        return self._summary
