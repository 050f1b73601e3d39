"""Checks of the options that the decompositions have in common."""

import difflib
import math
import numbers
import operator
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.values import local
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.kernel.conversion import asarray
from tcompiler.native.memory import Array, DType, require

MAX_RANK = 1 << 16


def checked_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool | np.bool_) or not isinstance(value, numbers.Integral):
        raise InvalidType(f"{name} is an integer, not {value!r}")
    if operator.index(value) < least:
        raise InvalidValue(f"{name} must be at least {least}, not {value}")
    return operator.index(value)


def checked_number(value: Any, name: str, *, positive: bool = False) -> float:
    """A finite number that is not negative, such as a tolerance."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidType(f"{name} is a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (positive and not number):
        wanted = "above 0" if positive else "at least 0"
        raise InvalidValue(f"{name} must be finite and {wanted}, not {value}")
    return number


def checked_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidType(f"{name} is True or False, not {value!r}")
    return bool(value)


def checked_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value).lower(), choices, 1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise InvalidValue(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}{hint}")


def checked_seed(seed: Any) -> int | None:
    """A seed for `numpy.random.default_rng`. A NumPy generator is asked for one."""
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(1 << 63))
    return None if seed is None else checked_count(seed, "seed", 0)


def checked_rank(rank: Any, shape: Sequence[int], copies: int = 3) -> int:
    """The rank of a CP model, of whose factors memory must hold so many `copies`."""
    count = checked_count(rank, "rank")
    if count > MAX_RANK:
        raise InvalidValue(f"rank must be at most {MAX_RANK:,}, not {count:,}")
    require(8 * copies * count * sum(shape), f"a model of rank {count:,} and shape {tuple(shape)}")
    return count


def checked_factors(
    factors: Any, shapes: Sequence[tuple[int, int]], dtype: DType, name: str = "init"
) -> list[Array]:
    """Copies of a caller's matrices, which must be real, finite and of these shapes."""
    if not isinstance(factors, Iterable) or isinstance(factors, str):
        raise InvalidType(f"{name} is a list of matrices, not {factors!r}")
    given = list(factors)
    if len(given) != len(shapes):
        raise InvalidValue(f"{name} has {len(given)} factors, and {len(shapes)} are needed")
    matrices = []
    for n, (factor, shape) in enumerate(zip(given, shapes, strict=True)):
        matrix = real_array(factor, f"factor {n} of {name}")
        if matrix.shape != tuple(shape):
            raise InvalidValue(f"factor {n} of {name} has shape {matrix.shape}, not {tuple(shape)}")
        with np.errstate(over="ignore"):
            matrices.append(np.array(matrix, dtype, order="C"))
        if not np.isfinite(matrices[-1]).all():
            raise InvalidValue(f"factor {n} of {name} holds NaN or infinity as {dtype}")
    return matrices


def real_array(value: Any, what: str) -> Array:
    """A dense array of float32 or float64, which may share the memory of `value`."""
    try:
        array = local(value if isinstance(value, DistributedTensor) else asarray(value))
    except InvalidType:
        raise InvalidType(f"{what} is not an array of numbers") from None
    if array.dtype.kind == "c":
        raise InvalidType(f"{what} is complex, and models are real")
    return array if array.dtype.kind == "f" else array.astype(np.float64)
