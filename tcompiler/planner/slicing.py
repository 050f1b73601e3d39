"""Keeping within a memory limit by doing an assignment one slice of an index at a time."""

import math

from tcompiler.ir.expr import Access, map_children, type_of
from tcompiler.ir.rewrites import as_product
from tcompiler.ir.symmetry import Groups, symmetric_modes
from tcompiler.planner import traffic
from tcompiler.planner.plan import Cost, Plan, Sliced, View
from tcompiler.planner.problem import PlanAlone, Problem
from tcompiler.planner.tensors import Tensor
from tcompiler.planner.views import Viewing
from tcompiler.records import replace
from tcompiler.storage.formats import coo
from tcompiler.storage.slices import slice_format
from tcompiler.storage.statistics import Statistics, count_cells

# Past this many, the Python between slices takes seconds.
_MOST_SLICES = 4096
_MOST_INDICES = 4
_MOST_NESTED = 2
_SECONDS_A_SLICE = 5e-5
_SECONDS_A_SCANNED_ENTRY = 1e-9
_SECONDS_A_CUT_ENTRY = 2e-8
# While a sparse operand is cut: each entry's place, twice, and one coordinate in 64 bits.
_CUTTING_BYTES_AN_ENTRY = 24
# The lists that sorting a slice of a sparse result takes, in sizes of that slice.
_JOINING_COPIES = 3


def sliced_step(problem: Problem, plan_alone: PlanAlone) -> tuple[Sliced, Tensor] | None:
    """The quickest slicing that keeps within the setting's budget, and its result."""
    budget = problem.setting.budget
    assert budget is not None
    for nested in range(_MOST_NESTED - problem.setting.slicings):
        found = (_fitting(problem, i, budget, plan_alone, nested > 0) for i in _indices(problem))
        if fitting := [step for step in found if step]:
            return min(fitting, key=lambda pair: pair[0].cost.seconds)
    return None


def _indices(problem: Problem) -> list[str]:
    """Those whose slices give slices of the result, or addends of a dense one."""
    destination, target = problem.destination, problem.destination.target
    if destination.masked and not destination.sparse and problem.varying_modes is not None:
        return []
    gathered = frozenset().union(*(gather.free for gather in target.children))
    found = [s for s in target.subscripts if isinstance(s, str) and s not in gathered]
    if destination.sparse and destination.order:
        # Slices of any other mode would have to be sorted together.
        found = [index for index in found if index == target.subscripts[destination.order[0]]]
    if not destination.sparse and problem.may_factor:
        found += [*as_product(problem.expr).indices] * (not problem.scaled)
        found += [index for index in sorted(gathered) if index not in target.subscripts]
    found = [index for index in found if _keeps_packed_axes(problem, index)]
    longest = sorted(dict.fromkeys(found), key=lambda index: -problem.extents[index])
    return [index for index in longest if problem.extents[index] > 1][:_MOST_INDICES]


def _keeps_packed_axes(problem: Problem, index: str) -> bool:
    """Whether no packed tensor is cut, and each addend of a packed result is symmetric too."""
    destination = problem.destination
    if any(index in access.free for access in problem.packed):
        return False
    if not destination.packed:
        return True
    return index not in destination.target.free and (
        _symmetry_of_slice(problem, index) == destination.symmetry
    )


def _symmetry_of_slice(problem: Problem, index: str) -> Groups:
    destination, target = problem.destination, problem.destination.target
    if not destination.symmetry or index in target.free:
        return tuple(g for g in destination.symmetry if index not in target.along(g).free)
    product = as_product(problem.expr)
    term = replace(product, indices=tuple(i for i in product.indices if i != index)).expr()
    return symmetric_modes(target, term, problem.extents, problem.symmetry_of)


