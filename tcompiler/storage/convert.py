"""Building a layout from entries, or from another layout."""

import math
from collections.abc import Sequence

import numpy as np

from tcompiler.errors import InvalidValue
from tcompiler.native.memory import Array, allocate, require
from tcompiler.storage.blocks import BlockedLayout, grid_format, grid_shape
from tcompiler.storage.elements import MAX_ENTRIES, POSITION, coordinate_type
from tcompiler.storage.formats import Format, coo
from tcompiler.storage.layout import Layout, LevelArrays
from tcompiler.storage.sorting import Key, keys_to_sort, sort


def sort_keys(format: Format) -> list[Key]:
    """The keys that a format's entries are sorted by."""
    tile = [Key(format.tiling.mode, format.tiling.shift)] if format.tiling else []
    return tile + [Key(mode) for mode in format.order]


def check_count(count: int) -> None:
    if count > MAX_ENTRIES:
        raise InvalidValue(f"a sparse tensor holds at most {MAX_ENTRIES:,} entries, not {count:,}")


def assemble(arrays: list[Array], shape: tuple[int, ...], format: Format, threads: int) -> Layout:
    """A layout of entries in any order, with duplicates summed.

    `arrays` is the coordinates by mode, in range and of `coordinate_type`, and then the values.
    It is emptied, and its arrays may become the layout's.
    """
    if format.blocks:
        return convert(assemble(arrays, shape, coo(format.order), threads), format, threads)
    check_count(len(arrays[-1]))
    keys = sort_keys(format)
    natural = [Key(mode) for mode in range(len(shape))]
    present = next((order for order in (keys, natural) if _is_sorted(arrays, order)), [])
    sort(arrays, keys_to_sort(keys, present), shape, threads)
    distinct = _run_starts(arrays[:-1])
    if not distinct.all():
        firsts, values = np.flatnonzero(distinct), arrays.pop()
        for mode in range(len(arrays)):
            arrays[mode] = arrays[mode][firsts]
        with np.errstate(all="ignore"):
            arrays.append(np.add.reduceat(values, firsts, dtype=values.dtype))
    del distinct
    return compress(arrays, shape, format)


def convert(layout: Layout, format: Format, threads: int) -> Layout:
    """The same entries in another format. Arrays that both formats need are shared."""
    if format == layout.format:
        return layout
    arrays = layout.entry_arrays()
    if format.blocks:
        return _in_blocks(arrays, layout.shape, format, threads)
    sort(arrays, keys_to_sort(sort_keys(format), sort_keys(layout.format)), layout.shape, threads)
    return compress(arrays, layout.shape, format)


def _in_blocks(arrays: list[Array], shape: tuple[int, ...], format: Format, threads: int) -> Layout:
    """A blocked layout of distinct entries in any order. Empties `arrays`."""
    extents, levels = grid_shape(shape, format), grid_format(format)
    parts = [np.divmod(arrays[mode], size) for mode, size in enumerate(format.block_sizes)]
    columns = [*(part[0] for part in parts), *(part[1] for part in parts)]
    kinds = map(coordinate_type, extents)
    arrays[:2] = [
        column.astype(kind, copy=False) for column, kind in zip(columns, kinds, strict=True)
    ]
    del parts, columns
    sort(arrays, [Key(mode) for mode in format.order], extents, threads)
    count, flags = len(arrays[-1]), [*arrays[:-1], np.ones(len(arrays[-1]), bool)]
    grid = compress(arrays, extents, levels)
    stored = None if grid.count == count else compress(flags, extents, levels).values
    return BlockedLayout(shape, format, grid.levels, grid.values, grid.tile_starts, stored)


def from_dense(array: Array, format: Format, threads: int) -> Layout:
    """The nonzero elements of an array."""
    where = np.nonzero(array)
    columns = [c.astype(coordinate_type(n)) for c, n in zip(where, array.shape, strict=True)]
    listed = compress([*columns, array[where]], array.shape, coo(range(array.ndim)))
    return convert(listed, format, threads)


