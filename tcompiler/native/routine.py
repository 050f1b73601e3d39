"""Support routines, such as sorting and parsing, written in Python and run as native code."""

import ctypes
import functools
import hashlib
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from tcompiler.lazy import lazy
from tcompiler.native import pool
from tcompiler.native.functions import Function, file_digest, obtain
from tcompiler.native.memory import Array, address

Argument: TypeAlias = int | np.integer[Any] | Array


class Routine:
    """Decorates a function of integers and contiguous arrays that returns an integer.

    The function sees each array as a bare pointer: it may only index it, and nothing checks the
    bounds. It may call plain functions of its own module, and use that module's constants. It is
    compiled once for each combination of element types, and kept in the disk cache. If it
    takes functions or constants from other modules, `uses` lists those, each after what it needs.
    """

    def __init__(self, function: Callable[..., int], uses: Sequence[types.ModuleType] = ()) -> None:
        self._function, self._uses = function, uses
        # Read now: if the file is changed later, the code that was imported is still this.
        files = [str(module.__file__) for module in uses]
        self._source = file_digest(function.__code__.co_filename, __file__, *files)

    @lazy
    def _identity(self) -> str:
        """The source, and the constants that it may have imported."""
        names = self._function.__globals__.items()
        constants = [
            (name, np.asarray(v).tolist())
            for name, v in names
            if isinstance(v, int | float | np.generic | np.ndarray)
        ]
        digest = hashlib.sha256(repr(constants).encode()).hexdigest()
        return f"{self._source} {digest} {self._function.__name__}"

    def __call__(self, *arguments: Argument) -> int:
        return int(self.map([arguments], threads=1)[0])

    def map(self, tasks: Sequence[Sequence[Argument]], threads: int) -> Array:
        """Run once for each argument list, all of the same types, and give the return values."""
        if not tasks:
            return np.empty(0, np.int64)
        frames = np.array([[0, *map(_word, task)] for task in tasks], np.int64)
        pool.run(self._specialised(tasks[0]), frames, threads)
        return frames[:, 0]

    def bound(self, *arguments: Argument) -> Callable[[], None]:
        """A call with these arguments that is cheap to repeat. The caller keeps them alive."""
        frame: Any = (ctypes.c_int64 * (1 + len(arguments)))(0, *map(_word, arguments))
        return functools.partial(self._specialised(arguments).call, frame)

    def _specialised(self, arguments: Sequence[Argument]) -> Function:
        kinds = [a.dtype.char if isinstance(a, np.ndarray) else "" for a in arguments]

        def translate(symbol: str) -> Any:
            from tcompiler.native import compiler

            parameters = [compiler.pointer(kind) if kind else compiler.integer for kind in kinds]
            return compiler.translate(self._with_compiled_callees(), parameters, symbol)

        return obtain(f"{self._identity} {kinds}", translate)

    def _with_compiled_callees(self) -> Callable[..., Any]:
        from tcompiler.native import compiler

        compiled: dict[types.FunctionType, Any] = {}
        for names in (*map(vars, self._uses), self._function.__globals__):
            namespace = dict(names)
            for name, value in names.items():
                if isinstance(value, types.FunctionType):
                    if value.__module__ == names["__name__"]:
                        copy = types.FunctionType(value.__code__, namespace)
                        compiled[value] = compiler.callee(copy)
                    namespace[name] = compiled.get(value, value)
        return types.FunctionType(self._function.__code__, namespace)


def _word(argument: Argument) -> int:
    if not isinstance(argument, np.ndarray):
        return int(argument)
    assert argument.flags.c_contiguous, "a routine takes contiguous arrays"
    return address(argument)
