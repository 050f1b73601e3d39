"""How many elements each rank sends. For dense tensors it is exact, and for sparse a guess."""

from collections.abc import Hashable
from dataclasses import field
from typing import Any

import numpy as np

from tcompiler.native.memory import Array
from tcompiler.planner.ranks.grid import Grid
from tcompiler.planner.ranks.stages import Held, Read, Stage
from tcompiler.records import record, replace
from tcompiler.storage.statistics import count_cells


@record(eq=False)
class Touched:
    """For each rank, the only coordinates of `mode` that matter to it, in ascending order."""

    mode: int
    rows: tuple[Array, ...]
    # The ways to move these rows, which the back end keeps for as long as they last.
    routes: dict[Hashable, Any] = field(default_factory=dict, repr=False)


def is_all_gather(shares: Grid, blocks: Grid) -> bool:
    """Whether each group's box is made of its own members' shares."""
    return blocks.holds(shares) and blocks.sizes[blocks.groups[:, 0]].sum() == shares.sizes.sum()


def to_fetch(read: Read, shares: Grid | None = None, touched: Touched | None = None) -> Array:
    """For a read's blocks, from these `shares`, or from where the tensor was planned to lie."""
    blocks, shares = read.blocks, shares or read.held.grid
    if shares is None or shares.holds(blocks):
        return np.zeros(blocks.ranks)
    if touched:
        sent = _touched_pairs(shares, blocks, touched).sum(axis=1)
    elif is_all_gather(shares, blocks) and not read.held.tensor.format:
        after = np.empty(blocks.ranks, np.int64)
        after[blocks.groups] = np.roll(blocks.groups, -1, axis=1)
        sent = blocks.sizes - shares.sizes[after]
    else:
        sent = _wanted(shares, blocks) - _overlap(shares, blocks.low, blocks.high).prod(axis=1)
    return np.asarray(sent * _words_a_cell(read))


def to_gather(held: Held) -> Array:
    """For every rank to get the whole of a dense result."""
    if held.grid is None:
        return np.zeros(1)
    unmasked = replace(held, tensor=replace(held.tensor, mask=None))
    return to_fetch(Read("", unmasked, held.grid.uncut))


def to_fold(stage: Stage, touched: Touched | None = None) -> Array:
    blocks, shares = stage.result.blocks, stage.result.held.grid
    if not stage.fold:
        return np.zeros(blocks.ranks)
    if shares is None:
        sent = np.full(blocks.ranks, blocks.ranks - 1.0)
    elif touched:
        sent = _touched_pairs(shares, blocks, touched).sum(axis=0)
    else:
        sent = blocks.sizes - shares.sizes
    return np.asarray(sent * _words_a_cell(stage.result))


def _words_a_cell(read: Read) -> float:
    """A sparse entry goes with its coordinates, and an element that can be absent with a flag."""
    tensor = read.held.tensor
    if tensor.statistics:
        return (
            (len(tensor.shape) + 1) * tensor.statistics.entries / max(count_cells(tensor.shape), 1)
        )
    return 1 + (tensor.mask is not None)


def _overlap(shares: Grid, low: Array, high: Array) -> Array:
    lengths = np.minimum(shares.high, high) - np.maximum(shares.low, low)
    return np.asarray(np.maximum(lengths, 0), np.float64)


def _wanted(shares: Grid, blocks: Grid) -> Array:
    """For each share, the elements of it that all ranks' blocks hold together."""
    firsts = blocks.groups[:, 0]
    if len(firsts) == np.prod(blocks.parts):
        low, high = (np.array([cuts[end] for cuts in blocks.cuts]) for end in (0, -1))
        return np.asarray(_overlap(shares, low, high).prod(axis=1) * blocks.copies)
    each = (_overlap(shares, blocks.low[rank], blocks.high[rank]).prod(axis=1) for rank in firsts)
    return np.asarray(sum(each, np.zeros(blocks.ranks)) * blocks.copies)


def _touched_pairs(shares: Grid, blocks: Grid, touched: Touched) -> Array:
    """At [s, b], the elements of rank s's share that rank b touches in its block."""
    pairs, mode = np.empty((blocks.ranks,) * 2), touched.mode
    for rank, rows in enumerate(touched.rows):
        lengths = _overlap(shares, blocks.low[rank], blocks.high[rank])
        first, stop = (rows.searchsorted(end[:, mode]) for end in (shares.low, shares.high))
        lengths[:, mode] = stop - first
        pairs[:, rank] = lengths.prod(axis=1)
    np.fill_diagonal(pairs, 0)
    return pairs
