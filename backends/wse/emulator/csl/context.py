"""The evaluator's state, and the steps that either fold a value or write code for it."""

import contextlib
import difflib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tcompiler.backends.wse.emulator.csl import limits, numerics
from tcompiler.backends.wse.emulator.csl.memory import InitialMemory
from tcompiler.backends.wse.emulator.csl.state import Bindings, Layout, Module
from tcompiler.backends.wse.emulator.csl.syntax import Node
from tcompiler.backends.wse.emulator.csl.types import BOOL, F32, VOID, Type
from tcompiler.backends.wse.emulator.csl.values import (
    NOTHING,
    Aggregate,
    Box,
    Computed,
    Known,
    Place,
    Stored,
    Value,
    Varying,
    is_known,
    lift,
    uniform,
)
from tcompiler.backends.wse.emulator.csl.writer import Block, Writer
from tcompiler.backends.wse.emulator.faults import CompileError, Site, located

Rule = TypeVar("Rule", bound=Callable[..., Value | Place])
Scope = dict[str, Value | Place]
_RULES: dict[str, Callable[..., Value | Place]] = {}


def rule(kind: str) -> Callable[[Rule], Rule]:
    """Registers how to evaluate a kind of node, from the context and the node's parts."""

    def register(function: Rule) -> Rule:
        _RULES[kind] = function
        return function

    return register


class Jump(Exception):
    """Control leaves by `break`, `continue` or `return`. In run-time code, what follows is dead."""

    def __init__(self, kind: str, value: Value = NOTHING) -> None:
        self.kind, self.value = kind, value


@dataclass
class Loop:
    step: Node | None
    scopes: int
    is_left: bool = False


@dataclass
class Frame:
    """Where evaluation stands. Without a writer it is at compile time."""

    module: Module
    scopes: list[Scope] = field(default_factory=list)
    writer: Writer | None = None
    # "layout" or "comptime" under such a top-level block, and "global" under an initialiser.
    within: str = ""
    result: Type | None = None
    loops: list[Loop] = field(default_factory=list)
    addressed: frozenset[str] = frozenset()


@functools.lru_cache(maxsize=4096)
def _folder(template: str, count: int) -> Callable[..., Any]:
    names = [f"a{n}" for n in range(count)]
    text = f"lambda {', '.join(names)}: {template.format(*names)}"
    function: Callable[..., Any] = eval(text, dict(numerics.FUNCTIONS))
    return function


