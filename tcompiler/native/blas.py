"""The BLAS that NumPy has loaded, for generated code to call from our own threads."""

import ctypes
import functools
import itertools
import os
import sys
import threading
from typing import Any

from tcompiler.native.memory import DType

_LETTERS = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
# NumPy's wheels rename OpenBLAS's symbols, so as not to clash with another copy.
_PREFIXES, _SUFFIXES = ("scipy_", ""), ("64_", "_64", "")


class Library:
    """While any caller is inside it as a context, the library starts no threads of its own."""

    def __init__(self, controller: Any, gemms: dict[str, int]) -> None:
        self.name: str = controller.internal_api
        self._controller, self._gemms = controller, gemms
        self._lock, self._callers, self._threads = threading.Lock(), 0, 1
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_callers)

    def gemm(self, dtype: DType) -> int:
        """The address of `cblas_?gemm`."""
        return self._gemms[dtype.name]

    def __enter__(self) -> None:
        with self._lock:
            if not self._callers:
                self._threads = self._controller.get_num_threads()
                self._limit(1)
            self._callers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._callers -= 1
            if not self._callers:
                self._limit(self._threads)

    def _limit(self, threads: int) -> None:
        if self._threads > 1:
            self._controller.set_num_threads(threads)

    def _forget_callers(self) -> None:
        if self._callers:
            self._limit(self._threads)
        self._lock, self._callers = threading.Lock(), 0


@functools.cache
def library() -> Library | None:
    """NumPy's BLAS, if it has the C interface and its threads can be limited."""
    import threadpoolctl

    # A symbol is looked for in a module's own dependencies too, and in no other library.
    linked = ctypes.CDLL(sys.modules["numpy._core._multiarray_umath"].__file__)
    controllers = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    for controller, prefix, suffix in itertools.product(controllers, _PREFIXES, _SUFFIXES):
        # With OpenMP, a limit holds for the thread that set it, and not for our pool's.
        if controller.internal_api == "openblas" and controller.threading_layer == "openmp":
            continue
        names = {kind: f"{prefix}cblas_{x}gemm{suffix}" for kind, x in _LETTERS.items()}
        gemms = {kind: _address(controller.dynlib, name) for kind, name in names.items()}
        if all(gemms.values()) and gemms["float64"] == _address(linked, names["float64"]):
            return Library(controller, gemms)
    return None


def _address(loaded: ctypes.CDLL, name: str) -> int:
    found = getattr(loaded, name, None)
    return (ctypes.cast(found, ctypes.c_void_p).value or 0) if found else 0
