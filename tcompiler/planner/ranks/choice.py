"""The processor grid of one statement: the one that moves the fewest words."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tcompiler.ir.expr import Access
from tcompiler.native.memory import Array
from tcompiler.planner.ranks.balance import arrangements, balanced_grid
from tcompiler.planner.ranks.grid import Grid
from tcompiler.planner.ranks.stages import Held
from tcompiler.records import record
from tcompiler.storage.statistics import count_cells

# In words sent: reading an element, which makes repeated work count; and sorting a sparse entry.
_READ, _SORTED = 0.05, 10.0
# The calls that share the move of a tensor that lasts.
_CALLS = 30
# Grids that cost this much more than the best are tried too, if it leaves nonzeros unbalanced.
_WORTH_BALANCING = 1.5

# The parts of a grid that the user gave: by index, or in order.
Parts = Mapping[str, int] | tuple[int, ...]


@record
class Use:
    """A tensor as one statement reads or writes it."""

    access: Access
    held: Held

    @property
    def entries(self) -> float:
        tensor = self.held.tensor
        return tensor.statistics.entries if tensor.statistics else count_cells(tensor.stored_shape)

    @property
    def words_each(self) -> int:
        return len(self.held.tensor.shape) + 1 if self.held.tensor.format else 1


@record
class Chosen:
    indices: tuple[str, ...]
    grid: Grid
    cost: float


def largest(reads: Sequence[Use]) -> Use | None:
    """The operand that the grid is laid out by. Sparse ones come first."""
    return max(reads, key=lambda u: (bool(u.held.tensor.format), u.entries), default=None)


def best_grid(
    cuttable: Sequence[str],
    extents: Mapping[str, int],
    reads: Sequence[Use],
    result: Use,
    ranks: int,
    given: Parts | None,
) -> Chosen:
    """Over the `cuttable` indices: an operand's own grid, or a new one."""
    lead = largest(reads)
    leading = [s for s in (lead.access.subscripts if lead else ()) if s in cuttable]
    indices = tuple(dict.fromkeys([*map(str, leading), *cuttable]))
    if not indices or ranks == 1:
        return Chosen((), Grid.whole((), ranks), sum(use.entries * use.words_each for use in reads))
    prices = _Prices(indices, extents, reads, result)
    forced = forced_parts(given, indices, lead)
    preferred = sorted(indices, key=lambda index: (index not in leading, -extents[index]))
    axes = [*map(indices.index, preferred)]
    choices = arrangements(ranks, axes) if forced is None else np.array([forced])
    costs = prices.of(choices)
    order = np.argsort(costs.astype(np.float32), kind="stable")
    best: tuple[float, Grid | None] = float(costs[order[0]] + prices.of_moves(None, ranks)), None
    for use, grid in ((use, own) for use in reads if (own := prices.inherited(use))):
        staying = use if use is lead and use.held.tensor.format and use.held.lasting else None
        cost = float(prices.of(np.array([grid.parts]), staying)[0] + prices.of_moves(grid, ranks))
        if forced in (None, grid.parts) and cost <= best[0]:
            best = cost, grid
    if best[1]:
        return Chosen(indices, best[1], best[0])
    sample = zip(lead.access.subscripts, lead.held.sample, strict=False) if lead else ()
    columns = {indices.index(str(s)): column for s, column in sample if s in indices}
    near = order[costs[order] <= costs[order[0]] * _WORTH_BALANCING]
    grid = balanced_grid([extents[index] for index in indices], choices[near], columns)
    return Chosen(indices, grid, best[0])


def forced_parts(
    given: Parts | None, indices: tuple[str, ...], lead: Use | None
) -> tuple[int, ...] | None:
    """The user's grid along these indices, if it is one for this statement."""
    if isinstance(given, tuple):
        modes = lead.access.subscripts if lead else ()
        names = [*map(str, modes if len(modes) == len(given) else indices)]
        if len(set(names)) != len(given):
            return None
        given = dict(zip(names, given, strict=False))
    if given is None or any(parts > 1 and index not in indices for index, parts in given.items()):
        return None
    return tuple(given.get(index, 1) for index in indices)


@record
class _Prices:
    indices: tuple[str, ...]
    extents: Mapping[str, int]
    reads: Sequence[Use]
    result: Use

    def axes(self, use: Use) -> list[int]:
        return [self.indices.index(str(s)) for s in use.access.subscripts if s in self.indices]

    def of(self, parts: Array, staying: Use | None = None) -> Array:
        """The words that a rank sends for each arrangement, once operands lie as it suits.

        Beside a sparse operand that is `staying` in place, only the rows that it touches move.
        """
        extents = np.array([self.extents[index] for index in self.indices], np.float64)
        longest, mean = np.ceil(extents / parts) / extents, np.maximum(1 / parts, 1 / extents)
        total = np.zeros(len(parts))
        for use in (*self.reads, self.result):
            axes, words = self.axes(use), use.entries * use.words_each
            copies = parts.prod(axis=1) / parts[:, sorted(set(axes))].prod(axis=1)
            sorting = _SORTED if use.held.tensor.format else 1.0
            if use is self.result or use.held.grid or use.held.yet:
                block = longest[:, axes].prod(axis=1)
                if staying and (met := [a for a in axes if a in self.axes(staying)]):
                    rows = extents[met[0]] * longest[:, met[0]]
                    block *= -np.expm1(-staying.entries / parts.prod(axis=1) / rows)
                total += words * sorting * block * (1 - 1 / copies)
            total += words * _READ * mean[:, axes].prod(axis=1)
        return total

    def of_moves(self, grid: Grid | None, ranks: int) -> float:
        """For the operands that lie otherwise than this grid, or a new one, wants them."""
        total = 0.0
        for use in self.reads:
            if (have := use.held.grid) and not (
                grid and blocks_of(use, grid, self.indices).holds(have)
            ):
                share = use.entries * use.words_each / ranks / (_CALLS if use.held.lasting else 1)
                total += share * (_SORTED if use.held.tensor.format else 1)
        return total

    def inherited(self, use: Use) -> Grid | None:
        """The grid that leaves this operand where it is."""
        have, subscripts = use.held.grid, use.access.subscripts
        if have is None or use.held.tensor.packed:
            return None
        modes = {s: mode for mode, s in enumerate(subscripts) if have.parts[mode] > 1}
        if math.prod(have.parts[m] for s, m in modes.items() if s in self.indices) < have.ranks:
            return None
        return have.along([modes.get(i, (0, self.extents[i])) for i in self.indices])


def selection(use: Use, indices: Sequence[str]) -> tuple[int | tuple[int, int], ...]:
    """For each axis of a tensor's array, the axis of the grid that cuts it, or else a range."""
    tensor = use.held.tensor
    if tensor.packed:
        return tuple((0, extent) for extent in tensor.stored_shape)
    return tuple(
        (s, s + 1) if isinstance(s, int) else indices.index(s) if s in indices else (0, extent)
        for s, extent in zip(use.access.subscripts, tensor.shape, strict=True)
    )


def blocks_of(use: Use, grid: Grid, indices: Sequence[str]) -> Grid:
    return grid.along(selection(use, indices))
