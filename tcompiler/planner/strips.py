"""Several nests as one pass, which takes a strip of their common loop through all of them.

Each nest keeps its own loops and lanes. What one of them fetches or writes is still in the
first-level cache for the next, and an intermediate that only they read is never stored whole.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence

from tcompiler.ir.expr import Access, Reduce, accesses, walk
from tcompiler.planner import traffic
from tcompiler.planner.cost import STEP_START
from tcompiler.planner.loop import Loop, Split, Write
from tcompiler.planner.plan import (
    CheckRange,
    Cost,
    Fused,
    Nest,
    Step,
    nests_of,
    read_by,
    written_by,
)
from tcompiler.planner.problem import Setting
from tcompiler.planner.tensors import Tensor, written_name
from tcompiler.planner.threads import share_among_threads
from tcompiler.records import record, replace

# How far back a nest looks for a pass to join, and how large a pass may grow to compile.
_MOST_STEPS_BACK, _MOST_NESTS, _MOST_NODES = 24, 24, 600
# The share of a nest's time that goes if all that it touches has just been touched.
_SAVED = 0.6
_FEWEST_TRIPS = 32


def fuse(steps: Sequence[Step], setting: Setting, results: Collection[str]) -> list[Step]:
    """`steps`, with each nest moved up into an earlier one's pass where that is quicker."""
    done: list[Step] = []
    for step in steps:
        if not (isinstance(step, Nest) and _join(done, step, setting)):
            done.append(step)
    for place, step in enumerate(done):
        if isinstance(step, Fused):
            later = {name for other in done[place + 1 :] for name in read_by(other)}
            done[place] = _Pass(step.nests, setting).step(later.union(results))
    return done


def _runs_in_strips(nest: Nest, tensors: Mapping[str, Tensor]) -> bool:
    """Whether all its work is inside one dense loop, which can start and stop at a strip."""
    result, split = tensors[nest.target.name], nest.split
    if nest.contraction or nest.packs or split.access or len(split.loops) != 1:
        return False
    if result.varying_modes is not None or any(tensors[a.name].packed for a in _touched(nest)):
        return False
    if any(loop.drivers or loop.required or loop.at_most for loop in nest.loops):
        return False
    cut = split.loops[0]
    if len(cut.indices) > 1 or cut.widths[-1:] not in ((), (1,)):
        return False
    sums = (node for node in walk(nest.body) if isinstance(node, Reduce))
    return all(
        nest.inner[node.indices].whole or any(cut.indices[0] in a.free for a in accesses(node))
        for node in sums
    )


def _join(done: list[Step], nest: Nest, setting: Setting) -> bool:
    """Put `nest` in a pass of `done`, ahead of which go the later steps that it needs."""
    if not _runs_in_strips(nest, setting.tensors):
        return False
    needed, ahead, behind = set(nest.reads), list[Step](), list[Step]()
    for place in reversed(range(max(len(done) - _MOST_STEPS_BACK, 0), len(done))):
        step, members = done[place], nests_of(done[place])
        waited_for = {name for moved in ahead for name in read_by(moved)}
        if (
            members
            and waited_for.isdisjoint(written_by(step))
            and all(_can_follow(member, nest, setting.tensors) for member in members)
            and _Pass(members, setting).gains_by(nest)
        ):
            done[place:] = [*ahead, _Pass((*members, nest), setting).step(None), *behind]
            return True
        if isinstance(step, CheckRange) or not needed.isdisjoint(written_by(step)):
            needed.update(read_by(step))
            ahead.insert(0, step)
        else:
            behind.insert(0, step)
    return False


def _can_follow(first: Nest, then: Nest, tensors: Mapping[str, Tensor]) -> bool:
    """Whether a strip of `then` needs no more of the result of `first` than its own strip."""
    name = first.target.name
    if not _runs_in_strips(first, tensors) or name == then.target.name:
        return False
    reads = [access for access in _touched(then) if access.name == name]
    return _trips(first) == _trips(then) and all(
        same_strip(first, first.target, then, access) for access in reads
    )


def same_strip(first: Nest, one: Access, then: Nest, other: Access) -> bool:
    """Whether two nests' accesses to a tensor have the cut index in the same mode."""
    pairs = zip(one.subscripts, other.subscripts, strict=True)
    return (_cut(first), _cut(then)) in pairs


def _cut(nest: Nest) -> str:
    return nest.split.loops[0].indices[0]


def _trips(nest: Nest) -> int:
    return nest.extents[_cut(nest)]


def _touched(nest: Nest) -> list[Access]:
    return accesses(nest.target) + accesses(nest.body)


