"""Plan: every decision about a program, as plain data with its estimated cost."""

import enum
import itertools
import math
import re
from collections.abc import Mapping
from typing import TypeAlias

from tcompiler.ir.absence import Absence, absence
from tcompiler.ir.expr import Access, Expr, accesses
from tcompiler.ir.symmetry import Groups
from tcompiler.lazy import lazy
from tcompiler.native.host import Processor
from tcompiler.native.memory import DType
from tcompiler.planner.axes import axes_of, stored_shape
from tcompiler.planner.dense.mapping import Contraction
from tcompiler.records import record
from tcompiler.storage.formats import Format
from tcompiler.storage.statistics import Statistics

# Python, and so numba, cannot nest more than 20 blocks.
MAX_LOOP_DEPTH = 18
# The smallest tasks are this many to a thread's share, which bounds how long any thread waits.
FINEST_TASKS = 24


@record
class Machine:
    processor: Processor
    threads: int
    memory_bytes: int
    memory_limit: int | None = None
    # New patterns are taken to have this many times the entries that independent ones would give.
    caution: float = 1.0
    # Whether a BLAS may be called; None is if NumPy has one that serves.
    blas: bool | None = None


@record
class Tensor:
    """What is known of a tensor before anything runs."""

    shape: tuple[int, ...]
    dtype: DType
    # Dense: strides in elements, and whether the first element starts a cache line.
    strides: tuple[int, ...] = ()
    aligned: bool = True
    # A dense intermediate that can be absent has a flag for each coordinate of these modes.
    mask: tuple[int, ...] | None = None
    # Sparse: the format, the pattern, and the formats of copies that need not be made again.
    format: Format | None = None
    statistics: Statistics | None = None
    copies: tuple[Format, ...] = ()
    # How many calls are expected to share the cost of a new copy.
    calls: int = 1
    # The user chose the format.
    fixed: bool = False
    # The groups of modes that it is known to be symmetric in.
    symmetry: Groups = ()
    # Dense: the groups of which only sorted coordinates are stored, each along one packed axis.
    # Every mode of such a group has the stride of that axis.
    packed: Groups = ()

    @property
    def axes(self) -> Groups:
        """The modes that each axis of a dense tensor's array stands for."""
        return axes_of(len(self.shape), self.packed)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return stored_shape(self.shape, self.packed)

    @property
    def stored_strides(self) -> tuple[int, ...]:
        return tuple(self.strides[axis[0]] for axis in self.axes) if self.packed else self.strides

    @lazy
    def dense_bytes(self) -> int:
        """From its first element to its last."""
        axes = zip(self.stored_strides, self.stored_shape, strict=True)
        span = 1 + sum(abs(stride) * (extent - 1) for stride, extent in axes)
        return span * self.dtype.itemsize if 0 not in self.shape else 0

    @property
    def mask_shape(self) -> tuple[int, ...]:
        axes = zip(self.axes, self.stored_shape, strict=True)
        return tuple(extent for axis, extent in axes if axis[0] in (self.mask or ()))

    @property
    def walkable(self) -> tuple[Format, ...]:
        """The formats at hand whose levels list entries, and not blocks of them."""
        return tuple(held for held in (self.format, *self.copies) if held and not held.blocks)

    @property
    def varying_modes(self) -> tuple[int, ...] | None:
        """The modes along which absence varies; None if no element can be absent."""
        if self.format is None:
            return self.mask
        return self.format.order[: len(self.shape) - len(self.format.block)]


def absence_of(expr: Expr, tensors: Mapping[str, Tensor]) -> Absence | None:
    """How `expr` can be absent, given how these tensors are stored."""
    return absence(expr, lambda name: tensors[name].varying_modes)


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Find(enum.Enum):
    """How a loop finds its coordinate in a level that does not drive it."""

    SEARCH = "searched"
    MERGE = "merged, or galloped through where the lengths differ widely"
    MAP = "spread over a dense map first, as it is read many times"


@record
class Required:
    """A level, of about `length` nodes, without whose node a trip has nothing to do."""

    access: Access
    depth: int
    find: Find = Find.SEARCH
    length: float = 1.0


