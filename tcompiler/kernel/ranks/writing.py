"""Writing a distributed tensor through the first rank, which never holds more than a share.

The shares come to it one after another, and go to nameless files. Mapped, those are an ordinary
tensor, which every writer takes.
"""

import bisect
import contextlib
import math
import mmap
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tcompiler.backends.mpi import sparse
from tcompiler.backends.mpi.tensor import DistributedTensor, Shares, shares_of
from tcompiler.errors import FileFailure
from tcompiler.io.problems import PathName, file_name
from tcompiler.io.replacing import destination
from tcompiler.io.writing import check_writable, write_tensor
from tcompiler.native.memory import Array, DType
from tcompiler.planner.ranks.balance import sampled_places
from tcompiler.planner.ranks.grid import Grid
from tcompiler.storage.convert import check_count, compress
from tcompiler.storage.copies import Copies
from tcompiler.storage.formats import SYMMETRIC, coo
from tcompiler.storage.symmetric import from_packed
from tcompiler.storage.tensor import SparseTensor, from_entries

_SAMPLED_A_RANK = 32
_ZEROS = 1 << 16


def write(path: PathName, tensor: DistributedTensor, layout: str | None) -> None:
    """All ranks call this, and the first one's path counts."""
    shares, folder = shares_of(tensor), None
    with shares.world.together("write", shares.birth, tensor.shape, tensor.dtype, tensor.format):
        if shares.world.rank == 0:
            check_writable(path, sparse=isinstance(shares.share, Copies), layout=layout)
            folder = destination(file_name(path)).parent
        if (whole := on_first_rank(tensor, folder)) is not None:
            write_tensor(file_name(path), whole, layout, tensor.format)


def on_first_rank(tensor: DistributedTensor, folder: Path | None) -> Any:
    """There, the tensor, whose arrays lie on the disk of `folder`; on the other ranks, None."""
    shares = shares_of(tensor)
    with shares.world.together("spool"), contextlib.ExitStack() as files:

        def new_file() -> IO[bytes]:
            return files.enter_context(tempfile.TemporaryFile(dir=folder))

        try:
            if isinstance(shares.share, Copies):
                arrays = _sparse_arrays(shares, new_file)
            else:
                arrays = _dense_array(shares, new_file)
        except OSError as error:
            if hasattr(error, "__notes__"):
                raise
            place = folder or tempfile.gettempdir()
            raise FileFailure(f"cannot collect a tensor in {place}: {error.strerror}") from None
    if not arrays:
        return None
    if isinstance(shares.share, Copies):
        listed = SparseTensor(compress(arrays, tensor.shape, coo(range(tensor.ndim))))
        return listed.with_labels(tensor.labels)
    if tensor.format == SYMMETRIC:
        return from_packed(arrays[0], tensor.ndim, tensor.shape[0])
    return arrays[0]


def _dense_array(shares: Shares, new_file: Callable[[], IO[bytes]]) -> list[Array]:
    world, grid, tensor = shares.world, shares.grid, shares.held.tensor
    assert not isinstance(shares.share, Copies)
    if world.rank:
        own = np.ascontiguousarray(shares.share)
        for peer in range(1, world.size):
            world.exchange([([(0, own)] * (peer == world.rank), [])])
        return []
    # Real zeros, as a full disk would otherwise show only as a signal from the map.
    file, size = new_file(), math.prod(tensor.stored_shape) * tensor.dtype.itemsize
    file.writelines(bytes(min(_ZEROS, size - at)) for at in range(0, size, _ZEROS))
    whole = _mapped(file, tensor.dtype).reshape(tensor.stored_shape)
    whole[grid.box(0)] = shares.share
    for peer in range(1, world.size):
        box = np.empty(grid.shape(peer), tensor.dtype)
        world.exchange([([], [(peer, box)])])
        whole[grid.box(peer)] = box
        del box
    return [whole]


def _sparse_arrays(shares: Shares, new_file: Callable[[], IO[bytes]]) -> list[Array]:
    world, shape = shares.world, shares.held.tensor.shape
    check_count(sum(shares.counts))
    own = from_entries(shares.entries(), shape)
    arrays = [*own.coords, own.values]
    files = [new_file() for _ in arrays if world.rank == 0]
    ends = [np.array([0, *[shape[0]] * world.size]), *(np.array([0, n]) for n in shape[1:])]
    first_has_all = Grid.of(ends, world.size)
    for run in _runs(shares, arrays[:-1]):
        pieces = [array[run] for array in arrays]
        joined = sparse.sent_to_blocks(world, pieces, first_has_all, 1).entry_arrays()
        for file, array in zip(files, joined, strict=False):
            file.write(array.data)
        del joined
    return [_mapped(file, array.dtype) for file, array in zip(files, arrays, strict=False)]


def _runs(shares: Shares, columns: list[Array]) -> Iterator[slice]:
    """This rank's sorted entries in each of some even ranges of all entries, in row-major order."""

    def cell(place: int) -> tuple[int, ...]:
        return tuple(int(column[place]) for column in columns)

    world, count = shares.world, len(columns[0])
    stride = sum(shares.counts) // (_SAMPLED_A_RANK * world.size) + 1
    everyones = world.everyones([*map(cell, sampled_places(count, stride))])
    sample, start = sorted(cell for cells in everyones for cell in cells), 0
    for bound in sample[_SAMPLED_A_RANK::_SAMPLED_A_RANK]:
        yield slice(start, start := bisect.bisect_left(range(count), bound, key=cell))
    yield slice(start, count)


def _mapped(file: IO[bytes], dtype: DType) -> Array:
    file.flush()
    return np.frombuffer(mmap.mmap(file.fileno(), 0), dtype) if file.tell() else np.empty(0, dtype)
