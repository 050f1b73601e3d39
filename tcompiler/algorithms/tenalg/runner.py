"""What the operations need of their tensors: to admit them, run programs, and merge modes."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.blocks import is_sparse
from tcompiler.algorithms.modes import access, indices_for
from tcompiler.algorithms.targets import admitted, refuse_ranks
from tcompiler.arguments import checked_integer
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.kernel.conversion import asarray
from tcompiler.kernel.door import admit_each
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.kernel import Kernel, cached_kernel, compile
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import checked_target
from tcompiler.native.memory import Array
from tcompiler.storage.copies import Copies
from tcompiler.storage.elements import MAX_EXTENT, coordinate_type
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor, copies_of, from_entries

# A sweep over ranks meets each shape for one run, which must repay compiling for it.
_CALLS = 100
_SMALL = 1 << 14


class Runner:
    """Runs on NumPy arrays and our own tensors. TensorLy's back end has a runner of its own."""

    def __init__(self, target: Target | None, calls: int = _CALLS) -> None:
        self.target, self._calls = None if target is None else checked_target(target), calls

    def admit(self, name: str, value: Any) -> Any:
        return admitted(name, value, self.target)

    def admit_all(self, named: dict[str, Any]) -> dict[str, Any]:
        """One object under several names stays one, so that the planner sees the symmetry."""
        return dict(zip(named, admit_each(self.admit, named, [*named.values()]), strict=True))

    def run(self, source: str, operands: dict[str, Any], calls: int = 0) -> Any:
        if any(map(is_sparse, operands.values())):
            # This kernel sorts a copy only of a tensor that comes back.
            return self.call(cached_kernel(source, self.target), operands)
        return self.call(driver_kernel(source, self.target, calls=calls or self._calls), operands)

    def multiply(self, source: str, operands: dict[str, Any]) -> Any:
        """Run a product `Y` that has no sum, and so is sparse if any factor is."""
        if any(map(is_sparse, operands.values())):
            return self.call(_sparse_kernel(source, self.target), operands)
        return self.run(source, operands)

    def expect(self, products: int) -> None:
        """Say how many multiplications the next programs take at most."""

    def call(self, kernel: Kernel, operands: dict[str, Any]) -> Any:
        return kernel(_with_plain_factors(operands))

    def unchanged(self, tensor: Any) -> Any:
        """An operand as a result."""
        if isinstance(tensor, SymmetricTensor):
            return tensor.to_dense()
        return tensor if isinstance(tensor, DistributedTensor) else asarray(tensor)

    def merged(self, tensor: Any, groups: Sequence[Sequence[int]]) -> Any:
        """The tensor with one mode for each group of its modes, whose last varies fastest."""
        shape = merged_shape([tensor.shape[mode] for mode in group] for group in groups)
        if is_sparse(tensor):
            columns, values = entries(tensor)
            merged = [
                _flattened([(columns[m], tensor.shape[m]) for m in group], len(values), extent)
                for group, extent in zip(groups, shape, strict=True)
            ]
            return from_entries([*merged, values], shape)
        order = [*itertools.chain(*groups)]
        if isinstance(tensor, np.ndarray) and all(_end_to_end(tensor, group) for group in groups):
            return tensor.transpose(order).reshape(shape)
        indices = indices_for(len(order))
        source = f"{access('Y', (indices[mode] for mode in order))} = {access('X', indices)}"
        return self.run(source, {"X": tensor}).reshape(shape)


# Set for the length of a call that TensorLy makes.
lent_runner: ContextVar[Runner | None] = ContextVar("lent_runner", default=None)


def runner_for(target: Target | None) -> Runner:
    return lent_runner.get() or Runner(target)


def reshaper_for(name: str, target: Target | None) -> Runner:
    """The runner of an operation that merges or splits modes."""
    refuse_ranks(
        name,
        target,
        "the modes of a distributed tensor cannot be merged or split; "
        "keep them apart, with einsum or a program, or gather() the operands and leave out target",
    )
    return runner_for(target)


def is_complex(tensor: Any) -> bool:
    dtype = tensor.dtype
    return bool(dtype.kind == "c" if isinstance(dtype, np.dtype) else dtype.is_complex)


def entries(tensor: Copies | SparseTensor) -> tuple[list[Array], Array]:
    """The coordinates, which are only for reading, and a copy of the values."""
    copies = tensor if isinstance(tensor, Copies) else copies_of(tensor)
    columns, values = copies.primary.entries()
    return columns, values.copy()


def merged_shape(groups: Iterable[Sequence[int]]) -> tuple[int, ...]:
    """The product of each group of extents."""
    shape = []
    for extents in groups:
        shape.append(math.prod(extents))
        if shape[-1] > MAX_EXTENT:
            raise InvalidValue(
                f"extents {tuple(extents)} cannot be merged into one mode: "
                "their product is more than the largest extent, 2^63 - 1"
            )
    return tuple(shape)


def listed(tensors: Any, name: str) -> list[Any]:
    """The members of a list, or of a stack. One matrix is not taken for a list of its rows."""
    if isinstance(tensors, list | tuple):
        return list(tensors)
    too_flat = getattr(tensors, "ndim", 3) < (3 if name == "matrices" else 2)
    if too_flat or not isinstance(tensors, Iterable) or isinstance(tensors, str):
        raise InvalidType(f"{name} is a list, not {type(tensors).__name__}")
    return list(tensors)


def skipping(members: list[Any], skip: Any, name: str) -> list[Any]:
    if skip is None:
        return members
    position = checked_integer(skip, name)
    if not 0 <= position < len(members):
        raise InvalidValue(f"{name}={position} is no position in a list of {len(members)}")
    return members[:position] + members[position + 1 :]


@functools.lru_cache(maxsize=64)
def _sparse_kernel(source: str, target: Target | None) -> Kernel:
    return compile(source, formats={"Y": "coo"}, target=target)


def _with_plain_factors(operands: dict[str, Any]) -> dict[str, Any]:
    """Small arrays in C order. They come transposed and sliced, and each layout is a new plan."""
    plain = dict(operands)
    copies: dict[int, Array] = {}
    for name, value in operands.items():
        if type(value) is np.ndarray and value.size <= _SMALL and not value.flags.c_contiguous:
            if id(value) not in copies:
                copies[id(value)] = value.copy()
            plain[name] = copies[id(value)]
    return plain


def _flattened(columns: list[tuple[Array, int]], count: int, extent: int) -> Array:
    flat = np.zeros(count, coordinate_type(extent))
    for column, size in columns if count else ():
        flat *= size
        flat += column
    return flat


def _end_to_end(array: Array, modes: Sequence[int]) -> bool:
    """Whether one stride steps through these modes."""
    steps = [(array.strides[m], array.shape[m]) for m in modes if array.shape[m] != 1]
    pairs = itertools.pairwise(steps)
    return not array.size or all(outer == inner * n for (outer, _), (inner, n) in pairs)
