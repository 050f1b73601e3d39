"""Splitting a block of CSV text into the cells of chosen columns, in native code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcompiler.native.memory import Array
from tcompiler.native.routine import Routine

FINISHED, OPEN_QUOTE, BAD_QUOTE, RAGGED = range(4)

_NEWLINE, _SPACE, _TAB, _QUOTE, _HASH = b'\n \t"#'
_HASH_START, _HASH_STEP = np.uint64(0xCBF29CE484222325), np.uint64(0x9E3779B97F4A7C15)


class Cells(NamedTuple):
    """One column of a block: spans of `text`, without quotes, NULs and blanks around them."""

    text: Array
    starts: Array
    ends: Array
    hashes: Array

    def select(self, rows: Array) -> "Cells":
        return Cells(self.text, self.starts[rows], self.ends[rows], self.hashes[rows])


class Split(NamedTuple):
    """The rows of a block, up to the one at `stop_byte` that `status` says is unfinished or bad.

    Lines count from 0 in the block, and `width` is the number of cells in a ragged row.
    """

    columns: list[Cells]
    lines: Array
    status: int
    stop_byte: int
    stop_line: int
    width: int


class Splitter:
    """A row has `named` cells, and then empty ones up to `widest`. Empty rows are skipped."""

    def __init__(self, separator: str, named: int, widest: int, chosen: Sequence[int]) -> None:
        self._layout, self._count = (ord(separator), named, widest), len(chosen)
        self._slots = np.full(named, -1, np.int64)
        self._slots[list(chosen)] = range(len(chosen))

    def __call__(self, block: bytes) -> Split:
        # The spare row is for one that turns out empty or wrong.
        capacity = min(block.count(b"\n"), len(block) // len(self._slots)) + 1
        starts, ends = np.empty((2, self._count, capacity), np.int32)
        hashes, lines = np.empty(starts.shape, np.uint64), np.empty(capacity, np.int64)
        text, stop = np.empty(len(block) + 1, np.uint8), np.zeros(4, np.int64)
        outputs = (capacity, text, starts, ends, hashes, lines, stop)
        rows = _split(
            np.frombuffer(block, np.uint8), len(block), *self._layout, self._slots, *outputs
        )
        spans = zip(starts[:, :rows], ends[:, :rows], hashes[:, :rows], strict=True)
        return Split([Cells(text, *span) for span in spans], lines[:rows], *stop.tolist())


@Routine
def _split(
    block: Array,
    length: int,
    separator: int,
    named: int,
    widest: int,
    slots: Array,
    capacity: int,
    text: Array,
    starts: Array,
    ends: Array,
    hashes: Array,
    lines: Array,
    stop: Array,
) -> int:
    """Gives the number of rows. `block` ends with a line feed, which ends every unquoted cell."""
    at, line, row, used = 0, 0, 0, 0
    while at < length:
        stop[1], stop[2] = at, line
        # `filled` is the number of cells up to the last one that holds text.
        width, filled, commented = 0, 0, block[at] == _HASH
        lines[row] = line
        while True:
            while block[at] != separator and (block[at] == _SPACE or block[at] == _TAB):
                at += 1
            first, start, quoted = at, used, False
            if block[at] == _QUOTE:
                at, used, breaks, spans_cells = _unquote(
                    block, at + 1, length, separator, text, used
                )
                if at >= length:
                    stop[0] = OPEN_QUOTE
                    return row
                while block[at] != separator and (block[at] == _SPACE or block[at] == _TAB):
                    at += 1
                quoted = block[at] == separator or block[at] == _NEWLINE
                if quoted:
                    line += breaks
                elif spans_cells:
                    stop[0] = BAD_QUOTE
                    return row
                else:
                    # The quotes were part of the text, as in: "Fats" Waller.
                    at, used = first, start
            while not quoted and block[at] != separator and block[at] != _NEWLINE:
                text[used] = block[at]
                used += block[at] != 0
                at += 1
            while used > start and _is_blank(text[used - 1]):
                used -= 1
            while start < used and _is_blank(text[start]):
                start += 1
            if width < named and slots[width] >= 0:
                place = slots[width] * capacity + row
                starts[place], ends[place], hashes[place] = start, used, _hash(text, start, used)
            width += 1
            if used > start:
                filled = width
            at += 1
            if block[at - 1] == _NEWLINE:
                break
        line += 1
        if filled == 0 or (commented and width == 1 < named):
            continue
        if not filled <= named <= width <= widest:
            stop[0], stop[3] = RAGGED, width
            return row
        row += 1
    stop[1], stop[2] = at, line
    return row


def _unquote(
    block: Array, at: int, length: int, separator: int, text: Array, used: int
) -> tuple[int, int, int, bool]:
    """Copy up to the closing quote. Gives the places after it, the line breaks inside, and
    whether the text would be several cells without its quotes."""
    breaks, spans_cells = 0, False
    while at < length:
        character = block[at]
        at += 1
        if character == _QUOTE:
            if block[at] != _QUOTE:
                break
            at += 1
        breaks += character == _NEWLINE
        spans_cells = spans_cells or character in (_NEWLINE, separator)
        text[used] = character
        used += character != 0
    return at, used, breaks, spans_cells


def _is_blank(character: int) -> bool:
    return character == _SPACE or _TAB <= character <= _NEWLINE


def _hash(text: Array, start: int, end: int) -> Any:
    mixed = _HASH_START
    for at in range(start, end):
        mixed = (mixed ^ np.uint64(text[at])) * _HASH_STEP
    return (mixed ^ mixed >> np.uint64(32)) * _HASH_STEP
