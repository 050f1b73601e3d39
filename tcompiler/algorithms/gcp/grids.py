"""The processor grid of a run, and each rank's block of the data on it."""

import time

from tcompiler.algorithms.fitting.blocks import block_on, is_sparse
from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.observations import Observations
from tcompiler.algorithms.gcp.partition import MPIPartition, Partition
from tcompiler.algorithms.gcp.replicas import Replicas
from tcompiler.backends.mpi.tensor import shares_of
from tcompiler.kernel.ranks import MPI, Target
from tcompiler.planner.ranks import balance

_GRIDS_TIMED, _TIMINGS = 5, 5


def divided(data: Data, rank: int, target: Target, tune: bool) -> tuple[Partition, Observations]:
    """The processes of `target`, and this one's block."""
    if not isinstance(target, MPI):
        return Partition(data.shape), Observations(data.tensor, data.mask)
    shape, parts, shares = data.shape, target._grid, shares_of(data.tensor)
    assert parts is None or isinstance(parts, tuple)
    choices, sample = [parts], shares.held.sample
    if tune and parts is None:
        choices = balance.storage_order(shape, target.size)[:_GRIDS_TIMED].tolist()
    grids = [balance.tensor_grid(shape, target.size, sample, choice) for choice in choices]
    # Cuts a little different are not worth moving the data for.
    grids = [shares.grid if grid.parts == shares.grid.parts else grid for grid in grids]
    if len(grids) > 1:
        grids.sort(key=lambda grid: _seconds_to_sum(MPIPartition(grid, target), rank))
    tensor, mask = block_on(data.tensor, grid := grids[0], target.threads), data.mask
    if mask is not None:
        # The tensor stores exactly the entries of a sparse mask.
        mask = tensor if is_sparse(mask) else block_on(mask, grid, target.threads)
    team = MPIPartition(grid, target) if target.size > 1 else Partition(shape)
    return team, Observations(tensor, mask)


def _seconds_to_sum(team: MPIPartition, rank: int) -> float:
    """The slowest rank's best time for the messages of one step."""
    replicas, times = Replicas(team, Factors(team.block_shape, rank)), []
    for _ in range(_TIMINGS):
        began = time.perf_counter()
        replicas.add_up()
        replicas.spread()
        times.append(time.perf_counter() - began)
    return max(team.everyones(min(times)))