@record
class Loop:
    """A loop that binds `indices` together.

    With no `drivers` it takes every coordinate, and with several, those that any of them stores.
    With `widths` it runs in vector lanes: panels of the first width, then of the next, and so on.
    """

    indices: tuple[str, ...]
    drivers: tuple[Access, ...] = ()
    widths: tuple[int, ...] = ()
    # One panel holds the whole extent, so that no loop is left and the index is always bound.
    whole: bool = False
    trips: float = 1.0
    # Independent partial sums, which hide the latency of adding.
    interleave: int = 1
    # The loop is written out, trip by trip.
    unrolled: bool = False
    required: tuple[Required, ...] = ()
    # Sparse operands too large for the cache, of which each coordinate selects a row to fetch.
    fetches: tuple[Required, ...] = ()
    # About how many coordinates the drivers hold, of which `trips` are in the required levels too;
    # or in lanes, how many `at_most` leaves.
    offered: float = 0.0
    # For each driver of a union, the levels of its fellow factors: without them it has no say.
    fellows: tuple[tuple[Required, ...], ...] = ()
    # Indices of outer loops, each at most the one before it. This one is at most the last.
    at_most: tuple[str, ...] = ()

    @property
    def intersected(self) -> list[Required]:
        return [level for level in self.required if level.find is not Find.SEARCH]


class Write(enum.Enum):
    STORE = "each element is stored once"
    ADD = "contributions are added to the result"
    APPEND = "entries are listed in order"
    COLLECT = "each row is summed in a dense workspace, then listed in order"
    SORT = "contributions are listed, then sorted and summed"

    @property
    def lists(self) -> bool:
        """Whether the result is sparse, with a pattern of its own."""
        return self not in (Write.STORE, Write.ADD)


@record
class Split:
    """How a nest is cut into tasks, each with a range of every loop in `loops`.

    If `access` is given, the loops walk its leading levels, and the cuts balance its entries.
    The first `owned` loops bind result indices only. A task that cuts below them adds to a
    private copy of that part of the result.
    """

    threads: int = 1
    loops: tuple[Loop, ...] = ()
    access: Access | None = None
    owned: int = 0
    # Neighbouring roots are visited in order of length, so that inner exits can be predicted.
    by_length: bool = False
    # The share of the work that no cut can divide.
    heaviest: float = 0.0
    # One task for each thread, as every task repeats some work.
    even: bool = False
    # The work up to a coordinate of the first loop grows as this power of it.
    power: float = 1


@record
class Cost:
    seconds: float = 0.0
    flops: float = 0.0
    # Memory that the step uses only while it runs, and memory that its result adds.
    scratch_bytes: float = 0.0
    result_bytes: float = 0.0
    # The elements that it moves between memory and the second-level cache, if that is modelled.
    traffic: float | None = None


@record
class Nest:
    """One fused loop nest: inside the `outer` loops, `target` receives `body`.

    Each reduction in `body` is the loop of `inner` that has its indices. A subexpression is
    computed in the outermost loop that binds all its indices.
    """

    target: Access
    body: Expr
    outer: tuple[Loop, ...]
    inner: Mapping[tuple[str, ...], Loop]
    extents: Mapping[str, int]
    write: Write
    split: Split = Split()
    # A sparse result shares the leading levels of this operand.
    pattern: Access | None = None
    # The result exists already, from an earlier step.
    continues: bool = False
    # The nest only copies an operand into aligned rows, for a later one.
    packs: bool = False
    # Rows that index operands, or the leaves of `split.access`, select. They are asked for early.
    prefetched: tuple[Access, ...] = ()
    # The leaves of `split.access` come from memory faster than the processor would guess.
    prefetches_leaves: bool = False
    # The nest is run as matrix products, and its loops only say what it covers.
    contraction: Contraction | None = None
    # The indices of groups that every tensor has along one run of memory. One of each group runs
    # along all of it, and the others have extent one.
    flat: frozenset[str] = frozenset()
    cost: Cost = Cost()
    reasons: tuple[str, ...] = ()

    @property
    def loops(self) -> tuple[Loop, ...]:
        return (*self.outer, *self.inner.values())

    @property
    def ordered(self) -> tuple[Loop, ...]:
        """The outer loops before the first that sums: they reach each row of the result once."""
        results = self.target.free
        return tuple(itertools.takewhile(lambda x: results.issuperset(x.indices), self.outer))

    @property
    def collected(self) -> tuple[str, ...]:
        """The result's indices within such a row."""
        below = self.outer[len(self.ordered) :]
        return tuple(i for loop in below for i in loop.indices if i in self.target.free)

    @property
    def sums(self) -> bool:
        """Whether several trips of the outer loops may reach one element."""
        return self.write not in (Write.STORE, Write.APPEND)

    @property
    def fills_result(self) -> bool:
        """Whether every element is stored, so that the result need not start as zeros."""
        skips = self.pattern is None and any(x.drivers or x.required for x in self.outer)
        return self.write is Write.STORE and self.target.is_plain and not skips

    @property
    def reads(self) -> list[str]:
        target, *gathers = accesses(self.target)
        found = [*gathers, *accesses(self.body)]
        return [access.name for access in ([target, *found] if self.continues else found)]


