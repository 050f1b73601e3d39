"""One spelling for expressions that differ only in the names of indices and the order of factors.

Equal spellings mean equal values. The converse can fail where an expression has symmetries.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from tcompiler.ir.expr import Access, Apply, Cast, Expr, Reduce, Subscript, accesses
from tcompiler.ir.rewrites import as_product, is_product

Key: TypeAlias = tuple[str, tuple[int, ...]]


class Canonical(NamedTuple):
    """`indices` are the free ones, in the order that the spelling gives them."""

    key: Key
    indices: tuple[str, ...]


def canonical(expr: Expr, extents: Mapping[str, int]) -> Canonical:
    uses: dict[str, list[str]] = {}
    for access in accesses(expr):
        for mode, index in enumerate(access.subscripts):
            if isinstance(index, str):
                uses.setdefault(index, []).append(f"{access.name}.{mode}")
    roles = {index: f"{index in expr.free}{sorted(found)}" for index, found in uses.items()}
    speller = _Speller(roles)
    text = speller.spell(expr)
    indices = tuple(index for index in speller.numbers if index in expr.free)
    return Canonical((text, tuple(extents[index] for index in speller.numbers)), indices)


class _Speller:
    def __init__(self, roles: Mapping[str, str]) -> None:
        self.roles = roles
        self.numbers: dict[str, int] = {}
        self.outlines: dict[Expr, str] = {}

    def spell(self, expr: Expr, numbered: bool = True) -> str:
        """Indices are numbered as they come, or else known only by what they subscript."""
        if not numbered and expr in self.outlines:
            return self.outlines[expr]
        head, parts, commutes, bound = _anatomy(expr)
        if commutes:
            parts.sort(key=lambda part: (part[0], self.subscript(part[1], False)))
        inside = ",".join(mark + self.subscript(part, numbered) for mark, part in parts)
        binds = sorted(self.subscript(index, numbered) for index in bound)
        text = f"{head}:{expr.dtype}{binds}({inside})"
        if not numbered:
            self.outlines[expr] = text
        return text

    def subscript(self, part: Expr | Subscript, numbered: bool) -> str:
        if isinstance(part, int):
            return str(part)
        if not isinstance(part, str):
            return self.spell(part, numbered)
        if numbered:
            return f"#{self.numbers.setdefault(part, len(self.numbers))}"
        return self.roles.get(part, "")


def _anatomy(expr: Expr) -> tuple[str, list[tuple[str, Expr | Subscript]], bool, tuple[str, ...]]:
    """A node's name, its marked parts, whether their order is free, and the indices it binds."""
    if is_product(expr):
        product = as_product(expr)
        return "*", [("/" * f.divides, f.expr) for f in product.factors], True, product.indices
    match expr:
        case Access():
            return repr(expr.name), [("", s) for s in expr.subscripts], False, ()
        case Reduce():
            return f"{expr.op}[]", [("", expr.body)], False, expr.indices
        case Apply():
            return expr.op, [("", arg) for arg in expr.args], expr.op == "add", ()
        case Cast():
            return "cast", [("", expr.arg)], False, ()
    return repr(getattr(expr, "value", expr)), [], False, ()
