"""New names, and one meaning for each index, so that a derived statement can borrow its extent."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping

from tcompiler.ir.checks import indices_of, operands_of, reads
from tcompiler.ir.expr import Access, Expr, Program, Reduce, Size, Statement, map_children
from tcompiler.records import replace


class Names:
    """Hands out identifiers that a program does not use."""

    def __init__(self, program: Program, reserved: Iterable[str] = ()) -> None:
        self._taken = {"out", *reserved, *operands_of(program)}
        for statement in program.statements:
            self._taken.update([statement.target.name], indices_of(statement))
        self._tried = Counter[str]()

    def new(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._tried[stem] += 1
            name = f"{stem}_{self._tried[stem]}"
        self._taken.add(name)
        return name


class _Classes:
    """Disjoint sets."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def find(self, item: Hashable) -> Hashable:
        while (parent := self._parents.setdefault(item, item)) != item:
            self._parents[item] = self._parents[parent]
            item = parent
        return item

    def join(self, one: Hashable, other: Hashable) -> None:
        self._parents[self.find(one)] = self.find(other)


def with_distinct_indices(program: Program, names: Names) -> list[Statement]:
    """The statements, where indices share a name only if they are sure to share an extent."""
    classes, statements = _equal_extents(program), program.statements
    tensors = [*operands_of(program).values(), *(statement.target for statement in statements)]
    taken = {access.name for access in tensors if not access.subscripts}
    chosen: dict[tuple[str, Hashable], str] = {}
    result = []
    for number, statement in enumerate(statements):
        new = {}
        for index in indices_of(statement):
            if (key := (index, classes.find((number, index)))) not in chosen:
                chosen[key] = names.new(index) if index in taken else index
                taken.add(index)
            new[index] = chosen[key]
        target, like = _renamed(statement.target, new), statement.like
        assert isinstance(target, Access)
        like = like and replace(like, subscripts=target.subscripts)
        expr = _renamed(statement.expr, new)
        result.append(replace(statement, target=target, expr=expr, like=like))
    return result


def _equal_extents(program: Program) -> _Classes:
    """Classes of the modes of tensors, as (name, mode), and of indices, as (statement, index)."""
    classes, operands = _Classes(), operands_of(program)
    lenders: dict[str, list[tuple[bool, int]]] = {}
    borrowers: list[tuple[int, str]] = []
    for number, statement in enumerate(program.statements):
        known = set()
        for access in (*reads(statement), statement.target):
            for mode, index in enumerate(access.subscripts):
                if isinstance(index, str):
                    classes.join((number, index), (access.name, mode))
                    if access is not statement.target or statement.accumulates:
                        known.add(index)
                        lenders.setdefault(index, []).append((access.name not in operands, number))
        borrowers += itertools.product([number], indices_of(statement).keys() - known)
    for number, index in borrowers:
        # As in `infer_extents`, an operand's extent comes first, then the earliest statement's.
        if index in lenders:
            classes.join((number, index), (min(lenders[index])[1], index))
    return classes


def _renamed(expr: Expr, new: Mapping[str, str]) -> Expr:
    match expr := map_children(expr, lambda child: _renamed(child, new)):
        case Access():
            subscripts = (new[s] if isinstance(s, str) else s for s in expr.subscripts)
            return replace(expr, subscripts=tuple(subscripts))
        case Reduce():
            return replace(expr, indices=tuple(new[index] for index in expr.indices))
        case Size():
            return Size(new[expr.index])
    return expr
