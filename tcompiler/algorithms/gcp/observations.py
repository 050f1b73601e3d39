"""The observed cells of a tensor, or of one block of it, and the strata that they fall in."""

import math
from typing import Any

import numpy as np

from tcompiler.algorithms.gcp.partition import Partition
from tcompiler.algorithms.gcp.strata import (
    COORDINATE,
    DenseCells,
    Entries,
    Listing,
    SparseCells,
    Stratum,
    Tickets,
)
from tcompiler.errors import InvalidValue
from tcompiler.lazy import lazy
from tcompiler.native.memory import Array, require
from tcompiler.records import record
from tcompiler.storage.tensor import SparseTensor

MAX_EXTENT = int(np.iinfo(COORDINATE).max)


class Observations:
    """`tensor` and `mask` are as `Data` has them, in float64. A block may have no cells."""

    def __init__(self, tensor: Any, mask: Any = None) -> None:
        self.tensor, self._mask = tensor, mask
        self.shape: tuple[int, ...] = tuple(tensor.shape)
        if max(self.shape) > MAX_EXTENT:
            raise InvalidValue(f"X has shape {self.shape}; gcp takes extents up to {MAX_EXTENT:,}")
        self.is_masked = mask is not None
        self.is_dense = mask is None and not isinstance(tensor, SparseTensor)

    @lazy
    def count(self) -> int:
        return len(self.listed.values) if self.is_masked else math.prod(self.shape)

    @property
    def stored(self) -> int:
        """How many of the cells are in memory."""
        return self.count if self.is_dense else len(self.listed.values)

    @lazy
    def nonzero_count(self) -> int:
        return int(np.count_nonzero(self.tensor if self.is_dense else self.listed.values))

    @lazy
    def listed(self) -> Listing:
        """With a mask, every observed cell; without, the nonzeros."""
        tensor, mask = self.tensor, self._mask
        if isinstance(mask, SparseTensor):
            return Listing(tensor.coords, tensor.values)
        if not isinstance(tensor, SparseTensor):
            chosen = tensor != 0 if mask is None else mask
            return Listing(_true_cells(chosen), tensor[chosen])
        if mask is None:
            return Listing(tensor.coords, tensor.values).where(tensor.values != 0)
        coords, cells = _true_cells(mask), np.flatnonzero(mask)
        values = np.zeros(len(cells))
        values[cells.searchsorted(np.ravel_multi_index(tensor.coords, self.shape))] = tensor.values
        return Listing(coords, values)

    @lazy
    def everything(self) -> Stratum:
        if self.is_dense:
            return DenseCells(self.tensor)
        if self.is_masked:
            return Entries(self.listed)
        return SparseCells(self.shape, self.nonzeros, zeros_only=False)

    @lazy
    def nonzeros(self) -> Entries:
        return Entries(self.listed.where(self.listed.values != 0))

    @lazy
    def tickets(self) -> Tickets:
        return Tickets(self.shape, self.listed.coords)

    @lazy
    def zeros(self) -> Stratum:
        if self.is_masked:
            return Entries(self.listed.where(self.listed.values == 0))
        if self.count > 2 * self.nonzero_count:
            return SparseCells(self.shape, self.nonzeros, zeros_only=True)
        # Most draws would be rejected, and the zeros are the shorter list.
        is_zero = np.ones(self.shape, bool)
        is_zero[tuple(self.listed.coords)] = False
        return Entries(Listing(_true_cells(is_zero), np.zeros(self.count - self.nonzero_count)))


@record
class Census:
    """What `Observations` would say of the whole tensor."""

    shape: tuple[int, ...]
    count: int
    nonzero_count: int
    is_dense: bool
    is_masked: bool


def census(observed: Observations, team: Partition) -> Census:
    counts = zip(*team.everyones((observed.count, observed.nonzero_count)), strict=True)
    count, nonzero_count = map(sum, counts)
    return Census(team.shape, count, nonzero_count, observed.is_dense, observed.is_masked)


def is_scarce(observed: Observations | Census) -> bool:
    """Whether under 1% of the cells are nonzeros."""
    return 100 * observed.nonzero_count < observed.count


def _true_cells(flags: Array) -> list[Array]:
    count = int(np.count_nonzero(flags))
    require(count * (12 * flags.ndim + 16), f"listing {count:,} cells")
    return [column.astype(COORDINATE) for column in np.nonzero(flags)]
