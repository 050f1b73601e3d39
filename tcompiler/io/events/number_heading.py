"""The top of a table of numbers: its titles, and whether its first row is names or a sample."""

import itertools
import math
import re
from typing import NamedTuple

from tcompiler.errors import counted
from tcompiler.io import fields
from tcompiler.io.events.heading import Row, is_unnamed, usual_width
from tcompiler.io.events.labels import MISSING_MARKS
from tcompiler.io.options import Options
from tcompiler.io.problems import Defect, quoted, warn

DECIMAL_COMMA = re.compile(r"[-+\N{MINUS SIGN}]?\d*,\d+(?:[eE][-+]?\d+)?")

_NUMERIC = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)?")
_WHOLE = re.compile(r"[-+]?[0-9]{1,20}")
_MOST_TITLES, _MOST_CHANCE_RISES = 10, 6


class Top(NamedTuple):
    """The names if there are any, the last line above the body, and the body's first rows."""

    names: list[str] | None
    last_line: int
    body: list[Row]


def find_top(
    rows: list[Row], separator: str, header: bool | None, options: Options, file: str
) -> Top:
    plain = [row for row in rows if not row.is_comment]
    if not plain:
        raise Defect("the table has no rows; check the file")
    start = _past_titles(plain)
    first, below = plain[start], plain[start + 1 :]
    if separator == "," and not options.separator:
        _check_commas(first, below)
    if start:
        warn(file, f"skipped {counted(start, 'row')} above line {first.first_line}")
    # numpy.savetxt writes the names as a comment.
    comments = [row for row in rows if row.is_comment and row.last_line == first.first_line - 1]
    commented = [cell for row in comments for cell in row.cells]
    if commented and not _is_text(first) and header is not False:
        commented[:1] = filter(None, [commented[0].lstrip("# ")])
        if len(commented) == len(first.cells):
            return Top(commented, first.first_line - 1, plain[start:])
    if _lacks_a_name_for_row_names(first, below, separator):
        first = first._replace(cells=["", *first.cells])
    if _holds_names(first, below, options, file) if header is None else header:
        return Top(first.cells[: filled_width([first])], first.last_line, below)
    return Top(None, first.first_line - 1, plain[start:])


