"""The body of a text file as rows of coordinates and values, parsed block by block."""

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tcompiler.errors import counted
from tcompiler.io import fields
from tcompiler.io.pipeline import map_ahead
from tcompiler.io.powers import powers_of_ten
from tcompiler.io.problems import Defect, quoted
from tcompiler.io.scanner import scan
from tcompiler.io.text import Text
from tcompiler.native.memory import Array, DType
from tcompiler.storage.elements import MAX_EXTENT

_WORD = 1 << 64


class Rows(NamedTuple):
    """The rows of one block: coordinates by mode as the file has them, values, line numbers."""

    coordinates: Array
    values: Array
    lines: Array
    text_bytes: int


def fields_a_value(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


class RowParser:
    """Parses lines of `modes` coordinates and then `values` values of one element type."""

    def __init__(self, modes: int, values: int, dtype: DType, separator: bytes) -> None:
        self._modes, self._dtype, self._separator = modes, dtype, separator
        self._width = modes + values * fields_a_value(dtype)
        # Negative coordinates are parsed, for the caller to refuse along with their mode's size.
        self._ranges = [(-MAX_EXTENT, MAX_EXTENT)] * modes
        if dtype.kind == "b":
            self._ranges += [(0, 1)] * values
        elif dtype.kind in "iu":
            self._ranges += [(np.iinfo(dtype).min, np.iinfo(dtype).max)] * values
        self._bounds = np.array([(high, -low) for low, high in self._ranges], np.uint64)

    def feed(
        self, text: Text, use: Callable[[Rows], None], until: re.Pattern[bytes] | None = None
    ) -> None:
        """Hand all the rows that remain, or that precede a match, to `use` in the file's order.

        A team shares the rows that remain, and each member has all that precede a match.
        """
        for block in () if until else text.go_to_share():
            text.lines_passed += block.count(b"\n")
        with contextlib.closing(map_ahead(self._parse, text.blocks(until))) as results:
            while True:
                try:
                    rows, line_count = next(results)
                except StopIteration:
                    break
                except Defect as defect:
                    raise Defect(str(defect), text.lines_passed + (defect.line or 1)) from None
                if len(rows.lines):
                    np.add(rows.lines, text.lines_passed + 1, out=rows.lines)
                    use(rows)
                text.lines_passed += line_count
        if not until:
            text.end_shares()

    def _parse(self, block: bytes) -> tuple[Rows, int]:
        # A field takes two bytes or more; the spare row is for a line that turns out wrong.
        capacity = len(block) // (2 * self._width) + 1
        words = np.empty((self._width, capacity), np.uint64)
        lines, cursor = np.empty(capacity, np.int64), np.zeros(3, np.int64)
        layout = (self._separator[0], self._width, len(self._ranges), self._bounds)
        outputs = (capacity, words, words.view(np.float64), lines)
        characters = np.frombuffer(block, np.uint8)
        while True:
            scan(characters, len(block), cursor, *layout, powers_of_ten(), *outputs)
            start, line, row = cursor.tolist()
            if start == len(block):
                break
            end = block.index(b"\n", start) + 1
            if (content := block[start:end].strip()) and not fields.is_comment(content):
                try:
                    words[:, row], lines[row] = self._parse_line(content), line
                except Defect as defect:
                    raise Defect(str(defect), line + 1) from None
                row += 1
            cursor[:] = end, line + 1, row
        coordinates = words[: self._modes, :row].view(np.int64)
        values = self._typed(words[self._modes :, :row])
        return Rows(coordinates, values, lines[:row], len(block)), line

    def _parse_line(self, line: bytes) -> Array:
        numbers = fields.numbers(line, self._separator)
        if len(numbers) != self._width:
            cause = "the file may be cut off" if len(numbers) < self._width else "check the line"
            raise Defect(
                f"expected {counted(self._width, 'field')} and found {len(numbers)} in "
                f"{quoted(line)}; "
                f"every row needs the same number, so {cause}"
            )
        words = np.array([fields.to_float(number) for number in numbers]).view(np.uint64)
        for place, (low, high) in enumerate(self._ranges):
            is_value = place >= self._modes
            what = f"the {self._dtype} value" if is_value else f"the coordinate in mode {place}"
            integer = fields.to_integer(numbers[place], what)
            if not low <= integer <= high:
                lowest = low if is_value else 0
                raise Defect(f"{what} is {integer}, outside {lowest} to {high}; correct it")
            words[place] = integer % _WORD
        return words

    def _typed(self, columns: Array) -> Array:
        """The values in the order of the text."""
        listed = np.ascontiguousarray(columns.T).reshape(-1)
        widest = {"f": "f8", "c": "c16", "i": "i8"}.get(self._dtype.kind, "u8")
        with np.errstate(over="ignore"):
            return listed.view(widest).astype(self._dtype, copy=False)
