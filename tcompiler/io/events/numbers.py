"""Reading a table of numbers, a block of rows at a time."""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tcompiler.io import fields
from tcompiler.io.events.amounts import parse_amounts
from tcompiler.io.events.cells import Cells, Splitter
from tcompiler.io.events.heading import COMMENT_MARK, Row, chosen_places, sample_rows, usual_width
from tcompiler.io.events.labels import MISSING_MARKS, missing_cell
from tcompiler.io.events.reading import Block, check_split, parsed_blocks
from tcompiler.io.options import Options
from tcompiler.io.problems import Defect, counted, quoted, warn
from tcompiler.io.text import Text
from tcompiler.native.memory import Array

_DECIMAL_COMMA = re.compile(r"[-+\N{MINUS SIGN}]?\d*,\d+(?:[eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2},\d{3}")
_NUMERIC = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?")
_LOOSE_BLANKS = re.compile(rf"(?m)^[ \t]+|^{COMMENT_MARK}.*|[ \t]+$".encode())
_REMEDY = "correct it, or leave the column out with --columns"
_MOST_TITLES = 10
_RUN_OF_BLANKS = re.compile(rb"[ \t]{2,}|\t")


class NumberTable:
    """The chosen columns of a table. `header` says whether it has a row of names, if known."""

    def __init__(self, text: Text, options: Options, header: bool | None) -> None:
        self._text, self._drops = text, options.missing == "drop"
        self._separator, rows = sample_rows(text, replace(options, columns=None), blanks=True)
        top = _top(rows, header, options, text.source.name)
        text.move_past(top.last_line)
        self._all_names = top.names or [str(place) for place in range(_filled_width(top.body))]
        self._chosen = chosen_places(options.columns, self._all_names, text.source.name)
        self.names = [self._all_names[place] for place in self._chosen]
        cells = [cell for row in top.body for cell in _cells_at(row, self._chosen)]
        self._decimal = options.decimal or _decimal_mark(cells)
        widest = max(len(self._all_names), usual_width(top.body))
        self._split = Splitter(self._separator, len(self._all_names), widest, self._chosen)

    def blocks(self) -> Iterator[Array]:
        dropped = 0
        for block in parsed_blocks(self._text, self._parse):
            assert block.values is not None
            dropped += block.dropped
            yield block.values
        if dropped:
            warn(self._text.source.name, f"left out {counted(dropped, 'row')} with a missing cell")

    def _parse(self, block: bytes) -> Block:
        if self._separator == " ":
            block = _single_blanks(block)
        split = self._split(block)
        lines = split.lines + 1
        values = self._values(split.columns, lines)
        missing = np.isnan(values)
        incomplete = missing.any(axis=1)
        if dropped := int(np.count_nonzero(incomplete)):
            if not self._drops:
                row, place = np.argwhere(missing)[0]
                raise missing_cell(self.names[place], int(lines[row]))
            values, lines = values[~incomplete], lines[~incomplete]
        rest = block[split.stop_byte :]
        check_split(split, rest, len(self._all_names), self._separator)
        return Block([], values, lines, dropped, split.stop_line, rest)

    def _values(self, columns: list[Cells], lines: Array) -> Array:
        """A row for each line, with NaN for a missing cell."""
        spans = (np.stack(arrays, axis=1).ravel() for arrays in [*zip(*columns, strict=True)][1:])
        try:
            cells = Cells(columns[0].text, *spans)
            values, _ = parse_amounts(cells, lines.repeat(len(columns)), "", self._decimal)
        except Defect as defect:
            # Again for that row, a cell at a time, to name the column.
            row = lines == defect.line
            for column, name in zip(columns, self.names, strict=True):
                parse_amounts(column.select(row), lines[row], name, self._decimal, _REMEDY)
            raise
        return values.reshape(len(lines), len(columns))


class _Top(NamedTuple):
    """The names if there are any, the last line above the body, and the body's first rows."""

    names: list[str] | None
    last_line: int
    body: list[Row]


