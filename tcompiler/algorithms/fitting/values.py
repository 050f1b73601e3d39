"""Between kernels and NumPy. Within a step, only kernels touch the data and the factors."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.native.memory import Array
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor


def gathered(value: Any) -> Array:
    """A kernel's result as a NumPy array in this process. It may share the result's memory.

    A distributed one is gathered, so every rank must ask.
    """
    if isinstance(value, DistributedTensor):
        value = value.gather()
    if isinstance(value, SparseTensor | SymmetricTensor):
        return value.to_dense()
    return np.asarray(value)


def plain(
    value: Any, on_array: Callable[[Any], Any] = lambda array: gathered(array).tolist()
) -> Any:
    """Nested lists and dicts as JSON can hold them, with what `on_array` makes of each tensor."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item, on_array) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, on_array) for item in value]
    return on_array(value) if hasattr(value, "shape") else str(value)
