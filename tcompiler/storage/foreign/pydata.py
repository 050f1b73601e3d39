"""The arrays of pydata/sparse."""

from typing import Any

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.forking import no_fork
from tcompiler.native.memory import Array
from tcompiler.storage.foreign import layouts
from tcompiler.storage.layout import Layout


def view(array: Any) -> Layout | Array:
    if array.fill_value != 0:
        raise InvalidValue(
            f"its fill value is {array.fill_value}, and entries that are not stored must be zero"
        )
    shape = array.shape
    if hasattr(array, "coords"):
        return layouts.listed(shape, array.coords, array.data)
    if isinstance(entries := getattr(array, "data", None), dict):
        coords = np.array(list(entries), np.int64).reshape(len(entries), len(shape))
        return layouts.listed(shape, coords.T, np.array(list(entries.values()), array.dtype))
    if not hasattr(array, "compressed_axes"):
        raise InvalidType("convert it to COO, GCXS or DOK")
    if len(shape) < 2:
        return layouts.listed(shape, [array.indices] * len(shape), array.data)
    arrays = shape, array.indptr, array.indices, array.data
    if len(shape) == 2:
        return layouts.compressed(*arrays, major=int(array.compressed_axes[0]))
    return layouts.flattened(*arrays, row_modes=[*map(int, array.compressed_axes)])


def make(layout: Layout) -> Any:
    with no_fork():
        import sparse

    values, starts, *coords = layouts.copied_arrays(layout)
    if str(layout.format) == "coo":
        return sparse.COO(np.array(coords), values, layout.shape, has_duplicates=False, sorted=True)
    return sparse.GCXS((values, *coords, starts), layout.shape, layout.format.order[:1])
