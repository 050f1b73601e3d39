"""The limits on a program's size, and the stack room that the deepest one needs."""

import contextlib
import sys
import threading
from collections.abc import Iterator

from tcompiler.forking import no_fork

MAX_SOURCE_CHARACTERS = 100_000
MAX_DEPTH = 300
MAX_INDICES = 1024
MAX_OPERANDS = 1024
# Of one einsum, whose product is one expression and so must stay within MAX_DEPTH.
MAX_FACTORS = 256

_FRAMES_A_LEVEL = 16
_lock = threading.Lock()
_guests: list[int] = []


@contextlib.contextmanager
def stack_room() -> Iterator[None]:
    """Raise Python's recursion limit for as long as any thread is walking an expression."""
    with no_fork(), _lock:
        _guests.append(_guests[0] if _guests else sys.getrecursionlimit())
        sys.setrecursionlimit(_guests[0] + _FRAMES_A_LEVEL * MAX_DEPTH)
    try:
        yield
    finally:
        with no_fork(), _lock:
            original = _guests.pop()
            if not _guests:
                sys.setrecursionlimit(original)
