"""`tensordot` and `transpose`, which with `einsum` make the package a back end of opt_einsum."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.einsum import einsum
from tcompiler.algorithms.targets import admitted, collective
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.errors import InvalidAxis, InvalidType, InvalidValue, counted
from tcompiler.kernel.conversion import asarray
from tcompiler.kernel.devices import Device
from tcompiler.kernel.ranks import Target
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import transposed


@collective
def tensordot(a: Any, b: Any, axes: Any = 2, *, target: Target | Device | None = None) -> Any:
    """`numpy.tensordot`, for sparse operands too.

    `axes` is how many of the last modes of `a` meet the first of `b`, or the modes of each.
    """
    a, b = admitted("a", a, target), admitted("b", b, target)
    if not np.iterable(axes):
        count = _integer(axes)
        axes = range(-count, 0), range(count)
    if len(pair := tuple(axes)) != 2:
        raise InvalidValue(f"axes is an integer, or the modes of a and those of b, not {axes!r}")
    first = list(range(len(a.shape)))
    second = [len(first) + mode for mode in range(len(b.shape))]
    for one, other in paired_modes(a.shape, b.shape, pair[0], pair[1]):
        second[other] = one
    result = einsum(a, first, b, second, order="C", target=target)
    return np.asarray(result) if isinstance(result, np.generic) else result


def transpose(a: Any, axes: Iterable[int] | None = None) -> Any:
    """`numpy.transpose`. An array gives a view, and a `SparseTensor` shares its entries."""
    if isinstance(a, DistributedTensor):
        raise InvalidType(
            'a is distributed, so has no views; use einsum("ij->ji", a, target=...), or gather() it'
        )
    tensor = asarray(a)
    ndim = len(tensor.shape)
    if axes is None:
        axes = range(ndim)[::-1]
    modes = list(axes) if np.iterable(axes) else [axes]
    if len(modes) != ndim:
        raise InvalidValue(f"axes names {counted(len(modes), 'mode')}, and a has {ndim}")
    modes = _modes(modes, ndim, "a")
    if isinstance(tensor, np.ndarray):
        return tensor.transpose(modes)
    return tensor if isinstance(tensor, SymmetricTensor) else transposed(tensor, modes)


def paired_modes(a: Sequence[int], b: Sequence[int], of_a: Any, of_b: Any) -> list[tuple[int, int]]:
    """The modes that meet, of tensors with the shapes `a` and `b`."""
    left, right = _modes(of_a, len(a), "a"), _modes(of_b, len(b), "b")
    if len(left) != len(right):
        raise InvalidValue(f"axes names {counted(len(left), 'mode')} of a and {len(right)} of b")
    pairs = list(zip(left, right, strict=True))
    for one, other in pairs:
        if a[one] != b[other]:
            raise InvalidValue(
                f"mode {one} of a has extent {a[one]}, and mode {other} of b has extent {b[other]}"
            )
    return pairs


def _integer(axis: Any) -> int:
    try:
        return operator.index(axis)
    except TypeError:
        raise InvalidType(f"axes holds integers, not {axis!r}") from None


def _modes(axes: Any, ndim: int, name: str) -> list[int]:
    """Different modes, counted from 0."""
    modes = []
    for axis in map(_integer, axes if np.iterable(axes) else [axes]):
        if not -ndim <= axis < ndim:
            raise InvalidAxis(f"axis {axis} is out of range: {name} has {counted(ndim, 'mode')}")
        if axis % ndim in modes:
            raise InvalidValue(f"axes names mode {axis % ndim} of {name} twice")
        modes.append(axis % ndim)
    return modes
