"""The order in which to contract a product, as a tree of pairs.

Greedy orders come first. If the best of them leaves much to gain, dynamic programming over subsets
finds the best order of a few operands, and of each small window of a larger tree.
"""

import heapq
import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tcompiler.planner.density import FULL, Densities, Pattern, intersection

# The most operands whose subsets are all searched, and the window in a larger tree.
_EXACT, _WINDOW = 10, 7
# Weighing one pair takes about as long as this many operations of a kernel.
_OPERATIONS_A_PAIR = 20_000
_MOST_PAIRS = 400_000
_MOST_RESTARTS = 12


@dataclass(frozen=True, slots=True, eq=False)
class Tree:
    """The product of some operands, summed over the indices that nothing else has.

    `members` has a bit for each operand. `work` counts the operations of the whole subtree.
    """

    members: int
    free: frozenset[str]
    pattern: Pattern
    size: float
    work: float = 0.0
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
        self.sizes, self.pairs = sizes, 0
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
        least = best.size + sum(leaf.size + leaf.work for leaf in self.leaves)
        scores = self.scores()
        for score in itertools.islice(scores, 1 if len(self.leaves) <= _EXACT else _MOST_RESTARTS):
            if best.work <= least:
                return best
            rival = self.greedy(score)
            if len(self.leaves) > _EXACT and self.repays(min(best.work, rival.work) - least):
                rival = self.improved(rival, _WINDOW, least)
            best = min(best, rival, key=lambda tree: tree.work)
            if not self.repays(best.work - least):
                return best
        return self.reordered(best, _EXACT) if best.work > 2 * least else best

    def repays(self, gain: float) -> bool:
        return self.pairs < min(gain / _OPERATIONS_A_PAIR, _MOST_PAIRS)

    def scores(self) -> Iterator[Callable[[float, float, float], float]]:
        """Ways to rank a pair by its size, its inputs' sizes and its work; later ones are noisy."""
        yield lambda pair, inputs, step: pair - inputs
        yield lambda pair, inputs, step: pair / (inputs + 1)
        noise = random.Random(0)
        while True:
            yield lambda pair, inputs, step: math.log((pair + 1) / (inputs + 1)) + noise.random()

    def joined(self, *children: Tree) -> Tree:
        self.pairs += 1
        members, work, pattern, spanned = 0, 0.0, FULL, frozenset[str]()
        for child in children:
            members, work, spanned = (
                members | child.members,
                work + child.work,
                spanned | child.free,
            )
            pattern = intersection(pattern, child.pattern)
        work += self.sizes.cells(spanned) * pattern.density
        free = frozenset([index for index in spanned if self.users[index] & ~members])
        pattern = self.sizes.projected(pattern, free)
        size = self.sizes.cells(free) * pattern.density
        return Tree(members, free, pattern, size, work, children, len(free) < len(spanned))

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
            if len(node.children) < 2 or node.work < total / 100:
                return node
            node = self.joined(*(visit(child, total) for child in node.children))
            heavy = max(map(_own_work, (node, *node.children))) > total / 100
            return self.reordered(node, window) if heavy and self.repays(total - least) else node

        while (better := visit(tree, tree.work)).work < 0.9 * tree.work:
            tree = better
        return min(tree, better, key=lambda tree: tree.work)

    def reordered(self, tree: Tree, window: int) -> Tree:
        """The best order of up to `window` subtrees that make up `tree`."""
        pieces = [tree]
        while len(pieces) < window and (pairs := [p for p in pieces if len(p.children) == 2]):
            pieces.remove(dearest := max(pairs, key=_own_work))
            pieces += dearest.children
        best = {1 << n: piece for n, piece in enumerate(pieces)}
        cells, everything = self.sizes.cells, (1 << len(pieces)) - 1
        for subset in range(3, everything + 1):
            limit, found, left = tree.work, None, (subset - 1) & subset
            while left > subset ^ left:
                a, b = best.get(left), best.get(subset ^ left)
                if a and b and a.work + b.work < limit:
                    step = cells(a.free | b.free) * intersection(a.pattern, b.pattern).density
                    if a.work + b.work + step < limit:
                        limit, found = a.work + b.work + step, (a, b)
                left = (left - 1) & subset
            if found:
                best[subset] = self.joined(*found)
        self.pairs += 3 ** len(pieces) // 16
        return best.get(everything, tree)


def _own_work(tree: Tree) -> float:
    return tree.work - sum(child.work for child in tree.children)
