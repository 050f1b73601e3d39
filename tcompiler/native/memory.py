"""Aligned allocation, and the refusal of what cannot fit."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tcompiler.errors import OutOfMemory
from tcompiler.native import recycling
from tcompiler.native.sizes import format_bytes

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

CACHE_LINE = 64
# Asking the system costs more than allocating this much.
ALWAYS_FITS = 64 << 20
# Starting on a cache line costs more than it saves on so few.
_UNALIGNED_BYTES = 16 << 10
# For each version of control groups: the limit, and the use that cannot be reclaimed.
_CONTAINER_FILES = (
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
)
DATA_FIELD = object.__basicsize__
_word_at = ctypes.c_size_t.from_address


def physical_bytes() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (OSError, ValueError, AttributeError):
        return sys.maxsize


def _fields(path: Path) -> dict[str, str]:
    return dict(line.split()[:2] for line in path.read_text().splitlines())


def available_bytes() -> int:
    """The memory that this process could still get, on the machine and in its container."""
    bounds = [physical_bytes()]
    with contextlib.suppress(OSError, ValueError, KeyError):
        fields = _fields(Path("/proc/meminfo"))
        bounds.append((int(fields["MemAvailable:"]) + int(fields["SwapFree:"])) << 10)
    for limit, used in _CONTAINER_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):
            in_use = int(_fields(limit.with_name("memory.stat"))[used])
            bounds.append(max(int(limit.read_text()) - in_use, 0))
    return min(bounds)


def require(needed: int, what: str, slack: int = 1) -> None:
    """Refuse `what` unless `needed` bytes are available, or for an estimate, `needed / slack`."""
    if needed > ALWAYS_FITS * slack and needed > (available := available_bytes()) * slack:
        raise OutOfMemory(
            f"{what} needs {format_bytes(needed)} ({needed:,} bytes), "
            f"and {format_bytes(available)} ({available:,} bytes) is available"
        )


def address(array: Array) -> int:
    """Where the array's first element lies.

    `array.ctypes.data` takes ten times as long. NumPy's C interface fixes this field's place.
    """
    return _word_at(id(array) + DATA_FIELD).value


def whole_lines(size: int) -> int:
    """A number of bytes, rounded up to cache lines."""
    return -(-size // CACHE_LINE) * CACHE_LINE


def allocator(shape: tuple[int, ...], dtype: DType, what: str) -> Callable[[], Array]:
    """The quickest way to many C-ordered arrays of one kind. Small ones start anywhere."""
    size = math.prod(shape) * dtype.itemsize
    if not 0 < size <= recycling.LARGEST_RECENT:
        return functools.partial(allocate, shape, dtype, what)
    if size <= _UNALIGNED_BYTES:
        return functools.partial(np.empty, shape, dtype)
    new = functools.partial(allocate, (size,), np.dtype(np.uint8), what)
    return lambda: recycling.recent(size, dtype, new).reshape(shape)


def allocate(shape: tuple[int, ...], dtype: DType, what: str, *, zeroed: bool = False) -> Array:
    """A C-ordered array that starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    try:
        raw = _buffer(size + CACHE_LINE, what, zeroed)
        return np.ndarray(shape, dtype, raw, -address(raw) % CACHE_LINE)
    except OutOfMemory:
        raise
    except (MemoryError, ValueError):
        raise OutOfMemory(
            f"{what} needs {format_bytes(size)} ({size:,} bytes) for shape {shape}, "
            "which the system does not allow"
        ) from None


def _buffer(size: int, what: str, zeroed: bool) -> Array:
    new = np.zeros if zeroed else np.empty
    if size < recycling.SMALLEST:
        return new(size, np.uint8)
    buffer = recycling.take(size)
    if buffer is None:
        require(size - CACHE_LINE, what)
        buffer = new(size, np.uint8)
    elif zeroed:
        buffer.fill(0)
    return recycling.lease(buffer)
