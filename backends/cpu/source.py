"""Printing Loops as a Python module for numba."""

import itertools
import math
import re
import textwrap

import numpy as np

from tcompiler.ir.operators import OPERATORS
from tcompiler.loops.ir import (
    BUFFERS,
    FLAG,
    INDEX,
    Assign,
    Call,
    For,
    Function,
    If,
    Literal,
    Load,
    Op,
    Prefetch,
    Statement,
    Store,
    Type,
    Value,
    Var,
    While,
)
from tcompiler.native.memory import CACHE_LINE
from tcompiler.records import replace

_PRIMITIVES = {
    "and": "a and b",
    "or": "a or b",
    "floordiv": "a // b",
    "bits": "a & b",
    "mod": "a % b",
    "left": "a << b",
    "right": "a >> b",
    "halved": "a >> 1",
    "select": "b if a else c",
}
# Python's precedence, for the templates that are one operator; any other is put in parentheses.
_BINDING = {
    "a or b": 1,
    "a and b": 2,
    "a + b": 4,
    "a - b": 4,
    "a * b": 5,
    "a / b": 5,
    "a // b": 5,
    "a % b": 5,
}
_COMPARISON, _ATOM = 3, 9
# numba gives these operators their arguments' type, if that is one of these.
_TYPE_KEEPING = {"add", "sub", "mul", "div", "square", "max", "min", "where"}
_KEPT_TYPES = {"float64", "float32", "int64", "bool"}
_MODULES = {
    "cmath.": "import cmath",
    "np.": "import numpy as np",
    "sort_distinct(": "from tcompiler.backends.cpu.ordering import sort_distinct",
}
_TYPE_NAME = re.compile(r"\b(?:boolean|(?:u?int|float|complex)[0-9]+)\b")
_ARGUMENT = re.compile(r"(?<![\w.])[abc]\b")
_CALL = re.compile(r"[\w.]+\(a(, b)?(, c)?\)")


def print_module(function: Function, vector_bytes: int) -> str:
    """Source that defines `kernel`, with each parameter's numba type as its annotation."""
    printer = _Printer()
    body = [*printer.block(function.body, "    "), f"    return {printer.text(function.result)}"]
    lines = []
    for name, kind in printer.vectors.items():
        per_register = vector_bytes // (8 if kind.dtype.kind == "b" else kind.dtype.itemsize)
        lines.append(f"{name} = Lanes({_scalar(kind)}, {kind.lanes}, per_register={per_register})")
    lines += ["", "def kernel("]
    for parameter in function.parameters:
        # numba cannot store through a pointer to booleans, so they are bytes in memory.
        kind_name = _scalar(parameter.var.type).replace("boolean", "uint8")
        annotation = f"pointer({kind_name})" if parameter.role in BUFFERS else kind_name
        lines.append(f"    {parameter.var.name}: {annotation},")
    code = "\n".join([*lines, "):", *body, ""])
    header = textwrap.wrap(function.summary, 96, initial_indent="# ", subsequent_indent="#     ")
    header += [line for use, line in _MODULES.items() if use in code]
    header.append(f"from numba import {', '.join(sorted({'int64', *_TYPE_NAME.findall(code)}))}")
    return "\n".join([*header, "from tcompiler.backends.cpu.intrinsics import *", "", code])


def _scalar(kind: Type) -> str:
    return "boolean" if kind.dtype.kind == "b" else kind.dtype.name


def _as_bytes(flags: Load) -> Load:
    return replace(flags, type=Type(np.dtype(np.uint8), flags.type.lanes))


def _number(value: float) -> str:
    return (
        repr(value)
        if math.isfinite(value)
        else repr(value).replace("inf", "np.inf").replace("nan", "np.nan")
    )


