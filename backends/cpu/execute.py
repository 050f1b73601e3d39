"""Running a plan, step by step."""

import time
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, assert_never

import numpy as np

from tcompiler.backends.checks import check_feasible, check_range
from tcompiler.backends.cpu.launch import Launch, Memory
from tcompiler.backends.cpu.source import print_module
from tcompiler.backends.cpu.views import run_blocked, run_sliced
from tcompiler.ir.limits import stack_room
from tcompiler.ir.numbers import as_element, evaluate_number
from tcompiler.ir.printing import show
from tcompiler.loops.lower import lower
from tcompiler.native.memory import Array
from tcompiler.planner.plan import (
    Blocked,
    CheckRange,
    Convert,
    Fused,
    Mirror,
    Native,
    Nest,
    Plan,
    Scalar,
    Sliced,
    plans_of,
)
from tcompiler.planner.titles import title
from tcompiler.records import replace
from tcompiler.storage import convert
from tcompiler.storage.copies import Copies
from tcompiler.storage.mirroring import mirrored


def generated_source(plan: Plan, within: str = "") -> str:
    """The modules that a plan's nests compile to."""
    modules = []
    for number, step in enumerate(plan.steps, start=1):
        modules += [generated_source(inner, f"{within}{number}.") for inner in plans_of(step)]
        for function in lower(step, plan.tensors) if isinstance(step, Native) else ():
            module = print_module(function, plan.machine.processor.vector_bytes)
            modules.append(f"# Step {within}{number}\n{module}")
    return "\n\n".join(modules)


class Executable:
    """A plan with its nests compiled."""

    def __init__(self, plan: Plan) -> None:
        check_feasible(plan)
        self.plan = plan
        self.launches = [Launch(s, plan) if isinstance(s, Native) else None for s in plan.steps]
        self._steps = list(zip(plan.steps, self.launches, plan.last_uses(), strict=True))
        self._inner: dict[int, Executable] = {}

    def run(
        self,
        operands: Mapping[str, Any],
        into: Mapping[str, Array],
        seconds: list[tuple[str, float]] | None = None,
        masks: dict[str, Array] | None = None,
    ) -> dict[str, Any]:
        """Each result, as an array or a layout.

        An operand is an array, a Python number or a sparse tensor's `Copies`. `into` has arrays
        to compute results in, laid out as planned. `seconds` receives each step's title and time.
        `masks` has the flags of operands that can be absent, and receives those of results.
        """
        values = {n: v.primary if isinstance(v, Copies) else v for n, v in operands.items()}
        memory = Memory(values, {} if masks is None else masks)
        for step, launch, dead in self._steps:
            start = time.perf_counter()
            match step:
                case Nest() | Fused():
                    assert launch is not None
                    launch.run(memory, into)
                case Convert():
                    values[step.name] = self._converted(
                        step, operands.get(step.source, values[step.source]), memory
                    )
                case Mirror():
                    format, threads = self.plan.tensors[step.name].format, self.plan.machine.threads
                    assert format is not None
                    values[step.name] = mirrored(values[step.source], step.groups, format, threads)
                case Blocked():
                    given = ChainMap(_with_copies(operands), values)
                    values[step.result.source] = run_blocked(step, memory, given, self._run_inner)
                case Sliced():
                    given = ChainMap(_with_copies(operands), values)
                    name, run = step.result.source, self._run_inner
                    values[name] = run_sliced(step, self.plan, memory, given, run, into.get(name))
                case Scalar():
                    values[step.name] = compute_number(step, self.plan, values)
                case CheckRange():
                    check_range(step, values)
                case _:
                    assert_never(step)
            for name in dead:
                del values[name]
            if seconds is not None:
                taken = time.perf_counter() - start
                seconds.append((title(step, self.plan), taken))
        return {name: values[stored] for name, stored in self.plan.results.items()}

    def _run_inner(
        self, plan: Plan, operands: Mapping[str, Any], masks: Mapping[str, Array]
    ) -> Any:
        if id(plan) not in self._inner:
            with stack_room():
                self._inner[id(plan)] = Executable(plan)
        (result,) = self._inner[id(plan)].run(operands, {}, masks=dict(masks)).values()
        return result

    def _converted(self, step: Convert, source: Any, memory: Memory) -> Any:
        format, threads = self.plan.tensors[step.name].format, self.plan.machine.threads
        if format is None:
            layout = source.primary if isinstance(source, Copies) else source
            what = f"{step.source} as a dense array"
            flags = np.ones(layout.values.shape, bool)
            memory.masks[step.name] = convert.to_dense(replace(layout, values=flags), what)
            return convert.to_dense(layout, what)
        if isinstance(source, Copies):
            return source.get(format, threads)
        if isinstance(source, np.ndarray):
            return convert.from_dense(source, format, threads)
        return convert.convert(source, format, threads)


def compute_number(step: Scalar, plan: Plan, values: Mapping[str, Any]) -> Any:
    """A Python number, or if a nest reads it, an array of no modes."""
    number, tensor = evaluate_number(step.expr, values, {}), plan.tensors.get(step.name)
    if tensor is None:
        return number
    if type(number) is float and tensor.dtype.char == "d":
        return np.array(number)
    return as_element(number, tensor.dtype, show(step.expr))


def _with_copies(operands: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in operands.items() if isinstance(value, Copies)}
