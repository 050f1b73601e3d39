"""Writing a function: its parameters, its variables, and the stack of open loops."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import field
from typing import Any

from tcompiler.loops.ir import (
    FLAG,
    INDEX,
    Assign,
    If,
    Literal,
    Load,
    Op,
    Parameter,
    Role,
    Statement,
    Type,
    Value,
    Var,
)
from tcompiler.native.memory import CACHE_LINE, DType
from tcompiler.records import record

ZERO, ONE = Literal(0, INDEX), Literal(1, INDEX)


def number(value: int) -> Literal:
    return Literal(value, INDEX)


def constant(value: Any, type: Type) -> Value:
    scalar = Literal(type.dtype.type(value).item(), Type(type.dtype))
    return Op("splat", (scalar,), type) if type.lanes else scalar


def op(name: str, *args: Value) -> Value:
    """An operation whose result has the type of its last argument."""
    if name == "mul" and ZERO in args:
        return ZERO
    if name in ("add", "mul") and (neutral := ZERO if name == "add" else ONE) in args:
        return args[args[0] == neutral]
    return Op(name, args, args[-1].type)


def test(name: str, *args: Value) -> Value:
    return Op(name, args, FLAG)


def fold(name: str, values: Iterable[Value]) -> Value:
    return functools.reduce(lambda a, b: op(name, a, b), values)


def cast(value: Value, type: Type) -> Value:
    return value if value.type == type else Op("cast", (value,), type)


def where(flag: Value | None, value: Value) -> Value:
    """`value` where `flag` holds, and zero elsewhere. A flag of None always holds."""
    return value if flag is None else op("select", flag, value, constant(0, value.type))


def all_of(flags: Iterable[Value | None]) -> Value | None:
    tested = list(dict.fromkeys(flag for flag in flags if flag is not None))
    return fold("and", tested) if tested else None


def increased(counter: Var, amount: Value = ONE) -> Assign:
    return Assign(counter, op("add", counter, amount))


def element(buffer: Var, offset: Value) -> Load:
    return Load(buffer, offset, buffer.type)


def guarded(flag: Value | None, *statements: Statement) -> list[Statement]:
    return list(statements) if flag is None else [If(flag, statements)]


@record(frozen=False)
class Scope:
    """The body of a loop. `known` holds what has been computed in it, for reuse."""

    indices: dict[str, Value] = field(default_factory=dict)
    widths: dict[str, int] = field(default_factory=dict)
    # The loop's one index only grows, so a search for it can go on from the last.
    ascending: bool = False
    statements: list[Statement] = field(default_factory=list)
    known: dict[object, Any] = field(default_factory=dict)


class Builder:
    def __init__(self) -> None:
        self.scopes = [Scope()]
        self.parameters: dict[str, Parameter] = {}
        self._counts: Counter[str] = Counter()

    def parameter(self, name: str, type: Type, role: Role, of: str = "", *at: int) -> Var:
        return self.parameters.setdefault(name, Parameter(Var(name, type), role, of, at)).var

    def number(self, value: int) -> Var:
        """A number that is passed in, so that one kernel serves every value of it."""
        return self.parameter(self.variable("size", INDEX).name, INDEX, Role.NUMBER, "", value)

    def task_range(self, cut: int) -> tuple[Var, Var]:
        """The task's start and stop in one of the cut loops."""
        first, last = (
            self.parameter(f"{end}{cut}", INDEX, Role.RANGE, "", cut, side)
            for side, end in enumerate(("low", "high"))
        )
        return first, last

    def shifted(self, buffer: Var, offset: Value) -> Var:
        if offset == ZERO:
            return buffer
        return self.declare("at", Op("shifted", (buffer, offset), buffer.type))

    def scratch(self, stem: str, dtype: DType, length: int, *, zeroed: bool = True) -> Var:
        """A buffer of the thread's own. What one task leaves in it, the next may find."""
        kind = Type(dtype)
        own = self.variable(stem, kind)
        length += -length % CACHE_LINE
        shared = self.parameter(f"{own.name}_all", kind, Role.SCRATCH, own.name, length, zeroed)
        first = op("mul", self.parameter("worker", INDEX, Role.WORKER), self.number(length))
        self.scopes[0].statements.append(Assign(own, Op("shifted", (shared, first), kind)))
        return own

    def variable(self, stem: str, type: Type) -> Var:
        self._counts[stem] += 1
        return Var(f"{stem}{self._counts[stem]}", type)

    def emit(self, *statements: Statement) -> None:
        self.scopes[-1].statements += statements

    def declare(self, stem: str, value: Value) -> Var:
        """A new variable that starts as `value`."""
        self.emit(Assign(var := self.variable(stem, value.type), value))
        return var

    def let(self, stem: str, value: Value) -> Value:
        """`value`, computed once and here."""
        return value if isinstance(value, Var | Literal) else self.declare(stem, value)

    def depth_of(self, indices: frozenset[str]) -> int:
        """The outermost open scope in which all these indices are bound."""
        for depth in range(len(self.scopes) - 1, 0, -1):
            if not indices.isdisjoint(self.scopes[depth].indices):
                return depth
        return 0

    def index(self, name: str) -> Value:
        return next(scope.indices[name] for scope in self.scopes if name in scope.indices)

    def lanes(self, indices: frozenset[str]) -> tuple[str | None, int]:
        """The index among these that runs in lanes, and its width."""
        widths = (item for scope in self.scopes for item in scope.widths.items())
        return next(((index, width) for index, width in widths if index in indices), (None, 0))

    @contextlib.contextmanager
    def at(self, depth: int) -> Iterator[Scope]:
        """Write to an enclosing scope, ahead of the loop that is open in it."""
        everything, self.scopes = self.scopes, self.scopes[: depth + 1]
        yield self.scopes[-1]
        self.scopes = everything

    @contextlib.contextmanager
    def apart(self) -> Iterator[Scope]:
        """Write a nest that knows no index of the open loops, and hoists nothing out of them."""
        around, self.scopes = self.scopes, [top := Scope()]
        yield top
        self.scopes = around
        self.emit(*top.statements)

    @contextlib.contextmanager
    def inside(self, scope: Scope) -> Iterator[Scope]:
        self.scopes.append(scope)
        yield scope
        self.scopes.pop()
