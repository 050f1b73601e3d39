"""Making distributed tensors: from a whole, from blocks, or from entries that lie anyhow."""

from collections.abc import Callable, Sequence

import numpy as np

from tcompiler.backends.mpi import dense, sparse
from tcompiler.backends.mpi.tensor import Share, Shares
from tcompiler.backends.mpi.world import World
from tcompiler.native.memory import Array
from tcompiler.planner.ranks.balance import sample_of, sample_stride, sampled_places, tensor_grid
from tcompiler.planner.ranks.grid import Grid
from tcompiler.planner.ranks.stages import Held
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.copies import Copies
from tcompiler.storage.formats import coo

# The coordinates of some entries, an array for each mode.
Sample = tuple[Array, ...]


def dense_grid(tensor: Tensor, ranks: int, parts: object) -> Grid:
    """`parts` is the target's grid, which serves a tensor of as many modes."""
    return tensor_grid(tensor.stored_shape, ranks, parts=parts_for(tensor.stored_shape, parts))


def parts_for(shape: Sequence[int], parts: object) -> tuple[int, ...] | None:
    return parts if isinstance(parts, tuple) and len(parts) == len(shape) else None


def from_root(
    world: World, whole: Array | None, tensor: Tensor, parts: object, root: int
) -> Shares:
    grid = dense_grid(tensor, world.size, parts)
    share = dense.scattered(world, whole, tensor.dtype, grid, root)
    return Shares(world, Held(tensor, grid, lasting=True), share)


def from_entries(
    world: World, arrays: list[Array], shape: tuple[int, ...], parts: object, threads: int
) -> Shares:
    """A sparse tensor in blocks of about equally many entries, with repeats summed.

    It empties `arrays`: this rank's coordinates, in range and of `coordinate_type`, and values.
    """
    count = len(arrays[-1])
    sample = _pooled_sample(
        world, count, lambda stride: [c[sampled_places(count, stride)] for c in arrays[:-1]]
    )
    grid = tensor_grid(shape, world.size, sample, parts_for(shape, parts))
    share = Copies(sparse.sent_to_blocks(world, arrays, grid, threads))
    return from_blocks(world, share, shape, grid, sample)


def from_blocks(
    world: World, share: Share, shape: tuple[int, ...], grid: Grid, sample: Sample | None = None
) -> Shares:
    """The tensor of which each rank passes its box of `grid`."""
    if not isinstance(share, Copies):
        return Shares(world, Held(Tensor(shape, share.dtype), grid, lasting=True), share)

    def own(stride: int) -> list[Array]:
        columns = zip(sample_of(share.primary, stride), grid.low[world.rank], strict=True)
        return [column.astype(np.int64) + at for column, at in columns]

    sample = sample or _pooled_sample(world, share.primary.count, own)
    tensor = Tensor(shape, share.dtype, format=coo(range(len(shape))))
    return Shares(world, Held(tensor, grid, lasting=True, sample=sample), share)


def _pooled_sample(world: World, count: int, own: Callable[[int], list[Array]]) -> Sample:
    """Some of all ranks' entries. This one has `count`, and `own` takes one in so many."""
    everyones = world.everyones(own(sample_stride(sum(world.everyones(count)), world.size)))
    return tuple(map(np.concatenate, zip(*everyones, strict=True)))
