"""Inverses of small positive definite matrices, in half the time that NumPy's calls take."""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from tcompiler.native import blas
from tcompiler.native.memory import Array, address, allocate

# Only the names that say that integers have 64 bits.
_NAMES = ("scipy_dposv_64_", "dposv_64_")


class Inverter:
    """It gives `scale` times the inverse, in an array of its own that the next call overwrites."""

    def __init__(self, side: int, scale: float) -> None:
        self._identity, self._solve = np.eye(side) * scale, _solver()
        self._work, self._inverse = (
            allocate((side, side), np.dtype(np.float64), "an inverse") for _ in range(2)
        )
        self._failed, size = ctypes.c_int64(), ctypes.byref(ctypes.c_int64(side))
        work, inverse = (ctypes.c_void_p(address(each)) for each in (self._work, self._inverse))
        # Fortran takes the length of a text after all else.
        ending = ctypes.byref(self._failed), ctypes.c_size_t(1)
        self._arguments = b"L", size, size, work, size, inverse, size, *ending

    def __call__(self, matrix: Array) -> Array | None:
        """None if the matrix is found to be singular."""
        if self._solve is None:
            try:
                return np.asarray(blas.serially(np.linalg.solve, matrix, self._identity))
            except np.linalg.LinAlgError:
                return None
        self._work[...], self._inverse[...] = matrix, self._identity
        blas.serially(self._solve, *self._arguments)
        return None if self._failed.value else self._inverse


@functools.cache
def _solver() -> Any:
    linked = ctypes.CDLL(sys.modules["numpy.linalg._umath_linalg"].__file__)
    return next((linked[name] for name in _NAMES if hasattr(linked, name)), None)
