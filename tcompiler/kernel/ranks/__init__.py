"""`MPI`, the target of many processes."""

import contextlib
import math
import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tcompiler.arguments import checked_count
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.forking import no_fork
from tcompiler.ir.checks import normal_name
from tcompiler.kernel.devices import Calls, Elsewhere, Job
from tcompiler.kernel.door import admit_tensor, is_distributed
from tcompiler.kernel.operands import describe, unwrapped
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.copies import Copies
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.symmetric import SymmetricTensor

# Every kernel imports this module, and few need those.
if TYPE_CHECKING:
    from tcompiler.backends.mpi.tensor import DistributedTensor
    from tcompiler.backends.mpi.world import World
    from tcompiler.kernel.results import Profile
    from tcompiler.planner.ranks.choice import Parts

MAX_PROCESSES = 1 << 20


class MPI(Elsewhere):
    """Run on the ranks of `comm`, or of the whole job. Every rank must make the same calls.

    `grid` overrules the planner, with the parts that each index or mode is cut into. `threads` is
    for each rank; None shares a machine's cores among its ranks. With `processes`, the target only
    plans, for that many, and needs no MPI.
    """

    _called = "an MPI target"

    def __init__(
        self,
        comm: Any = None,
        grid: Mapping[str, int] | Sequence[int] | None = None,
        threads: int | None = None,
        processes: int | None = None,
    ) -> None:
        self._world: World | None = None
        if processes is None:
            self._world = _world_of(comm)
        elif comm is not None:
            raise InvalidValue("give comm to run, or processes only to plan, but not both")
        # After the ranks have met, so that one which is refused does not leave the others waiting.
        self._threads, self._grid = CPU(threads).threads, _checked_grid(grid)
        self._size = self._world.size if self._world else _count(processes, "processes")
        parts: Any = self._grid.values() if isinstance(self._grid, dict) else self._grid
        if parts is not None and (places := math.prod(parts)) != self._size:
            raise InvalidValue(
                f"the grid {' x '.join(map(str, parts))} has {counted(places, 'place')}, "
                f"and the target has {counted(self._size, 'rank')}"
            )

    @property
    def rank(self) -> int:
        """The number of this process."""
        return self._world.rank if self._world else 0

    @property
    def size(self) -> int:
        """The number of ranks."""
        return self._size

    @property
    def threads(self) -> int:
        """Those of this rank."""
        return self._threads or (self._world.cores if self._world else 1)

    def scatter(self, X: Any, root: int = 0) -> "DistributedTensor":
        """The tensor that rank `root` passes, in a block for each rank. The others pass None."""
        with no_fork():
            from tcompiler.backends.mpi import placing
            from tcompiler.backends.mpi.tensor import DistributedTensor

        world = running(self)
        with world.together("scatter", str(root), self._grid):
            root = checked_count(root, "root", 0, self.size - 1)
            whole = _whole(X, root) if world.rank == root else None
            kind = None if whole is None else _kind(whole, getattr(X, "labels", None))
            tensor, symmetric, labels = world.broadcast(kind, root) or (None, None, None)
            assert isinstance(tensor, Tensor)
            if not tensor.format:
                shares = placing.from_root(world, unwrapped(whole), tensor, self._grid, root)
                return DistributedTensor(shares, symmetric=bool(symmetric))
            arrays = [
                np.empty(0, kind) for kind in (*map(coordinate_type, tensor.shape), tensor.dtype)
            ]
            if isinstance(whole, Copies):
                arrays = whole.primary.entry_arrays()
            shares = placing.from_entries(world, arrays, tensor.shape, self._grid, self.threads)
            return DistributedTensor(shares, tensor.format, labels=labels)

    def read(self, path: str | os.PathLike[str], **options: Any) -> Any:
        """The tensor in a file, as a `DistributedTensor` of which each rank reads a share.

        The options are those of `tcompiler.read`. A scalar comes as it is, on every rank.
        """
        with no_fork():
            from tcompiler.kernel.ranks.reading import read

        return read(self, path, **options)

    def _calls(self, job: Job) -> Calls:
        with no_fork():
            from tcompiler.kernel.ranks.calls import OnRanks

        return OnRanks(self, *job)

    def _planning(self, given: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
        """Ranks count a sparse tensor's words together. Any other plan, one can make alone."""
        if self._world and any(is_distributed(each) and each._format for each in given):
            return self._world.together("plan")
        return super()._planning(given)

    def _timed_on(self, profile: "Profile") -> str:
        ranks = f"{counted(self.size, 'rank')} of {counted(self.threads, 'thread')}"
        return f"{ranks}; a rank sent at most {counted(profile.words, 'word')}"

    def _identity(self) -> Hashable:
        grid = (*self._grid.items(),) if isinstance(self._grid, dict) else self._grid
        return self._world, self._size, grid, self._threads

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MPI) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        if self._world and self._world is not _world_of(None):
            raise InvalidType("a target on a communicator of your own cannot be pickled")
        return MPI, (None, self._grid, self._threads, None if self._world else self._size)

    def __repr__(self) -> str:
        ranks = f"rank {self.rank} of {self.size}" if self._world else f"processes={self.size}"
        return f"MPI({ranks}{f', grid={self._grid}' * bool(self._grid)}, threads={self.threads})"


Target = CPU | MPI


def running(target: MPI) -> "World":
    """The target's ranks, or a refusal if it only plans."""
    if target._world is None:
        raise InvalidValue(
            f"{target!r} only plans; to run, use tcompiler.MPI() in a program that mpiexec starts"
        )
    return target._world


def _world_of(comm: Any) -> "World":
    with no_fork():
        from tcompiler.backends.mpi.world import world_of

    return world_of(comm)


def _whole(X: Any, root: int) -> Any:
    if X is None or is_distributed(X):
        what = "None" if X is None else "a tensor that is distributed already"
        raise InvalidType(f"rank {root} is to pass the whole tensor, and passed {what}")
    if not (whole := admit_tensor("X", X)).shape:
        raise InvalidValue("a scalar cannot be scattered; pass it as it is, on every rank")
    return whole


def _kind(whole: Any, labels: Any) -> tuple[Tensor, bool, Any]:
    """What the other ranks are told of a tensor."""
    if isinstance(whole, Copies):
        tensor = Tensor(whole.shape, whole.dtype, format=whole.primary.format)
        return tensor, False, labels if isinstance(labels, dict) else None
    described = describe(whole, None, False)
    assert isinstance(described, Tensor)
    return described, isinstance(whole, SymmetricTensor), None


def _count(value: Any, name: str) -> int:
    return checked_count(value, name, most=MAX_PROCESSES)


def _checked_grid(grid: Any) -> "Parts | None":
    part = "each part of grid"
    if isinstance(grid, Mapping) and all(isinstance(index, str) for index in grid):
        return {normal_name(index): _count(parts, part) for index, parts in grid.items()}
    if isinstance(grid, list | tuple | np.ndarray):
        return tuple(_count(parts, part) for parts in grid)
    if grid is not None:
        raise InvalidType(f"grid is parts by index, as in {{'i': 4}}, or by mode, not {grid!r}")
    return None
