"""Which statements are needed, and which are written into their readers instead of stored."""

from collections.abc import Mapping

from tcompiler.ir.expr import Access, Expr, Reduce, accesses, map_children, type_of, walk
from tcompiler.ir.rewrites import fresh_name, rename_tensors, substitute
from tcompiler.planner.assignments import Assignment
from tcompiler.planner.parts import stored_size
from tcompiler.planner.plan import Scalar
from tcompiler.planner.tensors import Tensor
from tcompiler.planner.workload import Workload
from tcompiler.records import replace
from tcompiler.storage.statistics import count_cells

_MOST_INLINED_NODES = 200
# A statement with this many entries for each that it reads is written out at any number of uses.
_VAST = 100
_FEW_CELLS = 1 << 16


def is_worth_inlining(
    step: Assignment,
    uses: int,
    tensors: Mapping[str, Tensor],
    cells: float | None = None,
    budget: float | None = None,
) -> bool:
    """Whether to leave a statement to its readers, which may still store parts of it.

    Stored, it would have so many `cells`. `budget` is the bytes that one assignment may take.
    """
    if not accesses(step.expr):
        return False
    cells, written = count_cells(step.shape) if cells is None else cells, uses * step.expr.weight
    # Only whole assignments are sliced, so what is too large to store must be part of one.
    too_large = budget is not None and cells * type_of(step.expr).itemsize > budget / 2
    if too_large and written <= 10 * _MOST_INLINED_NODES:
        return True
    expands = cells > stored_size(step.expr, tensors)
    elementwise = not any(isinstance(node, Reduce) for node in walk(step.expr))
    if written <= _MOST_INLINED_NODES:
        return expands or (elementwise and uses == 1)
    entries = Workload(tensors, step.extents).entries(step.expr)
    vast = entries > _VAST * max(stored_size(step.expr, tensors), _FEW_CELLS)
    return vast and step.expr.weight <= _MOST_INLINED_NODES


def written_out(
    step: Assignment, inlined: Mapping[str, Assignment], aliases: Mapping[str, str] = {}
) -> Assignment:
    """`step` with inlined statements written out, and a new name for each bound index."""
    extents = {index: step.extents[index] for index in step.target.free}

    def unique(expr: Expr, within: Assignment, subscripts: Access | None = None) -> Expr:
        def rename(index: str) -> str:
            name = fresh_name(index.partition("'")[0], extents)
            extents[name] = within.extents[index]
            return name

        values = zip(
            within.target.subscripts, subscripts.subscripts if subscripts else (), strict=False
        )
        return substitute(expr, {str(index): value for index, value in values}, rename)

    def inline(expr: Expr) -> Expr:
        if isinstance(expr, Access) and (definition := inlined.get(expr.name)):
            return unique(definition.expr, definition, expr)
        return map_children(expr, inline)

    expr = rename_tensors(inline(unique(step.expr, step)), aliases)
    target = map_children(step.target, lambda gather: rename_tensors(gather, aliases))
    assert isinstance(target, Access)
    return replace(step, target=target, expr=expr, extents=extents)


def reads_of(step: Assignment) -> list[Access]:
    initial = reads_of(step.initial) if step.initial else []
    return accesses(step.target)[1:] + accesses(step.expr) + initial


def needed(work: list[Assignment | Scalar], results: set[str]) -> list[Assignment | Scalar]:
    """The steps that the results depend on."""
    wanted, kept = set(results), list[Assignment | Scalar]()
    for step in reversed(work):
        if isinstance(step, Scalar):
            kept.append(step)
        elif step.target.name in wanted:
            wanted.update(access.name for access in reads_of(step))
            kept.append(step)
    return kept[::-1]
