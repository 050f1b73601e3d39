"""Moving the boxes of a dense tensor between ranks: all-gathers, reduce-scatters, and any other."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tcompiler.backends.mpi.world import Round, World
from tcompiler.native.memory import Array, DType, allocate
from tcompiler.planner.ranks.grid import Grid
from tcompiler.planner.ranks.words import Touched, is_all_gather
from tcompiler.records import record

_FOLDS = {"sum": np.add, "max": np.maximum, "min": np.minimum, "prod": np.multiply}
_WHAT = "a rank's block of a tensor"
_KEPT_ROUTES = 1024

R = TypeVar("R", "Fetch", "Fold")


class _Piece(NamedTuple):
    """What of an array goes to a peer or comes from it. Of one mode it may take only some rows."""

    peer: int
    where: tuple[Any, ...]
    shape: tuple[int, ...]
    listed: bool


def _pieces(
    rank: int, own: Grid, others: Grid, touched: Touched | None, by_peer: bool
) -> list[_Piece]:
    """Where each rank's box of `others` meets this one's of `own`, counted from its corner.

    With `touched`, only the rows that the peer touches, or that this rank does.
    """
    corner = own.low[rank]
    low, high = np.maximum(others.low, corner), np.minimum(others.high, own.high[rank])
    found = []
    for peer in np.flatnonzero((low < high).all(axis=1)).tolist():
        index: list[Any] = [
            *map(slice, (low[peer] - corner).tolist(), (high[peer] - corner).tolist())
        ]
        shape = (high[peer] - low[peer]).tolist()
        if touched and peer != rank:
            rows, mode = touched.rows[peer if by_peer else rank], touched.mode
            first, stop = rows.searchsorted([low[peer, mode], high[peer, mode]])
            index[mode], shape[mode] = rows[first:stop] - corner[mode], int(stop - first)
        found.append(_Piece(peer, (*index, ...), tuple(shape), bool(touched) and peer != rank))
    return found


def _contiguous(array: Array) -> Array:
    return np.asarray(array, order="C")


def _landing(block: Array, piece: _Piece) -> tuple[Array, bool]:
    """Where a piece of `block` can be received, and whether that is in the block itself."""
    if not piece.listed and (view := block[piece.where]).flags.c_contiguous:
        return view, True
    return np.empty(piece.shape, block.dtype), False


@record(frozen=False)
class Fetch:
    """How this rank gets its box of `blocks`, when ranks hold the boxes of `shares`."""

    world: World
    shares: Grid
    blocks: Grid
    touched: Touched | None = None

    def __post_init__(self) -> None:
        rank, shares, blocks = self.world.rank, self.shares, self.blocks
        self.at_home = shares.holds(blocks)
        self.within_groups = self.at_home or is_all_gather(shares, blocks)
        self._sent = _pieces(rank, shares, blocks, self.touched, by_peer=True)
        self._received = _pieces(rank, blocks, shares, self.touched, by_peer=False)
        self._group, self._shape = blocks.group_of(rank), blocks.shape(rank)

    def __call__(self, share: Array) -> Array:
        rank = self.world.rank
        own = next((share[piece.where] for piece in self._sent if piece.peer == rank), None)
        if self.at_home:
            return np.empty(self._shape, share.dtype) if own is None else own
        block = allocate(self._shape, share.dtype, _WHAT, zeroed=bool(self.touched))
        landings = {piece.peer: _landing(block, piece) for piece in self._received}
        buffers = {peer: buffer for peer, (buffer, _) in landings.items()}
        if own is not None:
            buffers[rank][...] = own
        if self.within_groups and not self.touched:
            self.world.exchange(_ring(self._group, rank, buffers))
        else:
            sent = [(p.peer, _contiguous(share[p.where])) for p in self._sent if p.peer != rank]
            self.world.exchange([(sent, [pair for pair in buffers.items() if pair[0] != rank])])
        for piece in self._received:
            if not landings[piece.peer][1]:
                block[piece.where] = buffers[piece.peer]
        return block


def _ring(group: Sequence[int], rank: int, buffers: dict[int, Array]) -> list[Round]:
    """Each rank passes on what it was last given. None sends more than a block, however uneven."""
    place, count = group.index(rank), len(group)
    after, before = group[(place + 1) % count], group[place - 1]

    def share(steps_back: int, peer: int) -> list[tuple[int, Array]]:
        owner = group[(place - steps_back) % count]
        return [(peer, buffers[owner])] if owner in buffers else []

    return [(share(step, after), share(step + 1, before)) for step in range(count - 1)]


@record(frozen=False)
class Fold:
    """How the ranks' parts of the boxes of `blocks` become one result, in the boxes of `shares`.

    Parts are folded in an order that is always the same.
    """

    world: World
    blocks: Grid
    shares: Grid
    touched: Touched | None = None

    def __post_init__(self) -> None:
        rank = self.world.rank
        self._sent = _pieces(rank, self.blocks, self.shares, self.touched, by_peer=False)
        self._received = _pieces(rank, self.shares, self.blocks, self.touched, by_peer=True)

    def __call__(self, part: Array, fold: str | None) -> Array:
        """With no `fold`, the parts of a group are equal already."""
        rank = self.world.rank
        if self.blocks.copies == 1:
            return part
        own = next((part[piece.where] for piece in self._sent if piece.peer == rank), None)
        share = allocate(self.shares.shape(rank), part.dtype, _WHAT)
        theirs = [
            (p, np.empty(p.shape, part.dtype)) for p in self._received if p.peer != rank and fold
        ]
        if fold:
            sent = [(p.peer, _contiguous(part[p.where])) for p in self._sent if p.peer != rank]
            self.world.exchange([(sent, [(piece.peer, buffer) for piece, buffer in theirs])])
        if own is None:
            return share
        if not fold:
            share[...] = own
            return share
        # In the order of the ranks: the bits are the same on each, with rows picked or not.
        parts: list[tuple[Any, Array]] = [(piece.where, buffer) for piece, buffer in theirs]
        parts.insert(sum(piece.peer < rank for piece, _ in theirs), (..., own))
        with np.errstate(all="ignore"):
            if self.touched:
                share[...] = 0
                for where, buffer in parts:
                    share[where] += buffer
                return share
            _FOLDS[fold](parts[0][1], parts[1][1], out=share)
            for _, buffer in parts[2:]:
                _FOLDS[fold](share, buffer, out=share)
        return share


def route(kind: type[R], world: World, have: Grid, want: Grid, touched: Touched | None = None) -> R:
    """Each is made once, as that costs more than moving a small tensor."""
    known, key = (touched or world).routes, (kind is Fold, have.key, want.key)
    if (found := known.get(key)) is None:
        if len(known) >= _KEPT_ROUTES:
            known.clear()
        found = known[key] = kind(world, have, want, touched)
    return found


def summed(world: World, part: Array, blocks: Grid) -> Array:
    """On every rank, the whole array to which each adds its `part`, a box of `blocks`."""
    share = route(Fold, world, blocks, blocks.shares)(part, "sum")
    return route(Fetch, world, blocks.shares, blocks.uncut)(share)


def scattered(world: World, whole: Array | None, dtype: DType, grid: Grid, root: int) -> Array:
    """This rank's box of an array that `root` has. One box at a time is copied to be sent."""
    share = allocate(grid.shape(world.rank), dtype, _WHAT)
    for peer in range(world.size):
        if peer == root and whole is not None:
            share[...] = whole[grid.box(root)]
        elif peer != root:
            sent = [] if whole is None else [(peer, _contiguous(whole[grid.box(peer)]))]
            world.exchange([(sent, [(root, share)] * (peer == world.rank))])
    return share
