"""Which parts of an assignment to compute first, into temporaries, and which to fuse."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from tcompiler.ir import rewrites
from tcompiler.ir.expr import Access, Cast, Expr, Reduce, accesses, type_of
from tcompiler.ir.rewrites import Factor, Product, as_product, fresh_name, is_product
from tcompiler.planner import traffic
from tcompiler.planner.plan import Tensor
from tcompiler.planner.problem import Destination, Problem
from tcompiler.planner.search import Found, best_nest
from tcompiler.storage.statistics import count_cells

# Past these sizes, parts are chosen by their extents alone, as pricing each would take too long.
_PRICED_NODES = 60
_PRICED_SUMS = 4
_SECONDS_A_CELL = 1e-10
_MARGIN = 0.85


@dataclass(frozen=True)
class _Part:
    """`expr` can be computed first. It then joins `rest`, and they stand in place of `whole`."""

    expr: Expr
    whole: Expr
    rest: Product | None = None


def stored_size(expr: Expr, tensors: Mapping[str, Tensor]) -> float:
    """How many elements the tensors that `expr` reads hold."""
    read = [tensors[name] for name in {access.name for access in accesses(expr)}]
    return sum(t.statistics.entries if t.statistics else count_cells(t.shape) for t in read)


def temporary(problem: Problem) -> Problem:
    """`problem` with a result that only later steps read, stored in whichever way suits it."""
    varying = problem.varying_modes or ()
    cells = count_cells(problem.destination.shape[mode] for mode in varying)
    sparse = len(varying) > 1 or cells > 8 * stored_size(problem.expr, problem.setting.tensors) + 1
    return replace(problem, destination=replace(problem.destination, sparse=sparse, masked=True))


def plan_nests(problem: Problem, fused: Found | None = None) -> Iterator[Found]:
    """The nests that compute `problem`. The caller enters each result in the setting at once."""
    while problem.may_factor and (part := _part_by_extents(problem)):
        first, problem = _separate(problem, part)
        yield from plan_nests(first)
        fused = None
    fused = fused or best_nest(problem)
    best, best_total, effort = None, fused.best.total * _MARGIN, fused.nests_priced
    priceable = problem.may_factor and problem.expr.weight <= _PRICED_NODES
    parts = _parts(problem, problem.expr, _repeats_work(fused)) if priceable else []
    # Small temporaries first: they win most often, and the patience may run out.
    for part in sorted(parts, key=lambda part: _cells(problem, part)):
        if not problem.repays(best_total, effort):
            break
        found, total = _price_part(problem, part, best_total)
        effort += sum(nest.nests_priced for nest in found)
        if total < best_total:
            best, best_total = (part, found[0]), total
    if best is None:
        yield fused
        return
    first, rest = _separate(problem, best[0])
    yield from plan_nests(first, best[1])
    yield from plan_nests(rest)


def _cells(problem: Problem, part: _Part) -> float:
    return count_cells(problem.extents[index] for index in part.expr.free)


def _repeats_work(found: Found) -> bool:
    """Whether a nest has loops besides one walk of its lead operand."""
    lead = found.best.draft.choice.lead
    loops = found.best.draft.nest.loops
    return lead is None or any(not (x.whole or lead.free.issuperset(x.indices)) for x in loops)


def _price_part(problem: Problem, part: _Part, limit: float) -> tuple[list[Found], float]:
    """The nests of a part and of the rest, and their price; infinite if it must exceed `limit`."""
    first, rest = _separate(problem, part)
    setting, name = problem.setting, first.destination.target.name
    if not first.destination.sparse and _cells(problem, part) * _SECONDS_A_CELL > limit:
        return [], math.inf
    found = best_nest(first)
    result = found.best.draft.result
    size = traffic.tensor_bytes(result)
    total = found.best.total + size * setting.byte_price
    if total > limit or size > setting.machine.memory_bytes / 2:
        return [found], math.inf
    supposing = replace(setting, tensors={**setting.tensors, name: result})
    then = best_nest(replace(rest, setting=supposing))
    return [found, then], total + then.best.total


def _separate(problem: Problem, part: _Part) -> tuple[Problem, Problem]:
    """The problem of computing `part`, and what is then left."""
    results = problem.destination.target.subscripts
    # In the result's order, so that the same index is contiguous in both.
    indices = sorted(
        (index for index in problem.owners if index in part.expr.free),
        key=lambda index: results.index(index) if index in results else -1,
    )
    reserved = problem.reserved | {problem.destination.target.name}
    name = fresh_name("T'", [*problem.setting.tensors, *reserved])
    target = Access(name, tuple(indices), type_of(part.expr))
    destination = Destination(target, tuple(problem.extents[index] for index in indices))
    first = replace(problem, destination=destination, expr=part.expr, reserved=reserved)
    stand_in: Expr = target
    if part.rest:
        stand_in = replace(part.rest, factors=(Factor(target), *part.rest.factors)).expr()
    rest = rewrites.replace(problem.expr, {part.whole: stand_in})
    return temporary(first), replace(problem, expr=rest)


def _subset(expr: Expr, chosen: list[Factor]) -> _Part | None:
    """Some factors of a product, summed over the indices that no other factor has."""
    product = as_product(expr)
    others = tuple(factor for factor in product.factors if factor not in chosen)
    if not others or all(factor.divides for factor in chosen):
        return None
    inside = frozenset().union(*(factor.expr.free for factor in chosen))
    outside = frozenset().union(*(factor.expr.free for factor in others))
    summed = tuple(index for index in product.indices if index in inside - outside)
    if len(chosen) == 1 and not summed:
        return None
    left = tuple(index for index in product.indices if index not in summed)
    part = Product(summed, tuple(chosen), product.dtype).expr()
    return _Part(part, expr, Product(left, others, product.dtype))


def _eliminations(expr: Expr) -> Iterator[_Part]:
    """For each summed index, the factors that have it."""
    product = as_product(expr)
    for index in product.indices:
        if part := _subset(expr, [f for f in product.factors if index in f.expr.free]):
            yield part


def _operands(expr: Expr) -> list[Expr]:
    if is_product(expr):
        return [factor.expr for factor in as_product(expr).factors]
    return [] if isinstance(expr, Access) else list(expr.children)


def _parts(problem: Problem, expr: Expr, contract: bool) -> list[_Part]:
    parts: list[_Part] = []
    if expr is problem.expr and problem.scaled:
        product = as_product(expr)
        summed = [f for f in product.factors if not f.expr.free.isdisjoint(product.indices)]
        parts += filter(None, [_subset(expr, summed)])
    if is_product(expr) and contract:
        parts += _eliminations(expr)
        factors = as_product(expr).factors
        for index in (index for index in problem.owners if index in expr.free):
            if part := _subset(expr, [f for f in factors if index not in f.expr.free]):
                parts.append(part)
    for operand in _operands(expr):
        around = expr.free.union(as_product(expr).indices)
        trivial = not _operands(operand) or (isinstance(operand, Cast) and operand.weight == 2)
        if not trivial and (_reduces(operand) or operand.free < around):
            parts.append(_Part(operand, operand))
        parts += _parts(problem, operand, contract)
    return list({part.expr: part for part in parts}.values())


def _reduces(expr: Expr) -> bool:
    return isinstance(expr, Reduce) or (is_product(expr) and bool(as_product(expr).indices))


def _part_by_extents(problem: Problem) -> _Part | None:
    """In an expression too large to price: the smallest result of a sum that is worth keeping."""
    walked = problem.sparse[0].free if problem.sparse else frozenset()
    parts, pending = list[_Part](), [(problem.expr, problem.destination.target.free)]
    while pending:
        node, around = pending.pop()
        if len(set(as_product(node).indices) - walked) > _PRICED_SUMS:
            parts += _eliminations(node)
        if problem.expr.weight > _PRICED_NODES and _reduces(node) and node.free < around:
            parts += [_Part(node, node)] * (node is not problem.expr)
        bound = node.indices if isinstance(node, Reduce) else ()
        inside = around.union(bound, as_product(node).indices)
        pending += [(operand, inside) for operand in _operands(node)]
    tensors = problem.setting.tensors
    if problem.sparse:
        # Work on the nonzeros alone can be far less than any dense temporary.
        parts = [part for part in parts if _cells(problem, part) <= stored_size(part.expr, tensors)]
    return min(parts, key=lambda part: _cells(problem, part), default=None)
