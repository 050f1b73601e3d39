"""Integers on the mesh, whose float32 neither wraps nor holds them all.

Each integer of a program is bounded from its operands' values. A call is refused if one could wrap,
or could be rounded on its way to a result or a comparison.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from tcompiler.errors import InvalidValue
from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Apply, Cast, Const, Expr, Reduce, type_of, walk
from tcompiler.ir.printing import show
from tcompiler.planner.assignments import Assignment
from tcompiler.planner.mesh.relations import keys
from tcompiler.planner.mesh.staging import Staged
from tcompiler.planner.tensors import written_name
from tcompiler.records import record
from tcompiler.storage.copies import Copies

_EXACT = 1 << 24
# Any larger power of a base above one is past every type too.
_LARGEST_EXPONENT = 65
_ADVICE = "pass the operands as floats to have them rounded, or use the CPU"


class _Range(NamedTuple):
    """`rounded` says what may have lost digits on the way here."""

    low: int
    high: int
    rounded: str = ""

    @property
    def top(self) -> int:
        return max(-self.low, self.high)


_FLAG = _Range(0, 1)


def check_integers(staged: Staged, values: Mapping[str, Any]) -> None:
    """`values` has the operands and the numbers."""
    results = {result.name for result in staged.results.values()}
    statements: dict[str, _Statement] = {}
    for step in staged.typed:
        statements[step.target.name] = statement = _Statement(step, values, statements)
        statement.check(is_result=step.target.name in results)


@record(frozen=False)
class _Statement:
    step: Assignment
    values: Mapping[str, Any]
    earlier: Mapping[str, "_Statement"]
    whole: _Range = _FLAG
    _ranges: dict[Expr, _Range] = field(default_factory=dict)
    _sums: dict[tuple[Expr, frozenset[str], bool], int] = field(default_factory=dict)

    def check(self, is_result: bool) -> None:
        step = self.step
        for node in walk(step.expr):
            if not _is_integer(node):
                for child in filter(_is_integer, () if isinstance(node, Access) else node.children):
                    found = self._range(child)
                    if type_of(node).kind == "b":
                        _require_exact(found)
        if not _is_integer(step.expr):
            return
        self.whole = self._range(step.expr)
        if not step.target.is_plain:
            gathered = step.target.free.difference(step.target.subscripts)
            parts = [self._summed(step.expr, gathered)]
            if step.initial:
                initial = _Statement(step.initial, self.values, self.earlier)
                parts.append(initial._range(step.initial.expr))
            self.whole = self._checked(step.target, parts, *_of_sum(*parts))
        if is_result:
            _require_exact(self.whole)

    def _range(self, expr: Expr) -> _Range:
        if not _is_integer(expr):
            return _FLAG
        if expr not in self._ranges:
            parts = [] if isinstance(expr, Access) else [*map(self._range, expr.children)]
            if isinstance(expr, Access) and expr.name in self.earlier:
                parts = [self.earlier[expr.name].whole]
            self._ranges[expr] = self._checked(expr, parts, *self._bounds(expr, parts))
        return self._ranges[expr]

    def _checked(self, expr: Expr, parts: list[_Range], low: int, high: int) -> _Range:
        limits, found = np.iinfo(type_of(expr)), _Range(low, high)
        if not limits.min <= low <= high <= limits.max:
            reached = low if low < limits.min else high
            raise InvalidValue(
                f"{self._named(expr)} could reach {_figure(reached)} and wrap in {limits.dtype}, "
                f"which the mesh's float32 would not; {_ADVICE}"
            )
        rounded = next((part.rounded for part in parts if part.rounded), "")
        if not rounded and found.top > _EXACT:
            rounded = f"{self._named(expr)} could reach {_figure(max(low, high, key=abs))}"
        return _Range(low, high, rounded)

    def _named(self, expr: Expr) -> str:
        name = written_name(self.step.target.name)
        return name if expr in (self.step.target, self.step.expr) else f"in {name}, {show(expr)}"

    def _bounds(self, expr: Expr, parts: list[_Range]) -> tuple[int, int]:
        match expr:
            case Const():
                return int(expr.value.real), int(expr.value.real)
            case Access() if not parts:
                value = self.values[expr.name]
                stored = _stored(value)
                ends = [int(stored.min()), int(stored.max())] if stored.size else [0]
                ends += [0] * isinstance(value, Copies)
                return min(ends), max(ends)
            case Reduce(op="sum"):
                return self._summed(expr.body, frozenset(expr.indices))[:2]
            case Reduce(op="prod"):
                terms = self._cells(frozenset(expr.indices))
                return _of_power(parts[0], _Range(terms, terms))
            case Apply(op="pow") if parts[1].low < 0:
                raise InvalidValue(
                    f"{self._named(expr)} could be a negative power of an integer, which the "
                    f"mesh's float32 would not truncate; {_ADVICE}"
                )
            case Apply() if expr.op in _BOUNDS:
                return _BOUNDS[expr.op](*parts)
            case Apply() if expr.op not in _CHOOSING:
                raise InvalidValue(f"{expr.op} of integers does not run on the mesh; {_ADVICE}")
        return min(part.low for part in parts), max(part.high for part in parts)

    def _summed(self, body: Expr, indices: frozenset[str]) -> _Range:
        each, most = self._range(body), self._sum(body, indices)
        return _Range(-most * (each.low < 0), most * (each.high > 0), each.rounded)

    def _cells(self, indices: frozenset[str]) -> int:
        return math.prod(self.step.extents[index] for index in indices)

    def _sum(self, expr: Expr, indices: frozenset[str], counts: bool = False) -> int:
        """A bound on the sum of magnitudes over `indices`; or on how many terms are present."""
        key = expr, indices, counts
        if key not in self._sums:
            bound = self._cells(indices)
            if not counts:
                bound = self._sum(expr, indices, counts=True) * self._range(expr).top
            if counts or type_of(expr).kind in "iub":
                bound = min([bound, *self._sums_by_parts(expr, indices, counts)])
            self._sums[key] = bound
        return self._sums[key]

    def _sums_by_parts(self, expr: Expr, indices: frozenset[str], counts: bool) -> list[int]:
        def of(part: Expr) -> int:
            return self._sum(part, indices, counts)

        match expr:
            case Access() if expr.is_plain:
                modes = [mode for mode, index in enumerate(expr.subscripts) if index in indices]
                if expr.name not in self.earlier:
                    most = _largest_sum(self.values[expr.name], modes, counts)
                    return [most * self._cells(indices - expr.free)]
                if (step := (before := self.earlier[expr.name]).step).target.is_plain:
                    own = step.target.along(modes).free
                    return [before._sum(step.expr, own, counts) * self._cells(indices - expr.free)]
            case Cast():
                return [of(expr.arg)]
            case Reduce(op="sum") if indices.isdisjoint(expr.indices):
                return [self._sum(expr.body, indices.union(expr.indices), counts)]
            case Apply() if counts:
                ways = ([of(expr.args[n]) for n in way] for way in presence_clauses(expr))
                return [sum(min(way, default=self._cells(indices)) for way in ways)]
            case Apply(op="add" | "sub" | "neg" | "abs") if _is_integer(expr):
                return [sum(map(of, expr.args))]
            case Apply(op="mul" | "square") if _is_integer(expr):
                a, b = expr.args[0], expr.args[-1]
                return [of(a) * self._range(b).top, self._range(a).top * of(b)]
        return []


def _is_integer(expr: Expr) -> bool:
    return type_of(expr).kind in "iu"


def _require_exact(found: _Range) -> None:
    if found.rounded:
        raise InvalidValue(
            f"{found.rounded}, and the mesh computes in float32, which holds integers exactly "
            f"only up to {_EXACT:,}; {_ADVICE}"
        )


def _figure(number: int) -> str:
    return f"{number:,}" if abs(number) < 1 << 64 else "past 2^64"


def _stored(value: Any) -> Any:
    return value.primary.entries()[1] if isinstance(value, Copies) else np.asarray(value)


def _largest_sum(value: Any, modes: list[int], counts: bool) -> int:
    """Of an operand's magnitudes over some modes; or of its number of entries."""
    if not isinstance(value, Copies):
        if counts:
            return math.prod(np.shape(value)[mode] for mode in modes)
        return int(np.abs(np.asarray(value, np.float64)).sum(tuple(modes)).max(initial=0))
    columns, stored = value.primary.entries()
    kept = [column.astype(np.int64) for mode, column in enumerate(columns) if mode not in modes]
    rows = np.unique(keys(kept, len(stored)), return_inverse=True)[1]
    return int(np.bincount(rows, None if counts else np.abs(stored.astype(float))).max(initial=0))


def _of_sum(*parts: _Range) -> tuple[int, int]:
    return sum(part.low for part in parts), sum(part.high for part in parts)


def _of_product(a: _Range, b: _Range) -> tuple[int, int]:
    corners = [x * y for x in a[:2] for y in b[:2]]
    return min(corners), max(corners)


def _of_power(base: _Range, exponent: _Range) -> tuple[int, int]:
    most = max(base.top ** min(exponent.high, _LARGEST_EXPONENT), 1)
    return -most * (base.low < 0), most


# These give one of their arguments.
_CHOOSING = {"max", "min", "where", "conj", "real"}
_BOUNDS: dict[str, Callable[..., tuple[int, int]]] = {
    "add": _of_sum,
    "sub": lambda a, b: (a.low - b.high, a.high - b.low),
    "neg": lambda a: (-a.high, -a.low),
    "mul": _of_product,
    "square": lambda a: (0, a.top**2),
    "pow": _of_power,
    "abs": lambda a: (max(a.low, -a.high, 0), a.top),
    "sign": lambda a: (-(a.low < 0), int(a.high > 0)),
    "imag": lambda _: (0, 0),
    "stored": lambda _: (0, 1),
}