def to_dense(layout: Layout, what: str) -> Array:
    dense = allocate(layout.shape, layout.values.dtype, what, zeroed=True)
    if layout.format.blocks:
        columns, values = layout.entries()
        dense[*columns] = values
        return dense
    spine = [mode for level in layout.format.spine for mode in level.modes]
    leaves = tuple(layout.leaf_coordinates(mode) for mode in spine)
    dense.transpose(layout.format.order)[leaves] = layout.values
    return dense


def _key_column(arrays: Sequence[Array], key: Key) -> Array:
    return arrays[key.mode] >> key.shift if key.shift else arrays[key.mode]


def _is_sorted(arrays: Sequence[Array], keys: Sequence[Key]) -> bool:
    tied = np.ones(max(len(arrays[-1]) - 1, 0), bool)
    for key in keys:
        column = _key_column(arrays, key)
        if (tied & (column[1:] < column[:-1])).any():
            return False
        tied &= column[1:] == column[:-1]
    return True


def _run_starts(columns: Sequence[Array], known: Array | None = None) -> Array:
    """Flags for the entries that differ from the one before, or that `known` already flags."""
    flags = np.zeros(len(columns[0]), bool) if known is None else known
    flags[:1] = True
    for column in columns:
        flags[1:] |= column[1:] != column[:-1]
    return flags


def compress(arrays: list[Array], shape: tuple[int, ...], format: Format) -> Layout:
    """The layout of distinct entries that are in the format's order already. Empties `arrays`."""
    values, count = arrays.pop(), len(arrays[0])
    columns = dict(enumerate(arrays))
    arrays.clear()
    flags, tile_firsts = None, np.zeros(1, np.int64)
    if format.tiling:
        flags = _run_starts([columns[format.tiling.mode] >> format.tiling.shift])
        tile_firsts = np.flatnonzero(flags)

    # The nodes of the level above that hold entries: their first entries, and their positions,
    # which are 0, 1, 2 and so on below a compressed level. None for firsts is every entry.
    firsts: Array | None = np.zeros(min(count, 1), np.int64)
    positions: Array | None = None
    tile_starts: tuple[int, ...] = ()
    parents, levels = 1, []
    for depth, level in enumerate(format.spine):
        own = [columns.pop(mode) for mode in level.modes]
        assert firsts is not None
        if columns:
            flags = _run_starts(own, flags)
            nodes = np.flatnonzero(flags)
            children = np.searchsorted(nodes, firsts)
            own = [column[nodes] for column in own]
        else:
            nodes, children = None, firsts
        if level.dense:
            extent = shape[level.modes[0]]
            require(POSITION.itemsize * parents * extent, f"format {format} for shape {shape}")
            above = np.arange(len(children)) if positions is None else positions
            positions = np.repeat(above, np.diff(children, append=len(own[0]))) * extent + own[0]
            levels.append(LevelArrays(parents * extent))
        else:
            starts = _starts(children, len(own[0]), positions, parents)
            levels.append(LevelArrays(len(own[0]), starts, tuple(own)))
            positions = None
        firsts, parents = nodes, levels[-1].count
        if depth == 0:
            roots = tile_firsts if nodes is None else np.searchsorted(nodes, tile_firsts)
            tile_starts = (*(roots.tolist() or [0]), parents)
    if format.block:
        assert flags is not None
        block = [(columns[mode], shape[mode]) for mode in format.block]
        values = _fill_blocks(values, flags, block, f"format {format} for shape {shape}")
    return Layout(shape, format, tuple(levels), values, tile_starts)


def _starts(children: Array, count: int, positions: Array | None, parents: int) -> Array:
    """Offsets for all `parents`, given the first child of each one that has any."""
    starts = np.zeros(parents + 1, POSITION)
    if positions is None:
        starts[: len(children)] = children
        starts[len(children) :] = count
    else:
        starts[positions + 1] = np.diff(children, append=count)
        np.cumsum(starts, out=starts)
    return starts


def _fill_blocks(
    values: Array, leaf_flags: Array, block: list[tuple[Array, int]], what: str
) -> Array:
    shape = (int(np.count_nonzero(leaf_flags)), *(extent for _, extent in block))
    blocks = allocate(shape, values.dtype, what, zeroed=True)
    check_count(math.prod(shape))
    blocks[np.cumsum(leaf_flags) - 1, *(column for column, _ in block)] = values
    return blocks
