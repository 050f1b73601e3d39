"""`SparseTensor`, and `sparse`, which makes one from a user's arrays."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.forking import no_fork
from tcompiler.native.host import usable_cores
from tcompiler.native.memory import Array, DType
from tcompiler.native.shortage import within_memory
from tcompiler.records import replace
from tcompiler.storage import convert, foreign
from tcompiler.storage.copies import Copies
from tcompiler.storage.elements import MAX_MODES, checked_shape, coordinate_type, element_type
from tcompiler.storage.formats import Format, coo, parse_format
from tcompiler.storage.labels import checked_labels
from tcompiler.storage.layout import Layout
from tcompiler.storage.opaque import Opaque


class SparseTensor(Opaque):
    """An immutable sparse tensor. Make one with `tcompiler.sparse` or `tcompiler.read`."""

    __slots__ = ("__weakref__", "_copies", "_labels")
    _INSTEAD = (
        "use its values or to_dense(), or write the expression, as in "
        'tcompiler.evaluate("y[i] = A[i,j] * x[j]", A=A, x=x)'
    )

    def __init__(self, layout: Layout | None = None, /, *_: object, **__: object) -> None:
        if not isinstance(layout, Layout):
            raise InvalidType("make a SparseTensor with tcompiler.sparse or tcompiler.read")
        self._copies = Copies(layout)
        self._labels: dict[str, Array] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each mode."""
        return self._copies.primary.shape

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The element type."""
        return self._copies.primary.values.dtype

    @property
    def nnz(self) -> int:
        """The number of stored entries, stored zeros included."""
        return self._copies.primary.count

    @property
    def format(self) -> str:
        """How the entries are stored, such as "csr" or "csf(2,0,1)"."""
        return str(self._copies.primary.format)

    @property
    def coords(self) -> tuple[Array, ...]:
        """One read-only index array a mode, in row-major order whatever the format."""
        return tuple(map(_read_only, self._listed().levels[0].coordinates))

    @property
    def values(self) -> Array:
        """The read-only stored values, in the order of `coords`."""
        primary = self._copies.primary
        in_order = primary.format.order == tuple(range(self.ndim)) and not primary.format.blocks
        return _read_only((primary if in_order else self._listed()).values.reshape(-1))

    @property
    def labels(self) -> dict[str, Array] | None:
        """Each mode's name, in order, and the label of each of its coordinates; or None."""
        if self._labels is None:
            return None
        return {name: labels.copy() for name, labels in self._labels.items()}

    def with_labels(self, labels: Mapping[str, ArrayLike] | None) -> "SparseTensor":
        """The same entries, not copied, with these `labels`."""
        labelled = with_copies(self._copies)
        labelled._labels = None if labels is None else checked_labels(labels, self.shape)
        return labelled

    @within_memory
    def _listed(self) -> Layout:
        return self._copies.get(coo(range(self.ndim)), usable_cores())

    @within_memory
    def to_dense(self) -> Array:
        """A new array, with zeros for the absent entries, if memory can hold it."""
        return convert.to_dense(self._copies.primary, f"a dense array of shape {self.shape}")

    @within_memory
    def to_format(self, format: str) -> Any:
        """The same tensor in another format; for "dense", a NumPy array."""
        parsed = parse_format(format, self.ndim)
        if parsed is None:
            return self.to_dense()
        if parsed == self._copies.primary.format:
            return self
        converted = SparseTensor(self._copies.get(parsed, usable_cores(), keep=False))
        converted._labels = self._labels
        return converted

    def to_scipy(self) -> Any:
        """A SciPy sparse array with buffers of its own: CSR or CSC if this is, or else COO."""
        return foreign.scipy.make(self._common_layout())

    def to_pydata(self) -> Any:
        """A pydata/sparse array with buffers of its own: GCXS if this is CSR or CSC, or COO."""
        return foreign.pydata.make(self._common_layout())

    def to_torch(self) -> Any:
        """A PyTorch tensor with buffers of its own: CSR or CSC if this is, or coalesced COO."""
        return foreign.torch.make(self._common_layout())

    def to_pyttb(self) -> Any:
        """A `pyttb.sptensor` with buffers of its own."""
        return foreign.pyttb.make(self._common_layout(keeps=()))

    def _common_layout(self, keeps: tuple[str, ...] = ("csr", "csc")) -> Layout:
        """The entries in a format that other libraries have: one that it `keeps`, or COO."""
        return copies_of(self if self.format in keeps else self.to_format("coo")).primary

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise InvalidType("a SparseTensor is never made dense implicitly; call to_dense()")

    def __reduce__(self) -> tuple[Any, ...]:
        columns, values = self._copies.primary.entries()
        state = (None, {"_labels": self._labels})
        return sparse, (columns, values, self.shape, self.format), state

    def __repr__(self) -> str:
        return (
            f"SparseTensor(shape={self.shape}, nnz={self.nnz}, "
            f"dtype={self.dtype}, format={self.format!r})"
        )

    def _repr_html_(self) -> str:
        with no_fork():
            from tcompiler.storage import preview

        return preview.as_html(self._copies.primary, self._labels)


def copies_of(tensor: SparseTensor) -> Copies:
    """A tensor's arrays, for the rest of the package."""
    return tensor._copies


