"""What the planner may ask about a sparsity pattern."""

import math
import weakref
from collections.abc import Iterable, Sequence

import numpy as np

from tcompiler.lazy import lazy
from tcompiler.native.memory import Array
from tcompiler.storage.blocks import sampled_fill
from tcompiler.storage.layout import Layout

_SAMPLE = 2048
_HASHED_SAMPLE = 1 << 15
_CHUNK = 1 << 16
_FEW_NEIGHBOURS = 0.25
_BINS = 1 << 14
# Fewer meetings than this between two samples may be chance.
_MEETINGS = 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def occupied(cells: float, draws: float) -> float:
    """How many of `cells` are hit by `draws` uniform draws."""
    return min(draws, -cells * math.expm1(-draws / cells)) if cells and draws else 0.0


def count_cells(extents: Iterable[int]) -> float:
    return math.prod(map(float, extents))


def _hashed(columns: Sequence[Array]) -> Array:
    hashes = np.ones(len(columns[0]), np.uint64)
    for column in columns:
        hashes ^= hashes >> np.uint64(29)
        hashes += column.astype(np.uint64)
        hashes *= _GOLDEN
    return hashes


class Statistics:
    """A pattern known only by its number of entries, and taken to be uniform."""

    def __init__(self, shape: tuple[int, ...], entries: float) -> None:
        self.shape, self.entries = shape, entries
        self._distinct: dict[frozenset[int], float] = {frozenset(range(len(shape))): entries}

    def distinct(self, modes: Iterable[int]) -> float:
        """About how many different coordinates the entries have in these modes together."""
        key = frozenset(modes)
        if key not in self._distinct:
            self._distinct[key] = self._estimate(key) if key and self.entries else float(not key)
        return self._distinct[key]

    def _estimate(self, modes: frozenset[int]) -> float:
        return occupied(count_cells(self.shape[mode] for mode in modes), self.entries)

    def share_of_busiest(self, mode: int, count: float) -> float:
        """The share of all entries that the `count` most frequent coordinates of a mode hold."""
        return min(1.0, count / max(self.shape[mode], 1))

    def share_of_heaviest(self, modes: Sequence[int]) -> float:
        """At most about this share of all entries has the same coordinates in these modes."""
        return min(self.share_of_busiest(mode, 1) for mode in modes)

    def sample(self, mode: int) -> tuple[Array, Array] | None:
        """The coordinates in a mode of some entries, and how often each occurs among them."""
        return None

    def meeting_chance(self, mode: int, other: "Statistics", other_mode: int) -> float:
        """How likely an entry of each is to have one coordinate; zero if that is not known."""
        if not (ours := self.sample(mode)) or not (theirs := other.sample(other_mode)):
            return 0.0
        _, here, there = np.intersect1d(ours[0], theirs[0], True, return_indices=True)
        # Each entry of one sample would meet itself.
        meetings = ours[1][here] @ theirs[1][there] - ours[1].sum() * (ours is theirs)
        return float(meetings / ours[1].sum() / theirs[1].sum()) if meetings >= _MEETINGS else 0.0

    def fullest_slice(self, mode: int, width: int) -> float:
        """The most entries in any one of the slices of `width` that a mode is cut into."""
        return self.entries * min(1.0, width / max(self.shape[mode], 1))

    def block_count(self, sizes: tuple[int, ...]) -> float:
        """About how many blocks of these sizes hold an entry."""
        blocks = count_cells(
            -(-extent // size) for extent, size in zip(self.shape, sizes, strict=True)
        )
        return occupied(blocks, self.entries)


class Projected(Statistics):
    """The pattern of a result that keeps some modes of another; None is a new, dense mode."""

    def __init__(self, shape: tuple[int, ...], base: Statistics, modes: list[int | None]) -> None:
        self._base, self._modes, self.shape = base, modes, shape
        super().__init__(shape, self._estimate(frozenset(range(len(shape)))))

    def _estimate(self, modes: frozenset[int]) -> float:
        kept = [base for mode in modes if (base := self._modes[mode]) is not None]
        new = count_cells(self.shape[mode] for mode in modes if self._modes[mode] is None)
        return self._base.distinct(kept) * new


class Measured(Statistics):
    """The pattern of a layout. Each figure is sampled when first asked for, the same every time."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout.shape, layout.count)
        # Plans outlive their operands, and must not keep the arrays in memory.
        self._layout: Layout = weakref.proxy(layout)
        self._pairs: dict[int, Array] = {}
        self._frequencies: dict[int, Array] = {}
        self._samples: dict[int, tuple[Array, Array]] = {}
        self._entries_before: dict[int, Array] = {}
        self._heaviest: dict[frozenset[int], float] = {}

    @lazy
    def _places(self) -> Array:
        """Sampled leaves in the second row, and the leaf before each in the first."""
        leaves = len(self._layout.values)
        if leaves <= _SAMPLE:
            chosen = np.arange(leaves)
        else:
            # One from each stretch, at an offset that no period in the data can follow.
            steps = np.arange(_SAMPLE)
            chosen = ((steps + steps**2 * 0.6180339887 % 1) * (leaves / _SAMPLE)).astype(np.int64)
        return np.stack([np.maximum(chosen - 1, 0), chosen])

    def _sampled(self, mode: int) -> Array:
        if mode not in self._pairs:
            self._pairs[mode] = self._layout.coordinates_at(self._places, mode)
        return self._pairs[mode]

    def _estimate(self, modes: frozenset[int]) -> float:
        layout, format = self._layout, self._layout.format
        if format.blocks:
            return super()._estimate(modes)
        if block := modes.intersection(format.block):
            return self.distinct(modes - block) * count_cells(self.shape[mode] for mode in block)
        ceiling = min(count_cells(self.shape[mode] for mode in modes), len(layout.values))
        if modes != set(format.order[: len(modes)]):
            return min(ceiling, self._count_by_hash(modes))
        seen = 0
        for level, arrays in zip(format.levels, layout.levels, strict=False):
            seen += len(level.modes)
            if seen == len(modes) and not level.dense:
                return arrays.count
        changes = np.zeros(self._places.shape[1], bool)
        for mode in modes:
            before, after = self._sampled(mode)
            changes |= before != after
        return min(ceiling, 1 + np.count_nonzero(changes) / len(changes) * len(layout.values))

    def _count_by_hash(self, modes: frozenset[int]) -> float:
        """Count exactly the tuples whose hash falls in a small range, and scale up."""
        leaves = len(self._layout.values)
        if len(modes) == 1 and self.shape[min(modes)] <= leaves // 8:
            return self.shape[min(modes)]
        columns = [self._layout.leaf_coordinates(mode) for mode in sorted(modes)]
        thinning = max(1, leaves // _HASHED_SAMPLE)
        kept = []
        for start in range(0, leaves, _CHUNK):
            hashes = _hashed([column[start : start + _CHUNK] for column in columns])
            kept.append(hashes[hashes <= (2**64 - 1) // thinning])
        ordered = np.sort(np.concatenate(kept))
        return 1.0 + np.count_nonzero(ordered[1:] != ordered[:-1]) * thinning

    def _lists(self, mode: int) -> bool:
        """Whether there are leaves, and each has one coordinate of this mode."""
        format = self._layout.format
        return bool(self.entries) and not format.blocks and mode not in format.block

    def fullest_slice(self, mode: int, width: int) -> float:
        layout, extent = self._layout, self.shape[mode]
        if not self.entries or mode in layout.format.block:
            return super().fullest_slice(mode, width)
        grain = -(-extent // _BINS)
        if mode not in self._entries_before:
            counts = np.zeros(-(-extent // grain) + 1, np.int64)
            for span in layout.chunks(0, len(layout.values)):
                np.add.at(counts, layout.coordinates_between(*span, mode) // grain + 1, 1)
            self._entries_before[mode] = np.cumsum(counts)
        before, firsts = self._entries_before[mode], np.arange(0, extent, width)
        lasts = firsts + np.minimum(width - 1, extent - 1 - firsts)
        most = (before[lasts // grain + 1] - before[firsts // grain]).max()
        return float(most) * count_cells(self.shape[m] for m in layout.format.block)

    def sample(self, mode: int) -> tuple[Array, Array] | None:
        if not self._lists(mode):
            return None
        if mode not in self._samples:
            self._samples[mode] = np.unique(self._sampled(mode)[1], return_counts=True)
        return self._samples[mode]

    def share_of_heaviest(self, modes: Sequence[int]) -> float:
        bound = super().share_of_heaviest(modes)
        if len(modes) == 1 or not all(map(self._lists, modes)):
            return bound
        if (key := frozenset(modes)) not in self._heaviest:
            hashes = np.sort(_hashed([self._sampled(mode)[1] for mode in sorted(key)]))
            runs = np.arange(1, len(hashes) + 1) - hashes.searchsorted(hashes)
            self._heaviest[key] = float(runs.max() / len(hashes))
        return min(bound, self._heaviest[key])

    def block_count(self, sizes: tuple[int, ...]) -> float:
        layout, format = self._layout, self._layout.format
        if format.blocks and format.block_sizes == sizes:
            return len(layout.values)
        if len(set(sizes)) > 1 or not all(map(self._lists, format.order)):
            return super().block_count(sizes)
        # Most matrices are far from any, and the sample at hand shows that at once.
        before, after = self._sampled(format.order[1])
        if np.mean(before // sizes[0] == after // sizes[0]) < _FEW_NEIGHBOURS:
            return self.entries * (1 - _FEW_NEIGHBOURS)
        return self.entries / (sampled_fill(layout, sizes[0]) * math.prod(sizes))

    def share_of_busiest(self, mode: int, count: float) -> float:
        if count >= self.shape[mode] or not (sample := self.sample(mode)):
            return super().share_of_busiest(mode, count)
        if mode not in self._frequencies:
            counts = sample[1]
            # A coordinate seen once stands for the many that were not seen (Good and Turing).
            repeated = np.sort(counts[counts > 1])[::-1]
            self._frequencies[mode] = np.append(0, np.cumsum(repeated) / counts.sum())
        shares = self._frequencies[mode]
        if count < len(shares):
            return float(shares[int(count)])
        busy, rest = len(shares) - 1, 1 - shares[-1]
        return float(shares[-1] + rest * (count - busy) / (self.shape[mode] - busy))
