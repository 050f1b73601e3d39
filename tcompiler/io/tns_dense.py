"""The dense bodies of `.tns`: `tensor`, `matrix` and `ktensor`."""

import math
import re

import numpy as np

from tcompiler.io import fields
from tcompiler.io.options import Options, Shape
from tcompiler.io.problems import Defect, quoted
from tcompiler.io.rows import RowParser, Rows, fields_a_value
from tcompiler.io.text import Text
from tcompiler.io.tns_header import DEFAULT_TYPE, check_total, take_integers, take_shape
from tcompiler.native.memory import Array, DType, allocate, require

_MATRICES = (b"matrix", b"facmatrix")
KEYWORDS = (b"tensor", b"ktensor", *_MATRICES)
_NEXT_FACTOR = re.compile(rb"^[ \t]*(?:fac)?matrix", re.I | re.M)


def read_dense(text: Text, options: Options, dtype: DType) -> Array:
    keyword = _take_keyword(text, KEYWORDS)
    shape = take_shape(text, fewest_modes=0 if keyword == b"tensor" else 1)
    options.confirm(shape)
    if keyword == b"ktensor":
        return _read_ktensor(text, shape, options)
    if keyword in _MATRICES:
        return _read_matrix(text, shape, dtype, options)
    count = math.prod(shape)
    values = _read_values(text, count, dtype, _values_a_line(text, dtype, count))
    return _shaped(values, shape, "F")


def _take_keyword(text: Text, choices: tuple[bytes, ...]) -> bytes:
    expected = " or ".join(choice.decode() for choice in choices)
    line = text.take(expected)
    if line.text.lower() not in choices:
        raise Defect(f"expected {expected} and found {quoted(line.text)}; correct the line")
    return line.text.lower()


def _values_a_line(text: Text, dtype: DType, full_row: int) -> int:
    """`full_row` if the next line holds that many values, or else 1."""
    widths = [len(fields.split(line.text)) for line in text.peek()]
    return full_row if widths == [full_row * fields_a_value(dtype)] else 1


def _read_values(
    text: Text, count: int, dtype: DType, a_line: int, until: re.Pattern[bytes] | None = None
) -> Array:
    # Sizes that the file is too short for get a refusal with the true count, not an allocation.
    room = count if 2 * count <= text.source.most_bytes else 0
    values, found = allocate((room,), dtype, f"an array of {count:,} values"), 0

    def store(rows: Rows) -> None:
        nonlocal found
        start, found = found, found + len(rows.values)
        if found <= room:
            values[start:found] = rows.values

    several = a_line * fields_a_value(dtype) > 1
    separator = fields.separator_of(text.peek()[0].text) if several and text.peek() else b" "
    RowParser(0, a_line, dtype, separator).feed(text, store, until)
    check_total(count, found, "values")
    return values


def _shaped(values: Array, shape: Shape, order: str) -> Array:
    try:
        return values.reshape(shape, order="F" if order == "F" else "C")
    except ValueError:
        raise Defect(f"shape {shape} is too large for an array; correct the sizes") from None


def _read_matrix(
    text: Text,
    shape: Shape,
    dtype: DType,
    options: Options,
    until: re.Pattern[bytes] | None = None,
) -> Array:
    if len(shape) > 2:
        raise Defect(f"a matrix cannot have {len(shape)} modes; head the file with tensor")
    a_line, sizes_line = _values_a_line(text, dtype, shape[-1]), text.lines_passed
    values = _read_values(text, math.prod(shape), dtype, a_line, until)
    if a_line > 1 or len(shape) == 1 or min(shape) <= 1:
        return _shaped(values, shape, "C")
    if options.order is None:
        raise Defect(
            'a matrix with one value a line is ambiguous; pass order="F" if it lists columns '
            '(Tensor Toolbox), or order="C" if it lists rows (pyttb)',
            sizes_line,
        )
    return _shaped(values, shape, options.order)


def _read_ktensor(text: Text, shape: Shape, options: Options) -> Array:
    (rank,) = take_integers(text, 1, "the rank")
    a_line = _values_a_line(text, DEFAULT_TYPE, rank)
    weights = _read_values(text, rank, DEFAULT_TYPE, a_line, _NEXT_FACTOR)
    factors = []
    for mode, extent in enumerate(shape):
        _take_keyword(text, _MATRICES)
        if (found := take_shape(text)) != (extent, rank):
            raise Defect(
                f"expected shape {(extent, rank)} for factor {mode} and found {found}; "
                "correct the sizes"
            )
        factors.append(_read_matrix(text, found, DEFAULT_TYPE, options, _NEXT_FACTOR))
    if extra := text.peek():
        raise Defect(f"there are more than {len(shape)} factors; remove the rest", extra[0].number)
    return _expand(weights, factors, shape)


def _expand(weights: Array, factors: list[Array], shape: Shape) -> Array:
    """The sum of the weighted outer products of the factors' columns."""
    what = f"expanding a ktensor of shape {shape}"
    dense = allocate(shape, DEFAULT_TYPE, what, zeroed=True)
    if dense.size and weights.size:
        # Leaving the longest mode for the matrix product keeps the temporary smallest.
        longest = int(np.argmax(shape))
        last, rows = factors.pop(longest), weights[None, :]
        require(dense.nbytes * 2 + dense.size // len(last) * weights.nbytes, what)
        with np.errstate(all="ignore"):
            for factor in factors:
                rows = (rows[:, None, :] * factor).reshape(-1, len(weights))
            target = np.moveaxis(dense, longest, -1)
            target[...] = (rows @ last.T).reshape(target.shape)
    return dense
