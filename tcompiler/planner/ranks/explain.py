"""A distributed plan with its figures, as text and as JSON-ready data."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.errors import counted
from tcompiler.ir.expr import accesses
from tcompiler.ir.printing import show
from tcompiler.native.memory import Array
from tcompiler.native.sizes import format_bytes
from tcompiler.planner import explain
from tcompiler.planner.plan import Plan
from tcompiler.planner.ranks.grid import Grid
from tcompiler.planner.ranks.stages import Held, Read, Schedule, Stage
from tcompiler.planner.ranks.words import is_all_gather
from tcompiler.records import record
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.statistics import count_cells

_WIDTH = 100
_SECONDS_A_WORD = 2e-9
_ASSUMED = (
    "The lower bound is for products of dense tensors, shared evenly, with one copy of each tensor "
    "and each innermost product done whole. A plan that factors the product can move less."
)
_ESTIMATED = (
    "The words of sparse tensors that are only described, or still to be computed, are estimates."
)


@record
class Figures:
    """For each stage: the words that each rank sends for each read, and under None for the result;
    and the plan of the rank with the largest box."""

    schedule: Schedule
    sent: tuple[Mapping[str | None, Array], ...]
    plans: tuple[Plan, ...]

    @property
    def words(self) -> int:
        each = (words for stage in self.sent for words in stage.values())
        return round(float(sum(each, np.zeros(self.schedule.ranks)).max()))

    @property
    def seconds(self) -> float:
        return sum(plan.seconds for plan in self.plans) + self.words * _SECONDS_A_WORD

    @property
    def lower_bound(self) -> float:
        return sum(stage.lower_bound for stage in self.schedule.stages)

    @property
    def flops(self) -> int:
        pairs = zip(self.schedule.stages, self.plans, strict=True)
        return round(sum(plan.flops * np.count_nonzero(s.grid.sizes) for s, plan in pairs))

    @property
    def temporary_bytes(self) -> int:
        return max((plan.temporary_bytes for plan in self.plans), default=0)

    @property
    def bytes_per_rank(self) -> int:
        """Operands' and results' shares, and the blocks and temporaries of the largest stage."""
        schedule, peak = self.schedule, 0.0
        lying = sum(_bytes(held, held.grid) for held in schedule.operands.values() if held)
        for stage, plan in zip(schedule.stages, self.plans, strict=True):
            moved = (
                r for r in stage.reads.values() if r.held.grid and not r.held.grid.holds(r.blocks)
            )
            blocks = sum(_bytes(read.held, read.blocks) for read in moved)
            # A part of the result, and the parts of its share that come from other ranks.
            blocks += _bytes(stage.result.held, stage.result.blocks) * 2 * bool(stage.fold)
            lying += _bytes(stage.result.held, stage.result.held.grid)
            peak = max(peak, lying + blocks + plan.temporary_bytes)
        return round(peak)

    @property
    def grid(self) -> dict[str, int]:
        """That of the stage with the most work."""
        pairs = zip(self.schedule.stages, self.plans, strict=True)
        return _parts(max(pairs, key=lambda pair: pair[1].flops)[0])


def _bytes(held: Held, grid: Grid | None) -> float:
    tensor, cells = held.tensor, count_cells(held.tensor.stored_shape)
    if not tensor.statistics:
        return float(grid.sizes.max() if grid else cells) * tensor.dtype.itemsize
    each = tensor.dtype.itemsize + sum(coordinate_type(n).itemsize for n in tensor.shape)
    return tensor.statistics.entries * each / (len(grid.groups) if grid else 1)


def _parts(stage: Stage) -> dict[str, int]:
    cut = dict(zip(stage.indices, stage.grid.parts, strict=True))
    used = (s for access in accesses(stage.step.expr) for s in access.subscripts)
    indices = [*dict.fromkeys([*(s for s in used if isinstance(s, str)), *stage.step.extents])]
    plain = len({index.partition("'")[0] for index in indices}) == len(indices)
    return {i.partition("'")[0] if plain else i: cut.get(i, 1) for i in indices}


def _place(held: Held) -> str:
    if held.grid is None:
        return "not read" if held.yet else "whole on every rank"
    return f"in {' x '.join(map(str, held.grid.parts))} blocks"


def _collectives(stage: Stage, sent: Mapping[str | None, Array]) -> list[dict[str, Any]]:
    def entry(kind: str, read: Read, words: Array) -> dict[str, Any]:
        figures = {"ranks": read.blocks.copies, "words": round(words.max())}
        return {"kind": kind, "tensor": read.source, **figures}

    found = []
    for name, read in stage.reads.items():
        if read.held.grid and sent[name].any():
            in_place = is_all_gather(read.held.grid, read.blocks) or read.blocks.copies > 1
            found.append(entry("all-gather" if in_place else "redistribute", read, sent[name]))
    if stage.fold:
        kind = "reduce-scatter" if stage.result.held.grid else "all-reduce"
        found.append(entry(kind, stage.result, sent[None]))
    return found


def _has_estimates(schedule: Schedule) -> bool:
    return any(
        read.held.tensor.format
        and read.held.grid
        and (stage.fold if read is stage.result else not read.held.sample)
        for stage in schedule.stages
        for read in (*stage.reads.values(), stage.result)
    )


def as_text(figures: Figures) -> str:
    schedule = figures.schedule
    lines = [f"Plan for MPI: {counted(schedule.ranks, 'rank')}"]
    for name, held in schedule.operands.items():
        what = (
            f"{explain.describe_tensor(held.tensor)}, {_place(held)}" if held else "a Python number"
        )
        lines.append(f"  {name}: {what}")
    written = {stage.result.source: stage.result.held for stage in schedule.stages}
    for name, stored in schedule.results.items():
        what = explain.describe_tensor(written[stored].tensor, estimated=True)
        lines.append(f"  {name} (result): {what}, {_place(written[stored])}")
    stages = zip(schedule.stages, figures.sent, figures.plans, strict=True)
    for number, (stage, sent, plan) in enumerate(stages, start=1):
        parts = _parts(stage)
        grid = f"on the grid {' x '.join(map(str, parts.values()))} over {', '.join(parts)}"
        where = grid if stage.indices else "on every rank"
        lines.append(f"Stage {number}: {show(stage.step.target)} {where}")
        moves = [
            f"  {move['kind'].capitalize()} {move['tensor']}"
            + f" among {move['ranks']:,} ranks" * (move["ranks"] > 1)
            + f": {counted(move['words'], 'word')}"
            for move in _collectives(stage, sent)
        ]
        last = len(moves) - bool(stage.fold)
        lines += [*moves[:last], *(f"  {x}" for x in explain.step_lines(plan)), *moves[last:]]
    lines.append(
        f"A rank sends at most {counted(figures.words, 'word')} (lower bound "
        f"{figures.lower_bound:,.0f}), "
        f"and needs about {format_bytes(figures.bytes_per_rank)} of memory"
    )
    notes = [_ASSUMED] * bool(figures.lower_bound) + [_ESTIMATED] * _has_estimates(schedule)
    return "\n".join(lines + [line for note in notes for line in textwrap.wrap(note, _WIDTH)])


def as_data(figures: Figures) -> dict[str, Any]:
    stages = zip(figures.schedule.stages, figures.sent, figures.plans, strict=True)
    return {
        "target": "mpi",
        "processes": figures.schedule.ranks,
        "grid": figures.grid,
        "words": figures.words,
        "lower_bound": figures.lower_bound,
        "bytes_per_rank": figures.bytes_per_rank,
        "flops": figures.flops,
        "temporary_bytes": figures.temporary_bytes,
        "results": dict(figures.schedule.results),
        "stages": [
            {
                "target": show(stage.step.target),
                "grid": _parts(stage),
                "collectives": _collectives(stage, sent),
                "lower_bound": stage.lower_bound,
                "local": explain.as_data(plan),
            }
            for stage, sent, plan in stages
        ],
    }
