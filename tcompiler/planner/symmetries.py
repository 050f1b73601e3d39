"""The symmetry of each statement, which follows from the program and not from its plan."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence

from tcompiler.errors import InvalidValue
from tcompiler.ir.expr import Access, Expr, accesses, map_children
from tcompiler.ir.printing import point_at
from tcompiler.ir.promotion import Type
from tcompiler.ir.rewrites import substitute
from tcompiler.ir.symmetry import Groups, joined, symmetric_modes
from tcompiler.planner.assignments import Assignment
from tcompiler.planner.tensors import Tensor, written_name

# Earlier statements are written out in a later one for as long as it stays this small.
_MOST_NODES, _MOST_DEPTH = 2000, 100


def statement_symmetries(
    assignments: Iterable[Assignment],
    operands: Mapping[str, Tensor | Type],
    opaque: Collection[str],
) -> dict[str, Groups]:
    """By name, operands too. An `opaque` statement may differ from its expression in absence."""
    known = {name: t.symmetry for name, t in operands.items() if isinstance(t, Tensor)}
    definitions: dict[str, Assignment] = {}
    for step in assignments:
        target, found = step.target, list[Groups]()
        if step.initial or not target.is_plain:
            continue
        if len(set(step.shape)) < len(step.shape):
            for written_out in dict.fromkeys([False, _reads_any(step, definitions)]):
                writer = _Writer(step, definitions if written_out else {})
                expr = writer.written(step, target)
                found.append(
                    symmetric_modes(target, expr, writer.extents, lambda n: known.get(n, ()))
                )
        known[target.name] = joined(*found)
        if target.name not in opaque:
            definitions[target.name] = step
    return known


def _reads_any(step: Assignment, names: Collection[str]) -> bool:
    return any(access.name in names for access in accesses(step.expr))


class _Writer:
    """Writes definitions out, with a new name for each bound index."""

    def __init__(self, step: Assignment, definitions: Mapping[str, Assignment]) -> None:
        self.definitions, self.room = definitions, _MOST_NODES - step.expr.weight
        self.extents = {index: step.extents[index] for index in step.target.free}
        self.numbers = itertools.count()

    def written(self, step: Assignment, at: Access, depth: int = 0) -> Expr:
        def rename(index: str) -> str:
            name = f"{index}'{next(self.numbers)}"
            self.extents[name] = step.extents[index]
            return name

        def inline(expr: Expr) -> Expr:
            if not isinstance(expr, Access):
                return map_children(expr, inline)
            definition = self.definitions.get(expr.name)
            if definition is None or definition.expr.weight > self.room or below > _MOST_DEPTH:
                return expr
            self.room -= definition.expr.weight
            return self.written(definition, expr, below)

        below = depth + step.expr.depth
        values = dict(zip(map(str, step.target.subscripts), at.subscripts, strict=True))
        return inline(substitute(step.expr, values, rename))


def rows_of_moments(assignments: Sequence[Assignment], symmetry: Mapping[str, Groups]) -> set[str]:
    """The tensors whose rows a symmetric statement sums, and those that they are made from."""
    found: set[str] = set()
    for step in reversed(assignments):
        name, read = step.target.name, accesses(step.expr)
        if name not in found:
            read = [a for a in read if symmetry.get(name) and not a.free <= step.target.free]
        found.update(access.name for access in read)
    return found


def require_symmetric(step: Assignment, symmetry: Groups, source: str) -> None:
    """Refuse a statement that is to be stored as symmetric, unless it is so in all its modes."""
    subscripts, name = step.target.subscripts, written_name(step.target.name)
    first = next((group for group in symmetry if group[0] == 0), (0,))
    if len(first) >= len(subscripts) and not step.initial:
        return
    if step.initial or not step.target.is_plain:
        why = "it is assigned through a gather, a literal or a diagonal"
    else:
        other = next(mode for mode in range(len(subscripts)) if mode not in first)
        a, b, extents = subscripts[0], subscripts[other], (step.shape[0], step.shape[other])
        why = f"exchanging {a} and {b} changes its expression"
        if extents[0] != extents[1]:
            why = f"{a} has extent {extents[0]} and {b} has extent {extents[1]}"
        elif names := _rivals(step.expr, str(a), str(b)):
            why += f", as {' and '.join(map(written_name, names))} are different tensors"
        if symmetry:
            why += f"; it is symmetric only in {in_words(step.target, symmetry)}"
    message = f"formats asks for {name} to be symmetric, but {why}"
    raise InvalidValue(point_at(source, step.target.at, message))


def _rivals(expr: Expr, a: str, b: str) -> list[str]:
    """The one tensor that has `a` and never `b`, and the one that has `b` and never `a`."""
    with_a, with_b = ({x.name for x in accesses(expr) if index in x.free} for index in (a, b))
    only_a, only_b = with_a - with_b, with_b - with_a
    return [*only_a, *only_b] if len(only_a) == len(only_b) == 1 else []


def in_words(target: Access, symmetry: Groups) -> str:
    groups = (",".join(str(target.subscripts[mode]) for mode in group) for group in symmetry)
    return " and in ".join(groups)
