"""Work on a tensor's entries where they lie: each rank has a block, and one process has all."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.team import Team
from tcompiler.backends.mpi import placing, sparse
from tcompiler.backends.mpi.agreement import is_same_everywhere
from tcompiler.backends.mpi.tensor import DistributedTensor, shares_of
from tcompiler.errors import InvalidValue
from tcompiler.kernel.ranks import MPI, Target
from tcompiler.native.memory import Array
from tcompiler.planner.ranks.balance import sample_of, sample_stride, tensor_grid
from tcompiler.planner.ranks.grid import Grid
from tcompiler.storage.copies import Copies
from tcompiler.storage.formats import SYMMETRIC
from tcompiler.storage.tensor import SparseTensor, copies_of, with_copies


def is_sparse(tensor: Any) -> bool:
    if isinstance(tensor, DistributedTensor):
        return tensor.format not in ("dense", SYMMETRIC)
    return isinstance(tensor, SparseTensor | Copies)


def own_block(tensor: Any) -> tuple[Any, tuple[int, ...]]:
    """What this process holds of a tensor, and the coordinates of its corner."""
    if isinstance(tensor, DistributedTensor):
        return tensor.local, tuple(span.start for span in tensor.slices)
    return tensor, (0,) * tensor.ndim


class Blocks:
    """The cuts of `leader`: those that it has, or would get if scattered. All is collective."""

    def __init__(self, leader: Any, target: Target | None) -> None:
        self._team, self._threads = Team(target), (target and target.threads) or 1
        self._cut(leader.shape, _grid_of(leader, target) if isinstance(target, MPI) else None)

    def _cut(self, shape: Sequence[int], grid: Grid | None) -> None:
        self.shape, self._grid, world = tuple(shape), grid, self._team.world
        self._box = grid.box(world.rank) if grid and world else tuple(slice(0, n) for n in shape)
        self.corner = tuple(span.start for span in self._box)
        self.extents = tuple(span.stop - span.start for span in self._box)

    def moved(self, places: Sequence[Array]) -> "Blocks":
        """With the cut before coordinate `c` of each mode at its `places[c]`, and the end too."""
        blocks, grid = copy.copy(self), self._grid
        if grid:
            grid = Grid(tuple(map(np.take, places, grid.cuts)), grid.cells)
        blocks._cut([int(moved[-1]) for moved in places], grid)
        return blocks

    def of(self, tensor: Any, name: str = "X") -> Any:
        """This rank's block of a dense or sparse tensor, which is distributed anyhow or plain."""
        if isinstance(tensor, DistributedTensor):
            assert self._grid is not None
            return block_on(tensor, self._grid, self._threads)
        if self._team.size == 1:
            return tensor
        self._check_alike(tensor, name)
        if isinstance(tensor, np.ndarray):
            return tensor[self._box]
        layout = sparse.cut_out(copies_of(tensor).primary, self._box, self._threads)
        return with_copies(Copies(layout))

    def are_those_of(self, tensor: Any) -> bool:
        """Whether `whole` would add nothing to this tensor as it lies."""
        if not isinstance(tensor, DistributedTensor):
            return self._grid is None
        return shares_of(tensor).grid is self._grid and shares_of(tensor).held.lasting

    def whole(self, block: Any) -> Any:
        """The tensor of which each rank passes its block."""
        if not (self._team.world and self._grid):
            return block
        share = block if isinstance(block, np.ndarray) else copies_of(block)
        shares = placing.from_blocks(self._team.world, share, self.shape, self._grid)
        return DistributedTensor(shares)

    def _check_alike(self, tensor: Any, name: str) -> None:
        plain = tensor if isinstance(tensor, np.ndarray) else copies_of(tensor)
        if self._team.world and not is_same_everywhere(self._team.world, plain):
            raise InvalidValue(
                f"{name} differs among the ranks; pass the same on all, or scatter that of one"
            )


def block_on(tensor: DistributedTensor, grid: Grid, threads: int) -> Any:
    """This rank's block on a grid, as an array or a `SparseTensor`."""
    shares = shares_of(tensor)
    if (block := shares.on(grid, threads)) is shares.share:
        return tensor.local
    return with_copies(block) if isinstance(block, Copies) else block


def _grid_of(tensor: Any, target: MPI) -> Grid:
    if isinstance(tensor, DistributedTensor):
        return shares_of(tensor).grid
    sample = []
    if isinstance(tensor, SparseTensor):
        sample = sample_of(copies_of(tensor).primary, sample_stride(tensor.nnz, target.size))
    parts = placing.parts_for(tensor.shape, target._grid)
    return tensor_grid(tensor.shape, target.size, sample, parts)
