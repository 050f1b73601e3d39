"""Reading a table of numbers, a block of rows at a time."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from tcompiler.errors import counted
from tcompiler.io.events.amounts import parse_amounts
from tcompiler.io.events.cells import Cells, Splitter
from tcompiler.io.events.heading import COMMENT_MARK, Row, chosen_places, sample_rows, usual_width
from tcompiler.io.events.labels import missing_cell
from tcompiler.io.events.number_heading import DECIMAL_COMMA, filled_width, find_top
from tcompiler.io.events.reading import Block, check_split, parsed_blocks
from tcompiler.io.options import Options
from tcompiler.io.problems import Defect, quoted, warn
from tcompiler.io.text import Text
from tcompiler.native.memory import Array
from tcompiler.records import replace

_THOUSANDS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2},\d{3}")
_LONG_INTEGER = re.compile(r"[-+]?[0-9]{16,20}")
_LOOSE_BLANKS = re.compile(rf"(?m)^[ \t]+|^{COMMENT_MARK}.*|[ \t]+$".encode())
_REMEDY = "correct it, or leave the column out with --columns"
_RUN_OF_BLANKS = re.compile(rb"[ \t]{2,}|\t")


class NumberTable:
    """The chosen columns of a table. `header` says whether it has a row of names, if known."""

    def __init__(self, text: Text, options: Options, header: bool | None) -> None:
        self._text, self._drops = text, options.missing == "drop"
        self._separator, rows = sample_rows(text, replace(options, columns=None), blanks=True)
        top = find_top(rows, self._separator, header, options, text.source.name)
        text.move_past(top.last_line)
        self._all_names = top.names or [str(place) for place in range(filled_width(top.body))]
        self._chosen = chosen_places(options.columns, self._all_names, text.source.name)
        self.names = [self._all_names[place] for place in self._chosen]
        cells = [cell for row in top.body for cell in _cells_at(row, self._chosen)]
        self._decimal = options.decimal or _decimal_mark(cells)
        self._warn_of_rounding(top.body)
        widest = max(len(self._all_names), usual_width(top.body))
        self._split = Splitter(self._separator, len(self._all_names), widest, self._chosen)

    def blocks(self) -> Iterator[Array]:
        dropped = 0
        for block in parsed_blocks(self._text, self._parse):
            assert block.values is not None
            dropped += block.dropped
            yield block.values
        if dropped := self._text.source.team.total(dropped):
            warn(self._text.source.name, f"left out {counted(dropped, 'row')} with a missing cell")

    def _warn_of_rounding(self, rows: list[Row]) -> None:
        for row in rows:
            for name, cell in zip(self.names, _cells_at(row, self._chosen), strict=False):
                if _LONG_INTEGER.fullmatch(cell) and int(cell) != float(cell):
                    warn(
                        self._text.source.name,
                        f"integers such as {cell} in column {quoted(name)} are rounded to "
                        "float64; to keep every digit, save them as int64 in a .npy file",
                    )
                    return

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


def _cells_at(row: Row, places: Sequence[int]) -> list[str]:
    return [row.cells[place] for place in places if place < len(row.cells)]


def _decimal_mark(cells: list[str]) -> str:
    """A comma only if some cell can mean nothing else."""
    proof = any(DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS.fullmatch(cell) for cell in cells)
    return "," if proof and not any("." in cell for cell in cells) else "."


def _single_blanks(block: bytes) -> bytes:
    """Columns that blanks align, with one blank between them. Comments become empty lines."""
    if block.startswith(b" ") or any(
        mark in block for mark in (b"  ", b"\t", b" \n", b"\n ", b"#")
    ):
        return _RUN_OF_BLANKS.sub(b" ", _LOOSE_BLANKS.sub(b"", block))
    return block
