"""The BLAS that NumPy has loaded, for generated code to call from our own threads."""

import ctypes
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import numpy as np

from tcompiler.forking import no_fork
from tcompiler.native.memory import DType
from tcompiler.native.shortage import require_room

_LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
# NumPy's wheels rename OpenBLAS's symbols, so as not to clash with another copy.
_PREFIXES, _SUFFIXES = ("scipy_", ""), ("64_", "_64", "")
# The functions that read and set the number of threads for the whole process. A limit for the
# calling thread alone, which is what threadpoolctl prefers, would not hold in our pool.
_THREAD_CONTROLS = (
    ("flexiblas_get_num_threads", "flexiblas_set_num_threads"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
)
_USES_OPENMP = 2
# OpenBLAS maps 32 MiB for each thread that calls it. Its own threads have theirs from the start.
_BYTES_A_THREAD, _STACK_BYTES = 48 << 20, 8 << 20
_THREADED_SIDE = 256

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Library:
    """Its GEMMs, which may be called only within `serially`."""

    def __init__(
        self, gemms: dict[str, int], threads: Callable[[], int], limit: Callable[[int], object]
    ) -> None:
        self._gemms, self.threads, self._limit = gemms, threads, limit
        self._lock = threading.RLock()
        self._callers: set[object] = set()
        self._threads_before = 1

    def gemm(self, dtype: DType) -> int:
        """The address of `cblas_?gemm`."""
        return self._gemms[dtype.name]

    def serially(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        """Call `work`, while the library starts no threads of its own and no other thread forks."""
        # Not a context, as Ctrl-C can strike at the start of `__exit__`, or within a `finally`.
        caller = object()
        with no_fork():
            try:
                self._enter(caller)
                result = work(*arguments)
                self._leave(caller)
            except BaseException:
                self._leave(caller)
                raise
        return result

    def _enter(self, caller: object) -> None:
        with self._lock:
            self._callers.add(caller)
            if (threads := self.threads()) > 1:
                self._threads_before = threads
                self._limit(1)

    def _leave(self, caller: object) -> None:
        """Right after any part of `_enter`, or of itself."""
        with self._lock:
            self._callers.discard(caller)
            if not self._callers and self._threads_before > 1:
                self._limit(self._threads_before)
                self._threads_before = 1


_found: dict[None, Library | None] = {}


def library() -> Library | None:
    """NumPy's BLAS, if it has the C interface and its threads can be limited."""
    # Threads that look at the same time must end with the same one.
    return _found[None] if _found else _found.setdefault(None, _find())


def library_for(threads: int) -> Library | None:
    """The `library`, for generated code that is about to call it from so many threads."""
    if found := library():
        require_buffers(threads)
    return found


def require_buffers(threads: int) -> None:
    """Under a memory cap, refuse unless so many threads have room to call BLAS at once."""
    if require_room(threads * _BYTES_A_THREAD, "BLAS"):
        _take_buffers(os.getpid())


@functools.cache
def _take_buffers(process: int) -> None:
    """The library keeps them, so later products in NumPy are safe. A fork ends its threads."""
    if found := library():
        require_room(_BYTES_A_THREAD + found.threads() * _STACK_BYTES, "BLAS")
    square = np.ones((_THREADED_SIDE, _THREADED_SIDE))
    with no_fork():
        square @ square.copy()


def serially(work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    """Do `work` without BLAS's own threads, which spin afterwards on the cores of our kernels."""
    require_buffers(1)
    if found := library():
        return found.serially(work, *arguments)
    with no_fork():
        return work(*arguments)


def _find() -> Library | None:
    # A symbol is looked for in a module's own dependencies too, and in no other library.
    linked = ctypes.PyDLL(sys.modules["numpy._core._multiarray_umath"].__file__)

    def symbol(name: str) -> "ctypes._NamedFuncPointer | None":
        spellings = (f"{a}{name}{z}" for a, z in itertools.product(_PREFIXES, _SUFFIXES))
        return next((linked[each] for each in spellings if hasattr(linked, each)), None)

    # With OpenMP, OpenBLAS takes its limit from the calling thread.
    if (threading_kind := symbol("openblas_get_parallel")) and threading_kind() == _USES_OPENMP:
        return None
    gemms = {kind: symbol(f"cblas_{letter}gemm") for kind, letter in _LETTERS.items()}
    addresses = {k: ctypes.cast(f, ctypes.c_void_p).value or 0 for k, f in gemms.items() if f}
    for threads, limit in (map(symbol, names) for names in _THREAD_CONTROLS):
        if threads and limit and len(addresses) == len(_LETTERS):
            return Library(addresses, threads, limit)
    return None
