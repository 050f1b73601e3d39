"""Where the cuts of a `Split` fall in an actual tensor.

Exported kernels are linked with the functions of this file, which so keep to the subset of Python
in `backends/cpu/export/words.py`. Their runtime has its own form of each method of `Cutter`.
"""

from tcompiler.planner.loop import FINEST_TASKS, Split
from tcompiler.records import record
from tcompiler.storage.layout import Layout

# Roots are ordered by length within windows of this many, whose entries stay in cache.
WINDOW = 256
LONGEST_ORDERED = 64
# Less is cleared or added sooner than another thread can be asked to.
BYTES_A_THREAD = 128 << 10
# Uneven work is cut as if it had this many equal parts.
FINE = 1 << 20


@record
class Task:
    """A range for each cut loop. A `private` task has a copy of the result under owned `node`."""

    ranges: list[tuple[int, int]]
    private: bool
    node: int


class Cutter:
    """Collects the tasks of a split. `layout` is the tensor that its loops walk, if they do."""

    def __init__(self, split: Split, layout: Layout | None = None) -> None:
        self.sharers, self.loops, self.owned = split.threads, len(split.loops), split.owned
        self.even, self.uneven_work, self._power = split.even, split.power != 1, split.power
        spine = enumerate(layout.levels) if layout else ()
        self._levels = [(level.starts, layout.extent(depth)) for depth, level in spine if layout]
        self.tasks: list[Task] = []

    def add_task(self, private: bool, node: int) -> None:
        self.tasks.append(Task([], private, node))

    def add_range(self, low: int, high: int) -> None:
        """The last task's, for its next cut loop."""
        self.tasks[-1].ranges.append((low, high))

    def step_after(self, work: int, steps: int) -> int:
        """Which of so many steps is reached with `work` parts in `FINE` done."""
        return round(float(steps * (work / FINE) ** (1 / self._power)))

    def first_below(self, node: int, depth: int, to_depth: int) -> int:
        for starts, extent in self._levels[depth + 1 : to_depth + 1]:
            node = node * extent if starts is None else starts.item(node)
        return node

    def ancestor(self, node: int, depth: int, to_depth: int) -> int:
        for starts, extent in self._levels[depth:to_depth:-1]:
            if starts is None:
                node //= extent
            else:
                # For a number of another type, NumPy would convert the array.
                node = int(starts.searchsorted(starts.dtype.type(node), "right")) - 1
        return node


def most_tasks(threads: int) -> int:
    """There are at most twice the finest cuts, and one in a heavy node makes three tasks."""
    return 1 if threads == 1 else 6 * FINEST_TASKS * threads + 1


def _next_cut(cutter: Cutter, point: int, number: int, total: int) -> int:
    """Equal parts where each needs a copy of the result; otherwise parts that shrink."""
    threads = cutter.sharers
    if threads == 1 or cutter.even or not cutter.owned:
        # `total * number` could overflow an export's words.
        return total // threads * number + total % threads * number // threads
    finest = max(total // (threads * FINEST_TASKS), 1)
    return point + min(total - point, max((total - point) // (2 * threads), finest))


def cut_coordinates(cutter: Cutter, extent: int, grain: int) -> None:
    """Tasks over the coordinates of one loop, with cuts at multiples of `grain`."""
    steps = -(-extent // grain)
    total = FINE if cutter.uneven_work else steps
    low, point, number = 0, 0, 0
    while low < extent or not number:
        number += 1
        point = _next_cut(cutter, point, number, total)
        cut = cutter.step_after(point, steps) if cutter.uneven_work else point
        high = min(cut * grain, extent)
        if high > low or not extent:
            cutter.add_task(low > 0 and not cutter.owned, 0)
            cutter.add_range(low, high)
            low = high


def _add_nodes(cutter: Cutter, depth: int, low: int, high: int, private: bool, node: int) -> None:
    """A task with the nodes of every cut level that lie above or below some at `depth`."""
    cutter.add_task(private, node)
    for level in range(cutter.loops):
        if level < depth:
            last = cutter.ancestor(high - 1, depth, level)
            cutter.add_range(cutter.ancestor(low, depth, level), last + 1)
        else:
            stop = cutter.first_below(high, depth, level)
            cutter.add_range(cutter.first_below(low, depth, level), stop)


def cut_entries(cutter: Cutter, low: int, high: int, leaf: int) -> None:
    """Tasks over a range of roots, with about the planned share of the level `leaf` each.

    A cut moves to the start of the owned node that it falls in, unless that node is heavy. Of the
    tasks that then share its part of the result, the first writes to it, and the others to copies.
    """
    first, owned, deepest = cutter.first_below(low, 0, leaf), cutter.owned, cutter.loops - 1
    total = cutter.first_below(high, 0, leaf) - first
    if cutter.sharers == 1 or not total:
        _add_nodes(cutter, 0, low, high, False, 0)
        return
    own = max(owned - 1, 0)
    done, end = cutter.first_below(low, 0, own), cutter.first_below(high, 0, own)
    point, number = _next_cut(cutter, 0, 1, total), 1
    while done < end:
        # With no loop owned, all the roots are shared as one heavy node is.
        node, stop = done, end
        if owned:
            node = cutter.ancestor(first + point, leaf, own) if point < total else end
            stop = node + 1
        if node > done:
            _add_nodes(cutter, own, done, node, False, 0)
            done = node
        if node == end:
            return
        past = cutter.first_below(stop, own, leaf)
        weight = past - cutter.first_below(node, own, leaf)
        shares = not owned or (deepest > own and weight * cutter.sharers * FINEST_TASKS > total)
        start = cutter.first_below(node, own, deepest)
        piece = start
        while point < total and first + point < past:
            cut = cutter.ancestor(first + point, leaf, deepest)
            if shares and cut > piece:
                _add_nodes(cutter, deepest, piece, cut, piece > start, node)
                piece = cut
            number += 1
            point = _next_cut(cutter, point, number, total)
        if shares:
            last = cutter.first_below(stop, own, deepest)
            _add_nodes(cutter, deepest, piece, last, piece > start, node)
            done = stop
