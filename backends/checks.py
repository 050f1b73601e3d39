"""What any target refuses when a plan is run: hopeless work, and index operands out of range."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.errors import InvalidValue, OutOfMemory
from tcompiler.ir.expr import Access
from tcompiler.ir.printing import show
from tcompiler.native.memory import Array, require
from tcompiler.planner.plan import CheckRange, Delegating, Nest, Plan, nests_of, written_by
from tcompiler.planner.tensors import written_name

# Eleven days on one core.
MAX_SECONDS = 1e6
# The size of a sparse result is an estimate, which may be this far too high.
_ESTIMATE_SLACK = 100
# When a sparse temporary outgrows a memory limit, new patterns are taken to be so much larger.
_MORE_CAUTION, _MOST_CAUTION = 6.0, 1e6
_UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Underestimated(OutOfMemory):
    """A sparse temporary has more entries than were planned, and than `memory_limit` allows."""

    def more_caution(self, plan: Plan) -> float:
        """What to plan with next. Once that is hopeless, this is raised."""
        if (caution := plan.machine.caution * _MORE_CAUTION) > _MOST_CAUTION:
            raise self
        return caution


def describe_result(step: Nest | Delegating, plan: Plan) -> str:
    (name,) = written_by(step)
    return f"{written_name(name)}, of shape {plan.tensors[name].shape},"


def check_feasible(plan: Plan, memory: bool = True) -> None:
    """Refuse at once what would never end, or run out of this machine's `memory`."""
    for whole in plan.steps:
        for step in [whole] if isinstance(whole, Delegating) else nests_of(whole):
            (name,), what = written_by(step), describe_result(step, plan)
            threads = step.split.threads if isinstance(step, Nest) else 1
            if memory and name in written_by(whole):
                slack = _ESTIMATE_SLACK if plan.tensors[name].format else 1
                require(int(step.cost.result_bytes), what, slack)
            if step.cost.seconds * threads > MAX_SECONDS:
                raise InvalidValue(
                    f"computing {what} would take about {step.cost.seconds / 86400:,.0f} days "
                    f"({step.cost.flops:.1e} operations); print the plan to see its loops"
                )


def _entries(access: Access, values: Mapping[str, Any]) -> Array:
    """The elements that an index operand's subscripts select, without a copy where possible."""
    array: Array = values[access.name]
    if access.is_plain:
        return array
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


def check_range(step: CheckRange, values: Mapping[str, Any]) -> None:
    entries = _entries(step.entries, values)
    # Read as unsigned, a negative number is larger than any that its type can hold.
    size, signed = entries.itemsize, entries.dtype.kind == "i"
    largest = np.maximum.reduce(entries.view(_UNSIGNED[size]), None, initial=0)
    if not entries.size or int(largest) < min(step.extent, 1 << (8 * size - signed)):
        return
    for extreme in int(entries.min()), int(entries.max()):
        if not 0 <= extreme < step.extent:
            raise InvalidValue(
                f"{show(step.entries)} holds {extreme}, which is out of range: "
                f"mode {step.mode} of {step.user} has extent {step.extent}"
            )
