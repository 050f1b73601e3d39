"""The cells at which a model is asked for its values."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.io.problems import listed
from tcompiler.kernel.conversion import asarray
from tcompiler.native.memory import Array
from tcompiler.storage.tensor import SparseTensor

_ADVICE = "coords is one integer array a mode, as numpy.nonzero gives"


def checked_coordinates(
    coords: Any, shape: tuple[int, ...], labels: dict[str, Array] | None
) -> list[Array]:
    """An array of valid coordinates for each mode, all of one shape."""
    if isinstance(coords, DistributedTensor):
        raise InvalidType(
            "coords is distributed; for this rank's entries, pass the coordinates of its .local "
            "plus the starts of its .slices"
        )
    if hasattr(coords, "nnz") or getattr(coords, "is_sparse", False):
        coords = _entries(
            coords if isinstance(coords, SparseTensor) else asarray(coords), shape, labels
        )
    if hasattr(coords, "keys"):
        coords = _by_label(coords, labels)
    if not isinstance(coords, Iterable) or getattr(coords, "ndim", 1) == 0:
        raise InvalidType(f"{_ADVICE}, not {type(coords).__name__}")
    given = list(itertools.islice(coords, len(shape) + 1))
    if len(given) != len(shape):
        raise InvalidValue(
            f"the model has {counted(len(shape), 'mode')}, and coords has "
            f"{'more' if len(given) > len(shape) else len(given)} "
            f"index array{'s' * (len(given) != 1)}; {_ADVICE} "
            "(transpose an array that has a row a cell)"
        )
    columns = list(map(_checked_column, itertools.count(), given, shape))
    try:
        return list(np.broadcast_arrays(*columns))
    except ValueError:
        shapes = ", ".join(str(column.shape) for column in columns)
        raise InvalidValue(f"index arrays of shapes {shapes} do not broadcast") from None


def _checked_column(mode: int, given: Any, extent: int) -> Array:
    try:
        column = np.asarray(given)
    except (TypeError, ValueError):
        raise InvalidType(f"coords[{mode}] is not an array; {_ADVICE}") from None
    if column.size and column.dtype.kind not in "iu":
        by_label = "; labels go in a dict, by the modes' names" * (column.dtype.kind in "USOM")
        raise InvalidType(f"coords[{mode}] has element type {column.dtype}; {_ADVICE}{by_label}")
    if column.size and not 0 <= int(column.min()) <= int(column.max()) < extent:
        wrong = column.min() if column.min() < 0 else column.max()
        raise InvalidValue(f"coordinate {wrong} in mode {mode} is out of range for extent {extent}")
    return column.astype(np.int64, copy=False)


def _entries(tensor: Any, shape: tuple[int, ...], labels: dict[str, Array] | None) -> Any:
    """A labelled tensor, such as a table of held-out events, may number its cells otherwise."""
    if not isinstance(tensor, SparseTensor):
        raise InvalidType(f"{_ADVICE}, or a sparse tensor")
    if labels and (own := tensor.labels) and tensor.ndim == len(shape):
        names = list(own if own.keys() == labels.keys() else labels)
        modes = zip(names, own.values(), tensor.coords, strict=True)
        return {name: theirs[column] for name, theirs, column in modes}
    if tensor.shape != shape:
        raise InvalidValue(f"the tensor has shape {tensor.shape}, and the model has {shape}")
    return tensor.coords


def _by_label(cells: Mapping[str, Any], labels: dict[str, Array] | None) -> list[Array]:
    if labels is None:
        raise InvalidValue(f"the model has no labels; {_ADVICE}")
    if missing := labels.keys() - set(cells.keys()):
        raise InvalidValue(f"coords lacks the mode {min(missing)!r}; give {listed(labels)}")
    return [_places(name, known, np.asarray(cells[name])) for name, known in labels.items()]


def _places(name: str, known: Array, wanted: Array) -> Array:
    if known.dtype.kind == "M" and wanted.dtype.kind != "M":
        try:
            wanted = wanted.astype("datetime64")
        except (TypeError, ValueError):
            raise InvalidValue(
                f"the labels of {name!r} are dates, and those given are not"
            ) from None
    elif not {known.dtype.kind, wanted.dtype.kind} <= set("biufM"):
        known, wanted = (np.array(each.tolist(), str) for each in (known, wanted))
    elif known.dtype.kind != "M" and wanted.dtype.kind == "M":
        raise InvalidValue(f"the labels of {name!r} are numbers, and those given are dates")
    order = np.argsort(known, kind="stable")
    places: Array = order[np.searchsorted(known[order], wanted).clip(max=len(known) - 1)]
    if (unknown := np.asarray(known[places] != wanted)).any():
        raise InvalidValue(f"mode {name!r} has no label {str(wanted[unknown].flat[0])!r}")
    return places
