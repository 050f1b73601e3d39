"""Checking index arrays that are not ours, as generated code checks no bounds."""

from collections.abc import Sequence

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.native.functions import repays_loading
from tcompiler.native.memory import Array
from tcompiler.native.routine import Routine

_OUTSIDE, _DESCENDS, _REPEATS, _BAD_STARTS = 1, 2, 4, 8
_SCANNED_TYPES = (np.dtype(np.int32), np.dtype(np.int64))


@Routine
def _scan_rows(rows: int, starts: Array, count: int, indices: Array, extent: int) -> int:
    # One flat loop has no exit to mispredict; the descents between rows are then taken back.
    descents, previous, highest = 0, np.int64(-1), np.uint64(0)
    for entry in range(count):
        index = np.int64(indices[entry])
        highest = max(highest, np.uint64(index))
        descents += int(index <= previous)
        previous = index
    for row in range(rows):
        start, stop = starts[row], starts[row + 1]
        if not start <= stop <= count:
            return _BAD_STARTS
        if 0 < start < stop:
            descents -= indices[start] <= indices[start - 1]
    if count and highest >= np.uint64(extent):
        return _OUTSIDE
    return _DESCENDS if descents else 0


@Routine
def _scan_column(count: int, indices: Array, extent: int, ties: Array) -> int:
    """`ties` flags the entries that equal the one before in all the columns so far."""
    descends, repeats, previous, highest = 0, 0, np.int64(-1), np.uint64(0)
    for entry in range(count):
        index, tied = np.int64(indices[entry]), ties[entry]
        highest = max(highest, np.uint64(index))
        descends |= tied & (index < previous)
        tied &= index == previous
        ties[entry] = tied
        repeats |= tied
        previous = index
    if count and highest >= np.uint64(extent):
        return _OUTSIDE
    return descends * _DESCENDS + repeats * _REPEATS


def _rows_in_numpy(rows: int, starts: Array, count: int, indices: Array, extent: int) -> int:
    if (starts[1:] < starts[:-1]).any():
        return _BAD_STARTS
    if _is_outside(indices := indices[:count], extent):
        return _OUTSIDE
    descends = np.zeros(count + 1, bool)
    descends[1:count] = indices[1:] <= indices[:-1]
    descends[starts] = False
    return _DESCENDS * bool(descends.any())


def _column_in_numpy(count: int, indices: Array, extent: int, ties: Array) -> int:
    if _is_outside(indices, extent):
        return _OUTSIDE
    descends = (ties[1:] & (indices[1:] < indices[:-1])).any()
    ties[1:] &= indices[1:] == indices[:-1]
    return _DESCENDS * bool(descends) + _REPEATS * bool(ties[1:].any())


def _is_outside(indices: Array, extent: int) -> bool:
    return len(indices) > 0 and not 0 <= int(indices.min()) <= int(indices.max()) < extent


def index_array(given: Array, name: str) -> Array:
    """`given` in a form that the scans can read, which it usually has already."""
    array = np.asarray(given)
    if array.dtype.kind not in "iu" and array.size:
        raise InvalidType(f"its {name} have element type {array.dtype}, and must be integers")
    if array.ndim != 1:
        raise InvalidValue(f"its {name} have shape {array.shape}, and must have one mode")
    if array.dtype in _SCANNED_TYPES and array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.astype(np.int64)


def check_columns(columns: Sequence[Array], modes: Sequence[int], shape: Sequence[int]) -> bool:
    """Refuse a coordinate out of range, and say whether the entries are sorted and distinct."""
    count = len(columns[0])
    ties, found, descends = np.ones(count, np.uint8), 0, False
    scan = _scan_column if repays_loading(count) else _column_in_numpy
    for mode, column in zip(modes, columns, strict=True):
        found = scan(count, column, shape[mode], ties)
        if found == _OUTSIDE:
            raise _out_of_range(column, shape[mode])
        descends |= bool(found & _DESCENDS)
    return not (descends or found & _REPEATS)


def check_rows(starts: Array, indices: Array, rows: int, extent: int) -> bool:
    """The same for compressed rows. The arrays may have room beyond the last row's end."""
    if len(starts) != rows + 1:
        raise InvalidValue(f"it needs {counted(rows + 1, 'index pointer')}, and has {len(starts)}")
    count = int(starts[-1])
    if starts[0] != 0 or not 0 <= count <= len(indices):
        raise InvalidValue(
            f"its index pointers run from {starts[0]} to {count}, "
            f"and must run from 0 to at most its {counted(len(indices), 'entry')}"
        )
    scan = _scan_rows if repays_loading(count) else _rows_in_numpy
    found = scan(rows, starts, count, indices, extent)
    if found == _BAD_STARTS:
        at = int(np.argmax(starts[1:] < starts[:-1]))
        raise InvalidValue(f"its index pointers fall from {starts[at]} to {starts[at + 1]}")
    if found == _OUTSIDE:
        raise _out_of_range(indices, extent)
    return not found


def _out_of_range(indices: Array, extent: int) -> InvalidValue:
    entry = int(np.argmax((indices < 0) | (indices >= extent)))
    return InvalidValue(
        f"entry {entry} has index {indices[entry]}, which is out of range for extent {extent}"
    )
