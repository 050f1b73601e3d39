"""SciPy's sparse arrays and matrices."""

from typing import Any

from tcompiler.errors import InvalidValue
from tcompiler.forking import no_fork
from tcompiler.native.memory import Array
from tcompiler.storage.elements import coordinate_type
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


def make(layout: Layout) -> Any:
    with no_fork():
        import scipy.sparse

    format, wide = str(layout.format), max(layout.values.size, *layout.shape)
    values, starts, *coords = layouts.copied_arrays(layout, coordinate_type(wide))
    if format == "coo":
        return scipy.sparse.coo_array((values, tuple(coords)), layout.shape)
    return getattr(scipy.sparse, f"{format}_array")((values, *coords, starts), layout.shape)
