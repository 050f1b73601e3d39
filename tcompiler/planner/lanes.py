"""Which indices can run in vector lanes, and in panels of what widths."""

from tcompiler.ir.expr import Access, Apply, Cast, Expr, Reduce, type_of, walk
from tcompiler.ir.operators import OPERATORS
from tcompiler.planner.problem import Problem

# An extent of more panels than this is treated as any length, so that one kernel serves them all.
_FITTED_PANELS = 4
_STREAMING_REGISTERS = 4


def lane_widths(problem: Problem) -> dict[str, tuple[int, ...]]:
    """The panel widths of each index that could run in lanes."""
    item_bytes = {index: 1 for index in problem.owners if problem.extents[index] > 1}
    barred: set[str] = set()
    for node in (*walk(problem.expr), *walk(problem.destination.target)):
        if isinstance(node, Access):
            modes = problem.tensor(node).varying_modes if node in problem.accesses else None
            barred |= node.along(modes or ()).free
            barred.update(*(gather.free for gather in node.children))
        elif isinstance(node, Reduce) and node.op != "sum":
            barred.update(node.indices)
        if not has_vector_form(node):
            barred |= node.free
        for index in node.free.intersection(item_bytes):
            item_bytes[index] = max(item_bytes[index], type_of(node).itemsize)
    processor = problem.setting.machine.processor
    return {
        index: _panels(
            problem.extents[index], processor.vector_bytes // size, processor.vector_registers
        )
        for index, size in item_bytes.items()
        if index not in barred and index in _used(problem)
    }


def _used(problem: Problem) -> set[str]:
    return set(problem.destination.target.free).union(*(a.free for a in problem.accesses))


def has_vector_form(node: Expr) -> bool:
    kind = type_of(node).kind
    if isinstance(node, Apply):
        return kind in OPERATORS[node.op].in_lanes and type_of(node.args[0]).kind == kind
    return kind in "fiu" and not (isinstance(node, Cast) and type_of(node.arg).kind not in "fiu")


def _panels(extent: int, register_lanes: int, registers: int) -> tuple[int, ...]:
    # Half the registers hold a running sum, and the rest what is multiplied into it.
    widest = register_lanes * (registers // 2)
    panels = -(-extent // widest)
    if panels == 1:
        return (extent,)
    if panels > _FITTED_PANELS:
        return (register_lanes * _STREAMING_REGISTERS, 1)
    width = -(-extent // (panels * register_lanes)) * register_lanes
    return (width, extent % width) if extent % width else (width,)