def _past_titles(rows: list[Row]) -> int:
    """The place of the first row that is names or numbers."""
    width = filled_width(rows[len(rows) // 2 :])
    for place, (row, following) in enumerate(itertools.pairwise(rows)):
        apart = following.first_line > row.last_line + 1
        short = filled_width([row]) < width
        if _is_numeric(row.cells[0]) or _is_missing(row.cells[0]):
            return place
        names_follow = any(map(_is_text, rows[place + 1 :][:_MOST_TITLES]))
        alone = filled_width([row]) == 1
        if not ((short and apart) or (alone and (short or apart) and names_follow)):
            return place
    return len(rows) - 1


def _check_commas(first: Row, below: list[Row]) -> None:
    """Refuse commas that lie only within numbers, if blanks or a lone name say they are decimal."""
    lines = [row.text.split() for row in (first, *below)]
    marked = [word for words in lines for word in words if "," in word]
    if not marked or not all(map(DECIMAL_COMMA.fullmatch, marked)):
        return
    if len(first.cells) == 1 or all(len(words) > 1 for words in lines):
        raise Defect(
            f"{quoted(marked[0])} seems to have a decimal comma; if so pass --decimal , "
            "and if commas part the columns pass --separator ,",
            next(row.first_line for row in (first, *below) if "," in row.text),
        )


def _lacks_a_name_for_row_names(first: Row, below: list[Row], separator: str) -> bool:
    """R's `write.table` and pandas' `to_string` put nothing above the names of the rows."""
    width = len(first.cells)
    if not below or not all(first.cells) or not usual_width(below) == filled_width(below) > width:
        return False
    labels = [row.cells[0] for row in below]
    if usual_width(below) > width + 1 or len(set(labels)) < len(labels):
        return False
    if all(row.text.startswith('"') for row in below) or all(map(_is_word, labels)):
        return True
    if not all(map(_WHOLE.fullmatch, labels)):
        return False
    # A lone name may be a title, and a comma may be decimal.
    if width == 1 or separator == ",":
        counts = [*map(int, labels)] in ([*range(n, n + len(labels))] for n in (0, 1))
        return counts and (separator != "," or any("." in row.text for row in below))
    return True


def _holds_names(first: Row, below: list[Row], options: Options, file: str) -> bool:
    """Taking names for numbers, or the reverse, would change the result, so doubt is refused."""
    if _is_text(first):
        return True
    # A cell with a comma may have needed its quotes.
    if below and _is_quoted(first) and "," not in "".join(first.cells) and _has_bare(below[0]):
        return True
    second = below[0].cells if below else []
    words = [place for place, cell in enumerate(first.cells) if _is_word(cell)]
    words = [place for place in words if not is_unnamed(first.cells[place])]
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
        _warn_of_a_sample(first, file)
    # pandas numbers the columns of an unnamed table, and may put its index first.
    labels = first.cells[is_unnamed(first.cells[0]) :]
    if len(labels) < 2 or labels != [str(place) for place in range(len(labels))]:
        if first.cells[0] and len(labels) < len(first.cells):
            return True
        if not words:
            _doubt_numbers(first, below, file)
        return False
    taken = len(labels) < len(first.cells) or (
        bool(second) and not any(cell.lstrip("-").isdigit() for cell in second)
    )
    use, flag = ("names", "--no-header") if taken else ("a sample", "--header")
    warn(file, f"line {first.first_line} counts from 0, and is taken as {use}; if not, pass {flag}")
    return taken


def _doubt_numbers(first: Row, below: list[Row], file: str) -> None:
    """Years, doses or wavelengths may name the columns. They then differ in kind from the rest."""
    skipped, width = int(not first.cells[0]), filled_width([first])
    labels = first.cells[skipped:width]
    rows = [row.cells[skipped:width] for row in below if len(row.cells) >= width]
    if not rows or not labels:
        return
    fractional = [
        2 * sum(_is_numeric(cell) and not _WHOLE.fullmatch(cell) for cell in column) > len(rows)
        for column in zip(*rows, strict=True)
    ]
    whole, steps = all(map(_WHOLE.fullmatch, labels)), _steps(labels)
    if whole and all(fractional) and len(rows) > 1 and _rises(steps):
        raise Defect(
            "the first row holds rising whole numbers, and those below it fractions; "
            "if it is the names of the columns pass --header, or else --no-header",
            first.first_line,
        )
    stands_out = _is_a_scale(steps) and 2 * sum(_rises(_steps(row)) for row in rows) <= len(rows)
    if (whole and any(fractional)) or stands_out:
        _warn_of_a_sample(first, file)


def _warn_of_a_sample(first: Row, file: str) -> None:
    warn(file, f"line {first.first_line} is taken as a sample; if it is names, pass --header")


def _steps(cells: list[str]) -> list[float]:
    """The differences between neighbours, if all are numbers."""
    try:
        numbers = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError:
        return []
    return [high - low for low, high in itertools.pairwise(numbers)]


def _rises(steps: list[float]) -> bool:
    return bool(steps) and all(step > 0 for step in steps)


def _is_a_scale(steps: list[float]) -> bool:
    """Whether numbers rise too evenly, or for too long, to do so by chance."""
    if len(steps) < 2 or not _rises(steps):
        return False
    return len(steps) > _MOST_CHANCE_RISES or math.isclose(min(steps), max(steps))


def _is_quoted(row: Row) -> bool:
    return '"' in row.text and not _has_bare(row)


def _has_bare(row: Row) -> bool:
    return row.text.count('"') < 2 * sum(not _is_missing(cell) for cell in row.cells)


def _is_numeric(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell)) or fields.is_number(cell.encode())


def _is_missing(cell: str) -> bool:
    return not cell or bool(re.fullmatch(MISSING_MARKS, cell))


def _is_word(cell: str) -> bool:
    return not (_is_numeric(cell) or _is_missing(cell))


def _is_text(row: Row) -> bool:
    return any(map(_is_word, row.cells)) and not any(map(_is_numeric, row.cells))


def filled_width(rows: list[Row]) -> int:
    """The usual number of cells, less those at the end that no row fills."""
    width = usual_width(rows)
    return max(
        (n + 1 for row in rows for n, cell in enumerate(row.cells[:width]) if cell), default=1
    )
