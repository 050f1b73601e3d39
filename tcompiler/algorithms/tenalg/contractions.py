"""The products that sum over modes: mode products, inner products and their relatives."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tcompiler.algorithms.axes import paired_modes
from tcompiler.algorithms.fitting.blocks import is_sparse
from tcompiler.algorithms.modes import access, checked_mode, indices_for
from tcompiler.algorithms.operations import mode_product_source, mttkrp_source, other_factors
from tcompiler.algorithms.targets import collective
from tcompiler.algorithms.tenalg.products import common_extent, outer_terms, scales
from tcompiler.algorithms.tenalg.runner import (
    Runner,
    is_complex,
    listed,
    runner_for,
    skipping,
)
from tcompiler.arguments import checked_integer
from tcompiler.errors import InvalidValue, counted
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array
from tcompiler.storage.elements import MAX_MODES

_RANK_STEP = 4
# Products with vectors have no rank to vary, and power iterations repeat them very often.
_VECTOR_CALLS = 10_000


@collective
def mode_dot(
    tensor: Any,
    matrix_or_vector: Any,
    mode: int,
    transpose: bool = False,
    *,
    target: Target | None = None,
) -> Any:
    """`tensor` times a (new extent, old extent) matrix along `mode`, or a vector, which drops it.

    With `transpose`, a matrix's conjugate transpose is used.
    """
    runner = runner_for(target)
    factor = runner.admit("matrix_or_vector", matrix_or_vector)
    adjoint = bool(transpose) and len(factor.shape) == 2
    return _mode_products(runner, tensor, [(mode, "matrix_or_vector", factor)], adjoint)


@collective
def multi_mode_dot(
    tensor: Any,
    matrix_or_vec_list: Iterable[Any],
    modes: Iterable[int] | None = None,
    skip: int | None = None,
    transpose: bool = False,
    *,
    target: Target | None = None,
) -> Any:
    """`mode_dot` along several modes, by default the first ones, in the cheapest order.

    `skip` leaves one out, by its position once they are sorted by mode. With `transpose`, the
    conjugate transposes are used, of vectors too.
    """
    factors = listed(matrix_or_vec_list, "matrix_or_vec_list")
    given = range(len(factors)) if modes is None else modes if np.iterable(modes) else [modes]
    numbers = [checked_integer(mode, "mode") for mode in given]
    if len(numbers) != len(factors):
        raise InvalidValue(
            f"the call has {counted(len(factors), 'factor')}, and modes names {len(numbers)}"
        )
    order = skipping(sorted(range(len(numbers)), key=numbers.__getitem__), skip, "skip")
    steps = [(numbers[n], f"factor{n}", factors[n]) for n in order]
    return _mode_products(runner_for(target), tensor, steps, bool(transpose))


def _mode_products(
    runner: Runner, tensor: Any, steps: list[tuple[int, str, Any]], adjoint: bool
) -> Any:
    operands = runner.admit_all({"tensor": tensor} | {name: each for _, name, each in steps})
    X = operands["tensor"]
    extents, ndim, factors = dict(enumerate(X.shape)), len(X.shape), []
    for given, name, _ in steps:
        mode, shape = checked_mode(given, ndim, "tensor"), tuple(operands[name].shape)
        if len(shape) not in (1, 2):
            raise InvalidValue(f"{name} must be a matrix or a vector, and it has shape {shape}")
        if mode not in extents:
            raise InvalidValue(f"{name} is for mode {mode}, which a vector has already removed")
        *new, old = shape[::-1] if adjoint else shape
        if old != (extent := extents.pop(mode)):
            what = "entries" if not new else "rows" if adjoint else "columns"
            raise InvalidValue(
                f"mode {mode} of tensor has extent {extent}, and {name} has {old} {what}"
            )
        if new:
            extents[mode] = new[0]
        factors.append((name, mode, len(shape)))
    if not factors:
        return runner.unchanged(X)
    conjugate = adjoint and any(is_complex(operands[name]) for name, _, _ in factors)
    matrices = {mode: operands[name] for name, mode, order in factors if order == 2}
    if len(matrices) < len(factors) or any(map(is_sparse, operands.values())):
        source = mode_product_source("tensor", ndim, tuple(factors), adjoint, conjugate)
        if not matrices:
            return runner.run(source, operands, _VECTOR_CALLS)
        return runner.run(source, operands)
    # Dense matrix products gain nothing by fusing, and one at a time they share their plans.
    # This order takes the fewest multiplications.
    for mode in sorted(matrices, key=lambda n: 1 / (X.shape[n] or 1) - 1 / (extents[n] or 1)):
        source = mode_product_source("tensor", ndim, (("U", mode, 2),), adjoint, conjugate)
        runner.expect(math.prod(X.shape) * extents[mode])
        X = runner.run(source, {"tensor": X, "U": matrices[mode]})
    return X


@collective
def inner(
    tensor1: Any, tensor2: Any, n_modes: int | None = None, *, target: Target | None = None
) -> Any:
    """The sum of products over all modes, or over the last `n_modes` of one and first of the other.

    Nothing is conjugated.
    """
    runner = runner_for(target)
    a, b = runner.admit_all({"tensor1": tensor1, "tensor2": tensor2}).values()
    shapes = f"tensor1 has shape {tuple(a.shape)}, and tensor2 has shape {tuple(b.shape)}"
    if n_modes is None and a.shape != b.shape:
        raise InvalidValue(f"{shapes}; without n_modes they must be equal")
    count = len(a.shape) if n_modes is None else checked_integer(n_modes, "n_modes")
    if not 0 <= count <= len(a.shape) or a.shape[len(a.shape) - count :] != b.shape[:count]:
        raise InvalidValue(f"{shapes}, so they do not meet in n_modes={counted(count, 'mode')}")
    result = _contracted(runner, a, b, [(len(a.shape) - count + n, n) for n in range(count)], [])
    return result[()] if isinstance(result, np.ndarray) and not result.ndim else result


def tensordot(
    tensor1: Any, tensor2: Any, modes: Any, batched_modes: Any = (), *, target: Target | None = None
) -> Any:
    """The sum over `modes`, for each coordinate of `batched_modes`, which stay as in `tensor1`."""
    runner = runner_for(target)
    a, b = runner.admit_all({"tensor1": tensor1, "tensor2": tensor2}).values()
    if not np.iterable(modes):
        count = checked_integer(modes, "modes")
        modes = range(-count, 0), range(count)
    summed, batched = (paired_modes(a.shape, b.shape, *_sides(m)) for m in (modes, batched_modes))
    for side in zip(*summed, *batched, strict=True):
        if len(set(side)) < len(side):
            raise InvalidValue("a mode is in both modes and batched_modes")
    return _contracted(runner, a, b, summed, batched)


def _sides(modes: Any) -> tuple[Any, Any]:
    """The modes of each tensor. A list of two is one for each, and any other serves both."""
    given = list(modes) if np.iterable(modes) else [modes]
    return (given[0], given[1]) if len(given) == 2 else (given, given)


def _contracted(
    runner: Runner, a: Any, b: Any, summed: list[tuple[int, int]], batched: list[tuple[int, int]]
) -> Any:
    left, right = indices_for(len(a.shape)), indices_for(len(b.shape), "j")
    for one, other in summed + batched:
        right[other] = left[one]
    gone = {left[one] for one, _ in summed}
    kept = [index for index in dict.fromkeys(left + right) if index not in gone]
    source = f"{access('Y', kept)} = {access('tensor1', left)} * {access('tensor2', right)}"
    return runner.run(source, {"tensor1": a, "tensor2": b})


def unfolding_dot_khatri_rao(
    tensor: Any, cp_tensor: Any, mode: int, *, target: Target | None = None
) -> Any:
    """MTTKRP with the conjugates of a CP tensor's weights and factors."""
    runner, (weights, factors) = runner_for(target), cp_tensor
    X = runner.admit("tensor", tensor)
    mode = checked_mode(mode, len(X.shape), "tensor")
    operands = runner.admit_all(other_factors(factors, len(X.shape), mode))
    rank = common_extent(operands, 1, "columns")
    if weights is not None:
        operands["weights"] = scales(runner, "weights", weights, rank, "columns")
    conjugate = any(map(is_complex, operands.values()))
    source = mttkrp_source(len(X.shape), mode, "weights" in operands, conjugate)
    if any(type(each) is not np.ndarray for each in operands.values()):
        return runner.run(source, operands | {"X": X})
    # Columns of zeros cost next to nothing in vector lanes, and let several ranks share a plan.
    result = runner.run(source, {name: _padded(each) for name, each in operands.items()} | {"X": X})
    return result[:, :rank].copy() if isinstance(result, np.ndarray) else result[:, :rank]


