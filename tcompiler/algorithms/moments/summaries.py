"""The mean and moments of some rows: measuring them, moving them and merging them.

All is in float64, whatever the rows are in.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tcompiler.algorithms.moments import programs
from tcompiler.algorithms.moments.samples import Samples, batches, less_pivot
from tcompiler.algorithms.moments.shared_rows import SharedRows
from tcompiler.backends.cpu.target import CPU
from tcompiler.kernel.kernel import cached_kernel
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array, allocate, require
from tcompiler.storage.packing import packed_size
from tcompiler.storage.symmetric import SymmetricTensor, from_packed, packed_of
from tcompiler.storage.tensor import sparse

_SUM = "s[a] = sum[n](X[n,a] - origin[a])"
_CENTRED = "Y[n,a] = (X[n,a] - high[a]) - low[a]"
_WIDENED = "Y[n,a] = X[n,a] * one"
_SPARSE_SUM = "s[a] = X[n,a] * one"
_SPARSE_CENTRED = "Y[n,a] = X[n,a] - origin[a]"
_NONZEROS = "count[a] = sum[n](X[n,a] != 0)"
_ONE = np.float64(1)
# Padding is worth at most the work that takes as long as planning does.
_PRODUCTS_A_PLAN = 1 << 26
_SHORTEST_STEP, _LONGEST_STEP = 64, 4096

# Makes the batches of some rows anew, with the options of `batches`.
_Runs: TypeAlias = Callable[..., Iterator[Samples]]


class Point(NamedTuple):
    """The vector `high + low`. One float cannot hold a large mean to within a small spread."""

    high: Array
    low: Array

    def plus(self, step: Array) -> "Point":
        with np.errstate(all="ignore"):
            rest = self.low + step
            high = self.high + rest
            taken = high - self.high
            lost = (self.high - (high - taken)) + (rest - taken)
        return Point(high, np.where(np.isfinite(high), lost, 0))

    def minus(self, other: "Point") -> Array:
        with np.errstate(all="ignore"):
            difference: Array = (self.high - other.high) + (self.low - other.low)
        return difference


class Summary(NamedTuple):
    """`central` has moments by their order."""

    rows: int
    mean: Point
    central: Mapping[int, SymmetricTensor]


class Sums:
    """Running sums of the outer powers of rows."""

    def __init__(self, orders: Collection[int], columns: int, target: CPU) -> None:
        sizes = {order: packed_size(order, columns) for order in orders}
        self.size = sum(sizes.values())
        what = f"a moment of order {max(orders)} of {columns:,} columns"
        require(8 * (self.size + max(sizes.values())), what)
        self.totals = {order: np.zeros(size) for order, size in sizes.items()}
        self._columns, self._target = columns, target

    def add(self, batch: Samples) -> None:
        if batch.dtype != np.float64:
            batch = cached_kernel(_WIDENED, self._target)(X=batch, one=_ONE)
        for order, total in self.totals.items():
            source = programs.power_sum(order)
            with np.errstate(all="ignore"):
                total += packed_of(
                    programs.symmetric_result(order, source, {"X": batch}, self._target)
                )

    def pool(self, X: SharedRows) -> None:
        """Take in the sums of the other ranks."""
        for order, total in self.totals.items():
            self.totals[order] = X.summed(total)

    def means(self, rows: int) -> dict[int, SymmetricTensor]:
        """The moments, in the memory of the sums."""
        return {
            order: from_packed(np.divide(total, rows, out=total), order, self._columns)
            for order, total in self.totals.items()
        }


def raw_moment(parts: Iterable[Any], order: int, target: Target) -> SymmetricTensor:
    """The moment of the rows of one or more matrices together."""
    return mean_power((SharedRows(X, target) for X in parts), order)


def mean_power(parts: Iterable[SharedRows], order: int) -> SymmetricTensor:
    sums, rows = None, 0
    for X in parts:
        sums, rows = sums or Sums([order], X.shape[1], X.cores), rows + X.shape[0]
        for batch in batches(X.own, result_size=sums.size):
            sums.add(batch)
    assert sums is not None
    sums.pool(X)
    return sums.means(rows)[order]


def power_sums(X: SharedRows, orders: Collection[int]) -> dict[int, Array]:
    """The unique entries of the sums of the rows' outer powers, by their order."""
    sums = Sums(orders, X.shape[1], X.cores)
    if isinstance(X.own, np.ndarray):
        _add_padded(sums, batches(X.own), np.copyto)
    else:
        for batch in batches(X.own, result_size=sums.size):
            sums.add(batch)
    sums.pool(X)
    return sums.totals


def summarise(X: SharedRows, orders: Collection[int]) -> Summary:
    """Ranks find the mean together before any multiplies, so that their sums simply add."""
    pivot = X.pivot()

    def runs(**room: int) -> Iterator[Samples]:
        return (less_pivot(batch, pivot) for batch in batches(X.own, **room))

    measure = _summarise_dense if isinstance(X.own, np.ndarray) else _summarise_sparse
    found = measure(runs, X, orders)
    if pivot is None:
        return found
    mean = Point(pivot, np.zeros_like(pivot)).plus(found.mean.high).plus(found.mean.low)
    return found._replace(mean=mean)


