"""A matrix whose rows are samples: checking it, and cutting it into batches."""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.kernel.door import admit_tensor
from tcompiler.native.host import usable_cores
from tcompiler.native.memory import Array
from tcompiler.storage.copies import Borrowed, Copies
from tcompiler.storage.elements import element_type
from tcompiler.storage.formats import coo
from tcompiler.storage.slices import cut
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import copies_of, sparse

Samples: TypeAlias = Array | Copies

# Each batch is summed apart, which bounds the rounding error as well as the memory.
_MOST_ROWS, _FEWEST_ROWS = 1 << 16, 1 << 10
_DENSE_ENTRIES, _SPARSE_ENTRIES = 1 << 22, 1 << 20
_LARGE_INTEGER = 1 << 52
# A 64-bit integer less these bits is exact as a float.
_LOW_BITS = (1 << 11) - 1


def checked_samples(X: Any) -> Samples:
    # An array that kernels must copy, such as a big-endian one, is copied a batch at a time.
    is_plain = type(X) in (np.ndarray, np.memmap)
    samples = np.asarray(X) if is_plain else admit_tensor("X", X)
    check_matrix(samples, isinstance(samples, SymmetricTensor))
    assert not isinstance(samples, SymmetricTensor)
    if isinstance(samples, np.ndarray):
        return samples
    format = samples.primary.format
    if format.order[0] == 0 and not (format.block or format.blocks or format.tiling):
        return samples
    return Borrowed(samples.get(coo((0, 1)), usable_cores(), keep=False))


def check_matrix(X: Any, is_symmetric: bool) -> None:
    if is_symmetric:
        raise InvalidType("X is a SymmetricTensor; if its rows are samples, call to_dense()")
    if element_type(X.dtype, "X").kind == "c":
        raise InvalidType(
            "X is complex; give its real and imaginary parts as columns, "
            "or write the product that you mean, with its conjugates, in the language"
        )
    if len(X.shape) != 2:
        advice = "; for one variable, pass X[:, None]" * (len(X.shape) == 1)
        raise InvalidValue(
            f"X has shape {X.shape}, and must be a matrix with a row for each sample{advice}"
        )
    if not X.shape[1]:
        raise InvalidValue(f"X has no columns: its shape is {X.shape}")


def row_runs(rows: int, columns: int) -> Iterator[slice]:
    """The batches of a dense matrix. All but the last are of one size, and so share a plan."""
    most = min(max(_DENSE_ENTRIES // max(columns, 1), _FEWEST_ROWS), _MOST_ROWS)
    step = -(-rows // -(-rows // most)) if rows else 1
    return (slice(start, start + step) for start in range(0, rows, step))


def batches(X: Samples, *, filled: int = 0, result_size: int = 0) -> Iterator[Samples]:
    """Runs of rows.

    A sparse run leaves room for `filled` columns to gain an entry in every row. It may have
    `result_size` entries, as each run costs a pass over the result.
    """
    rows, columns = X.shape
    if isinstance(X, np.ndarray):
        yield from (X[run] for run in row_runs(rows, columns))
        return
    layout, entries = X.primary, max(_SPARSE_ENTRIES, result_size)
    cuts = {0, rows, *layout.coordinates_at(np.arange(entries, layout.count, entries), 0).tolist()}
    if filled:
        cuts.update(range(0, rows, max(entries // filled, 1)))
    for low, high in itertools.pairwise(sorted(cuts)):
        yield X if high - low == rows else Borrowed(cut(layout, [0], low, high))


def integer_pivot(X: Samples) -> Array | None:
    """A point near the rows, if rounding integers to floats could blur a column's spread.

    A column that has a small entry beside a large one is too widely spread for that.
    """
    if X.dtype.kind not in "iu" or X.dtype.itemsize < 8:
        return None
    if isinstance(X, np.ndarray):
        pivot = np.where(_is_large(X[0]), X[0], 0.0)
    else:
        pivot, counts = np.zeros(X.shape[1]), np.zeros(X.shape[1], np.int64)
        for batch in batches(X):
            assert isinstance(batch, Copies)
            if _is_large(batch.primary.values).any():
                (_, columns), values = batch.primary.entries()
                large = _is_large(values)
                pivot[columns[large]] = values[large]
                counts += np.bincount(columns[large], minlength=len(counts))
        pivot[counts < X.shape[0]] = 0
    return pivot if pivot.any() else None


def less_pivot(batch: Samples, pivot: Array | None) -> Samples:
    """The rows less their `integer_pivot`, rounded only after the subtraction."""
    if pivot is None:
        return batch
    if isinstance(batch, np.ndarray):
        return _difference(batch, pivot)
    coordinates, values = batch.primary.entries()
    return copies_of(sparse(coordinates, _difference(values, pivot[coordinates[1]]), batch.shape))


def _is_large(integers: Array) -> Array:
    return np.abs(integers.astype(np.float64)) >= _LARGE_INTEGER


def _difference(integers: Array, floats: Array) -> Array:
    low = integers & _LOW_BITS
    difference: Array = ((integers - low) - floats) + low
    return difference
