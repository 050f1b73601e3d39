"""Native functions, found in this process, in the disk cache, or else compiled."""

import ctypes
import functools
import hashlib
import importlib.util
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tcompiler.collecting import without_collecting
from tcompiler.errors import NotPermitted
from tcompiler.forking import no_fork
from tcompiler.native import cache, elf
from tcompiler.native.host import processor
from tcompiler.native.shortage import require_room
from tcompiler.records import record

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# NumPy sorts so many in about the time that it takes to import llvmlite.
_FEW_ENTRIES = 1 << 20
# Address space to load LLVM and numba, and to compile one function.
_LOADING_BYTES, _COMPILING_BYTES = 192 << 20, 64 << 20


@record
class Function:
    """Loaded machine code. `call` takes the address of a frame, and releases the GIL."""

    address: int
    call: Callable[[int], None]


_loaded: dict[str, Function] = {}
_lock = threading.RLock()


@functools.cache
def file_digest(*paths: str | Path) -> str:
    """A digest of source files that compiled code depends on."""
    return hashlib.sha256(b"\0".join(Path(path).read_bytes() for path in paths)).hexdigest()


@functools.cache
def _toolchain() -> str:
    """All that shapes object code besides its source, found without importing numba."""
    here, cpu = Path(__file__).parent, processor()
    files = [here / f"{name}.py" for name in ("compiler", "objects", "pipeline", "registries")]
    versions = [*map(cache.version_of, ("numba", "llvmlite"))]
    return f"{file_digest(*files)} {versions} {cpu.triple} {cpu.name} {cpu.features}"


@functools.cache
def _llvm() -> Any:
    loading = 0 if "llvmlite.binding" in sys.modules else _LOADING_BYTES
    require_room(loading + _COMPILING_BYTES, "compiling")
    with no_fork():
        from llvmlite.binding import check_jit_execution

        from tcompiler.native import objects

    try:
        check_jit_execution()
    except OSError:
        raise NotPermitted(
            "this system does not let the process make memory executable, so it cannot compile; "
            "export the kernel elsewhere, with its shared library, and use tcompiler.load"
        ) from None
    return objects


def obtain(source: str, translate: Callable[[str], Any]) -> Function:
    """The function that `source` identifies.

    On a miss, `translate(symbol)` must give an LLVM module that defines the symbol.
    """
    if found := _loaded.get(source):
        return found
    with no_fork(), _lock, without_collecting():
        if source not in _loaded:
            key = cache.key_of(f"{_toolchain()}\n{source}")
            symbol = f"tcompiler_{key}"
            code = cache.entry(key, lambda: _llvm().emit(translate(symbol), symbol, processor()))
            address = elf.mapped(code, symbol) or _llvm().link(code, symbol)
            _loaded[source] = Function(address, _SIGNATURE(address))
        return _loaded[source]


def repays_loading(entries: int) -> bool:
    """Whether a routine over so many entries is to run natively, and not in NumPy.

    A process that only runs exported kernels need never import numba, and may not have it.
    """
    if _loaded:
        return True
    return entries > _FEW_ENTRIES and importlib.util.find_spec("numba") is not None


def assembled(text: str) -> Function:
    """The function that LLVM IR defines under the name `SYMBOL`."""

    def translate(symbol: str) -> Any:
        import llvmlite.binding as llvm

        return llvm.parse_assembly(text.replace("SYMBOL", symbol))

    return obtain(text, translate)
