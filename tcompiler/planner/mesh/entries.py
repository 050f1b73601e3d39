"""A stage's entries, and the row of each tensor that each of them meets.

This is the host's work on patterns. It never reads a value, but for those of index operands.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import field

import numpy as np

from tcompiler.ir.expr import Access, Subscript
from tcompiler.native.memory import Array, require
from tcompiler.planner.density import Densities
from tcompiler.planner.mesh.presence import Presence
from tcompiler.planner.mesh.relations import Relation, every_cell, joined, keys, matches, union
from tcompiler.planner.mesh.stage import Stage
from tcompiler.planner.tensors import row_major
from tcompiler.records import record
from tcompiler.storage.statistics import count_cells, occupied

ABSENT = -1


@record
class Pattern:
    """The coordinates of a listed tensor, by mode, in the order of its values."""

    count: int
    columns: Mapping[int, Array]


@record
class Rows:
    """`of_entry` numbers each entry's row, and `starts` has each row's place in its tensor."""

    of_entry: Array
    starts: Array


@record
class Listing:
    """Entries are in the order of the result's rows. `keys` has those rows' coordinates."""

    rows: Mapping[Access, Rows]
    flags: Mapping[Presence, Array]
    keys: Pattern


@record
class Entries:
    """`rows` counts the distinct rows of each keyed access. Without a `listing`, it is a guess."""

    count: int = 1
    rows: Mapping[Access, int] = field(default_factory=dict)
    listing: Listing | None = None
    # The most entries that one row of the result has.
    longest_row: int = 1


def strides_of(stage: Stage, access: Access) -> dict[int, int]:
    """For each mode that is not listed, its stride in the host's flat array of values."""
    listed, shape = stage.listed_modes(access) or (), stage.shape_of(access)
    block = [mode for mode in range(len(shape)) if mode not in listed]
    return dict(zip(block, row_major(tuple(shape[mode] for mode in block)), strict=True))


def block_size(stage: Stage, access: Access) -> int:
    return math.prod(stage.shape_of(access)[mode] for mode in strides_of(stage, access))


def estimated_entries(stage: Stage) -> Entries:
    """As if patterns were uniform and independent."""
    densities = Densities(stage.tensors, stage.extents)
    cells = count_cells(stage.extents[index] for index in stage.spine)
    count = round(cells * densities.of(stage.body).density * _has_terms(stage))
    rows = {}
    for access in filter(stage.is_keyed, (stage.target, *stage.reads)):
        sizes = zip(access.subscripts, stage.shape_of(access), strict=True)
        room = count_cells(n for s, n in dict(sizes).items() if _needs_entry(stage, s))
        rows[access] = count if stage.is_own(access) else math.ceil(occupied(room, count))
    # The longest of many rows lies a few standard deviations above their mean.
    mean = count / max(rows.get(stage.target, 1), 1)
    return Entries(count, rows, None, math.ceil(mean + 4 * math.sqrt(max(mean - 1, 0))))


def listed_entries(
    stage: Stage, patterns: Mapping[str, Pattern], indexes: Mapping[str, Array]
) -> Entries:
    """`patterns` has the listed tensors, and `indexes` the index operands."""
    if stage.result_modes is None:
        require(4 * math.prod(stage.shape), f"a dense result of shape {stage.shape}")
    resolver = _Resolver(stage, patterns, indexes)
    points = resolver.support()
    points, row_of, firsts = resolver.by_result_row(points)
    stands_in = np.zeros(points.count, bool)
    if stage.sees_absent or stage.fold == "prod":
        terms = math.prod(stage.extents[index] for index in stage.summed if index in stage.spine)
        short = np.bincount(row_of) < min(terms, points.count + 1)
        kept = np.flatnonzero(~short[row_of])
        if stage.sees_absent:
            kept = np.sort(np.concatenate([np.arange(points.count), firsts[short]]))
        stands_in = np.diff(kept, prepend=-1) == 0
        points, row_of, firsts = resolver.by_result_row(points.take(kept))

    found = {a: resolver.rows(a, points) for a in stage.accesses if stage.can_be_absent(a)}
    for numbers in found.values():
        numbers[stands_in] = ABSENT
    rows, flags = {}, {}
    for access in filter(stage.is_keyed, stage.reads):
        starts = resolver.starts(access, points, found.get(access))
        if stage.is_own(access):
            rows[access] = Rows(np.arange(points.count), starts)
        else:
            distinct, numbers = np.unique(starts, return_inverse=True)
            rows[access] = Rows(numbers, distinct)
    for presence in stage.flags:
        ways = [np.all([found[a] != ABSENT for a in clause], axis=0) for clause in presence]
        flags[presence] = np.any(ways, axis=0)
    target, heads = stage.target, points.take(firsts)
    numbered = None if stage.result_modes is None else np.arange(heads.count)
    rows[target] = Rows(row_of, resolver.starts(target, heads, numbered))
    columns = {m: resolver.coordinates(target.subscripts[m], heads) for m in stage.key_modes}
    listing = Listing(rows, flags, Pattern(heads.count, columns))
    counts = {access: len(found.starts) for access, found in rows.items()}
    return Entries(points.count, counts, listing, int(np.bincount(row_of).max(initial=1)))


