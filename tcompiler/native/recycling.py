"""Reuse of large buffers. Fresh pages cost ten times more to fault in than to write."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Below this size the C library reuses memory by itself.
SMALLEST = 64 << 10
MOST_IDLE_BYTES = 256 << 20
_MOST_IDLE_BUFFERS = 32
# Buffers so small and few need no accounts kept, which would show in a short call.
LARGEST_RECENT, MOST_RECENT = 1 << 20, 8

# Oldest first. Each change is one atomic operation: a buffer may come back in any thread, at any
# moment that the garbage collector picks, so no lock can be held here.
_idle: dict[int, NDArray[Any]] = {}
_leases: dict[int, weakref.ref[NDArray[Any]]] = {}
_recent: dict[int, tuple[memoryview, weakref.ref[NDArray[Any]]]] = {}
_tickets = itertools.count()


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


def recent(size: int, dtype: np.dtype[Any], new: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """A flat array of `size` bytes, where a recent one lay that has no view left, or in `new()`."""
    for ticket, (memory, user) in reversed(_recent.copy().items()):
        if user() is None and len(memory) == size and _recent.pop(ticket, None) is not None:
            break
    else:
        memory = new().data
    array = np.frombuffer(memory, dtype)
    _recent[next(_tickets)] = memory, weakref.ref(array)
    if len(_recent) > MOST_RECENT:
        for ticket in [*_recent][:-MOST_RECENT]:
            _recent.pop(ticket, None)
    return array
