"""From Loops to a loaded native function."""

from pathlib import Path
from typing import Any, NamedTuple

from tcompiler import records
from tcompiler.backends.cpu.source import print_module
from tcompiler.lazy import lazy
from tcompiler.loops.ir import Function, Parameter, Role
from tcompiler.native import functions, memory
from tcompiler.native.host import Processor

# What generated source imports, directly or not. A test holds that none is left out.
_MODULES = ("elementary", "gemm", "intrinsics", "lanes", "ordering", "scalars", "series")
_LIBRARY = [Path(memory.__file__), Path(records.__file__)]
_LIBRARY += [Path(__file__).with_name(f"{name}.py") for name in _MODULES]


def translate(source: str, symbol: str) -> Any:
    """The LLVM module of generated source."""
    from tcompiler.native import compiler

    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<tcompiler kernel>", "exec"), namespace)
    kernel = namespace["kernel"]
    return compiler.translate_generated(kernel, list(kernel.__annotations__.values()), symbol)


class Scratch(NamedTuple):
    """A buffer of which each thread has `length` elements."""

    parameter: Parameter
    dtype: memory.DType
    length: int
    zeroed: bool


class Compiled:
    """A function, compiled when it is first needed, and the words of its frame that a run sets."""

    def __init__(self, function: Function, processor: Processor) -> None:
        self.loops, self._processor = function, processor
        self.scratch = [
            Scratch(p, p.var.type.dtype, p.at[0], bool(p.at[1]))
            for p in function.parameters
            if p.role is Role.SCRATCH
        ]
        words = {p.role: word for word, p in enumerate(function.parameters, start=1)}
        self.calls_blas = Role.GEMM in words
        self.worker_word, self.given_word = words.get(Role.WORKER, 0), words.get(Role.GIVEN, 0)

    @lazy
    def native(self) -> functions.Function:
        source = print_module(self.loops, self._processor.vector_bytes)
        key = f"{functions.file_digest(*_LIBRARY)}\n{source}"
        return functions.obtain(key, lambda symbol: translate(source, symbol))
