"""The numbers in a column of values."""

import re

import numpy as np

from tcompiler.io import fields
from tcompiler.io.events.cells import Cells
from tcompiler.io.events.labels import MISSING_MARKS
from tcompiler.io.events.vocabulary import Vocabulary
from tcompiler.io.powers import powers_of_ten
from tcompiler.io.problems import Defect, quoted
from tcompiler.io.scanner import scan
from tcompiler.native.memory import Array
from tcompiler.native.routine import Routine

_SWAPPED_MARKS = bytes.maketrans(b",.", b".,")
_NEWLINE, _COMMA, _POINT, _PLUS, _DIGIT_0, _DIGIT_9 = b"\n,.+09"


def parse_amounts(
    cells: Cells,
    lines: Array,
    name: str,
    decimal: str,
    remedy: str = "correct it, or leave the cell empty",
) -> tuple[Array, Array]:
    """The value of each cell, and whether it is missing. `remedy` is for one that is text."""
    count = len(lines)
    listing = np.empty(len(cells.text) + count, np.uint8)
    length = _list(count, cells.text, cells.starts, cells.ends, decimal == ",", listing)
    words, rows = np.empty(count + 1, np.uint64), np.empty(count + 1, np.int64)
    cursor, no_integers = np.zeros(3, np.int64), np.empty(0, np.uint64)
    outputs = (count + 1, words, words.view(np.float64), rows)
    # The scanner passes over empty lines, and stops for good at any that it is not sure of.
    scan(listing, length, cursor, fields.BLANKS[0], 1, 0, no_integers, powers_of_ten(), *outputs)
    found = cursor[2]
    values, odd = np.empty(count), np.ones(count, bool)
    values[rows[:found]], odd[rows[:found]] = words[:found].view(np.float64), False
    missing = np.zeros(count, bool)
    if found < count:
        spellings = Vocabulary()
        numbers = spellings.number(cells.select(odd), lines[odd])
        each = zip(spellings.text.split(b"\0"), spellings.lines.tolist(), strict=False)
        amounts = [_amount(text, line, name, decimal, remedy) for text, line in each]
        values[odd] = np.array(amounts, np.float64)[numbers]
        missing[odd] = np.array([amount is None for amount in amounts])[numbers]
    return values, missing


def _amount(cell: bytes, line: int, name: str, decimal: str, remedy: str) -> float | None:
    if not cell or re.fullmatch(MISSING_MARKS.encode(), cell):
        return None
    number = cell.translate(_SWAPPED_MARKS) if decimal == "," else cell
    number = number.replace("\N{MINUS SIGN}".encode(), b"-")
    if fields.is_number(number):
        return fields.to_float(number)
    if decimal == "." and fields.is_number(cell.translate(_SWAPPED_MARKS)):
        remedy = 'for a decimal comma pass decimal="," (--decimal ,); remove thousands separators'
    elif fields.is_number(re.sub(rb"[,.' _\x80-\xff]", b"", cell)):
        remedy = f"write digits and a decimal {decimal!r} only, with no thousands separator or unit"
    raise Defect(f"{quoted(cell)} in column {quoted(name)} is not a number; {remedy}", line)


@Routine
def _list(count: int, text: Array, starts: Array, ends: Array, swap: int, listing: Array) -> int:
    """A line for each cell, which is empty unless the cell could be a decimal number."""
    at = 0
    for row in range(count):
        start, has_digit = at, False
        for place in range(starts[row], ends[row]):
            character = text[place]
            if character < _PLUS or (place == starts[row] and character > _DIGIT_9):
                has_digit = False
                break
            has_digit = has_digit or _DIGIT_0 <= character <= _DIGIT_9
            if swap and character in (_COMMA, _POINT):
                character = _COMMA + _POINT - character
            listing[at] = character
            at += 1
        at = at if has_digit else start
        listing[at] = _NEWLINE
        at += 1
    return at
