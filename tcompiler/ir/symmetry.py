"""Which indices of a typed expression can be exchanged without changing its value.

Two are symmetric if the expression has the same form once they are swapped, up to the names of
bound indices, the order of factors and terms, and the symmetries of the tensors that it reads.
Equal forms mean equal values, so no false symmetry is found. A true one can be missed.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

from tcompiler.ir.expr import (
    Access,
    Apply,
    Cast,
    Const,
    Expr,
    Reduce,
    Subscript,
    accesses,
    type_of,
    walk,
)
from tcompiler.ir.operators import OPERATORS
from tcompiler.ir.polynomials import signed_terms
from tcompiler.ir.rewrites import Factor, as_product, is_product

# Sets of two or more modes, each in ascending order, within which coordinates may be permuted.
Groups: TypeAlias = tuple[tuple[int, ...], ...]
SymmetryOf: TypeAlias = Callable[[str], Groups]

# About a second's work. What has not been proved by then is taken not to hold.
_MOST_STEPS = 300_000


def symmetric_modes(
    target: Access, expr: Expr, extents: Mapping[str, int], symmetry_of: SymmetryOf
) -> Groups:
    """The symmetry of `target = expr`. Bound indices must have unique names."""
    if not target.is_plain:
        return ()
    indices = tuple(map(str, target.subscripts))
    groups = symmetric_indices(expr, indices, extents, symmetry_of)
    return tuple(tuple(map(indices.index, group)) for group in groups)


def symmetric_indices(
    expr: Expr, indices: Sequence[str], extents: Mapping[str, int], symmetry_of: SymmetryOf
) -> list[tuple[str, ...]]:
    """The groups among `indices`, each in their order, with any other free index held fixed."""
    if len({extents[index] for index in indices}) == len(indices):
        return []
    roles = _roles(expr, symmetry_of)
    forms = _Forms(expr, extents, symmetry_of)
    # Being exchangeable is an equivalence, so one member stands for each group.
    alike: dict[Hashable, list[list[str]]] = {}
    with contextlib.suppress(_GaveUp):
        for index in indices:
            groups = alike.setdefault((extents[index], *sorted(roles.get(index, ()))), [])
            if group := next((g for g in groups if forms.can_swap(g[0], index)), None):
                group.append(index)
            else:
                groups.append([index])
    found = [tuple(group) for groups in alike.values() for group in groups if len(group) > 1]
    return sorted(found, key=lambda group: indices.index(group[0]))


def joined(*symmetries: Groups) -> Groups:
    """The symmetry of a tensor that has all of these."""
    groups: list[set[int]] = []
    for group in (set(group) for symmetry in symmetries for group in symmetry):
        met = [other for other in groups if other & group]
        groups = [other for other in groups if not other & group] + [group.union(*met)]
    return tuple(sorted(tuple(sorted(group)) for group in groups))


def _roles(expr: Expr, symmetry_of: SymmetryOf) -> dict[str, list[tuple[str, int]]]:
    """What each index subscripts, which symmetric indices have in common."""
    roles: dict[str, list[tuple[str, int]]] = {}
    for access in accesses(expr):
        firsts = {mode: group[0] for group in symmetry_of(access.name) for mode in group}
        for mode, index in enumerate(access.subscripts):
            if isinstance(index, str):
                roles.setdefault(index, []).append((access.name, firsts.get(mode, mode)))
    return roles


class _GaveUp(Exception):
    pass


class _Forms:
    """Numbers every form that it meets. An index is known only by its label, a number too."""

    def __init__(self, expr: Expr, extents: Mapping[str, int], symmetry_of: SymmetryOf) -> None:
        self.expr, self.extents, self.symmetry_of = expr, extents, symmetry_of
        self.numbers: dict[tuple[Hashable, ...], int] = {}
        self.known: dict[Hashable, int] = {}
        self.steps = 0
        # An empty sum is zero whatever its terms are, so it is not the same as a factor of it.
        bound = (node.indices for node in walk(expr) if isinstance(node, Reduce))
        self.opens_sums = all(extents[index] for indices in bound for index in indices)

    def number(self, *parts: Hashable) -> int:
        return self.numbers.setdefault(parts, len(self.numbers))

    def can_swap(self, a: str, b: str) -> bool:
        labels = {index: self.number("free", index) for index in (*self.expr.free, a, b)}
        swapped = labels | {a: labels[b], b: labels[a]}
        return self.form(self.expr, labels, 0) == self.form(self.expr, swapped, 0)

    def form(self, expr: Expr, labels: dict[str, int], level: int) -> int:
        """`level` counts the reductions around `expr`, to keep their labels apart."""
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise _GaveUp
        key = (expr, level, *(labels[index] for index in sorted(expr.free)))
        if key not in self.known:
            self.known[key] = self.number(type_of(expr).str, *self.parts(expr, labels, level))
        return self.known[key]

    def parts(self, expr: Expr, labels: dict[str, int], level: int) -> tuple[Hashable, ...]:
        def forms(exprs: Sequence[Expr]) -> list[int]:
            return [self.form(part, labels, level) for part in exprs]

        match expr:
            case Const():
                return "const", repr(expr.value)
            case Access():
                return "access", expr.name, *self.subscripts(expr, labels, level)
            case _ if is_product(expr) and self.opens_sums:
                product = as_product(expr)
                return "sum", *self.bound(product.indices, product.factors, labels, level)
            case Reduce():
                return expr.op, *self.bound(expr.indices, [Factor(expr.body)], labels, level)
            case Apply(op="mul" | "div"):
                return "sum", *self.bound((), list(_factors(expr)), labels, level)
            case Apply(op="add" | "sub" | "neg"):
                terms = signed_terms(expr)
                return "add", *sorted((sign, self.form(x, labels, level)) for sign, x in terms)
            case Apply(args=(Apply(op="sub") as difference,)) if (
                OPERATORS[expr.op].even and type_of(difference).kind in "fc"
            ):
                return expr.op, "of a difference", *sorted(forms(difference.args))
            case Apply():
                args = forms(expr.args)
                return expr.op, *(sorted(args) if OPERATORS[expr.op].commutative else args)
            case Cast():
                return "cast", *forms(expr.children)
        raise _GaveUp

    def subscripts(self, access: Access, labels: dict[str, int], level: int) -> list[int]:
        def label(subscript: Subscript) -> int:
            if isinstance(subscript, Access):
                return self.form(subscript, labels, level)
            return labels[subscript] if isinstance(subscript, str) else self.number(subscript)

        found = [*map(label, access.subscripts)]
        for group in self.symmetry_of(access.name):
            for mode, value in zip(group, sorted(found[mode] for mode in group), strict=True):
                found[mode] = value
        return found

    def bound(
        self, indices: Sequence[str], factors: Sequence[Factor], outer: dict[str, int], level: int
    ) -> tuple[Hashable, ...]:
        """Label the indices by their uses, and by those of their neighbours, until all differ."""
        labels, own = dict(outer), self.number("own", level)

        def forms(among: Sequence[Factor]) -> tuple[tuple[bool, int], ...]:
            return (*sorted((f.divides, self.form(f.expr, labels, level + 1)) for f in among),)

        def refined(index: str) -> int:
            before, labels[index] = labels[index], own
            found = self.number("refined", before, forms(users[index]))
            labels[index] = before
            return found

        users = {index: [f for f in factors if index in f.expr.free] for index in indices}
        labels |= {index: self.number("bound", level, self.extents[index]) for index in indices}
        while (count := len({labels[index] for index in indices})) < len(indices):
            labels |= {index: refined(index) for index in indices}
            self.steps += len(indices)
            sizes = Counter(labels[index] for index in indices)
            if len(sizes) == count:
                tied = min(label for label, size in sizes.items() if size > 1)
                labels[next(i for i in indices if labels[i] == tied)] = self.number("first", tied)
        return (*sorted(labels[index] for index in indices),), forms(factors)


def _factors(expr: Expr) -> Iterator[Factor]:
    if isinstance(expr, Apply) and expr.op in ("mul", "div"):
        yield from _factors(expr.args[0])
        yield from _factors(expr.args[1]) if expr.op == "mul" else [Factor(expr.args[1], True)]
    else:
        yield Factor(expr)
