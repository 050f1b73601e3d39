"""The fewest elements that a dense product can move between memory and a cache.

It holds for every order of the innermost products, provided that each is done whole. The cache
starts empty, and the result ends in memory.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from fractions import Fraction

from tcompiler.ir.expr import Access, Expr, Reduce, accesses, walk
from tcompiler.ir.rewrites import is_product, operands, reduces
from tcompiler.planner.axes import stored_shape
from tcompiler.planner.exponents import least_exponents
from tcompiler.planner.movement import elements_moved
from tcompiler.planner.plan import Computed, Nest, Plan
from tcompiler.planner.tensors import Tensor
from tcompiler.planner.traffic import tensor_bytes
from tcompiler.records import record

# A larger bound is given as this one, so that it stays finite.
_LOG_OF_MOST = math.log(1e300)


@record
class Bound:
    """All counts are of elements. `exponents` has the result first, and then each factor."""

    exponents: Mapping[Access, Fraction]
    cache: int
    # What the exponents give, and what reading and writing each element once takes.
    by_exponents: float
    compulsory: int
    modelled: float

    @property
    def target(self) -> Access:
        return next(iter(self.exponents))

    @property
    def least(self) -> float:
        return max(self.by_exponents, self.compulsory)


def bounds(plan: Plan) -> Iterator[Bound]:
    """One for each statement that is a product of dense tensors, with the second-level cache."""
    return filter(None, (_bound(statement, plan) for statement in plan.statements))


def least_traffic(log_points: float, exponents: Collection[Fraction], cache: int) -> float:
    """For so many innermost products, given the exponent of each tensor.

    While `span` elements move, at most `cache + span` are at hand, and the inequality limits the
    products among them. The span is the one that gives the most for each element moved.
    """
    total = sum(exponents)
    if total <= 1:
        return 0.0
    span = cache / float(total - 1)
    log_served = sum(float(s) * math.log((cache + span) * s / total) for s in exponents if s)
    return max(math.exp(min(math.log(span) + log_points - log_served, _LOG_OF_MOST)) - span, 0.0)


def _bound(statement: Computed, plan: Plan) -> Bound | None:
    target, extents = statement.target, statement.extents
    everything = list(dict.fromkeys([target, *accesses(statement.expr)]))
    product = _only_product(statement.expr)
    if product is None or not (target.is_plain and all(extents.values())):
        return None
    factors = [access for access in accesses(product) if access.free]
    if len(factors) < 2 or any(access.children for access in everything):
        return None
    tensors = {access.name: plan.tensors[access.name] for access in everything}
    result = tensors[target.name]
    if not all(
        _is_dense(t) or (t is result and t.packed and not t.format) for t in tensors.values()
    ):
        return None

    moving = {access: _moving(access, tensors[access.name]) for access in everything}
    points = frozenset().union(*(moving[access] for access in factors))
    projections = {access: moving[access] & points for access in (target, *factors)}
    exponents = dict(zip(projections, least_exponents([*projections.values()]), strict=True))
    # One element in the cache serves every access to its tensor.
    shares, sizes = dict.fromkeys(tensors, Fraction(0)), dict.fromkeys(tensors, 0)
    for access, indices in moving.items():
        shares[access.name] += exponents.get(access, 0)
        sizes[access.name] = max(sizes[access.name], math.prod(extents[i] for i in indices))
    narrowest = min(tensors[access.name].dtype.itemsize for access in projections)
    cache = plan.machine.processor.cache_bytes[1] // narrowest
    log_points = math.fsum(math.log(extents[index]) for index in points)
    nests = (step for step in statement.steps if isinstance(step, Nest))
    if any(plan.tensors[nest.target.name].packed for nest in nests):
        # Only the products of the unique entries are done, and the inequality holds for any set.
        unique = math.prod(stored_shape(result.shape, result.symmetry))
        log_points += math.log(unique) - math.log(math.prod(result.shape))
        sizes[target.name] = math.prod(result.stored_shape)
    return Bound(
        exponents,
        cache,
        least_traffic(log_points, shares.values(), cache),
        sum(sizes.values()),
        sum(elements_moved(step, plan) for step in statement.steps),
    )


def _only_product(expr: Expr) -> Expr | None:
    """The product that has all the sums of `expr`, and none inside its factors."""
    summing = [x for x in operands(expr) if any(isinstance(node, Reduce) for node in walk(x))]
    if not summing:
        return expr if is_product(expr) else None
    return _only_product(summing[0]) if len(summing) == 1 and not reduces(expr) else None


def _is_dense(tensor: Tensor) -> bool:
    """Nor may its elements overlap, as a sliding window's do."""
    if tensor.varying_modes is not None or tensor.packed:
        return False
    cells = math.prod(n for n, stride in zip(tensor.shape, tensor.strides, strict=True) if stride)
    return cells * tensor.dtype.itemsize <= tensor_bytes(tensor)


def _moving(access: Access, tensor: Tensor) -> frozenset[str]:
    """The indices that lead to other elements: not those of extent one, or that it broadcasts."""
    modes = (m for m, stride in enumerate(tensor.strides) if stride and tensor.shape[m] > 1)
    return access.along(modes).free
