"""The centre of elastic averaging, which lies in an MPI window, a share on each rank of a group."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.partition import MPIPartition
from tcompiler.backends.mpi.world import library
from tcompiler.native.memory import Array, allocate, require

# How far all copies together move the centre toward themselves.
_PULL = 0.9
# MPI counts in 32 bits.
_LONGEST_PIECE = 1 << 27


def _slots(team: MPIPartition, rank: int) -> list[int]:
    """For each mode, the room that each member of its group has for its share of a matrix."""
    rows = [max(own.stop - own.start for own in owners.values()) for owners in team.owners]
    longest = np.max(team.everyones(rows), axis=0).tolist()
    return [n * rank * (len(owners) > 1) for n, owners in zip(longest, team.owners, strict=True)]


@contextlib.contextmanager
def window(team: MPIPartition, rank: int, centres: int) -> Iterator[Any]:
    """Open to all ranks, with room for so many `centres`."""
    size = 8 * max(centres * sum(_slots(team, rank)), 1)
    require(size, "a share of the centre")
    team.world.check_in("window")
    opened = library().Win.Allocate(size, 8, comm=team.world.comm)
    opened.Lock_all()
    try:
        # A rank that fails waits in here, and serves the others until they all know.
        with team.world.together("window"):
            yield opened
    finally:
        opened.Unlock_all()
        opened.Free()


class _Piece(NamedTuple):
    """Entries of this rank's copy, room for the centre's, and where in the window those lie."""

    copy: Array
    centre: Array
    owner: int
    place: int
    pull: float


class Centre:
    """The `number`th in the window: of the shared rows of `block`, and no less than `bound`."""

    def __init__(
        self, team: MPIPartition, opened: Any, number: int, block: Factors, bound: float | None
    ) -> None:
        self._world, self._window, self._mpi = team.world, opened, library()
        self._pieces, self._bound = list[_Piece](), bound
        start = number * sum(slots := _slots(team, block.rank))
        for matrix, owners, slot in zip(block.matrices, team.owners, slots, strict=True):
            for owner, rows in owners.items() if slot else ():
                entries, pull = matrix[rows].reshape(-1), _PULL / len(owners)
                for at in range(0, len(entries), _LONGEST_PIECE):
                    copy = entries[at : at + _LONGEST_PIECE]
                    centre = allocate(copy.shape, copy.dtype, "the centre")
                    self._pieces.append(_Piece(copy, centre, owner, start + at, pull))
            start += slot

    def start(self) -> None:
        """At the copies, which are equal. Collective."""
        for piece in self._pieces:
            if piece.owner == self._world.rank:
                self._window.Accumulate(piece.copy, piece.owner, piece.place, self._mpi.REPLACE)
        self._complete()

    def pull(self) -> None:
        """Move this rank's copy and the centre toward each other. No other rank takes part."""
        self._read()
        with np.errstate(all="ignore"):
            for copy, step, _, _, pull in self._pieces:
                np.subtract(copy, step, out=step)
                step *= pull
                copy -= step
        add = self._window.Raccumulate
        self._world.wait([add(p.centre, p.owner, p.place, self._mpi.SUM) for p in self._pieces])

    def finish(self) -> None:
        """Every copy becomes the centre. Collective."""
        self._complete()
        self._read()
        for piece in self._pieces:
            piece.copy[...] = piece.centre
        self._world.check_in("read")

    def _complete(self) -> None:
        self._window.Flush_all()
        self._world.check_in("written")

    def _read(self) -> None:
        get, keep = self._window.Rget_accumulate, self._mpi.NO_OP
        self._world.wait([get(p.copy, p.centre, p.owner, p.place, keep) for p in self._pieces])
        if self._bound is not None:
            # A step from an outdated reading may have taken the centre past it.
            for piece in self._pieces:
                np.maximum(piece.centre, self._bound, out=piece.centre)
