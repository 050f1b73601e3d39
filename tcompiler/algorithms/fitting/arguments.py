"""Checks of the options that the decompositions have in common."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.values import gathered
from tcompiler.arguments import checked_count
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.kernel.conversion import asarray
from tcompiler.native.memory import Array, DType, require

MAX_RANK = 1 << 16


def checked_seed(seed: Any) -> int | None:
    """A seed for `numpy.random.default_rng`. A NumPy generator is asked for one."""
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(1 << 63))
    return None if seed is None else checked_count(seed, "seed", 0)


def checked_rank(rank: Any, shape: Sequence[int], copies: int = 3) -> int:
    """The rank of a CP model, of whose factors memory must hold so many `copies`."""
    if (count := checked_count(rank, "rank")) > MAX_RANK:
        raise InvalidValue(f"rank must be at most {MAX_RANK:,}, not {count:,}")
    require(8 * copies * count * sum(shape), f"a model of rank {count:,} and shape {tuple(shape)}")
    return count


def checked_factors(factors: Any, shapes: Sequence[tuple[int, int]], dtype: DType) -> list[Array]:
    """Copies of the matrices of `init`, which must be real, finite and of these shapes."""
    if not isinstance(factors, Iterable) or isinstance(factors, str):
        raise InvalidType(f"init is a list of matrices, not {factors!r}")
    given = list(factors)
    if len(given) != len(shapes):
        raise InvalidValue(f"init has {counted(len(given), 'factor')}, and needs {len(shapes)}")
    matrices = []
    for n, (factor, shape) in enumerate(zip(given, shapes, strict=True)):
        matrix = real_array(factor, f"factor {n} of init")
        if matrix.shape != tuple(shape):
            raise InvalidValue(f"factor {n} of init has shape {matrix.shape}, not {tuple(shape)}")
        with np.errstate(over="ignore"):
            matrices.append(np.array(matrix, dtype, order="C"))
        if not np.isfinite(matrices[-1]).all():
            raise InvalidValue(f"factor {n} of init holds NaN or infinity as {dtype}")
    return matrices


def real_array(value: Any, what: str) -> Array:
    """A dense array of float32 or float64, which may share the memory of `value`."""
    try:
        array = gathered(value if isinstance(value, DistributedTensor) else asarray(value))
    except InvalidType:
        raise InvalidType(f"{what} is not an array of numbers") from None
    if array.dtype.kind == "c":
        raise InvalidType(f"{what} is complex, and models are real")
    return array if array.dtype.kind == "f" else array.astype(np.float64)
