"""Rewrites that depend on what the operands are."""

from collections.abc import Mapping

from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Apply, Expr, Reduce, accesses, map_children
from tcompiler.ir.polynomials import doubled
from tcompiler.ir.promotion import cast
from tcompiler.ir.rewrites import Factor, Product, as_product, is_product
from tcompiler.planner.tensors import Tensor, absence_of
from tcompiler.storage.statistics import count_cells

# A running sum in single precision is off by up to 0.3% at the first of these lengths. It is kept
# that long only where widening would halve the speed, which is in vector lanes.
_LONGEST_IN_LANES, _LONGEST_ALONE = 1 << 19, 1 << 13


def split_mixed_sums(expr: Expr, tensors: Mapping[str, Tensor]) -> Expr:
    """Sum each term alone, where a dense term would make the sum visit a sparse one's zeros."""

    def can_be_absent(part: Expr) -> bool:
        return absence_of(part, tensors) is not None

    def has_sparse_term(part: Expr) -> bool:
        is_sum = isinstance(part, Apply) and part.op in ("add", "sub")
        return any(map(has_sparse_term, part.children)) if is_sum else can_be_absent(part)

    match expr:
        case Reduce(op="sum", indices=indices, body=Apply(op="add" | "sub") as body):
            if not can_be_absent(body) and has_sparse_term(body):
                expr = map_children(body, lambda term: Reduce("sum", indices, term))
    return map_children(expr, lambda child: split_mixed_sums(child, tensors))


def widen_long_sums(expr: Expr, tensors: Mapping[str, Tensor], extents: Mapping[str, int]) -> Expr:
    """Do the longest single-precision sums in double precision."""
    if not is_product(expr):
        return map_children(expr, lambda child: widen_long_sums(child, tensors, extents))
    product = as_product(expr)
    factors = [
        Factor(widen_long_sums(f.expr, tensors, extents), f.divides) for f in product.factors
    ]
    double = doubled(product.dtype)
    spanned = expr.free.union(product.indices)
    alone = any(tensors[a.name].format and a.free >= spanned for a in accesses(expr))
    if double != product.dtype and _most_terms(product, tensors, extents) > (
        _LONGEST_ALONE if alone else _LONGEST_IN_LANES
    ):
        widened = tuple(Factor(cast(f.expr, double), f.divides) for f in factors)
        return cast(Product(product.indices, widened, double).expr(), product.dtype)
    unchanged = factors == list(product.factors)
    return expr if unchanged else Product(product.indices, tuple(factors), product.dtype).expr()


def _most_terms(
    product: Product, tensors: Mapping[str, Tensor], extents: Mapping[str, int]
) -> float:
    """About how many terms the longest running sum has."""
    found = [access for factor in product.factors for access in accesses(factor.expr)]
    listed = (_listed_indices(f.expr, tensors) for f in product.factors if not f.divides)
    swept = frozenset(product.indices).difference(*listed)
    longest = [0.0, *(count_cells([extents[index]]) for index in swept)]
    for access in found:
        if not tensors[access.name].format:
            longest.append(count_cells(extents[index] for index in access.free & swept))
        elif summed := access.free.intersection(product.indices):
            longest.append(_busiest_slice(access, summed, tensors[access.name]))
    return max(longest) if all(extents[index] for index in product.indices) else 0


def _listed_indices(expr: Expr, tensors: Mapping[str, Tensor]) -> frozenset[str]:
    """Those along which `expr` has no more terms than its sparse operands have entries."""
    if isinstance(expr, Access):
        direct = frozenset(s for s in expr.subscripts if isinstance(s, str))
        return direct if tensors[expr.name].format else frozenset()
    inside = [_listed_indices(child, tensors) for child in expr.children]
    clauses = presence_clauses(expr) if isinstance(expr, Apply) else [range(len(inside))]
    return expr.free.intersection(*({i for n in clause for i in inside[n]} for clause in clauses))


def _busiest_slice(access: Access, summed: frozenset[str], tensor: Tensor) -> float:
    assert tensor.statistics is not None
    terms = tensor.statistics.entries
    kept = [mode for mode, index in enumerate(access.subscripts) if index not in summed]
    if terms > _LONGEST_ALONE:
        terms *= min((tensor.statistics.share_of_busiest(mode, 1) for mode in kept), default=1)
    return min(terms, count_cells(n for mode, n in enumerate(tensor.shape) if mode not in kept))