@record
class Fused:
    """One pass: each of `runs` in turn takes a strip of `width` trips of its cut loop.

    Those loops are equally long, and the nests of one run share the outer loops of its first. A
    nest that does not own its rows adds to its result. Of the results in `passing` only a strip is
    stored, with so many elements for each trip.
    """

    runs: tuple[tuple[Nest, ...], ...]
    width: int
    passing: Mapping[str, int]
    split: Split
    cost: Cost = Cost()
    reasons: tuple[str, ...] = ()

    @property
    def nests(self) -> tuple[Nest, ...]:
        return tuple(nest for run in self.runs for nest in run)

    @property
    def reads(self) -> list[str]:
        made = {nest.target.name for nest in self.nests if not nest.continues}
        return [name for nest in self.nests for name in nest.reads if name not in made]


@record
class Convert:
    """`source` in the format of `name`. A sparse operand keeps the copy for later calls."""

    name: str
    source: str
    cost: Cost = Cost()
    reasons: tuple[str, ...] = ()
    # The entries stay in their order, and in the source's arrays.
    in_place: bool = False


@record
class Mirror:
    """Sparse `source` has one entry for each that permuting coordinates within `groups` gives."""

    name: str
    source: str
    groups: Groups
    cost: Cost = Cost()
    reasons: tuple[str, ...] = ()


@record
class Scalar:
    """Arithmetic on Python numbers."""

    name: str
    expr: Expr


@record
class CheckRange:
    """Every element that `entries` selects must be a coordinate of a mode of `user`."""

    entries: Access
    user: str
    mode: int
    extent: int


@record
class View:
    """A tensor, and for each of its modes the width that it is cut to; zero leaves one whole."""

    source: str
    widths: tuple[int, ...]


@record
class Blocked:
    """A product with a blocked matrix, as a `plan` over tensors whose modes are split in two.

    The plan takes padding for zeros. That differs from absence only by making a NaN, so if the
    result holds one it is computed again by the `plain` plan.
    """

    result: View
    views: Mapping[str, View]
    plan: "Plan"
    plain: "Plan"
    cost: Cost = Cost()
    reasons: tuple[str, ...] = ()


@record
class Sliced:
    """`plan` is run on one slice of an index after another, and `last` on a narrower remainder.

    Their results are slices of the result, or if none of its modes is cut, addends of it.
    """

    result: View
    views: Mapping[str, View]
    plan: "Plan"
    last: "Plan | None"
    index: str
    extent: int
    width: int
    continues: bool = False
    cost: Cost = Cost()
    reasons: tuple[str, ...] = ()


# The steps that are compiled, those that run plans of their own, and all that take time and memory.
Native: TypeAlias = Nest | Fused
Delegating: TypeAlias = Blocked | Sliced
Costed: TypeAlias = Native | Convert | Mirror | Delegating
Step: TypeAlias = Costed | Scalar | CheckRange


@record
class Computed:
    """A statement before any rewriting but inlining, and its steps before any are fused."""

    target: Access
    expr: Expr
    extents: Mapping[str, int]
    steps: tuple[Step, ...]


