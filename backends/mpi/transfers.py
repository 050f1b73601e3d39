"""A stage's communication on one rank: getting its blocks, and folding its part of the result."""

import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from tcompiler.backends.mpi import sparse
from tcompiler.backends.mpi.dense import Fetch, Fold, route
from tcompiler.backends.mpi.tensor import Share, Shares
from tcompiler.backends.mpi.world import World
from tcompiler.native.memory import Array
from tcompiler.planner.ranks import words
from tcompiler.planner.ranks.grid import Box, Grid
from tcompiler.planner.ranks.stages import Read, Stage
from tcompiler.planner.ranks.words import Touched
from tcompiler.storage.copies import Borrowed, Copies
from tcompiler.storage.layout import Layout

# Rows are picked out if fewer than this share of them is touched, and the tensor is much used.
_WORTH_PICKING, _USES = 0.75, 3
_KEPT_BLOCKS = 2

_blocks_of_whole: weakref.WeakKeyDictionary[Copies, dict[Hashable, Copies]] = (
    weakref.WeakKeyDictionary()
)


def touched_rows(stage: Stage, read: Read, values: Mapping[str, Any]) -> Touched | None:
    """The rows of a dense tensor that each rank needs or adds to, if moving only those pays."""
    if not (stage.lead and read.rows and read.held.grid) or read.held.tensor.format:
        return None
    lead = values.get(stage.reads[stage.lead].source)
    if not isinstance(lead, Shares) or not (lead.held.lasting or lead.uses >= _USES):
        return None
    at_home = route(Fetch, lead.world, read.held.grid, read.blocks).at_home
    if at_home or lead.grid.key != stage.reads[stage.lead].blocks.key:
        return None
    touched = lead.touched(*read.rows)
    spans = read.blocks.high[:, touched.mode] - read.blocks.low[:, touched.mode]
    return touched if sum(map(len, touched.rows)) < _WORTH_PICKING * spans.sum() else None


def nearest(value: Shares, blocks: Grid) -> tuple[Grid, Share]:
    """The placing of a tensor that these blocks are best made from."""
    for grid, share in value.placings():
        if isinstance(share, Copies):
            if grid.key == blocks.key:
                return grid, share
        elif route(Fetch, value.world, grid, blocks).within_groups:
            return grid, share
    return value.grid, value.share


def predicted_words(stage: Stage, values: Mapping[str, Any]) -> dict[str | None, Array]:
    """What each rank would send for each read, and under None for the result. It is collective."""
    found: dict[str | None, Array] = {}
    for name, read in stage.reads.items():
        value, touched = values.get(read.source), touched_rows(stage, read, values)
        grid, share = nearest(value, read.blocks) if isinstance(value, Shares) else (None, None)
        if not isinstance(share, Copies):
            found[name] = words.to_fetch(read, grid, touched)
        elif grid and grid.key == read.blocks.key:
            found[name] = np.zeros(read.blocks.ranks)
        else:
            assert isinstance(value, Shares)
            counts = sparse.entries_for(value.entries()[:-1], read.blocks)
            sent = int(counts.sum() - counts[value.world.rank]) * (len(share.shape) + 1)
            found[name] = np.array(value.world.everyones(sent), np.float64)
    return found | {None: words.to_fold(stage, touched_rows(stage, stage.result, values))}


class Transfers:
    """A plain value is an array, or a sparse tensor's `Copies`, that every rank has whole."""

    def __init__(self, world: World, stage: Stage, threads: int) -> None:
        self._world, self._stage, self._threads = world, stage, threads

    def fetched(self, name: str, values: Mapping[str, Any]) -> tuple[Share, Array | None]:
        """This rank's block of one of the stage's reads, and its flags."""
        read = self._stage.reads[name]
        value, box = values[read.source], read.blocks.box(self._world.rank)
        if isinstance(value, Copies):
            return self._cut_out(value, box), None
        if not isinstance(value, Shares):
            array, flags = value if isinstance(value, tuple) else (value, None)
            return array[*box, ...], flags
        grid, share = nearest(value, read.blocks)
        if isinstance(share, Copies):
            if grid.key != read.blocks.key:
                moved = sparse.sent_to_blocks(
                    self._world, value.entries(), read.blocks, self._threads
                )
                value.keep(read.blocks, share := Copies(moved))
            return share, None
        touched = touched_rows(self._stage, read, values)
        fetch = route(Fetch, self._world, grid, read.blocks, touched)
        block = fetch(share)
        if value.flags is not None:
            return block, fetch(value.flags)
        shape, shares = read.held.tensor.stored_shape, read.blocks.shares
        moved_far = not (fetch.within_groups or touched)
        if moved_far and value.held.lasting and read.blocks.tiles(shape):
            value.keep(shares, route(Fold, self._world, read.blocks, shares)(block, None))
        return block, None

    def folded(self, part: Array | Layout, flags: Array | None, values: Mapping[str, Any]) -> Any:
        """The stage's result from each rank's part of it. A scalar is plain, with its flag."""
        stage, result = self._stage, self._stage.result
        shares = result.held.grid or result.blocks
        if isinstance(part, Layout):
            return Shares(self._world, result.held, Copies(self._sparse_share(part, shares)))
        touched = touched_rows(stage, result, values)
        fold = route(Fold, self._world, result.blocks, shares, touched)
        share = fold(part, stage.fold)
        if flags is not None:
            flags = fold(flags, stage.fold and "sum")
        if result.held.grid:
            return Shares(self._world, result.held, share, flags)
        if not stage.fold and any(read.held.tensor.shape for read in stage.reads.values()):
            # Ranks with different threads round differently, and must not part ways over it.
            share = self._world.broadcast(share)
        return share if flags is None else (share, flags)

    def _sparse_share(self, part: Layout, shares: Grid) -> Layout:
        blocks, rank = self._stage.result.blocks, self._world.rank
        if blocks.copies == 1:
            return part
        if not self._stage.fold:
            return sparse.cut_out(part, shares.box(rank), self._threads)
        assert self._stage.fold == "sum"
        arrays = sparse.entries_at(part, blocks.low[rank].tolist(), self._stage.step.shape)
        return sparse.sent_to_blocks(self._world, arrays, shares, self._threads)

    def _cut_out(self, whole: Copies, box: Box) -> Copies:
        spans = tuple((span.start, span.stop) for span in box)
        if spans == tuple((0, extent) for extent in whole.shape):
            return whole
        kept = {} if isinstance(whole, Borrowed) else _blocks_of_whole.setdefault(whole, {})
        if spans not in kept:
            if len(kept) == _KEPT_BLOCKS:
                del kept[next(iter(kept))]
            kept[spans] = Copies(sparse.cut_out(whole.primary, box, self._threads))
        return kept[spans]
