"""From runs of a dense tensor's values, one on each rank, to the boxes of a grid."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from tcompiler.backends.mpi.world import World
from tcompiler.native.memory import Array, allocate
from tcompiler.planner.ranks.grid import Grid

_WHAT = "a rank's block of a tensor"


def boxed(world: World, run: Array, shape: Sequence[int], order: str, grid: Grid) -> Array:
    """This rank's box of the array whose values, in "C" or "F" order, are the runs end to end.

    What a box has of a run is a run of the box's own values, so pieces land end to end too.
    """
    step = -1 if order == "F" else 1
    lows, highs, rank = grid.low[:, ::step], grid.high[:, ::step], world.rank
    start = sum(world.everyones(len(run))[:rank])
    slabs = [*_slabs(run, start, tuple(shape[::step]))]
    pieces: list[list[Array]] = [[] for _ in range(world.size)]
    for corner, slab in slabs:
        low, high = np.maximum(lows - corner, 0), np.minimum(highs - corner, slab.shape)
        for peer in np.flatnonzero((low < high).all(axis=1)).tolist():
            pieces[peer].append(slab[*map(slice, low[peer], high[peer])])
    coming = world.counts_from(np.array([sum(piece.size for piece in each) for each in pieces]))
    box = allocate(grid.shape(rank)[::step], run.dtype, _WHAT)
    landings = np.split(box.reshape(-1), coming.cumsum()[:-1])
    _fill(landings[rank], pieces[rank])
    sent = [
        (peer, _fill(np.empty(sum(piece.size for piece in each), run.dtype), each))
        for peer, each in enumerate(pieces)
        if each and peer != rank
    ]
    world.exchange([(sent, [(peer, to) for peer, to in enumerate(landings) if peer != rank])])
    del sent
    return box if step == 1 else np.ascontiguousarray(box.T)


def _fill(flat: Array, pieces: list[Array]) -> Array:
    at = 0
    for piece in pieces:
        flat[at : at + piece.size].reshape(piece.shape)[...] = piece
        at += piece.size
    return flat


def _slabs(run: Array, start: int, shape: tuple[int, ...]) -> Iterator[tuple[Array, Array]]:
    """A run as a few boxes in its order, each with its corner."""
    while len(run):
        corner = np.array(np.unravel_index(start, shape))
        axis = next(
            a
            for a in range(len(shape))
            if not corner[a + 1 :].any() and math.prod(shape[a + 1 :]) <= len(run)
        )
        inner = math.prod(shape[axis + 1 :])
        count = min(len(run) // inner, shape[axis] - int(corner[axis]))
        yield corner, run[: count * inner].reshape(*[1] * axis, count, *shape[axis + 1 :])
        run, start = run[count * inner :], start + count * inner