class _Printer:
    def __init__(self) -> None:
        self.vectors: dict[str, Type] = {}
        self._types: dict[str, Type] = {}
        self._loops = itertools.count(1)

    def type_name(self, kind: Type) -> str:
        if not kind.lanes:
            return _scalar(kind)
        self.vectors[name := f"{kind.dtype.name}x{kind.lanes}"] = kind
        return name

    def block(self, body: tuple[Statement, ...], indent: str) -> list[str]:
        lines = []
        for statement in body:
            if isinstance(statement, For):
                lines += self.block(self.counted(statement), indent)
                continue
            lines.append(indent + self.heading(statement))
            if isinstance(statement, While | If):
                lines += self.block(statement.body, indent + "    ")
        return lines

    def counted(self, loop: For) -> tuple[Statement, ...]:
        """numba's `range` keeps a second counter, which short loops feel, and compiles slowly."""
        var, stop, before = loop.var, loop.stop, [Assign(loop.var, loop.start)]
        if not isinstance(stop, Var | Literal):
            before.append(Assign(stop := Var(f"end{next(self._loops)}", INDEX), loop.stop))
        step = Assign(var, Op("add", (var, Literal(loop.step, INDEX)), INDEX))
        return *before, While(Op("lt", (var, stop), FLAG), (*loop.body, step))

    def heading(self, statement: Assign | Store | Prefetch | Call | While | If) -> str:
        match statement:
            case Assign(target=target):
                # numba would quietly give a name of two types one that holds both.
                assert self._types.setdefault(target.name, target.type) == target.type, target
                return f"{target.name} = {self.text(statement.value)}"
            case Store(place=place) if place.type.lanes and place.type.dtype.kind == "b":
                place = _as_bytes(place)
                return self.heading(Store(place, Op("cast", (statement.value,), place.type)))
            case Store(place=place) if place.type.lanes:
                name = "store" if place.step is None else "store_strided"
                name = "stream" if statement.streams else name
                return f"{name}({self.location(place)}, {self.text(statement.value)})"
            case Store(place=place):
                text = self.text(statement.value)
                return f"{self.element(place)} = {f'uint8({text})' if place.type == FLAG else text}"
            case Prefetch(place=place):
                size = max(place.type.lanes, 1) * place.type.dtype.itemsize
                return f"prefetch({self.location(place)}, {-(-size // CACHE_LINE)})"
            case Call():
                return f"{statement.name}({', '.join(map(self.text, statement.args))})"
            case While():
                return f"while {self.text(statement.condition)}:"
            case If():
                return f"if {self.text(statement.condition)}:"

    def element(self, place: Load) -> str:
        return f"{place.buffer.name}[{self.text(place.offset)}]"

    def location(self, place: Load) -> str:
        parts = (place.buffer, place.offset, place.step)
        return ", ".join(self.text(part) for part in parts if part is not None)

    def text(self, value: Value, needed: int = 0) -> str:
        text, binding = self.spell(value)
        return text if binding >= needed else f"({text})"

    def spell(self, value: Value) -> tuple[str, int]:
        match value:
            case Var():
                return value.name, _ATOM
            case Literal():
                return self.literal(value)
            case Load() if value.type.lanes and value.type.dtype.kind == "b":
                return self.operation(Op("cast", (_as_bytes(value),), value.type))
            case Load() if value.type.lanes:
                name = "load" if value.step is None else "load_strided"
                return f"{name}({self.type_name(value.type)}, {self.location(value)})", _ATOM
            case Load() if value.type == FLAG:
                return f"{self.element(value)} != 0", _COMPARISON
            case Load():
                return self.element(value), _ATOM
            case Op():
                return self.operation(value)

    def literal(self, literal: Literal) -> tuple[str, int]:
        value, name = literal.value, literal.type.dtype.name
        if isinstance(value, complex):
            text = f"complex({_number(value.real)}, {_number(value.imag)})"
        else:
            text = _number(value)
        if name in ("float64", "int64", "bool", "complex128"):
            return text, 0 if text.startswith("-") else _ATOM
        return f"{name}({text})", _ATOM

    def operation(self, value: Op) -> tuple[str, int]:
        name, kind = value.name, value.type
        if name == "cast" and not kind.lanes:
            (arg,) = value.args
            text = f"{self.text(arg, _COMPARISON + 1)} != 0"
            return (
                (text, _COMPARISON)
                if kind.dtype.kind == "b"
                else (f"{_scalar(kind)}({self.text(arg)})", _ATOM)
            )
        if name not in OPERATORS and name not in _PRIMITIVES:
            first = [self.type_name(kind)] * (name in ("cast", "splat"))
            return f"{name}({', '.join([*first, *map(self.text, value.args)])})", _ATOM
        argument_type = value.args[-1].type.dtype
        if name in _PRIMITIVES:
            template = _PRIMITIVES[name]
        elif kind.lanes and OPERATORS[name].native_in_lanes:
            template = OPERATORS[name].native_in_lanes
        else:
            special = (
                text for kinds, text in OPERATORS[name].special if argument_type.kind in kinds
            )
            template = next(special, OPERATORS[name].native)
        text, binding = self.filled(template, value.args)
        keeps = name in _TYPE_KEEPING and kind.dtype.name in _KEPT_TYPES
        if kind.lanes or keeps or name in _PRIMITIVES or kind.dtype.kind == "b":
            return text, binding
        return f"{_scalar(kind)}({text})", _ATOM

    def filled(self, template: str, args: tuple[Value, ...]) -> tuple[str, int]:
        if _CALL.fullmatch(template):
            binding, needs = _ATOM, [0, 0, 0]
        elif template in _BINDING:
            binding = _BINDING[template]
            needs = [binding, binding + 1]
        else:
            binding, needs = 0, [_ATOM] * 3
        texts = dict(zip("abc", map(self.text, args, needs), strict=False))
        return _ARGUMENT.sub(lambda match: texts[match[0]], template), binding
