"""Placing the sums that a program leaves implicit, and refusing those with two readings."""

from collections.abc import Callable

from tcompiler.errors import InvalidValue
from tcompiler.ir.expr import Access, Apply, Expr, Reduce, Statement, accesses, map_children
from tcompiler.ir.limits import MAX_INDICES
from tcompiler.ir.operators import OPERATORS
from tcompiler.ir.printing import point_at, show_statement
from tcompiler.records import replace

# The parser's mark on a parenthesised sum, whose terms are not top-level ones.
GROUP = "()"

_PARTIAL = "is in only some terms of a parenthesised sum"


def make_sums_explicit(statement: Statement, source: str) -> Statement:
    """`statement` with a `sum` for every index that is neither on the left nor bound."""
    doubts: list[tuple[str, str, int]] = []

    def summed(term: Expr) -> list[str]:
        uses = (s for access in accesses(term) for s in access.subscripts if isinstance(s, str))
        unbound = term.free - statement.target.free
        return list(dict.fromkeys(s for s in uses if s in unbound))

    def narrowly(term: Expr) -> Expr:
        for index in summed(term):
            if doubt := _doubt(term, index):
                at = next(access.at for access in accesses(term) if index in access.free)
                doubts.append((index, doubt, at))
        return _place(term, summed(term))

    def widely(term: Expr) -> Expr:
        doubted = tuple(i for i in summed(term) if _doubt(term, i))
        term = _place(term, [index for index in summed(term) if index not in doubted])
        return Reduce("sum", doubted, term) if doubted else term

    if len(statement.expr.free) > MAX_INDICES:
        message = (
            f"this statement has {len(statement.expr.free)} indices; the limit is {MAX_INDICES}"
        )
        raise InvalidValue(point_at(source, statement.target.at, message))
    explicit = replace(statement, expr=_map_terms(statement.expr, narrowly))
    if doubts:
        index, doubt, at = doubts[0]
        other = replace(statement, expr=_map_terms(statement.expr, widely))
        problem = point_at(source, at, f"the sum over {index} is ambiguous: {index} {doubt}")
        raise InvalidValue(
            f"{problem}\nWrite one of:\n    {show_statement(explicit)}\n    {show_statement(other)}"
        )
    return explicit


def _is_sum(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.op in ("add", "sub")


def _map_terms(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    if _is_sum(expr):
        return map_children(expr, lambda term: _map_terms(term, change))
    return change(_ungrouped(expr))


def _ungrouped(expr: Expr) -> Expr:
    if isinstance(expr, Apply) and expr.op == GROUP:
        return _ungrouped(expr.args[0])
    return map_children(expr, _ungrouped)


def _holders(expr: Expr, index: str) -> list[Expr]:
    """The children that use `index`. An element is summed whole, whatever its subscripts are."""
    return [] if isinstance(expr, Access) else [c for c in expr.children if index in c.free]


def _barrier(expr: Expr, holder: Expr) -> str | None:
    """What `holder` lies inside, if a sum cannot move out through `expr` unchanged."""
    if isinstance(expr, Reduce):
        return None if expr.op == "sum" else f"{expr.op}[{','.join(expr.indices)}]"
    assert isinstance(expr, Apply)
    if expr.op == "div":
        return None if holder is expr.args[0] else "a denominator"
    if expr.op in ("mul", "neg", "add", "sub"):
        return None
    if OPERATORS[expr.op].symbol is None:
        return f"{expr.op}()"
    return "a power" if expr.op == "pow" else "a comparison"


def _is_partial(expr: Expr, index: str) -> bool:
    """Whether `index` is in only some terms of a sum, and in no factor that multiplies it."""
    holders = _holders(expr, index)
    if _is_sum(expr):
        return len(holders) == 1 or any(_is_partial(term, index) for term in holders)
    return len(holders) == 1 and not _barrier(expr, holders[0]) and _is_partial(holders[0], index)


def _doubt(term: Expr, index: str) -> str | None:
    if _is_partial(term, index):
        return _PARTIAL
    while len(holders := _holders(term, index)) == 1:
        if barrier := _barrier(term, holders[0]):
            return f"occurs only inside {barrier}"
        term = holders[0]
    return None


def _place(expr: Expr, indices: list[str]) -> Expr:
    """`expr` with the sum over each index around the smallest part that holds all its uses."""
    used = [index for index in indices if index in expr.free]
    if not used:
        return expr
    here = tuple(i for i in used if len(_holders(expr, i)) != 1 and not _is_partial(expr, i))
    below = [index for index in used if index not in here]
    match placed := map_children(expr, lambda child: _place(child, below)):
        case Reduce(op="sum", body=Reduce(op="sum", indices=inner) as body) if inner[0] in below:
            placed = Reduce("sum", (*placed.indices, *inner), body.body, placed.at)
    return Reduce("sum", here, placed, expr.at) if here else placed
