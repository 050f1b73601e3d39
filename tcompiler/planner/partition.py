"""Cutting a nest into tasks. There are no atomics: a task owns its rows, or has a private copy."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tcompiler.ir.expr import Access, Apply, Expr, Reduce, accesses
from tcompiler.planner.plan import Loop, Nest, Split, Write
from tcompiler.storage.formats import Format
from tcompiler.storage.layout import Layout

# The last tasks are this many to a thread's share, which bounds how long any thread waits.
_FINEST_TASKS = 24


def split_nest(
    nest: Nest, formats: Mapping[Access, Format], lead: Access | None, threads: int
) -> Split:
    """The loops that can be cut: outer ones, and sums that the result is linear in."""
    cuttable = list(nest.outer)
    if nest.write is not Write.APPEND:
        cuttable += [nest.inner[unit] for unit in _linear_sums(nest.body, lead)]
    cuttable = [loop for loop in cuttable if not loop.whole]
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
        if not (apart or nest.write is Write.APPEND):
            break
        owned += 1
    return Split(threads, tuple(loops), access, owned)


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


@dataclass(frozen=True)
class Task:
    """A range for each cut loop. A `private` task has a copy of the result under owned `node`."""

    ranges: tuple[tuple[int, int], ...]
    private: bool = False
    node: int = 0


def _cut_points(total: int, split: Split) -> list[int]:
    """Equal parts where each needs a copy of the result; otherwise parts that shrink."""
    if split.threads == 1 or not split.owned:
        return [total * part // split.threads for part in range(split.threads + 1)]
    points, finest = [0], max(total // (split.threads * _FINEST_TASKS), 1)
    while points[-1] < total:
        points.append(
            min(total, points[-1] + max((total - points[-1]) // (2 * split.threads), finest))
        )
    return points


def even_tasks(split: Split, extent: int) -> list[Task]:
    """Tasks over the coordinates of one loop."""
    grain = split.loops[0].widths[0] if split.loops[0].widths else 1
    points = sorted({min(p * grain, extent) for p in _cut_points(-(-extent // grain), split)})
    spans = list(zip(points, points[1:], strict=False)) or [(0, 0)]
    return [Task((span,), private=n > 0 and not split.owned) for n, span in enumerate(spans)]


def balanced_tasks(split: Split, layout: Layout, roots: tuple[int, int]) -> list[Task]:
    """Tasks over a range of a layout's roots, with about the planned share of entries each.

    A cut moves to the start of the owned node that it falls in, unless that node is heavy.
    """
    leaf, deepest, own = len(layout.levels) - 1, len(split.loops) - 1, split.owned - 1
    ends = np.array(roots)
    first, last = layout.descend(ends, 0, leaf).tolist()
    if split.threads == 1 or first == last:
        return [Task(_ranges(layout, 0, *roots, deepest))]
    cuts = first + np.array(_cut_points(last - first, split)[1:-1], np.int64)
    inner = layout.ascend(cuts, leaf, deepest).tolist()
    if not split.owned:
        low, high = layout.descend(ends, 0, deepest).tolist()
        return _pieces(layout, sorted({low, *inner, high}), deepest, 0) or [
            Task(_ranges(layout, 0, *roots, deepest))
        ]
    nodes = layout.ascend(cuts, leaf, own)
    weights = layout.descend(nodes + 1, own, leaf) - layout.descend(nodes, own, leaf)
    limit = (last - first) / (split.threads * _FINEST_TASKS)
    heavy: dict[int, set[int]] = {}
    for node, weight, place in zip(nodes.tolist(), weights.tolist(), inner, strict=True):
        if weight > limit and deepest > own:
            heavy.setdefault(node, set()).add(place)
    points = sorted(
        {*layout.descend(ends, 0, own).tolist(), *nodes.tolist(), *(n + 1 for n in heavy)}
    )
    tasks = []
    for low, high in zip(points, points[1:], strict=False):
        if low in heavy:
            span = layout.descend(np.array([low, high]), own, deepest).tolist()
            tasks += _pieces(layout, sorted({*span, *heavy[low]}), deepest, low)
        else:
            tasks.append(Task(_ranges(layout, own, low, high, deepest)))
    return tasks


def _pieces(layout: Layout, points: list[int], depth: int, node: int) -> list[Task]:
    """Tasks that share one part of the result: the first writes to it, the others to copies."""
    spans = zip(points, points[1:], strict=False)
    return [Task(_ranges(layout, depth, *s, depth), n > 0, node) for n, s in enumerate(spans)]


def _ranges(
    layout: Layout, depth: int, low: int, high: int, deepest: int
) -> tuple[tuple[int, int], ...]:
    """The nodes of every level that lie above or below those from `low` to `high` at `depth`."""
    ranges = []
    for level in range(deepest + 1):
        if level < depth:
            first, last = layout.ascend(np.array([low, high - 1]), depth, level).tolist()
            ranges.append((first, last + 1))
        else:
            first, stop = layout.descend(np.array([low, high]), depth, level).tolist()
            ranges.append((first, stop))
    return tuple(ranges)