def with_copies(copies: Copies) -> SparseTensor:
    """A tensor that shares these arrays, and the copies that are made of them."""
    tensor = SparseTensor(copies.primary)
    tensor._copies = copies
    return tensor


def transposed(tensor: SparseTensor, modes: Sequence[int]) -> SparseTensor:
    """The tensor with its modes in another order. Only the format's names for them change."""
    layout = tensor._copies.primary
    format = layout.format
    levels = (replace(level, modes=tuple(map(modes.index, level.modes))) for level in format.levels)
    format = replace(format, levels=tuple(levels))
    shape = tuple(layout.shape[mode] for mode in modes)
    result = SparseTensor(replace(layout, shape=shape, format=format))
    if tensor._labels:
        labels = list(tensor._labels.items())
        result._labels = dict(labels[mode] for mode in modes)
    return result


def _read_only(array: Array) -> Array:
    # Through a read-only buffer, so that the flag cannot be set back: kernels trust these arrays.
    return np.frombuffer(array.data.toreadonly(), array.dtype)


@within_memory
def sparse(
    coords: Sequence[ArrayLike] | Array,
    values: ArrayLike,
    shape: Iterable[int] | None = None,
    format: str | None = None,
) -> SparseTensor:
    """A sparse tensor from one index array a mode, as `numpy.nonzero` gives, and their values.

    Entries may come in any order, and duplicates are summed. One value serves for all entries.
    Without `shape`, each extent is the largest coordinate plus one. The default format is "coo".
    """
    columns = _index_arrays(coords)
    extents = None if shape is None else checked_shape(shape)
    if extents is not None and not any(len(column) for column in columns):
        columns = [np.empty(0, np.int64)] * len(extents)
    if extents is not None and len(extents) != len(columns):
        raise InvalidValue(
            f"coords has {counted(len(columns), 'index array')}, "
            f"and shape {extents} has {counted(len(extents), 'mode')}; "
            "give one index array a mode, as numpy.nonzero does"
        )
    if not 1 <= len(columns) <= MAX_MODES:
        raise InvalidValue(f"a sparse tensor has 1 to {MAX_MODES} modes, not {len(columns)}")
    stored = _value_array(values, len(columns[0]))
    if extents is None:
        if not len(stored):
            raise InvalidValue("a tensor with no entries needs a shape")
        extents = checked_shape(max(int(column.max()) + 1, 1) for column in columns)
    arrays = [*map(_owned_coordinates, itertools.count(), columns, extents)]
    arrays.append(stored)
    del stored
    return from_entries(arrays, extents, _sparse_format(format, len(extents)))


def from_entries(
    arrays: list[Array], shape: tuple[int, ...], format: Format | None = None
) -> SparseTensor:
    """A tensor that takes over checked arrays; `convert.assemble` says what they must be."""
    format = format or coo(range(len(shape)))
    return SparseTensor(convert.assemble(arrays, shape, format, usable_cores()))


def _sparse_format(text: str | None, ndim: int) -> Format:
    parsed = parse_format("coo" if text is None else text, ndim)
    if parsed is None:
        raise InvalidValue(f"format {text!r} is not sparse; call to_dense() for a NumPy array")
    return parsed


def _index_arrays(coords: Sequence[ArrayLike] | Array) -> list[Array]:
    advice = "coords is one integer array a mode, as numpy.nonzero gives"
    try:
        columns = [np.asarray(column) for column in itertools.islice(coords, MAX_MODES + 1)]
    except (TypeError, ValueError):
        raise InvalidType(advice) from None
    if len(columns) > MAX_MODES:
        raise InvalidValue(f"coords has more than {MAX_MODES} index arrays; {advice}")
    for mode, column in enumerate(columns):
        if column.ndim != 1:
            raise InvalidValue(f"coords[{mode}] has shape {column.shape}; {advice}")
        if column.dtype.kind not in "iu" and column.size:
            raise InvalidType(f"coords[{mode}] has element type {column.dtype}; {advice}")
        if len(column) != len(columns[0]):
            raise InvalidValue(
                f"coords[0] has {counted(len(columns[0]), 'entry')}, "
                f"and coords[{mode}] has {len(column)}"
            )
    return columns


def _value_array(values: ArrayLike, count: int) -> Array:
    try:
        given = np.asarray(values)
    except ValueError as error:
        raise InvalidValue(f"values is not an array: {error}") from None
    dtype = element_type(given.dtype, "values")
    if given.shape not in ((), (count,)):
        raise InvalidValue(
            f"each index array has {counted(count, 'entry')}, and values has shape {given.shape}; "
            "coords is one index array a mode, as numpy.nonzero gives"
        )
    return np.array(np.broadcast_to(given, count), dtype, order="C")


def check_coordinates(mode: int, column: Array, extent: int, first_entry: int = 0) -> None:
    if len(column) and not (column.min() >= 0 and int(column.max()) < extent):
        entry = int(np.argmax((column < 0) | (column >= extent)))
        raise InvalidValue(
            f"entry {first_entry + entry} has coordinate {column[entry]} in mode {mode}, "
            f"which is out of range for extent {extent}"
        )


def _owned_coordinates(mode: int, column: Array, extent: int) -> Array:
    check_coordinates(mode, column, extent)
    return np.array(column, coordinate_type(extent), order="C")
