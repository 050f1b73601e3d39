"""Which parts of an assignment to compute first, into temporaries, and which to fuse.

An expression that is too large to price, or that one nest would spend far too much work on, is cut
as its best order of contraction says. Finer choices are made by pricing nests.
"""

import math
from collections.abc import Generator, Iterator

from tcompiler.errors import InvalidValue
from tcompiler.ir.expr import Access, Cast, Expr, type_of, walk
from tcompiler.ir.rewrites import Factor, Product, as_product, is_product, operands, reduces, stored
from tcompiler.planner import traffic
from tcompiler.planner.compiling import counts_compiling
from tcompiler.planner.density import FULL, Pattern
from tcompiler.planner.ordering import Tree
from tcompiler.planner.parts import (
    Part,
    computing,
    eliminations,
    separate,
    stored_cells,
    subset,
    with_any,
)
from tcompiler.planner.problem import Problem
from tcompiler.planner.routes import best_route
from tcompiler.planner.search import Found, best_nest
from tcompiler.planner.workload import Workload
from tcompiler.records import record, replace
from tcompiler.storage.statistics import count_cells

# Past these sizes, pricing each part would take too long.
_PRICED_NODES = 60
_PRICED_SUMS = 4
_SECONDS_A_CELL = 1e-10
_MARGIN = 0.85
_TINY_CELLS, _TINY_LOOPS = 2048, 8
# A nest is wasteful if its flops are this many times the rough count, and this many more.
_WASTE, _FEW_FLOPS = 8, 100_000
# Even in the best order, a nest adds up partial sums that an exact count leaves out.
_DENSE_WASTE = 1.25


def plan_nests(problem: Problem, fused: Found | None = None) -> Iterator[Found]:
    """The nests that compute `problem`. The caller enters each result in the setting at once."""
    while problem.may_factor and (cuts := _evident_cuts(problem)):
        problem, fused = (yield from _cut(problem, cuts)), None
    try:
        fused = fused or best_nest(problem)
    except InvalidValue:
        # Too many loops for one nest.
        if not (problem.may_factor and (cuts := _Outline(problem).one_cut(math.inf))):
            raise
        yield from plan_nests((yield from _cut(problem, cuts)))
        return
    repeats = problem.may_factor and _repeats_work(fused)
    if repeats and fused.best.cost.flops > _FEW_FLOPS:
        outline = _Outline(problem)
        cuts = outline.one_cut(fused.best.total) if outline.is_wasteful(fused) else None
        # The rough count knows nothing of skew, which can make the part as dear as the whole.
        if cuts and not (
            len(problem.sparse) > 1 and _first_price(problem, cuts) > fused.best.total
        ):
            yield from plan_nests((yield from _cut(problem, cuts)))
            return
    route = best_route(problem, fused)
    best, best_total, effort = None, route.total * _MARGIN, fused.nests_priced
    priceable = problem.may_factor and problem.expr.weight <= _PRICED_NODES
    parts = _parts(problem, problem.expr, repeats) if priceable else []
    parts = [part for part in parts if not problem.grows_with_rows(part.expr)]
    # Small temporaries first: they win most often, and the patience may run out.
    for part in sorted(parts, key=lambda part: _cells(problem, part)):
        if not problem.repays(best_total, effort):
            break
        found, total = _price_part(problem, part, best_total)
        effort += sum(nest.nests_priced for nest in found)
        if total < best_total:
            best, best_total = (part, found[0]), total
    if best is None:
        yield from route.nests
        return
    first, rest = separate(problem, best[0])
    yield from plan_nests(first, best[1])
    yield from plan_nests(rest)


@record
class _Cuts:
    """Subtrees of `product`, which equals `whole`, to compute in turn; with none, all of it."""

    whole: Expr
    product: Product | None = None
    root: Tree | None = None
    trees: tuple[Tree, ...] = ()


def _evident_cuts(problem: Problem) -> _Cuts | None:
    if _is_large(problem):
        return _Outline(problem).cuts()
    several = sum(map(_count_reductions, operands(problem.expr))) > 1
    return _Outline(problem).side_reduction() if several else None


def _count_reductions(expr: Expr) -> int:
    """The outermost ones."""
    return 1 if reduces(expr) else sum(map(_count_reductions, operands(expr)))


def _first_price(problem: Problem, cuts: _Cuts) -> float:
    """The price of the first nest that the cuts lead to."""
    return next(_cut(problem, cuts)).best.total


