"""Compiles one file for a group of PEs, from its globals to the Python that they share."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from tcompiler.backends.wse.emulator.csl import functions, places, runtime, types
from tcompiler.backends.wse.emulator.csl.builtins.tasks import task_id
from tcompiler.backends.wse.emulator.csl.context import Context, Frame
from tcompiler.backends.wse.emulator.csl.conversions import POINTERS, bitcast
from tcompiler.backends.wse.emulator.csl.modules import global_of, instantiate, run_blocks
from tcompiler.backends.wse.emulator.csl.sources import Source
from tcompiler.backends.wse.emulator.csl.state import Function, Layout, Module
from tcompiler.backends.wse.emulator.csl.values import Computed, Known, Place, Stored, Value
from tcompiler.backends.wse.emulator.csl.writer import Block, Writer, render
from tcompiler.backends.wse.emulator.faults import Site
from tcompiler.backends.wse.emulator.image import Core, Instance, Program, Route, Task

# What a PE's code may use beside its memory, made only if it does.
_EQUIPMENT = {
    **{f"as_{code}": f"view.cast('{code}')" for code in "bBhHiIqQf"},
    "as_bool": "view.cast('?')",
    "single": "memoryview(bytearray(4)).cast('f')",
    "depth": "[0]",
    "counter": "Counter()",
    "dice": "Dice()",
    "printer": "Printer()",
}


class Compiled(NamedTuple):
    program: Program
    routes: dict[int, Route]
    # Each PE's memory and the way to bind its code.
    tiles: list[tuple[bytes, Callable[[Core, bytearray], Instance]]]


class _Linker:
    def __init__(self, cx: Context) -> None:
        self.cx = cx
        self.adapters: list[Writer] = []
        self.tasks: dict[int, str] = {}
        self.functions: dict[str, str] = {}
        self.pointers: dict[str, str] = {}

    def entry(self, function: Function, arguments: Callable[[Writer], list[Value]]) -> str:
        """The name of a function that converts the machine's arguments, and calls `function`."""
        cx = self.cx
        for parameter in function.node.parts[2]:
            if parameter.parts[0]:
                raise cx.error("this argument arrives at run time", parameter.site)
        name = functions.translate(cx, function, {}).name
        adapter = Writer(f"entry{len(self.adapters)}")
        with cx.entering(Frame(function.module, writer=adapter), function.node.site):
            passed = ", ".join(map(cx.code, arguments(adapter)))
        if cx.functions[function,].is_generator:
            adapter.line(f"return {name}({passed})")
        else:
            adapter.line(f"{name}({passed})")
        self.adapters.append(adapter)
        return adapter.name

    def task(self, function: Function) -> str:
        def halves(adapter: Writer) -> list[Value]:
            taken = function.type.parts[:-1]
            adapter.parameters = ["wavelet"] * bool(taken)
            values = []
            for n, type in enumerate(taken):
                bits = types.UNSIGNED[type.size]
                half = Computed(bits, adapter.assign(f"wavelet >> {16 * n} & {bits.high}"))
                values.append(bitcast(self.cx, half, type))
            return values

        return self.entry(function, halves)

    def launched(self, function: Function) -> str:
        def fitted(adapter: Writer) -> list[Value]:
            taken = function.type.parts[:-1]
            adapter.parameters = [adapter.variable() for _ in taken]
            return [
                self.cx.result_of(type, f"from_host({self.cx.constant(type)}, {name})")
                for type, name in zip(taken, adapter.parameters, strict=True)
            ]

        return self.entry(function, fitted)

    def pointer(self, name: str, symbol: Value | Place) -> str:
        cx = self.cx
        if symbol.type.kind not in POINTERS:
            return f"lambda: {cx.code(places.address_of(cx, symbol, name))}"
        if isinstance(symbol, Stored):
            type, address = cx.constant(symbol.type), cx.code(symbol.address)
            return f"lambda: read({type}, memory, objects, {address})"
        return f"lambda: {cx.code(places.load(cx, symbol))}"

    def translate_entries(self) -> None:
        cx = self.cx
        for number, bound in cx.bindings.tasks.items():
            if number not in self.tasks:
                self.tasks[number] = self.task(bound.function)
        for name, (symbol, site) in cx.bindings.symbols.items():
            with cx.entering(cx.frame, site):
                if isinstance(symbol, Known) and symbol.type.kind == "fn":
                    self.functions[name] = self.launched(cx.known(symbol))
                else:
                    self.pointers[name] = self.pointer(name, symbol)

    def source(self) -> str:
        cx = self.cx
        tables = [
            "{" + ", ".join(f"{cx.constant(key)}: {code}" for key, code in table.items()) + "}"
            for table in (self.tasks, self.functions, self.pointers)
        ]
        definitions = [w.definition() for w in (*cx.functions.values(), *self.adapters)]
        parts = [part for definition in definitions for part in definition]
        used = "\n".join(render(parts))
        body: Block = [
            "view, objects, operate = memoryview(memory), dict(objects), core.operate",
            f"traces = {{key: [] for key in {cx.constant(cx.bindings.traces)}}}",
            *(f"{name} = {made}" for name, made in _EQUIPMENT.items() if name in used),
            f"[{', '.join(cx.own.values())}] = own",
            *parts,
            f"return Instance({', '.join(tables)}, traces)",
        ]
        return "\n".join(render(["def bind(own, objects, core, memory):", body]))


