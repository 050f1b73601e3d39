"""A rough count of the operations that an expression needs, if it is computed in a good order.

It is quick enough to judge rewrites by, which pricing nests is not.
"""

from collections.abc import Iterator, Sequence
from dataclasses import field

from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Apply, Expr, Reduce, accesses
from tcompiler.ir.rewrites import Factor, as_product, is_product, operands
from tcompiler.planner.density import FULL, Densities, Pattern
from tcompiler.planner.ordering import Tree, best_order
from tcompiler.records import record


@record(frozen=False)
class Workload(Densities):
    """A `mask` tells where a value is needed: elsewhere an absent factor annihilates it."""

    _work: dict[tuple[Expr, Pattern], float] = field(default_factory=dict)
    _trees: dict[object, Tree] = field(default_factory=dict)

    def work(self, expr: Expr, mask: Pattern = FULL) -> float:
        if isinstance(expr, Access) or not expr.children:
            return 0.0
        mask = self.projected(mask, expr.free)
        if (expr, mask) not in self._work:
            inside = sum(self.work(*found) for found in self.masked_operands(expr, mask))
            self._work[expr, mask] = self._own_work(expr, mask) + inside
        return self._work[expr, mask]

    def _own_work(self, expr: Expr, mask: Pattern) -> float:
        if is_product(expr):
            product = as_product(expr)
            trees = [self.order(product.factors, expr.free, m) for m in dict.fromkeys((FULL, mask))]
            used = frozenset().union(*(factor.expr.free for factor in product.factors))
            return min(tree.work for tree in trees) * self.cells(frozenset(product.indices) - used)
        if isinstance(expr, Reduce):
            idle = frozenset(expr.indices) - expr.body.free
            return self.entries(expr.body, mask) * self.cells(idle)
        return self.entries(expr, mask)

    def order(self, factors: Sequence[Factor], kept: frozenset[str], mask: Pattern = FULL) -> Tree:
        """The best order of a product. A mask is one more operand, after the factors."""
        found = [(f.expr.free, FULL if f.divides else self.of(f.expr)) for f in factors]
        found += [(mask.indices, mask)] * bool(mask.indices)
        key = (*found, kept)
        if key not in self._trees:
            self._trees[key] = best_order(found, kept, self)
        return self._trees[key]

    def masked_operands(self, expr: Expr, mask: Pattern) -> Iterator[tuple[Expr, Pattern]]:
        """Each operand of `expr` that is more than a leaf, with where its value is needed."""
        found = [x for x in operands(expr) if x.children and not isinstance(x, Access)]
        if found:
            mask = self.of_all(annihilators(expr), mask)
        for operand in found:
            yield operand, self.projected(mask, operand.free)

    def least(self, expr: Expr, mask: Pattern = FULL) -> float:
        """The work of reading the operands and writing the result, which no rewrite can save."""
        return self.entries(expr, mask) + sum(map(self.entries, dict.fromkeys(accesses(expr))))


def annihilators(expr: Expr) -> list[Expr]:
    """The operands whose absence makes `expr`, or a term of it, absent."""
    if is_product(expr):
        return [factor.expr for factor in as_product(expr).factors if not factor.divides]
    if isinstance(expr, Apply):
        clauses = presence_clauses(expr)
        return [arg for n, arg in enumerate(expr.args) if all(n in way for way in clauses)]
    return operands(expr)
