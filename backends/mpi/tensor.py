"""`DistributedTensor`: a tensor of which each rank holds one box."""

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NoReturn

import numpy as np

from tcompiler.backends.mpi import sparse
from tcompiler.backends.mpi.dense import Fetch, route
from tcompiler.backends.mpi.world import World
from tcompiler.errors import InvalidType
from tcompiler.native.memory import Array, DType
from tcompiler.planner.ranks.grid import Grid
from tcompiler.planner.ranks.stages import Held
from tcompiler.planner.ranks.words import Touched
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace
from tcompiler.storage.convert import convert
from tcompiler.storage.copies import Copies
from tcompiler.storage.formats import SYMMETRIC, Format
from tcompiler.storage.opaque import Opaque
from tcompiler.storage.statistics import Statistics
from tcompiler.storage.symmetric import from_packed
from tcompiler.storage.tensor import SparseTensor, with_copies

Share = Array | Copies

_KEPT_PLACINGS = 2
_serials = itertools.count()


class Shares:
    """This rank's `share` of a tensor that lies as `held` says, and what is known of the others'.

    A sparse share counts its coordinates from its box's corner. `flags` tells where a dense
    intermediate is present. Everything here but the arrays is the same on all ranks.
    """

    def __init__(self, world: World, held: Held, share: Share, flags: Array | None = None) -> None:
        assert held.grid is not None
        self.world, self.grid, self.share, self.flags = world, held.grid, share, flags
        self.serial, self.uses, self.counts = next(_serials), 0, list[int]()
        # By this, ranks can tell that they mean the same tensor.
        self.birth = world.meetings
        tensor = held.tensor
        if isinstance(share, Copies):
            self.counts = world.everyones(share.primary.count)
            tensor = replace(tensor, statistics=Statistics(tensor.shape, sum(self.counts)))
        self.held = replace(held, tensor=tensor)
        # The tensor as calls have wanted it: a dense one's shares, or a sparse one's whole blocks.
        self._placings: dict[Hashable, tuple[Grid, Share]] = {}
        self._made: dict[Hashable, tuple[Grid, Share]] = {}
        self._touched: dict[tuple[int, int], Touched] = {}

    def placings(self) -> Iterator[tuple[Grid, Share]]:
        yield self.grid, self.share
        yield from self._placings.values()

    def keep(self, grid: Grid, share: Share) -> None:
        """For later calls: this one goes on as it was planned."""
        self._made[grid.key] = grid, share

    def start_call(self) -> None:
        """A call that failed may have got further on some ranks than on others."""
        self._made = {}

    def end_call(self) -> None:
        """Only once the call has succeeded on all ranks."""
        self.uses += 1
        if self._made:
            self._placings = dict([*(self._placings | self._made).items()][-_KEPT_PLACINGS:])
            self._made = {}

    def entries(self) -> list[Array]:
        """The coordinates and values of this rank's share of a sparse tensor."""
        assert isinstance(self.share, Copies)
        corner = self.grid.low[self.world.rank].tolist()
        return sparse.entries_at(self.share.primary, corner, self.held.tensor.shape)

    def on(self, grid: Grid, threads: int) -> Share:
        """This rank's block on any grid. Collective, unless the tensor lies so already."""
        if grid.key == self.grid.key:
            return self.share
        if isinstance(self.share, Copies):
            return Copies(sparse.sent_to_blocks(self.world, self.entries(), grid, threads))
        return route(Fetch, self.world, self.grid, grid)(self.share)

    def touched(self, their_mode: int, mode: int) -> Touched:
        """The rows of a dense tensor that each rank's entries meet. Collective at first."""
        if (their_mode, mode) not in self._touched:
            assert isinstance(self.share, Copies)
            flags = np.zeros(self.share.shape[mode], bool)
            flags[self.share.primary.entries()[0][mode]] = True
            everyones = zip(self.world.everyones(np.packbits(flags)), self.grid.low, strict=True)
            rows = (np.flatnonzero(np.unpackbits(bits)) + at[mode] for bits, at in everyones)
            self._touched[their_mode, mode] = Touched(their_mode, tuple(rows))
        return self._touched[their_mode, mode]


