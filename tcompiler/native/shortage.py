"""Running out of memory as a refusal, also where a library would end the process."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from tcompiler.errors import OutOfMemory
from tcompiler.native.sizes import format_bytes

if sys.platform == "linux":
    import resource

P = ParamSpec("P")
T = TypeVar("T")


def refusal(error: MemoryError) -> OutOfMemory:
    """Ours for any `MemoryError`. NumPy's says what was asked for."""
    if isinstance(error, OutOfMemory):
        return error
    return OutOfMemory("there is not enough memory" + f": {error}" * bool(str(error)))


def within_memory(function: Callable[P, T]) -> Callable[P, T]:
    """For a public function that makes arrays with NumPy."""

    @functools.wraps(function)
    def refusing(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            return function(*arguments, **options)
        except MemoryError as error:
            raise refusal(error) from None

    return refusing


def require_room(needed: int, what: str) -> bool:
    """Refuse `what` unless the caps of `ulimit -v` and `-d` leave it `needed` bytes.

    LLVM and OpenBLAS end the process if they cannot allocate. Gives whether there is a cap.
    """
    if sys.platform != "linux":
        return False
    capped = False
    for kind, field in ((resource.RLIMIT_AS, 0), (resource.RLIMIT_DATA, 5)):
        if (cap := resource.getrlimit(kind)[0]) == resource.RLIM_INFINITY:
            continue
        try:
            pages = int(Path("/proc/self/statm").read_text().split()[field])
        except OSError:
            return False
        capped = True
        if (left := max(cap - pages * resource.getpagesize(), 0)) < needed:
            raise OutOfMemory(
                f"{what} needs {format_bytes(needed)}, and this process has {format_bytes(left)} "
                f"left under its memory cap of {format_bytes(cap)}"
            )
    return capped
