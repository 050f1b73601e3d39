"""Numbering the distinct texts of a column in the order met, with a native hash table."""

from typing import NamedTuple

import numpy as np

from tcompiler.io.events.cells import Cells
from tcompiler.io.problems import Defect
from tcompiler.io.team import ReadingTeam
from tcompiler.native.memory import Array, require
from tcompiler.native.routine import Routine

MAX_WORDS = (1 << 31) - 1

_BATCH, _WORDS_IN_CACHE = 128, 4096
_EMPTY, _HALF_WORD, _LOW_HALF = map(np.uint64, (0, 32, (1 << 32) - 1))


class Words(NamedTuple):
    """Distinct texts, each ended by a NUL, and the line on which each was first met."""

    text: bytes
    lines: Array


class Vocabulary:
    """The words lie one after another, each ended by a NUL, which no cell holds.

    A slot of the table has the upper half of a word's hash, and then its number plus 1.
    """

    def __init__(self) -> None:
        self.count = 0
        self._table = np.zeros(2, np.uint64)
        self._text = np.empty(0, np.uint8)
        self._offsets, self._lines = np.zeros(1, np.int64), np.empty(0, np.int64)

    @property
    def text(self) -> bytes:
        return self._text[: self._offsets[self.count]].tobytes()

    @property
    def lines(self) -> Array:
        """The line on which each word was first met."""
        return self._lines[: self.count]

    def merged(self, team: ReadingTeam) -> tuple[Words, Array | slice]:
        """The words of all members in the order met, and where this one's are among them."""
        if team.size == 1:
            return Words(self.text, self.lines), slice(None)
        firsts: dict[bytes, int] = {}
        for text, lines in team.everyones((self.text, self.lines)):
            for word, line in zip(text.split(b"\0"), lines.tolist(), strict=False):
                firsts.setdefault(word, line)
        places = {word: place for place, word in enumerate(firsts)}
        own = np.array([places[word] for word in self.text.split(b"\0")[:-1]], np.int64)
        return Words(b"\0".join([*firsts, b""]), np.array([*firsts.values()], np.int64)), own

    def number(self, cells: Cells, lines: Array) -> Array:
        """The number of each cell's word."""
        most = self.count + len(lines)
        if most > MAX_WORDS:
            raise Defect(f"a column holds at most {MAX_WORDS:,} distinct labels")
        used = int(self._offsets[self.count])
        self._text = _with_room(self._text, used + len(cells.text) + len(lines))
        self._offsets, self._lines = (
            _with_room(self._offsets, most + 1),
            _with_room(self._lines, most),
        )
        if 2 * most > len(self._table):
            size = 1 << (2 * most - 1).bit_length()
            require(8 * size, f"a table of {self.count:,} labels")
            old, self._table = self._table, np.zeros(size, np.uint64)
            _move(old, len(old), self._table, size.bit_length() - 1)
        numbers = np.empty(len(lines), np.int32)
        table = (self._table, len(self._table).bit_length() - 1)
        words = (self.count, self._text, self._offsets, self._lines)
        self.count = _number(len(lines), *cells, lines, *table, *words, numbers)
        return numbers


def _with_room(array: Array, length: int) -> Array:
    if length <= len(array):
        return array
    require(2 * length * array.itemsize, "the labels of a column")
    larger = np.empty(2 * length, array.dtype)
    larger[: len(array)] = array
    return larger


@Routine
def _move(old: Array, length: int, table: Array, bits: int) -> int:
    for place in range(length):
        if old[place] != _EMPTY:
            slot = np.int64(old[place] >> np.uint64(64 - bits))
            while table[slot] != _EMPTY:
                slot = (slot + 1) & ((1 << bits) - 1)
            table[slot] = old[place]
    return 0


@Routine
def _number(
    rows: int,
    cells: Array,
    starts: Array,
    ends: Array,
    hashes: Array,
    lines: Array,
    table: Array,
    bits: int,
    count: int,
    text: Array,
    offsets: Array,
    first_lines: Array,
    numbers: Array,
) -> int:
    """Gives the new number of words."""
    mask = (1 << bits) - 1
    for row in range(rows):
        if row % _BATCH == 0 and count > _WORDS_IN_CACHE:
            _fetch(row, min(row + _BATCH, rows), hashes, table, bits, text, offsets, numbers)
        start, length = starts[row], ends[row] - starts[row]
        upper = hashes[row] >> _HALF_WORD
        slot = np.int64(hashes[row] >> np.uint64(64 - bits))
        while True:
            if table[slot] == _EMPTY:
                word, at = np.int64(count), offsets[count]
                for place in range(length):
                    text[at + place] = cells[start + place]
                text[at + length] = 0
                first_lines[word] = lines[row]
                count += 1
                offsets[count] = at + length + 1
                table[slot] = upper << _HALF_WORD | np.uint64(count)
                break
            if table[slot] >> _HALF_WORD == upper:
                word = np.int64(table[slot] & _LOW_HALF) - 1
                at, same = offsets[word], 0
                while same < length and text[at + same] == cells[start + same]:
                    same += 1
                if same == length and text[at + length] == 0:
                    break
            slot = (slot + 1) & mask
        numbers[row] = word
    return count


def _fetch(
    start: int,
    stop: int,
    hashes: Array,
    table: Array,
    bits: int,
    text: Array,
    offsets: Array,
    scratch: Array,
) -> None:
    """Touch what some rows will probably need. These loads are independent, so misses overlap."""
    for row in range(start, stop):
        slot = np.int64(hashes[row] >> np.uint64(64 - bits))
        slot += table[slot] >> _HALF_WORD != hashes[row] >> _HALF_WORD
        scratch[row] = max(np.int64(table[slot & ((1 << bits) - 1)] & _LOW_HALF) - 1, 0)
    for row in range(start, stop):
        scratch[row] = text[offsets[scratch[row]]]
