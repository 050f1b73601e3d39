"""Collecting the rows of a file into a sparse tensor, and checking their coordinates."""

import numpy as np

from tcompiler.errors import counted
from tcompiler.io.headers import check_total
from tcompiler.io.options import Shape
from tcompiler.io.problems import Defect, warn
from tcompiler.io.rows import Rows
from tcompiler.io.source import Source
from tcompiler.io.team import ALONE, ReadingTeam
from tcompiler.native.memory import Array, DType, require
from tcompiler.storage.convert import check_count
from tcompiler.storage.elements import MAX_EXTENT, coordinate_type
from tcompiler.storage.tensor import SparseTensor

# An estimate from the start of a file can be far out, so it is only believed up to a point.
_MOST_GROWTH = 32


class Entries:
    """The entries read so far. With `base` None, coordinates count from 1 unless one is 0."""

    def __init__(
        self,
        source: Source,
        modes: int,
        dtype: DType,
        shape: Shape | None,
        base: int | tuple[int, ...] | None,
    ) -> None:
        self.count = 0
        self._source, self._shape, self._base = source, shape, base
        if isinstance(base, tuple) and len(base) != modes:
            raise Defect(
                f"index_base has {counted(len(base), 'item')}, "
                f"and the file has {counted(modes, 'mode')}"
            )
        self._bases = np.broadcast_to(np.array(1 if base is None else base, np.int64), modes)
        self._sizes = np.array(shape or [MAX_EXTENT] * modes, np.int64)
        self._extents = [0] * modes
        self._arrays: list[Array] = [np.empty(0, coordinate_type(0)) for _ in range(modes)]
        self._arrays.append(np.empty(0, dtype))
        self._text_bytes = 0
        # For an unknown base, the first lines that speak for 0 and for 1.
        self._evidence: dict[int, tuple[int, int, int]] = {}

    def add(self, rows: Rows) -> None:
        lowest, highest = rows.coordinates.min(axis=1), rows.coordinates.max(axis=1)
        self._check(rows, lowest, highest)
        start, self.count = self.count, self.count + len(rows.values)
        self._text_bytes += rows.text_bytes
        if self.count > len(self._arrays[-1]):
            self._grow(start)
        for mode, column in enumerate(rows.coordinates):
            extent = max(self._extents[mode], int(highest[mode]) + 1 - int(self._bases[mode]))
            self._extents[mode] = extent
            needed = coordinate_type(self._shape[mode] if self._shape else extent)
            if needed != self._arrays[mode].dtype:
                self._move(mode, start, len(self._arrays[mode]), needed)
            target = self._arrays[mode][start : self.count]
            target[:] = column
            target -= int(self._bases[mode])
        self._arrays[-1][start : self.count] = rows.values

    def finish(self, expected: int | None) -> SparseTensor:
        """`expected` is the number of entries that the header gives."""
        members = self._source.team.everyones((self.count, self._extents, self._evidence))
        counts, extents, evidence = zip(*members, strict=True)
        self._evidence = {base: at for each in reversed(evidence) for base, at in each.items()}
        self._check_base()
        check_total(expected, sum(counts), "entry")
        shape = self._shape or tuple(map(max, zip(*extents, strict=True)))
        for slot in range(len(self._arrays)):
            self._arrays[slot].resize(self.count, refcheck=False)
        for mode, extent in enumerate(shape):
            self._arrays[mode] = self._arrays[mode].astype(coordinate_type(extent), copy=False)
            if 0 in self._evidence:
                self._arrays[mode] += 1
        if 0 in self._evidence:
            line = self._evidence[0][0]
            warn(self._source.name, f"line {line} has a coordinate 0, so it is read as 0-based")
        return summed(self._arrays, shape, self._source.name, self._source.team)

    def _check(self, rows: Rows, lowest: Array, highest: Array) -> None:
        first = self._bases * (self._base is not None)
        last = self._sizes - (1 - self._bases)
        if (lowest < first).any() or (highest > last).any():
            outside = (rows.coordinates < first[:, None]) | (rows.coordinates > last[:, None])
            line, mode, coordinate = _first(rows, outside)
            raise Defect(self._why_outside(mode, coordinate), line)
        if self._base is not None:
            return
        for base, extremes, telling in ((0, lowest, 0 * last), (1, highest, last)):
            if base not in self._evidence and (extremes == telling).any():
                self._evidence[base] = _first(rows, rows.coordinates == telling[:, None])

    def _check_base(self) -> None:
        if len(self._evidence) == 2:
            line, mode, coordinate = self._evidence[1]
            raise Defect(
                f"coordinate {coordinate} in mode {mode} equals the mode's size, yet line "
                f"{self._evidence[0][0]} has a coordinate 0, so no index base fits; "
                "correct the sizes or the coordinates",
                line,
            )

    def _why_outside(self, mode: int, coordinate: int) -> str:
        subject = f"coordinate {coordinate} in mode {mode}"
        if coordinate == 0 and self._bases[mode] == 1:
            return (
                f"{subject}, but coordinates in this file count from 1; "
                "if all modes count from 0, pass index_base=0 (--index-base 0), "
                "or else one base for each mode"
            )
        if self._shape:
            return f"{subject} is outside its size {self._shape[mode]}; correct it or the shape"
        return f"{subject} is {'negative' if coordinate < 0 else 'too large'}; correct it"

    def _grow(self, filled: int) -> None:
        """Make room for the whole file at once if possible: untouched pages cost nothing."""
        check_count(self.count)
        estimate = 1.1 * self.count * self._source.expected_bytes / self._text_bytes
        capacity = int(min(max(estimate, 1.5 * self.count), _MOST_GROWTH * self.count))
        row_bytes = sum(array.itemsize for array in self._arrays)
        require(row_bytes * (capacity - filled), f"room for about {capacity:,} entries")
        for slot in range(len(self._arrays)):
            self._move(slot, filled, capacity, self._arrays[slot].dtype)

    def _move(self, slot: int, filled: int, capacity: int, dtype: DType) -> None:
        larger = np.empty(capacity, dtype)
        larger[:filled] = self._arrays[slot][:filled]
        self._arrays[slot] = larger


def summed(arrays: list[Array], shape: Shape, name: str, team: ReadingTeam = ALONE) -> SparseTensor:
    """As `ReadingTeam.sparse`, but duplicates are reported, and their sums may not overflow."""
    values, estimate = arrays[-1], None
    count = team.total(len(values))
    if limits := np.iinfo(values.dtype) if values.dtype.kind in "iu" else None:
        largest = max(int(values.max(initial=0)), -int(values.min(initial=0)))
        if count * max(team.everyones(largest)) > limits.max:
            estimate = [*arrays[:-1], values.astype(np.float64)]
    del values
    tensor = team.sparse(arrays, shape)
    if not (repeats := count - team.total(tensor.nnz)):
        return tensor
    if limits and estimate:
        error = np.abs(team.sparse(estimate, shape).values - tensor.values)
        if (error > limits.max / 2).any():
            raise Defect(f"duplicate entries add up to more than {tensor.dtype} holds; use reals")
    report_duplicates(name, repeats)
    return tensor


def report_duplicates(name: str, repeats: int) -> None:
    if repeats > 0:
        warn(name, f"summed {repeats:,} duplicate {'entry' if repeats == 1 else 'entries'}")


def _first(rows: Rows, flags: Array) -> tuple[int, int, int]:
    """The line, mode and value of the first flagged coordinate."""
    row, mode = divmod(int(flags.T.argmax()), len(flags))
    return int(rows.lines[row]), mode, int(rows.coordinates[mode, row])
