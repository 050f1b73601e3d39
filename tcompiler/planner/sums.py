"""Sums of products, taken apart and put together for the distribution."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import field

import numpy as np

from tcompiler.ir.canonical import canonical
from tcompiler.ir.expr import Access, Apply, Cast, Const, Expr, Reduce, type_of
from tcompiler.ir.open_extents import Open
from tcompiler.ir.polynomials import conjugate
from tcompiler.ir.printing import show
from tcompiler.ir.promotion import cast
from tcompiler.ir.rewrites import (
    Factor,
    Product,
    apply,
    as_product,
    is_product,
    literal,
    stored,
    with_new_indices,
)
from tcompiler.lazy import lazy
from tcompiler.native.memory import DType
from tcompiler.planner.tensors import Tensor, absence_of
from tcompiler.planner.workload import Workload
from tcompiler.records import record, replace

REAL, BOOL = np.dtype(np.float64), np.dtype(bool)
_MOST_NODES = 150


@record
class Pivot:
    """Sparse operands, or reductions of them, whose absence varies along the same indices."""

    atoms: tuple[Expr, ...]

    @lazy
    def gone(self) -> frozenset[Expr]:
        return frozenset(self.atoms)

    @property
    def free(self) -> frozenset[str]:
        return frozenset().union(*(atom.free for atom in self.atoms))

    def flag(self, dtype: DType) -> Expr:
        """One where any of them is present, and absent elsewhere."""
        flags = [(1, stored(atom, dtype)) for atom in self.atoms]
        return flags[0][1] if len(flags) == 1 else stored(added(flags), dtype)


def added(terms: Iterable[tuple[int, Expr]]) -> Expr:
    """The sum of terms that have signs."""
    (sign, total), *rest = terms
    total = total if sign > 0 else apply("neg", total)
    for sign, term in rest:
        total = apply("add" if sign > 0 else "sub", total, term)
    return total


def times(product: Product, *exprs: Expr) -> Product:
    return replace(product, factors=(*product.factors, *map(Factor, exprs)))


def outer_and_inner(product: Product) -> tuple[Product, Product]:
    """The factors that no summed index reaches, and the sum of the others."""
    outer = tuple(f for f in product.factors if f.expr.free.isdisjoint(product.indices))
    inner = tuple(f for f in product.factors if not f.expr.free.isdisjoint(product.indices))
    return Product((), outer, product.dtype), replace(product, factors=inner)


def components(product: Product) -> list[Product]:
    """The sums that share no summed index, of a product in which each factor has one."""
    groups: list[tuple[set[str], list[int]]] = []
    for n, factor in enumerate(product.factors):
        indices, places = set(factor.expr.free.intersection(product.indices)), [n]
        for group in [group for group in groups if not group[0].isdisjoint(indices)]:
            groups.remove(group)
            indices, places = indices | group[0], places + group[1]
        groups.append((indices, places))
    return [
        Product(
            tuple(index for index in product.indices if index in indices),
            tuple(product.factors[n] for n in sorted(places)),
            product.dtype,
        )
        for indices, places in groups
    ]


@record(frozen=False)
class Sums:
    """New indices are entered in `extents`, and new Python numbers in `numbers`."""

    tensors: MutableMapping[str, Tensor]
    extents: dict[str, int]
    numbers: dict[Access, Expr] = field(default_factory=dict)

    @lazy
    def load(self) -> Workload:
        return Workload(self.tensors, self.extents)

    def can_be_absent(self, expr: Expr) -> bool:
        return absence_of(expr, self.tensors) is not None

    def count(self, indices: Iterable[str], dtype: DType) -> Expr:
        """The number of cells, as a scalar and no literal, so that one kernel serves any shape."""
        cells = math.prod(self.extents[index] for index in indices)
        value = _wrapped(cells, dtype) if dtype.kind in "iu" else float(min(cells, 10**308))
        number = Cast(Const(cells), dtype) if isinstance(cells, Open) else Const(value)
        scalar = Access(f"{dtype}({show(number)})", (), dtype)
        self.numbers[scalar] = number
        self.tensors.setdefault(scalar.name, Tensor((), dtype))
        return scalar

    def absences(self, pivot: Pivot, indices: Sequence[str], dtype: DType) -> Expr:
        """At how many coordinates of `indices` the pivot is absent; exactly zero if at none."""
        spanned = tuple(index for index in indices if index in pivot.free)
        present = Product(spanned, (Factor(pivot.flag(dtype)),), dtype).expr()
        number = apply("sub", self.count(spanned, dtype), present)
        idle = [index for index in indices if index not in spanned]
        return apply("mul", number, self.count(idle, dtype)) if idle else number

    def any_absent(self, pivot: Pivot, indices: Sequence[str]) -> Expr:
        return Apply("gt", (self.absences(pivot, indices, REAL), literal(0, REAL)), BOOL)

    def pivots(self, exprs: Iterable[Expr]) -> list[Pivot]:
        """Those with the most indices first."""
        groups: dict[frozenset[str], dict[Expr, None]] = {}
        for atom in (atom for expr in exprs for atom in _atoms(expr)):
            if indices := self.load.of(atom).indices:
                groups.setdefault(indices, {})[atom] = None
        return [Pivot(tuple(groups[key])) for key in sorted(groups, key=lambda key: -len(key))]

    def flattened(self, product: Product) -> tuple[int, Product]:
        """A sign, and the same product with inner sums, products and signs pulled out."""
        sign, indices, factors = 1, list(product.indices), []
        pending = _paired(product.factors, self.extents)[::-1]
        while pending:
            expr, divides = factor = pending.pop()
            if divides:
                factors.append(factor)
            elif is_product(expr):
                inner = as_product(with_new_indices(expr, self.extents, self.extents))
                indices += inner.indices
                pending += _paired(inner.factors, self.extents)[::-1]
            elif isinstance(expr, Apply) and expr.op == "neg":
                sign = -sign
                pending.append(Factor(expr.args[0]))
            elif isinstance(expr, Apply) and expr.op == "conj":
                opened = conjugate(expr.args[0])
                (factors if opened == expr else pending).append(Factor(opened))
            else:
                factors.append(factor)
        return sign, Product(tuple(indices), tuple(factors), product.dtype)


def whole_number(value: int, dtype: DType) -> Const:
    return literal(_wrapped(value, dtype) if dtype.kind in "iu" else value, dtype)


def _wrapped(value: int, dtype: DType) -> int:
    bounds = np.iinfo(dtype)
    return (value - bounds.min) % (1 << bounds.bits) + bounds.min


def _atoms(expr: Expr) -> Iterator[Expr]:
    if isinstance(expr, Access | Reduce):
        yield expr
    else:
        for child in expr.children:
            yield from _atoms(child)


def _paired(factors: Sequence[Factor], extents: Mapping[str, int]) -> list[Factor]:
    """With a sum times itself as a square, and times its conjugate as a squared size."""
    found: list[Factor] = []
    waiting: dict[object, int] = {}
    spans = Counter(factor.expr.free for factor in factors if factor.expr.weight > 2)
    for factor in factors:
        expr, dtype = factor.expr, type_of(factor.expr)
        conjugated = isinstance(expr, Apply) and expr.op == "conj"
        base = expr.children[0] if conjugated else expr
        adds = isinstance(base, Apply) and base.op in ("add", "sub")
        if adds and not factor.divides and spans[expr.free] > 1 and base.weight <= _MOST_NODES:
            name = canonical(base, extents)
            side = conjugated and dtype.kind == "c"
            if (place := waiting.pop((name, dtype.kind == "c" and not side), None)) is not None:
                size = Apply("abs", (base,), REAL) if dtype.kind == "c" else base
                found[place] = Factor(cast(apply("square", size), dtype))
                continue
            waiting[name, side] = len(found)
        found.append(factor)
    return found
