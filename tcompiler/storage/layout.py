"""The arrays of a sparse tensor in one format."""

import math
from collections.abc import Iterator

import numpy as np

from tcompiler.lazy import lazy
from tcompiler.native.memory import Array, address, require
from tcompiler.records import record
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.formats import Format

_CHUNK = 1 << 13


@record(eq=False)
class LevelArrays:
    """A level's nodes. Those under parent `p` are `starts[p]` up to `starts[p + 1]`.

    A dense level has no arrays: its node for coordinate `c` is `p * extent + c`.
    """

    count: int
    starts: Array | None = None
    coordinates: tuple[Array, ...] = ()

    def first_child(self, parents: Array, extent: int) -> Array:
        return parents * extent if self.starts is None else self.starts[parents].astype(np.int64)

    def parent(self, nodes: Array, extent: int) -> Array:
        if self.starts is None:
            return nodes // max(extent, 1)
        return np.searchsorted(self.starts, nodes.astype(self.starts.dtype), "right") - 1


@record(eq=False)
class Layout:
    """Sorted, distinct entries. `values` has a row a leaf, and an axis for each block mode."""

    shape: tuple[int, ...]
    format: Format
    levels: tuple[LevelArrays, ...]
    values: Array
    # Where each tile's roots begin, and the last ends. Without tiling there is one tile.
    tile_starts: tuple[int, ...]

    @property
    def count(self) -> int:
        """The number of entries."""
        return self.values.size

    def arrays(self) -> list[Array]:
        """The values, then each compressed level's starts and coordinates."""
        found = [self.values]
        for level in self.levels:
            found += [] if level.starts is None else [level.starts, *level.coordinates]
        return found

    @lazy
    def addresses(self) -> list[int]:
        return [address(array) for array in self.arrays()]

    def extent(self, depth: int) -> int:
        """The extent of the first mode of a level."""
        return self.shape[self.format.levels[depth].modes[0]]

    def descend(self, nodes: Array, depth: int, to_depth: int) -> Array:
        """The first node at `to_depth` under each of `nodes` at `depth`."""
        for below in range(depth + 1, to_depth + 1):
            nodes = self.levels[below].first_child(nodes, self.extent(below))
        return nodes

    def ascend(self, nodes: Array, depth: int, to_depth: int) -> Array:
        """The ancestor at `to_depth` of each of `nodes` at `depth`."""
        for level in range(depth, to_depth, -1):
            nodes = self.levels[level].parent(nodes, self.extent(level))
        return nodes

    def coordinates_at(self, leaves: Array, mode: int) -> Array:
        """One spine mode's coordinate of some leaves."""
        depth = self.format.depth_of(mode)
        nodes, level = self.ascend(leaves, len(self.levels) - 1, depth), self.format.levels[depth]
        if level.dense:
            return nodes % self.shape[mode]
        return self.levels[depth].coordinates[level.modes.index(mode)][nodes]

    def entries_at(self, places: Array) -> tuple[list[Array], Array]:
        """The coordinates and values of some entries, by their places in storage."""
        leaves, *within = where = np.unravel_index(places, self.values.shape)
        block = dict(zip(self.format.block, within, strict=True))
        modes = range(len(self.shape))
        columns = [block[m] if m in block else self.coordinates_at(leaves, m) for m in modes]
        return columns, self.values[where]

    def leaves_between(self, low: int, high: int) -> tuple[int, int]:
        """The leaves whose coordinate in the first mode lies in a range."""
        assert not self.format.tiling
        ends = np.array([low, min(high, self.extent(0))])
        if roots := self.levels[0].coordinates:
            ends = roots[0].searchsorted(ends.astype(roots[0].dtype))
        first, stop = self.descend(ends, 0, len(self.levels) - 1).tolist()
        return first, stop

    def chunks(self, first: int, stop: int, size: int = 1) -> Iterator[tuple[int, int]]:
        """A range of leaves of `size` entries, in pieces that take little memory to list."""
        step = max(_CHUNK // size, 1)
        return ((start, min(start + step, stop)) for start in range(first, stop, step))

    def coordinates_between(self, first: int, stop: int, mode: int) -> Array:
        if mode in (listed := self.format.spine[-1].modes):
            return self.levels[-1].coordinates[listed.index(mode)][first:stop]
        return self.coordinates_at(np.arange(first, stop), mode)

    def leaf_coordinates(self, mode: int) -> Array:
        """One spine mode's coordinate of every leaf, shared with this layout where possible."""
        depth = self.format.depth_of(mode)
        level, arrays, extent = self.format.levels[depth], self.levels[depth], self.shape[mode]
        if level.dense:
            every = np.arange(extent if arrays.count else 0, dtype=coordinate_type(extent))
            column = np.tile(every, arrays.count // max(extent, 1))
        else:
            column = arrays.coordinates[level.modes.index(mode)]
        for below in range(depth + 1, len(self.levels)):
            starts = self.levels[below].starts
            column = np.repeat(column, self.extent(below) if starts is None else np.diff(starts))
        return column

    def entry_arrays(self) -> list[Array]:
        """`entries` in one new list, as sorting and assembling take them."""
        columns, values = self.entries()
        return [*columns, values]

    def entries(self) -> tuple[list[Array], Array]:
        """The coordinates, one array a mode, and values of all entries, in level order."""
        block, total = self.format.block, self.values.size
        if block:
            require(8 * len(self.shape) * total, f"listing {total:,} coordinates")
        columns = []
        for mode, extent in enumerate(self.shape):
            if total == 0:
                columns.append(np.empty(0, coordinate_type(extent)))
            elif mode in block:
                inner = math.prod(self.values.shape[block.index(mode) + 2 :])
                run = np.repeat(np.arange(extent, dtype=coordinate_type(extent)), inner)
                columns.append(np.tile(run, total // run.size))
            else:
                column = self.leaf_coordinates(mode)
                columns.append(np.repeat(column, total // column.size) if block else column)
        return columns, self.values.reshape(-1)
