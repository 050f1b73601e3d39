"""A plan as text, and as JSON-ready data."""

import math
import re
import textwrap
from typing import Any

from tcompiler.errors import counted
from tcompiler.ir.expr import Access
from tcompiler.ir.printing import show
from tcompiler.native.sizes import format_bytes
from tcompiler.planner.bounds import Bound, bounds
from tcompiler.planner.dense.notation import mapping_kind, mapping_lines
from tcompiler.planner.loop import Loop
from tcompiler.planner.plan import Convert, Costed, Delegating, Fused, Mirror, Nest, Plan, Step
from tcompiler.planner.reasons import format_seconds
from tcompiler.planner.tensors import Tensor, written_name
from tcompiler.planner.titles import title
from tcompiler.storage.formats import SYMMETRIC

_WIDTH = 100
_EXPONENTS_SHOWN = 12
_ASSUMED = (
    "A bound assumes that each innermost product is done whole, on dense tensors. A plan that "
    "factors the product can move less."
)


def total_flops(plan: Plan) -> int:
    return round(plan.flops)


def describe_tensor(tensor: Tensor, estimated: bool = False) -> str:
    shape = " x ".join(map(str, tensor.shape)) or "scalar"
    if tensor.packed:
        return f"symmetric {shape} {tensor.dtype}, {math.prod(tensor.stored_shape):,} stored"
    if tensor.statistics is None:
        return f"dense {shape} {tensor.dtype}" if tensor.shape else f"scalar {tensor.dtype}"
    entries = f"{'about ' * estimated}{counted(round(tensor.statistics.entries), 'entry')}"
    return f"sparse {shape} {tensor.dtype}, {entries}, {tensor.format}"


def _loop_line(loop: Loop, nest: Nest, fused: bool) -> str:
    indices = ",".join(loop.indices)
    if fused and loop in nest.split.loops:
        return f"{indices}: the strip{', in vector lanes' * bool(loop.widths)}"
    span = f"up to {loop.at_most[-1]}" if loop.at_most else f"all {loop.trips:,.0f}"
    if loop.widths:
        span = span if loop.at_most else f"all {nest.extents[loop.indices[0]]}"
        return f"{indices}: {span}, in vector lanes"
    if not loop.drivers:
        return f"{indices}: {span}"
    names = " or ".join(driver.name for driver in loop.drivers)
    names += "".join(f" and {level.access.name}" for level in loop.intersected)
    names += f", {span}" * bool(loop.at_most)
    trips = f"{loop.trips:,.{int(loop.trips < 100)}f}"
    return f"{indices}: those stored in {names}, about {trips}"


def _nest_lines(nest: Nest, plan: Plan, fused: bool = False) -> list[str]:
    if nest.contraction:
        return mapping_lines(nest, plan.tensors)
    outer, inner = (
        [x for x in loops if not (x.unrolled and x.indices[0] in nest.flat)]
        for loops in (nest.outer, nest.inner.values())
    )
    lines = [f"{'  ' * n}for {_loop_line(loop, nest, fused)}" for n, loop in enumerate(outer)]
    indent = "  " * len(lines)
    sign = "+=" if nest.sums else "="
    lines.append(f"{indent}{show(nest.target)} {sign} {show(nest.body)}")
    return lines + [f"{indent}  over {_loop_line(loop, nest, fused)}" for loop in inner]


def step_lines(plan: Plan) -> list[str]:
    lines = []
    for number, step in enumerate(plan.steps, start=1):
        heading = f"{number}. {title(step, plan)}"
        if not isinstance(step, Costed):
            lines.append(heading)
            continue
        lines.append(f"{heading}  (about {format_seconds(step.cost.seconds)})")
        if isinstance(step, Nest) and not step.packs:
            lines += [f"     {line}" for line in _nest_lines(step, plan)]
        if isinstance(step, Fused):
            (cut,) = step.split.loops
            lines.append(f"     for each strip of {step.width:,}, of {cut.trips:,.0f} in all")
            for first, *others in step.runs:
                lines += [f"       {line}" for line in _nest_lines(first, plan, True)]
                lines += [f"       {_nest_lines(nest, plan, True)[-1]}" for nest in others]
        if isinstance(step, Delegating):
            lines += [
                f"     {name}: {describe_tensor(step.plan.tensors[name])}, a view of {view.source}"
                for name, view in step.views.items()
                if any(view.widths)
            ]
            lines += [f"     {line}" for line in step_lines(step.plan)]
        for reason in step.reasons:
            lines += textwrap.wrap(
                reason, _WIDTH, initial_indent="   - ", subsequent_indent="     "
            )
    return lines


def _as_written(access: Access) -> str:
    """Without the marks that the planner adds to names."""
    return re.sub(r"'+\d*", "", show(Access(written_name(access.name), access.subscripts)))


def _count(elements: float) -> str:
    return f"{elements:,.0f}" if elements < 1e15 else f"{elements:.3g}"


