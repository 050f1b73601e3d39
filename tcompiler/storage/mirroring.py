"""All the entries of a symmetric sparse tensor, from one of each set that mirror one another."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.native.memory import allocate
from tcompiler.native.routine import Routine
from tcompiler.storage.convert import assemble, check_count
from tcompiler.storage.elements import POSITION, coordinate_type
from tcompiler.storage.formats import Format
from tcompiler.storage.layout import Layout


def _reverse(row: Any, low: int, high: int) -> int:
    while low < high - 1:
        row[low], row[high - 1] = row[high - 1], row[low]
        low, high = low + 1, high - 1
    return 0


def _next_ordering(row: Any, low: int, high: int) -> int:
    """Put a run in its next lexicographic order; or after the last, sort it and give zero."""
    pivot = high - 2
    while pivot >= low and row[pivot] >= row[pivot + 1]:
        pivot -= 1
    _reverse(row, pivot + 1, high)
    if pivot < low:
        return 0
    larger = pivot + 1
    while row[larger] <= row[pivot]:
        larger += 1
    row[pivot], row[larger] = row[larger], row[pivot]
    return 1


@Routine
def _list_orderings(
    unique: Any, count: int, ends: Any, axes: int, row: Any, listed: Any, sources: Any, room: int
) -> int:
    """Count each entry's orderings within the runs of modes that `ends` gives; with room, list."""
    total = 0
    for entry in range(count):
        for axis in range(axes):
            for mode in range(ends[axis], ends[axis + 1]):
                place, coordinate = mode, unique[mode * count + entry]
                while place > ends[axis] and row[place - 1] > coordinate:
                    row[place] = row[place - 1]
                    place -= 1
                row[place] = coordinate
        axis = 0
        while axis < axes:
            if room:
                sources[total] = entry
                for mode in range(ends[axes]):
                    listed[mode * room + total] = row[mode]
            total, axis = total + 1, 0
            while axis < axes and not _next_ordering(row, ends[axis], ends[axis + 1]):
                axis += 1
    return total


def mirrored(
    unique: Layout, groups: Sequence[Sequence[int]], format: Format, threads: int
) -> Layout:
    """`unique` with every ordering of each entry's coordinates within these groups of modes."""
    shape, (columns, values) = unique.shape, unique.entries()
    modes, kind = [mode for group in groups for mode in group], coordinate_type(max(shape))
    given = np.array([columns[mode] for mode in modes], kind)
    ends, row = np.cumsum([0, *map(len, groups)]), np.empty(len(modes), kind)
    common = (given, len(values), ends, len(groups), row)
    total = _list_orderings(*common, row, np.empty(0, POSITION), 0)
    check_count(total)
    what = f"a symmetric tensor of {total:,} entries"
    listed, sources = allocate((len(modes), total), kind, what), allocate((total,), POSITION, what)
    _list_orderings(*common, listed, sources, total)
    arrays = [
        listed[modes.index(mode)].astype(coordinate_type(extent), copy=False)
        if mode in modes
        else columns[mode][sources]
        for mode, extent in enumerate(shape)
    ]
    arrays.append(values[sources])
    del listed, sources, given, common
    return assemble(arrays, shape, format, threads)
