"""The tensor times every factor but one, for each mode in turn, sharing partial products."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from tcompiler.algorithms.fitting.blocks import is_sparse
from tcompiler.algorithms.tucker.programs import (
    Modes,
    Programs,
    contraction,
    named,
    subscripts,
    times_factors,
)
from tcompiler.algorithms.tucker.unfolding import Unfolding
from tcompiler.kernel.ranks import MPI
from tcompiler.kernel.spec import Spec

# The groups of modes that are contracted, one after another, to give one mode's product.
Path: TypeAlias = tuple[Modes, ...]
# A path for each update, over as many sweeps as it takes to repeat.
Schedule: TypeAlias = tuple[Path, ...]
# Of contracting a group of modes, once some others are done.
Price: TypeAlias = Callable[[frozenset[int], Modes], float]

# With fewer multiply-adds in a pass, asking the planner takes longer than a better choice saves.
_WORTH_PRICING = 5e7
# Sharing across sweeps needs more plans, and so a pass of this size and a gain of this much.
_WORTH_ROLLING, _MARGIN = 2e6, 0.95
_MOST_CUTS = 3
# A sparse tensor's product is formed if it has no more cells than this, or, if it has several whole
# modes, than so many for each entry.
_MOST_CELLS, _CELLS_AN_ENTRY = 1 << 27, 8


class Products:
    """What it holds is only remembered: each product is the same to the bit after `forget`."""

    def __init__(self, run: Programs, tensor: Any, ranks: Mapping[int, int]) -> None:
        self.run, self.tensor, self.ranks = run, tensor, ranks
        self.modes = tuple(ranks)
        self.schedule = (
            ()
            if is_sparse(tensor)
            else _schedule(run, tensor.shape, tensor.dtype, (*ranks.items(),))
        )
        self._held: list[tuple[Modes, Any]] = []

    def forget(self) -> None:
        self._held = []

    def without(self, mode: int, sweep: int, factors: Mapping[int, Any]) -> Unfolding:
        """The unfolded product, for the update of `mode` in that sweep."""
        if not self.schedule:
            return self._of_sparse(mode, {n: factors[n] for n in self.modes if n != mode})
        update = sweep * len(self.modes) + self.modes.index(mode)
        path = self.schedule[update % len(self.schedule)]
        held = self._held
        del held[_shared([group for group, _ in held], path) :]
        for group in path[len(held) :]:
            source = held[-1][1] if held else self.tensor
            held.append((group, self.run.contracted(source, {n: factors[n] for n in group})))
        return Unfolding(self.run, held.pop()[1] if held else self.tensor, (mode,))

    def _of_sparse(self, mode: int, others: Mapping[int, Any]) -> Unfolding:
        """One nest, which shares products among the entries of a fibre and stores none."""
        X, is_partial = self.tensor, len(self.modes) < self.tensor.ndim
        most = _CELLS_AN_ENTRY * X.nnz if is_partial else _MOST_CELLS
        if not others or math.prod(_reduced(X.shape, self.ranks, others)) > most:
            return Unfolding(self.run, X, (mode,), others)
        # With this mode first, each slice adds to one run of memory.
        indices = subscripts(X.ndim, others).split(",")
        result = ",".join([indices.pop(mode), *indices])
        source = f"Y[{result}] = X[{subscripts(X.ndim)}]{times_factors(others)}"
        return Unfolding(self.run, self.run(source, X=X, **named(others)), (0,), home=mode)


def _reduced(shape: Modes, ranks: Mapping[int, int], modes: Any) -> Modes:
    return tuple(ranks[n] if n in modes else extent for n, extent in enumerate(shape))


def _shared(held: Any, path: Path) -> int:
    """How many leading groups are the same. None of those has the mode that was just updated."""
    count = min(len(held), len(path))
    while count and (*held[:count],) != path[:count]:
        count -= 1
    return count


@functools.lru_cache(maxsize=64)
def _schedule(
    run: Programs, shape: Modes, dtype: Any, ranked: tuple[tuple[int, int], ...]
) -> Schedule:
    ranks, modes = dict(ranked), tuple(mode for mode, _ in ranked)
    apart = tuple(_groups(set(modes) - {mode}) for mode in modes)
    if len(modes) < 3:
        return apart

    def counted(done: frozenset[int], group: Modes) -> float:
        order = sorted(group, key=lambda n: 1 / shape[n] - 1 / ranks[n])
        sizes = (_reduced(shape, ranks, done.union(order[:n])) for n in range(len(order)))
        return sum(math.prod(size) * ranks[n] for size, n in zip(sizes, order, strict=True))

    @functools.cache
    def priced(done: frozenset[int], group: Modes) -> float:
        factors = {n: Spec((shape[n], ranks[n]), dtype) for n in group}
        X = Spec(_reduced(shape, ranks, done), dtype)
        return run.seconds(contraction(len(shape), group), X=X, **named(factors))

    trees = [tuple(_tree(modes, cut)) for cut in range(1, len(modes))]
    trees = sorted(trees, key=lambda tree: _price(tree, counted))[:_MOST_CUTS]
    work = math.prod(shape) * min(ranks.values())
    # Ranks must all choose alike, whatever their machines.
    price: Price = counted if work < _WORTH_PRICING or isinstance(run.target, MPI) else priced
    best = min(*trees, apart, key=lambda schedule: _price(schedule, price))
    rolling = tuple(_rolling(modes))
    rolls = work > _WORTH_ROLLING and _price(rolling, price) < _MARGIN * _price(best, price)
    return rolling if rolls else best


def _groups(modes: Any) -> Path:
    return (tuple(sorted(modes)),) if modes else ()


def _tree(modes: Modes, cut: int = 0) -> Iterator[Path]:
    """Each part of the modes is updated from the product with the other part's factors."""
    if len(modes) == 1:
        yield ()
        return
    cut = cut or len(modes) // 2
    for part, other in ((modes[:cut], modes[cut:]), (modes[cut:], modes[:cut])):
        yield from (_groups(other) + path for path in _tree(part))


def _rolling(modes: Modes) -> Iterator[Path]:
    """The product with the newest factor serves all other modes, on into the next sweep."""
    for newest in reversed(range(len(modes))):
        others = modes[newest + 1 :] + modes[:newest]
        yield from (((modes[newest],), *path) for path in _tree(others))


def _price(schedule: Schedule, price: Price) -> float:
    """Of an average update."""
    total = 0.0
    for before, path in zip(((), *schedule), schedule, strict=False):
        for depth in range(_shared(before[:-1], path), len(path)):
            total += price(frozenset[int]().union(*path[:depth]), path[depth])
    return total / len(schedule)
