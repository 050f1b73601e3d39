"""Sorting entries by coordinates: stable counting passes, from the least significant key.

Coordinates are never joined into one number, so no shape can overflow a key.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tcompiler.native.functions import repays_loading
from tcompiler.native.memory import Array, require
from tcompiler.native.routine import Routine
from tcompiler.storage.elements import POSITION

# More buckets than this no longer keep a line each in the second-level cache.
DIGIT_BITS = 15
ENTRIES_A_THREAD = 50_000


class Key(NamedTuple):
    """A sort key: one mode's coordinate without its lowest `shift` bits."""

    mode: int
    shift: int = 0


class _Digit(NamedTuple):
    mode: int
    shift: int
    bits: int


@Routine
def _count_digits(start: int, stop: int, keys: Array, shift: int, mask: int, counts: Array) -> int:
    for entry in range(start, stop):
        counts[(keys[entry] >> shift) & mask] += 1
    return 0


@Routine
def _distribute(
    start: int,
    stop: int,
    keys: Array,
    shift: int,
    mask: int,
    cursors: Array,
    source: Array,
    target: Array,
) -> int:
    for entry in range(start, stop):
        digit = (keys[entry] >> shift) & mask
        place = cursors[digit]
        cursors[digit] = place + 1
        target[place] = source[entry]
    return 0


def keys_to_sort(wanted: Sequence[Key], present: Sequence[Key]) -> Sequence[Key]:
    """The leading keys of `wanted` that entries already sorted by `present` still need."""
    for count in range(len(wanted)):
        rest = [key for key in present if key not in wanted[:count]]
        if rest[: len(wanted) - count] == list(wanted[count:]):
            return wanted[:count]
    return wanted


def _digits(keys: Sequence[Key], shape: Sequence[int]) -> list[_Digit]:
    digits = []
    for mode, shift in reversed(keys):
        bits = (max(shape[mode] - 1, 0) >> shift).bit_length()
        passes = -(-bits // DIGIT_BITS)
        for number in range(passes):
            width = -(-bits // passes)
            digits.append(_Digit(mode, shift + number * width, width))
    return digits


def count_passes(keys: Sequence[Key], shape: Sequence[int]) -> int:
    return len(_digits(keys, shape))


def sort(arrays: list[Array], keys: Sequence[Key], shape: Sequence[int], threads: int) -> None:
    """Replace `arrays`, the coordinates by mode and then the values, by stably sorted copies.

    They are replaced one at a time, so that each old one can be freed at once.
    """
    count = len(arrays[0])
    if count < 2 or not keys:
        return
    require(sum(array.nbytes for array in arrays), f"sorting {count:,} entries")
    if not repays_loading(count):
        for mode, shift, bits in _digits(keys, shape):
            digits = (arrays[mode] >> shift & (1 << bits) - 1).astype(np.uint16)
            order = np.argsort(digits, kind="stable")
            for slot in range(len(arrays)):
                arrays[slot] = arrays[slot][order]
        return
    parts = max(1, min(threads, count // ENTRIES_A_THREAD))
    spans = [(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
    for mode, shift, bits in _digits(keys, shape):
        digit = (arrays[mode], shift, (1 << bits) - 1)
        counts = np.zeros((parts, 1 << bits), POSITION)
        _count_digits.map([(*s, *digit, c) for s, c in zip(spans, counts, strict=True)], threads)
        by_digit = counts.T.ravel()
        starts = (np.cumsum(by_digit, dtype=POSITION) - by_digit).reshape(-1, parts).T
        for slot in range(len(arrays)):
            source = arrays[slot]
            arrays[slot] = np.empty_like(source)
            move = (_as_bits(source), _as_bits(arrays[slot]))
            tasks = [(*s, *digit, c, *move) for s, c in zip(spans, starts.copy(), strict=True)]
            _distribute.map(tasks, threads)


def _as_bits(array: Array) -> Array:
    """One compiled routine serves all element types of a size."""
    return array.view(np.complex128 if array.itemsize == 16 else f"u{array.itemsize}")
