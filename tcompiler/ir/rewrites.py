"""Rewrites of typed expressions that keep their meaning."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from tcompiler.ir.expr import (
    Access,
    Apply,
    Const,
    Expr,
    Number,
    Orderings,
    Reduce,
    Subscript,
    map_children,
    type_of,
)
from tcompiler.native.memory import DType
from tcompiler.records import record


def fresh_name(stem: str, taken: Iterable[str]) -> str:
    """`stem` with enough primes to be new. No name that a user writes has one."""
    names = taken if isinstance(taken, dict) else set(taken)
    candidates = (stem + "'" * n if n < 3 else f"{stem}'{n}" for n in range(len(names) + 1))
    return next(name for name in candidates if name not in names)


def substitute(expr: Expr, values: Mapping[str, Subscript], rename: Callable[[str], str]) -> Expr:
    """`expr` with free indices replaced by `values`, and each bound one by `rename` of it."""
    match expr:
        case Access():
            subscripts = tuple(_substitute_one(s, values, rename) for s in expr.subscripts)
            return Access(expr.name, subscripts, expr.dtype, expr.at)
        case Reduce():
            names = {index: rename(index) for index in expr.indices}
            body = substitute(expr.body, {**values, **names}, rename)
            return Reduce(expr.op, tuple(names.values()), body, expr.at)
        case Orderings():
            return Orderings(tuple(str(values.get(i, i)) for i in expr.indices), expr.dtype)
    return map_children(expr, lambda child: substitute(child, values, rename))


def _substitute_one(
    subscript: Subscript, values: Mapping[str, Subscript], rename: Callable[[str], str]
) -> Subscript:
    if isinstance(subscript, Access):
        gather = substitute(subscript, values, rename)
        assert isinstance(gather, Access)
        return gather
    return values.get(subscript, subscript) if isinstance(subscript, str) else subscript


def with_new_indices(expr: Expr, extents: dict[str, int], known: Mapping[str, int]) -> Expr:
    """`expr` with a new name for each bound index, entered in `extents` with its `known` extent."""

    def rename(index: str) -> str:
        name = fresh_name(index.partition("'")[0], extents)
        extents[name] = known[index]
        return name

    return substitute(expr, {}, rename)


def rename_tensors(expr: Expr, names: Mapping[str, str]) -> Expr:
    expr = map_children(expr, lambda child: rename_tensors(child, names))
    if isinstance(expr, Access) and expr.name in names:
        return Access(names[expr.name], expr.subscripts, expr.dtype, expr.at)
    return expr


def replace(expr: Expr, changes: Mapping[Expr, Expr]) -> Expr:
    """`expr` with whole subexpressions exchanged, from the root down."""
    if expr in changes:
        return changes[expr]
    return map_children(expr, lambda child: replace(child, changes))


class Factor(NamedTuple):
    expr: Expr
    divides: bool = False


@record
class Product:
    """A sum over `indices` of a product of factors. Bound indices must have unique names."""

    indices: tuple[str, ...]
    factors: tuple[Factor, ...]
    dtype: DType

    def expr(self) -> Expr:
        body = multiply(self.factors, self.dtype)
        return Reduce("sum", self.indices, body) if self.indices else body


def is_product(expr: Expr) -> bool:
    if isinstance(expr, Reduce):
        return expr.op == "sum"
    return isinstance(expr, Apply) and expr.op in ("mul", "div")


@functools.lru_cache(maxsize=1024)
def as_product(expr: Expr) -> Product:
    """`expr` with every sum pulled out through the products and numerators around it."""
    indices: list[str] = []
    factors = []
    pending = [Factor(expr)]
    while pending:
        factor = pending.pop()
        if factor.divides or not is_product(factor.expr):
            factors.append(factor)
        elif isinstance(factor.expr, Apply):
            left, right = factor.expr.args
            pending += [Factor(right, factor.expr.op == "div"), Factor(left)]
        elif isinstance(factor.expr, Reduce):
            indices += factor.expr.indices
            pending.append(Factor(factor.expr.body))
    return Product(tuple(indices), tuple(factors), type_of(expr))


def multiply(factors: Iterable[Factor], dtype: DType) -> Expr:
    """The product, in the order given, except that it starts with the first numerator."""
    rest = list(factors)
    first = next((n for n, factor in enumerate(rest) if not factor.divides), None)
    product = literal(1, dtype) if first is None else rest.pop(first).expr
    for factor in rest:
        product = Apply("div" if factor.divides else "mul", (product, factor.expr), dtype)
    return product


def operands(expr: Expr) -> list[Expr]:
    """The factors of a product, or else the children, but for an access's subscripts."""
    if is_product(expr):
        return [factor.expr for factor in as_product(expr).factors]
    return [] if isinstance(expr, Access) else list(expr.children)


def term_places(expr: Expr) -> tuple[int, ...]:
    """Which children `expr` only adds up, negates, conjugates or chooses between."""
    match expr:
        case Reduce(op="sum") | Apply(op="neg" | "conj"):
            return (0,)
        case Apply(op="add" | "sub"):
            return (0, 1)
        case Apply(op="where"):
            return (1, 2)
    return ()


def terms_of(expr: Expr) -> list[Expr]:
    places = term_places(expr)
    return [term for n in places for term in terms_of(expr.children[n])] if places else [expr]


def reduces(expr: Expr) -> bool:
    """Whether `expr` is a reduction, perhaps times other factors."""
    return isinstance(expr, Reduce) or (is_product(expr) and bool(as_product(expr).indices))


def apply(op: str, *args: Expr) -> Expr:
    """An operator whose result has the type of its last argument."""
    return Apply(op, args, type_of(args[-1]))


def literal(value: Number, dtype: DType) -> Const:
    return Const(dtype.type(value).item(), dtype)


def stored(expr: Expr, dtype: DType) -> Expr:
    """One where `expr` is present, and absent elsewhere."""
    return Apply("stored", (expr,), dtype)
