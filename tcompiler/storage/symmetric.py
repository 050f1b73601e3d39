"""`SymmetricTensor`, and making one from a dense array."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tcompiler.errors import InvalidAxis, InvalidType, InvalidValue, OutOfMemory
from tcompiler.native.host import usable_cores
from tcompiler.native.memory import Array, DType, allocate
from tcompiler.storage import packing
from tcompiler.storage.opaque import Opaque

_ENTRIES_A_CHUNK = 1 << 16


class SymmetricTensor(Opaque):
    """An immutable tensor that no order of its modes changes. Each unique entry is stored once.

    Make one with `tcompiler.moment`, or with the format "symmetric".
    """

    __slots__ = ("__weakref__", "_packed", "_shape")
    _INSTEAD = (
        "call to_dense() or numpy.allclose, which expand it, or write the expression, as in "
        'tcompiler.compile("L[a,b] = 2 * K[a,b]", formats={"L": "symmetric"})'
    )
    _packed: Array
    _shape: tuple[int, ...]

    def __init__(self, *_: object, **__: object) -> None:
        raise InvalidType('make a SymmetricTensor with tcompiler.asarray(x, format="symmetric")')

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each mode."""
        return self._shape

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self._shape)

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._packed.dtype

    @property
    def nbytes(self) -> int:
        """The bytes of the unique entries."""
        return self._packed.nbytes

    @property
    def format(self) -> str:
        """Always "symmetric"."""
        return "symmetric"

    def to_dense(self) -> Array:
        """A new array of all the entries."""
        dense = allocate(self.shape, self.dtype, f"a dense array of shape {self.shape}")
        if dense.size:
            fibres = dense.reshape(-1, self.shape[0])
            packing.expand(self._packed, offsets_of(self), 0, fibres, usable_cores())
        return dense

    def __getitem__(self, key: Any) -> Any:
        """An entry, or a new array of those that NumPy would select from the dense tensor."""
        items = key if isinstance(key, tuple) else (key,)
        if len(items) == self.ndim and all(map(_is_integer, items)):
            return self._entry([*map(int, items)])
        modes = [self._selected(mode, key) for mode in range(self.ndim)]
        result = allocate(np.shape(modes[0]), self.dtype, "the selection from a SymmetricTensor")
        table, flat = offsets_of(self), result.reshape(-1)
        for run in _chunks(result.size):
            coordinates = np.stack([mode.flat[run] for mode in modes])
            flat[run] = self._packed[packing.positions(coordinates, table)]
        return result if isinstance(modes[0], np.ndarray) else result[()]

    def _entry(self, coordinates: list[int]) -> Any:
        extent = self.shape[0]
        for mode, coordinate in enumerate(coordinates):
            if not -extent <= coordinate < extent:
                raise InvalidAxis(
                    f"index {coordinate} is out of range for mode {mode} of extent {extent}"
                )
        ordered = sorted(coordinate % extent for coordinate in coordinates)
        return self._packed[sum(math.comb(i + k, k + 1) for k, i in enumerate(ordered))]

    def _selected(self, mode: int, key: Any) -> Any:
        """The coordinate in `mode` of each entry that `key` selects. Slices take no memory."""
        extent = self.shape[0]
        along = np.arange(extent, dtype=np.min_scalar_type(extent))
        along = along.reshape(extent, *[1] * (self.ndim - 1 - mode))
        try:
            return np.broadcast_to(along, self.shape)[key]
        except MemoryError as error:
            raise OutOfMemory(
                f"the selection from a SymmetricTensor is too large: {error}"
            ) from None
        except (IndexError, OverflowError, TypeError, ValueError) as error:
            kind = InvalidType if isinstance(error, TypeError) else InvalidAxis
            raise kind(f"cannot index a SymmetricTensor of shape {self.shape}: {error}") from None

    def __setitem__(self, key: object, value: object) -> None:
        raise InvalidType("a SymmetricTensor is immutable; to_dense() gives an array to change")

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise InvalidValue("a SymmetricTensor cannot become an array without a copy")
        dense = self.to_dense()
        return dense if dtype is None else dense.astype(dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return from_packed, (self._packed, self.ndim, self.shape[0])

    def __repr__(self) -> str:
        return f"SymmetricTensor(shape={self.shape}, dtype={self.dtype}, nbytes={self.nbytes})"


def check_packed_shape(shape: tuple[int, ...], order: int, extent: int) -> None:
    if order < 1 or shape != (packing.packed_size(order, extent),):
        raise InvalidValue(
            f"an array of shape {shape} is not the unique entries of a symmetric tensor "
            f"of order {order} and extent {extent}"
        )


def from_packed(packed: Array, order: int, extent: int) -> SymmetricTensor:
    """A tensor that takes over a flat array in the order of `packing`, without a copy."""
    check_packed_shape(packed.shape, order, extent)
    packed = np.require(packed, packed.dtype.newbyteorder("="), ["C", "A"])
    tensor = object.__new__(SymmetricTensor)
    tensor._packed = np.frombuffer(packed.data.toreadonly(), packed.dtype)
    tensor._shape = (extent,) * order
    return tensor


def packed_of(tensor: SymmetricTensor) -> Array:
    """A tensor's read-only unique entries, for the rest of the package."""
    return tensor._packed


def offsets_of(tensor: SymmetricTensor) -> Array:
    return packing.offsets(tensor.ndim, tensor.shape[0])


def dense_runs(tensor: SymmetricTensor) -> Iterator[tuple[slice, Array]]:
    """The dense tensor, a few fibres along its last mode at a time, and their numbers."""
    table, extent = offsets_of(tensor), tensor.shape[0]
    count = extent ** (tensor.ndim - 1) if extent else 0
    for run in _chunks(count, -(-_ENTRIES_A_CHUNK // max(extent, 1))):
        fibres = np.empty((run.stop - run.start, extent), tensor.dtype)
        packing.expand(tensor._packed, table, run.start, fibres, threads=1)
        yield run, fibres


def in_type(tensor: SymmetricTensor, dtype: DType) -> SymmetricTensor:
    if tensor.dtype == dtype:
        return tensor
    with np.errstate(over="ignore"):
        return from_packed(tensor._packed.astype(dtype), tensor.ndim, len(tensor))


def from_dense(dense: object) -> SymmetricTensor:
    """An array's entries at sorted coordinates, if the others differ only by rounding."""
    if isinstance(dense, SymmetricTensor):
        return dense
    if not isinstance(dense, np.ndarray):
        raise InvalidType(
            "a symmetric tensor stores its zeros, so a sparse one must be made dense first; "
            "call to_dense() (--format dense)"
        )
    if len(set(dense.shape)) != 1:
        raise InvalidValue(
            f"a symmetric tensor has one or more modes of equal extent, not shape {dense.shape}"
        )
    order, extent = dense.ndim, len(dense)
    table = packing.offsets(order, extent)
    packed = allocate((packing.packed_size(order, extent),), dense.dtype, "a symmetric tensor")
    # The largest finite entry of each slice is the scale of the rounding in that slice.
    scales = np.zeros(extent)
    for run in _chunks(len(packed)):
        coordinates = packing.coordinates_at(run.start, run.stop, table)
        packed[run] = dense[tuple(coordinates)]
        if dense.dtype.kind in "fc":
            sizes = np.nan_to_num(np.abs(packed[run]), posinf=0).astype(np.float64)
            for mode in coordinates:
                np.maximum.at(scales, mode, sizes)
    tensor = from_packed(packed, order, extent)
    if order > 1:
        _check_against(tensor, dense, scales)
    return tensor


def _check_against(tensor: SymmetricTensor, dense: Array, scales: Array) -> None:
    inexact = dense.dtype.kind in "fc"
    allowed = scales * float(np.finfo(dense.dtype).eps) ** (2 / 3) if inexact else scales
    for run, kept in dense_runs(tensor):
        leading = np.unravel_index(np.arange(run.start, run.stop), dense.shape[:-1])
        given = dense[leading]
        wrong = given != kept
        if inexact and wrong.any():
            limit = np.minimum.outer(allowed[np.stack(leading)].min(axis=0), allowed)
            with np.errstate(all="ignore"):
                wrong &= ~((np.abs(given - kept) <= limit) | np.isnan(given) & np.isnan(kept))
        if wrong.any():
            fibre, last = np.argwhere(wrong)[0]
            entry = [*(int(mode[fibre]) for mode in leading), int(last)]
            raise InvalidValue(
                f"the tensor is not symmetric: entry {sorted(entry)} is {kept[fibre, last]}, "
                f"and entry {entry} is {given[fibre, last]}"
            )


def _chunks(count: int, step: int = _ENTRIES_A_CHUNK) -> Iterator[slice]:
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def _is_integer(item: object) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)
