"""That all ranks have passed the same operands. Blocks of different ones would make a patchwork."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tcompiler.backends.mpi.tensor import Shares
from tcompiler.backends.mpi.world import World
from tcompiler.errors import InvalidValue
from tcompiler.native.memory import Array
from tcompiler.planner.ranks.balance import sample_of
from tcompiler.storage.copies import Copies

# Fractions of the way through a plain tensor, which no period in the data can follow.
_COMPARED = np.arange(1000) * 0.6180339887 % 1
_COMPARED_EACH_CALL = 64
# Ranks that have each computed an operand may have rounded differently.
_ROUNDING = 1e-4


def check_same_operands(world: World, call: object, values: Mapping[str, Any]) -> None:
    """Check in for a `call`. Plain operands are compared by some of their values."""
    births = [value.birth for value in values.values() if isinstance(value, Shares)]
    plain = {
        name: _sample(value, _COMPARED_EACH_CALL)
        for name, value in values.items()
        if world.size > 1 and not isinstance(value, Shares)
    }
    if world.check_in((call, births), _mark(plain.values())):
        return
    first, *others = world.everyones(plain)
    for rank, theirs in enumerate(others, start=1):
        for name, sample in first.items():
            if not _are_close(sample, theirs[name]):
                raise InvalidValue(
                    f"operand {name} differs between ranks 0 and {rank}; pass the same on all "
                    "(random numbers need one seed), or scatter that of one"
                )


def is_same_everywhere(world: World, tensor: Array | Copies) -> bool:
    """Whether a plain tensor's shape, and some of its values and coordinates, are exactly so."""
    parts = [np.array(tensor.shape), _sample(tensor, len(_COMPARED))]
    if isinstance(tensor, Copies):
        count = tensor.primary.count
        parts += [np.array(count), *sample_of(tensor.primary, count // len(_COMPARED) + 1)]
    return world.check_in("same", _mark(parts))


def _mark(arrays: Iterable[Array]) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in arrays))


def _sample(value: Any, count: int) -> Array:
    if not isinstance(value, np.ndarray | np.generic | Copies):
        return np.array([value], np.complex128)
    array = value.primary.values if isinstance(value, Copies) else np.asarray(value)
    if array.size <= count:
        return array.ravel()
    return np.asarray(array.flat[(_COMPARED[:count] * array.size).astype(np.intp)])


def _are_close(ours: Array, theirs: Array) -> bool:
    if ours.shape != theirs.shape or ours.dtype.kind not in "fc":
        return np.array_equal(ours, theirs)
    with np.errstate(all="ignore"):
        scale = np.abs(ours[np.isfinite(ours)]).max(initial=0)
        return np.allclose(ours, theirs, 0, _ROUNDING * scale, equal_nan=True)
