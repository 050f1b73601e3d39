"""A mesh plan as data and in words."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tcompiler.errors import counted
from tcompiler.ir.expr import Access, Apply, walk
from tcompiler.ir.printing import show
from tcompiler.planner.mesh.chips import DATA_BYTES
from tcompiler.planner.mesh.cycles import Cycles
from tcompiler.planner.mesh.layout import ENTRIES, LASTING, Kind, Layout, Piece
from tcompiler.planner.mesh.partition import X, Y
from tcompiler.planner.mesh.plan import MeshPlan, Step
from tcompiler.planner.mesh.stage import Stage

_VERSION = 1
_ALONG = {0: "", X: "x", Y: "y", X | Y: "x and y"}


def flops(plan: MeshPlan) -> int:
    def of(stage: Stage) -> int:
        terms = plan.entries[stage].count * math.prod(stage.extents[i] for i in stage.dense)
        each = sum(isinstance(node, Apply) and node.op != "stored" for node in walk(stage.body))
        return terms * (each + bool(stage.fold))

    return sum(map(of, plan.steps))


def temporary_bytes(plan: MeshPlan) -> int:
    """Of the stages' results that the host holds and does not return."""
    returned = {result.name for result in plan.staged.results.values()}
    temporaries = (stage for stage in plan.staged.stages if stage.target.name not in returned)
    return 4 * sum(_cells(plan, stage) for stage in temporaries)


def _cells(plan: MeshPlan, stage: Stage) -> int:
    if (modes := stage.result_modes) is None:
        return math.prod(stage.shape)
    block = math.prod(extent for mode, extent in enumerate(stage.shape) if mode not in modes)
    return plan.entries[stage].rows.get(stage.target, 1) * block


def as_data(plan: MeshPlan, notes: Sequence[str]) -> dict[str, Any]:
    wafer = plan.wafer
    return {
        "version": _VERSION,
        "target": "wse",
        "arch": wafer.arch,
        "mesh": list(wafer.mesh),
        "used": list(plan.rectangle),
        "dtype": "float32",
        "cycles": plan.first.as_dict(),
        "repeated_cycles": plan.repeated.as_dict(),
        "bytes_per_pe": 4 * plan.words,
        "flops": flops(plan),
        "temporary_bytes": temporary_bytes(plan),
        "notes": list(notes),
        "stages": [_stage_data(stage, step) for stage, step in plan.steps.items()],
    }


def _stage_data(stage: Stage, step: Step) -> dict[str, Any]:
    layout, grid = step.layout, step.layout.grid
    return {
        "statement": str(stage),
        "strategy": grid.choice.strategy,
        "used": list(grid.size),
        "cuts": [_dimension(dim) if dim else None for dim in grid.choice.cuts],
        "entries": grid.entries.count if stage.has_entries else None,
        "rounds": grid.rounds,
        "lanes": grid.choice.lane,
        "broadcast": {show(a): _ALONG[grid.shared[a]] for a in stage.reads if grid.shared[a]},
        "reductions": {_ALONG[axis]: _pattern(r.group) for axis, r in step.reductions.items()},
        "memory": _memory(layout),
        "cycles": step.first.as_dict(),
        "alternatives": {name: round(cycles) for name, cycles in step.alternatives.items()},
    }


def as_text(plan: MeshPlan, notes: Sequence[str]) -> str:
    wafer, total = plan.wafer, plan.first.total
    (width, height), chip = wafer.mesh, wafer.chip
    used = "" if plan.rectangle == wafer.mesh else ", of which {} x {} are used"
    lines = [
        f"A mesh of {width} x {height} {chip.name} PEs{used.format(*plan.rectangle)}.",
        *notes,
        "",
    ]
    for number, stage in enumerate(plan.staged.stages, start=1):
        step = plan.steps.get(stage)
        details = _stage_lines(step) if step else ["It has no terms, so no PE runs."]
        lines += [f"{number}. {stage}", *(f"   {line}" for line in details), ""]
    lines.append(
        f"Predicted: {total:,} cycles, or {total / chip.megahertz:,.1f} us "
        f"at {chip.megahertz} MHz; {4 * plan.words:,} of {DATA_BYTES:,} bytes on a PE."
    )
    if (again := plan.repeated.total) < total:
        lines.append(f"A repeated call finds the entries on the mesh, and takes {again:,} cycles.")
    return "\n".join(lines)


