"""The axes of a dense tensor's array: one for each packed group of modes, and each other mode."""

import math

from tcompiler.ir.symmetry import Groups
from tcompiler.storage.packing import packed_size


def axes_of(ndim: int, packed: Groups) -> Groups:
    """A packed axis stands where the last mode of its group would."""
    groups = {mode: group for group in packed for mode in group}
    return tuple(axis for m in range(ndim) if (axis := groups.get(m, (m,)))[-1] == m)


def stored_shape(shape: tuple[int, ...], packed: Groups) -> tuple[int, ...]:
    if not packed:
        return shape
    return tuple(packed_size(len(axis), shape[axis[0]]) for axis in axes_of(len(shape), packed))


def dense_strides(shape: tuple[int, ...], packed: Groups) -> tuple[int, ...]:
    """The stride of each mode, when the axes are in row-major order."""
    sizes, axes = stored_shape(shape, packed), enumerate(axes_of(len(shape), packed))
    strides = {mode: math.prod(sizes[n + 1 :]) for n, axis in axes for mode in axis}
    return tuple(strides[mode] for mode in range(len(shape)))
