"""The products of Tensor Toolbox. Modes count from 0, and a negative one from the end."""

import functools
from collections.abc import Iterable
from typing import Any

from tcompiler.algorithms.modes import access, checked_mode, indices_for
from tcompiler.algorithms.targets import admitted, collective
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.kernel.devices import Device
from tcompiler.kernel.kernel import cached_kernel
from tcompiler.kernel.ranks import Target


@collective
def mttkrp(
    X: Any, factors: Iterable[Any], mode: int, *, target: Target | Device | None = None
) -> Any:
    """`X` unfolded along `mode`, times the Khatri-Rao product of the other modes' factors.

    `factors` has a matrix for every mode. That of `mode` is not read, and may be None. It may
    also be a `pyttb.ktensor`, whose weights then scale the result's columns.
    """
    X, mode = _with_mode(X, mode, target)
    if hasattr(factors, "factor_matrices") and hasattr(factors, "weights"):
        factors = _weighted_factors(factors, mode)
    matrices = other_factors(factors, len(X.shape), mode)
    return cached_kernel(mttkrp_source(len(X.shape), mode), target)(matrices, X=X)


@collective
def ttv(X: Any, v: Any, mode: int, *, target: Target | Device | None = None) -> Any:
    """`X` times the vector `v` along `mode`, which the result does not have."""
    X, mode = _with_mode(X, mode, target)
    source = mode_product_source("X", len(X.shape), (("v", mode, 1),))
    return cached_kernel(source, target)(X=X, v=v)


@collective
def ttm(X: Any, U: Any, mode: int, *, target: Target | Device | None = None) -> Any:
    """`X` times the matrix `U` along `mode`. `U` is (new extent, old extent)."""
    X, mode = _with_mode(X, mode, target)
    source = mode_product_source("X", len(X.shape), (("U", mode, 2),))
    return cached_kernel(source, target)(X=X, U=U)


def other_factors(factors: Iterable[Any], ndim: int, mode: int) -> dict[str, Any]:
    """The factors that an MTTKRP reads, by their names in its program."""
    if not isinstance(factors, Iterable):
        raise InvalidType(f"factors is a list of matrices, not {type(factors).__name__}")
    matrices = {f"factor{n}": factor for n, factor in enumerate(factors)}
    if len(matrices) != ndim or ndim < 2:
        raise InvalidValue(
            "mttkrp needs a tensor of two or more modes and a factor for each; "
            f"X has {counted(ndim, 'mode')}, and the call has {counted(len(matrices), 'factor')}"
        )
    del matrices[f"factor{mode}"]
    return matrices


@functools.lru_cache(maxsize=256)
def mttkrp_source(ndim: int, mode: int, weighted: bool = False, conjugate: bool = False) -> str:
    indices = indices_for(ndim)
    others = [f"factor{n}[{index},r]" for n, index in enumerate(indices) if n != mode]
    others += ["weights[r]"] * weighted
    product = " * ".join(f"conj({other})" if conjugate else other for other in others)
    return f"M[{indices[mode]},r] = {access('X', indices)} * {product}"


@functools.lru_cache(maxsize=256)
def mode_product_source(
    tensor: str,
    ndim: int,
    factors: tuple[tuple[str, int, int], ...],
    transpose: bool = False,
    conjugate: bool = False,
) -> str:
    """Each of `factors` is a name, the mode that it meets, and 1 for a vector or 2 for a matrix."""
    indices = dict(enumerate(indices_for(ndim)))
    terms = [access(tensor, indices.values())]
    for number, (name, mode, order) in enumerate(factors):
        if order == 1:
            subscripts = [indices.pop(mode)]
        else:
            subscripts = [f"r{number}", indices[mode]]
            indices[mode] = subscripts[0]
        term = access(name, subscripts[::-1] if transpose else subscripts)
        terms.append(f"conj({term})" if conjugate else term)
    return f"{access('Y', indices.values())} = {' * '.join(terms)}"


def _weighted_factors(model: Any, mode: int) -> list[Any]:
    """The factors of a Kruskal tensor, with its weights in one that is read."""
    factors = enumerate(model.factor_matrices)
    return [factor * model.weights if n == int(mode == 0) else factor for n, factor in factors]


def _with_mode(X: Any, mode: int, target: Target | Device | None) -> tuple[Any, int]:
    X = admitted("X", X, target)
    return X, checked_mode(mode, len(X.shape), "X")
