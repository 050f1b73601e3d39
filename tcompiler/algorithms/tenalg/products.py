"""The products that have no sum: Kronecker, Khatri-Rao, Hadamard and outer."""

import math
from collections.abc import Iterable
from typing import Any

from tcompiler.algorithms.fitting.blocks import is_sparse
from tcompiler.algorithms.modes import access, indices_for
from tcompiler.algorithms.targets import collective
from tcompiler.algorithms.tenalg.runner import (
    Runner,
    listed,
    merged_shape,
    reshaper_for,
    runner_for,
    skipping,
)
from tcompiler.errors import InvalidValue
from tcompiler.kernel.ranks import Target
from tcompiler.native.shortage import within_memory


@within_memory
def kronecker(
    matrices: Iterable[Any],
    skip_matrix: int | None = None,
    reverse: bool = False,
    *,
    target: Target | None = None,
) -> Any:
    """The Kronecker product of a list, but for the one at position `skip_matrix`.

    As in `numpy.kron`, the members may have any number of modes.
    """
    runner = reshaper_for("kronecker", target)
    factors = [*_factors(runner, matrices, "matrices", skip_matrix).values()]
    ndim = max(len(factor.shape) for factor in factors)
    merged_shape([f.shape[n] for f in factors if len(f.shape) >= -n] for n in range(-ndim, 0))
    # Two at a time, so that one kernel serves lists of any length.
    result, *others = factors[::-1] if reverse else factors
    for B in others:
        left, right = indices_for(len(result.shape)), indices_for(len(B.shape), "j")
        pairs = [
            [own[n] for own in (left, right) if len(own) >= -n]
            for n in range(-max(len(left), len(right)), 0)
        ]
        indices = [index for pair in pairs for index in pair]
        source = f"{access('Y', indices)} = {access('A', left)} * {access('B', right)}"
        product = runner.multiply(source, {"A": result, "B": B})
        result = runner.merged(product, [[*map(indices.index, pair)] for pair in pairs])
    return result if others else runner.unchanged(result)


@within_memory
def khatri_rao(
    matrices: Iterable[Any],
    weights: Any = None,
    skip_matrix: int | None = None,
    mask: Any = None,
    *,
    reverse: bool = False,
    target: Target | None = None,
) -> Any:
    """The Kronecker products of the matching columns of a list of matrices.

    `weights` scales the result's columns, and `mask` its rows. A vector counts as one column.
    """
    runner = reshaper_for("khatri_rao", target)
    named = _factors(runner, matrices, "matrices", skip_matrix)
    for name, factor in named.items():
        if len(factor.shape) not in (1, 2):
            raise InvalidValue(f"{name} must be a matrix, and it has shape {tuple(factor.shape)}")
    named = {n: f if len(f.shape) == 2 else runner.merged(f, [[0], []]) for n, f in named.items()}
    rank = common_extent(named, 1, "columns")
    (rows,) = merged_shape([[factor.shape[0] for factor in named.values()]])
    if weights is not None:
        weights = scales(runner, "weights", weights, rank, "columns")
    if mask is not None:
        mask = scales(runner, "mask", mask, rows, "rows")
    result, *others = [*named.values()][:: -1 if reverse else 1]
    if weights is not None:
        result = runner.multiply("Y[i,r] = A[i,r] * w[r]", {"A": result, "w": weights})
    for number, B in enumerate(others, start=1):
        source, operands = "Y[i,j,r] = A[i,r] * B[j,r]", {"A": result, "B": B}
        if number == len(others) and mask is not None and not is_sparse(mask):
            source += " * mask[i,j]"
            operands["mask"], mask = mask.reshape(result.shape[0], B.shape[0]), None
        result = runner.merged(runner.multiply(source, operands), [[0, 1], [2]])
    if mask is not None:
        result = runner.multiply("Y[i,r] = A[i,r] * mask[i]", {"A": result, "mask": mask})
    return runner.unchanged(result)


@collective
def hadamard(
    matrices: Iterable[Any], skip_matrix: int | None = None, *, target: Target | None = None
) -> Any:
    """The elementwise product of a list of tensors of one shape, but for that at `skip_matrix`."""
    runner = runner_for(target)
    factors = _factors(runner, matrices, "matrices", skip_matrix)
    first, shape = next((name, factor.shape) for name, factor in factors.items())
    for name, factor in factors.items():
        if factor.shape != shape:
            raise InvalidValue(f"{first} has shape {shape}, and {name} has shape {factor.shape}")
    indices = indices_for(len(shape))
    source = f"{access('Y', indices)} = {' * '.join(access(name, indices) for name in factors)}"
    return runner.multiply(source, factors)


@collective
def outer(tensors: Iterable[Any], *, target: Target | None = None) -> Any:
    """The outer product of a list of tensors, which has the modes of each in turn."""
    runner = runner_for(target)
    factors = _factors(runner, tensors, "tensors")
    indices, product = outer_terms(factors, [])
    return runner.multiply(f"{access('Y', indices)} = {product}", factors)


def batched_outer(tensors: Iterable[Any], *, target: Target | None = None) -> Any:
    """`outer` for each coordinate of the first mode, which all the tensors share."""
    runner = runner_for(target)
    factors = _factors(runner, tensors, "tensors")
    common_extent(factors, 0, "samples")
    indices, product = outer_terms(factors, ["n"])
    return runner.multiply(f"{access('Y', ['n', *indices])} = {product}", factors)


def outer_terms(factors: dict[str, Any], shared: list[str]) -> tuple[list[str], str]:
    """The indices that the factors do not share, and the text of their product."""
    own = {
        name: indices_for(len(factor.shape) - len(shared), f"i{number}_")
        for number, (name, factor) in enumerate(factors.items())
    }
    product = " * ".join(access(name, shared + indices) for name, indices in own.items())
    return [index for indices in own.values() for index in indices], product


def scales(runner: Runner, name: str, given: Any, count: int, what: str) -> Any:
    """A tensor of `count` entries as a vector."""
    tensor = runner.admit(name, given)
    if math.prod(tensor.shape) != count:
        raise InvalidValue(f"{name} has shape {tuple(tensor.shape)}, and there are {count} {what}")
    return tensor if len(tensor.shape) == 1 else runner.merged(tensor, [range(len(tensor.shape))])


def _factors(runner: Runner, given: Any, name: str, skip: Any = None) -> dict[str, Any]:
    member = "matrix" if name == "matrices" else "tensor"
    named = [(f"{member}{number}", each) for number, each in enumerate(listed(given, name))]
    if not (kept := skipping(named, skip, "skip_matrix")):
        raise InvalidValue(f"{name} holds nothing to multiply{' but what is skipped' * len(named)}")
    return runner.admit_all(dict(kept))


def common_extent(factors: dict[str, Any], mode: int, what: str) -> int:
    first = next(iter(factors))
    for name, factor in factors.items():
        if len(factor.shape) <= mode:
            raise InvalidValue(f"{name} has no {what}: its shape is {tuple(factor.shape)}")
        if (own := factor.shape[mode]) != (extent := factors[first].shape[mode]):
            raise InvalidValue(f"{first} has {extent} {what}, and {name} has {own}")
    return int(extent)
