"""A pause in garbage collection, for work whose objects live until it is done."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: set[object] = set()


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """For importing, planning and compiling, where the collector would find next to nothing."""
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume() -> None:
    """The thread that paused it may not be in the child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