def _stage_lines(step: Step) -> Iterator[str]:
    layout, grid = step.layout, step.layout.grid
    strategy, (width, height) = grid.choice.strategy, grid.size
    others = ", ".join(f"{n} {c:,.0f}" for n, c in step.alternatives.items() if n != strategy)
    rounds = f", in {grid.rounds:,} rounds" * (grid.rounds > 1)
    against = f" (cycles otherwise: {others})" * bool(others)
    yield f"strategy  {strategy} on {width} x {height} PEs{rounds}{against}"
    for dim, parts in grid.parts.items():
        along = _ALONG[X * (parts.width > 1) | Y * (parts.height > 1)]
        ways = [f"along {along}"] * bool(along) + [f"in {parts.rounds:,} rounds"] * (
            parts.rounds > 1
        )
        how = f"cut {' and '.join(ways)}" if ways else "whole"
        if dim == ENTRIES:
            count = f"{'about ' * (grid.entries.listing is None)}{grid.entries.count:,}"
            order = grid.order.value
            yield f"entries   {count}, {how}; up to {layout.partition.entries:,} on a PE{order}"
        else:
            lanes = ", as descriptor operations" * (dim == grid.choice.lane)
            yield f"index     {dim}, {how}; {grid.tiles[dim]:,} on a PE{lanes}"
    for piece in layout.pieces:
        if piece.kind is Kind.VALUES and isinstance(piece.of, Access):
            yield f"operand   {show(piece.of)}: {_held(piece, step)}"
    sums = [f"along {_ALONG[axis]} by {_pattern(r.group)}" for axis, r in step.reductions.items()]
    kind = "dense partial results" if grid.whole else _words(layout.result)
    yield f"result    {kind} on a PE{', added ' * bool(sums)}{', then '.join(sums)}"
    memory = ", ".join(f"{name} {size:,}" for name, size in _memory(layout).items() if size)
    yield f"memory    {4 * layout.words:,} bytes: {memory}"
    yield f"cycles    {_phases(step.first)}"


def _held(piece: Piece, step: Step) -> str:
    assert isinstance(piece.of, Access)
    rows = (
        f"the {counted(piece.shape[0], 'row')} needed, "
        if step.layout.grid.is_table(piece.of)
        else ""
    )
    how = f"broadcast along {_ALONG[piece.shared]}" if piece.shared else "copied to each PE"
    stays = ", and kept there" * (piece.level == LASTING and step.stays)
    return f"{rows}{_words(piece)}, {how}{stays}"


def _words(piece: Piece) -> str:
    return counted(piece.words, "word")


def _memory(layout: Layout) -> dict[str, int]:
    values = sum(piece.words for piece in layout.pieces if piece.kind is Kind.VALUES)
    return {
        "operands": 4 * values,
        "indices": 4 * (sum(piece.words for piece in layout.pieces) - values),
        "result": 4 * layout.result.words,
        "scratch": 4 * layout.scratch_words,
    }


def _phases(cycles: Cycles) -> str:
    parts = (f"{name.replace('_', ' ')} {count:,}" for name, count in cycles._asdict().items())
    return f"{cycles.total:,}: {', '.join(parts)}"


def _pattern(group: int) -> str:
    return f"two phases, in groups of {group}" if group else "a chain"


def _dimension(dim: str) -> str:
    return "entries" if dim == ENTRIES else dim
