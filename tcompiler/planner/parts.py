"""Parts of an expression that could be computed first, and what is then left."""

import math
from collections.abc import Collection, Iterator, Mapping

from tcompiler.ir import rewrites
from tcompiler.ir.expr import Access, Expr, accesses, type_of
from tcompiler.ir.rewrites import Factor, Product, as_product, fresh_name
from tcompiler.ir.symmetry import symmetric_modes
from tcompiler.planner.axes import stored_shape
from tcompiler.planner.problem import Destination, Problem
from tcompiler.planner.tensors import Tensor
from tcompiler.planner.workload import Workload
from tcompiler.records import record, replace
from tcompiler.storage.statistics import count_cells

_FEW_CELLS = 1 << 16
# With no more cells than this for each entry, flags beside a dense array beat a sparse tensor.
_CELLS_AN_ENTRY = 4


@record
class Part:
    """`expr` can be computed first. It then joins `rest`, and they stand in place of `whole`."""

    expr: Expr
    whole: Expr
    rest: Product | None = None

    def stand_in(self, value: Expr) -> Expr:
        """What takes the place of `whole`, given the part's value."""
        if self.rest is None:
            return value
        return replace(self.rest, factors=(Factor(value), *self.rest.factors)).expr()


def stored_size(expr: Expr, tensors: Mapping[str, Tensor]) -> float:
    """How many elements the tensors that `expr` reads hold."""
    read = [tensors[name] for name in dict.fromkeys(access.name for access in accesses(expr))]
    return sum(t.statistics.entries if t.statistics else count_cells(t.stored_shape) for t in read)


def stored_cells(destination: Destination) -> float:
    """How many elements a dense result holds."""
    return count_cells(stored_shape(destination.shape, destination.packed))


def suits_sparse(varying: Collection[int], read: float) -> bool:
    """For a temporary whose absence varies along modes of these extents, from `read` elements."""
    return len(varying) > 1 or count_cells(varying) > 8 * read + 1


def temporary(problem: Problem, room: float = 0.0) -> Problem:
    """`problem` with a result that only later steps read, stored in whichever way suits it.

    `room` is the size of a symmetric result that it is a part of.
    """
    setting, varying = problem.setting, problem.varying_modes or ()
    extents = [problem.destination.shape[mode] for mode in varying]
    sparse = suits_sparse(extents, stored_size(problem.expr, setting.tensors))
    plain = replace(problem.destination, sparse=sparse, masked=True, packed=())
    groups = tuple(group for group in plain.symmetry if plain.shape[group[0]] > 1)
    packed = replace(plain, sparse=False, packed=groups)
    size, room = stored_cells(packed), max(room, setting.symmetric_cells)
    if not sparse:
        # A matrix gains little by being packed, and its readers then have coordinates to sort.
        reasons = (room > 0, stored_cells(plain) > _FEW_CELLS, any(len(g) > 2 for g in groups))
        stays = bool(problem.packed) or sum(reasons) > 1
    elif room == math.inf or (groups and size <= setting.symmetric_cells):
        stays = True
    else:
        load = Workload(setting.tensors, problem.extents)
        stays = size <= 2 * room and size <= _CELLS_AN_ENTRY * load.entries(problem.expr)
    return replace(problem, destination=packed if stays else plain)


def computing(problem: Problem, expr: Expr, room: float = 0.0) -> Problem:
    """The problem of computing `expr`, a part of `problem`, into a new temporary.

    With infinite `room`, the temporary is dense even if it can be absent.
    """
    results = problem.destination.target.subscripts
    # In the result's order, so that the same index is contiguous in both.
    indices = sorted(
        (index for index in problem.owners if index in expr.free),
        key=lambda index: results.index(index) if index in results else -1,
    )
    indices = _as_in_largest(problem, expr, indices)
    reserved = problem.reserved | {problem.destination.target.name}
    name = fresh_name("T'", [*problem.setting.tensors, *reserved])
    target = Access(name, tuple(indices), type_of(expr))
    symmetry = symmetric_modes(target, expr, problem.extents, problem.symmetry_of)
    shape, whole = tuple(problem.extents[index] for index in indices), problem.destination
    part = replace(problem, destination=Destination(target, shape, symmetry=symmetry), expr=expr)
    room = max(room, stored_cells(whole) if whole.symmetry else 0.0)
    return temporary(replace(part, reserved=reserved), room)


def _as_in_largest(problem: Problem, expr: Expr, indices: list[str]) -> list[str]:
    """Indices that a later step sums keep their places among those of the largest dense operand.

    Neighbours can then be flattened in both tensors.
    """
    read = [access for access in accesses(expr) if access.is_plain]
    if problem.can_be_absent or problem.destination.symmetry or len(indices) < 3 or not read:
        return indices
    largest = max(read, key=lambda access: count_cells(problem.tensor(access).shape))
    steps = dict(zip(largest.subscripts, map(abs, problem.tensor(largest).strides), strict=False))
    moved = [i for i in indices if i in steps and i not in problem.destination.target.free]
    order = [index for index in indices if index not in moved]
    for index in moved:
        outside = [n + 1 for n, other in enumerate(order) if steps.get(other, -1) > steps[index]]
        inside = [n for n, other in enumerate(order) if steps.get(other, math.inf) <= steps[index]]
        order.insert((inside or outside[-1:] or [0])[0], index)
    return order


def remainder(problem: Problem, part: Part, value: Access) -> Problem:
    return replace(problem, expr=rewrites.replace(problem.expr, {part.whole: part.stand_in(value)}))


def separate(problem: Problem, part: Part) -> tuple[Problem, Problem]:
    """The problem of computing `part`, and what is then left."""
    first = computing(problem, part.expr)
    return first, remainder(problem, part, first.destination.target)


def subset(whole: Expr, places: Collection[int], product: Product | None = None) -> Part | None:
    """Some factors of `product`, which equals `whole`, summed over the indices they alone have."""
    product = product or as_product(whole)
    chosen = tuple(factor for n, factor in enumerate(product.factors) if n in places)
    others = tuple(factor for n, factor in enumerate(product.factors) if n not in places)
    inside = frozenset().union(*(factor.expr.free for factor in chosen))
    outside = frozenset().union(*(factor.expr.free for factor in others))
    summed = tuple(index for index in product.indices if index in inside and index not in outside)
    if not others or (not summed and (len(chosen) == 1 or all(f.divides for f in chosen))):
        return None
    left = tuple(index for index in product.indices if index not in summed)
    part = Product(summed, chosen, product.dtype).expr()
    return Part(part, whole, Product(left, others, product.dtype))


def with_any(whole: Expr, indices: Collection[str], wanted: bool = True) -> Part | None:
    """The factors that have one of `indices`, or else those that have others alone."""
    factors = (
        (n, factor) for n, factor in enumerate(as_product(whole).factors) if factor.expr.free
    )
    return subset(whole, {n for n, f in factors if f.expr.free.isdisjoint(indices) != wanted})


def eliminations(whole: Expr) -> Iterator[Part]:
    """For each summed index, the factors that have it."""
    return filter(None, (with_any(whole, [index]) for index in as_product(whole).indices))
