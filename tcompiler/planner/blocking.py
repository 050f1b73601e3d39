"""Products with a matrix in blocks: each of its two indices becomes a block's and an entry's."""

import math
from collections.abc import Iterator

from tcompiler.ir.expr import Access, Cast, Expr, Reduce, Subscript, accesses, map_children, type_of
from tcompiler.ir.rewrites import as_product, fresh_name
from tcompiler.planner import traffic
from tcompiler.planner.plan import Blocked, Cost, Nest, Plan
from tcompiler.planner.problem import Destination, PlanAlone, Problem
from tcompiler.planner.tensors import Tensor, row_major
from tcompiler.planner.views import Viewing
from tcompiler.records import replace
from tcompiler.storage.blocks import grid_format, grid_shape
from tcompiler.storage.formats import Format, blocked
from tcompiler.storage.statistics import Projected, Statistics

# Smaller blocks, and odd ones with their masked vectors, were measured to gain nothing.
_SIZES = (4, 6, 8)
# Emptier blocks move more bytes than they save in coordinates.
_LEAST_FILL = 0.65
_LEAST_ENTRIES = 2_000
_MARGIN = 0.9


def blocked_step(problem: Problem, plan_alone: PlanAlone) -> tuple[Blocked, Access, Format] | None:
    """The step, if it pays; and its matrix, which is still to be converted to the format."""
    matrix = _blockable(problem)
    formats = list(_formats(problem, matrix)) if matrix else []
    if not matrix or not formats:
        return None
    tensor, plain = problem.tensor(matrix), plan_alone(problem)
    best, least = None, plain.shared_seconds * _MARGIN
    for format in formats:
        step = _step(problem, matrix, format, plan_alone, plain)
        seconds = step.cost.seconds + traffic.conversion(tensor, format)[0] * 1e-9 / tensor.calls
        if format == tensor.format and tensor.fixed:
            return step, matrix, format
        if seconds < least and (format == tensor.format or _runs_along_blocks(step.plan)):
            best, least = (step, matrix, format), seconds
    return best


def _blockable(problem: Problem) -> Access | None:
    """The one sparse operand, if it is a matrix and a factor of a dense result."""
    destination, absent = problem.destination, problem.can_be_absent
    if len(absent) != 1 or not problem.sparse or not problem.may_factor:
        return None
    if destination.sparse or destination.masked or destination.continues or destination.strides:
        return None
    if destination.packed or problem.packed:
        return None
    (matrix,) = absent
    plain = matrix.is_plain and destination.target.is_plain and len(matrix.subscripts) == 2
    if not plain or accesses(problem.expr).count(matrix) > 1 or not all(problem.extents.values()):
        return None
    factors = (f.expr for f in as_product(problem.expr).factors if not f.divides)
    return matrix if any((f.arg if isinstance(f, Cast) else f) == matrix for f in factors) else None


def _formats(problem: Problem, matrix: Access) -> Iterator[Format]:
    tensor = problem.tensor(matrix)
    assert tensor.format is not None
    assert tensor.statistics is not None
    order, entries = tensor.format.order, tensor.statistics.entries
    # A block's contiguous index should be one of the result's, so that no lanes need summing.
    crosswise = matrix.subscripts[order[1]] not in problem.destination.target.free
    if tensor.format.blocks:
        yield tensor.format
        if crosswise and not tensor.fixed:
            yield replace(tensor.format, crosswise=True)
        return
    rows_are_few = tensor.shape[order[0]] <= entries
    if tensor.fixed or tensor.calls == 1 or entries < _LEAST_ENTRIES or not rows_are_few:
        return
    for size in _SIZES if not problem.setting.byte_price else ():
        if entries >= _LEAST_FILL * size * size * tensor.statistics.block_count((size, size)):
            yield blocked(order, (size, size), crosswise)


def _runs_along_blocks(plan: Plan) -> bool:
    """Blocks gain only by filling vector lanes."""
    return any(
        loop.widths and loop.indices[0] in access.subscripts
        for nest in plan.steps
        if isinstance(nest, Nest)
        for access in accesses(nest.body)
        if plan.tensors[access.name].format
        for loop in nest.loops
    )