class DistributedTensor(Opaque):
    """An immutable dense, sparse or symmetric tensor, of which each rank holds a block.

    `tcompiler.MPI`'s `scatter` and `read` make one, and so do kernels on that target.
    """

    __slots__ = ("__weakref__", "_format", "_labels", "_shares", "_symmetric")
    _INSTEAD = "call gather(), or write the expression in a program for its target"

    def __init__(
        self,
        shares: Shares,
        format: Format | None = None,
        symmetric: bool = False,
        labels: dict[str, Array] | None = None,
    ) -> None:
        if not isinstance(shares, Shares):
            raise InvalidType("make a DistributedTensor with scatter or read of a tcompiler.MPI")
        self._shares, self._symmetric, self._labels = shares, symmetric, labels
        self._format = format or shares.held.tensor.format

    @property
    def _tensor(self) -> Tensor:
        return self._shares.held.tensor

    @property
    def shape(self) -> tuple[int, ...]:
        """The extents of the whole tensor."""
        return self._tensor.shape

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._tensor.dtype

    @property
    def format(self) -> str:
        """The format that `gather` gives."""
        return SYMMETRIC if self._symmetric else str(self._format or "dense")

    @property
    def nnz(self) -> int:
        """The entries that all ranks store together."""
        return sum(self.nnz_by_rank)

    @property
    def nnz_by_rank(self) -> tuple[int, ...]:
        """The entries that each rank stores; of a dense tensor, all its elements."""
        return tuple(map(int, self._shares.counts or self._shares.grid.sizes))

    @property
    def labels(self) -> dict[str, Array] | None:
        """Each mode's name, in order, and the label of each of its coordinates; or None."""
        return self._labels and {name: labels.copy() for name, labels in self._labels.items()}

    @property
    def slices(self) -> tuple[slice, ...]:
        """Where this rank's block lies: in each mode, or among a symmetric one's unique entries."""
        return self._shares.grid.box(self._shares.world.rank)

    @property
    def local(self) -> Any:
        """This rank's block: a read-only array, or a `SparseTensor` that counts from its corner."""
        if isinstance(share := self._shares.share, Copies):
            return with_copies(share)
        view = share.view()
        view.flags.writeable = False
        return view

    def gather(self) -> Any:
        """The whole tensor, on every rank. All of them must call this."""
        shares, world, tensor = self._shares, self._shares.world, self._tensor
        whole = shares.grid.uncut
        with world.together("gather", shares.birth, tensor.shape, tensor.dtype, self.format):
            if isinstance(shares.share, Copies):
                assert self._format is not None
                listed = sparse.sent_to_blocks(world, shares.entries(), whole, world.cores)
                result = SparseTensor(convert(listed, self._format, world.cores))
                return result.with_labels(self._labels) if self._labels else result
            fetch = route(Fetch, world, shares.grid, whole)
            array = fetch(shares.share)
            array = array.copy() if fetch.at_home else array
            return from_packed(array, self.ndim, self.shape[0]) if self._symmetric else array

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise InvalidType("a DistributedTensor is never gathered implicitly; call gather()")

    def __reduce__(self) -> NoReturn:
        raise InvalidType("a DistributedTensor belongs to its ranks; gather() it, or keep .local")

    def __repr__(self) -> str:
        grid = " x ".join(map(str, self._shares.grid.parts))
        entries = f", nnz={self.nnz}" * bool(self._format)
        return (
            f"DistributedTensor(shape={self.shape}{entries}, dtype={self.dtype}, "
            f"format={self.format!r}, on {grid} rank{'s' * (grid != '1')})"
        )


def shares_of(tensor: DistributedTensor) -> Shares:
    """A tensor's arrays, for the rest of the package."""
    return tensor._shares
