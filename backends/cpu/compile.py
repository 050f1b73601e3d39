"""From Loops to a loaded native function."""

from pathlib import Path
from typing import Any

from tcompiler.backends.cpu.source import print_module
from tcompiler.loops.ir import Function
from tcompiler.native import functions
from tcompiler.native.host import Processor

_LIBRARY = [Path(__file__).with_name(f"{name}.py") for name in ("intrinsics", "lanes", "scalars")]


def translate(source: str, symbol: str) -> Any:
    """The LLVM module of generated source."""
    from tcompiler.native import compiler

    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, "<tcompiler kernel>", "exec"), namespace)
    kernel = namespace["kernel"]
    return compiler.translate(kernel, list(kernel.__annotations__.values()), symbol)


def load(function: Function, processor: Processor) -> functions.Function:
    source = print_module(function, processor.vector_bytes)
    key = f"{functions.file_digest(*_LIBRARY)}\n{source}"
    return functions.obtain(key, lambda symbol: translate(source, symbol))
