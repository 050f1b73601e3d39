"""Reuse of large buffers. Fresh pages cost ten times more to fault in than to write."""

import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Below this size the C library reuses memory by itself.
SMALLEST = 64 << 10
MOST_IDLE_BYTES = 256 << 20
_MOST_IDLE_BUFFERS = 32

# Oldest first. Each change is one atomic operation: a buffer may come back in any thread, at any
# moment that the garbage collector picks, so no lock can be held here.
_idle: dict[int, NDArray[Any]] = {}
_leases: dict[int, weakref.ref[NDArray[Any]]] = {}


def take(size: int) -> NDArray[Any] | None:
    """The last used idle buffer that has at least `size` bytes, and not many more."""
    for key, buffer in reversed(_idle.copy().items()):
        if size <= len(buffer) <= size + size // 8 and _idle.pop(key, None) is not None:
            return buffer
    return None


def lease(buffer: NDArray[Any]) -> NDArray[Any]:
    """A view of `buffer`, which becomes idle when that view and all views of it are gone."""
    if len(buffer) > MOST_IDLE_BYTES:
        return buffer
    # Behind a memoryview, so that further views keep this one alive, and not just the buffer.
    view = np.frombuffer(buffer.data, np.uint8)
    _leases[id(buffer)] = weakref.ref(view, lambda _: _give_back(buffer))
    return view


def _give_back(buffer: NDArray[Any]) -> None:
    del _leases[id(buffer)]
    _idle[id(buffer)] = buffer
    idle = _idle.copy()
    while len(idle) > _MOST_IDLE_BUFFERS or sum(map(len, idle.values())) > MOST_IDLE_BYTES:
        del idle[oldest := next(iter(idle))]
        _idle.pop(oldest, None)