def _evaluate(cx: Context, module: Module) -> None:
    for name, node in module.declarations.items():
        if node.kind == "declaration":
            global_of(cx, module, name)
    run_blocks(cx, module, "comptime")


def _defined_at(symbol: Value | Place, exported_at: Site) -> Site:
    if isinstance(symbol, Known) and isinstance(symbol.raw, Function):
        return symbol.raw.node.site
    return exported_at


def _program(cx: Context, source: Source) -> Program:
    bindings = cx.bindings
    activated, blocked = set(), set()
    for action, target, site in bindings.signals:
        with cx.entering(cx.frame, site):
            number = cx.known(task_id(cx, target, action))
            if action == "block":
                blocked.add(number)
            elif action == "unblock":
                blocked.discard(number)
            elif number not in bindings.tasks or bindings.tasks[number].is_data:
                raise cx.error(f"an unbound task is activated: no local task has the id {number}")
            else:
                activated.add(number)
    stack = functions.stack_bytes(cx)
    places.check_budget(cx, stack)
    return Program(
        source.name,
        cx.data_bytes + stack,
        {n: Task(t.function.name, t.is_data, t.site) for n, t in bindings.tasks.items()},
        frozenset(activated),
        frozenset(blocked),
        bindings.input_queues,
        bindings.output_queues,
        {name: _defined_at(*export) for name, export in bindings.symbols.items()},
        {
            name: cx.known(place.region)
            for name, place in cx.modules[0].globals.items()
            if isinstance(place, Stored)
        },
    )


def compile_program(
    layout: Layout, source: Source, params: dict[str, Value], pes: int, site: Site
) -> Compiled:
    """Raises `Split` if these PEs cannot share their code."""
    cx = Context(layout, pes, site)
    cx.frame = Frame(instantiate(cx, source, params, None))
    linker = _Linker(cx)
    # A function may import a module, whose blocks may bind more tasks.
    for done, module in enumerate(cx.modules, 1):
        _evaluate(cx, module)
        if done == len(cx.modules):
            linker.translate_entries()
    program = _program(cx, source)
    bind = runtime.load(linker.source(), cx.shared)
    return Compiled(
        program,
        cx.bindings.routes,
        [
            (data, functools.partial(bind, [each.each[pe] for each in cx.own], objects))
            for pe, (data, objects) in enumerate(cx.memory.finished())
        ],
    )
