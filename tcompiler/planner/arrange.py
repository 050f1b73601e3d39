"""Given an order of loops, sink each sum and hoist each product as far as it goes."""

from collections.abc import Mapping
from dataclasses import field

from tcompiler.ir.expr import Expr, Reduce, map_children
from tcompiler.ir.rewrites import Factor, Product, as_product, is_product, multiply
from tcompiler.planner.problem import Choice, Problem, Unit
from tcompiler.records import record


@record(frozen=False)
class Arrangement:
    """`body` has one reduction a loop. `depths` counts the loops around each index, its own too.

    An index that one vector holds whole needs no loop, and has depth zero.
    """

    problem: Problem
    choice: Choice
    whole: frozenset[str]
    outer: list[Unit] = field(default_factory=list)
    depths: dict[str, int] = field(default_factory=dict)
    body: Expr = field(init=False)

    def __post_init__(self) -> None:
        problem, results = self.problem, self.problem.destination.target.free
        # Lanes are summed across just before the value is used, never around a store.
        top = [
            unit
            for unit in self.choice.units
            if problem.owners[unit[0]] == 0 and unit[0] not in self.choice.lanes - results
        ]
        last = max(
            (n for n, u in enumerate(top) if results.intersection(u) - self.whole), default=-1
        )
        self.outer = [u for n, u in enumerate(top) if n <= last or u[0] in results]
        self.outer.sort(key=lambda unit: unit[0] not in self.whole)
        depth = self._bind(self.outer, 0)
        self.body = self._arranged(problem.expr, depth)

    def _bind(self, units: list[Unit], depth: int) -> int:
        for unit in units:
            looped = unit[0] not in self.whole
            depth += looped
            self.depths.update(dict.fromkeys(unit, depth if looped else 0))
        return depth

    def _units(self, indices: tuple[str, ...]) -> list[Unit]:
        return [u for u in self.choice.units if u[0] in indices and u[0] not in self.depths]

    def _arranged(self, expr: Expr, depth: int) -> Expr:
        if is_product(expr) and self.problem.may_factor:
            return self._factored(as_product(expr), depth)
        if not isinstance(expr, Reduce):
            return map_children(expr, lambda child: self._arranged(child, depth))
        units = self._units(expr.indices)
        body = self._arranged(expr.body, self._bind(units, depth))
        for unit in reversed(units):
            body = Reduce(expr.op, unit, body)
        return body

    def _factored(self, product: Product, depth: int) -> Expr:
        units = self._units(product.indices)
        depth = self._bind(units, depth)
        factors = [Factor(self._arranged(f.expr, depth), f.divides) for f in product.factors]
        for unit in reversed(units):
            inside = [factor for factor in factors if not factor.expr.free.isdisjoint(unit)]
            factors = [factor for factor in factors if factor.expr.free.isdisjoint(unit)]
            factors.append(Factor(Reduce("sum", unit, self._multiplied(inside, product))))
        return self._multiplied(factors, product)

    def _multiplied(self, factors: list[Factor], product: Product) -> Expr:
        """Outer factors first, so that their product is hoisted; scalars before vectors."""

        def rank(factor: Factor) -> tuple[int, bool]:
            free = factor.expr.free
            return depth_of(free, self.depths), not free.isdisjoint(self.choice.lanes)

        return multiply(sorted(factors, key=rank), product.dtype)


def depth_of(indices: frozenset[str], depths: Mapping[str, int]) -> int:
    return max([depths[index] for index in indices], default=0)
