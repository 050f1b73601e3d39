"""The layouts that a sparse tensor keeps: its own, and re-sorted copies made for kernels."""

import itertools
from collections.abc import Sequence

import numpy as np

from tcompiler.native.memory import Array, available_bytes
from tcompiler.records import replace
from tcompiler.storage.convert import convert, sort_keys
from tcompiler.storage.formats import Format
from tcompiler.storage.layout import Layout
from tcompiler.storage.sorting import count_passes, keys_to_sort
from tcompiler.storage.statistics import Measured

_serials = itertools.count()
_ALWAYS_KEPT_BYTES = 64 << 20


def sort_passes(source: Format, target: Format, shape: tuple[int, ...]) -> int:
    """How many passes over the entries sort them from one format's order into another's."""
    return count_passes(keys_to_sort(sort_keys(target), sort_keys(source)), shape)


class Copies:
    """Threads may race to make the same copy; they make equal ones, and either is kept."""

    def __init__(self, primary: Layout) -> None:
        self.primary, self.shape, self.dtype = primary, primary.shape, primary.values.dtype
        self.statistics = Measured(primary)
        self.serial = next(_serials)
        # The programs that have run on this tensor: their next call is a repeated one.
        self.users: set[int] = set()
        self._kept: dict[Format, Layout] = {}

    def layouts(self) -> list[Layout]:
        return [self.primary, *self._kept.copy().values()]

    def get(self, format: Format, threads: int, *, keep: bool = True) -> Layout:
        """The tensor in `format`, converted from the nearest layout at hand if need be."""
        if found := self._kept.get(format):
            return found
        if format == self.primary.format:
            return self.primary
        # A block may hold padding, which is not an entry of the primary layout.
        sources = [self.primary, *(kept for kept in self.layouts() if not kept.format.block)]
        source = min(sources, key=lambda kept: sort_passes(kept.format, format, kept.shape))
        made = convert(source, format, threads)
        if keep:
            self._make_room(sum(array.nbytes for array in made.arrays()))
            self._kept[format] = made
        return made

    def _make_room(self, size: int) -> None:
        """Drop the oldest copies while memory could not hold two more of this size."""
        for format in self._kept.copy():
            if size < _ALWAYS_KEPT_BYTES or 2 * size < available_bytes():
                return
            self._kept.pop(format, None)


class Borrowed(Copies):
    """Another library's tensor, for one call. It may change before the next, so nothing is kept."""

    def get(self, format: Format, threads: int, *, keep: bool = True) -> Layout:
        return super().get(format, threads, keep=False)


def detached(layout: Layout, borrowed: Sequence[Array]) -> Layout:
    """`layout` with a copy of each array that lies in `borrowed` memory."""

    def own(array: Array) -> Array:
        return array.copy() if any(np.may_share_memory(array, b) for b in borrowed) else array

    levels = [
        level
        if level.starts is None
        else replace(level, starts=own(level.starts), coordinates=(*map(own, level.coordinates),))
        for level in layout.levels
    ]
    return replace(layout, levels=tuple(levels), values=own(layout.values))
