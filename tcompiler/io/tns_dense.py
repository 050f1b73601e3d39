"""The dense bodies of `.tns`: `tensor`, `matrix` and `ktensor`."""

import math
import re

from tcompiler.errors import counted
from tcompiler.io.dense_values import read_values, values_a_line
from tcompiler.io.factored import expand_ktensor
from tcompiler.io.headers import DEFAULT_TYPE, take_integers, take_shape
from tcompiler.io.options import Options, Shape
from tcompiler.io.problems import Defect, quoted
from tcompiler.io.saved import CP, Saved, named_factors
from tcompiler.io.team import ALONE
from tcompiler.io.text import Text
from tcompiler.native.memory import Array, DType

_MATRICES = (b"matrix", b"facmatrix")
KEYWORDS = (b"tensor", b"ktensor", *_MATRICES)
_NEXT_FACTOR = re.compile(rb"^[ \t]*(?:fac)?matrix", re.I | re.M)


def read_dense(text: Text, options: Options, dtype: DType) -> Array | Saved:
    keyword = _take_keyword(text, KEYWORDS)
    shape = take_shape(text, fewest_modes=0 if keyword == b"tensor" else 1)
    options.confirm(shape)
    if keyword == b"ktensor":
        return _read_ktensor(text, shape, options)
    if keyword in _MATRICES:
        return _read_matrix(text, shape, dtype, options)
    count = math.prod(shape)
    values = read_values(
        text, count, dtype, values_a_line(text, dtype, count), ignore_extra=options.ignore_extra
    )
    array: Array = text.source.team.dense(values, shape, "F")
    return array


def _take_keyword(text: Text, choices: tuple[bytes, ...]) -> bytes:
    expected = " or ".join(choice.decode() for choice in choices)
    line = text.take(expected)
    if line.text.lower() not in choices:
        raise Defect(f"expected {expected} and found {quoted(line.text)}; correct the line")
    return line.text.lower()


def _read_matrix(
    text: Text,
    shape: Shape,
    dtype: DType,
    options: Options,
    until: re.Pattern[bytes] | None = None,
) -> Array:
    if len(shape) > 2:
        raise Defect(
            f"a matrix cannot have {counted(len(shape), 'mode')}; head the file with tensor"
        )
    a_line, sizes_line = values_a_line(text, dtype, shape[-1]), text.lines_passed
    values = read_values(
        text, math.prod(shape), dtype, a_line, until=until, ignore_extra=options.ignore_extra
    )
    order = "C" if a_line > 1 or len(shape) == 1 or min(shape) <= 1 else options.order
    if order is None:
        raise Defect(
            'a matrix with one value a line is ambiguous; pass order="F" if it lists columns '
            '(Tensor Toolbox), or order="C" if it lists rows (pyttb), or --order',
            sizes_line,
        )
    matrix: Array = (ALONE if until else text.source.team).dense(values, shape, order)
    return matrix


def _read_ktensor(text: Text, shape: Shape, options: Options) -> Array | Saved:
    (rank,) = take_integers(text, 1, "the rank")
    a_line = values_a_line(text, DEFAULT_TYPE, rank)
    weights = read_values(text, rank, DEFAULT_TYPE, a_line, until=_NEXT_FACTOR)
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
        raise Defect(
            f"there are more than {counted(len(shape), 'factor')}; remove the rest", extra[0].number
        )
    if options.factored:
        return Saved(CP, {}, {"weights": weights} | named_factors(factors))
    expanded: Array = text.source.team.computed(
        shape,
        lambda box: expand_ktensor(
            weights, [f[rows] for f, rows in zip(factors, box, strict=True)]
        ),
    )
    return expanded
