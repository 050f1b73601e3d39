"""Running a plan, step by step."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.backends.cpu.launch import Launch, Memory
from tcompiler.backends.cpu.source import print_module
from tcompiler.errors import InvalidValue
from tcompiler.ir.expr import Access
from tcompiler.ir.numbers import as_element, evaluate_number
from tcompiler.ir.printing import show
from tcompiler.loops.lower import lower
from tcompiler.native.memory import Array, require
from tcompiler.planner.plan import CheckRange, Convert, Nest, Plan, Scalar
from tcompiler.storage import convert
from tcompiler.storage.copies import Copies

# Eleven days on one core.
MAX_SECONDS = 1e6
# The size of a sparse result is an estimate, which may be this far too high.
_ESTIMATE_SLACK = 100


def generated_source(plan: Plan) -> str:
    """The modules that a plan's nests compile to."""
    return "\n\n".join(
        f"# Step {number}\n{print_module(function, plan.machine.processor.vector_bytes)}"
        for number, step in enumerate(plan.steps, start=1)
        if isinstance(step, Nest)
        for function in lower(step, plan.tensors)
    )


class Executable:
    """A plan with its nests compiled."""

    def __init__(self, plan: Plan) -> None:
        _check_feasible(plan)
        self.plan = plan
        launches = [Launch(s, plan) if isinstance(s, Nest) else None for s in plan.steps]
        self._steps = list(zip(plan.steps, launches, plan.last_uses(), strict=True))

    def run(
        self,
        operands: Mapping[str, Any],
        into: Mapping[str, Array],
        seconds: list[float] | None = None,
    ) -> dict[str, Any]:
        """Each result, as an array or a layout.

        An operand is an array, a Python number or a sparse tensor's `Copies`. `into` has arrays
        to compute results in, laid out as planned. `seconds` receives each step's time.
        """
        values = {n: v.primary if isinstance(v, Copies) else v for n, v in operands.items()}
        memory = Memory(values, {})
        for step, launch, dead in self._steps:
            start = time.perf_counter()
            match step:
                case Nest() if launch:
                    launch.run(memory, into.get(step.target.name))
                case Convert():
                    values[step.name] = self._converted(
                        step, operands.get(step.source, values[step.source])
                    )
                case Scalar():
                    values[step.name] = self._number(step, values)
                case CheckRange():
                    _check_range(step, values)
            for name in dead:
                del values[name]
            if seconds is not None:
                seconds.append(time.perf_counter() - start)
        return {name: values[stored] for name, stored in self.plan.results.items()}

    def _converted(self, step: Convert, source: Any) -> Any:
        format, threads = self.plan.tensors[step.name].format, self.plan.machine.threads
        if format is None:
            layout = source.primary if isinstance(source, Copies) else source
            return convert.to_dense(layout, f"{step.source} as a dense array")
        if isinstance(source, Copies):
            return source.get(format, threads)
        if isinstance(source, np.ndarray):
            return convert.from_dense(source, format, threads)
        return convert.convert(source, format, threads)

    def _number(self, step: Scalar, values: Mapping[str, Any]) -> Any:
        number, tensor = evaluate_number(step.expr, values, {}), self.plan.tensors.get(step.name)
        return as_element(number, tensor.dtype, show(step.expr)) if tensor else number


def _check_feasible(plan: Plan) -> None:
    """Refuse at once what would run out of memory or never end."""
    for step in plan.steps:
        if isinstance(step, Nest):
            name, result = step.target.name, plan.tensors[step.target.name]
            what = f"{name.rstrip('+=')}, of shape {result.shape},"
            require(int(step.cost.result_bytes), what, _ESTIMATE_SLACK if result.format else 1)
            if step.cost.seconds * step.split.threads > MAX_SECONDS:
                raise InvalidValue(
                    f"computing {name} would take about {step.cost.seconds / 86400:,.0f} days "
                    f"({step.cost.flops:.1e} operations); print the plan to see its loops"
                )


def _entries(access: Access, values: Mapping[str, Any]) -> Array:
    """The elements that an index operand's subscripts select, without a copy where possible."""
    array: Array = values[access.name]
    names = [s for s in access.subscripts if isinstance(s, str)]
    if not access.children and len(names) == len(access.free):
        cells: list[Any] = [slice(None) if isinstance(s, str) else s for s in access.subscripts]
        return np.asarray(array[*cells])
    return _gathered(access, values, sorted(access.free))


def _gathered(access: Access, values: Mapping[str, Any], axes: list[str]) -> Array:
    array: Array = values[access.name]
    cells: list[Any] = []
    for subscript, extent in zip(access.subscripts, array.shape, strict=True):
        if isinstance(subscript, str):
            cells.append(np.arange(extent).reshape([extent if a == subscript else 1 for a in axes]))
        else:
            cells.append(
                subscript if isinstance(subscript, int) else _gathered(subscript, values, axes)
            )
    return np.asarray(array[*cells])


def _check_range(step: CheckRange, values: Mapping[str, Any]) -> None:
    entries = _entries(step.entries, values)
    for extreme in (int(entries.min()), int(entries.max())) if entries.size else ():
        if not 0 <= extreme < step.extent:
            raise InvalidValue(
                f"{show(step.entries)} holds {extreme}, which is out of range: "
                f"mode {step.mode} of {step.user} has extent {step.extent}"
            )