def _cut(problem: Problem, cuts: _Cuts) -> Generator[Found, None, Problem]:
    """The nests of the parts, and then the problem that is left."""
    whole, product = cuts.whole, cuts.product
    if product is None:
        first, problem = separate(problem, Part(whole, whole))
        yield from plan_nests(first)
        return problem
    members = [1 << n for n in range(len(product.factors))]
    for tree in cuts.trees:
        part = subset(whole, {n for n, bits in enumerate(members) if bits & tree.members}, product)
        assert part is not None
        first, problem = separate(problem, part)
        yield from plan_nests(first)
        whole = part.stand_in(first.destination.target)
        product = as_product(whole)
        # The temporary is the first factor. Denominators keep their places behind it.
        members = [tree.members, *(bits for bits in members if not bits & tree.members)]
    return problem


class _Outline:
    """The temporaries that the rough count of work relies on."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.byte_price = problem, problem.setting.byte_price
        self.load = Workload(problem.setting.tensors, problem.extents)
        self.room = problem.setting.machine.memory_bytes / 2

    def is_wasteful(self, fused: Found) -> bool:
        """The count is rough, except that of a product of dense tensors."""
        problem, flops = self.problem, fused.best.cost.flops
        product = as_product(problem.expr)
        plain = all(isinstance(factor.expr, Access) for factor in product.factors)
        if problem.can_be_absent or self.byte_price or not plain:
            return flops > _WASTE * self.load.work(problem.expr)
        if fused.best.draft.nest.contraction and product.dtype.kind == "c":
            # A mapping counts real operations.
            flops /= 4
        least = self.load.order(product.factors, problem.expr.free).flops
        return flops > _DENSE_WASTE * least + _FEW_FLOPS

    def cuts(self) -> _Cuts | None:
        """In one product, every sum that would gain nothing by staying in a sparse nest."""
        for cuts in self.candidates(self.problem.expr, FULL):
            if cuts.product is None:
                return cuts
            if trees := self.needed(cuts):
                return replace(cuts, trees=trees)
        return None

    def needed(self, cuts: _Cuts) -> tuple[Tree, ...]:
        """Not those whose parent's nest would be tiny with them: a step has its own cost."""
        assert cuts.root is not None
        offered, chosen = set(filter(_stands_alone, cuts.trees)), set[Tree]()
        spans: dict[Tree, frozenset[str]] = {}
        # Where loops are joined, their number is no burden.
        most_loops = math.inf if counts_compiling(self.problem) else _TINY_LOOPS
        for node in cuts.root.nodes():
            span = node.free.union(*(spans[child] for child in node.children))
            if len(span) > most_loops or self.load.cells(span) > _TINY_CELLS:
                chosen |= offered.intersection(node.children)
                inside = (c.free if c in chosen else spans[c] for c in node.children)
                span = node.free.union(*inside)
            spans[node] = span
        return tuple(tree for tree in cuts.trees if tree in chosen)

    def side_reduction(self) -> _Cuts | None:
        """The smallest of the long reductions, which would each want other formats and threads."""
        load = self.load
        found = [c.whole for c in self.candidates(self.problem.expr, FULL) if c.product is None]
        long = [x for x in found if load.work(x) > _WASTE * load.entries(x) + _FEW_FLOPS]
        return _Cuts(min(long, key=load.entries)) if long and not self.byte_price else None

    def one_cut(self, seconds: float) -> _Cuts | None:
        """The smallest temporary, unless under a memory limit it is worth more than `seconds`."""
        options: list[tuple[bool, float, _Cuts]] = []
        for cuts in self.candidates(self.problem.expr, FULL):
            if cuts.product is None:
                options.append((False, self.load.entries(cuts.whole), cuts))
            options += [
                (not _stands_alone(t), t.size, replace(cuts, trees=(t,))) for t in cuts.trees
            ]
        if not options:
            options = [(True, self.load.entries(x), _Cuts(x)) for x in self.joins()]
        _, size, best = min(options, key=lambda option: option[:2], default=(False, 0, None))
        return best if 8 * size * self.byte_price <= seconds else None

    def joins(self) -> Iterator[Expr]:
        """Parts in which sparse operands meet, whose own nests could take any order of loops."""
        load, root = self.load, self.problem.expr
        most = min(2 * load.work(root), self.room / 64)
        pending = operands(root)
        while pending:
            pending += operands(part := pending.pop())
            pattern = load.of(part)
            met = pattern.indices and not pattern.source and not isinstance(part, Access)
            small = load.entries(part) <= most and not self.problem.grows_with_rows(part)
            if met and part.free - root.free and small:
                yield part

    def packed_cells(self, expr: Expr) -> float:
        destination = computing(self.problem, expr).destination
        return stored_cells(destination) if destination.packed else math.inf

    def candidates(self, expr: Expr, mask: Pattern) -> Iterator[_Cuts]:
        """Whole inner reductions, then subtrees of products; only those that fit in memory."""
        load, most = self.load, self.room / type_of(expr).itemsize
        inner = list(load.masked_operands(expr, mask))
        for operand, needed in inner:
            alone = reduces(operand) and load.work(operand) <= 2 * load.work(operand, needed)
            if alone and (load.entries(operand) <= most or self.packed_cells(operand) <= most):
                yield _Cuts(operand)
            else:
                yield from self.candidates(operand, needed)
        if is_product(expr) and (product := as_product(expr)).indices:
            tree = load.order(product.factors, expr.free)
            count = len(product.factors)
            if mask.indices and (masked := load.order(product.factors, expr.free, mask)):
                tree = masked if 2 * masked.work < tree.work else tree
                if tree is masked and mask.source and mask.source.free == mask.indices:
                    flag = Factor(stored(mask.source, product.dtype))
                    product = replace(product, factors=(*product.factors, flag))
            everything, legal = (1 << count) - 1, (1 << len(product.factors)) - 1
            trees = [
                node
                for node in tree.nodes()
                if node.sums and node.size <= most
                if node.members & everything not in (0, everything) and node.members <= legal
            ]
            if trees:
                yield _Cuts(expr, product, tree, tuple(trees))