def _fitting(
    problem: Problem, index: str, budget: float, plan_alone: PlanAlone, nested: bool
) -> tuple[Sliced, Tensor] | None:
    """About the widest slices of `index` that fit."""
    extent, slices = problem.extents[index], 2
    most = min(extent, _MOST_SLICES)

    def cut_into(count: int) -> tuple[Sliced, Tensor]:
        width = -(-extent // count)
        return _step(problem, index, width, plan_alone, budget / 2 if nested else None)

    finest = cut_into(most)
    if finest[0].cost.scratch_bytes > budget:
        return None
    while slices < most:
        found = cut_into(slices)
        if (needed := found[0].cost.scratch_bytes) <= budget:
            return found
        slices = math.ceil(slices * min(max(needed / max(budget, 1), 1.5), 16))
    return finest


def _step(
    problem: Problem, index: str, width: int, plan_alone: PlanAlone, budget: float | None
) -> tuple[Sliced, Tensor]:
    destination, extent = problem.destination, problem.extents[index]
    viewing = Viewing(problem, {index: width}, "slice")
    expr, target = viewing.renamed(problem.expr), map_children(destination.target, viewing.renamed)
    assert isinstance(target, Access)
    views, result = viewing.views, viewing.view_of(target)

    def plan(narrowed: int) -> Plan:
        sources = problem.setting.tensors
        tensors = {n: _slice(sources[view.source], view, narrowed) for n, view in views.items()}
        slicings = problem.setting.slicings + 1
        setting = replace(problem.setting, tensors=tensors, budget=budget, slicings=slicings)
        setting = replace(setting, calls=-(-extent // width) if narrowed == width else 1)
        shape = _narrowed(destination.shape, result, narrowed)
        part = replace(
            destination, target=target, shape=shape, continues=False, masked=False, order=None
        )
        part = replace(part, symmetry=_symmetry_of_slice(problem, index))
        return plan_alone(Problem(setting, part, expr, {**problem.extents, index: narrowed}))

    full, count = plan(width), -(-extent // width)
    last = plan(extent % width) if extent % width else None
    whole = _whole(problem, full.tensors[target.name], result, count)
    scratch = max(_slice_bytes(part, views, target.name) for part in filter(None, (full, last)))
    seconds = full.seconds + _SECONDS_A_SLICE
    for name, view in views.items():
        source, part = (
            problem.setting.tensors[view.source].statistics,
            full.tensors[name].statistics,
        )
        if source and part and any(view.widths):
            seconds += (
                source.entries * _SECONDS_A_SCANNED_ENTRY + part.entries * _SECONDS_A_CUT_ENTRY
            )
    size = 0 if destination.continues else traffic.tensor_bytes(whole)
    cost = Cost(seconds * count, full.flops * count, scratch, size)
    why = (f"memory_limit leaves too little room to do all of {index} at once",)
    step = Sliced(result, views, full, last, index, extent, width, destination.continues, cost, why)
    return step, whole


def _slice_bytes(plan: Plan, views: dict[str, View], result: str) -> float:
    """All that one slice takes: its operands, its temporaries and its result."""
    made = plan.tensors[result]
    size = plan.temporary_bytes + traffic.tensor_bytes(made) * (
        _JOINING_COPIES if made.format else 1
    )
    for name in (name for name, view in views.items() if any(view.widths)):
        tensor = plan.tensors[name]
        if tensor.statistics:
            size += (
                traffic.tensor_bytes(tensor) + tensor.statistics.entries * _CUTTING_BYTES_AN_ENTRY
            )
        elif tensor.mask is not None:
            size += count_cells(tensor.shape[mode] for mode in tensor.mask)
    return size


def _narrowed(shape: tuple[int, ...], view: View, width: int) -> tuple[int, ...]:
    return tuple(width if cut else n for n, cut in zip(shape, view.widths, strict=True))


def _slice(tensor: Tensor, view: View, width: int) -> Tensor:
    """What is known of the fullest slice of a tensor."""
    if not any(view.widths):
        return tensor
    shape = _narrowed(tensor.shape, view, width)
    if tensor.format is None or tensor.statistics is None:
        return replace(tensor, shape=shape, aligned=False, symmetry=())
    entries = min(tensor.statistics.fullest_slice(m, w) for m, w in enumerate(view.widths) if w)
    statistics = Statistics(shape, min(entries, count_cells(shape)))
    return Tensor(shape, tensor.dtype, format=slice_format(tensor.format), statistics=statistics)


def _whole(problem: Problem, part: Tensor, result: View, slices: int) -> Tensor:
    shape, dtype = problem.destination.shape, type_of(problem.expr)
    if part.statistics is None:
        return problem.destination.dense(dtype)
    natural = sorted(range(len(shape)), key=lambda mode: not result.widths[mode])
    format = coo(problem.destination.order or natural)
    entries = min(part.statistics.entries * slices, count_cells(shape))
    return Tensor(shape, dtype, format=format, statistics=Statistics(shape, entries))
