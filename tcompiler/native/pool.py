"""One thread pool for all native work, safe under concurrent callers and `fork`.

A job is a function and one frame a task. Threads claim tasks from a shared board in native code,
and spin briefly when it is empty, so a run of jobs pays for no wake-ups. Which thread runs a task
never affects its result.
"""

import contextlib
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
SPINS = 10_000
# In place of a pool's `board_holder`, for a caller that works alone.
NO_BOARD = np.zeros(1, np.int64)


def serving_code() -> str:
    """The LLVM IR of the loop that claims tasks."""
    on_x86 = processor().triple.startswith("x86_64")
    pause = "llvm.x86.sse2.pause()" if on_x86 else "llvm.aarch64.hint(i32 1)"
    text = Path(__file__).with_suffix(".ll").read_text().replace("; PAUSE", f"call void @{pause}")
    return f"{text}declare void @{pause.replace(' 1', '')}\n"


@functools.cache
def _serve() -> Function:
    return assembled(serving_code())


class Pool:
    """Only the caller that holds `in_use` may wake the helpers, or write to the board."""

    def __init__(self) -> None:
        self.in_use = threading.Lock()
        self.board = allocate((7,), NO_BOARD.dtype, "the pool's board", zeroed=True)
        self.board_holder = np.array([address(self.board)], np.int64)
        self.bells: list[threading.Lock] = []

    def _frame(self, number: int, tasks: int) -> "ctypes.Array[ctypes.c_int64]":
        return (ctypes.c_int64 * 5)(0, address(self.board), number, SPINS, tasks)

    def _help(self, number: int, bell: threading.Lock, serve: Function) -> None:
        frame = self._frame(number, 0)
        while bell.acquire():
            serve.call(ctypes.addressof(frame))

    def _start(self, helpers: int) -> None:
        # A process that may start no more threads still gets its work done, by fewer.
        with contextlib.suppress(RuntimeError):
            while len(self.bells) < helpers:
                bell = threading.Lock()
                arguments = (len(self.bells) + 1, bell, _serve())
                threading.Thread(None, self._help, "tcompiler", arguments, daemon=True).start()
                self.bells.append(bell)

    def wake(self, helpers: int) -> None:
        if len(self.bells) < helpers:
            self._start(helpers)
        for bell in self.bells[:helpers]:
            if bell.locked():
                bell.release()

    def run(self, function: Function, frames: Array, threads: int, worker_word: int) -> None:
        serve, tasks, step = _serve(), len(frames), frames.strides[0]
        last = address(frames) + (tasks - 1) * step
        self.board[2:7] = [function.address, last, step, threads, worker_word]
        frame = self._frame(0, tasks)
        self.wake(min(threads, tasks) - 1)
        serve.call(ctypes.addressof(frame))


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
    pool = _pool
    if threads > 1 and len(frames) > 1 and pool.in_use.acquire(blocking=False):
        try:
            pool.run(function, frames, threads, worker_word)
        finally:
            pool.in_use.release()
        return
    # One task, or another caller has the helpers: this thread does it all, to the same bits.
    first, step = address(frames), frames.strides[0]
    for task in range(len(frames)):
        function.call(first + task * step)
