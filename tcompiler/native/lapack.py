"""A few eigenvectors of a symmetric matrix, by the LAPACK that NumPy has loaded.

NumPy offers only all of them. SciPy offers some, but from a second library with threads of its own.
"""

import ctypes
import functools
import sys
from typing import Any

import numpy as np

from tcompiler.native.memory import Array, address

# Only the names that say that integers have 64 bits.
_NAMES = ("scipy_LAPACKE_dsyevr64_", "LAPACKE_dsyevr64_")
_COLUMN_MAJOR = 102
# Finding some is quicker than finding all if they are few, and the matrix is not tiny.
_ROWS_A_VECTOR, _FEWEST_ROWS = 5, 32


def largest_eigenpairs(matrix: Array, count: int) -> tuple[Array, Array]:
    """At least the `count` largest values, falling, and their vectors as columns."""
    side = len(matrix)
    if side >= max(_ROWS_A_VECTOR * count, _FEWEST_ROWS) and (solver := _solver()):
        work, found = np.array(matrix, np.float64, order="C"), np.zeros(1, np.int64)
        values, rows = np.empty(side), np.empty((count, side))
        support = np.empty(2 * side, np.int64)
        failed = solver(
            *(_COLUMN_MAJOR, b"V", b"I", b"L", side, address(work), side),
            *(0.0, 0.0, side - count + 1, side, 0.0),
            *(address(found), address(values), address(rows), side, address(support)),
        )
        if not failed and found[0] == count:
            return values[:count][::-1], rows[::-1].T
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1], vectors[:, ::-1]


@functools.cache
def _solver() -> Any:
    linked = ctypes.CDLL(sys.modules["numpy.linalg._umath_linalg"].__file__)
    solver = next((linked[name] for name in _NAMES if hasattr(linked, name)), None)
    if solver is not None:
        flag, whole, real, at = ctypes.c_char, ctypes.c_int64, ctypes.c_double, ctypes.c_void_p
        solver.restype = whole
        solver.argtypes = (
            *(ctypes.c_int, flag, flag, flag, whole, at, whole),
            *(real, real, whole, whole, real),
            *(at, at, at, whole, at),
        )
    return solver
