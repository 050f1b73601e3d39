"""The element types, the types of index arrays, and the shapes that those can address."""

import operator
from collections.abc import Iterable

import numpy as np
from numpy.typing import DTypeLike

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.native.memory import DType

POSITION = np.dtype(np.uint32)
MAX_ENTRIES = int(np.iinfo(POSITION).max)
MAX_EXTENT = int(np.iinfo(np.int64).max)
MAX_MODES = 64

ELEMENT_TYPES = {
    name: np.dtype(name)
    for name in (
        *("bool", "float32", "float64", "complex64", "complex128"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
# Reading the name of a type takes microseconds.
_NATIVE = {dtype: dtype for dtype in ELEMENT_TYPES.values()}
_NARROW, _WIDE = np.dtype(np.int32), np.dtype(np.int64)


def element_type(dtype: DType, what: str) -> DType:
    """`dtype` in this machine's byte order, if tensors may hold it."""
    if (found := _NATIVE.get(dtype)) is not None:
        return found
    if dtype.name not in ELEMENT_TYPES:
        raise InvalidType(
            f"{what} has element type {dtype}; "
            "the types are float64, float32, complex128, complex64, the integers and bool"
        )
    return ELEMENT_TYPES[dtype.name]


def named_type(dtype: DTypeLike, what: str) -> DType:
    """The element type that a caller asks for, in any of NumPy's spellings."""
    try:
        named = np.dtype(dtype)
    except (TypeError, ValueError):
        raise InvalidType(f"{dtype!r} is not an element type") from None
    return element_type(named, what)


def checked_shape(shape: Iterable[int]) -> tuple[int, ...]:
    try:
        extents = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError:
        raise InvalidType(f"a shape is a sequence of integers, not {shape!r}") from None
    if not all(0 <= extent <= MAX_EXTENT for extent in extents):
        raise InvalidValue(f"shape {extents} has an extent outside 0 to {MAX_EXTENT}")
    return extents


def coordinate_type(extent: int) -> DType:
    return _NARROW if extent < 1 << 31 else _WIDE
