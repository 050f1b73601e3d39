"""The columns of factors: their lengths, and their products with each other."""

from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.modes import indices_for
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.native.memory import Array

# A model's methods are called a few times, which repays little compiling.
FEW_CALLS = 40


def unit_columns(factor: Array) -> tuple[Array, Array]:
    """The columns at length one, and their lengths, in float64. A zero column stays zero."""
    with np.errstate(all="ignore"):
        # Squares could overflow or vanish.
        peaks = np.abs(factor).max(axis=0).astype(np.float64)
        scaled = factor / np.where(peaks > 0, peaks, 1)
        lengths = np.sqrt(np.square(scaled).sum(axis=0))
        scaled /= np.where(lengths > 0, lengths, 1)
        return scaled, lengths * peaks


def peak_signs(factor: Array) -> Array:
    """The sign of each column's entry of the largest magnitude, in the factor's type."""
    return np.where(factor.max(axis=0) < -factor.min(axis=0), -1, 1).astype(factor.dtype)


def column_products(first: Array, second: Array) -> Array:
    kernel = driver_kernel("G[r,s] = A[i,r] * B[i,s]", None, calls=FEW_CALLS)
    return gathered(kernel(A=first, B=second))


def near_one(values: Array) -> tuple[Array, float]:
    """`values` over their largest magnitude, and that."""
    peak = float(np.abs(values).max())
    with np.errstate(all="ignore"):
        return values / (peak or 1), peak


def size_ratio(first: Any, second: Any) -> Any:
    """The smaller over the larger, and 1 where both are zero."""
    larger = np.maximum(first, second)
    return np.where(larger > 0, np.minimum(first, second) / np.where(larger > 0, larger, 1), 1)


def mode_product(core: Array, matrix: Array, mode: int) -> Array:
    """`core` times an (old extent, new extent) matrix along a mode."""
    old = indices_for(core.ndim)
    new = ",".join([*old[:mode], "r", *old[mode + 1 :]])
    source = f"Y[{new}] = G[{','.join(old)}] * U[{old[mode]},r]"
    return gathered(driver_kernel(source, None, calls=FEW_CALLS)(G=core, U=matrix))