def _summarise_dense(runs: _Runs, X: SharedRows, orders: Collection[int]) -> Summary:
    (rows, columns), target = X.shape, X.cores
    sums, zero = Sums(orders, columns, target), np.zeros(columns)
    first, total = next(runs(), None), cached_kernel(_SUM, target)
    rough = X.first(None if first is None else total(X=first, origin=zero) / first.shape[0])
    rough = np.nan_to_num(rough, posinf=0, neginf=0)
    with np.errstate(all="ignore"):
        rest = X.summed(sum((total(X=batch, origin=rough) for batch in runs()), zero)) / rows
    mean, centre = Point(rough, zero).plus(rest), cached_kernel(_CENTRED, target)
    _add_padded(sums, runs(), lambda out, X: centre(X=X, high=mean.high, low=mean.low, out=out))
    sums.pool(X)
    return Summary(rows, mean, sums.means(rows))


def _add_padded(sums: Sums, runs: Iterator[Samples], put: Callable[[Array, Any], object]) -> None:
    """Add what `put` writes to a buffer for each dense run. The first run is the longest."""
    buffer = None
    for batch in runs:
        rows, columns = batch.shape
        if buffer is None:
            buffer = allocate((_padded(rows, sums.size), columns), _ONE.dtype, "a batch of rows")
        put(buffer[:rows], batch)
        buffer[rows:] = 0
        sums.add(buffer)


def _padded(rows: int, size: int) -> int:
    """Rows of zeros add nothing, and let batches of any length share a few plans."""
    affordable = 1 << (_PRODUCTS_A_PLAN // size).bit_length()
    step = min(max(1 << (rows - 1).bit_length(), _SHORTEST_STEP), _LONGEST_STEP, affordable)
    return -(-rows // step) * step


def _summarise_sparse(runs: _Runs, X: SharedRows, orders: Collection[int]) -> Summary:
    """Only the columns that are over half full are centred, which at most doubles their entries.

    The mean of any other is within its standard deviation of zero, so little cancels when the
    moments are moved to the mean afterwards.
    """
    (rows, columns), target = X.shape, X.cores
    sums, zero = Sums(range(2, max(orders) + 1), columns, target), np.zeros(columns)
    total, nonzeros = cached_kernel(_SPARSE_SUM, target), cached_kernel(_NONZEROS, target)
    full = np.flatnonzero(X.summed(sum((nonzeros(X=batch) for batch in runs()), zero)) > rows / 2)
    origin, rest = zero.copy(), zero.copy()
    with np.errstate(all="ignore"):
        if len(full):
            own = sum((total(X=batch, one=_ONE) for batch in runs()), zero)
            origin[full] = X.summed(own)[full] / rows
            origin[~np.isfinite(origin)] = 0
        shift = sparse([full], origin[full], [columns])
        for batch in runs(filled=len(full), result_size=sums.size):
            if len(full):
                batch = cached_kernel(_SPARSE_CENTRED, target)(X=batch, origin=shift)
            rest += total(X=batch, one=_ONE)
            sums.add(batch)
    sums.pool(X)
    moments, rest = sums.means(rows), X.summed(rest) / rows
    central = {order: shifted(moments, order, -rest, target, mean=-1) for order in orders}
    return Summary(rows, Point(origin, zero).plus(rest), central)


def shifted(
    moments: Mapping[int, SymmetricTensor], order: int, step: Array, target: CPU, mean: int = 0
) -> SymmetricTensor:
    """A moment of rows to which `step` is added. Before, their mean is `mean * step`."""
    operands = {f"M{lower}": moments[lower] for lower in range(2, order + 1)}
    scalars = {"s": step, "w": np.float64(1 + order * mean)}
    source = programs.shifted_moment(order)
    return programs.symmetric_result(order, source, operands | scalars, target)


def merged(first: Summary, second: Summary, target: CPU) -> Summary:
    """Each part's moments are moved to the common mean, where they can be averaged."""
    rows = first.rows + second.rows
    with np.errstate(all="ignore"):
        larger, smaller = sorted((first, second), key=lambda part: -part.rows)
        mean = larger.mean.plus(smaller.mean.minus(larger.mean) * (smaller.rows / rows))
        # An infinite mean stays so, though its distance from the other is not a number.
        mean.high[:] = np.where(np.isnan(mean.high), first.mean.high + second.mean.high, mean.high)
        central = {}
        for order, tensor in first.central.items():
            total = np.zeros_like(packed_of(tensor))
            for part in (first, second):
                moved = shifted(part.central, order, part.mean.minus(mean), target)
                total += packed_of(moved) * (part.rows / rows)
            central[order] = from_packed(total, order, tensor.shape[0])
    return Summary(rows, mean, central)


def cumulant_orders(order: int) -> list[int]:
    """The central moments that a cumulant is made of."""
    return [*range(2, order - 1), order]


def cumulant_of(summary: Summary, order: int, target: CPU) -> SymmetricTensor:
    operands = {f"M{lower}": summary.central[lower] for lower in cumulant_orders(order)}
    if len(operands) == 1:
        return summary.central[order]
    return programs.symmetric_result(order, programs.cumulant_of_moments(order), operands, target)
