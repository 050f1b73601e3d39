"""The ways to see an assignment as one product of two matrices, with elementwise work around it."""

import itertools
import math
from collections.abc import Iterator

from tcompiler.ir import rewrites
from tcompiler.ir.expr import Access, Apply, Const, Expr, Reduce, accesses, type_of, walk
from tcompiler.ir.rewrites import Factor, as_product, multiply, operands, reduces
from tcompiler.lazy import lazy, remembered
from tcompiler.planner.dense.mapping import Contraction, Group
from tcompiler.planner.dense.strides import Steps, size, steps_of
from tcompiler.planner.problem import Problem
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record, replace

# With more factors than this, a side has a single one, or the first or last few.
_MOST_TO_SHARE_OUT = 5


@record
class Form:
    """`product` stands for `whole` in the problem's expression, times the `outside` factors."""

    problem: Problem
    product: Contraction
    whole: Expr
    outside: tuple[Factor, ...]

    def body(self, product: Contraction) -> Expr:
        factors = (Factor(product.total), *self.outside)
        scaled = multiply(factors, type_of(self.whole))
        return rewrites.replace(self.problem.expr, {self.whole: scaled})

    @property
    def is_bare(self) -> bool:
        """Whether the result is the sum itself."""
        return self.whole is self.problem.expr and not self.outside

    @lazy
    def result(self) -> Tensor:
        return self.problem.destination.dense(type_of(self.problem.expr))

    @lazy
    def result_steps(self) -> Steps:
        """Along a chain they vary, and these are the steps at its middle."""
        steps = steps_of(self.problem.destination.target, self.result)
        for chain in self.product.chains:
            for rank, index in enumerate(chain):
                steps[index] *= math.comb(self.problem.extents[index] // 2 + rank, rank)
        return steps

    @remembered
    def steps(self, access: Access) -> Steps:
        return steps_of(access, self.problem.tensor(access))

    @remembered
    def size(self, group: tuple[str, ...]) -> int:
        return self.product.cells(group, self.problem.extents)


def forms(problem: Problem) -> Iterator[Form]:
    destination = problem.destination
    if destination.sparse or destination.continues or not destination.target.is_plain:
        return
    if replace(problem, destination=replace(destination, packed=())).sorts:
        return
    if any(a.children or problem.tensor(a).varying_modes is not None for a in problem.accesses):
        return
    whole = _only_sum(problem.expr)
    if whole is None or not all(problem.extents.values()) or type_of(whole).kind == "b":
        return
    product = as_product(whole)
    inside = [f for f in product.factors if not f.expr.free.isdisjoint(product.indices)]
    outside = tuple(f for f in product.factors if f.expr.free.isdisjoint(product.indices))
    results = tuple(map(str, destination.target.subscripts))
    if not all(any(index in f.expr.free for f in inside) for index in results):
        return
    seen = set()
    for left, right in _sides(inside, whole):
        batch = tuple(i for i in results if i in left.free and i in right.free)
        rows = tuple(i for i in results if i not in right.free)
        columns = tuple(i for i in results if i not in left.free)
        if min(size(group, problem.extents) for group in (rows, columns)) == 1:
            continue
        plain = Contraction(left, right, batch, rows, columns, product.indices)
        # It does not matter which of a chain's indices a side has, but only how many.
        kind = [next((c for c in problem.chains if i in c), (i,)) for i in columns]
        key = (*sorted(kind), batch) if problem.chains else plain
        if key not in seen and (contraction := _with_chains(plain, problem.chains)):
            seen.add(key)
            yield Form(problem, contraction, whole, outside)


def _with_chains(product: Contraction, chains: tuple[Group, ...]) -> Contraction | None:
    """The product over sorted tuples, unless a side cannot be counted through in them."""
    rows, columns, ordered = product.rows, product.columns, list[Group]()
    for chain in chains:
        low, high = (tuple(index for index in chain if index in side) for side in (columns, rows))
        if len(low + high) < len(chain) or (low and high and len(chain) < len(rows + columns)):
            return None
        rows = (*(index for index in rows if index not in high), *high)
        columns = (*(index for index in columns if index not in low), *reversed(low))
        ordered.append(low + high)
    if any(
        sum(not set(chain).isdisjoint(side) for chain in chains) > 1 for side in (rows, columns)
    ):
        return None
    return replace(product, rows=rows, columns=columns, chains=tuple(ordered))


def _only_sum(expr: Expr) -> Expr | None:
    """The product that holds all the reductions of `expr`, if they are sums of its own."""
    holding = [part for part in operands(expr) if any(isinstance(n, Reduce) for n in walk(part))]
    if reduces(expr):
        return expr if as_product(expr).indices and not holding else None
    return _only_sum(holding[0]) if len(holding) == 1 else None


def _sides(factors: list[Factor], whole: Expr) -> Iterator[tuple[Expr, Expr]]:
    count, dtype = len(factors), type_of(whole)
    quotients = (node.args for node in walk(whole) if isinstance(node, Apply) and node.op == "div")
    inverted = {
        below for above, below in quotients if isinstance(above, Const) and above.value == 1
    }
    counts = range(1, count) if count <= _MOST_TO_SHARE_OUT else (1, count - 1)
    subsets = [chosen for n in counts for chosen in itertools.combinations(range(count), n)]
    subsets += [(*part,) for n in range(1, count) for part in (range(n), range(n, count))]
    for chosen in dict.fromkeys(subsets):
        left = [factor for n, factor in enumerate(factors) if n in chosen]
        right = [factor for n, factor in enumerate(factors) if n not in chosen]
        # A reciprocal could overflow where the quotient does not, so we write none.
        if not any(
            all(f.divides and f.expr not in inverted for f in side) for side in (left, right)
        ):
            yield multiply(left, dtype), multiply(right, dtype)


def largest(form: Form, expr: Expr) -> Access:
    """The access that dominates the traffic of a factor."""
    return max(accesses(expr), key=lambda access: form.size(tuple(access.free)))
