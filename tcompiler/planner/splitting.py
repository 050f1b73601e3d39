"""Cutting an assignment in two, for targets that run a program as stages of one grid each."""

from collections.abc import Mapping

from tcompiler.ir import rewrites
from tcompiler.ir.expr import Access, accesses, type_of, walk
from tcompiler.ir.rewrites import apply, as_product, is_product, literal
from tcompiler.planner.assignments import Assignment
from tcompiler.planner.parts import Part, subset
from tcompiler.planner.tensors import Tensor
from tcompiler.planner.workload import Workload
from tcompiler.records import replace

# A product with this many innermost terms for each that its best order computes may be split.
_FAR_FROM_WHOLE, _MOST_FACTORS = 4, 12


def first_product(
    step: Assignment,
    tensors: Mapping[str, Tensor],
    most_factors: int = _MOST_FACTORS,
    always: bool = False,
) -> Part | None:
    """What the best order contracts first: `always`, or of a product that one grid may not suit."""
    if not (is_product(step.expr) and all(step.extents.values())):
        return None
    product, load = as_product(step.expr), Workload(tensors, step.extents)
    if not 1 < len(product.factors) <= most_factors:
        return None
    tree = load.order(product.factors, step.expr.free)
    pattern = load.of_all(factor.expr for factor in product.factors if not factor.divides)
    terms = load.cells(step.expr.free.union(product.indices)) * pattern.density
    if terms <= _FAR_FROM_WHOLE * tree.work and not always:
        return None
    places = range(len(product.factors))
    summing = (node.members for node in tree.nodes() if node.sums)
    parts = (subset(step.expr, {n for n in places if bits >> n & 1}) for bits in summing)
    return next(filter(None, parts), None)


def split_part(step: Assignment, part: Part, name: str) -> tuple[Assignment, Assignment]:
    """The assignment of `part` to a temporary of this name, and what is then left."""
    mentioned = (s for a in (step.target, *accesses(part.expr)) for s in a.subscripts)
    indices = tuple(dict.fromkeys(str(s) for s in mentioned if s in part.expr.free))
    target = Access(name, indices, type_of(part.expr))
    shape = tuple(step.extents[index] for index in indices)
    first = Assignment(target, part.expr, shape, step.extents, False, {})
    rest = rewrites.replace(step.expr, {part.whole: part.stand_in(target)})
    return trimmed(first), trimmed(replace(step, expr=rest))


def split_scatter(step: Assignment, initial: Assignment) -> tuple[Assignment, Assignment]:
    """`+=` through a gather, as its terms added up in zeros, and those added to the operand."""
    name = f"{step.target.name}="
    whole = replace(initial.target, name=name)
    zeros = replace(initial, target=whole, expr=literal(0, type_of(step.expr)))
    terms = replace(step, target=replace(step.target, name=name), initial=zeros)
    return terms, replace(initial, expr=apply("add", initial.expr, whole), sparse=False)


def trimmed(step: Assignment) -> Assignment:
    """Without the extents of indices that it no longer has."""
    nodes = (*walk(step.target), *walk(step.expr))
    kept = {index for node in nodes for index in (*node.free, *getattr(node, "indices", ()))}
    return replace(step, extents={i: n for i, n in step.extents.items() if i in kept})
