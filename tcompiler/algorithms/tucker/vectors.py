"""Blocks of vectors, which are as long as a mode: their products, and orthonormal bases."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.tucker.programs import Programs
from tcompiler.native.memory import Array

# Three passes make any independent columns orthonormal. What is still short then is dependent.
_PASSES_TO_SEPARATE, _MOST_PASSES = 3, 12
_SHORT = 0.1
_ROUNDINGS = 32


def inner(run: Programs, A: Any, B: Any) -> Array:
    return gathered(run("Y[a,b] = A[i,a] * B[i,b]", A=A, B=B)).astype(np.float64, copy=False)


def mixed(run: Programs, A: Any, M: Array) -> Any:
    return run("Y[i,b] = A[i,a] * M[a,b]", A=A, M=np.ascontiguousarray(M, A.dtype))


def plus_mixed(run: Programs, B: Any, A: Any, M: Array) -> Any:
    return run("Y[i,b] = B[i,b] + A[i,a] * M[a,b]", B=B, A=A, M=np.ascontiguousarray(M, A.dtype))


def noise(shape: tuple[int, ...], dtype: Any, seed: int) -> Array:
    """Columns of about unit length. Any would do, so the seed is not the caller's."""
    drawn: Array = np.random.default_rng(seed).random(shape, dtype) - 0.5
    return drawn * math.sqrt(12 / shape[0])


def orthonormal(run: Programs, block: Any, against: Sequence[Any] = (), seed: int = 0) -> Any:
    """Gram-Schmidt on the columns in order, after the blocks `against`, by Cholesky factors.

    A column that depends on those before it gives way to an arbitrary one.
    """
    width, rounding = block.shape[1], _ROUNDINGS * float(np.finfo(block.dtype).eps)
    for done in range(_MOST_PASSES):
        for other in against:
            block = plus_mixed(run, block, other, -inner(run, other, block))
        gram = inner(run, block, block)
        error = np.abs(gram - np.eye(width)).max()
        if error < rounding:
            break
        lengths = np.sqrt(gram.diagonal())
        lost = lengths**2 < np.finfo(block.dtype).tiny / rounding
        lengths = np.where(lost, np.inf, lengths)
        factor = _shifted_cholesky(gram / lengths / lengths[:, None] + np.diag(lost), rounding)
        if done % (_PASSES_TO_SEPARATE + 1) == _PASSES_TO_SEPARATE:
            lost |= factor.diagonal() * lengths < _SHORT
        block = mixed(run, block, np.linalg.inv(factor).T / lengths[:, None] * ~lost)
        if lost.any():
            fresh = noise(block.shape, block.dtype, (seed + 1) * _MOST_PASSES + done)
            block = plus_mixed(run, block, fresh, np.diag(lost))
        elif error * width < _SHORT:
            break
    return block


def _shifted_cholesky(gram: Array, rounding: float) -> Array:
    """Of a matrix with a unit diagonal, raised by as little as keeps its pivots above noise."""
    shift = 0.0
    while True:
        try:
            factor = np.linalg.cholesky(gram + shift * np.eye(len(gram)))
            if shift or factor.diagonal().min() ** 2 > rounding:
                return factor
        except np.linalg.LinAlgError:
            pass
        shift = max(4 * shift, rounding)
