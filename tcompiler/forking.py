"""Sections that a `fork` waits for, as its child would inherit their locks and never get them.

They are compiling, calling BLAS, and every import that is put off until it is needed. Each thread
holds a lock of its own, so sections never wait for each other, and cannot deadlock with imports.
"""

import contextlib
import logging  # noqa: F401
import os
import threading
import time
import weakref

# This and `logging` take a lock before a fork. The hook registered last runs first, and ours must:
# a section may need those locks in order to end, or may import those modules while a fork waits.
with contextlib.suppress(RuntimeError):  # Refused once the main thread has ended.
    import concurrent.futures.thread  # noqa: F401

_FIRST_PATIENCE_SECONDS, _PAUSE_SECONDS = 0.05, 0.005

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_gate = threading.RLock()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.lock = threading.RLock()
        with _gate:
            _locks.add(self.lock)


_this = _ThisThread()


def no_fork() -> "threading.RLock":
    """A context that other threads' forks wait for. It nests.

    Ctrl-C cannot leave it held, but for one instruction after `__enter__` from Python 3.14 on.
    """
    lock = _this.lock
    # Locks are not fair: a busy thread must queue behind a waiting fork, or would starve it.
    if not lock._is_owned():  # type: ignore[attr-defined]
        with _gate:
            pass
    return lock


def _close() -> None:
    own, patience = _this.lock, _FIRST_PATIENCE_SECONDS
    _gate.acquire()
    while not all(lock.acquire(timeout=patience) for lock in [*_locks] if lock is not own):
        # A thread that we keep out may be importing a module that a thread inside is waiting for.
        _reopen()
        time.sleep(_PAUSE_SECONDS)
        patience *= 2
        _gate.acquire()


def _reopen() -> None:
    # Only what `_close` got can be released, however far it came.
    with contextlib.suppress(RuntimeError), _gate:
        for lock in [*_locks]:
            if lock is not _this.lock:
                with contextlib.suppress(RuntimeError):
                    lock.release()
        _gate.release()


def _forget_threads() -> None:
    global _gate, _locks
    _gate, _locks = threading.RLock(), weakref.WeakSet()
    _locks.add(_this.lock)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close, after_in_parent=_reopen, after_in_child=_forget_threads)
