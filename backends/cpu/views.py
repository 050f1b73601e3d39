"""Running the steps that hand views of their tensors to plans of their own."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tcompiler.backends.checks import describe_result
from tcompiler.backends.cpu.launch import Memory
from tcompiler.native.memory import Array, allocate
from tcompiler.planner.blocking import split_shape
from tcompiler.planner.plan import Blocked, Plan, Sliced, View
from tcompiler.storage import slices
from tcompiler.storage.blocks import BlockedLayout
from tcompiler.storage.convert import convert
from tcompiler.storage.layout import Layout

# Runs a plan, given its operands and their masks, and gives its one result.
Run = Callable[[Plan, Mapping[str, Any], Mapping[str, Array]], Any]


def run_blocked(step: Blocked, memory: Memory, given: Mapping[str, Any], run: Run) -> Array:
    """`given` has the tensors in memory, but operands with the copies that they keep."""
    views = {name: _split(memory.values[v.source], v.widths) for name, v in step.views.items()}
    padded: Array = run(step.plan, views, {})
    shape = step.plain.tensors[step.result.source].shape
    result = padded.reshape(padded_shape(shape, step.result.widths))[tuple(map(slice, shape))]
    if result.dtype.kind in "fc" and np.isnan(result).any():
        result = run(step.plain, {name: given[name] for name in step.plain.operands}, {})
    return np.asarray(result, order="C")


def padded_shape(shape: tuple[int, ...], widths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(n + -n % (width or 1) for n, width in zip(shape, widths, strict=True))


def _split(value: Any, widths: tuple[int, ...]) -> Any:
    if isinstance(value, BlockedLayout):
        return value.grid
    if not any(widths):
        return value
    more = [
        (0, wide - n)
        for wide, n in zip(padded_shape(value.shape, widths), value.shape, strict=True)
    ]
    if any(after for _, after in more):
        # With its own last elements: a function of zeros might make a NaN for nothing.
        value = np.ascontiguousarray(np.pad(value, more, "edge"))
    return value.reshape(split_shape(value.shape, widths))


def run_sliced(
    step: Sliced, plan: Plan, memory: Memory, given: Mapping[str, Any], run: Run, into: Array | None
) -> Array | Layout:
    name, widths = step.result.source, step.result.widths
    result = plan.tensors[name]

    def part(low: int) -> Any:
        span = slice(low, min(low + step.width, step.extent))
        inner = step.last if step.last and span.stop - low < step.width else step.plan
        operands, masks = {}, {}
        for own, view in step.views.items():
            cut = any(view.widths)
            operands[own] = (
                _cut(memory.values[view.source], view, span) if cut else given[view.source]
            )
            if (modes := plan.tensors[view.source].mask) is not None:
                within = _within(tuple(view.widths[mode] for mode in modes), span)
                masks[own] = np.asarray(memory.masks[view.source][within], order="C")
        return run(inner, operands, masks)

    starts = range(0, step.extent, step.width)
    if result.format:
        joined = slices.Joined(result.shape, result.dtype, result.format)
        for low in starts:
            joined.append(convert(part(low), result.format, plan.machine.threads), low, widths)
        return joined.layout()
    if step.continues:
        whole = memory.values[name]
    elif into is None:
        what = describe_result(step, plan)
        whole = allocate(result.stored_shape, result.dtype, what, zeroed=True)
    else:
        (whole := into).fill(0)
    with np.errstate(all="ignore"):
        for low in starts:
            region = whole[_within(widths, slice(low, low + step.width))]
            if step.continues or not any(widths):
                region += part(low)
            else:
                region[...] = part(low)
    return np.asarray(whole)


def _within(widths: tuple[int, ...], span: slice) -> tuple[Any, ...]:
    return (*(span if width else slice(None) for width in widths if any(widths)), ...)


def _cut(value: Array | Layout, view: View, span: slice) -> Any:
    if isinstance(value, Layout):
        modes = [mode for mode, width in enumerate(view.widths) if width]
        return slices.cut(value, modes, span.start, span.stop)
    return value[_within(view.widths, span)]
