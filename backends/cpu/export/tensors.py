"""Sparse tensors to and from the records of the C interface."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tcompiler.backends.cpu.export import interface, levels
from tcompiler.native.memory import Array, DType, address
from tcompiler.storage.blocks import BlockedLayout, grid_format, grid_shape
from tcompiler.storage.elements import POSITION, coordinate_type
from tcompiler.storage.layout import Layout, LevelArrays

TENSOR, LEVEL = len(interface.TENSOR), len(interface.LEVEL)
FIELD = {name: place for place, name in enumerate(interface.TENSOR)}
Record = ctypes.c_int64 * TENSOR
_FLAG = np.dtype(np.bool_)


def record(**fields: int) -> list[int]:
    return [fields.get(name, 0) for name in interface.TENSOR]


class Held:
    """A sparse tensor's record, what it points to, and the native memory that it has."""

    def __init__(self, words: Sequence[int], kept: object, release: Callable[[int], None]) -> None:
        self.words, self._kept, self._release = Record(*words), kept, release
        self.address = ctypes.addressof(self.words)

    def __del__(self) -> None:
        self._release(self.address)


def held(layout: Layout, release: Callable[[int], None]) -> Held:
    """A layout's entries are sorted and in range, so the kernel is told not to check them."""
    words, format = list(layout.shape), layout.format
    arrays = [
        (level.count, *(0 if a is None else address(a) for a in (level.starts, column)))
        for level in layout.levels
        for column in level.coordinates or [None]
    ]
    described = levels.described(format)
    for position, level in enumerate(described):
        words += [*level, *(arrays[position] if position < len(arrays) else (0, 0, 0))]
    table, stored = np.array(words, np.int64), getattr(layout, "stored", None)
    fields = record(
        type=interface.type_code(layout.values.dtype),
        order=len(layout.shape),
        shape=address(table),
        values=address(layout.values),
        depth=len(described),
        levels=address(table[len(layout.shape) :]),
        stored=0 if stored is None else address(stored),
        flags=interface.SORTED,
    )
    return Held(fields, (layout, table), release)


class _Memory:
    """What NumPy makes an array of, and keeps for as long as that."""

    def __init__(self, owner: Held, at: int, shape: tuple[int, ...], dtype: DType) -> None:
        self._owner = owner
        self.__array_interface__: dict[str, Any] = {
            "data": (at, False),
            "shape": shape,
            "typestr": dtype.str,
            "version": 3,
        }


def layout_of(result: Held, shape: tuple[int, ...], dtype: DType) -> Layout:
    def array(at: int, dtype: DType, *shape: int) -> Array:
        return (
            np.asarray(_Memory(result, at, shape, dtype)) if all(shape) else np.empty(shape, dtype)
        )

    fields = dict(zip(interface.TENSOR, result.words, strict=True))
    words = array(fields["levels"], np.dtype(np.int64), fields["depth"], LEVEL).tolist()
    format = levels.format_of([(mode, kind, block) for mode, kind, block, *_ in words])
    extents, plain = (
        (grid_shape(shape, format), grid_format(format)) if format.blocks else (shape, format)
    )
    found, parents = [], 1
    for level in plain.spine:
        own, words = words[: len(level.modes)], words[len(level.modes) :]
        count, starts = own[0][3:5]
        if level.dense:
            found.append(LevelArrays(count))
        else:
            columns = (array(w[5], coordinate_type(extents[w[0]]), count) for w in own)
            found.append(LevelArrays(count, array(starts, POSITION, parents + 1), tuple(columns)))
        parents = count
    leaves = parents, *(extents[mode] for mode in plain.block)
    parts = (
        shape,
        format,
        tuple(found),
        array(fields["values"], dtype, *leaves),
        (0, found[0].count),
    )
    if not format.blocks:
        return Layout(*parts)
    return BlockedLayout(
        *parts, array(fields["stored"], _FLAG, *leaves) if fields["stored"] else None
    )
