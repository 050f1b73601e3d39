"""Which entries go to which PE in which round, and how many of everything a PE must then hold."""

import math
from collections.abc import Mapping

import numpy as np

from tcompiler.ir.expr import Access
from tcompiler.native.memory import Array
from tcompiler.planner.mesh.entries import Entries
from tcompiler.planner.mesh.stage import Stage
from tcompiler.records import record
from tcompiler.storage.statistics import occupied

# Sets of mesh axes are bits: along a row of PEs, and along a column.
X, Y = 1, 2
AXES = (X, Y)


@record
class Parts:
    """The parts that a dimension is cut into. They are numbered by round, then y, then x."""

    rounds: int = 1
    height: int = 1
    width: int = 1

    @property
    def count(self) -> int:
        return self.rounds * self.height * self.width

    def merged(self, axes: int) -> "Parts":
        """The groups that are left when the parts along `axes` go together."""
        return Parts(self.rounds, 1 if axes & Y else self.height, 1 if axes & X else self.width)

    def group_of(self, axes: int) -> Array:
        """For each part, the number of its group in `merged(axes)`."""
        groups = self.merged(axes)
        numbers = np.arange(groups.count).reshape(groups.rounds, groups.height, groups.width)
        return np.broadcast_to(numbers, (self.rounds, self.height, self.width)).reshape(-1)


@record
class Table:
    """The rows that each group of PEs holds, end to end, and each entry's place in its group's."""

    rows: Array
    lengths: Array
    places: Array


@record
class Partition:
    """The most `entries` of a part, and the most `rows` of each table.

    `loads` has the entries and result rows of each part, by round; or of a typical one alone.
    `tables` exist only where the entries are known.
    """

    entries: int
    rows: Mapping[Access, int]
    loads: tuple[Array, Array]
    tables: Mapping[Access, Table] | None = None


@record
class Jagged:
    """The `entries` and the result's `rows` in their new orders, and each entry's `diagonal`."""

    entries: Array
    rows: Array
    diagonal: Array


def jagged(result: Table, counts: Array) -> Jagged:
    """Within each part, which has so many entries."""
    part_of_row = np.repeat(np.arange(counts.size), result.lengths)
    part = np.repeat(np.arange(counts.size), counts.reshape(-1))
    row = (np.cumsum(result.lengths) - result.lengths)[part] + result.places
    lengths = np.bincount(row)
    diagonal = np.arange(len(row)) - (np.cumsum(lengths) - lengths)[row]
    entries = np.lexsort((-lengths[row], diagonal, part))
    return Jagged(entries, np.lexsort((-lengths, part_of_row)), diagonal)


def estimated_partition(
    stage: Stage, entries: Entries, parts: Parts, shared: Mapping[Access, int], whole_rows: bool
) -> Partition:
    """`shared` gives the axes along which each table is the same."""
    each, results = entries.count / parts.count, entries.rows.get(stage.target, 1)
    length = entries.count / max(results, 1)
    most, most_rows = math.ceil(each), results
    if whole_rows and parts.count > 1 and length > 1:
        # A cut moves by up to half a row, and the lengths of rows vary by about their square root.
        share = results / parts.count
        most_rows = min(math.ceil(share + math.sqrt(share / length)), most)
        filled = most_rows * length + 2 * math.sqrt(most_rows * (length - 1))
        moved = max(each + length / 2, length) + math.sqrt(length)
        most = math.ceil(min(filled, moved, entries.count))

    def rows(access: Access, axes: int) -> int:
        pes = parts.count // parts.merged(axes).count
        held = most * pes
        in_result = min(math.ceil(held / length) + (length > 1), most_rows * pes, results, held)
        if access == stage.target:
            return in_result
        if access.free.intersection(stage.spine).issubset(stage.target.subscripts):
            held = in_result
        return math.ceil(occupied(entries.rows[access], held))

    loads = np.array([[most]]), np.array([[rows(stage.target, 0)]])
    return Partition(most, {a: rows(a, axes) for a, axes in shared.items()}, loads)


def exact_partition(
    stage: Stage, entries: Entries, parts: Parts, shared: Mapping[Access, int], longest_row: int
) -> Partition:
    """No cut falls within a result row of up to `longest_row` entries."""
    assert entries.listing is not None
    rows, count = entries.listing.rows, entries.count
    row_of = rows[stage.target].of_entry
    bounds = np.arange(parts.count + 1) * count // parts.count
    if longest_row > 1:
        cut = row_of[bounds[1:-1]]
        first, stop = row_of.searchsorted(cut, "left"), row_of.searchsorted(cut, "right")
        nearest = np.where(bounds[1:-1] - first <= stop - bounds[1:-1], first, stop)
        bounds[1:-1] = np.where(stop - first <= longest_row, nearest, bounds[1:-1])
    counts = np.diff(bounds)
    last, first = (row_of[np.clip(at, 0, count - 1)] for at in (bounds[1:] - 1, bounds[:-1]))
    runs = np.where(counts > 0, last - first + 1, 0)
    tables = {
        access: _table(
            rows[access].of_entry,
            entries.rows[access],
            np.repeat(parts.group_of(axes), counts),
            parts.merged(axes).count,
        )
        for access, axes in shared.items()
    }
    most = {access: int(table.lengths.max()) for access, table in tables.items()}
    loads = counts.reshape(parts.rounds, -1), runs.reshape(parts.rounds, -1)
    return Partition(int(counts.max()), most, loads, tables)


def _table(row_of: Array, rows: int, group_of: Array, groups: int) -> Table:
    pairs, numbers = np.unique(group_of * rows + row_of, return_inverse=True)
    lengths = np.bincount(pairs // rows, minlength=groups)
    return Table(pairs % rows, lengths, numbers - (np.cumsum(lengths) - lengths)[group_of])
