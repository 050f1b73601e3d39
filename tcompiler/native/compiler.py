"""From a Python function to an LLVM module, through numba. All private numba API is used here.

numba's public entry points would add Python wrappers and reference counting, and would optimise
and load the code a second time for nothing.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import extending
from numba.core import compiler, entrypoints
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher, cpu_target

_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_WORD = ir.IntType(64)

F = TypeVar("F", bound=Callable[..., Any])

integer = numba.int64


def pointer(element: Any) -> Any:
    """The numba type of an address of elements, given as a numba type or a NumPy dtype name."""
    if isinstance(element, str):
        element = numba.from_dtype(np.dtype(element))
    return numba.types.CPointer(element)


def callee(function: F) -> F:
    """`function`, made callable from compiled code, and inlined there."""
    # Not through njit, which NUMBA_DISABLE_JIT turns into nothing.
    options = {**_OPTIONS, "nopython": True, "_nrt": False, "forceinline": True}
    compiled: F = CPUDispatcher(function, targetoptions=options)
    return compiled


def intrinsic(definition: Callable[..., Any]) -> Any:
    """A function for compiled code, from one that gives its signature and emits its LLVM IR."""
    return extending.intrinsic(definition)


@contextlib.contextmanager
def _without_extensions() -> Iterator[None]:
    """numba would import every package that extends it. They load when their users compile."""
    with global_compiler_lock:
        loaded, entrypoints._already_initialized = entrypoints._already_initialized, True
        try:
            yield
        finally:
            entrypoints._already_initialized = loaded


@_without_extensions()
def translate(function: Callable[..., Any], parameters: Sequence[Any], symbol: str) -> Any:
    """A module that defines `void symbol(int64_t *frame)`, which calls `function`."""
    flags = compiler.Flags()
    for name, value in {**_OPTIONS, "no_compile": True, "nrt": False, "forceinline": True}.items():
        setattr(flags, name, value)
    compiled = compiler.compile_extra(
        cpu_target.typing_context,
        cpu_target.target_context,
        function,
        tuple(parameters),
        integer,
        flags,
        {},
    )
    module = llvm.parse_assembly(str(_entry_point(compiled, symbol)))
    module.link_in(compiled.library._final_module, preserve=True)
    for library in dict.fromkeys(compiled.library._linking_libraries):
        module.link_in(library._get_module_for_linking(), preserve=True)
    return module


def _entry_point(compiled: Any, symbol: str) -> Any:
    context, parameters = compiled.target_context, compiled.signature.args
    module = ir.Module()
    inner_type = context.call_conv.get_function_type(integer, parameters)
    inner = ir.Function(module, inner_type, compiled.fndesc.llvm_func_name)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [_WORD.as_pointer()]), symbol)
    entry.attributes.add("nounwind")
    builder = ir.IRBuilder(entry.append_basic_block())
    frame = entry.args[0]
    arguments = []
    for slot, kind in enumerate(parameters, start=1):
        word = builder.load(builder.gep(frame, [_WORD(slot)]))
        is_address = isinstance(kind, numba.types.CPointer)
        arguments.append(
            builder.inttoptr(word, context.get_value_type(kind)) if is_address else word
        )
    _, result = context.call_conv.call_function(builder, inner, integer, parameters, arguments)
    builder.store(result, frame)
    builder.ret_void()
    return module
