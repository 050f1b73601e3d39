"""Slices of a layout, cut in memory that grows with the slice and not with the whole."""

from collections.abc import Mapping, Sequence

import numpy as np

from tcompiler.native.memory import Array, DType, require
from tcompiler.storage.blocks import BlockedLayout
from tcompiler.storage.convert import check_count
from tcompiler.storage.elements import POSITION, coordinate_type
from tcompiler.storage.formats import Format, Level
from tcompiler.storage.layout import Layout, LevelArrays


def slice_format(format: Format) -> Format:
    """The format of a slice: its leaves in one list, in the order that they had."""
    listed = tuple(mode for level in format.spine for mode in level.modes)
    return Format((Level(listed), *format.levels[len(format.spine) :]))


def cut(layout: Layout, modes: Sequence[int], low: int, high: int) -> Layout:
    """The entries whose coordinates in all these modes lie in a range, counted from its start."""
    format = slice_format(layout.format)
    shape = tuple(high - low if mode in modes else n for mode, n in enumerate(layout.shape))
    if isinstance(layout, BlockedLayout):
        found, values = _in_blocks(layout, modes, low, high)
        moved = [
            (found[m] - low * (m in modes)).astype(coordinate_type(shape[m])) for m in format.order
        ]
        return _listed(shape, format, moved, values)
    listed = format.levels[0].modes
    leaves = _leaves_within(layout, dict.fromkeys(modes, (low, high)))
    columns = [
        (layout.coordinates_at(leaves, m) - low * (m in modes)).astype(coordinate_type(shape[m]))
        for m in listed
    ]
    within = (slice(low, high) if mode in modes else slice(None) for mode in format.block)
    return _listed(shape, format, columns, np.ascontiguousarray(layout.values[leaves, *within]))


def _in_blocks(
    layout: BlockedLayout, modes: Sequence[int], low: int, high: int
) -> tuple[list[Array], Array]:
    sizes = layout.format.block_sizes
    touched = {mode: (low // sizes[mode], -(-high // sizes[mode])) for mode in modes}
    arrays = layout.entries_of(_leaves_within(layout.grid, touched))
    inside = np.all([(low <= arrays[mode]) & (arrays[mode] < high) for mode in modes], axis=0)
    return layout.in_order([array[inside] for array in arrays])


def _leaves_within(layout: Layout, ranges: Mapping[int, tuple[int, int]]) -> Array:
    root, found = layout.format.order[0], [np.empty(0, np.int64)]
    span = layout.leaves_between(*ranges[root]) if root in ranges else (0, len(layout.values))
    for start, stop in layout.chunks(*span):
        inside = np.ones(stop - start, bool)
        for mode, (low, high) in ranges.items():
            if mode != root and mode not in layout.format.block:
                column = layout.coordinates_between(start, stop, mode)
                inside &= (low <= column) & (column < high)
        found.append(start + np.flatnonzero(inside))
    return np.concatenate(found)


class Joined:
    """A tensor that grows by one slice after another along its first mode, without being copied."""

    def __init__(self, shape: tuple[int, ...], dtype: DType, format: Format) -> None:
        self._shape, self.format = shape, format
        kinds = [*(coordinate_type(shape[m]) for m in self.format.order), dtype]
        self._arrays = [np.empty(0, kind) for kind in kinds]

    def append(self, part: Layout, low: int, cut: Sequence[object]) -> None:
        """`part` is in `format`, and its coordinates along the `cut` modes count from `low`."""
        first = len(self._arrays[0])
        check_count(first + part.count)
        require(sum(array.nbytes for array in part.arrays()), "a slice of a sparse result")
        for array, more in zip(
            self._arrays, [*part.levels[0].coordinates, part.values], strict=True
        ):
            array.resize(first + len(more), refcheck=False)
            array[first:] = more
        for array, mode in zip(self._arrays, self.format.order, strict=False):
            array[first:] += low if cut[mode] else 0

    def layout(self) -> Layout:
        return _listed(self._shape, self.format, self._arrays[:-1], self._arrays[-1])


def _listed(shape: tuple[int, ...], format: Format, columns: list[Array], values: Array) -> Layout:
    count = len(values)
    level = LevelArrays(count, np.array([0, count], POSITION), tuple(columns))
    return Layout(shape, format, (level,), values, (0, count))
