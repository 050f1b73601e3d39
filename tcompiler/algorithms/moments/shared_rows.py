"""The rows of a matrix of samples, shared out among ranks. One process has them all."""

from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.moments.samples import (
    Samples,
    check_matrix,
    checked_samples,
    integer_pivot,
)
from tcompiler.algorithms.targets import own_cores
from tcompiler.backends.mpi.agreement import is_same_everywhere
from tcompiler.backends.mpi.dense import summed
from tcompiler.backends.mpi.tensor import DistributedTensor, shares_of
from tcompiler.backends.mpi.world import World
from tcompiler.errors import InvalidValue
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array
from tcompiler.planner.ranks.balance import tensor_grid
from tcompiler.planner.ranks.grid import Grid, even_cuts
from tcompiler.storage.copies import Borrowed, Copies
from tcompiler.storage.formats import SYMMETRIC
from tcompiler.storage.slices import cut


class SharedRows:
    """`own` are this process's rows, which may be none, and `shape` is that of all.

    Making it and its methods are collective, and the methods give every rank the same bits.
    """

    def __init__(self, X: Any, target: Target | None) -> None:
        self.cores, self._team = own_cores(target), Team(target)
        if isinstance(X, DistributedTensor) and (world := self._team.world):
            check_matrix(X, X.format == SYMMETRIC)
            self.shape, self.own = X.shape, checked_samples(self._whole_rows(X, world))
        else:
            self.own = checked_samples(X)
            self.shape = self.own.shape
            if (world := self._team.world) and world.size > 1:
                self.own = self._share_of(self.own, world)

    def summed(self, part: Array) -> Array:
        """The sum of a vector from each rank."""
        if not (world := self._team.world) or world.size == 1:
            return part
        return summed(world, part, Grid.whole(part.shape, world.size))

    def first(self, vector: Array | None) -> Array:
        """That of the first rank that has one."""
        return next(each for each in self._team.everyones(vector) if each is not None)

    def pivot(self) -> Array | None:
        """The `integer_pivot` of all the rows."""
        if self.own.dtype.kind not in "iu":
            return None
        found = self._team.everyones([integer_pivot(self.own)] if self.own.shape[0] else [])
        pivots = [pivot for listed in found for pivot in listed]
        if any(pivot is None for pivot in pivots):
            return None
        return np.where(np.all(np.array(pivots), axis=0), np.array(pivots[0]), 0)

    def _whole_rows(self, X: DistributedTensor, world: World) -> Any:
        shares = shares_of(X)
        if shares.world is not world:
            raise InvalidValue("X lies on other ranks than this target's; gather() it first")
        world.check_in((X.shape, X.dtype, X.format, shares.grid.parts))
        if shares.grid.parts == (world.size, 1):
            return shares.share
        grid = tensor_grid(X.shape, world.size, shares.held.sample, (world.size, 1))
        rows = shares.on(grid, self.cores.threads or 1)
        return Borrowed(rows.primary) if isinstance(rows, Copies) else rows

    def _share_of(self, X: Samples, world: World) -> Samples:
        """An equal part of the rows of a plain matrix, or if it is sparse, of its entries."""
        if not is_same_everywhere(world, X):
            raise InvalidValue(
                "X differs among the ranks; pass the same on all, or scatter that of one; or give "
                "each rank a MomentAccumulator with no target for its own rows, and merge those"
            )
        cuts = even_cuts(X.shape[0], world.size)
        if isinstance(X, np.ndarray):
            return X[cuts[world.rank] : cuts[world.rank + 1]]
        if X.primary.count:
            cuts[1:-1] = X.primary.coordinates_at(even_cuts(X.primary.count, world.size)[1:-1], 0)
        return Borrowed(cut(X.primary, [0], *cuts[world.rank : world.rank + 2].tolist()))
