"""Putting the cells of one row of a workspace in order, for generated source.

A comparison sort would mispredict a branch at every other step. A short row is ranked in vector
lanes instead, and a long one is read off a tree of bits.
"""

from typing import Any

import numpy as np
from numba import int32, int64

from tcompiler.backends.cpu import lanes as rows
from tcompiler.backends.cpu.intrinsics import load, shifted, splat, store
from tcompiler.backends.cpu.lanes import Lanes
from tcompiler.native.compiler import callee, intrinsic

_MOST_RANKED = 96
_KEYS_AT_ONCE = 32
_Keys = Lanes(int32, _KEYS_AT_ONCE, per_register=8)
_ONE = np.uint64(1)


@intrinsic
def _exceeds(typing: Any, a: Any, b: Any) -> Any:
    """Minus one in each lane where `a` is the greater, and zero in the others."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def compare(x: Any, y: Any) -> Any:
            return builder.sext(builder.icmp_signed(">", x, y), x.type)

        return rows.each_register(builder, compare, args)

    return a(a, a), emit


@intrinsic
def _lowest_bit(typing: Any, word: Any) -> Any:
    return int64(word), lambda context, builder, _, args: builder.cttz(args[0], rows.BIT(1))


@callee
def _rank(cells: Any, count: int, ordered: Any, ranks: Any) -> None:
    for first in range(0, count, _KEYS_AT_ONCE):
        keys, smaller = load(_Keys, cells, first), splat(_Keys, 0)
        for other in range(count):
            smaller = smaller - _exceeds(keys, splat(_Keys, cells[other]))
        store(ranks, 0, smaller)
        for lane in range(min(_KEYS_AT_ONCE, count - first)):
            ordered[ranks[lane]] = cells[first + lane]


@callee
def _expand(words: Any, count: int, bits: Any, numbers: Any) -> int:
    """List the bits that are set in some words, and clear them."""
    listed = 0
    for place in range(count):
        number = words[place]
        word, bits[number] = bits[number], 0
        while word:
            numbers[listed] = (number << 6) + _lowest_bit(word)
            listed += 1
            word &= word - _ONE
    return listed


@callee
def sort_distinct(cells: Any, count: int, ordered: Any, bits: Any, size: int) -> None:
    if count <= _MOST_RANKED:
        _rank(cells, count, ordered, shifted(ordered, count))
        return
    middle = shifted(bits, (size >> 6) + 1)
    top = shifted(middle, (size >> 12) + 1)
    for place in range(count):
        cell = cells[place]
        bits[cell >> 6] |= _ONE << np.uint64(cell & 63)
        middle[cell >> 12] |= _ONE << np.uint64(cell >> 6 & 63)
        if size >> 18:
            top[cell >> 18] |= _ONE << np.uint64(cell >> 12 & 63)
    words = (size >> 18) + 1
    if size >> 18:
        for word in range(words):
            cells[word] = word
        words = _expand(cells, words, top, ordered)
    else:
        words = (size >> 12) + 1
        for word in range(words):
            ordered[word] = word
    _expand(cells, _expand(ordered, words, middle, cells), bits, ordered)
