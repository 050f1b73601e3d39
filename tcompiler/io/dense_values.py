"""The values of a dense array in a text file."""

import re

import numpy as np

from tcompiler.errors import counted
from tcompiler.io import fields
from tcompiler.io.headers import check_total
from tcompiler.io.problems import warn
from tcompiler.io.rows import RowParser, Rows, fields_a_value
from tcompiler.io.team import ALONE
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
    """This member's run of the values, or with `until`, all of them."""
    team, parts = ALONE if until else text.source.team, list[Array]()
    # Sizes that the file is too short for get a refusal with the true count, not an allocation.
    room = count if 2 * count <= text.source.most_bytes and team.size == 1 else 0
    values, found = allocate((room,), dtype, f"an array of {count:,} values"), 0

    def store(rows: Rows) -> None:
        nonlocal found
        start, found = found, found + len(rows.values)
        values[start:found] = rows.values[: max(room - start, 0)]
        if team.size > 1:
            # Where a run starts is known only when the others have been counted.
            parts.append(rows.values)

    several = a_line * fields_a_value(dtype) > 1
    separator = fields.separator_of(text.peek()[0].text) if several and text.peek() else b" "
    RowParser(0, a_line, dtype, separator).feed(text, store, until)
    if team.size > 1:
        counts = team.everyones(found)
        values = np.concatenate([values, *parts])[: max(count - sum(counts[: team.rank]), 0)]
        found = sum(counts)
    if ignore_extra and found > count:
        warn(
            text.source.name, f"ignored {counted(found - count, 'value')} past the first {count:,}"
        )
    else:
        remedy = "correct the header, or pass ignore_extra=True (--ignore-extra) to drop the rest"
        check_total(count, found, "value", remedy)
    return values
