"""The ranks of a communicator, and the one way in which they wait for each other.

Every exchange starts with a check-in, and buffers are made before it. A rank that fails checks in
with its error, which meets whichever check-in the others come to next. So all of them raise it,
and none is left waiting. A rank whose program ends checks in once more, to say that it has left.
"""

import atexit
import contextlib
import functools
import os
import pickle
import sys
import time
import traceback
import zlib
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.forking import no_fork
from tcompiler.native.host import usable_cores
from tcompiler.native.memory import Array

T = TypeVar("T")
# A peer, and a contiguous array that goes to it or comes from it.
Message = tuple[int, Array]
# What is sent and what is received at the same time.
Round = tuple[Sequence[Message], Sequence[Message]]

# MPI counts in 32 bits, so a longer message goes in pieces.
_LONGEST_PIECE = 1 << 30
# With more ranks than cores, one that waits sleeps after a while, and at most so long at a time.
_SPINNING, _LONGEST_NAP = 5e-5, 2e-3
_DIFFERENT_CALLS = (
    "the ranks have not made the same call: the program, the options and the operands must be "
    "the same on all of them"
)

# The worlds that this process is in, and its last check-ins to others, with their buffers.
_joined: list["World"] = []
_farewells: list[tuple[Any, "World"]] = []


@functools.cache
def library() -> Any:
    """mpi4py's `MPI`. Importing it starts MPI."""
    try:
        with no_fork():
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InvalidValue(
            f"the MPI target needs mpi4py and an MPI library ({str(error).splitlines()[0]}); "
            "install tcompiler[mpi] for this machine's own MPI, or tcompiler[mpich] to get one too"
        ) from None
    return MPI


@functools.cache
def _attribute() -> int:
    """The key under which a communicator has its world. From now on, ending leaves all worlds."""
    mpi, process = library(), os.getpid()
    atexit.register(_leave_all, process)
    # The attributes of COMM_SELF are the first to go if the program finalizes MPI itself.
    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=lambda *_: _leave_all(process)), None)
    return int(mpi.Comm.Create_keyval(delete_fn=lambda comm, key, world: world.free()))


def _leave_all(process: int) -> None:
    """A forked child of that `process` is no rank."""
    if os.getpid() != process or library().Is_finalized() or _is_watched():
        return
    for world in _joined.copy():
        world.leave("MPI has been finalized")
    while not library().Request.Testall([request for request, _ in _farewells]):
        time.sleep(_LONGEST_NAP)


def _is_watched() -> bool:
    """Under `python -m mpi4py`, a failure aborts the job at the exit, which must not wait."""
    launcher = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
    return any(word.removeprefix("-m").partition(".")[0] == "mpi4py" for word in launcher)


def world_of(comm: Any) -> "World":
    """The one that all targets on a communicator share. The first call is collective."""
    mpi = library()
    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise InvalidType(f"comm is an mpi4py intracommunicator that this rank is in, not {comm!r}")
    if (world := comm.Get_attr(_attribute())) is None:
        comm.Set_attr(_attribute(), world := World(comm.Dup()))
    assert isinstance(world, World)
    return world


