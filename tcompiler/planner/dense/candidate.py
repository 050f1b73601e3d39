"""A mapping with its price, and the choice of what threads share."""

import math
from collections.abc import Mapping
from dataclasses import field

from tcompiler.ir.expr import Access, type_of
from tcompiler.planner import traffic
from tcompiler.planner.dense.forms import Form
from tcompiler.planner.dense.mapping import Contraction, Group
from tcompiler.planner.loop import Loop, Split
from tcompiler.records import record, replace

# Nanoseconds: a multiply-add of one register when both units are busy, and waking a thread.
FUSED_STEP = 0.125
_THREAD_START = 4_000.0
_SHORT_JOB = 100_000.0
_EVEN_ENOUGH = 8
# Threads that all read the same operand hold each other up by this share of it.
_CONTENTION = 0.25


@record
class Cut:
    """A group that threads could share in multiples of `grain`, and the work that a task repeats.

    One thread alone would do that work once for each of so many `blocks`.
    """

    group: Group
    grain: int = 1
    repeated: float = 0.0
    blocks: int = 1
    # The work up to a cell grows as this power of its number.
    power: float = 1


@record
class Candidate:
    """`copies` has the strides of the operands that are to be copied first. Times are in ns."""

    form: Form
    product: Contraction
    nanoseconds: float
    cuts: tuple[Cut, ...]
    # For each thread.
    scratch_bytes: float = 0.0
    # The elements moved between memory and the second-level cache.
    traffic: float = 0.0
    copies: Mapping[Access, tuple[int, ...]] = field(default_factory=dict)
    split: Split = field(default_factory=Split)


def shared_out(candidate: Candidate) -> Candidate:
    """The candidate with the cut and the number of threads that finish soonest."""
    form, work = candidate.form, candidate.nanoseconds
    machine, best = form.problem.setting.machine, candidate
    threads = min(machine.threads, round(math.sqrt(work / _THREAD_START)))
    for cut in (cut for cut in candidate.cuts if cut.group and threads > 1):
        parts = -(-form.size(cut.group) // cut.grain)
        used, owned = min(threads, parts), cut.group != candidate.product.depth
        time = cut.repeated * (-(-cut.blocks // used) + _CONTENTION)
        time += (work - cut.repeated * cut.blocks) * -(-parts // used) / parts
        time += used * _THREAD_START
        if not owned:
            if not form.is_bare:
                continue
            copy = traffic.tensor_bytes(form.result)
            time += (used - 1) * (
                4 * traffic.streamed(machine.processor, 2 * copy, copy) + _THREAD_START
            )
        if time < best.nanoseconds:
            loop = Loop(cut.group, widths=(cut.grain,), trips=parts)
            # Many small tasks even out the threads, unless each would repeat much, or a
            # thread would find its part of a short job in its cache at the next call.
            even = max(cut.repeated * _EVEN_ENOUGH**2, _SHORT_JOB) * threads > work
            best = replace(
                candidate,
                nanoseconds=time,
                split=Split(used, (loop,), owned=int(owned), even=even, power=cut.power),
            )
    return best


def fused_steps(form: Form, cells: float) -> float:
    """Nanoseconds for so many multiply-adds at the peak rate."""
    dtype, processor = type_of(form.whole), form.problem.setting.machine.processor
    slower = {"f": 1, "c": 2}.get(dtype.kind, 3)
    return cells * slower * dtype.itemsize / processor.vector_bytes * FUSED_STEP
