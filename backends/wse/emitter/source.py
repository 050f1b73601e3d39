"""Loops as CSL. Lanes are descriptors over a PE's one array, `memory`."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import field

import numpy as np

from tcompiler.backends.wse.emitter.functions import (
    IN_LANES,
    SYMBOLS,
    called,
    definitions,
    is_written,
)
from tcompiler.ir.operators import OPERATORS
from tcompiler.loops.ir import Assign, For, If, Literal, Load, Op, Statement, Store, Value, Var
from tcompiler.records import record

_TYPES = {"f": "f32", "i": "i16", "b": "bool"}
_NOT_FINITE = {"nan": 0x7FC00000, "inf": 0x7F800000, "-inf": 0xFF800000}
_BINDING = {"mul": 2, "div": 2, "add": 1, "sub": 1}


def indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


@record(frozen=False)
class Printer:
    """`offsets` has each buffer's first word. Global names start with `prefix`.

    Printing collects the global `declarations`, the local `pointers` and the `functions` that the
    text needs.
    """

    prefix: str
    offsets: Mapping[Var, int]
    declarations: dict[str, str] = field(default_factory=dict)
    pointers: dict[str, str] = field(default_factory=dict)
    functions: dict[str, str] = field(default_factory=dict)
    _assigned: Counter[Var] = field(default_factory=Counter)
    _declared: set[Var] = field(default_factory=set)

    def body(self, statements: tuple[Statement, ...]) -> list[str]:
        self._assigned.update(_targets(statements))
        return self._block(statements)

    def descriptor(self, name: str, first: int, words: int) -> str:
        """The name of a descriptor of these words of memory."""
        where = f".base_address = &memory, .offset = {first}, .extent = {words}"
        self.declarations[self.prefix + name] = f"@get_dsd(mem1d_dsd, .{{ {where} }})"
        return self.prefix + name

    def _block(self, statements: tuple[Statement, ...]) -> list[str]:
        return [line for statement in statements for line in self._statement(statement)]

    def _statement(self, statement: Statement) -> list[str]:
        match statement:
            case Assign(target, Op("total", (lanes,))):
                fold = f"@fadds(&{target.name}, {target.name}, {self._value(lanes)});"
                return [f"var {target.name}: f32 = 0.0;", fold]
            case Assign(target, value):
                declared, head = target in self._declared, target.name
                self._declared.add(target)
                if not declared:
                    kind = "" if target.type.lanes else f": {_TYPES[target.type.dtype.kind]}"
                    head = f"{'var' if self._assigned[target] > 1 else 'const'} {head}{kind}"
                return [f"{head} = {self._value(value)};"]
            case Store(place, value) if place.type.lanes:
                return [self._in_lanes(self._value(place), value)]
            case Store(place, value):
                return [f"{self._value(place)} = {self._value(value)};"]
            case For(var, start, stop, step, body):
                span = self._value(stop)
                if step > 1 or not (isinstance(start, Literal) and start.value == 0):
                    span = f"{self._value(start)}, {span}, {step}"
                return [
                    f"for (@range(i16, {span})) |{var.name}| {{",
                    *indented(self._block(body)),
                    "}",
                ]
            case If(condition, body):
                return [f"if ({self._value(condition)}) {{", *indented(self._block(body)), "}"]
        raise AssertionError(statement)

    def _in_lanes(self, place: str, value: Value) -> str:
        match value:
            case Op("fma", (lanes, scalar, addend)):
                name, args = "@fmacs", [addend, lanes, scalar]
            case Op("splat", (scalar,)):
                name, args = "@fmovs", [scalar]
            case Op(op, given):
                name, args = IN_LANES[op], [*given]
            case _:
                name, args = "@fmovs", [value]
        return f"{name}({', '.join([place, *map(self._value, args)])});"

    def _value(self, value: Value) -> str:
        match value:
            case Var(name):
                return name
            case Literal():
                return _literal(value)
            case Load(buffer) if buffer.type.lanes:
                return buffer.name
            case Load(buffer, Literal(int(offset)), type) if type.lanes:
                name = f"{buffer.name}_{type.lanes}" + f"_at_{offset}" * bool(offset)
                return self.descriptor(name, self.offsets[buffer] + offset, type.lanes)
            case Load(buffer, offset, type) if type.lanes:
                first = self.descriptor(
                    f"{buffer.name}_{type.lanes}", self.offsets[buffer], type.lanes
                )
                return f"@increment_dsd_offset({first}, {self._value(offset)}, f32)"
            case Load(buffer, offset):
                name, kind = buffer.name, _TYPES[buffer.type.dtype.kind]
                self.pointers[name] = f"@ptrcast([*]{kind}, &memory[{self.offsets[buffer]}])"
                return f"{name}[{self._value(offset)}]"
        assert isinstance(value, Op)
        return self._operation(value)

    def _operation(self, value: Op) -> str:
        match value:
            case Op("first", (lanes, count)):
                return f"@set_dsd_length({self._value(lanes)}, @as(u16, {self._value(count)}))"
            case Op("select", (test, *arms)):
                yes, no = (
                    f"@as(f32, {self._value(arm)})"
                    if isinstance(arm, Literal)
                    else self._inner(arm, 0)
                    for arm in arms
                )
                return f"if ({self._value(test)}) {yes} else {no}"
            case Op("neg", (arg,)):
                return f"-{self._inner(arg, 3)}"
            case Op(name, (left, right)) if name in SYMBOLS:
                binding = _BINDING.get(name, 0)
                sides = self._inner(left, max(binding, 1)), self._inner(right, binding + 1)
                return f" {SYMBOLS[name]} ".join(sides)
        self.functions |= definitions(value.name)
        function = called(value.name)
        name = function.text if function and not is_written(function) else value.name
        return f"{name}({', '.join(map(self._value, value.args))})"

    def _inner(self, value: Value, binding: int) -> str:
        """An operand of something that binds so tightly."""
        text = self._value(value)
        loose = isinstance(value, Op) and (
            value.name == "select"
            or (value.name in SYMBOLS and _BINDING.get(value.name, 0) < binding)
        )
        return f"({text})" if loose or (binding and text.startswith("-")) else text


def function_source(name: str, body: str) -> list[str]:
    parameters = ", ".join(f"{parameter}: f32" for parameter in "abc"[: OPERATORS[name].arity])
    return [f"fn {name}({parameters}) f32 {{", *indented(body.splitlines()), "}"]


def _literal(literal: Literal) -> str:
    if literal.type.dtype.kind != "f":
        return str(literal.value).lower()
    if not math.isfinite(number := float(literal.value.real)):
        return f"@bitcast(f32, @as(u32, {_NOT_FINITE[repr(number)]:#x}))"
    digits, mark, exponent = str(np.float32(number)).partition("e")
    return f"{digits}{'.0' * ('.' not in digits)}{mark}{exponent.lstrip('+')}"


def _targets(statements: tuple[Statement, ...]) -> Iterator[Var]:
    for statement in statements:
        if isinstance(statement, Assign):
            yield statement.target
        elif isinstance(statement, For | If):
            yield from _targets(statement.body)