def _has_terms(stage: Stage) -> bool:
    return all(stage.extents[index] for index in stage.indices)


def _needs_entry(stage: Stage, subscript: Subscript) -> bool:
    return isinstance(subscript, Access) or subscript in stage.spine


@record(frozen=False)
class _Resolver:
    stage: Stage
    patterns: Mapping[str, Pattern]
    indexes: Mapping[str, Array]

    def support(self) -> Relation:
        """The points of the spine at which the body is present."""
        stage = self.stage
        if not _has_terms(stage):
            return Relation(0, dict.fromkeys(stage.spine, np.zeros(0, np.int64)))
        parts = []
        for clause in stage.presence:
            pending = [self._relation(access) for access in stage.accesses if access in clause]
            points = Relation(1, {})
            while pending:
                # What shares most indices goes next, lest a join be a product of two lists.
                shared = [len(other.columns.keys() & points.columns) for other in pending]
                points = joined(points, pending.pop(shared.index(max(shared))))
            if points.count:
                rest = (index for index in stage.spine if index not in points.columns)
                parts.append(joined(points, every_cell(rest, stage.extents)))
        empty = Relation(0, dict.fromkeys(stage.spine, np.zeros(0, np.int64)))
        return union([empty, *parts], stage.spine)

    def by_result_row(self, points: Relation) -> tuple[Relation, Array, Array]:
        """The points in the order of their rows; each one's row; and each row's first point."""
        subscripts = self.stage.target.subscripts
        columns = [self.coordinates(subscripts[mode], points) for mode in self.stage.key_modes]
        key = keys(columns, points.count)
        order = np.argsort(key, kind="stable")
        is_first = np.diff(key[order], prepend=-1) != 0
        return points.take(order), np.cumsum(is_first) - 1, np.flatnonzero(is_first)

    def coordinates(self, subscript: Subscript, points: Relation) -> Array:
        if isinstance(subscript, str):
            return points.columns[subscript]
        if isinstance(subscript, int):
            return np.full(points.count, subscript)
        cells = (self.coordinates(inner, points) for inner in subscript.subscripts)
        found = self.indexes[subscript.name][*cells]
        return np.broadcast_to(found, points.count).astype(np.int64)

    def rows(self, access: Access, points: Relation) -> Array:
        """The number in its pattern of the row that each point meets, or `ABSENT`."""
        pattern = self.patterns[access.name]
        sought = [self.coordinates(access.subscripts[mode], points) for mode in pattern.columns]
        at, rows = matches(sought, [*pattern.columns.values()], (points.count, pattern.count))
        numbers = np.full(points.count, ABSENT)
        numbers[at] = rows
        return numbers

    def starts(self, access: Access, points: Relation, rows: Array | None) -> Array:
        """Where each point's elements start, when all dense indices are zero."""
        stage, size = self.stage, block_size(self.stage, access)
        starts = np.zeros(points.count, np.int64) if rows is None else rows * size
        for mode, stride in strides_of(stage, access).items():
            if (subscript := access.subscripts[mode]) not in stage.dense:
                starts += self.coordinates(subscript, points) * stride
        return starts if rows is None else np.where(rows == ABSENT, ABSENT, starts)

    def _relation(self, access: Access) -> Relation:
        """The values of its indices at which an access is present."""
        pattern = self.patterns[access.name]
        named = {f"#{mode}": column for mode, column in pattern.columns.items()}
        points, tests = Relation(pattern.count, named), []
        for mode in pattern.columns:
            subscript, columns = access.subscripts[mode], dict(points.columns)
            if isinstance(subscript, str) and subscript not in columns:
                columns[subscript] = columns.pop(f"#{mode}")
                points = Relation(points.count, columns)
            else:
                tests.append((mode, subscript, access.along([mode]).free))
        return functools.reduce(self._tested, tests, points)

    def _tested(self, points: Relation, test: tuple[int, Subscript, frozenset[str]]) -> Relation:
        """The points whose coordinate in a mode equals a literal, a gather or a repeated index."""
        mode, subscript, free = test
        if free.issubset(points.columns):
            equal = points.columns[f"#{mode}"] == self.coordinates(subscript, points)
            points = points.take(np.flatnonzero(equal))
        else:
            cells = every_cell(sorted(free), self.stage.extents)
            columns = {**cells.columns, f"#{mode}": self.coordinates(subscript, cells)}
            points = joined(points, Relation(cells.count, columns))
        return Relation(points.count, {i: c for i, c in points.columns.items() if i != f"#{mode}"})
