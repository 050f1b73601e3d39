"""SciPy's sparse arrays and matrices."""

from collections.abc import Sequence
from typing import Any

from tcompiler.errors import InvalidValue
from tcompiler.native.memory import Array
from tcompiler.storage.foreign import layouts
from tcompiler.storage.layout import Layout


def view(matrix: Any) -> Layout | Array:
    if matrix.format not in ("coo", "csr", "csc", "bsr"):
        try:
            matrix = matrix.tocoo() if matrix.format == "dok" else matrix.tocsr()
        except (ValueError, OverflowError) as error:
            raise InvalidValue(f"SciPy cannot list its entries: {error}") from None
    if matrix.format == "coo":
        return layouts.listed(matrix.shape, matrix.coords, matrix.data)
    arrays = matrix.shape, matrix.indptr, matrix.indices, matrix.data
    if matrix.format == "bsr":
        return layouts.blocked(*arrays, major=0)
    if matrix.ndim == 1:
        return layouts.flattened(*arrays, row_modes=())
    return layouts.compressed(*arrays, major=int(matrix.format == "csc"))


def make(shape: tuple[int, ...], coords: Sequence[Array], values: Array, format: str) -> Any:
    import scipy.sparse

    listed = scipy.sparse.coo_array((values, tuple(coords)), shape, copy=True)
    return listed.asformat(format if format in ("csr", "csc") else "coo")