def _bound_lines(bound: Bound) -> list[str]:
    shown = [f"{_as_written(access)} {s}" for access, s in bound.exponents.items()]
    if len(shown) > _EXPONENTS_SHOWN:
        shown[_EXPONENTS_SHOWN:] = [f"and {len(shown) - _EXPONENTS_SHOWN} more"]
    details = [
        f"exponents: {', '.join(shown)}; in all {sum(bound.exponents.values())}",
        f"lower bound: {_count(bound.least)} (from the exponents {_count(bound.by_exponents)}; "
        f"each element once {_count(bound.compulsory)})",
        f"this plan, as modelled: {_count(bound.modelled)}, "
        f"or {bound.modelled / bound.least:.3g} times the bound",
    ]
    lines = [
        f"Elements moved for {written_name(bound.target.name)}, between memory and a "
        f"second-level cache that holds {bound.cache:,}:"
    ]
    for detail in details:
        lines += textwrap.wrap(detail, _WIDTH, initial_indent="  ", subsequent_indent="    ")
    return lines


def as_text(plan: Plan) -> str:
    machine = plan.machine
    lines = [
        f"Plan for the CPU: {machine.processor.vectors}, up to {counted(machine.threads, 'thread')}"
    ]
    for name in plan.operands:
        tensor = plan.tensors.get(name)
        lines.append(f"  {name}: {describe_tensor(tensor) if tensor else 'a Python number'}")
    for name, stored in plan.results.items():
        lines.append(f"  {name} (result): {describe_tensor(plan.tensors[stored], estimated=True)}")
    for note in plan.notes:
        lines += textwrap.wrap(note, _WIDTH, initial_indent="Note: ", subsequent_indent="  ")
    lines += step_lines(plan)
    if traffic := [line for bound in bounds(plan) for line in _bound_lines(bound)]:
        lines += traffic + textwrap.wrap(_ASSUMED, _WIDTH)
    lines.append(
        f"In all: about {format_seconds(plan.seconds)}, {counted(total_flops(plan), 'flop')}, "
        f"{format_bytes(plan.temporary_bytes)} of temporaries and copies"
    )
    return "\n".join(lines)


def _tensor_data(tensor: Tensor) -> dict[str, Any]:
    return {
        "shape": list(tensor.shape),
        "dtype": tensor.dtype.name,
        "format": SYMMETRIC if tensor.packed else str(tensor.format or "dense"),
        "symmetric_modes": [list(group) for group in tensor.symmetry],
        "nnz": tensor.statistics and round(tensor.statistics.entries),
    }


def _loop_data(loop: Loop) -> dict[str, Any]:
    return {
        "indices": list(loop.indices),
        "drivers": [show(driver) for driver in loop.drivers],
        "required": [show(level.access) for level in loop.required],
        "lane_widths": list(loop.widths),
        "at_most": loop.at_most[-1] if loop.at_most else None,
        "trips": float(loop.trips),
    }


def _step_data(step: Step, plan: Plan) -> dict[str, Any]:
    data: dict[str, Any] = {"kind": type(step).__name__.lower(), "title": title(step, plan)}
    if isinstance(step, Delegating):
        data["steps"] = [_step_data(inner, step.plan) for inner in step.plan.steps]
    if isinstance(step, Fused):
        data["steps"] = [_step_data(nest, plan) for nest in step.nests]
        data |= {"strip": step.width, "threads": step.split.threads, "unstored": [*step.passing]}
    if isinstance(step, Costed):
        data |= {"seconds": float(step.cost.seconds), "flops": round(step.cost.flops)}
        data["reasons"] = list(step.reasons)
    if isinstance(step, Convert | Mirror):
        data |= {"source": step.source, "result": step.name}
    if isinstance(step, Nest):
        data |= {
            "target": show(step.target),
            "body": show(step.body),
            "write": step.write.name.lower(),
            "outer_loops": [_loop_data(loop) for loop in step.outer],
            "inner_loops": [_loop_data(loop) for loop in step.inner.values()],
            "threads": step.split.threads,
        }
        if step.contraction:
            data["mapping"] = mapping_kind(step.contraction)
            data["notation"] = mapping_lines(step, plan.tensors)[0]
    return data


def _bound_data(bound: Bound) -> dict[str, Any]:
    return {
        "statement": written_name(bound.target.name),
        "exponents": [
            {"access": _as_written(access), "exponent": float(s), "fraction": str(s)}
            for access, s in bound.exponents.items()
        ],
        "cache_elements": bound.cache,
        "from_exponents": bound.by_exponents,
        "compulsory": bound.compulsory,
        "lower_bound": float(bound.least),
        "modelled_traffic": float(bound.modelled),
        "assumes": _ASSUMED,
    }


def as_data(plan: Plan) -> dict[str, Any]:
    return {
        "target": "cpu",
        "threads": plan.machine.threads,
        "vectors": plan.machine.processor.vectors,
        "tensors": {name: _tensor_data(tensor) for name, tensor in plan.tensors.items()},
        "results": dict(plan.results),
        "notes": list(plan.notes),
        "steps": [_step_data(step, plan) for step in plan.steps],
        "bounds": [*map(_bound_data, bounds(plan))],
        "seconds": float(plan.seconds),
        "flops": total_flops(plan),
        "temporary_bytes": plan.temporary_bytes,
    }
