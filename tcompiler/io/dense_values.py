"""The values of a dense array in a text file."""

import re

from tcompiler.io import fields
from tcompiler.io.headers import check_total
from tcompiler.io.options import Shape
from tcompiler.io.problems import Defect, warn
from tcompiler.io.rows import RowParser, Rows, fields_a_value
from tcompiler.io.text import Text
from tcompiler.native.memory import Array, DType, allocate


def values_a_line(text: Text, dtype: DType, full_row: int) -> int:
    """`full_row` if the next line holds that many values, or else 1."""
    widths = [len(fields.split(line.text)) for line in text.peek()]
    return full_row if widths == [full_row * fields_a_value(dtype)] else 1


def read_values(
    text: Text,
    count: int,
    dtype: DType,
    a_line: int,
    *,
    until: re.Pattern[bytes] | None = None,
    ignore_extra: bool = False,
) -> Array:
    # Sizes that the file is too short for get a refusal with the true count, not an allocation.
    room = count if 2 * count <= text.source.most_bytes else 0
    values, found = allocate((room,), dtype, f"an array of {count:,} values"), 0

    def store(rows: Rows) -> None:
        nonlocal found
        start, found = found, found + len(rows.values)
        values[start:found] = rows.values[: max(room - start, 0)]

    several = a_line * fields_a_value(dtype) > 1
    separator = fields.separator_of(text.peek()[0].text) if several and text.peek() else b" "
    RowParser(0, a_line, dtype, separator).feed(text, store, until)
    if ignore_extra and found > count:
        warn(text.source.name, f"ignored {found - count:,} values past the first {count:,}")
    else:
        remedy = "correct the header, or pass ignore_extra=True (--ignore-extra) to drop the rest"
        check_total(count, found, "values", remedy)
    return values


def shaped(values: Array, shape: Shape, order: str) -> Array:
    try:
        return values.reshape(shape, order="F" if order == "F" else "C")
    except ValueError:
        raise Defect(f"shape {shape} is too large for an array; correct the sizes") from None