def _top(rows: list[Row], header: bool | None, options: Options, file: str) -> _Top:
    plain = [row for row in rows if not row.is_comment]
    if not plain:
        raise Defect("the table has no rows; check the file")
    start = _past_titles(plain)
    first, below = plain[start], plain[start + 1 :]
    if start:
        warn(file, f"skipped {counted(start, 'row')} above line {first.first_line}")
    # numpy.savetxt writes the names as a comment.
    comments = [row for row in rows if row.is_comment and row.last_line == first.first_line - 1]
    commented = [cell for row in comments for cell in row.cells]
    if commented and not _is_text(first) and header is not False:
        commented[:1] = filter(None, [commented[0].lstrip("# ")])
        if len(commented) == len(first.cells):
            return _Top(commented, first.first_line - 1, plain[start:])
    if _holds_names(first, below, options, file) if header is None else header:
        return _Top(first.cells[: _filled_width([first])], first.last_line, below)
    return _Top(None, first.first_line - 1, plain[start:])


def _past_titles(rows: list[Row]) -> int:
    """The place of the first row that is names or numbers."""
    width = _filled_width(rows[len(rows) // 2 :])
    for place, (row, following) in enumerate(itertools.pairwise(rows)):
        apart = following.first_line > row.last_line + 1
        short = _filled_width([row]) < width
        if _is_numeric(row.cells[0]) or _is_missing(row.cells[0]):
            return place
        names_follow = any(map(_is_text, rows[place + 1 :][:_MOST_TITLES]))
        alone = _filled_width([row]) == 1
        if not ((short and apart) or (alone and (short or apart) and names_follow)):
            return place
    return len(rows) - 1


def _holds_names(first: Row, below: list[Row], options: Options, file: str) -> bool:
    """Taking names for numbers, or the reverse, would change the result, so doubt is refused."""
    if _is_text(first):
        return True
    second = below[0].cells if below else []
    words = [place for place, cell in enumerate(first.cells) if _is_word(cell)]
    if any(first.cells[place] in (options.columns or ()) for place in words):
        return True
    odd = [first.cells[p] for p in words if p < len(second) and _is_numeric(second[p])]
    if odd:
        raise Defect(
            f"the first row holds both numbers and the text {quoted(odd[0])}; "
            "if it is the names of the columns pass --header, or else correct it",
            first.first_line,
        )
    if words:
        warn(file, f"line {first.first_line} is taken as a sample; if it is names, pass --header")
    # pandas numbers the columns of an unnamed table, and may put its index first.
    labels = first.cells[first.cells[0] == "" :]
    if len(labels) < 2 or labels != [str(place) for place in range(len(labels))]:
        return False
    taken = len(labels) < len(first.cells) or (
        bool(second) and not any(cell.lstrip("-").isdigit() for cell in second)
    )
    use, flag = ("names", "--no-header") if taken else ("a sample", "--header")
    warn(file, f"line {first.first_line} counts from 0, and is taken as {use}; if not, pass {flag}")
    return taken


def _is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell)) or fields.is_number(cell.encode())


def _is_missing(cell: str) -> bool:
    return not cell or bool(re.fullmatch(MISSING_MARKS, cell))


def _is_word(cell: str) -> bool:
    return not (_is_numeric(cell) or _is_missing(cell))


def _is_text(row: Row) -> bool:
    return any(map(_is_word, row.cells)) and not any(map(_is_numeric, row.cells))


def _filled_width(rows: list[Row]) -> int:
    """The usual number of cells, less those at the end that no row fills."""
    width = usual_width(rows)
    return max(
        (n + 1 for row in rows for n, cell in enumerate(row.cells[:width]) if cell), default=1
    )


def _cells_at(row: Row, places: Sequence[int]) -> list[str]:
    return [row.cells[place] for place in places if place < len(row.cells)]


def _decimal_mark(cells: list[str]) -> str:
    """A comma only if some cell can mean nothing else."""
    proof = any(_DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in cells)
    return "," if proof and not any("." in cell for cell in cells) else "."


def _single_blanks(block: bytes) -> bytes:
    """Columns that blanks align, with one blank between them. Comments become empty lines."""
    if block.startswith(b" ") or any(
        mark in block for mark in (b"  ", b"\t", b" \n", b"\n ", b"#")
    ):
        return _RUN_OF_BLANKS.sub(b" ", _LOOSE_BLANKS.sub(b"", block))
    return block
