"""Native routines that draw entries and cells.

The generator is SplitMix64 used as a function of a counter: a draw depends only on the seed, the
batch and its place there, so threads can share a batch and a run can resume anywhere.

A task fills places `start` to `stop` of a stratum's `count`, in each of `batches` batches. Its
`coords` and `values` begin at the stratum's first place, and a batch has `size` places a mode.
Draw k comes from the k-th of `count` equal parts of the stratum. That keeps every entry's expected
number of draws, lowers the variance, and reads memory in order.
"""

from typing import Any

import numpy as np

from tcompiler.native.memory import Array
from tcompiler.native.routine import Routine

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MIX, _SECOND_MIX = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_ONE, _BIT_OF_WORD = np.uint64(1), np.uint64(63)
_FRACTION = 2.0**-53


def _random(stream: Any, counter: Any) -> Any:
    z = np.uint64(stream) + np.uint64(counter + 1) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * _FIRST_MIX
    z = (z ^ (z >> np.uint64(27))) * _SECOND_MIX
    return z ^ (z >> np.uint64(31))


def _fraction(stream: Any, counter: int) -> Any:
    return np.int64(_random(stream, counter) >> np.uint64(11)) * _FRACTION


def _within_part(stream: Any, part: int, length: float, total: int) -> Any:
    return min(np.int64((part + _fraction(stream, part)) * length), total - 1)


@Routine
def draw_entries(
    start: int,
    stop: int,
    count: int,
    size: int,
    seed: int,
    first_batch: int,
    batches: int,
    coords: Array,
    values: Array,
    order: int,
    entries: int,
    records: Array,
    width: int,
    stored: Array,
    stored_width: int,
) -> int:
    """`stored` is `records` seen as values, of which each record's last is its own."""
    for batch in range(batches):
        stream, base = _random(seed, first_batch + batch), batch * order * size
        # Positions first, so that the loop which waits for memory is short and runs far ahead.
        for place in range(start, stop):
            values[batch * size + place] = _within_part(stream, place, entries / count, entries)
        for place in range(start, stop):
            entry = np.int64(values[batch * size + place])
            values[batch * size + place] = stored[(entry + 1) * stored_width - 1]
            for mode in range(order):
                coords[base + mode * size + place] = records[entry * width + mode]
    return 0


def _key(coords: Array, first: int, step: int, order: int, multipliers: Array) -> Any:
    key = np.uint64(0)
    for mode in range(order):
        key += np.uint64(coords[first + mode * step]) * multipliers[mode]
    return key


def _marks(key: Any, hashed_words: int) -> tuple[Any, Any]:
    """A cell's word of the filter, and its bits there."""
    if not hashed_words:
        return key >> np.uint64(6), _ONE << (key & _BIT_OF_WORD)
    mixed = _random(key, 0)
    bits = _ONE << (mixed & _BIT_OF_WORD) | _ONE << (mixed >> np.uint64(6) & _BIT_OF_WORD)
    bits |= _ONE << (mixed >> np.uint64(12) & _BIT_OF_WORD)
    return (mixed >> np.uint64(32)) * np.uint64(hashed_words) >> np.uint64(32), bits


@Routine
def mark_entries(
    order: int,
    entries: int,
    records: Array,
    width: int,
    multipliers: Array,
    words: Array,
    hashed_words: int,
) -> int:
    for entry in range(entries):
        word, bits = _marks(_key(records, entry * width, 1, order, multipliers), hashed_words)
        words[word] |= bits
    return 0


def _search(
    coords: Array, first: int, step: int, order: int, entries: int, records: Array, width: int
) -> int:
    """The place of a cell among the sorted records, or -1."""
    low, high = 0, entries
    while low < high:
        middle, mode = (low + high) >> 1, 0
        while mode < order and records[middle * width + mode] == coords[first + mode * step]:
            mode += 1
        if mode == order:
            return middle
        if records[middle * width + mode] < coords[first + mode * step]:
            low = middle + 1
        else:
            high = middle
    return -1


@Routine
def draw_cells(
    start: int,
    stop: int,
    count: int,
    size: int,
    seed: int,
    first_batch: int,
    batches: int,
    coords: Array,
    values: Array,
    order: int,
    shape: Array,
) -> int:
    """One integer a mode, so that the number of cells is never needed. Their values are zero."""
    for batch in range(batches):
        streams, base = _random(seed, first_batch + batch), batch * order * size
        stream, extent = _random(streams, 0), shape[0]
        for place in range(start, stop):
            coords[base + place] = _within_part(stream, place, extent / count, extent)
            values[batch * size + place] = 0
        for mode in range(1, order):
            stream, extent = _random(streams, mode), shape[mode]
            for place in range(start, stop):
                coords[base + mode * size + place] = np.int64(_fraction(stream, place) * extent)
    return 0


@Routine
def settle_cells(
    start: int,
    stop: int,
    count: int,
    size: int,
    seed: int,
    first_batch: int,
    batches: int,
    coords: Array,
    values: Array,
    order: int,
    entries: int,
    records: Array,
    width: int,
    stored: Array,
    stored_width: int,
    multipliers: Array,
    words: Array,
    hashed_words: int,
    shape: Array,
    rejects: int,
) -> int:
    """Give each drawn cell that is an entry its value, or with `rejects`, draw it again."""
    for batch in range(batches):
        streams = _random(_random(seed, first_batch + batch), order)
        for place in range(start, stop):
            first, tries = batch * order * size + place, 0
            while True:
                word, bits = _marks(_key(coords, first, size, order, multipliers), hashed_words)
                if words[word] & bits != bits:
                    break
                if hashed_words or not rejects:
                    entry = _search(coords, first, size, order, entries, records, width)
                    if entry < 0:
                        break
                    if not rejects:
                        values[batch * size + place] = stored[(entry + 1) * stored_width - 1]
                        break
                # From the whole tensor: within its part, a crowded part's zeros would gain.
                for mode in range(order):
                    fraction = _fraction(_random(streams, place), tries * order + mode)
                    coords[first + mode * size] = np.int64(fraction * shape[mode])
                tries += 1
    return 0


@Routine
def read_cells(
    start: int,
    stop: int,
    count: int,
    size: int,
    seed: int,
    first_batch: int,
    batches: int,
    coords: Array,
    values: Array,
    order: int,
    strides: Array,
    elements: Array,
) -> int:
    """Give each drawn cell its value in a dense tensor."""
    for batch in range(batches):
        for place in range(start, stop):
            key = _key(coords, batch * order * size + place, size, order, strides)
            values[batch * size + place] = elements[key]
    return 0


@Routine
def pack_records(
    start: int, stop: int, column: Array, records: Array, width: int, slot: int
) -> int:
    for entry in range(start, stop):
        records[entry * width + slot] = column[entry]
    return 0
