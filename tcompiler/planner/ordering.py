"""The order in which to contract a product, as a tree of pairs.

Greedy orders come first. If the best of them leaves much to gain, dynamic programming over subsets
finds the best order of a few operands, and of each small window of a larger tree. A dense product
never takes more flops than in opt_einsum's order: either all orders are searched, or that one is
among those that are improved.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence

from tcompiler.forking import no_fork
from tcompiler.planner.density import FULL, Densities, Pattern, intersection
from tcompiler.records import record

# The most operands whose subsets are all searched, and the window in a larger tree.
_EXACT, _WINDOW = 10, 7
# So few dense operands are searched in full, whatever there is to gain.
_ALWAYS_EXACT = 8
# Weighing one pair takes about as long as this many flops of a kernel.
_FLOPS_A_PAIR = 40_000
_MOST_PAIRS = 400_000
_MOST_RESTARTS = 12
# Different starts that end level with the best suggest that none is better.
_MOST_DRAWS = 2


@record(eq=False)
class Tree:
    """The product of some operands, summed over the indices that nothing else has.

    `members` has a bit for each operand. In the whole subtree, `work` counts the terms, and
    `flops` their multiplications and additions.
    """

    members: int
    free: frozenset[str]
    pattern: Pattern
    size: float
    work: float = 0.0
    flops: float = 0.0
    children: tuple["Tree", ...] = ()
    sums: bool = False

    def nodes(self) -> Iterator["Tree"]:
        """Children before their parents."""
        found, pending = [], [self]
        while pending:
            found.append(pending.pop())
            pending += found[-1].children
        return reversed(found)


Operand = tuple[frozenset[str], Pattern]


def best_order(operands: Sequence[Operand], kept: frozenset[str], densities: Densities) -> Tree:
    """How to multiply `operands` and sum over all their indices but `kept`."""
    return _Search(operands, kept, densities).run()


class _Search:
    def __init__(self, operands: Sequence[Operand], kept: frozenset[str], sizes: Densities) -> None:
        self.operands, self.kept, self.sizes, self.pairs = operands, kept, sizes, 0
        # Windows, by their pieces, with the fewest flops that joining those takes.
        self.settled: dict[frozenset[int], float] = {}
        self.users = dict.fromkeys(kept, 1 << len(operands))
        for n, (indices, _) in enumerate(operands):
            for index in indices:
                self.users[index] = self.users.get(index, 0) | 1 << n
        self.leaves = []
        for n, (indices, pattern) in enumerate(operands):
            leaf = Tree(1 << n, indices, pattern, sizes.cells(indices) * pattern.density)
            summed = self.joined(leaf)
            self.leaves.append(summed if summed.sums else leaf)

    def run(self) -> Tree:
        best = self.greedy(lambda pair, inputs, step: step + pair)
        if len(self.leaves) < 3:
            return best
        # No order can avoid reading the operands and writing the result.
        least = 2 * (best.size + sum(leaf.size + leaf.work for leaf in self.leaves))
        if any(pattern.indices for _, pattern in self.operands):
            return self.restarted(best, least)
        if len(self.leaves) <= _ALWAYS_EXACT:
            return self.reordered(best, _ALWAYS_EXACT)
        return self.restarted(min(best, self.as_opt_einsum(), key=_flops), least)

    def as_opt_einsum(self) -> Tree:
        with no_fork():
            from opt_einsum.paths import auto

        trees = list(self.leaves)
        extents = {index: self.sizes.extents[index] for index in self.users}
        for places in auto([indices for indices, _ in self.operands], self.kept, extents):
            trees.append(self.joined(*(trees.pop(n) for n in sorted(places, reverse=True))))
        return trees[0]

    def restarted(self, best: Tree, least: float) -> Tree:
        """`best`, or a better order, for as long as looking for one repays."""
        if len(self.leaves) > _EXACT and self.repays(best.flops - least):
            best = self.improved(best, _WINDOW, least)
        scores, draws = self.scores(), 0
        for score in itertools.islice(scores, 1 if len(self.leaves) <= _EXACT else _MOST_RESTARTS):
            if best.flops <= least:
                return best
            rival = self.greedy(score)
            if len(self.leaves) > _EXACT and self.repays(min(best.flops, rival.flops) - least):
                rival = self.improved(rival, _WINDOW, least)
            draws += math.isclose(rival.flops, best.flops, rel_tol=0.01)
            best = min(best, rival, key=_flops)
            if draws == _MOST_DRAWS:
                break
            if not self.repays(best.flops - least):
                return best
        return self.reordered(best, _EXACT) if best.flops > 2 * least else best

    def repays(self, gain: float) -> bool:
        return self.pairs < min(gain / _FLOPS_A_PAIR, _MOST_PAIRS)

    def scores(self) -> Iterator[Callable[[float, float, float], float]]:
        """Ways to rank a pair by its size, its inputs' sizes and its work; later ones are noisy."""
        yield lambda pair, inputs, step: pair - inputs
        yield lambda pair, inputs, step: pair / (inputs + 1)
        noise = random.Random(0)
        while True:
            yield lambda pair, inputs, step: math.log((pair + 1) / (inputs + 1)) + noise.random()

    def joined(self, *children: Tree) -> Tree:
        self.pairs += 1
        members, work, flops, pattern, spanned = 0, 0.0, 0.0, FULL, frozenset[str]()
        for child in children:
            members, spanned = members | child.members, spanned | child.free
            work, flops = work + child.work, flops + child.flops
            pattern = intersection(pattern, child.pattern)
        free = self.still_needed(spanned, members)
        cells, kept = self.sizes.cells(spanned), self.sizes.cells(free)
        terms = cells * pattern.density
        flops += terms * (len(children) - 1 + (kept < cells))
        pattern = self.sizes.projected(pattern, free)
        size, sums = kept * pattern.density, len(free) < len(spanned)
        return Tree(members, free, pattern, size, work + terms, flops, children, sums)

    def still_needed(self, indices: frozenset[str], members: int) -> frozenset[str]:
        return frozenset([index for index in indices if self.users[index] & ~members])

    def greedy(self, score: Callable[[float, float, float], float]) -> Tree:
        """Join the best pair that shares an index, again and again; then the rest, small first."""
        live: dict[int, Tree] = {}
        offers: list[tuple[float, int, Tree]] = []

        def enter(new: Tree) -> None:
            for old in live.values():
                if not old.free.isdisjoint(new.free):
                    pair = self.joined(old, new)
                    rank = score(pair.size, old.size + new.size, pair.work - old.work - new.work)
                    heapq.heappush(offers, (rank, self.pairs, pair))
            live[new.members] = new

        # Operands over the same indices are best joined at once, and would make many offers.
        alike: dict[frozenset[str], Tree] = {}
        for leaf in self.leaves:
            alike[leaf.free] = self.joined(alike[leaf.free], leaf) if leaf.free in alike else leaf
        for leaf in alike.values():
            enter(leaf)
        while offers:
            pair = heapq.heappop(offers)[2]
            if all(child.members in live for child in pair.children):
                for child in pair.children:
                    del live[child.members]
                enter(pair)
        tree, *rest = sorted(live.values(), key=lambda tree: tree.size)
        for other in rest:
            tree = self.joined(tree, other)
        return tree

    def improved(self, tree: Tree, window: int, least: float) -> Tree:
        """`tree` after passes that reorder the window under each node that has much of the work."""

        def visit(node: Tree, total: float) -> Tree:
            if len(node.children) < 2 or node.flops < total / 100:
                return node
            node = self.joined(*(visit(child, total) for child in node.children))
            heavy = max(map(_own_flops, (node, *node.children))) > total / 100
            return self.reordered(node, window) if heavy and self.repays(total - least) else node

        while (better := visit(tree, tree.flops)).flops < 0.9 * tree.flops:
            tree = better
        return min(tree, better, key=_flops)

    def reordered(self, tree: Tree, window: int) -> Tree:
        """The best order of up to `window` subtrees that make up `tree`."""
        pieces = [tree]
        while len(pieces) < window and (pairs := [p for p in pieces if len(p.children) == 2]):
            pieces.remove(dearest := max(pairs, key=_own_flops))
            pieces += dearest.children
        key, below = frozenset(p.members for p in pieces), sum(p.flops for p in pieces)
        if tree.flops - below <= self.settled.get(key, -1.0):
            return tree
        best = {1 << n: piece for n, piece in enumerate(pieces)}
        cells, everything = self.sizes.cells, (1 << len(pieces)) - 1
        for subset in range(3, everything + 1):
            limit, found, left, kept = tree.flops, None, (subset - 1) & subset, None
            while left > subset ^ left:
                a, b = best.get(left), best.get(subset ^ left)
                if a and b and (flops := a.flops + b.flops) < limit:
                    spanned = cells(indices := a.free | b.free)
                    kept = kept or cells(self.still_needed(indices, a.members | b.members))
                    terms = spanned * intersection(a.pattern, b.pattern).density
                    if (flops := flops + terms * (1 + (kept < spanned))) < limit:
                        limit, found = flops, (a, b)
                left = (left - 1) & subset
            if found:
                best[subset] = self.joined(*found)
        self.pairs += 3 ** len(pieces) // 16
        tree = best.get(everything, tree)
        self.settled[key] = tree.flops - below
        return tree


def _flops(tree: Tree) -> float:
    return tree.flops


def _own_flops(tree: Tree) -> float:
    return tree.flops - sum(child.flops for child in tree.children)
