"""Checks of what a host script passes."""

import enum
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from tcompiler.backends.wse.emulator.host.commands import Block
from tcompiler.backends.wse.emulator.image import Export, Image
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.native.memory import Array


class MemcpyDataType(enum.Enum):
    """The width of an element on the device. On the host, each takes 32 bits."""

    MEMCPY_32BIT = 0
    MEMCPY_16BIT = 1


class MemcpyOrder(enum.Enum):
    """C or Fortran order, of a host array of shape (height, width, elements)."""

    ROW_MAJOR = 0
    COL_MAJOR = 1


def whole(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise InvalidType(f"{what} must be an integer, not {type(value).__name__}") from None


def block_of(image: Image, call: str, sides: Sequence[Any]) -> Block:
    block = Block(*(whole(side, f"{call}: {n}") for n, side in zip("xywhl", sides, strict=True)))
    x, y, width, height, length = block
    if min(x, y, width - 1, height - 1, image.width - x - width, image.height - y - height) < 0:
        raise InvalidValue(
            f"{call}: the block of {width} x {height} PEs at ({x}, {y}) is empty or outside "
            f"the rectangle of {image.width} x {image.height}"
        )
    if length < 0:
        raise InvalidValue(f"{call}: the number of elements for each PE is negative: {length}")
    return block


def host_words(array: Any, block: Block, call: str, written: bool) -> Array:
    """A flat view of the array's bits."""
    if not isinstance(array, np.ndarray):
        raise InvalidType(f"{call}: the host array is a NumPy array, not {type(array).__name__}")
    if array.itemsize != 4:
        raise InvalidType(
            f"{call}: the host array must have 32-bit items, and its {array.dtype} items are "
            f"{8 * array.itemsize} bits wide"
        )
    if array.size != (size := block.width * block.height * block.length):
        raise InvalidValue(
            f"{call}: the host array has the wrong size: {counted(array.size, 'item')}, where "
            f"{block.width} x {block.height} PEs with {block.length:,} each make {size:,}"
        )
    if array.ndim != 1 and not array.flags.c_contiguous:
        raise InvalidValue(f"{call}: the host array must be flat, and its shape is {array.shape}")
    if written and not array.flags.writeable:
        raise InvalidValue(f"{call}: the host array is read-only")
    return np.asarray(array).reshape(-1).view(np.uint32)


def layout_of(call: str, data_type: Any, order: Any) -> tuple[bool, Literal["C", "F"]]:
    """Whether elements have 32 bits, and NumPy's name for the order."""
    for name, value, kind in (
        ("data_type", data_type, MemcpyDataType),
        ("order", order, MemcpyOrder),
    ):
        if not isinstance(value, kind):
            raise InvalidType(f"{call}: {name} must be a {kind.__name__}, not {value!r}")
    return data_type is MemcpyDataType.MEMCPY_32BIT, "C" if order is MemcpyOrder.ROW_MAJOR else "F"


def from_words(function: Export, words: Any) -> list[Any]:
    """Arguments that are given as their bits, with a 32-bit word for each."""
    kinds, call = function.parameters or (), f"call of {function.name}"
    if not isinstance(words, Sequence | np.ndarray) or np.ndim(words) != 1:
        raise InvalidType(f"{call}: the arguments are a list or a flat array of 32-bit words")
    values: list[Any] = [whole(word, f"{call}: the word for an argument") for word in words]
    for number, (kind, word) in enumerate(zip(kinds, values, strict=False)):
        if not -(1 << 31) <= word < 1 << 32:
            raise InvalidValue(f"{call}: {word} does not fit in a 32-bit word")
        if kind[1:] in ("8", "16", "32"):
            bits = word.to_bytes(8, "little", signed=True)
            values[number] = np.frombuffer(bits, f"<{kind[0]}{int(kind[1:]) // 8}")[0]
    return values


def scalars_for(function: Export, values: Sequence[Any]) -> list[int | float]:
    kinds, call = function.parameters or (), f"launch of {function.name}"
    if len(values) != len(kinds):
        raise InvalidType(
            f"{call}: it takes {counted(len(kinds), 'argument')} ({', '.join(kinds)}), "
            f"not {len(values)}"
        )
    scalars: list[int | float] = []
    for number, (kind, value) in enumerate(zip(kinds, values, strict=True), start=1):
        what = f"{call}: argument {number}, of type {kind},"
        value = value.item() if isinstance(value, np.generic) else value
        if kind in ("f16", "f32"):
            if not isinstance(value, numbers.Real):
                raise InvalidType(f"{what} must be a number, not {type(value).__name__}")
            try:
                scalars.append(float(value))
            except OverflowError:
                raise InvalidValue(f"{what} cannot hold so large a number") from None
            continue
        scalars.append(integer := whole(value, what))
        if kind[1:].isdigit() and not -(1 << int(kind[1:]) - 1) <= integer < 1 << int(kind[1:]):
            raise InvalidValue(f"{what} cannot hold {integer}")
    return scalars
