"""A model of the elements that a dense step moves between memory and the second-level cache.

If all that one trip of a loop touches fits in the cache, the whole loop fetches each line once.
Otherwise every trip fetches its lines again. Each step starts with an empty cache, on one core.
"""

import math
from collections.abc import Iterator, Mapping

from tcompiler.ir.expr import Access, Expr, Reduce
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.dense.strides import contiguous_bytes, steps_of
from tcompiler.planner.loop import Loop
from tcompiler.planner.plan import Nest, Plan, Sliced, Step
from tcompiler.planner.tensors import Tensor
from tcompiler.planner.traffic import tensor_bytes

# The loops around a point of a nest, from the outermost.
_Path = tuple[Loop, ...]


def elements_moved(step: Step, plan: Plan) -> float:
    if isinstance(step, Sliced):
        runs = [(step.extent // step.width, step.plan), (1, step.last)]
        return sum(n * elements_moved(s, inner) for n, inner in runs if inner for s in inner.steps)
    if not isinstance(step, Nest):
        return 0.0
    model = _Model(step, plan.tensors)
    if step.cost.traffic is None:
        return model.moved(plan.machine.processor.cache_bytes[1])
    # A mapping counts only the largest tensor of each side.
    return max(step.cost.traffic, model.moved(math.inf))


class _Model:
    def __init__(self, nest: Nest, tensors: Mapping[str, Tensor]) -> None:
        self.nest, self.tensors = nest, tensors
        found = [(nest.target, nest.outer), *self.reads(nest.body, nest.outer)]
        self.uses = list(dict.fromkeys((a, _hoisted(a, path)) for a, path in found))

    def reads(self, expr: Expr, path: _Path) -> Iterator[tuple[Access, _Path]]:
        if isinstance(expr, Access):
            yield expr, path
        elif isinstance(expr, Reduce):
            path = (*path, self.nest.inner[expr.indices])
        for child in expr.children:
            yield from self.reads(child, path)

    def touched(self, access: Access, fixed: _Path) -> float:
        """The elements in the lines that an access reaches during one trip of these loops."""
        tensor, extents = self.tensors[access.name], self.nest.extents
        steps = {index: step for index, step in steps_of(access, tensor).items() if step}
        block = {index: float(extents[index]) for index in steps}
        for loop in fixed:
            width = extents[loop.indices[0]] / loop.trips if loop.widths else 1.0
            block |= {index: width for index in loop.indices if index in block}
        itemsize = tensor.dtype.itemsize
        waste = max(CACHE_LINE / contiguous_bytes(steps, block, itemsize), 1.0)
        return min(math.prod(block.values()) * waste, tensor_bytes(tensor) / itemsize)

    def bytes_a_trip(self, loops: _Path) -> float:
        return sum(
            self.touched(access, loops) * self.tensors[access.name].dtype.itemsize
            for access, path in self.uses
            if path[: len(loops)] == loops
        )

    def moved(self, cache_bytes: float) -> float:
        total = 0.0
        for access, path in self.uses:
            depth = 0
            while depth < len(path) and self.bytes_a_trip(path[: depth + 1]) > cache_bytes:
                depth += 1
            visits = math.prod(loop.trips for loop in path[:depth])
            moved = visits * self.touched(access, path[:depth])
            # A line of the result is read as well as written, each time but the first.
            total += 2 * moved - self.touched(access, ()) if access is self.nest.target else moved
        return total


def _hoisted(access: Access, path: _Path) -> _Path:
    """The loops that an access lies in. One that a vector holds whole is no loop."""
    loops = [loop for loop in path if not loop.whole]
    while loops and access.free.isdisjoint(loops[-1].indices):
        loops.pop()
    return tuple(loops)
