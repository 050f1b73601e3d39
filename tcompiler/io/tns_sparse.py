"""The four sparse layouts of `.tns`, which differ only in what precedes the entries."""

import re
from typing import NamedTuple

from tcompiler.io import fields
from tcompiler.io.entries import Entries
from tcompiler.io.headers import (
    DEFAULT_TYPE,
    Stamp,
    check_modes,
    take_integers,
    take_shape,
)
from tcompiler.io.options import Options, Shape
from tcompiler.io.problems import Defect, quoted, warn
from tcompiler.io.rows import RowParser, fields_a_value
from tcompiler.io.text import Text
from tcompiler.storage.tensor import SparseTensor

_STATED_BASES = {b"": None, b"indices-start-at-zero": 0, b"indices-start-at-one": 1}
_INDEX_NAME = re.compile(rb"(?i)(?:[a-z]|row|col|column|mode|dim|index|idx|coord|sub)s?[ _]?\d*")


class _Header(NamedTuple):
    shape: Shape | None = None
    entries: int | None = None
    # None where files of both kinds exist.
    base: int | None = 1


def read_sparse(text: Text, options: Options, stamp: Stamp | None) -> SparseTensor:
    dtype = stamp.dtype if stamp else DEFAULT_TYPE
    if stamp:
        header = _Header(options.shape or stamp.shape, stamp.entries)
    elif (header := _take_header(text, options)).shape:
        options.confirm(header.shape)
    shape = options.shape if header.shape is None else header.shape
    named = skip_names(text)

    separator = fields.BLANKS
    if first := text.peek():
        separator = fields.separator_of(first[0].text)
        modes = len(fields.split(first[0].text)) - fields_a_value(dtype)
    elif shape is None:
        raise Defect("the file has no entries, so its shape is unknown; pass shape=")
    if shape is not None:
        modes = len(shape)
    check_modes(modes, line=first[0].number if first else None)

    base = header.base if options.index_base is None else options.index_base
    entries = Entries(text.source, modes, dtype, shape, base)
    RowParser(modes, 1, dtype, separator).feed(text, entries.add)
    tensor = entries.finish(header.entries)
    if separator == b"," and shape is None and not named:
        # 1,2,3,5 may also be the value 3,5 at (1,2).
        warn(text.source.name, f"every comma is taken as a separator; the shape is {tensor.shape}")
    return tensor


def _take_header(text: Text, options: Options) -> _Header:
    lines = text.peek(3)
    rows = [fields.split(line.text) for line in lines]
    if rows and rows[0][0].lower() == b"sptensor":
        qualifier = b" ".join(fields.split(text.take("the keyword").text)[1:]).lower()
        if qualifier not in _STATED_BASES:
            raise Defect(
                f"{quoted(qualifier)} is unknown; "
                "write indices-start-at-one, indices-start-at-zero or nothing after sptensor"
            )
        shape = take_shape(text)
        (entries,) = take_integers(text, 1, "the number of entries")
        return _Header(shape, entries, _STATED_BASES[qualifier])
    if len(rows) < 2 or not all(field.isdigit() and len(field) < 20 for field in rows[0]):
        return _Header()
    (modes, *rest), widths = map(int, rows[0]), [len(row) for row in rows]
    if len(rest) > 1 or (rest and widths[1] != modes):
        return _Header()
    if widths == [2, 2] and rest == [0] and all(map(bytes.isdigit, rows[1])):
        if options.shape is None:
            warn(text.source.name, "read as an empty matrix; for a vector, pass shape=")
        elif len(options.shape) == 1:
            return _Header()
    elif set(widths) == {2}:
        # A bare vector, whose first coordinate happens to be 2.
        return _Header()
    text.take("the number of modes")
    return _Header(take_integers(text, check_modes(modes), "the sizes"), *rest)


def skip_names(text: Text) -> bool:
    """Move past a row of column names, if there is one. Any other first row must be numbers."""
    lines = text.peek(2)
    if not lines:
        return False
    first = lines[0]
    names, body = fields.split(first.text), fields.split(lines[-1].text)
    is_text = b"\0" not in first.text and not any(map(fields.is_number, names))
    if not (is_text and all(names) and len(names) == len(body) > 1):
        try:
            fields.numbers(first.text)
        except Defect as defect:
            raise Defect(str(defect), first.number) from None
        return False
    text.take("the names")
    *others, last = (re.fullmatch(fields.VALUE_NAME, name, re.I) for name in names)
    if any(others) and not last:
        raise Defect("the column of values is not the last; move it after the coordinates")
    if not last:
        warn(text.source.name, f"the last column, {quoted(names[-1])}, is read as the values")
    elif not all(_INDEX_NAME.fullmatch(name) for name in names[:-1]):
        advice = "if it holds labels, pass columns= (--columns)"
        warn(text.source.name, f"the table is read as coordinates; {advice}")
    return True
