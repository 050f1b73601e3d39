"""A program's plan for the mesh: each stage's layout, and where it lies in a PE's memory."""

from collections.abc import Callable, Mapping

from tcompiler.errors import InvalidValue
from tcompiler.lazy import lazy
from tcompiler.native.memory import Array
from tcompiler.planner.mesh.chips import CHIPS, DATA_BYTES, Chip
from tcompiler.planner.mesh.collectives import Reduction
from tcompiler.planner.mesh.cycles import Cycles, Work, added, fabric_for, reductions, stage_cycles
from tcompiler.planner.mesh.entries import Entries, Pattern, estimated_entries, listed_entries
from tcompiler.planner.mesh.layout import EACH_CALL, LASTING, Layout
from tcompiler.planner.mesh.search import Room, best_layout
from tcompiler.planner.mesh.stage import Stage
from tcompiler.planner.mesh.staging import Staged
from tcompiler.records import record

# Counts a PE's cycles, from the loops that will run.
CountWork = Callable[[Layout, Chip], Work]

# Guesses, in bytes, at the code of a stage and of a node of its body, and at the room that
# `DATA_BYTES` leaves for code. Pointers and the like take a little of the data's.
_STAGE_CODE, _NODE_CODE, _ROOM_FOR_CODE, _POINTERS = 256, 16, 1536, 128
_LEAST_DATA = 8192


@record
class Wafer:
    arch: str
    mesh: tuple[int, int]
    strategy: str

    @property
    def chip(self) -> Chip:
        return CHIPS[self.arch]


@record
class Known:
    """What the host knows of the operands. A `Spec` has no pattern, and no values as an index."""

    patterns: Mapping[str, Pattern]
    indexes: Mapping[str, Array]
    lasting: frozenset[str]


@record
class Step:
    """A stage that has work. Its pieces lie from word `base`, then its result, then its scratch.

    If it `stays`, no other stage writes over it between calls.
    """

    layout: Layout
    base: int
    stays: bool
    reductions: Mapping[int, Reduction]
    first: Cycles
    repeated: Cycles
    alternatives: Mapping[str, float]

    @lazy
    def offsets(self) -> list[int]:
        found = [self.base]
        for piece in (*self.layout.pieces, self.layout.result):
            found.append(found[-1] + piece.words)
        return found


@record
class MeshPlan:
    """`steps` lacks the stages that have no terms. `patterns` has each tensor that is listed."""

    wafer: Wafer
    staged: Staged
    entries: Mapping[Stage, Entries]
    steps: Mapping[Stage, Step]
    patterns: Mapping[str, Pattern]
    rectangle: tuple[int, int]
    words: int

    @property
    def first(self) -> Cycles:
        return added(step.first for step in self.steps.values())

    @property
    def repeated(self) -> Cycles:
        return added(step.repeated for step in self.steps.values())


def plan_mesh(staged: Staged, known: Known, wafer: Wafer, count_work: CountWork) -> MeshPlan:
    room, chip = Room(wafer.mesh, _data_words(staged), known.lasting), wafer.chip

    def price(layout: Layout) -> float:
        alone = fabric_for([layout], chip)
        return stage_cycles(layout, count_work(layout, chip), alone, chip, LASTING).total

    patterns, entries, chosen = dict(known.patterns), {}, {}
    for stage in staged.stages:
        entries[stage] = found = _entries(stage, patterns, known.indexes)
        if found.listing and stage.result_modes is not None:
            patterns[stage.target.name] = found.listing.keys
        if found.count and all(stage.extents[index] for index in stage.indices):
            chosen[stage] = best_layout(stage, found, wafer.strategy, room, price)
    layouts = [layout for layout, _ in chosen.values()]
    fabric = fabric_for(layouts, chip)
    steps = {}
    for (stage, (layout, others)), (base, stays) in zip(
        chosen.items(), _places(layouts, room.words), strict=True
    ):
        work, stale = count_work(layout, chip), (LASTING, EACH_CALL if stays else LASTING)
        first, again = (stage_cycles(layout, work, fabric, chip, s) for s in stale)
        patterns_of_sums = reductions(layout, fabric, chip)
        steps[stage] = Step(layout, base, stays, patterns_of_sums, first, again, others)
    words = max((step.base + step.layout.words for step in steps.values()), default=1)
    return MeshPlan(wafer, staged, entries, steps, patterns, fabric.rectangle, words)


def _data_words(staged: Staged) -> int:
    code = sum(_STAGE_CODE + _NODE_CODE * stage.body.weight for stage in staged.stages)
    left = DATA_BYTES - _POINTERS - max(code - _ROOM_FOR_CODE, 0)
    if left < _LEAST_DATA:
        raise InvalidValue(
            f"the program's {len(staged.stages):,} stages would take about {code:,} bytes of code, "
            "which leaves a PE too little for data; compile it in parts"
        )
    return left // 4


def _entries(
    stage: Stage, patterns: Mapping[str, Pattern], indexes: Mapping[str, Array]
) -> Entries:
    if not stage.has_entries:
        return Entries()
    listed = {access.name for access in stage.accesses if stage.can_be_absent(access)}
    if listed.issubset(patterns) and all(gather.name in indexes for gather in stage.gathers):
        return listed_entries(stage, patterns, indexes)
    return estimated_entries(stage)


def _places(layouts: list[Layout], room: int) -> list[tuple[int, bool]]:
    """Stages have memory of their own while it lasts, the most lasting first. The rest share."""

    def lasting(number: int) -> int:
        return sum(piece.words for piece in layouts[number].pieces if piece.level == LASTING)

    sharing, bases, used = set(range(len(layouts))), {}, 0
    for number in sorted(filter(lasting, sharing), key=lasting, reverse=True):
        rest = max((layouts[other].words for other in sharing - {number}), default=0)
        if used + layouts[number].words + rest <= room:
            sharing.remove(number)
            bases[number], used = used, used + layouts[number].words
    return [(bases.get(n, used), n in bases or len(sharing) == 1) for n in range(len(layouts))]
