"""Which loops of a nest to cut. There are no atomics: a task owns its rows, or has a copy."""

from collections.abc import Mapping

from tcompiler.ir.expr import Access, Apply, Expr, Reduce, accesses
from tcompiler.planner.cursors import level_counts
from tcompiler.planner.loop import FINEST_TASKS, Loop, Split, Write
from tcompiler.planner.plan import Nest
from tcompiler.planner.problem import Problem
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace
from tcompiler.storage.formats import Format
from tcompiler.storage.statistics import count_cells

# The mean lengths of slices at which visiting them by length pays. With rows, it never does.
_SHORTEST, _LONGEST = 1.1, 32
# A core learns this many exits by heart, from one call to the next.
_EXITS_REMEMBERED = 12_000


def split_nest(
    problem: Problem,
    nest: Nest,
    result: Tensor,
    formats: Mapping[Access, Format],
    lead: Access | None,
) -> Split:
    """The loops that can be cut: outer ones, and sums that the result is linear in."""
    cuttable = list(nest.outer)
    if nest.write.lists:
        cuttable = _listing_in_turn(nest, result)
    elif isinstance(nest.body, Reduce):
        cuttable += [nest.inner[unit] for unit in _linear_sums(nest.body, lead)]
    cuttable = [loop for loop in cuttable if not loop.whole]
    cuttable = [loop for loop in cuttable if not all(map(problem.is_idle, loop.indices))]
    scalar = [loop for loop in cuttable if not loop.widths]
    if not cuttable:
        return Split()
    first = (scalar or cuttable)[0]
    access = first.drivers[0] if len(first.drivers) == 1 else None if first.drivers else lead
    loops = _walking(access, formats[access], scalar) if access and scalar else []
    if not loops or loops[0] != first:
        access, loops = None, [first]
    if access is None and len(first.drivers) == 1:
        # The loop walks a level below one that a literal or a gather selects.
        return Split()
    owned = 0
    for loop in loops:
        apart = all(index in nest.target.subscripts for index in loop.indices)
        if not (apart or nest.write.lists):
            break
        owned += 1
    threads, by_length, shares = problem.setting.machine.threads, False, []
    if access:
        tensor, format = problem.tensor(access), formats[access]
        shares = _heavy_nodes(tensor, format, threads)
        loops = loops[: 1 + len(shares)]
        if result.packed and owned:
            # No part of a packed result can be set apart for a private copy.
            loops = loops[:owned]
        by_length = (
            first in nest.outer
            and not (first.required or first.at_most)
            and _has_short_slices(nest, tensor, format, threads)
        )
    heaviest = max(shares[len(loops) - 1 :], default=0.0)
    split = Split(threads, tuple(loops), access, min(owned, len(loops)), by_length, heaviest)
    chain = max((len(x.at_most) for x in nest.loops if x.at_most[:1] == first.indices), default=0)
    return replace(split, power=1 + chain)


def _listing_in_turn(nest: Nest, result: Tensor) -> list[Loop]:
    """The loops whose parts list one run of the result's entries after another."""
    assert result.format is not None
    if result.format.levels[0].dense:
        return [nest.outer[0]]
    block = nest.target.along(result.format.block).free
    loops = nest.ordered if nest.write is Write.COLLECT else nest.outer
    return [loop for loop in loops if block.isdisjoint(loop.indices)]


def _heavy_nodes(tensor: Tensor, format: Format, threads: int) -> list[float]:
    """For each leading level with a node too heavy for one task, that node's share of entries."""
    assert tensor.statistics is not None
    shares, share, below = [], 1.0, count_cells(tensor.shape)
    modes = list[int]()
    for level in format.spine[:-1] if threads > 1 else ():
        modes += level.modes
        below /= max(count_cells(tensor.shape[mode] for mode in level.modes), 1)
        share = min(share, below / max(tensor.statistics.entries, 1))
        if share * threads * FINEST_TASKS > 1:
            share = min(share, tensor.statistics.share_of_heaviest(modes))
        if share * threads * FINEST_TASKS <= 1:
            break
        shares.append(share)
    return shares


def _has_short_slices(nest: Nest, tensor: Tensor, format: Format, threads: int) -> bool:
    """Whether mispredicted exits from the second level's loop cost more than ordering the roots."""
    if len(format.spine) != 2 or format.spine[1].dense or nest.write.lists:
        return False
    _, roots, leaves = level_counts(tensor, format)
    in_lanes = any(loop.widths for loop in nest.loops)
    short = _SHORTEST * roots < leaves < _LONGEST * roots
    return tensor.calls > 1 and not in_lanes and short and roots > threads * _EXITS_REMEMBERED


def _linear_sums(expr: Expr, lead: Access | None) -> list[tuple[str, ...]]:
    """A chain of nested sums such that cutting any one in two cuts `expr` into two addends."""
    if isinstance(expr, Reduce) and expr.op == "sum":
        return [expr.indices, *_linear_sums(expr.body, lead)]
    if not isinstance(expr, Apply) or expr.op not in ("mul", "div", "neg"):
        return []
    factors = expr.args[:1] if expr.op == "div" else expr.args
    return _linear_sums(max(factors, key=lambda f: (lead in accesses(f), f.weight)), lead)


def _walking(access: Access, format: Format, cuttable: list[Loop]) -> list[Loop]:
    """The cuttable loops that walk the leading levels of `access`."""
    by_indices = {loop.indices: loop for loop in cuttable}
    loops = []
    for depth, level in enumerate(format.spine):
        loop = by_indices.get(tuple(str(access.subscripts[mode]) for mode in level.modes))
        if loop is None or loop.drivers != (() if level.dense else (access,)):
            break
        if level.dense and depth > 0:
            break
        loops.append(loop)
    return loops
