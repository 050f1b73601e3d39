"""Sets of cells to draw from: listed entries, all cells, and the zeros of a sparse tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tcompiler.algorithms.gcp import draws
from tcompiler.lazy import lazy
from tcompiler.native.memory import Array, allocate
from tcompiler.native.routine import Argument, Routine

COORDINATE = np.dtype(np.int32)
# A bit for every cell, while that takes no more room than the records do.
_CELLS_AN_ENTRY, _FEW_CELLS = 128, 1 << 20
# Otherwise a Bloom filter, which sends about one zero in 200 to a binary search.
_ENTRIES_A_WORD = 3
_ENTRIES_A_TASK = 1 << 14
# Besides the one that each has, so that none is drawn less than a quarter as often as by chance.
_TICKETS_A_SLICE = 3

Pass = tuple[Routine, tuple[Argument, ...]]


class Listing(NamedTuple):
    """Entries in row-major order: an index array for each mode, and their values."""

    coords: Sequence[Array]
    values: Array

    def where(self, kept: Array) -> "Listing":
        if kept.all():
            return self
        return Listing([column[kept] for column in self.coords], self.values[kept])


class Stratum(Protocol):
    @property
    def size(self) -> int:
        """The number of cells."""

    def passes(self) -> list[Pass]:
        """The routines that draw from it, each with the arguments that follow the task's own."""


class Entries:
    """Listed entries. Each is one record, so that a draw waits for one cache line."""

    def __init__(self, listing: Listing) -> None:
        self.size, self._listing = len(listing.values), listing

    @lazy
    def table(self) -> tuple[int, int, Array, int, Array, int]:
        """The order, the count, and the records with their width, as coordinates and as values."""
        coords, values = self._listing
        with np.errstate(over="ignore"):
            single = values.astype(np.float32)
        values = single if np.array_equal(single, values) else values.astype(float, copy=False)
        words = values.itemsize // COORDINATE.itemsize
        slots = -(-len(coords) // words) + 1
        stored = allocate((self.size, slots), values.dtype, f"sampling {self.size:,} entries")
        records = stored.view(COORDINATE)
        starts = range(0, self.size, _ENTRIES_A_TASK)
        spans = [(start, min(start + _ENTRIES_A_TASK, self.size)) for start in starts]
        # Values go as words too, so that each span is finished while it is in the cache.
        halves = values.view(COORDINATE).reshape(-1, words).T
        columns = [*enumerate(coords), *enumerate(halves, start=(slots - 1) * words)]
        columns = [(slot, np.ascontiguousarray(c, COORDINATE)) for slot, c in columns]
        tasks = [(*s, c, records, slots * words, slot) for s in spans for slot, c in columns]
        draws.pack_records.map(tasks, 1)
        return len(coords), self.size, records, slots * words, stored, slots

    def passes(self) -> list[Pass]:
        return [(draws.draw_entries, self.table)]


class Cells:
    """All cells of a shape, each taken for a zero."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.size, self._shape = math.prod(shape), shape

    def passes(self) -> list[Pass]:
        return [(draws.draw_cells, (len(self._shape), np.array(self._shape, np.int64)))]


class Tickets(Cells):
    """Cells of a larger shape, in which a slice is repeated by its share of the nonzeros."""

    def __init__(self, shape: tuple[int, ...], nonzeros: Sequence[Array]) -> None:
        self._slices, self._shares = list[Array](), list[Array]()
        for extent, column in zip(shape, nonzeros, strict=True):
            extra = min(_TICKETS_A_SLICE * extent, np.iinfo(COORDINATE).max - extent)
            repeats = 1 + np.bincount(column, minlength=extent) * extra // max(len(column), 1)
            self._slices.append(np.repeat(np.arange(extent, dtype=COORDINATE), repeats))
            self._shares.append(np.repeat(1 / repeats, repeats))
        super().__init__(tuple(map(len, self._slices)))

    def redeem(self, coords: Array, weights: Array) -> None:
        """Turn drawn tickets into cells, and give each the inverse of its number of tickets."""
        weights[...] = 1
        for mode, (slices, shares) in enumerate(zip(self._slices, self._shares, strict=True)):
            tickets = coords[:, mode].astype(np.intp)
            weights *= shares.take(tickets)
            coords[:, mode] = slices.take(tickets)


class DenseCells:
    """All cells of an array, with their values."""

    def __init__(self, array: Array) -> None:
        self.size = array.size
        self._array = array if array.flags.forc and array.flags.aligned else array.copy()

    def passes(self) -> list[Pass]:
        array = self._array
        strides = np.array(array.strides).astype(np.uint64) // np.uint64(array.itemsize)
        elements = array.ravel("K").view(np.uint8 if array.dtype == bool else array.dtype)
        return [*Cells(array.shape).passes(), (draws.read_cells, (array.ndim, strides, elements))]


class SparseCells:
    """All cells of a sparse tensor with their values, or with `zeros_only`, those not listed."""

    def __init__(self, shape: tuple[int, ...], entries: Entries, *, zeros_only: bool) -> None:
        self.size = math.prod(shape) - entries.size * zeros_only
        self._shape, self._entries, self._zeros_only = shape, entries, zeros_only

    @lazy
    def _filter(self) -> tuple[Array, Array, int]:
        """What turns a cell into a key, the filter's words, and their number if keys are hashed."""
        shape, count = self._shape, self._entries.size
        multipliers: Array
        if (cells := math.prod(shape)) <= max(_CELLS_AN_ENTRY * count, _FEW_CELLS):
            strides = [math.prod(shape[mode + 1 :]) for mode in range(len(shape))]
            multipliers, length, hashed = np.array(strides, np.uint64), cells // 64 + 1, False
        else:
            multipliers = np.random.SeedSequence(0).generate_state(len(shape), np.uint64)
            length, hashed = count // _ENTRIES_A_WORD + 1, True
        words = allocate((length,), np.dtype(np.uint64), "the filter of nonzeros", zeroed=True)
        draws.mark_entries(*self._entries.table[:4], multipliers, words, length * hashed)
        return multipliers, words, length * hashed

    def passes(self) -> list[Pass]:
        shape = np.array(self._shape, np.int64)
        settling = (*self._entries.table, *self._filter, shape, int(self._zeros_only))
        return [*Cells(self._shape).passes(), (draws.settle_cells, settling)]
