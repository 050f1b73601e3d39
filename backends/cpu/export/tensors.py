"""Sparse tensors to and from the records of the C interface."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tcompiler.backends.cpu.export import interface, levels
from tcompiler.native.memory import Array, DType, address
from tcompiler.storage.blocks import BlockedLayout, grid_format, grid_shape
from tcompiler.storage.elements import POSITION, coordinate_type
from tcompiler.storage.layout import Layout, LevelArrays

TENSOR, LEVEL = len(interface.TENSOR), len(interface.LEVEL)
FIELD = {name: place for place, name in enumerate(interface.TENSOR)}
Record, _Level = ctypes.c_int64 * TENSOR, ctypes.c_int64 * LEVEL
_FLAG = np.dtype(np.bool_)


def record(**fields: int) -> list[int]:
    return [fields.get(name, 0) for name in interface.TENSOR]


class Held:
    """A sparse tensor's record, and the native memory that it has."""

    def __init__(self, words: Sequence[int], kept: object, release: Callable[[int], None]) -> None:
        self.words, self._kept, self._release = Record(*words), kept, release
        self.address = ctypes.addressof(self.words)
        self.copied: list[int] = []

    def note_copies(self) -> None:
        """Put in `copied` where the arrays of a prepared operand's copies are."""
        at = self.words[FIELD["copies"]]
        while at:
            copy = Record.from_address(at)
            self.copied += copy[FIELD["values"]], copy[FIELD["stored"]]
            for position in range(copy[FIELD["depth"]]):
                level = _Level.from_address(copy[FIELD["levels"]] + 8 * LEVEL * position)
                self.copied += level[-2:]
            at = copy[FIELD["depth"]] and copy[FIELD["copies"]]

    def __del__(self) -> None:
        self._release(self.address)


def held(layout: Layout, release: Callable[[int], None]) -> Held:
    """A layout's entries are sorted and in range, so the kernel is told not to check them.

    The record does not keep the layout alive, or a result that shares a copy would, too.
    """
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
    return Held(fields, table, release)


class _Memory:
    """What NumPy makes an array of, and keeps for as long as that."""

    def __init__(self, owner: object, at: int, shape: tuple[int, ...], dtype: DType) -> None:
        self._owner = owner
        self.__array_interface__: dict[str, Any] = {
            "data": (at, False),
            "shape": shape,
            "typestr": dtype.str,
            "version": 3,
        }


def layout_of(
    result: Held, shape: tuple[int, ...], dtype: DType, lent: Mapping[int, Array | Held]
) -> Layout:
    """`lent` has the owner of each array that the result may share, by its address."""

    def array(at: int, dtype: DType, *shape: int) -> Array:
        if not all(shape):
            return np.empty(shape, dtype)
        owner = lent.get(at, result)
        if isinstance(owner, np.ndarray) and owner.shape == shape and owner.dtype == dtype:
            return owner
        return np.asarray(_Memory(owner, at, shape, dtype))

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
