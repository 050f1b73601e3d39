"""From a Python function to an LLVM module, through numba.

Only this, `pipeline` and `registries` use numba's private API. Its public entry points would add
Python wrappers and reference counting, and would optimise and load the code a second time.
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

from tcompiler.native import pipeline
from tcompiler.native.registries import with_enough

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
    contexts = cpu_target.typing_context, cpu_target.target_context
    arguments: Any = (*contexts, function, tuple(parameters), integer, _flags(), {})
    compiled = with_enough(function, parameters, lambda: compiler.compile_extra(*arguments))
    inner_type = compiled.target_context.call_conv.get_function_type(integer, parameters)
    inner = ir.Function(ir.Module(), inner_type, compiled.fndesc.llvm_func_name)
    module = _with_entry_point(inner, parameters, symbol)
    module.link_in(compiled.library._final_module, preserve=True)
    return _linked(module, compiled.library._linking_libraries)


@_without_extensions()
def translate_generated(
    function: Callable[..., Any], parameters: Sequence[Any], symbol: str
) -> Any:
    """The same, but sooner, for a function that keeps to the rules of `pipeline`."""
    arguments = (function, tuple(parameters), integer, _flags())
    inner, libraries = with_enough(function, parameters, lambda: pipeline.lowered(*arguments))
    return _linked(_with_entry_point(inner, parameters, symbol), libraries)


def _flags() -> Any:
    flags = compiler.Flags()
    for name, value in {**_OPTIONS, "no_compile": True, "nrt": False, "forceinline": True}.items():
        setattr(flags, name, value)
    return flags


def _linked(module: Any, libraries: Sequence[Any]) -> Any:
    for library in dict.fromkeys(libraries):
        module.link_in(library._get_module_for_linking(), preserve=True)
    return module


def _with_entry_point(inner: Any, parameters: Sequence[Any], symbol: str) -> Any:
    context, module = cpu_target.target_context, inner.module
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
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    return parsed
