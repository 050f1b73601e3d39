"""One thread pool for all native work, safe under concurrent callers and `fork`.

A job is a function and one frame a task. Threads claim tasks from a shared board in native code,
and spin briefly when it is empty, so a run of jobs pays for no wake-ups. Which thread runs a task
never affects its result. Python holds no lock here, so Ctrl-C can leave none held.
"""

import ctypes
import functools
import os
import threading
from pathlib import Path

import numpy as np

from tcompiler.native.functions import Function, assembled
from tcompiler.native.host import processor
from tcompiler.native.memory import Array, address, allocate

# About a fifth of a millisecond: longer than the Python between two calls.
_SPINS = 10_000
_BOARD_WORDS = 9


def serving_code(triple: str = "") -> str:
    """The LLVM IR that runs a job, and claims its tasks; by default, on this machine."""
    on_x86 = (triple or processor().triple).startswith("x86_64")
    pause = "llvm.x86.sse2.pause()" if on_x86 else "llvm.aarch64.hint(i32 1)"
    text = Path(__file__).with_suffix(".ll").read_text().replace("; PAUSE", f"call void @{pause}")
    text = text.replace("SPINS", str(_SPINS))
    return f"{text}declare void @{pause.replace(' 1', '')}\n"


@functools.cache
def _serve() -> Function:
    return assembled(serving_code())


class Pool:
    """Any thread may wake the helpers. Only native code reads or writes the board."""

    def __init__(self) -> None:
        self.board = allocate((_BOARD_WORDS,), np.dtype(np.int64), "the pool's board", zeroed=True)
        self._bells: dict[int, threading.Lock] = {}

    def _help(self, number: int, bell: threading.Lock, serve: Function) -> None:
        frame = (ctypes.c_int64 * 3)(0, address(self.board), number)
        while bell.acquire() and self._bells[number] is bell:
            serve.call(ctypes.addressof(frame))

    def _start(self, number: int) -> threading.Lock:
        bell = threading.Lock()
        bell.acquire()
        arguments = (number, bell, _serve())
        threading.Thread(None, self._help, "tcompiler", arguments, daemon=True).start()
        # A number owns scratch memory, so of two helpers started under one, the later must end.
        self._bells.setdefault(number, bell)
        return bell

    def wake(self, helpers: int) -> None:
        for number in range(1, helpers + 1):
            try:
                bell = self._bells.get(number) or self._start(number)
                if bell.locked():
                    bell.release()
            except RuntimeError:
                # Another caller is waking them, or no more threads may start: fewer do the work.
                return


_pool = Pool()


def current() -> Pool:
    return _pool


def _forget_threads() -> None:
    global _pool
    _pool = Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def run(function: Function, frames: Array, threads: int, worker_word: int = 0) -> None:
    """Call `function` on each row of the int64 matrix `frames`, on at most `threads` threads.

    A task whose `worker_word` starts as zero finds there its thread's number, below `threads`.
    """
    pool, tasks, first, step = _pool, len(frames), address(frames), frames.strides[0]
    if threads > 1 and tasks > 1:
        job = (function.address, first, step, tasks, threads, worker_word)
        frame = (ctypes.c_int64 * 9)(0, address(pool.board), 0, *job)
        pool.wake(min(threads, tasks) - 1)
        _serve().call(ctypes.addressof(frame))
    else:
        for task in range(tasks):
            function.call(first + task * step)