def suggestion(name: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(name, list(choices), 1)
    return f"; did you mean {close[0]}?" if close else ""


class Context:
    """Evaluates the layout, or one program for several PEs.

    Templates are Python expressions of ours, with {0} for an operand. Nothing of a user's text is
    ever in one, or in the code: names and messages reach it only as constants.
    """

    frame: Frame

    def __init__(self, layout: Layout, pes: int, site: Site) -> None:
        self.layout, self.site = layout, site
        self.memory = InitialMemory(pes)
        self.variables: list[tuple[int, str]] = []
        self.data_bytes = 0
        self.placed: dict[Value, Stored] = {}
        self.bindings = Bindings()
        self.modules: list[Module] = []
        self.functions: dict[Any, Writer] = {}
        self.shared: dict[str, Any] = {}
        self.own: dict[Varying, str] = {}
        self._shared_names: dict[int, str] = {}
        self.steps = self.call_depth = 0

    def evaluate(self, node: Node) -> Value | Place:
        outer, self.site = self.site, node.site
        self.steps += 1
        try:
            return _RULES[node.kind](self, *node.parts)
        finally:
            self.site = outer

    def error(self, cause: str, site: Site | None = None) -> CompileError:
        return CompileError(located(cause, site or self.site))

    @contextlib.contextmanager
    def entering(self, frame: Frame, site: Site | None = None) -> Iterator[None]:
        outer = getattr(self, "frame", frame), self.site
        self.frame, self.site = frame, site or self.site
        try:
            yield
        finally:
            self.frame, self.site = outer

    def at_compile_time(self) -> contextlib.AbstractContextManager[None]:
        frame = self.frame
        if frame.writer is None:
            return contextlib.nullcontext()
        return self.entering(Frame(frame.module, frame.scopes))

    def work(self, values: int = 0, steps: int = 0) -> None:
        """Counts what takes longer than one node does, and stops evaluation that runs away."""
        self.steps += steps + values // limits.VALUES_PER_STEP
        if self.steps > limits.MAX_STEPS:
            raise self.error(
                f"compile-time evaluation is past its limit of {limits.MAX_STEPS:,} steps; "
                "does this ever end?"
            )

    @property
    def writer(self) -> Writer:
        if self.frame.writer is None:
            raise self.error("this is known only at run time, but is needed at compile time")
        return self.frame.writer

    def open(self, header: str) -> Block:
        if self.writer.depth >= limits.MAX_NESTED_BLOCKS:
            raise self.error(f"run-time code nests more than {limits.MAX_NESTED_BLOCKS} blocks")
        return self.writer.open(header)

    def charge(self, operations: int = 1) -> None:
        if self.frame.writer:
            self.frame.writer.pending += operations * self.layout.costs.scalar

    def meet(self) -> None:
        self.writer.meet(self.constant(self.site))

    def on_core(self, statement: str) -> None:
        """Writes a statement that uses the core, and so needs its clock to be right."""
        self.meet()
        self.writer.flush()
        self.writer.line(statement)
        self.writer.met = False

    def suspend(self, request: str) -> None:
        """Writes a wait for the machine, whatever the horizon."""
        self.writer.flush()
        self.writer.line(f"yield {request}")
        self.writer.is_generator, self.writer.met = True, False

    def constant(self, raw: Any) -> str:
        """The text by which generated code gets a datum."""
        if raw is None or type(raw) in (int, bool) or (type(raw) is float and math.isfinite(raw)):
            return f"({raw!r})"
        if isinstance(raw, Varying):
            return self.own.setdefault(raw, f"own{len(self.own)}")
        name = self._shared_names.setdefault(id(raw), f"c{len(self.shared)}")
        self.shared[name] = raw
        return name

    def raw(self, value: Value) -> Any:
        """A compile-time value as it would be at run time, which may vary by PE."""
        if isinstance(value, Aggregate):
            self.work(len(value.items))
            return lift(lambda *items: items, *map(self.raw, value.items))
        if isinstance(value, Computed):
            raise self.error("this is known only at run time, but is needed at compile time")
        if isinstance(value.raw, Box):
            raise self.error("a pointer to a compile-time variable cannot be kept for run time")
        return value.raw

    def known(self, value: Value) -> Any:
        """The datum of a compile-time value, on which all these PEs then agree."""
        return uniform(value.raw if isinstance(value, Known) else self.raw(value))

    def code(self, value: Value) -> str:
        if isinstance(value, Computed):
            return value.code
        if isinstance(value, Aggregate) and not is_known(value):
            items = "".join(f"{self.code(item)}, " for item in value.items)
            return self.writer.assign(f"({items})")
        return self.constant(self.raw(value))

    def compute(self, type: Type, template: str, *operands: Value, cost: int = 0) -> Value:
        if all(map(is_known, operands)):
            return Known(type, lift(_folder(template, len(operands)), *map(self.raw, operands)))
        self.charge(cost)
        return Computed(type, self.writer.assign(template.format(*map(self.code, operands))))

    def rounded(self, type: Type, template: str, *operands: Value, cost: int = 0) -> Value:
        """As `compute`, with the result wrapped or rounded to `type`."""
        if type is F32 and not all(map(is_known, operands)):
            self.charge(cost)
            self.writer.line(f"single[0] = {template.format(*map(self.code, operands))}")
            return Computed(type, self.writer.assign("single[0]"))
        if type.kind == "float" and type.size:
            template = f"round_{type}({template})"
        elif type.low:
            template = f"(({template}) + {-type.low} & {type.high - type.low}) - {-type.low}"
        elif type.high:
            template = f"({template}) & {type.high}"
        return self.compute(type, template, *operands, cost=cost)

    def require(self, condition: str, cause: str, *operands: Value) -> None:
        """Checks a template now if it can, and else at run time. `cause` is a template too."""
        if not all(map(is_known, operands)):
            self.fault_unless(condition, cause, *operands)
        elif not self.known(self.compute(BOOL, condition, *operands)):
            raws = map(self.raw, operands)
            raise self.error(cause.format(*(r.each[0] if type(r) is Varying else r for r in raws)))

    def fault_unless(self, condition: str, cause: str, *operands: Value) -> None:
        codes = [self.code(operand) for operand in operands]
        report = ", ".join([self.constant((cause, self.site, self.writer.pending)), *codes])
        self.writer.line(f"if not ({condition.format(*codes)}): raise fault(core, {report})")

    def result_of(self, type: Type, expression: str) -> Value:
        name = self.writer.assign(expression)
        return NOTHING if type is VOID else Computed(type, name)
