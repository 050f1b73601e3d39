"""Subexpressions that a program has more than once, to compute once and keep."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import field

from tcompiler.ir.canonical import Key, canonical
from tcompiler.ir.expr import Access, Cast, Expr, Reduce, type_of, walk
from tcompiler.ir.rewrites import apply, as_product, is_product, reduces, stored
from tcompiler.planner.density import FULL, Pattern
from tcompiler.planner.parts import Part, computing, eliminations, remainder, subset
from tcompiler.planner.problem import Problem
from tcompiler.planner.workload import Workload
from tcompiler.records import record, replace

_MOST_NODES = 300
# A part with less than this share of a program's work is not worth planning the program again.
_LEAST_SHARE = 0.04


def proposals(problems: Sequence[Problem]) -> list[frozenset[Key]]:
    """Sets of repeated parts that might pay, the likeliest first. Small ones come as one set."""
    names = Counter(access.name for problem in problems for access in problem.accesses)
    if max(names.values(), default=0) < 2:
        return []
    found: dict[Key, list[tuple[Problem, Expr, Workload]]] = {}
    total = 0.0
    for problem in filter(_is_searched, problems):
        load = Workload(problem.setting.tensors, problem.extents)
        total += load.work(problem.expr)
        for part in _candidates(problem.expr, FULL, load):
            # The count of work takes no account of the sorted tuples that a packed result has.
            elementwise = not any(isinstance(node, Reduce) for node in walk(part.expr))
            hoisted = elementwise and part.expr.free <= problem.destination.target.free
            if problem.grows_with_rows(part.expr) or (hoisted and problem.destination.packed):
                continue
            key = canonical(part.expr, problem.extents).key
            found.setdefault(key, []).append((problem, part.expr, load))
    small, large = set[Key](), dict[Key, float]()
    for key, places in found.items():
        problem, expr, load = places[0]
        if len(places) < 2 or (work := load.work(expr)) > total:
            continue
        entries, gain = load.entries(expr), work * (len(places) - 1)
        fits = entries * type_of(expr).itemsize < problem.setting.machine.memory_bytes / 8
        if fits and gain >= _LEAST_SHARE * total:
            if 8 * entries < load.least(expr):
                small.add(key)
            else:
                large[key] = gain - entries
    singles = [frozenset([key]) for key in sorted(large, key=lambda key: -large[key])]
    return [frozenset(small)] * bool(small) + singles


@record(frozen=False)
class Shared:
    """Computes each part that has one of `keys` where it is first met, and reads it thereafter."""

    keys: Collection[Key]
    compute: Callable[[Problem], None]
    # Each part's temporary, and which of the part's canonical indices each of its modes has.
    _kept: dict[Key, tuple[Access, tuple[int, ...]]] = field(default_factory=dict)

    def reusing(self, problem: Problem, itself: Key | None = None) -> Problem:
        while self.keys and _is_searched(problem):
            load = Workload(problem.setting.tensors, problem.extents)
            parts = sorted(_candidates(problem.expr, FULL, load), key=lambda p: -p.expr.weight)
            named = ((part, canonical(part.expr, problem.extents).key) for part in parts)
            chosen = (part for part, key in named if key in self.keys and key != itself)
            if (found := next(chosen, None)) is None:
                break
            problem = remainder(problem, found, self.value_of(problem, found.expr))
        return problem

    def value_of(self, problem: Problem, expr: Expr, dense: bool = False) -> Access:
        """A part of `problem` as a temporary, which is computed unless an equal one has been."""
        key, indices = canonical(expr, problem.extents)
        if key not in self._kept:
            first = computing(problem, expr, math.inf if dense else 0.0)
            target = first.destination.target
            self.compute(self.reusing(replace(first, reserved=first.reserved | {target.name}), key))
            self._kept[key] = target, tuple(indices.index(str(s)) for s in target.subscripts)
        target, places = self._kept[key]
        return replace(target, subscripts=tuple(indices[place] for place in places))


def _is_searched(problem: Problem) -> bool:
    return problem.may_factor and problem.expr.weight <= _MOST_NODES


def _candidates(expr: Expr, mask: Pattern, load: Workload) -> Iterator[Part]:
    if isinstance(expr, Access) or expr.weight <= 1 + isinstance(expr, Cast):
        return
    yield Part(expr, expr)
    source = mask.source
    if reduces(expr) and source and source.free == mask.indices and load.of(expr) != mask:
        # Its values at the entries of a sparse operand are all that is read.
        yield Part(apply("mul", stored(source, type_of(expr)), expr), expr)
    if is_product(expr):
        factors = as_product(expr).factors
        parts: list[Part | None] = [*eliminations(expr)]
        for factor in factors:
            if load.of(factor.expr).indices and not factor.divides:
                within = {n for n, f in enumerate(factors) if f.expr.free <= factor.expr.free}
                # A scalar would join every such part, and make them seem repeated.
                parts.append(subset(expr, {n for n in within if factors[n].expr.free}))
        for node in load.order(factors, expr.free).nodes():
            if node.sums:
                parts.append(
                    subset(expr, {n for n in range(len(factors)) if node.members >> n & 1})
                )
        yield from {part.expr: part for part in parts if part}.values()
    for operand, needed in load.masked_operands(expr, mask):
        yield from _candidates(operand, needed, load)
