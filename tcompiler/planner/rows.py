"""What a symmetric sum does not store for each of its rows, so that its memory does not grow."""

from collections.abc import Mapping

from tcompiler.ir.expr import Access, Apply, Expr, Reduce, accesses, type_of, walk
from tcompiler.ir.operators import OPERATORS
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.statistics import count_cells

# Up to this size, the price alone decides.
_MOST_BYTES = 32 << 20
# Arithmetic that costs little to repeat: a few operators, none dearer than a division.
_MOST_NODES, _MOST_NANOSECONDS = 40, OPERATORS["div"].nanoseconds


def is_streamed(expr: Expr, tensors: Mapping[str, Tensor], extents: Mapping[str, int]) -> bool:
    """Whether `expr` is large, and is a product of columns or cheap work on dense elements."""
    size = count_cells(extents[index] for index in expr.free) * type_of(expr).itemsize
    if size <= _MOST_BYTES or any(isinstance(node, Reduce) for node in walk(expr)):
        return False
    if not any(access.free == expr.free for access in accesses(expr)):
        return True

    def is_cheap(node: Expr) -> bool:
        if isinstance(node, Access):
            return node.is_plain and not (tensors[node.name].format or tensors[node.name].packed)
        return not isinstance(node, Apply) or OPERATORS[node.op].nanoseconds <= _MOST_NANOSECONDS

    return expr.weight <= _MOST_NODES and all(map(is_cheap, walk(expr)))
