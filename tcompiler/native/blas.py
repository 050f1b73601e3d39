"""The BLAS that NumPy has loaded, for generated code to call from our own threads."""

import ctypes
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable

from tcompiler.native.memory import DType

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


class Library:
    """While any caller is inside it as a context, the library starts no threads of its own.

    A `fork` waits until no other thread is inside, as the child would inherit the library's locks.
    """

    def __init__(
        self, gemms: dict[str, int], threads: Callable[[], int], limit: Callable[[int], object]
    ) -> None:
        self._gemms, self._threads_now, self._limit = gemms, threads, limit
        self._gate, self._lock = threading.RLock(), threading.RLock()
        self._callers: list[int] = []
        self._threads = 1
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._close, after_in_parent=self._reopen, after_in_child=self._reopen
            )

    def gemm(self, dtype: DType) -> int:
        """The address of `cblas_?gemm`."""
        return self._gemms[dtype.name]

    def __enter__(self) -> None:
        caller = threading.get_ident()
        with self._lock if caller in self._callers else self._gate, self._lock:
            if not self._callers:
                self._threads = self._threads_now()
                if self._threads > 1:
                    self._limit(1)
            self._callers.append(caller)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._callers.remove(threading.get_ident())
            if not self._callers and self._threads > 1:
                self._limit(self._threads)

    def _close(self) -> None:
        self._gate.acquire()
        while {*self._callers} - {threading.get_ident()}:
            time.sleep(1e-4)
        self._lock.acquire()

    def _reopen(self) -> None:
        self._lock.release()
        self._gate.release()


_found: dict[None, Library | None] = {}


def library() -> Library | None:
    """NumPy's BLAS, if it has the C interface and its threads can be limited."""
    # Threads that look at the same time must end with the same one.
    return _found[None] if _found else _found.setdefault(None, _find())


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
