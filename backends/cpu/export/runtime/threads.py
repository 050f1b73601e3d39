"""The pool of `native/pool.py`, with threads of the C library's."""

from tcompiler.backends.cpu.export.runtime.primitives import (
    atomic_load,
    atomic_store,
    call,
    free,
    lock,
    malloc,
    new_bell,
    notify,
    process_id,
    replace_if,
    scaled_root,
    serve_board,
    stack,
    start_thread,
    statics,
    unlock,
    wait_for,
    zero,
)
from tcompiler.backends.cpu.export.runtime.records import WORD, At, record
from tcompiler.backends.cpu.target import MAX_THREADS

MOST_PARTS = 64
_SQUARE = 2 * 256
# Clearing and adding a copy of this size takes about as long as starting a thread.
_BYTES_LIKE_A_START = 16 << 10
# The board of `pool.ll` comes first, and after these, each helper's address.
_POOL = record("process", "starting", after=16)
_STARTING = (_POOL - 1) * WORD
# Its bell comes first.
_HELPER = record("board", "number", "rung", after=16)
_RUNG = (_HELPER - 1) * WORD
PART = record("work", "low", "high", "part", after=1)


def threads_for(run: At, planned: int, repaid: int, size: int, planned_size: int, copy: int) -> int:
    """As in `planner/threads.py`, the threads that work repays grow as its square root.

    At the planned size so many were planned, and so many repaid unless each needs a `copy`.
    """
    repaid = scaled_root(repaid, max(size, 0), planned_size, _SQUARE)
    repaid = scaled_root(repaid, _BYTES_LIKE_A_START, _BYTES_LIKE_A_START + copy, _SQUARE)
    planned = scaled_root(planned, min(max(size, 0), planned_size), planned_size, _SQUARE)
    return max(min(max(planned, repaid), run.threads), 1)


def run_frames(
    run: At, function: At, frames: At, step: int, count: int, threads: int, worker_word: int
) -> None:
    if threads == 1 or count <= 1:
        for task in range(count):
            call(function, frames + task * step)
        return
    # Kernels that were handed one word all call the `_share` that came first, and so use its pool.
    # These six words are therefore a part of the interface.
    slot = run.pool or statics()
    if not atomic_load(slot):
        replace_if(slot, 0, _share)
    call(atomic_load(slot), [function, frames, step, count, threads, worker_word])


def parts_for(run: At, size: int, size_a_part: int) -> int:
    return max(min(min(size // size_a_part, run.threads), MOST_PARTS), 1)


def in_parts(run: At, function: At, work: At, total: int, parts: int) -> None:
    """Call `function` with a `PART` for each of so many equal ranges."""
    frames = stack(MOST_PARTS * PART)
    for part in range(parts):
        frame = frames + part * PART * WORD
        frame.work, frame.part = work, part
        frame.low, frame.high = total * part // parts, total * (part + 1) // parts
    run_frames(run, function, frames, PART * WORD, parts, parts, 0)


def _share(job: At) -> None:
    pool, threads = _pool(), job[4]
    if pool:
        _wake(pool, min(threads, job[3]) - 1)
    serve_board([0, pool, 0, job[0], job[1], job[2], job[3], threads if pool else 1, job[5]])


def _pool() -> At:
    """This process's. That of a parent is left as it is, since its locks may be held."""
    slot, size = statics() + WORD, (_POOL + MAX_THREADS) * WORD
    known = atomic_load(slot)
    if known and known.process == process_id():
        return known
    pool = malloc(size)
    if not pool:
        return 0
    zero(pool, size)
    pool.process = process_id()
    if not replace_if(slot, known, pool):
        free(pool)
    return atomic_load(slot)


def _wake(pool: At, helpers: int) -> None:
    for number in range(1, helpers + 1):
        helper = atomic_load(pool + (_POOL + number) * WORD) or _start(pool, number)
        if not helper:
            # Another caller is starting them, or no more may start: fewer do the work.
            return
        if not atomic_load(helper + _RUNG):
            lock(helper)
            atomic_store(helper + _RUNG, 1)
            unlock(helper)
            notify(helper)


def _start(pool: At, number: int) -> At:
    if not replace_if(pool + _STARTING, 0, 1):
        return 0
    slot = pool + (_POOL + number) * WORD
    helper: At = 0 if atomic_load(slot) else malloc(_HELPER * WORD)
    if helper:
        new_bell(helper)
        helper.board, helper.number, helper.rung = pool, number, 0
        if start_thread(_help, helper):
            atomic_store(slot, helper)
        else:
            free(helper)
    atomic_store(pool + _STARTING, 0)
    return atomic_load(slot)


def _help(helper: At) -> None:
    while True:
        lock(helper)
        while not atomic_load(helper + _RUNG):
            wait_for(helper)
        atomic_store(helper + _RUNG, 0)
        unlock(helper)
        serve_board([0, helper.board, helper.number])
