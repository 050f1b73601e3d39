"""The processes of a run. Each has one block of the data, and the factor rows that it touches."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.backends.mpi.dense import Fetch, route, summed
from tcompiler.backends.mpi.tensor import DistributedTensor, Shares
from tcompiler.backends.mpi.world import World
from tcompiler.kernel.ranks import MPI
from tcompiler.native.memory import Array
from tcompiler.planner.ranks.grid import Box, Grid
from tcompiler.planner.ranks.stages import Held
from tcompiler.planner.tensors import Tensor


class Partition(Team):
    """One process, whose block is the whole tensor. On more, all must make the same calls."""

    def __init__(self, shape: Sequence[int], target: MPI | None = None) -> None:
        super().__init__(target)
        self.shape, self.rank = tuple(shape), target.rank if target else 0
        self.box: Box = tuple(slice(0, extent) for extent in shape)

    def part_of(self, count: int) -> int:
        """This process's part of so many samples. Each has at least one."""
        return max((count + self.rank) // self.size, 1)

    def block_of(self, whole: Factors) -> Factors:
        """This process's rows, which may be `whole` itself."""
        return whole

    def summed(self, mode: int, rows: Array) -> Array:
        """The whole matrix to which each process adds these rows of its block."""
        return rows

    def kept(self, block: Factors) -> list[Any]:
        """Copies of the matrices, for a state. Of a shared row, its owner's counts."""
        return [matrix.copy() for matrix in block.matrices]

    def restore(self, block: Factors, kept: Sequence[Any]) -> None:
        """From what `kept` gave, or from whole matrices."""
        for mode, (matrix, given) in enumerate(zip(block.matrices, kept, strict=True)):
            if given.shape != (self.shape[mode], block.rank):
                raise ValueError(f"a factor has shape {given.shape}")
            matrix[...] = self._rows(mode, given)

    def _rows(self, mode: int, kept: Any) -> Any:
        return kept[self.box[mode]]


class MPIPartition(Partition):
    """The ranks whose blocks span the same rows of a mode are a group, and each owns a share."""

    world: World

    def __init__(self, grid: Grid, target: MPI) -> None:
        super().__init__([int(cuts[-1]) for cuts in grid.cuts], target)
        self.box, self.block_shape = grid.box(self.rank), grid.shape(self.rank)
        self._blocks = [grid.along([mode]) for mode in range(len(self.shape))]
        # For each mode, the members of this rank's group, and the rows of the block that each owns.
        self.owners: list[dict[int, slice]] = []
        for rows, span in zip(self._blocks, self.box, strict=True):
            low, high = (
                (e[:, 0] - span.start).tolist() for e in (rows.shares.low, rows.shares.high)
            )
            self.owners.append({p: slice(low[p], high[p]) for p in rows.group_of(self.rank)})

    def block_of(self, whole: Factors) -> Factors:
        block = Factors(self.block_shape, whole.rank)
        self.restore(block, whole.matrices)
        return block

    def _grids(self, mode: int, columns: int) -> tuple[Grid, Grid]:
        """Where the blocks of a mode's matrix lie, and where their shares do."""
        rows = self._blocks[mode]
        return rows.along([0, (0, columns)]), rows.shares.along([0, (0, columns)])

    def summed(self, mode: int, rows: Array) -> Array:
        return summed(self.world, rows, self._grids(mode, rows.shape[1])[0])

    def kept(self, block: Factors) -> list[Any]:
        found = []
        for mode, matrix in enumerate(block.matrices):
            tensor = Tensor((self.shape[mode], block.rank), matrix.dtype)
            held = Held(tensor, self._grids(mode, block.rank)[1])
            share = matrix[self.owners[mode][self.rank]].copy()
            found.append(DistributedTensor(Shares(self.world, held, share)))
        return found

    def _rows(self, mode: int, kept: Any) -> Any:
        if isinstance(kept, np.ndarray):
            return super()._rows(mode, kept)
        blocks, shares = self._grids(mode, kept.shape[1])
        return route(Fetch, self.world, shares, blocks)(kept.local)
