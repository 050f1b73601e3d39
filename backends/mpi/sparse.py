"""Moving the entries of a sparse tensor between ranks."""

from collections.abc import Sequence

import numpy as np

from tcompiler.backends.mpi.world import World
from tcompiler.native.memory import Array, require
from tcompiler.planner.ranks.grid import Box, Grid
from tcompiler.storage.convert import assemble, check_count
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.formats import coo
from tcompiler.storage.layout import Layout


def entries_at(layout: Layout, corner: Sequence[int], shape: Sequence[int]) -> list[Array]:
    """The coordinates in a tensor of `shape`, and then the values, of a block that starts there."""
    columns, values = layout.entries()
    kinds = map(coordinate_type, shape)
    moved = zip(columns, kinds, corner, strict=True)
    return [
        *(
            c.astype(kind, copy=False) + kind.type(at) if at else c.astype(kind, copy=False)
            for c, kind, at in moved
        ),
        values,
    ]


def block_of(arrays: list[Array], box: Box, threads: int) -> Layout:
    """Entries that lie in `box`, counted from its corner, with repeats summed. Empties `arrays`."""
    shape = tuple(span.stop - span.start for span in box)
    for mode, (span, extent) in enumerate(zip(box, shape, strict=True)):
        arrays[mode] = (arrays[mode] - span.start).astype(coordinate_type(extent), copy=False)
    return assemble(arrays, shape, coo(range(len(shape))), threads)


def cut_out(layout: Layout, box: Box, threads: int) -> Layout:
    columns, values = layout.entries()
    inside = np.ones(len(values), bool)
    for column, span, extent in zip(columns, box, layout.shape, strict=True):
        if span.stop - span.start < extent:
            inside &= (span.start <= column) & (column < span.stop)
    return block_of([array[inside] for array in (*columns, values)], box, threads)


def destinations(columns: Sequence[Array], blocks: Grid) -> tuple[Array, Array]:
    """For each entry, the number of the group whose box it is in; and each rank's group.

    An entry that is in none gets the number after the last.
    """
    groups, count = blocks.groups, len(columns[0])
    of_ranks = np.empty(blocks.ranks, np.int64)
    of_ranks[groups] = np.arange(len(groups))[:, None]
    # Groups are in the order of their cells, so each mode narrows a range of them.
    known, found = np.zeros(len(groups), np.int64), np.zeros(count, np.int64)
    inside = np.ones(count, bool)
    for cuts, cells, column in zip(blocks.cuts, blocks.cells[groups[:, 0]].T, columns, strict=True):
        if cuts[0] or (count and column.max() >= cuts[-1]):
            inside &= (cuts[0] <= column) & (column < cuts[-1])
        if len(cuts) > 2:
            labels, known = np.unique(known * len(cuts) + cells, return_inverse=True)
            table = np.full((int(labels[-1]) // len(cuts) + 1) * len(cuts), -1)
            table[labels] = np.arange(len(labels))
            found = table[found * len(cuts) + cuts[1:].searchsorted(column, "right")]
            inside &= found >= 0
            np.maximum(found, 0, out=found)
    found[~inside] = len(groups)
    return found.astype(np.min_scalar_type(len(groups))), of_ranks


def entries_for(columns: Sequence[Array], blocks: Grid) -> Array:
    """How many entries lie in each rank's box."""
    groups, of_ranks = destinations(columns, blocks)
    return np.asarray(np.bincount(groups, minlength=len(blocks.groups))[of_ranks])


def sent_to_blocks(world: World, arrays: list[Array], blocks: Grid, threads: int) -> Layout:
    """This rank's box of all ranks' entries, with repeats summed in the order of the ranks.

    `arrays` are the coordinates and then the values, of one type on all ranks. It is emptied.
    """
    groups, of_ranks = destinations(arrays[:-1], blocks)
    order, sizes = np.argsort(groups, kind="stable"), np.bincount(groups, minlength=world.size)
    del groups
    firsts, counts = (sizes.cumsum() - sizes)[of_ranks], sizes[of_ranks]
    coming, rank = world.counts_from(counts), world.rank
    places, total = coming.cumsum() - coming, int(coming.sum())
    check_count(total)
    require(total * sum(array.itemsize for array in arrays), "a rank's block of a sparse tensor")
    for number, array in enumerate(arrays):
        ordered, arrays[number] = array[order], np.empty(total, array.dtype)
        del array
        sent = [
            (peer, ordered[at : at + n])
            for peer, (at, n) in enumerate(zip(firsts, counts, strict=True))
        ]
        received = [
            (peer, arrays[number][at : at + n])
            for peer, (at, n) in enumerate(zip(places, coming, strict=True))
        ]
        received.pop(rank)[1][...] = sent.pop(rank)[1]
        world.exchange([(sent, received)])
        del ordered, sent, received
    return block_of(arrays, blocks.box(rank), threads)
