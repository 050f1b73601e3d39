"""The device's limits, and the compiler's own."""

import contextlib
import sys
import threading
from collections.abc import Iterator

MAX_EXPORTED_ARGUMENTS = 15

MAX_FILE_BYTES = 4 << 20
MAX_SYNTAX_DEPTH = 500
MAX_ARRAY_ELEMENTS = 1 << 20
MAX_INTEGER_BITS = 512
MAX_CALL_DEPTH = 100
MAX_IMPORT_DEPTH = 32
MAX_MODULES = 1000
# A step evaluates one node of the syntax tree, or copies a few values. Each program has this many,
# and a layout has them anew after it sets a PE's code or route.
MAX_STEPS, VALUES_PER_STEP = 2_000_000, 4
STEPS_PER_CALL, STEPS_PER_TRANSLATION = 10, 200
# Python compiles at most 20 nested loops and 100 levels of indentation.
MAX_NESTED_LOOPS, MAX_NESTED_BLOCKS = 16, 80

_STACK_FRAMES = 8000
_stack_lock = threading.RLock()


@contextlib.contextmanager
def stack_room() -> Iterator[None]:
    """Room to recurse in. The limit belongs to the process, so one thread has it at a time."""
    with _stack_lock:
        before = sys.getrecursionlimit()
        sys.setrecursionlimit(max(before, _STACK_FRAMES))
        try:
            yield
        finally:
            if sys.getrecursionlimit() == _STACK_FRAMES:
                sys.setrecursionlimit(before)