def _stands_alone(tree: Tree) -> bool:
    """Not if it has a dense row for each entry of one sparse operand: a nest need not store it."""
    leaves = [node for node in tree.nodes() if not node.children]
    several = sum(bool(leaf.pattern.indices) for leaf in leaves) > 1
    return not tree.pattern.indices or several or tree.size <= sum(leaf.size for leaf in leaves)


def _is_large(problem: Problem) -> bool:
    if problem.expr.weight > _PRICED_NODES:
        return True
    if len(problem.extents) <= _PRICED_SUMS:
        return False
    walked = problem.sparse[0].free if problem.sparse else frozenset()
    sums = (as_product(node).indices for node in walk(problem.expr) if is_product(node))
    return any(len(set(indices) - walked) > _PRICED_SUMS for indices in sums)


def _cells(problem: Problem, part: Part) -> float:
    return count_cells(problem.extents[index] for index in part.expr.free)


def _repeats_work(found: Found) -> bool:
    """Whether a nest has loops besides one walk of its lead operand."""
    lead = found.best.draft.choice.lead
    loops = found.best.draft.nest.loops
    return lead is None or any(not (x.whole or lead.free.issuperset(x.indices)) for x in loops)


def _price_part(problem: Problem, part: Part, limit: float) -> tuple[list[Found], float]:
    """The nests of a part and of the rest, and their price; infinite if it must exceed `limit`."""
    first, rest = separate(problem, part)
    setting, name = problem.setting, first.destination.target.name
    if not first.destination.sparse and stored_cells(first.destination) * _SECONDS_A_CELL > limit:
        return [], math.inf
    found = best_nest(first)
    result = found.best.draft.result
    size = traffic.tensor_bytes(result)
    total = best_route(first, found).total + size * setting.byte_price
    if total > limit or size > setting.machine.memory_bytes / 2:
        return [found], math.inf
    supposing = replace(setting, tensors={**setting.tensors, name: result})
    then = best_nest(rest := replace(rest, setting=supposing))
    return [found, then], total + best_route(rest, then).total


def _parts(problem: Problem, expr: Expr, contract: bool) -> list[Part]:
    found: list[Part | None] = []
    if expr is problem.expr and problem.scaled:
        found.append(with_any(expr, as_product(expr).indices))
    if is_product(expr) and contract:
        found += eliminations(expr)
        found += [with_any(expr, [i], wanted=False) for i in problem.owners if i in expr.free]
    for operand in operands(expr):
        around = expr.free.union(as_product(expr).indices)
        trivial = isinstance(operand, Access) or operand.weight <= 1 + isinstance(operand, Cast)
        if not trivial and (reduces(operand) or operand.free < around):
            found.append(Part(operand, operand))
        found += _parts(problem, operand, contract)
    return list({part.expr: part for part in found if part}.values())
