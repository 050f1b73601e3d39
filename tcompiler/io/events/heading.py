"""The top of a table: its separator, its row of names, and which columns to use."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tcompiler.errors import counted
from tcompiler.io import fields
from tcompiler.io.events.labels import tidy
from tcompiler.io.options import Options
from tcompiler.io.problems import Defect, listed, quoted, warn
from tcompiler.io.text import Text
from tcompiler.storage.elements import MAX_MODES

# A spreadsheet's errors, such as #N/A and #DIV/0!, are cells.
COMMENT_MARK = r"#(?!N/A|[A-Z/0]+[!?])"

_COMMENT = re.compile(COMMENT_MARK)
# What pandas and readr call a column that had no name.
_NO_NAME = re.compile(r"|Unnamed: \d+(?:\.\d+)*|\.\.\.\d+")
_SEPARATORS = "\t;,|"
_SAMPLE_BYTES, _SAMPLE_ROWS = 64 << 10, 200


class Heading(NamedTuple):
    """`modes` and `value` are places in `names`. A row may have empty cells up to `widest`."""

    separator: str
    names: list[str]
    widest: int
    modes: list[int]
    value: int | None


class Row(NamedTuple):
    """`text` is the row as it is written."""

    first_line: int
    last_line: int
    cells: list[str]
    text: str

    @property
    def is_comment(self) -> bool:
        return bool(_COMMENT.match(self.cells[0])) and self.cells[0] != "#"


def sample_rows(text: Text, options: Options, blanks: bool = False) -> tuple[str, list[Row]]:
    """The separator, and the first rows. With `blanks`, runs of them may be the separator."""
    sample = text.ahead(_SAMPLE_BYTES).decode(errors="replace")
    if sample.count("\0") > len(sample) / 4 or "\0" in sample.partition("\n")[0].rstrip("\0")[:2]:
        raise Defect(
            "this is binary data, or UTF-16 without a byte-order mark; save it as UTF-8 text, "
            "or pass encoding= (--encoding)"
        )
    separators = options.separator or _SEPARATORS + " " * bool(options.columns or options.names)
    if options.decimal == "," and not options.separator and not re.search('" *,|, *"', sample):
        separators = separators.replace(",", "")
    if hint := re.match(r'"?sep=([\t -!#-~])"?\n', sample):
        separators, sample = options.separator or hint[1], sample[hint.end() - 1 :]
        text.move_past(1)
    readings = {separator: _rows(sample, separator) for separator in separators}
    separator = max(readings, key=lambda mark: _merit(readings[mark], mark, options))
    rows = readings[separator]
    if blanks and (options.separator == " " or (not options.separator and _is_one_column(rows))):
        lines = (" ".join(line.split()) for line in sample.split("\n"))
        words = _rows("\n".join(re.sub(f"^{COMMENT_MARK} ?", "##", line) for line in lines), " ")
        if options.separator or not _is_one_column(words):
            separator, rows = " ", words
    if not rows and not options.names:
        raise Defect(
            "the table is empty, or a quote in its first row is not closed; check the file"
        )
    return separator, rows


def take_heading(text: Text, options: Options) -> Heading:
    """Move past the names, and whatever titles and comments lie above them."""
    separator, rows = sample_rows(text, options)
    if options.names:
        cells = [*options.names]
    else:
        header = _header(rows, options, text.source.name)
        text.move_past(header.last_line)
        cells = [header.cells[0].removeprefix("#").strip() or header.cells[0], *header.cells[1:]]
    names = cells[: max((n + 1 for n, name in enumerate(cells) if name), default=1)]
    widest = max(len(cells), usual_width(rows))
    return Heading(separator, names, widest, *_choose(names, options, text.source.name))


def place_of(name: str, names: Sequence[str]) -> int:
    """Where a column is. Letter case matters only between columns that differ in nothing else."""
    places = _places(name, names)
    if len(places) > 1:
        raise Defect(f"{len(places)} columns are named {quoted(name)}; rename all but one")
    if not places:
        parts = [part.strip() for part in name.split(",")]
        if all(_places(part, names) for part in parts) and len(parts) > 1:
            raise Defect(f"there is no column {quoted(name)}; give several as a list: {parts}")
        raise Defect(f"there is no column {quoted(name)}; the columns are {listed(names)}")
    return places[0]


def chosen_places(wanted: Sequence[str] | None, names: Sequence[str], file: str) -> list[int]:
    """Columns by name, by number from 0, or by a range such as `2:5`; by default, the named."""
    if not wanted:
        if unnamed := len(names) - len(named := _named_places(names)):
            warn(file, f"left out {counted(unnamed, 'column')} with no name")
        return named
    places: list[int] = []
    for item in wanted:
        numbers = re.fullmatch(r"([0-9]{0,18})(:([0-9]{0,18}))?", item.strip())
        if not (numbers and numbers[0]) or _places(item, names):
            places.append(place_of(item, names))
            continue
        first = int(numbers[1] or 0)
        stop = int(numbers[3] or len(names)) if numbers[2] else first + 1
        if not first < stop <= len(names):
            have = counted(len(names), "column")
            raise Defect(f"there is no column {item}; the file has {have}, counted from 0")
        places += range(first, stop)
    place, uses = Counter(places).most_common(1)[0]
    if uses > 1:
        raise Defect(f"column {quoted(names[place])} is chosen twice; use each column once")
    return places


def is_unnamed(name: str) -> bool:
    return bool(_NO_NAME.fullmatch(name))


def _named_places(names: Sequence[str]) -> list[int]:
    if not (places := [place for place, name in enumerate(names) if not is_unnamed(name)]):
        raise Defect("no column has a name; choose some with columns= (--columns)")
    return places


def _places(name: str, names: Sequence[str]) -> list[int]:
    name = tidy(name).strip()
    exact = [n for n, other in enumerate(names) if other == name]
    return exact or [n for n, other in enumerate(names) if other.casefold() == name.casefold()]


def _rows(sample: str, separator: str) -> list[Row]:
    """The first rows that hold any text."""
    reader = csv.reader(io.StringIO(sample), delimiter=separator, skipinitialspace=separator != " ")
    rows, lines = [], sample.split("\n")
    try:
        for cells in itertools.islice(filter(None, reader), _SAMPLE_ROWS):
            tidied = [tidy(cell).replace("\0", "").strip() for cell in cells]
            line = reader.line_num
            if any(tidied):
                first = line - sum(cell.count("\n") for cell in cells)
                rows.append(Row(first, line, tidied, "\n".join(lines[first - 1 : line])))
    except csv.Error:
        # The parser of the body says what is wrong there.
        pass
    return rows


def usual_width(rows: list[Row]) -> int:
    """Of widths that are equally common, the first that is not a title's."""
    counts = Counter(len(row.cells) for row in rows if not row.is_comment)
    return max(counts, key=lambda width: (counts[width], width > 1), default=1)


