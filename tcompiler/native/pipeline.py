"""numba's front end, type inference and lowering for generated source, without its other passes.

Those serve arrays, closures, exceptions and reference counts, and would take most of the time.
The source must keep to one type for each variable, and set it on every path to where it is read.
"""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numba.core import bytecode, cgutils, funcdesc, interpreter, ir, lowering, typeinfer
from numba.core.compiler import _make_subtarget
from numba.core.registry import cpu_target
from numba.core.targetconfig import ConfigStack


class _Interpreter(interpreter.Interpreter):  # type: ignore[misc]
    def post_process(self, peepholes: Any, code: Any) -> Any:
        """Nothing: the peepholes are for `with`, containers and calls of over 30 arguments."""
        return code


class _Typing:
    """numba's typing context, which would try every template of a function anew for each call."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._signatures: dict[tuple[Any, ...], Any] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(
        self, function: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        key = (function, *arguments, *dict(keywords).items())
        if key not in self._signatures:
            found = self._context.resolve_function_type(function, arguments, keywords)
            self._signatures[key] = found
        return self._signatures[key]


class _Warnings:
    """In place of numba's, which resets the process's warning filters around each constraint."""

    def catch_warnings(self, **place: Any) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()


class _Library:
    """In place of numba's, which optimises what it is given. It lists the callees' libraries."""

    def __init__(self) -> None:
        self.linked: dict[Any, None] = {}

    def create_ir_module(self, name: str) -> Any:
        return cpu_target.target_context.create_module(name)

    def add_linking_library(self, library: Any) -> None:
        self.linked[library] = None


class _Lowering(lowering.Lower):  # type: ignore[misc]
    """Only variables that are set twice have a stack slot, which a block reads at most once."""

    def init(self) -> None:
        assignments = (a for block in self.blocks.values() for a in block.find_insts(ir.Assign))
        self._times_set = collections.Counter(a.target.name for a in assignments)
        self._values: dict[str, Any] = {}
        self._values_in_block: dict[str, Any] = {}

    def lower_block(self, block: Any) -> None:
        self._values_in_block.clear()
        for instruction in block.body:
            self.loc = instruction.loc
            if isinstance(instruction, ir.Assign):
                name = instruction.target.name
                self.storevar(self.lower_assign(self.typeof(name), instruction), name)
            else:
                self.lower_inst(instruction)

    def getvar(self, name: str) -> Any:
        if name not in self.varmap:
            kind = self.context.get_value_type(self.typeof(name))
            self.varmap[name] = cgutils.alloca_once(self.builder, kind)
        return self.varmap[name]

    def loadvar(self, name: str) -> Any:
        if self._times_set[name] == 1:
            return self._values[name]
        if name not in self._values_in_block:
            self._values_in_block[name] = self.builder.load(self.getvar(name))
        return self._values_in_block[name]

    def storevar(self, value: Any, name: str) -> None:
        if self._times_set[name] == 1:
            self._values[name] = value
        else:
            self.builder.store(value, self.getvar(name))
            self._values_in_block[name] = value

    def lower_binop(self, kind: Any, expr: Any, function: Any) -> Any:
        return self._apply(function, self.fndesc.calltypes[expr], (expr.lhs, expr.rhs), kind)

    def lower_getitem(self, kind: Any, expr: Any, value: Any, index: Any, signature: Any) -> Any:
        return self._apply(operator.getitem, signature, (value, index), kind)

    def lower_setitem(self, target: Any, index: Any, value: Any, signature: Any) -> None:
        self._apply(operator.setitem, signature, (target, index, value), signature.return_type)

    def _apply(self, function: Any, signature: Any, variables: Sequence[Any], kind: Any) -> Any:
        typing = _typing()
        function = typing.resolve_value_type(function)
        resolved = typing.resolve_function_type(function, signature.args, {})
        values = [self._cast_var(*pair) for pair in zip(variables, signature.args, strict=True)]
        result = self.context.get_function(function, resolved)(self.builder, values)
        return self.context.cast(self.builder, result, signature.return_type, kind)


@functools.cache
def _typing() -> _Typing:
    return _Typing(cpu_target.typing_context)


def lowered(
    function: Callable[..., Any], parameters: Sequence[Any], result: Any, flags: Any
) -> tuple[Any, list[Any]]:
    """`function` as LLVM IR in numba's calling convention, and the libraries that it calls."""
    cpu_target.target_context.refresh()
    typing, context = _typing(), _make_subtarget(cpu_target.target_context, flags)
    identity = bytecode.FunctionIdentity.from_function(function)
    with ConfigStack().enter(flags):
        code = _Interpreter(identity).interpret(bytecode.ByteCode(identity))
        inferer = typeinfer.TypeInferer(typing, code, _Warnings())
        with typing.callstack.register(context.target, inferer, identity, parameters):
            for index, (name, kind) in enumerate(zip(code.arg_names, parameters, strict=True)):
                inferer.seed_argument(name, index, kind)
            inferer.seed_return(result)
            inferer.build_constraint()
            inferer.propagate()
            types = inferer.unify()
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code, *types, mangler=context.mangler, inline=True, noalias=False, abi_tags=()
        )
        library = _Library()
        with context.push_code_library(library):
            lower = _Lowering(context, library, description, code)
            lower.lower_normal_function(description)
    return lower.function, list(library.linked)
