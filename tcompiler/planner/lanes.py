"""Which indices can run in vector lanes, and in panels of what widths."""

import math

from tcompiler.ir.expr import Access, Apply, Cast, Expr, Reduce, type_of, walk
from tcompiler.ir.open_extents import Open
from tcompiler.ir.operators import OPERATORS
from tcompiler.planner.chains import barred_from_lanes
from tcompiler.planner.problem import Problem

# An extent of more panels than this is treated as any length, so that one kernel serves them all.
_FITTED_PANELS = 4
_STREAMING_REGISTERS = 4
# A function this dear is dozens of instructions a register. Rows narrow to keep the copies few.
_LONG_NANOSECONDS, _MOST_COPIES = 2.5, 48
# Flags take the room of what was compared, or of what they choose.
_FLAG_BYTES = 4


def lane_widths(problem: Problem) -> dict[str, tuple[int, ...]]:
    """The panel widths of each index that could run in lanes."""
    item_bytes = {index: 1 for index in problem.owners if problem.extents[index] > 1}
    barred = barred_from_lanes(problem)
    long: set[Expr] = set()
    for node in (*walk(problem.expr), *walk(problem.destination.target)):
        if isinstance(node, Access):
            modes = problem.tensor(node).varying_modes if node in problem.accesses else None
            barred |= node.along(modes or ()).free
            barred.update(*(gather.free for gather in node.children))
        elif isinstance(node, Apply) and OPERATORS[node.op].nanoseconds > _LONG_NANOSECONDS:
            long.add(node)
        if not has_vector_form(node):
            barred |= node.free.union(node.indices if isinstance(node, Reduce) else ())
        size = _FLAG_BYTES if type_of(node).kind == "b" else type_of(node).itemsize
        for index in node.free.intersection(item_bytes):
            item_bytes[index] = max(item_bytes[index], size)
    processor = problem.setting.machine.processor

    def registers(index: str) -> int:
        # Half the registers hold a running sum, and the rest what is multiplied into it.
        functions = max(sum(index in node.free for node in long), 1)
        return max(min(processor.vector_registers // 2, _MOST_COPIES // functions), 1)

    def panels(index: str, lanes: int) -> tuple[int, ...]:
        extent = problem.extents[index]
        if isinstance(extent, Open):
            return _ragged_panels(math.inf, lanes, registers(index))
        if any(index in chain for chain in problem.chains):
            return _ragged_panels(extent, lanes, registers(index))
        return _panels(extent, lanes, registers(index))

    return {
        index: panels(index, processor.vector_bytes // size)
        for index, size in item_bytes.items()
        if index not in barred and index in _used(problem)
    }


def _used(problem: Problem) -> set[str]:
    return set(problem.destination.target.free).union(*(a.free for a in problem.accesses))


def has_vector_form(node: Expr) -> bool:
    kind = type_of(node).kind
    if isinstance(node, Apply):
        return type_of(node.args[-1]).kind in OPERATORS[node.op].in_lanes
    if isinstance(node, Cast):
        return type_of(node.arg).kind in {"f": "fiub", "b": "fiub", "c": ""}.get(kind, "iub")
    return kind in ("fiu" if isinstance(node, Reduce) else "fiub")


def _ragged_panels(extent: float, register_lanes: int, registers: int) -> tuple[int, ...]:
    """For a loop whose length varies, up to `extent`."""
    widest = register_lanes * min(registers, _STREAMING_REGISTERS)
    widths = (widest,) if extent > _FITTED_PANELS * widest else ()
    return tuple(dict.fromkeys((*widths, register_lanes, 1)))


def _panels(extent: int, register_lanes: int, registers: int) -> tuple[int, ...]:
    widest = register_lanes * registers
    panels = -(-extent // widest)
    if panels == 1:
        return (extent,)
    if panels > _FITTED_PANELS:
        return (register_lanes * min(registers, _STREAMING_REGISTERS), 1)
    width = -(-extent // (panels * register_lanes)) * register_lanes
    return (width, extent % width) if extent % width else (width,)
