"""Where the unique entries of a symmetric tensor lie, and expanding them.

They are in colexicographic order: sorted coordinates i0 <= i1 <= ... have the position
sum_k C(i_k + k, k + 1). So the tensor of a smaller extent is a prefix of that of a larger one.
"""

import itertools

import numpy as np

from tcompiler.native.functions import repays_loading
from tcompiler.native.memory import CACHE_LINE, Array
from tcompiler.native.routine import Routine

_ENTRIES_A_TASK = 1 << 18


def packed_size(order: int, extent: int) -> int:
    """C(extent + order - 1, order), by steps that an open extent can follow."""
    count = 1
    for n in range(order):
        count = count * (extent + n) // (n + 1)
    return count


def offsets(order: int, extent: int) -> Array:
    """`[k, i]` is what the coordinate `i` adds to a position, as the `k`th smallest."""
    table = np.empty((order, extent), np.int64)
    table[0] = np.arange(extent)
    for k in range(1, order):
        np.cumsum(table[k - 1], out=table[k])
    return table


def positions(coordinates: Array, table: Array) -> Array:
    """Where entries lie. `coordinates` has a row for each mode, and need not be sorted."""
    ordered = np.sort(coordinates, axis=0)
    found: Array = table[0][ordered[0]]
    for row, coordinate in zip(table[1:], ordered[1:], strict=True):
        found += row[coordinate]
    return found


def coordinates_at(start: int, stop: int, table: Array) -> Array:
    """The sorted coordinates of a run of positions, with a row for each mode."""
    rest = np.arange(start, stop)
    found = np.empty((len(table), len(rest)), np.int64)
    for k in reversed(range(len(table))):
        found[k] = np.searchsorted(table[k], rest, side="right") - 1
        rest -= table[k][found[k]]
    return found


def multiplicities(coordinates: Array) -> Array:
    """How many entries of the dense tensor each column of sorted coordinates stands for."""
    counts, run = np.ones((2, coordinates.shape[1]))
    for k in range(1, len(coordinates)):
        run = np.where(coordinates[k] == coordinates[k - 1], run + 1, 1)
        counts = counts * (k + 1) / run
    return np.asarray(counts)


def expand(packed: Array, table: Array, first: int, fibres: Array, threads: int) -> None:
    """Fill `fibres` with the dense tensor's fibres along its last mode, from number `first`."""
    order, extent = table.shape
    tasks = min(-(-fibres.size // _ENTRIES_A_TASK), 8 * threads, len(fibres))
    if not tasks:
        return
    if not repays_loading(fibres.size):
        step = max(_ENTRIES_A_TASK // extent, 1)
        for start in range(0, len(fibres), step):
            part = fibres[start : start + step]
            leading = (first + start + np.arange(len(part))).repeat(extent)
            coordinates = [np.tile(np.arange(extent), len(part))]
            for _ in range(order - 1):
                leading, coordinate = np.divmod(leading, extent)
                coordinates.append(coordinate)
            part[...] = packed[positions(np.array(coordinates), table)].reshape(part.shape)
        return
    # Only the size of an element matters, so few versions are compiled.
    word = np.dtype(f"u{packed.itemsize}") if packed.itemsize <= 8 else packed.dtype
    scratch = np.empty((tasks, order + CACHE_LINE), np.int64)
    cuts = itertools.pairwise(len(fibres) * task // tasks for task in range(tasks + 1))
    common = packed.view(word), table, order, extent
    _expand.map(
        [
            (*common, first + start, stop - start, fibres[start:stop].view(word), own)
            for (start, stop), own in zip(cuts, scratch, strict=True)
        ],
        threads,
    )


@Routine
def _expand(
    packed: Array,
    table: Array,
    order: int,
    extent: int,
    first: int,
    count: int,
    dense: Array,
    others: Array,
) -> int:
    for fibre in range(count):
        rest = first + fibre
        for known in range(order - 1):
            coordinate = rest % extent
            rest //= extent
            k = known
            while k > 0 and others[k - 1] > coordinate:
                others[k] = others[k - 1]
                k -= 1
            others[k] = coordinate
        others[order - 1] = extent
        base = 0
        for k in range(order - 1):
            base += table[(k + 1) * extent + others[k]]
        # The last coordinate starts as the smallest, and passes the others one by one.
        start = 0
        for k in range(order):
            stop = others[k]
            for last in range(start, stop):
                dense[fibre * extent + last] = packed[base + table[k * extent + last]]
            if k < order - 1:
                base += table[k * extent + stop] - table[(k + 1) * extent + stop]
            start = stop
    return 0
