"""PyTorch's dense and sparse tensors."""

from typing import Any

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.forking import no_fork
from tcompiler.native.memory import Array
from tcompiler.storage.foreign import layouts
from tcompiler.storage.layout import Layout


def view(tensor: Any) -> Layout | Array:
    if tensor.device.type != "cpu":
        raise InvalidValue(f"it is on device {tensor.device}; bring it to the CPU with .cpu()")
    if tensor.is_nested:
        raise InvalidType("it is nested, so it has no one shape")
    tensor, layout = tensor.detach(), str(tensor.layout).removeprefix("torch.")
    if layout == "sparse_coo":
        # `indices` and `values` refuse a tensor that is not coalesced.
        return layouts.listed(tensor.shape, _array(tensor._indices()), _array(tensor._values()))
    if layout in ("sparse_csr", "sparse_bsr"):
        major, starts, indices = 0, _array(tensor.crow_indices()), _array(tensor.col_indices())
    elif layout in ("sparse_csc", "sparse_bsc"):
        major, starts, indices = 1, _array(tensor.ccol_indices()), _array(tensor.row_indices())
    else:
        return _array(tensor)
    values = _array(tensor.values())
    if layout in ("sparse_csr", "sparse_csc"):
        if starts.ndim == 1:
            return layouts.compressed(tensor.shape, starts, indices, values, major)
        values = np.expand_dims(values, (starts.ndim, starts.ndim + 1))
    return layouts.blocked(tensor.shape, starts, indices, values, major)


def _array(tensor: Any) -> Array:
    try:
        array: Array = tensor.resolve_conj().resolve_neg().numpy()
    except (TypeError, RuntimeError) as error:
        raise InvalidType(f"with type {tensor.dtype}, it has no NumPy form: {error}") from None
    return array


def make(layout: Layout) -> Any:
    with no_fork():
        import torch

    format, shape = str(layout.format), layout.shape
    values, starts, *coords = map(torch.from_numpy, layouts.copied_arrays(layout))
    options = {"size": shape, "device": "cpu", "check_invariants": False}
    try:
        if format == "coo":
            return torch.sparse_coo_tensor(
                torch.stack(coords), values, is_coalesced=True, **options
            )
        return getattr(torch, f"sparse_{format}_tensor")(starts, *coords, values, **options)
    except RuntimeError as error:
        raise InvalidValue(f"PyTorch cannot hold a tensor of shape {shape}: {error}") from None
