"""Reading a file on all ranks, each its own share, with the readers of `io`."""

import os
import stat
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tcompiler.backends.mpi import placing, runs, sparse
from tcompiler.backends.mpi.tensor import DistributedTensor, Shares, shares_of
from tcompiler.errors import InvalidValue
from tcompiler.io.file_formats import FileFormat, recognise
from tcompiler.io.options import Options, Shape, checked_options
from tcompiler.io.problems import Defect, PathName, file_name, holding_warnings, naming, warn
from tcompiler.io.reading import in_format, opened, read_as
from tcompiler.io.saved import Saved
from tcompiler.io.source import Source
from tcompiler.io.team import ALONE, ReadingTeam, shaped
from tcompiler.kernel.operands import describe
from tcompiler.kernel.ranks import MPI, running
from tcompiler.kernel.spec import Spec
from tcompiler.native.memory import Array, DType
from tcompiler.planner.ranks.grid import Grid
from tcompiler.planner.ranks.stages import Held
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace
from tcompiler.storage import convert
from tcompiler.storage.formats import SYMMETRIC, coo, is_symmetric, parse_format
from tcompiler.storage.tensor import SparseTensor, copies_of, from_entries

T = TypeVar("T")


class ReadingRanks(ReadingTeam):
    """A target's ranks as a team."""

    def __init__(self, target: MPI) -> None:
        self._target, self._world = target, running(target)
        self.rank, self.size = target.rank, target.size
        # The last entries that `sparse` gave, if their blocks are as good as `placed` would make.
        self._balanced: tuple[Array, Shares] | None = None

    def everyones(self, value: T) -> list[T]:
        return self._world.everyones(value)

    def sparse(self, arrays: list[Array], shape: Shape) -> SparseTensor:
        self._balanced, count = None, self.total(len(arrays[-1]))
        shares = self._blocks(arrays, shape)
        own = from_entries(shares.entries(), shape)
        # Cuts are placed before repeats are summed.
        if count == sum(shares.counts):
            self._balanced = copies_of(own).primary.values, shares
        return own

    def dense(self, run: Array, shape: Shape, order: str) -> Any:
        if not sum(self.everyones(len(run))) or not shape:
            whole = shaped(np.concatenate(self.everyones(run)), shape, order)
            return self.computed(shape, whole.__getitem__) if shape else whole
        tensor, grid = self._place(shape, run.dtype)
        return self._holding(tensor, grid, runs.boxed(self._world, run, shape, order, grid))

    def symmetric(self, run: Array, order: int, extent: int) -> Any:
        tensor, grid = self._place((extent,) * order, run.dtype, SYMMETRIC)
        box = runs.boxed(self._world, run, tensor.stored_shape, "C", grid)
        return self._holding(tensor, grid, box, symmetric=True)

    def computed(self, shape: Shape, block: Callable[[tuple[slice, ...]], Array]) -> Any:
        tensor, grid = self._place(shape, np.dtype(float))
        box = np.ascontiguousarray(block(grid.box(self.rank)))
        return self._holding(replace(tensor, dtype=box.dtype), grid, box)

    def filled(self, own: SparseTensor) -> Any:
        tensor, grid = self._place(own.shape, own.dtype)
        block = sparse.sent_to_blocks(self._world, _entries(own), grid, self._target.threads)
        return self._holding(tensor, grid, convert.to_dense(block, "a rank's block of a tensor"))

    def placed(self, found: Any, format: str | None, name: str) -> Any:
        """What a reader gave this team, as a distributed tensor in a storage format."""
        if isinstance(found, SparseTensor):
            return self._placed_entries(found, format or found.format, name)
        if format is None or not found.ndim:
            return found if format is None else in_format(found, format, name)
        if is_symmetric(format, found.ndim) and found.format == SYMMETRIC:
            return found
        if is_symmetric(format) or found.format == SYMMETRIC:
            whole = found.gather()
            return self.from_first(in_format(whole, format, name) if self.rank == 0 else None)
        if (parsed := parse_format(format, found.ndim)) is None:
            return found
        nonzeros = convert.from_dense(found.local, coo(range(found.ndim)), self._target.threads)
        corner = shares_of(found).grid.low[self.rank].tolist()
        arrays = sparse.entries_at(nonzeros, corner, found.shape)
        return DistributedTensor(self._blocks(arrays, found.shape), parsed)

    def from_first(self, whole: Any) -> Any:
        """The tensor that only the first rank has."""
        scalar = self.everyones(whole if self.rank == 0 and not whole.ndim else None)[0]
        return self._target.scatter(whole) if scalar is None else scalar

    def _placed_entries(self, own: SparseTensor, format: str, name: str) -> Any:
        if is_symmetric(format):
            return in_format(own, format, name)
        if (parsed := parse_format(format, own.ndim)) is None:
            if own.labels is not None:
                warn(name, "the labels are dropped, as a NumPy array has none")
            return self.filled(own)
        values, shares = self._balanced or (None, None)
        self._balanced = None
        if not all(self.everyones(values is copies_of(own).primary.values)) or shares is None:
            del values, shares
            shares = self._blocks(_entries(own), own.shape)
        return DistributedTensor(shares, parsed, labels=own.labels)

    def _blocks(self, arrays: list[Array], shape: Shape) -> Shares:
        target = self._target
        return placing.from_entries(self._world, arrays, shape, target._grid, target.threads)

    def _place(self, shape: Shape, dtype: DType, format: str = "dense") -> tuple[Tensor, Grid]:
        tensor = describe(Spec(shape, dtype, format), None, False)
        assert isinstance(tensor, Tensor)
        grid = placing.dense_grid(tensor, self.size, self._target._grid)
        return replace(tensor, aligned=False), grid

    def _holding(self, tensor: Tensor, grid: Grid, box: Array, symmetric: bool = False) -> Any:
        shares = Shares(self._world, Held(tensor, grid, lasting=True), box)
        return DistributedTensor(shares, symmetric=symmetric)


