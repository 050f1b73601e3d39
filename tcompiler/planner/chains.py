"""Loops over the sorted tuples of symmetric indices.

The indices of a chain nest in any order, and each is at most the one outside it. If every tensor
that has one of them stores just their tuples along a packed axis, the chain is flat instead: one
loop runs along that axis, as along any other.
"""

import math
from collections.abc import Iterator, Mapping

from tcompiler.ir import rewrites
from tcompiler.ir.expr import Access, Expr, Orderings, Reduce, accesses, walk
from tcompiler.ir.rewrites import Factor, as_product, is_product, operands
from tcompiler.ir.symmetry import symmetric_indices
from tcompiler.planner.loop import Loop
from tcompiler.planner.problem import Choice, Problem, Unit
from tcompiler.records import replace
from tcompiler.storage.packing import packed_size


def folded(problem: Problem) -> Problem | None:
    """`problem` with each sum over symmetric indices taken over their sorted tuples alone."""
    if not problem.packed or not problem.may_factor or problem.folds:
        return None
    expr, chains = problem.expr, list[Unit]()
    # Outer sums first, as an inner one is found again within what takes their place.
    for whole in _sums(expr):
        product = as_product(whole)
        body = replace(product, indices=()).expr()
        held = frozenset().union(*(a.free for a in problem.packed))
        indices = [i for i in product.indices if i in held and problem.extents[i] > 1]
        groups = symmetric_indices(body, indices, problem.extents, problem.symmetry_of)
        counts = (Factor(Orderings(group, product.dtype)) for group in groups)
        if groups:
            weighted = replace(product, factors=(*product.factors, *counts))
            expr, chains = rewrites.replace(expr, {whole: weighted.expr()}), chains + groups
    return replace(problem, expr=expr, folds=tuple(chains)) if chains else None


def _sums(expr: Expr) -> Iterator[Expr]:
    if is_product(expr) and len(as_product(expr).indices) > 1:
        yield expr
    for operand in operands(expr):
        yield from _sums(operand)


def flattened(problem: Problem) -> Problem:
    """`problem` with every chain flat that can be. One index then has all of its extent."""
    if problem.flat or not (problem.packed or problem.destination.packed):
        return problem
    extremes = (n for n in walk(problem.expr) if isinstance(n, Reduce) and n.op in ("max", "min"))
    # Repeats do not change a maximum or a minimum.
    idle = [
        group
        for node in extremes
        for access in accesses(node)
        for group in _packed_indices(problem, access)
        if set(group) <= set(node.indices)
    ]
    flat = [chain for chain in dict.fromkeys([*problem.chains, *idle]) if _is_flat(problem, chain)]
    extents = dict(problem.extents)
    for chain in flat:
        extents |= dict.fromkeys(chain, 1)
        extents[max(chain)] = packed_size(len(chain), problem.extents[chain[0]])
    return replace(problem, extents=extents, flat=frozenset().union(*flat)) if flat else problem


def _packed_indices(problem: Problem, access: Access) -> list[Unit]:
    """The packed groups of `access` that have a different index for each mode."""
    groups = (access.along(group) for group in problem.tensor(access).packed)
    return [tuple(map(str, group.subscripts)) for group in groups if group.is_plain]


def _is_flat(problem: Problem, chain: Unit) -> bool:
    destination, members = problem.destination, frozenset(chain)
    if members & destination.target.free and (destination.sparse or problem.mask):
        return False
    for node in walk(problem.expr):
        if isinstance(node, Orderings) and node.free & members:
            return False
        if isinstance(node, Access) and node.free & members:
            whole = members in map(frozenset, _packed_indices(problem, node))
            once = sum(subscript in members for subscript in node.subscripts) == len(chain)
            if not (whole and once) or problem.tensor(node).mask is not None:
                return False
    return True


def barred_from_lanes(problem: Problem) -> set[str]:
    """The indices along which some packed tensor cannot be read at even steps."""
    barred = set[str]()
    for access in problem.packed:
        for group in map(access.along, problem.tensor(access).packed):
            in_order = group.is_plain and any(group.free <= set(c) for c in problem.chains)
            barred |= set() if in_order or group.free <= problem.flat else group.free
    if problem.destination.packed:
        barred |= problem.destination.target.along(problem.mask or ()).free
    return barred


def bounds(problem: Problem, choice: Choice, depths: Mapping[str, int]) -> dict[str, Unit] | None:
    """For each index of a chain, those outside it, from the outermost; None if that is illegal."""
    found: dict[str, Unit] = {}
    alone = {unit[0] for unit in choice.units if len(unit) == 1}
    for chain in problem.chains:
        order = tuple(sorted(chain, key=depths.__getitem__))
        if not alone.issuperset(order[1:]) or choice.lanes.intersection(order[:-1]):
            return None
        found |= {index: order[:place] for place, index in enumerate(order)}
    return found


def bounded(loop: Loop, outside: Unit, extent: int) -> Loop:
    """`loop`, taking only the coordinates up to that of the last of `outside`."""
    if not outside:
        return loop

    def share(length: float) -> float:
        """With the loops outside, it has a trip for each sorted tuple."""
        return min(length, (length + len(outside)) / (len(outside) + 1))

    if not loop.widths:
        trips, offered = share(loop.trips), share(loop.offered)
        return replace(loop, trips=trips, offered=offered, unrolled=False, at_most=outside)
    left, trips = share(extent), 0.0
    for width in loop.widths:
        # Lengths vary, so about half of a panel is left over, or all of a short loop.
        rest = (width - 1) / 2 * -math.expm1(-2 * left / (width - 1)) if width > 1 else 0.0
        left, trips = rest, trips + (left - rest) / width
    return replace(loop, trips=trips, offered=share(extent), at_most=outside)
