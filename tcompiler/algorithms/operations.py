"""The products of Tensor Toolbox. Modes count from 0, and a negative one from the end."""

import operator
from collections.abc import Iterable
from typing import Any

from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.kernel.kernel import cached_kernel
from tcompiler.kernel.operands import admit_tensor


def mttkrp(X: Any, factors: Iterable[Any], mode: int, *, target: CPU | None = None) -> Any:
    """`X` unfolded along `mode`, times the Khatri-Rao product of the other modes' factors.

    `factors` has a matrix for every mode. That of `mode` is not read, and may be None. It may
    also be a `pyttb.ktensor`, whose weights then scale the result's columns.
    """
    X, indices, mode = _indexed(X, mode)
    if hasattr(factors, "factor_matrices") and hasattr(factors, "weights"):
        factors = _weighted_factors(factors, mode)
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
    X, indices, mode = _indexed(X, mode)
    kept = ",".join(indices[:mode] + indices[mode + 1 :])
    source = f"Y[{kept}] = X[{','.join(indices)}] * v[{indices[mode]}]"
    return cached_kernel(source, target)(X=X, v=v)


def ttm(X: Any, U: Any, mode: int, *, target: CPU | None = None) -> Any:
    """`X` times the matrix `U` along `mode`. `U` is (new extent, old extent)."""
    X, indices, mode = _indexed(X, mode)
    result = ",".join([*indices[:mode], "r", *indices[mode + 1 :]])
    source = f"Y[{result}] = X[{','.join(indices)}] * U[r,{indices[mode]}]"
    return cached_kernel(source, target)(X=X, U=U)


def _weighted_factors(model: Any, mode: int) -> list[Any]:
    """The factors of a Kruskal tensor, with its weights in one that is read."""
    factors = enumerate(model.factor_matrices)
    return [factor * model.weights if n == int(mode == 0) else factor for n, factor in factors]


def _indexed(X: Any, mode: int) -> tuple[Any, list[str], int]:
    """`X` as an operand, an index for each of its modes, and `mode` counted from 0."""
    X = admit_tensor("X", X)
    ndim = len(X.shape)
    if isinstance(mode, bool) or not hasattr(mode, "__index__"):
        raise InvalidType(f"mode is an integer, not {mode!r}")
    if not -ndim <= operator.index(mode) < ndim:
        raise InvalidValue(f"mode {mode} is out of range: X has {ndim} modes, counted from 0")
    return X, [f"i{n}" for n in range(ndim)], operator.index(mode) % ndim