def _padded(array: Array) -> Array:
    *rows, rank = array.shape
    padded = np.zeros((*rows, -(-rank // _RANK_STEP) * _RANK_STEP), array.dtype)
    padded[..., :rank] = array
    return padded


def higher_order_moment(tensor: Any, order: int, *, target: Target | None = None) -> Any:
    """The mean outer power of the slices along the first mode, in full."""
    runner, order = runner_for(target), checked_integer(order, "order")
    X = runner.admit("tensor", tensor)
    if not 1 <= order <= MAX_MODES or not X.shape:
        raise InvalidValue(f"a tensor of shape {tuple(X.shape)} has no moment of order {order}")
    factors = {f"X{number}": X for number in range(order)}
    indices, product = outer_terms(factors, ["n"])
    return runner.run(f"{access('Y', indices)} = {product} / size(n)", factors)


def tt_matrix_to_tensor(tt_matrix: Iterable[Any], *, target: Target | None = None) -> Any:
    """The tensor of a chain of (rank, rows, columns, rank) cores: all rows, then all columns."""
    runner = runner_for(target)
    cores = runner.admit_all({f"core{n}": core for n, core in enumerate(tt_matrix)}).values()
    shapes = [tuple(core.shape) for core in cores]
    if {len(shape) for shape in shapes} != {4} or (shapes[0][0], shapes[-1][-1]) != (1, 1):
        raise InvalidValue(f"cores have four modes, and the outer ranks are 1; these are {shapes}")
    first, *others = cores
    result = runner.merged(first, [[0, 1], [2], [3]])
    for core in others:
        source = "Y[i,k,j,l,s] = chain[i,j,r] * core[r,k,l,s]"
        product = runner.run(source, {"chain": result, "core": core})
        result = runner.merged(product, [[0, 1], [2, 3], [4]])
    return result.reshape([shape[side] for side in (1, 2) for shape in shapes])
