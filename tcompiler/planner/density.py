"""About how much of an index space an expression is present on."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import NamedTuple

from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Apply, Expr
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record
from tcompiler.storage.statistics import count_cells


class Pattern(NamedTuple):
    """Present on this share of the coordinates of `indices`; those of `source`, if it is known."""

    indices: frozenset[str] = frozenset()
    density: float = 1.0
    source: Access | None = None


FULL = Pattern()


def intersection(a: Pattern, b: Pattern) -> Pattern:
    if not (a.indices and b.indices):
        return a if a.indices else b
    if a.indices == b.indices:
        # Tensors over the same indices are often alike, as data and their weights are.
        return a if a.density <= b.density else b
    if a.source and a.source == b.source and (a.indices < b.indices or b.indices < a.indices):
        return a if b.indices < a.indices else b
    return Pattern(a.indices | b.indices, a.density * b.density)


def _union(a: Pattern, b: Pattern) -> Pattern:
    if a == b:
        return a
    density = a.density + b.density
    return Pattern(a.indices | b.indices, density) if density < 1 else FULL


@record(frozen=False)
class Densities:
    tensors: Mapping[str, Tensor]
    extents: Mapping[str, int]
    _cells: dict[frozenset[str], float] = field(default_factory=dict)
    _patterns: dict[Expr, Pattern] = field(default_factory=dict)

    def cells(self, indices: frozenset[str]) -> float:
        if (found := self._cells.get(indices)) is None:
            # Sorted, as rounding must not depend on the order of a set.
            extents = sorted(self.extents[index] for index in indices)
            found = self._cells[indices] = min(count_cells(extents), 1e300)
        return found

    def entries(self, expr: Expr, mask: Pattern = FULL) -> float:
        """At how many coordinates of its free indices `expr` is present, within `mask`."""
        within = intersection(self.of(expr), self.projected(mask, expr.free))
        return self.cells(expr.free) * within.density

    def of(self, expr: Expr) -> Pattern:
        if expr not in self._patterns:
            self._patterns[expr] = self._pattern(expr)
        return self._patterns[expr]

    def of_all(self, exprs: Iterable[Expr], mask: Pattern = FULL) -> Pattern:
        for expr in exprs:
            mask = intersection(mask, self.of(expr))
        return mask

    def projected(self, pattern: Pattern, kept: frozenset[str]) -> Pattern:
        """Where `pattern` has an entry for some value of the indices that are not `kept`."""
        if pattern.indices <= kept:
            return pattern
        indices, source = pattern.indices & kept, pattern.source
        if not indices:
            return FULL
        if source and (statistics := self.tensors[source.name].statistics):
            count = statistics.distinct(map(source.subscripts.index, indices))
            density = max(count, 1) / max(self.cells(indices), 1)
        else:
            density = -math.expm1(-pattern.density * self.cells(pattern.indices - kept))
        return Pattern(indices, density, source) if density < 0.99 else FULL

    def _pattern(self, expr: Expr) -> Pattern:
        if isinstance(expr, Access):
            tensor = self.tensors[expr.name]
            if not (tensor.format and tensor.statistics):
                return FULL
            indices = expr.along(tensor.varying_modes or ()).free
            density = max(tensor.statistics.entries, 1) / max(count_cells(tensor.shape), 1)
            source = expr if expr.is_plain else None
            return Pattern(indices, min(density, 1.0), source) if indices else FULL
        if isinstance(expr, Apply):
            ways = [self.of_all(expr.args[n] for n in way) for way in presence_clauses(expr)]
            return _union(ways[0], ways[-1])
        return self.projected(self.of(expr.children[0]), expr.free) if expr.children else FULL