@record
class _Pass:
    nests: tuple[Nest, ...]
    setting: Setting

    def gains_by(self, nest: Nest) -> bool:
        nests = (*self.nests, nest)
        if len(nests) > _MOST_NESTS or sum(n.body.weight for n in nests) > _MOST_NODES:
            return False
        if self.bytes_a_trip().keys().isdisjoint(dict(self._rows(nest))):
            return False
        apart = self.timed()[1] + _Pass((nest,), self.setting).timed()[1]
        return _Pass(nests, self.setting).timed()[1] <= apart

    def _rows(self, nest: Nest) -> Iterator[tuple[str, float]]:
        """The bytes of each tensor that one trip of the cut loop selects."""
        for access in _touched(nest):
            if _cut(nest) in access.free:
                cells = math.prod(nest.extents[index] for index in access.free - {_cut(nest)})
                yield access.name, cells * self.setting.tensors[access.name].dtype.itemsize

    def bytes_a_trip(self) -> dict[str, float]:
        return dict(row for nest in self.nests for row in self._rows(nest))

    def copy_bytes(self) -> float:
        """What each thread but the first needs a copy of."""
        shared = (nest.target.name for nest in self.nests if not nest.split.owned)
        return sum(traffic.tensor_bytes(self.setting.tensors[name]) for name in shared)

    def timed(self) -> tuple[int, float]:
        """The threads to use, and the nanoseconds that the pass then takes."""
        work, fetched = 0.0, set[str]()
        for nest in self.nests:
            rows = dict(self._rows(nest))
            warm = sum(rows[name] for name in fetched.intersection(rows))
            alone = max(nest.cost.seconds * 1e9 - STEP_START, 0) * nest.split.threads
            work += alone * (1 - _SAVED * warm / max(sum(rows.values()), 1))
            fetched.update(rows)
        most = min(self.setting.machine.threads, max(_trips(self.nests[0]), 1))
        threads, time = share_among_threads(self.setting, work, most, self.copy_bytes())
        return threads, STEP_START + time

    def step(self, kept: Collection[str] | None) -> Fused:
        """`kept` names the tensors that are needed after the pass; None is all."""
        tensors, (threads, time) = self.setting.tensors, self.timed()
        grain = math.lcm(*(width for n in self.nests for width in n.split.loops[0].widths[:1]))
        room = traffic.usable_caches(self.setting.machine.processor)[0]
        trips = max(int(room / max(sum(self.bytes_a_trip().values()), 1)), _FEWEST_TRIPS)
        width = max(trips // grain, 1) * grain
        passing = {
            nest.target.name: pitch
            for nest in self.nests
            if kept is not None and nest.target.name not in kept and (pitch := self._pitch(nest))
        }
        scratch = sum(width * n * tensors[name].dtype.itemsize for name, n in passing.items())
        cost = Cost(
            time * 1e-9,
            sum(nest.cost.flops for nest in self.nests),
            scratch * threads + self.copy_bytes() * (threads - 1),
            sum(nest.cost.result_bytes for nest in self.nests if nest.target.name not in passing),
        )
        index, owned = _cut(self.nests[0]), all(nest.split.owned for nest in self.nests)
        loop = Loop((index,), widths=(grain,), trips=_trips(self.nests[0]))
        split = Split(threads, (loop,), owned=int(owned))
        nests = tuple(n if n.split.owned else replace(n, write=Write.ADD) for n in self.nests)
        return Fused(_runs(nests), width, passing, split, cost, _reasons(split, passing))

    def _pitch(self, nest: Nest) -> int:
        """The stride of the cut mode, if a strip of the result is all written, in one piece."""
        if not (nest.fills_result and nest.split.owned):
            return 0
        strides = self.setting.tensors[nest.target.name].strides
        steps = dict(zip(map(str, nest.target.subscripts), strides, strict=True))
        pitch = steps.pop(_cut(nest))
        return pitch * (sum(step * (nest.extents[i] - 1) for i, step in steps.items()) < pitch)


def _runs(nests: Sequence[Nest]) -> tuple[tuple[Nest, ...], ...]:
    """Neighbours with the same loops go in one body. The first to want a row asks for it."""
    runs, asked = list[list[Nest]](), set[Access]()
    for nest in nests:
        if runs and not nest.inner and all(_can_share_loops(first, nest) for first in runs[-1]):
            runs[-1].append(nest)
        else:
            runs.append([nest])
    for run in runs:
        rows = {_selection(row): row for nest in run for row in nest.prefetched}
        run[0] = replace(run[0], prefetched=tuple(rows[row] for row in rows if row not in asked))
        asked.update(rows)
    return tuple(map(tuple, runs))


def _selection(row: Access) -> Access:
    return Access(row.name, tuple(s if isinstance(s, Access) else 0 for s in row.subscripts))


def _can_share_loops(first: Nest, then: Nest) -> bool:
    if (first.outer, first.split.loops) != (then.outer, then.split.loops):
        return False
    indices = (index for loop in then.outer for index in loop.indices)
    reads = (access for access in _touched(then) if access.name == first.target.name)
    return all(first.extents[index] == then.extents[index] for index in indices) and all(
        first.write is Write.STORE and access.subscripts == first.target.subscripts
        for access in reads
    )


def _reasons(split: Split, passing: Collection[str]) -> tuple[str, ...]:
    reasons = ["these read the same rows, which stay in the first-level cache through a strip"]
    if passing:
        reasons.append(f"only one strip is ever stored of {', '.join(map(written_name, passing))}")
    if split.threads > 1:
        how = "own what they write" if split.owned else "each sum into copies of their own"
        reasons.append(f"{split.threads} threads share {split.loops[0].indices[0]}, and {how}")
    return tuple(reasons)