def _entries(own: SparseTensor) -> list[Array]:
    return copies_of(own).primary.entry_arrays()


def read(
    target: MPI, path: PathName, format: Any = None, progress: bool | None = None, **given: Any
) -> Any:
    with running(target).together("read", target._grid):
        options = checked_options(**given)
        running(target).check_in((format, replace(options, labels=None)))
        return on_ranks(
            target,
            path,
            progress,
            lambda source, ranks: tensor_in(
                source, ranks, recognise(source, options), options, format
            ),
        )


def tensor_in(
    source: Source,
    ranks: ReadingRanks,
    kind: FileFormat,
    options: Options,
    format: str | None = None,
) -> Any:
    if not kind.in_shares:
        source.team, whole = ALONE, None
        if ranks.rank == 0:
            whole = _no_model(read_as(source, kind, options))
            whole = whole if format is None else in_format(whole, format, source.name)
        return ranks.from_first(whole)
    return ranks.placed(_no_model(read_as(source, kind, options)), format, source.name)


def _no_model(found: Any) -> Any:
    if isinstance(found, Saved):
        raise Defect(
            "this is a model or a checkpoint, which is not distributed; read it with "
            "tcompiler.read, or take a part of it with variable= (--variable factor_0)"
        )
    return found


def on_ranks(
    target: MPI, path: PathName, progress: bool | None, reader: Callable[[Source, ReadingRanks], T]
) -> T:
    """Run a reader on all ranks. All raise the refusal that is first in the file, and one warns."""
    ranks, world = ReadingRanks(target), running(target)
    with world.together("file"), holding_warnings() as held:
        _refuse_pipe(name := file_name(path), ranks)
        with opened(name, progress if ranks.rank == 0 else False, ranks) as source:
            _check_same_file(source)
            found = reader(source, ranks)
    messages = ranks.everyones(held)
    if ranks.rank == 0:
        for message in dict.fromkeys(message for each in messages for message in each):
            warn(name, message)
    return found


def _refuse_pipe(name: str, ranks: ReadingRanks) -> None:
    with naming(name, "read"):
        mode = os.stat(name).st_mode
        if ranks.size > 1 and not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise InvalidValue("several ranks cannot read one pipe or device; save it to a file")


def _check_same_file(source: Source) -> None:
    if len(set(source.team.everyones((source.stored_bytes, zlib.crc32(source.head))))) > 1:
        raise Defect("the ranks see different files; all must name one file, or copies of it")
