"""Where the cuts of a `Split` fall in an actual tensor."""

import itertools

import numpy as np

from tcompiler.native.memory import Array
from tcompiler.planner.loop import FINEST_TASKS, Split
from tcompiler.records import record
from tcompiler.storage.layout import Layout

# Roots are ordered by length within windows of this many, whose entries stay in cache.
WINDOW = 256
LONGEST_ORDERED = 64
# Uneven work is cut as if it had this many equal parts.
_FINE = 1 << 20


@record
class Task:
    """A range for each cut loop. A `private` task has a copy of the result under owned `node`."""

    ranges: tuple[tuple[int, int], ...]
    private: bool = False
    node: int = 0


def _cut_points(total: int, split: Split) -> list[int]:
    """Equal parts where each needs a copy of the result; otherwise parts that shrink."""
    if split.threads == 1 or split.even or not split.owned:
        return [total * part // split.threads for part in range(split.threads + 1)]
    points, finest = [0], max(total // (split.threads * FINEST_TASKS), 1)
    while points[-1] < total:
        points.append(
            min(total, points[-1] + max((total - points[-1]) // (2 * split.threads), finest))
        )
    return points


def even_tasks(split: Split, extent: int) -> list[Task]:
    """Tasks over the coordinates of one loop."""
    grain = split.loops[0].widths[0] if split.loops[0].widths else 1
    steps = -(-extent // grain)
    if split.power == 1 or not steps:
        cuts = _cut_points(steps, split)
    else:
        shares = (work / _FINE for work in _cut_points(_FINE, split))
        cuts = [round(steps * share ** (1 / split.power)) for share in shares]
    points = sorted({min(cut * grain, extent) for cut in cuts})
    spans = list(itertools.pairwise(points)) or [(0, 0)]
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
    limit = (last - first) / (split.threads * FINEST_TASKS)
    heavy: dict[int, set[int]] = {}
    for node, weight, place in zip(nodes.tolist(), weights.tolist(), inner, strict=True):
        if weight > limit and deepest > own:
            heavy.setdefault(node, set()).add(place)
    points = sorted(
        {*layout.descend(ends, 0, own).tolist(), *nodes.tolist(), *(n + 1 for n in heavy)}
    )
    tasks = []
    for low, high in itertools.pairwise(points):
        if low in heavy:
            span = layout.descend(np.array([low, high]), own, deepest).tolist()
            tasks += _pieces(layout, sorted({*span, *heavy[low]}), deepest, low)
        else:
            tasks.append(Task(_ranges(layout, own, low, high, deepest)))
    return tasks


def _pieces(layout: Layout, points: list[int], depth: int, node: int) -> list[Task]:
    """Tasks that share one part of the result: the first writes to it, the others to copies."""
    spans = itertools.pairwise(points)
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


def order_by_length(layout: Layout, low: int, high: int) -> Array:
    """For each step through these roots, the place to visit within the step's window."""
    starts = layout.levels[1].starts
    assert starts is not None
    lengths = np.full(-(-(high - low) // WINDOW) * WINDOW, LONGEST_ORDERED + 1, np.uint8)
    lengths[: high - low] = np.minimum(np.diff(starts[low : high + 1]), LONGEST_ORDERED)
    return np.argsort(lengths.reshape(-1, WINDOW), kind="stable").astype(np.uint8).ravel()
