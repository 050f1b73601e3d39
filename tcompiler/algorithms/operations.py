"""The products of Tensor Toolbox. Modes count from 0, and a negative one from the end."""

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.kernel.kernel import cached_kernel


def mttkrp(X: Any, factors: Iterable[Any], mode: int, *, target: CPU | None = None) -> Any:
    """`X` unfolded along `mode`, times the Khatri-Rao product of the other modes' factors.

    `factors` has a matrix for every mode. That of `mode` is not read, and may be None.
    """
    indices, mode = _indices(X, mode)
    if not isinstance(factors, Iterable):
        raise InvalidType(f"factors is a list of matrices, not {type(factors).__name__}")
    matrices = {f"factor{n}": factor for n, factor in enumerate(factors)}
    if len(matrices) != len(indices) or len(indices) < 2:
        raise InvalidValue(
            "mttkrp needs a tensor of two or more modes and a factor for each; "
            f"X has {len(indices)} modes, and there are {len(matrices)} factors"
        )
    del matrices[f"factor{mode}"]
    others = [f"factor{n}[{index},r]" for n, index in enumerate(indices) if n != mode]
    source = f"M[{indices[mode]},r] = X[{','.join(indices)}] * {' * '.join(others)}"
    return cached_kernel(source, target)(matrices, X=X)


def ttv(X: Any, v: Any, mode: int, *, target: CPU | None = None) -> Any:
    """`X` times the vector `v` along `mode`, which the result does not have."""
    indices, mode = _indices(X, mode)
    kept = ",".join(indices[:mode] + indices[mode + 1 :])
    source = f"Y[{kept}] = X[{','.join(indices)}] * v[{indices[mode]}]"
    return cached_kernel(source, target)(X=X, v=v)


def ttm(X: Any, U: Any, mode: int, *, target: CPU | None = None) -> Any:
    """`X` times the matrix `U` along `mode`. `U` is (new extent, old extent)."""
    indices, mode = _indices(X, mode)
    result = ",".join([*indices[:mode], "r", *indices[mode + 1 :]])
    source = f"Y[{result}] = X[{','.join(indices)}] * U[r,{indices[mode]}]"
    return cached_kernel(source, target)(X=X, U=U)


def _indices(X: Any, mode: int) -> tuple[list[str], int]:
    try:
        ndim = int(np.ndim(X))
    except ValueError as error:
        raise InvalidType(f"X is not an array: {error}") from None
    if isinstance(mode, bool) or not hasattr(mode, "__index__"):
        raise InvalidType(f"mode is an integer, not {mode!r}")
    if not -ndim <= operator.index(mode) < ndim:
        raise InvalidValue(f"mode {mode} is out of range: X has {ndim} modes, counted from 0")
    return [f"i{n}" for n in range(ndim)], operator.index(mode) % ndim