def _step(
    problem: Problem, matrix: Access, format: Format, plan_alone: PlanAlone, plain: Plan
) -> Blocked:
    sizes = dict(zip(map(str, matrix.subscripts), format.block_sizes, strict=True))
    extents, within = dict(problem.extents), {}
    for index, size in sizes.items():
        within[index] = fresh_name(index, extents)
        extents[index], extents[within[index]] = -(-extents[index] // size), size
    viewing = Viewing(problem, sizes, "split")
    views = viewing.views
    tensors: dict[str, Tensor] = {}

    def parts(subscripts: tuple[Subscript, ...]) -> list[Subscript]:
        return [p for s in subscripts for p in ((s, within[str(s)]) if s in sizes else (s,))]

    def split(expr: Expr) -> Expr:
        expr = map_children(expr, split)
        if isinstance(expr, Reduce):
            return replace(expr, indices=tuple(map(str, parts(expr.indices))))
        if not isinstance(expr, Access):
            return expr
        view, tensor = viewing.view_of(expr), problem.tensor(expr)
        name, subscripts = viewing.name_of(expr), parts(expr.subscripts)
        if tensor.format:
            tensors[name], subscripts = _grid(tensor, format), subscripts[::2] + subscripts[1::2]
        else:
            tensors[name] = _split_dense(tensor, view.widths)
        return replace(expr, name=name, subscripts=tuple(subscripts))

    target = problem.destination.target
    expr, result = split(problem.expr), viewing.view_of(target)
    shape = split_shape(problem.destination.shape, result.widths)
    destination = Destination(replace(target, subscripts=tuple(parts(target.subscripts))), shape)
    setting = replace(problem.setting, tensors=tensors)
    plan = plan_alone(Problem(setting, destination, expr, extents))

    statistics = problem.tensor(matrix).statistics
    assert statistics is not None
    fill = statistics.entries / max(
        statistics.block_count(format.block_sizes) * math.prod(format.blocks), 1
    )
    reasons = [f"the blocks of {matrix.name} are about {min(fill, 1):.0%} full"]
    if type_of(expr).kind in "fc":
        reasons.append("padding stays absent: a result that holds a NaN is computed again without")
    ragged = (
        name
        for name, v in views.items()
        if is_ragged(problem.setting.tensors[v.source].shape, v.widths)
    )
    scratch = sum(traffic.tensor_bytes(tensors[n]) for n in ragged if not tensors[n].format)
    scratch = max(scratch + plan.temporary_bytes, plain.temporary_bytes)
    cost = Cost(plan.seconds, plan.flops, scratch, traffic.tensor_bytes(plain.tensors[target.name]))
    return Blocked(result, views, plan, plain, cost, tuple(reasons))


def split_shape(shape: tuple[int, ...], widths: tuple[int, ...]) -> tuple[int, ...]:
    pairs = zip(shape, widths, strict=True)
    return tuple(n for extent, w in pairs for n in ((-(-extent // w), w) if w else (extent,)))


def is_ragged(shape: tuple[int, ...], widths: tuple[int, ...]) -> bool:
    return any(width and extent % width for extent, width in zip(shape, widths, strict=True))


def _split_dense(tensor: Tensor, widths: tuple[int, ...]) -> Tensor:
    """A view, or if the last block would reach past its end, a padded copy."""
    shape = split_shape(tensor.shape, widths)
    if is_ragged(tensor.shape, widths):
        return Tensor(shape, tensor.dtype, row_major(shape), aligned=False)
    pairs = zip(tensor.strides, widths, strict=True)
    strides = tuple(n for stride, w in pairs for n in ((stride * w, stride) if w else (stride,)))
    return replace(tensor, shape=shape, strides=strides, symmetry=())


def _grid(tensor: Tensor, format: Format) -> Tensor:
    assert tensor.statistics is not None
    shape = grid_shape(tensor.shape, format)
    blocks = Statistics(shape[:2], tensor.statistics.block_count(format.block_sizes))
    statistics = Projected(shape, blocks, [0, 1, None, None])
    return Tensor(
        shape, tensor.dtype, format=grid_format(format), statistics=statistics, fixed=True
    )
