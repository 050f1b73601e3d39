"""Many native jobs in one call, from frames that lack only the addresses of the caller's arrays.

A script is never written to. Its frames are filled in within an arena, which also holds its
buffers, and which belongs to one caller at a time.
"""

import collections
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tcompiler.native import blas, pool
from tcompiler.native.functions import Function, assembled
from tcompiler.native.memory import CACHE_LINE, DATA_FIELD, Array, allocate, whole_lines
from tcompiler.records import record

# Idle arenas serve any script. A larger one is recycled as other buffers are.
LARGEST_KEPT_ARENA, KEPT_ARENAS = 4 << 20, 4
# After so much work a helper may have gone to sleep, and Python must wake it.
_LEG_SECONDS = 1e-4
_BYTE, _WORD_BYTES, _JOB_WORDS = np.dtype(np.uint8), 8, 7
_ITEMS_FIELD = tuple.__basicsize__
# A leg, the board and the arena come before the caller's objects.
_ARENA_ITEM, _FIRST_ITEM = 2, 3
_ARENA_BASE = 1

_idle: collections.deque[Array] = collections.deque(maxlen=KEPT_ARENAS)


class Place(NamedTuple):
    """An address, as so many bytes past one of a script's bases. Base 0 is zero."""

    base: int
    offset: int

    def plus(self, count: int) -> "Place":
        return Place(self.base, self.offset + count)


_NEVER_ALIGNED = Place(0, 1)


@record
class Job:
    """A call of `function` on each row of `words`, after adding the base that `bases` names."""

    function: Function
    words: Array
    bases: Array
    threads: int = 1
    worker_word: int = 0
    calls_blas: bool = False
    seconds: float = 0.0
    # The job is skipped if this starts a cache line.
    unless_aligned: Place = _NEVER_ALIGNED


@record
class Zero:
    """A job that clears `size` bytes."""

    place: Place
    size: int
    unless_aligned: Place = _NEVER_ALIGNED


@functools.cache
def _runner() -> Function:
    text = Path(__file__).with_suffix(".ll").read_text()
    constants = {"DATA_FIELD": DATA_FIELD, "CACHE_LINE": CACHE_LINE}
    for name, value in constants.items():
        text = text.replace(name, str(value))
    return assembled(text + pool.serving_code().replace("SYMBOL", "unused"))


class Script:
    """What a `Writer` wrote. Any number of threads may run it at once."""

    def __init__(self, legs: Sequence[tuple[Array, int]], size: int, blas_threads: int) -> None:
        self._legs, self._size, self._call = legs, size, _runner().call
        self._blas = blas.library_for(blas_threads) if blas_threads else None

    def run(self, objects: tuple[Any, ...]) -> None:
        """Nothing is checked: each object that has a place must be an array laid out as planned."""
        try:
            arena = _idle.pop()
        except IndexError:
            arena = None
        if arena is None or len(arena) < self._size:
            arena = allocate((self._size,), _BYTE, "the workspace of a call")
        if self._blas is None:
            self._run_legs(arena, objects)
        else:
            self._blas.serially(self._run_legs, arena, objects)
        if len(arena) <= LARGEST_KEPT_ARENA:
            _idle.append(arena)

    def _run_legs(self, arena: Array, objects: tuple[Any, ...]) -> None:
        for leg, helpers in self._legs:
            team = pool.current()
            if helpers:
                team.wake(helpers)
            items = (leg, team.board, arena, *objects)
            self._call(id(items) + _ITEMS_FIELD)


class Writer:
    """Collects a script's jobs in order, and lays out the buffers that they use."""

    def __init__(self) -> None:
        self.jobs: list[Job | Zero] = []
        self.buffer_bytes = 0
        self._sources = [(_ARENA_ITEM, -1)]
        self._reserved: dict[int, int] = {}

    def given(self, position: int, stand_in: Place | None = None) -> Place:
        """An array among a run's objects; or if it does not start a cache line, `stand_in`."""
        self._sources.append((_FIRST_ITEM + position, stand_in.offset if stand_in else -1))
        return Place(len(self._sources), 0)

    def reserve(self, size: int) -> Place:
        """Cache lines of the arena, in the first gap that has room."""
        size, start = whole_lines(max(size, 1)), 0
        for taken, end in sorted(self._reserved.items()):
            if start + size <= taken:
                break
            start = end
        self._reserved[start] = start + size
        self.buffer_bytes = max(self.buffer_bytes, start + size)
        return Place(_ARENA_BASE, start)

    def release(self, place: Place) -> None:
        """Let the buffers of later jobs lie where this one does."""
        del self._reserved[place.offset]

    def script(self) -> Script:
        groups: list[list[Job | Zero]] = [[]]
        seconds = 0.0
        for job in self.jobs:
            if isinstance(job, Job):
                if seconds > _LEG_SECONDS:
                    groups.append([])
                    seconds = 0.0
                seconds += job.seconds
            groups[-1].append(job)
        legs = [self._leg(jobs) for jobs in groups if jobs]
        frame_bytes = _WORD_BYTES * max((int(leg[1]) for leg, _ in legs), default=0)
        callers = [job.threads for job in self.jobs if isinstance(job, Job) and job.calls_blas]
        return Script(legs, self.buffer_bytes + frame_bytes, max(callers, default=0))

    def _leg(self, jobs: Sequence[Job | Zero]) -> tuple[Array, int]:
        """The words that script.ll reads, and how many helpers the jobs can use."""
        terms = np.zeros((len(jobs), _JOB_WORDS, 2), np.int64)
        frames = Place(_ARENA_BASE, self.buffer_bytes + len(jobs) * _JOB_WORDS * _WORD_BYTES)
        parts, helpers = [terms], 0
        for job, row in zip(jobs, terms, strict=True):
            if isinstance(job, Zero):
                first, numbers = job.place, [0, 0, job.size, 0, 0, 0]
            else:
                tasks, width = job.words.shape
                first, step = frames, width * _WORD_BYTES
                threads = job.threads if tasks > 1 else 1
                numbers = [job.function.address, 0, step, tasks, threads, job.worker_word]
                parts.append(np.stack([job.words, job.bases], axis=-1))
                frames, helpers = frames.plus(tasks * step), max(helpers, min(threads, tasks) - 1)
            row[:-1, 0] = numbers
            row[1], row[-1] = first[::-1], job.unless_aligned[::-1]
        counts = [len(self._sources), sum(part.size for part in parts) // 2, len(jobs)]
        pieces: list[Any] = [[*counts, self.buffer_bytes], self._sources, *parts]
        return np.concatenate([np.ravel(piece) for piece in pieces], dtype=np.int64), helpers