@record
class Plan:
    """`results` gives the tensor that holds each of the program's results.

    `notes` tell of the symmetry that was found, and of rewrites that change the rounding.
    """

    machine: Machine
    tensors: Mapping[str, Tensor]
    operands: tuple[str, ...]
    steps: tuple[Step, ...]
    results: Mapping[str, str]
    notes: tuple[str, ...] = ()
    statements: tuple[Computed, ...] = ()

    @property
    def returned(self) -> dict[str, Tensor]:
        """The results, by their names in the program."""
        return {name: self.tensors[stored] for name, stored in self.results.items()}

    @property
    def seconds(self) -> float:
        return sum(step.cost.seconds for step in self.steps if isinstance(step, Costed))

    @property
    def shared_seconds(self) -> float:
        """The time of a call, with its share of the conversions that later calls reuse."""
        return sum(
            step.cost.seconds
            / (self.tensors[step.source].calls if isinstance(step, Convert) else 1)
            for step in self.steps
            if isinstance(step, Costed)
        )

    @property
    def flops(self) -> float:
        return sum(step.cost.flops for step in self.steps if isinstance(step, Costed))

    @property
    def temporary_bytes(self) -> int:
        """The most that temporaries and converted copies take at one time."""
        live: dict[str, float] = {}
        peak, kept = 0.0, set(self.results.values())
        kept |= {
            s.source for s in self.steps if isinstance(s, Convert) and s.in_place and s.name in kept
        }
        for step, dead in zip(self.steps, self.last_uses(), strict=True):
            if isinstance(step, Costed):
                for part in stored_nests(step) if isinstance(step, Fused) else [step]:
                    if (name := written_by(part)[0]) not in kept:
                        live[name] = live.get(name, 0) + part.cost.result_bytes
                peak = max(peak, sum(live.values()) + step.cost.scratch_bytes)
            for name in dead:
                # A sparse copy lives on: its operand keeps it, or a result shares its levels.
                if self.tensors.get(name) and self.tensors[name].format is None:
                    live.pop(name, None)
        return round(peak)

    def last_uses(self) -> list[list[str]]:
        """For each step, the names that are not needed after it."""
        last: dict[str, int] = {}
        for n, step in enumerate(self.steps):
            written = written_by(step) if isinstance(step, Fused) else []
            last |= dict.fromkeys(read_by(step) + written, n)
        dead: list[list[str]] = [[] for _ in self.steps]
        for name, n in last.items():
            if name not in self.results.values():
                dead[n].append(name)
        return dead


def written_name(name: str) -> str:
    """The user's name behind a tensor's.

    The planner marks its own with characters that no identifier has: `G+` is the result of `+=`,
    `G+=` its addend, `s=` a number as a tensor, `X*` a copy, and `T'` a temporary.
    """
    return re.split("[+=*]", name)[0]


def nests_of(step: Step) -> tuple[Nest, ...]:
    return step.nests if isinstance(step, Fused) else (step,) if isinstance(step, Nest) else ()


def stored_nests(step: Step) -> list[Nest]:
    """Those whose results are stored whole."""
    passing = step.passing if isinstance(step, Fused) else {}
    return [nest for nest in nests_of(step) if nest.target.name not in passing]


def written_by(step: Step) -> list[str]:
    if isinstance(step, Native):
        return [nest.target.name for nest in stored_nests(step)]
    if isinstance(step, Delegating):
        return [step.result.source]
    return [] if isinstance(step, CheckRange) else [step.name]


def read_by(step: Step) -> list[str]:
    match step:
        case Nest() | Fused():
            return step.reads
        case Convert() | Mirror():
            return [step.source]
        case Blocked():
            return [*(view.source for view in step.views.values()), *step.plain.operands]
        case Sliced():
            return [view.source for view in step.views.values()] + [
                step.result.source
            ] * step.continues
    return [a.name for a in accesses(step.expr if isinstance(step, Scalar) else step.entries)]


def plans_of(step: Step) -> list[Plan]:
    """The plans that a step runs whatever its operands hold."""
    if isinstance(step, Sliced):
        return [step.plan, step.last] if step.last else [step.plan]
    return [step.plan] if isinstance(step, Blocked) else []