def _is_one_column(rows: list[Row]) -> bool:
    return usual_width(rows[-len(rows) // 2 :]) == 1


def _named_row(rows: list[Row], options: Options) -> Row | None:
    """The first row that has all the columns that the caller names."""
    wanted = [*(options.columns or ()), *filter(None, [options.value])]
    width = usual_width(rows)
    for row in rows if wanted and not options.names else ():
        cells = [row.cells[0].removeprefix("#").strip(), *row.cells]
        if all(_places(name, cells) for name in wanted):
            return row
        # Below a full row come the events, whose labels may happen to be those names.
        if len(row.cells) == width and all(row.cells[1:]) and not row.is_comment:
            break
    return None


def _merit(rows: list[Row], separator: str, options: Options) -> tuple[bool, bool, float]:
    """How well a separator explains the sample. Of equals, the first of `_SEPARATORS` wins."""
    width, named = usual_width(rows), _named_row(rows, options)
    if options.names:
        fits = width == len(options.names)
    else:
        fits = named is not None and (separator != " " or len(named.cells) == width > 1)
    splits = width > 1 and separator != " "
    share = sum(len(row.cells) == width for row in rows) / max(len(rows), 1)
    return fits, splits, share * (fits or splits)


def _header(rows: list[Row], options: Options, file: str) -> Row:
    if named := _named_row(rows, options):
        return named
    starts = {row.first_line for row in rows}
    rows = [row for row in rows if not row.is_comment] or rows
    width = usual_width(rows)
    fullest = max(
        sum(map(bool, row.cells)) for row in rows if len(row.cells) == width or width == 1
    )

    def is_title(row: Row) -> bool:
        # The first name may be empty, above a column of row numbers.
        count = 1 + sum(map(bool, row.cells[1:])) if row.cells[1:2] != [""] else 1
        stands_apart = len(row.cells) < width and row.last_line + 1 not in starts
        return count < fullest and (count == 1 or stands_apart)

    header = next((row for row in rows if not is_title(row)), rows[0])
    if numbers := [cell for cell in header.cells if fields.is_number(cell.encode())]:
        raise Defect(
            f"expected the names of the columns and found the number {numbers[0][:40]}; "
            "if the table has no such row, pass names= (--names), or else columns= (--columns)",
            header.first_line,
        )
    if titles := rows.index(header):
        above = counted(titles, "row")
        warn(file, f"line {header.first_line} is taken as the names; skipped {above} above it")
    return header


def _choose(names: list[str], options: Options, file: str) -> tuple[list[int], int | None]:
    # Before any search among the names, of which there may be very many.
    _check_modes(len(options.columns or [*itertools.filterfalse(is_unnamed, names)][1:]) or 1)
    value = None if options.value is None else place_of(options.value, names)
    if options.columns:
        modes = [place_of(name, names) for name in options.columns]
    else:
        modes = [place_of(name, names) for name in names if not is_unnamed(name)]
        if unnamed := [place for place, name in enumerate(names) if is_unnamed(name)]:
            warn(file, f"column {unnamed[0] + 1} has no name, so it is left out")
    if value is None:
        headed = [n for n in range(len(names)) if is_value_name(names[n])]
        if len(headed) == 1 and not options.columns and len(modes) > 1:
            (value,) = headed
        elif unused := [n for n in headed if n not in modes]:
            name = quoted(names[unused[0]])
            warn(file, f"rows are counted; to sum column {name}, pass value= (--value)")
    if value in modes and not options.columns:
        modes.remove(value)
    used = modes if value is None else [*modes, value]
    for place in used:
        if used.count(place) > 1:
            raise Defect(f"column {quoted(names[place])} is chosen twice; use each column once")
        if "\N{REPLACEMENT CHARACTER}" in names[place]:
            raise Defect(
                f"the name of column {place + 1} is not UTF-8 text; pass the encoding of the file, "
                'such as encoding="cp1252" (--encoding cp1252)'
            )
    _check_modes(len(modes))
    return modes, value


def _check_modes(count: int) -> None:
    if not 1 <= count <= MAX_MODES:
        raise Defect(
            f"this gives {count:,} modes, and the limit is 1 to {MAX_MODES}; "
            "choose the columns of labels with columns= (--columns)"
        )


def is_value_name(name: str) -> bool:
    return bool(re.fullmatch(fields.VALUE_NAME, name.encode(errors="replace"), re.I))