class World:
    """`comm` is ours alone. `words` counts the elements that this rank has sent in `exchange`."""

    def __init__(self, comm: Any) -> None:
        self.comm, self.rank, self.size = comm, int(comm.rank), int(comm.size)
        self.words = 0
        # The check-ins so far, which are as many on all ranks.
        self.meetings = 0
        # The ways in which dense tensors have moved; see `dense.route`.
        self.routes: dict[Hashable, Any] = {}
        # Why the ranks can meet no more.
        self._ended: str | None = None
        # The errors that all ranks know of, each with the meeting at which they learnt of it.
        self._announced: list[tuple[BaseException, int]] = []
        self._mpi, self._call = library(), 0
        self._mine, self._all = np.zeros(5, np.int64), np.zeros(5, np.int64)
        # The ranks that may use a core share it.
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        node = comm.Split_type(self._mpi.COMM_TYPE_SHARED)
        users = Counter(core for cores in node.allgather(own) for core in cores)
        node.Free()
        share = sum(1 / users[core] for core in own) / len(own) * usable_cores() + 1e-9
        self.cores, self._crowded = max(int(share), 1), share < 1
        _joined.append(self)

    def leave(self, reason: str) -> None:
        """Check in for the last time, without waiting. Calls are then refused for this `reason`."""
        if self._ended is None:
            self._mine[0] = 2 * self.size - self.rank
            if not _is_watched():
                _farewells[:] = [pair for pair in _farewells if not pair[0].Test()]
                _farewells.append(
                    (self.comm.Iallreduce(self._mine, self._all, self._mpi.MAX), self)
                )
            self._end(reason)

    def _end(self, reason: str) -> None:
        self._ended = reason
        _joined.remove(self)

    def free(self) -> None:
        self.leave("the communicator of this target has been freed")
        self.comm.Free()

    @contextlib.contextmanager
    def together(self, *call: object) -> Iterator[None]:
        """A part that all ranks run, and that fails on all if it fails on one.

        `call` describes it, with values whose `repr` must be the same on every rank.
        """
        around, self._call = self._call, self._point(call)
        try:
            yield
            self.check_in("end")
        except BaseException as error:
            if not self._is_announced(error):
                self._check_in(0, error)
            raise
        finally:
            self._call = around
            if not around:
                self._announced.clear()

    def _is_announced(self, error: BaseException) -> bool:
        """Also if it rewords an error of the last meeting, which other ranks may pass on as is."""
        causes = [error]
        while (cause := causes[-1].__context__) is not None:
            causes.append(cause)
        return any(
            known is error or (meeting == self.meetings and any(known is c for c in causes))
            for known, meeting in self._announced
        )

    def check_in(self, what: object, mark: int = 0) -> bool:
        """Wait for all ranks to come to the same point, and raise what any has raised instead.

        It tells whether all have the same `mark`.
        """
        self._check_in(self._point(what), None, mark)
        return self.size == 1 or bool(self._all[3] == -self._all[4])

    def _point(self, what: object) -> int:
        return zlib.crc32(repr(what).encode(), self._call)

    def _check_in(self, point: int, failure: BaseException | None, mark: int = 0) -> None:
        if self._ended and not failure:
            raise InvalidValue(self._ended)
        if self._ended or self.size == 1:
            return
        self.meetings, error = self.meetings + 1, failure
        self._mine[:] = self.size - self.rank if failure else 0, point, -point, mark, -mark
        with self._unbroken():
            self.wait([self.comm.Iallreduce(self._mine, self._all, self._mpi.MAX)])
            failed, highest, lowest, _, _ = self._all.tolist()
            if failed > self.size:
                gone = 2 * self.size - failed
                self._end(f"rank {gone} has ended without making this call, which all must make")
                error = failure or InvalidValue(self._ended)
            elif failed:
                first = self.size - failed
                told = self.comm.bcast(failure and _told(failure), first)
                # All raise one error, or they would part ways in handling it.
                if failure is None or _told(failure)[1:] != told[1:]:
                    error = _rebuilt(*told)
                    error.add_note(f"This was raised on rank {first}.")
            elif highest != -lowest:
                error = InvalidValue(_DIFFERENT_CALLS)
        if error is not None:
            self._announced.append((error, self.meetings))
            if error is not failure:
                raise error

    @contextlib.contextmanager
    def _unbroken(self) -> Iterator[None]:
        """Ranks that are cut off in the middle of a message could never meet again."""
        try:
            yield
        except BaseException:
            traceback.print_exc()
            self.comm.Abort(1)

    def wait(self, requests: Sequence[Any]) -> None:
        if not self._crowded:
            self._mpi.Request.Waitall(requests)
            return
        start = time.perf_counter()
        while not self._mpi.Request.Testall(requests):
            if (waited := time.perf_counter() - start) > _SPINNING:
                time.sleep(min(waited / 16, _LONGEST_NAP))

    def exchange(self, rounds: Sequence[Round]) -> None:
        """One round after another. Every rank takes part, if only with none."""
        posts = [
            [(self.comm.Irecv, piece, peer) for peer, array in received for piece in _pieces(array)]
            + [(self.comm.Isend, piece, peer) for peer, array in sent for piece in _pieces(array)]
            for sent, received in rounds
        ]
        self.check_in("exchange")
        with self._unbroken():
            for post in posts:
                self.wait([start(piece, peer) for start, piece, peer in post])
        self.words += sum(array.size for sent, _ in rounds for _, array in sent)

    def counts_from(self, counts: Array) -> Array:
        """Given a number for each rank, the number that each has for this one."""
        mine, theirs = np.ascontiguousarray(counts, np.int64), np.empty(self.size, np.int64)
        self.check_in("counts")
        with self._unbroken():
            self.wait([self.comm.Ialltoall(mine, theirs)])
        return theirs

    def everyones(self, value: T) -> list[T]:
        """A small Python value from each rank."""
        mine = np.frombuffer(pickle.dumps(value), np.uint8)
        lengths = self.counts_from(np.full(self.size, len(mine)))
        joined = np.empty(lengths.sum(), np.uint8)
        self.check_in("values")
        with self._unbroken():
            self.wait([self.comm.Iallgatherv(mine, (joined, lengths.tolist()))])
        return [pickle.loads(part.data) for part in np.split(joined, lengths.cumsum()[:-1])]

    def broadcast(self, value: T, root: int = 0) -> T:
        """The Python value, of any size, that one rank has."""
        if self.size == 1:
            return value
        is_root = self.rank == root
        pickled = np.frombuffer(pickle.dumps(value) if is_root else b"", np.uint8)
        length = self.counts_from(np.full(self.size, len(pickled)))[root]
        pickled = pickled if is_root else np.empty(length, np.uint8)
        self.check_in("value")
        with self._unbroken():
            self.wait([self.comm.Ibcast(piece, root) for piece in _pieces(pickled)])
        return value if is_root else cast(T, pickle.loads(pickled.data))


def _pieces(array: Array) -> list[Array]:
    assert array.flags.c_contiguous
    flat = array.reshape(-1).view(np.uint8)
    return [flat[at : at + _LONGEST_PIECE] for at in range(0, len(flat), _LONGEST_PIECE)]


def _told(error: BaseException) -> tuple[bytes, list[type[BaseException]], str]:
    """The error pickled, and for a process that cannot load that, its built-in kinds and text."""
    whole = b""
    with contextlib.suppress(Exception):
        whole = pickle.dumps(error)
    kinds = [k for k in type(error).__mro__[:-1] if k.__module__ == "builtins"]
    return whole, kinds, f"{type(error).__name__}: {error}"


def _rebuilt(whole: bytes, kinds: list[type[BaseException]], text: str) -> BaseException:
    with contextlib.suppress(Exception):
        error: BaseException = pickle.loads(whole)
        return error
    for kind in kinds:
        with contextlib.suppress(TypeError):
            return kind(text)
    return RuntimeError(text)
