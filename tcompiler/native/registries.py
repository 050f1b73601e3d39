"""Loading only as much of numba as a function needs.

Before it compiles anything, numba imports all that it can compile, and SciPy's linear algebra too.
Most of our functions need only loops, real arithmetic and our own intrinsics.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from numba.core import errors, extending, types
from numba.core.cpu import CPUContext
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys
from numba.cpython import builtins, iterators, mathimpl, numbers, rangeobj, tupleobj  # noqa: F401

_PLAIN_BUILTINS = ("abs", "max", "min", "range")

T = TypeVar("T")


def _is_plain(function: Callable[..., Any], parameters: Sequence[Any] = ()) -> bool:
    """Whether the modules above implement all that `function` uses."""
    code, known = function.__code__, function.__globals__
    elements = (getattr(kind, "dtype", kind) for kind in parameters)
    if any(isinstance(value, types.Complex | complex) for value in (*elements, *code.co_consts)):
        return False
    return not code.co_freevars and all(
        _is_plain_value(known[name]) if name in known else name in _PLAIN_BUILTINS
        for name in code.co_names
    )


def _is_plain_value(value: Any) -> bool:
    if isinstance(value, CPUDispatcher):
        return _is_plain(value.py_func)
    plain = isinstance(value, int | float | types.Type | extending._Intrinsic)
    return plain and not isinstance(value, types.Complex)


def _load_no_more(context: Any) -> None:
    rtsys.initialize(context)
    # An intrinsic is added to whichever registry was installed first.
    for registry in [*context._registries, mathimpl.registry]:
        context.install_registry(registry)


def with_enough(
    function: Callable[..., Any], parameters: Sequence[Any], compile: Callable[[], T]
) -> T:
    """Call `compile`, within numba's lock. The rest loads when a compilation first needs it."""
    if _is_plain(function, parameters):
        load = CPUContext.load_additional_registries
        # One implementation may call for another that is not loaded.
        with contextlib.suppress(NotImplementedError, errors.NumbaError):
            try:
                CPUContext.load_additional_registries = _load_no_more
                return compile()
            finally:
                CPUContext.load_additional_registries = load
    return compile()
