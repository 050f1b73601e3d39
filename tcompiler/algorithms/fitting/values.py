"""Between kernels and NumPy. Within a step, only kernels touch the data and the factors."""

from typing import Any

import numpy as np

from tcompiler.native.memory import Array
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor


def local(value: Any) -> Array:
    """A kernel's result as a NumPy array in this process. It may share the result's memory."""
    if isinstance(value, SparseTensor | SymmetricTensor):
        return value.to_dense()
    return np.asarray(value)


def indices(count: int, stem: str = "i") -> list[str]:
    """An index for each mode, to write programs with."""
    return [f"{stem}{mode}" for mode in range(count)]
