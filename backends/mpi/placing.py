"""Making distributed tensors: from one rank's whole, or from entries that ranks hold anyhow."""

from collections.abc import Sequence

import numpy as np

from tcompiler.backends.mpi import dense, sparse
from tcompiler.backends.mpi.tensor import Shares
from tcompiler.backends.mpi.world import World
from tcompiler.native.memory import Array
from tcompiler.planner.ranks.balance import sample_stride, sampled_places, tensor_grid
from tcompiler.planner.ranks.grid import Grid
from tcompiler.planner.ranks.stages import Held
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.copies import Copies
from tcompiler.storage.formats import coo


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
    count, dtype = len(arrays[-1]), arrays[-1].dtype
    places = sampled_places(count, sample_stride(sum(world.everyones(count)), world.size))
    everyones = world.everyones([column[places] for column in arrays[:-1]])
    sample = tuple(map(np.concatenate, zip(*everyones, strict=True)))
    grid = tensor_grid(shape, world.size, sample, parts_for(shape, parts))
    share = Copies(sparse.sent_to_blocks(world, arrays, grid, threads))
    tensor = Tensor(shape, dtype, format=coo(range(len(shape))))
    return Shares(world, Held(tensor, grid, lasting=True, sample=sample), share)
