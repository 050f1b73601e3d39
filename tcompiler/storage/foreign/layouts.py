"""Layouts over arrays that are not ours. Nothing is written to them, or copied without need.

Values have a row an entry. Any further axes are the tensor's last modes, which are dense.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from tcompiler.errors import InvalidValue, counted
from tcompiler.native.host import usable_cores
from tcompiler.native.memory import Array
from tcompiler.storage import formats
from tcompiler.storage.blocks import BlockedLayout
from tcompiler.storage.convert import assemble, check_count
from tcompiler.storage.elements import (
    MAX_MODES,
    POSITION,
    checked_shape,
    coordinate_type,
    element_type,
)
from tcompiler.storage.foreign.indices import check_columns, check_rows, index_array
from tcompiler.storage.formats import MAX_BLOCK_SIZE, Format, Level
from tcompiler.storage.layout import Layout, LevelArrays


def listed(
    shape: Iterable[int], coords: Iterable[Array], values: Array, order: Sequence[int] = ()
) -> Layout | Array:
    """COO, with one index array for each mode of `order`; an array if there are none."""
    extents, columns = checked_shape(shape), [index_array(c, "coordinates") for c in coords]
    if len(extents) > MAX_MODES:
        raise InvalidValue(f"it has {len(extents)} modes; the limit is {MAX_MODES}")
    if len(columns) != len(extents) - (np.ndim(values) - 1):
        raise InvalidValue(
            f"it has shape {extents}, and coordinates for {counted(len(columns), 'mode')}"
        )
    values = _value_array(values, extents[len(columns) :])
    if not columns:
        return np.asarray(values.sum(axis=0, dtype=values.dtype))
    count, modes = len(values), tuple(order or range(len(columns)))
    for column in columns:
        if len(column) != count:
            raise InvalidValue(
                f"it has {counted(count, 'value')}, and coordinates for {len(column)}"
            )
    in_order = check_columns(columns, modes, extents)
    own = tuple(_coordinates(c, extents[mode]) for c, mode in zip(columns, modes, strict=True))
    level = LevelArrays(count, np.array([0, count], POSITION), own)
    return _layout(extents, {Level(modes): level}, values, in_order)


def compressed(
    shape: Iterable[int], starts: Array, indices: Array, values: Array, major: int
) -> Layout:
    """CSR if `major` is 0, and CSC if it is 1."""
    extents, minor = checked_shape(shape), 1 - major
    values = _value_array(values, extents[2:])
    starts, indices, in_order = _rows(starts, indices, len(values), extents[major], extents[minor])
    positions = starts.view(POSITION) if starts.itemsize == 4 else starts.astype(POSITION)
    leaves = LevelArrays(len(indices), positions, (_coordinates(indices, extents[minor]),))
    levels = {Level((major,), dense=True): LevelArrays(extents[major]), Level((minor,)): leaves}
    return _layout(extents, levels, values[: len(indices)], in_order)


def flattened(
    shape: Iterable[int], starts: Array, indices: Array, values: Array, row_modes: Sequence[int]
) -> Layout | Array:
    """CSR whose rows number the cells of some modes, and whose columns those of the others."""
    extents = checked_shape(shape)
    column_modes = [mode for mode in range(len(extents)) if mode not in row_modes]
    down, across = ([extents[mode] for mode in modes] for modes in (row_modes, column_modes))
    rows, columns = _pairs(starts, indices, len(values), math.prod(down), math.prod(across))
    coords = [*_unravel(rows, down), *_unravel(columns, across)]
    return listed(extents, coords, values[: len(rows)], [*row_modes, *column_modes])


def blocked(
    shape: Iterable[int], starts: Array, indices: Array, blocks: Array, major: int
) -> Layout | Array:
    """A matrix in blocks: BSR as it is, and BSC or a batch as a list of their entries.

    Each array starts with the batch's modes. `blocks` then has a block, its row and its column.
    """
    extents, depth = checked_shape(shape), starts.ndim - 1
    batch, sides = extents[:depth], extents[depth : depth + 2]
    size, dense = blocks.shape[depth + 1 : depth + 3], blocks.shape[depth + 3 :]
    if len(size) != 2 or any(not n or side % n for side, n in zip(sides, size, strict=True)):
        raise InvalidValue(f"its blocks of shape {size} do not tile {sides}")
    if not starts.shape[:-1] == indices.shape[:-1] == blocks.shape[:depth] == batch:
        raise InvalidValue(f"its arrays do not all start with the batch's shape {batch}")
    grid = (sides[major] // size[major], sides[1 - major] // size[1 - major])
    if not (depth or dense or major) and max(size) <= MAX_BLOCK_SIZE:
        own = compressed((*grid, *size), starts, indices, blocks, major)
        format = formats.blocked((0, 1), size)
        return BlockedLayout(extents, format, own.levels, own.values, own.tile_starts)
    lists = [[np.empty(0, np.int64)] * (depth + 2) + [np.empty((0, *dense), blocks.dtype)]]
    for member in np.ndindex(batch):
        corners = _pairs(starts[member], indices[member], blocks.shape[depth], *grid)
        count = len(corners[0])
        row = corners[major][:, None, None] * size[0] + np.arange(size[0])[:, None]
        column = corners[1 - major][:, None, None] * size[1] + np.arange(size[1])
        cells = [np.broadcast_to(c, (count, *size)).ravel() for c in (*member, row, column)]
        lists.append([*cells, blocks[member][:count].reshape(len(cells[0]), *dense)])
    *coords, values = map(np.concatenate, zip(*lists, strict=True))
    return listed(extents, coords, values)


def copied_arrays(layout: Layout, index_type: DTypeLike = np.int64) -> list[Array]:
    """`Layout.arrays`, for another library to own."""
    values, *indices = layout.arrays()
    return [values.copy(), *(array.astype(index_type) for array in indices)]


def _rows(
    starts: Array, indices: Array, values: int, rows: int, extent: int
) -> tuple[Array, Array, bool]:
    """Checked pointers, the indices that they reach, and whether those are sorted and distinct."""
    starts, indices = index_array(starts, "index pointers"), index_array(indices, "indices")
    if len(indices) != values:
        raise InvalidValue(
            f"it has {counted(values, 'value')}, and {counted(len(indices), 'index')}"
        )
    in_order = check_rows(starts, indices, rows, extent)
    return starts, indices[: starts[-1]], in_order


def _pairs(starts: Array, indices: Array, values: int, rows: int, extent: int) -> list[Array]:
    """The row and the column of each entry."""
    starts, indices, _ = _rows(starts, indices, values, rows, *checked_shape([extent]))
    return [np.repeat(np.arange(rows), np.diff(starts)), indices.astype(np.int64)]


def _unravel(cells: Array, extents: Sequence[int]) -> Sequence[Array]:
    return np.unravel_index(cells, extents) if len(cells) and extents else [cells] * len(extents)


def _value_array(given: Array, block: tuple[int, ...]) -> Array:
    values = np.asarray(given)
    if not values.ndim or values.shape[1:] != block:
        raise InvalidValue(f"its values have shape {values.shape}, which does not fit its own")
    check_count(values.size)
    dtype = element_type(values.dtype, "it")
    return np.require(values, dtype, ["C", "ALIGNED"]).view(dtype)


def _coordinates(indices: Array, extent: int) -> Array:
    return indices.astype(coordinate_type(extent), copy=False)


def _layout(
    shape: tuple[int, ...], spine: dict[Level, LevelArrays], values: Array, in_order: bool
) -> Layout:
    block = (Level((mode,), dense=True) for mode in range(len(shape) + 1 - values.ndim, len(shape)))
    format, levels = Format((*spine, *block)), tuple(spine.values())
    layout = Layout(shape, format, levels, values, (0, levels[0].count))
    if in_order:
        return layout
    return assemble(layout.entry_arrays(), shape, format, usable_cores())
