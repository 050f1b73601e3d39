"""Plan: every decision about a program, as plain data with its estimated cost."""

import itertools
from collections.abc import Mapping
from typing import TypeAlias

from tcompiler.ir.expr import Access, Expr, accesses
from tcompiler.ir.symmetry import Groups
from tcompiler.native.host import Processor
from tcompiler.planner.dense.mapping import Contraction

# Older pickles look for `Find` and `Required` here.
from tcompiler.planner.loop import Find, Loop, Required, Split, Write  # noqa: F401
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record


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
    # So do the lines of the result, which are fetched before they are written.
    prefetches_result: bool = False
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
