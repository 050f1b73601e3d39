"""Sorting entries by stable counting passes, as `storage/sorting.py` does."""

from tcompiler.backends.cpu.export.runtime.arrays import copy_element
from tcompiler.backends.cpu.export.runtime.memory import discard_one, obtain
from tcompiler.backends.cpu.export.runtime.primitives import load, store, zero
from tcompiler.backends.cpu.export.runtime.records import WORD, At, record
from tcompiler.backends.cpu.export.runtime.threads import in_parts, parts_for
from tcompiler.backends.cpu.export.runtime.trees import POSITION
from tcompiler.storage.sorting import DIGIT_BITS, ENTRIES_A_THREAD

# An array with an element for each entry. Those of a key are below `limit`.
COLUMN = record("elements", "width", "limit")
_PASS = record("column", "shift", "buckets", "cursors", "places", "sorted")
_FEWEST_BITS = 8


def column_at(columns: At, number: int) -> At:
    return columns + number * COLUMN * WORD


def first_difference(columns: At, first: int, keys: int, entry: int) -> int:
    """The first key, from `first` on, in which an entry differs from the one before it."""
    for key in range(first, keys):
        column = column_at(columns, key)
        elements, width = column.elements, column.width
        if load(elements, entry, width) != load(elements, entry - 1, width):
            return key
    return keys


def descends(columns: At, key: int, entry: int) -> At:
    column = column_at(columns, key)
    return load(column.elements, entry, column.width) < load(
        column.elements, entry - 1, column.width
    )


def _is_sorted(columns: At, first: int, keys: int, count: int) -> bool:
    for entry in range(1, count):
        key = first_difference(columns, first, keys, entry)
        if key < keys and descends(columns, key, entry):
            return False
    return True


def _bits_of(number: int) -> int:
    bits = 0
    while number >> bits > 0:
        bits += 1
    return bits


def sort_entries(run: At, owner: At, columns: At, keys: int, count: int) -> None:
    """Replace the keys' arrays, and the values' after them, by sorted ones of `owner`."""
    needed = 0
    while not _is_sorted(columns, needed, keys, count):
        needed += 1
    if not needed:
        return
    parts = parts_for(run, count, ENTRIES_A_THREAD)
    widest = max(min(_bits_of(count), DIGIT_BITS), _FEWEST_BITS)
    cursors = obtain(run, owner, (parts << widest) * POSITION)
    places = obtain(run, owner, count * POSITION)
    for back in range(needed):
        key = column_at(columns, needed - 1 - back)
        bits = _bits_of(key.limit - 1)
        passes = -(-bits // widest)
        for number in range(passes):
            digit = -(-bits // passes)
            work: At = [key, number * digit, 1 << digit, cursors, 0, 0]
            zero(cursors, (parts << digit) * POSITION)
            in_parts(run, _count_digits, work, count, parts)
            _accumulate(cursors, 1 << digit, parts)
            work.places = places
            in_parts(run, _count_digits, work, count, parts)
            for array in range(keys + 1):
                column = column_at(columns, array)
                work.column, work.sorted = column, obtain(run, owner, count * column.width)
                in_parts(run, _distribute, work, count, parts)
                discard_one(run, owner, column.elements)
                column.elements = work.sorted
    discard_one(run, owner, places)


def _count_digits(frame: At) -> None:
    """Once the counts are cursors, this also notes each entry's place."""
    work = frame.work
    keys, width, shift, mask = work.column.elements, work.column.width, work.shift, work.buckets - 1
    cursors, places = work.cursors + frame.part * work.buckets * POSITION, work.places
    for entry in range(frame.low, frame.high):
        digit = load(keys, entry, width) >> shift & mask
        place = load(cursors, digit, POSITION)
        store(cursors, digit, POSITION, place + 1)
        if places:
            store(places, entry, POSITION, place)


def _accumulate(cursors: At, buckets: int, parts: int) -> None:
    total = 0
    for digit in range(buckets):
        for part in range(parts):
            count = load(cursors, part * buckets + digit, POSITION)
            store(cursors, part * buckets + digit, POSITION, total)
            total += count


def _distribute(frame: At) -> None:
    work = frame.work
    source, width, target, places = (
        work.column.elements,
        work.column.width,
        work.sorted,
        work.places,
    )
    if width == 4:
        for entry in range(frame.low, frame.high):
            store(target, load(places, entry, POSITION), 4, load(source, entry, 4))
    else:
        for entry in range(frame.low, frame.high):
            copy_element(target, load(places, entry, POSITION), source, entry, width)
