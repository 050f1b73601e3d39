"""The cycle model: host copies, the fabric and the PEs' own work, which do not overlap."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from tcompiler.planner.mesh.chips import LAUNCH, TASK, Chip, copy_cycles
from tcompiler.planner.mesh.collectives import (
    BROADCAST_CALL,
    Reduction,
    best_group,
    crossing_cycles,
    reduction,
)
from tcompiler.planner.mesh.layout import Layout
from tcompiler.planner.mesh.partition import AXES


class Work(NamedTuple):
    """A PE's cycles in a round: at least, and for each of its result rows and its entries."""

    fixed: float
    row: float
    entry: float


class Cycles(NamedTuple):
    copy_in: int = 0
    compute: int = 0
    communicate: int = 0
    copy_out: int = 0

    @property
    def total(self) -> int:
        return sum(self)

    def as_dict(self) -> dict[str, int]:
        return {"total": self.total, **self._asdict()}


def added(parts: Iterable[Cycles]) -> Cycles:
    return Cycles(*map(sum, zip(Cycles(), *parts, strict=True)))


class Fabric(NamedTuple):
    """What a program's stages share: its PEs, and the groups in which sums go along each axis."""

    rectangle: tuple[int, int]
    groups: tuple[int, ...]


def fabric_for(layouts: Sequence[Layout], chip: Chip) -> Fabric:
    width, height = (max((x.grid.size[n] for x in layouts), default=1) for n in (0, 1))
    groups = []
    for n, (axis, length) in enumerate(zip(AXES, (width, height), strict=True)):
        summing = (layout for layout in layouts if layout.result.shared & axis)
        sums = [(x.grid.rounds, x.result.words, x.grid.size[n]) for x in summing]
        groups.append(best_group(sums, length, chip))
    return Fabric((width, height), tuple(groups))


def reductions(layout: Layout, fabric: Fabric, chip: Chip) -> dict[int, Reduction]:
    """The pattern along each axis that the result is reduced over."""
    result, along = layout.result, zip(AXES, layout.grid.size, fabric.groups, strict=True)
    return {
        axis: reduction(result.words, pes, group, chip)
        for axis, pes, group in along
        if result.shared & axis
    }


def stage_cycles(layout: Layout, work: Work, fabric: Fabric, chip: Chip, stale: int) -> Cycles:
    """A call that must copy in the pieces from level `stale` up."""
    grid, copy_in = layout.grid, 0
    for level, times in _changes(layout, stale):
        for axes, pieces in layout.regions.items():
            if words := sum(piece.words for piece in pieces if piece.level >= level):
                copy_in += times * copy_cycles(words, layout.block(axes), inward=True)
    entries, rows = layout.partition.loads
    busiest = float((entries * work.entry + rows * work.row).max(axis=1).mean())
    sums = reductions(layout, fabric, chip).values()
    calls, transit = sum(s.call for s in sums), LAUNCH + sum(s.transit for s in sums)
    for axis, pes in zip(AXES, fabric.rectangle, strict=True):
        spread = [pieces for axes, pieces in layout.regions.items() if axes & axis]
        calls += BROADCAST_CALL * len(spread)
        transit += sum(piece.words for pieces in spread for piece in pieces)
        transit += crossing_cycles(pes, chip) * bool(spread)
    copy_out = copy_cycles(layout.result.words, layout.block(layout.result.shared), inward=False)
    compute = math.ceil((TASK + calls + work.fixed + busiest) * grid.rounds)
    return Cycles(copy_in, compute, transit * grid.rounds, copy_out * grid.rounds)


def _changes(layout: Layout, stale: int) -> Iterator[tuple[int, int]]:
    """Each level from which pieces are copied, and in how many rounds."""
    yield stale, 1
    outer = 1
    for level, parts in enumerate(layout.grid.parts.values()):
        if parts.rounds > 1:
            yield level, outer * (parts.rounds - 1)
        outer *= parts.rounds
