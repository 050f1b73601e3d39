"""A matrix stored as dense blocks, and how many blocks a matrix would need."""

import math
from collections.abc import Iterator

import numpy as np

from tcompiler.lazy import lazy
from tcompiler.native.memory import Array
from tcompiler.records import record
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.formats import Format, Level
from tcompiler.storage.layout import Layout
from tcompiler.storage.sorting import Key, sort

_SAMPLED_ROWS = 32


def grid_format(format: Format) -> Format:
    """A blocked format as one of four modes: a block's row and column, then an entry's in it."""
    within = format.order[::-1] if format.crosswise else format.order
    return Format((*format.levels, *(Level((2 + mode,), dense=True) for mode in within)))


def grid_shape(shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    sizes = format.block_sizes
    return (*(-(-extent // size) for extent, size in zip(shape, sizes, strict=True)), *sizes)


@record(eq=False)
class BlockedLayout(Layout):
    """The levels list blocks. `stored` tells entries from padding, which is zero; None is all."""

    stored: Array | None = None

    @lazy
    def grid(self) -> Layout:
        """The same arrays as a tensor in `grid_format`, of which the padding is a part."""
        shape, format = grid_shape(self.shape, self.format), grid_format(self.format)
        return Layout(shape, format, self.levels, self.values, self.tile_starts)

    @property
    def count(self) -> int:
        return self.values.size if self.stored is None else int(np.count_nonzero(self.stored))

    def entries(self) -> tuple[list[Array], Array]:
        return self.in_order(self.entries_of(np.arange(len(self.values))))

    def entries_at(self, places: Array) -> tuple[list[Array], Array]:
        padded = places if self.stored is None else np.flatnonzero(self.stored)[places]
        columns, values = self.grid.entries_at(padded)
        sizes = enumerate(self.format.block_sizes)
        return [columns[m].astype(np.int64) * size + columns[2 + m] for m, size in sizes], values

    def chunks(self, first: int, stop: int, size: int = 1) -> Iterator[tuple[int, int]]:
        return super().chunks(first, stop, math.prod(self.format.blocks))

    def entries_of(self, blocks: Array) -> list[Array]:
        """The rows, columns and values of the entries in some blocks, block by block."""
        grid, values = self.grid, self.values[blocks]
        kept = np.ones(values.shape, bool) if self.stored is None else self.stored[blocks]
        leaves, *within = np.nonzero(kept)
        arrays = []
        for mode, size in enumerate(self.format.block_sizes):
            kind = coordinate_type(self.shape[mode])
            corners = grid.coordinates_at(blocks, mode).astype(kind) * size
            arrays.append(corners[leaves] + within[grid.format.block.index(2 + mode)].astype(kind))
        return [*arrays, values[kept]]

    def coordinates_between(self, first: int, stop: int, mode: int) -> Array:
        return self.entries_of(np.arange(first, stop))[mode]

    def in_order(self, arrays: list[Array]) -> tuple[list[Array], Array]:
        # Those of one row are in order already, but lie apart.
        sort(arrays, [Key(self.format.order[0])], self.shape, threads=1)
        return arrays[:2], arrays[2]


def sampled_fill(layout: Layout, size: int) -> float:
    """About what share of square blocks of `size` the entries of a plain matrix would fill."""
    rows = layout.format.order[0]
    count, leaf = len(layout.values), len(layout.levels) - 1
    minor = layout.levels[leaf].coordinates[-1]
    # Entries are sampled and not rows, so that each row counts by its length.
    chosen = (np.arange(_SAMPLED_ROWS) * 0.6180339887 % 1 * count).astype(np.int64)
    firsts, repeats = np.unique(layout.coordinates_at(chosen, rows) // size, return_counts=True)
    blocks_an_entry = 0.0
    for first, repeat in zip(firsts.tolist(), repeats.tolist(), strict=True):
        low, high = layout.leaves_between(first * size, (first + 1) * size)
        blocks = np.sort(minor[low:high] // size)
        blocks_an_entry += repeat * (np.count_nonzero(np.diff(blocks)) + 1) / (high - low)
    return _SAMPLED_ROWS / (blocks_an_entry * size * size)
