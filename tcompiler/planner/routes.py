"""Ways to use symmetry that take more than one nest.

A symmetric result can be computed packed, and then expanded. A packed operand can be copied with
some of its modes set apart, so that the nest that reads it has no coordinates to sort.
"""

from collections.abc import Iterator, Sequence

from tcompiler.errors import InvalidValue
from tcompiler.ir import rewrites
from tcompiler.ir.expr import Access, Expr, Orderings, type_of, walk
from tcompiler.ir.rewrites import fresh_name
from tcompiler.ir.symmetry import Groups
from tcompiler.planner import chains, traffic
from tcompiler.planner.axes import stored_shape
from tcompiler.planner.cost import STEP_START
from tcompiler.planner.parts import stored_cells
from tcompiler.planner.problem import Destination, Problem
from tcompiler.planner.search import Found, best_nest
from tcompiler.records import record, replace
from tcompiler.storage.statistics import count_cells

# A route must be this much cheaper. One that copies an operand takes several times its memory.
_MARGIN, _COPYING_MARGIN = 0.9, 0.3
_FEWEST_STEPS = 3
_SECONDS_A_CELL = 1e-10


@record
class Route:
    nests: tuple[Found, ...]
    total: float


def best_route(problem: Problem, direct: Found) -> Route:
    """The cheapest way to what the one nest `direct` computes."""
    best = Route((direct,), direct.best.total)
    if best.total > _FEWEST_STEPS * STEP_START * 1e-9:
        for problems, margin in _routes(problem):
            best = _priced(problems, best.total * margin) or best
    return best


def _routes(problem: Problem) -> Iterator[tuple[list[Problem], float]]:
    ways = [[problem]]
    for unique in _then_expanded(problem):
        ways.append(unique)
        yield unique, _MARGIN
    for first, *rest in ways if problem.packed else ():
        if unfolded := _unfolded(chains.folded(first) or first):
            yield [*unfolded, *rest], _COPYING_MARGIN


def _priced(problems: Sequence[Problem], limit: float) -> Route | None:
    """The nests of `problems`, which read each other's results; None if they cost over `limit`."""
    setting = replace(problems[0].setting, tensors=dict(problems[0].setting.tensors))
    nests, total = [], 0.0
    for problem in problems:
        # Stored elements alone can rule a route out.
        if (
            not problem.destination.sparse
            and stored_cells(problem.destination) * _SECONDS_A_CELL > limit
        ):
            return None
        try:
            found = best_nest(replace(problem, setting=setting))
        except InvalidValue:
            return None
        result = setting.tensors[problem.destination.target.name] = found.best.draft.result
        nests.append(found)
        total += found.best.total
        mirrored = problem.destination.sparse and problem.destination.packed
        size = traffic.tensor_bytes(result) if mirrored or problem is not problems[-1] else 0.0
        if mirrored:
            nanoseconds, scratch = traffic.mirroring(result, problem.destination.packed)
            total, size = total + nanoseconds * 1e-9, size + scratch
        total += size * setting.byte_price
        if total > limit or size > setting.machine.memory_bytes / 2:
            return None
    return Route(tuple(nests), total)


def _new_name(problem: Problem, source: str, taken: Sequence[Problem] = ()) -> str:
    names = (other.destination.target.name for other in (problem, *taken))
    stem = f"{source.partition('*')[0]}*"
    return fresh_name(stem, [*problem.setting.tensors, *problem.reserved, *names])


def _then_expanded(problem: Problem) -> Iterator[list[Problem]]:
    """The unique entries of a result that is to be stored whole, and then all of them."""
    destination, target = problem.destination, problem.destination.target
    groups = tuple(group for group in destination.symmetry if destination.shape[group[0]] > 1)
    if not groups or destination.packed or isinstance(problem.expr, Access):
        return
    packed = replace(target, name=_new_name(problem, target.name))
    masked = destination.masked or destination.sparse
    unique = replace(
        destination, target=packed, sparse=False, masked=masked, packed=groups, strides=None
    )
    yield [replace(problem, destination=unique), replace(problem, expr=packed)]
    if destination.sparse and problem.setting.machine.memory_limit is None:
        # The step that adds this nest also lists the other entries.
        yield [replace(problem, destination=replace(destination, packed=groups, order=None))]


def _unfolded(problem: Problem) -> list[Problem]:
    """Copies whose packed axes are the problem's own chains, and then the problem over those."""
    if isinstance(problem.expr, Access):
        return []
    copies: dict[object, Problem] = {}
    changes: dict[Expr, Expr] = {}

    def copy(key: object, source: str, expr: Expr, indices: Sequence[str], groups: Groups) -> str:
        if key not in copies:
            name = _new_name(problem, source, [*copies.values()])
            target = Access(name, tuple(indices), type_of(expr))
            shape = tuple(problem.extents[index] for index in indices)
            destination = Destination(target, shape, symmetry=groups, packed=groups)
            copies[key] = Problem(problem.setting, destination, expr, problem.extents)
        return copies[key].destination.target.name

    for access in problem.packed:
        tensor, subscripts = problem.tensor(access), access.subscripts
        if not access.is_plain or tensor.mask is not None:
            return []
        # Within a group, indices of one chain go together, and the longest chain goes last.
        order, groups = [*subscripts], list[tuple[int, ...]]()
        for group in tensor.packed:
            runs = [[subscripts[m] for m in group if subscripts[m] in c] for c in problem.chains]
            runs = sorted((run for run in runs if len(run) > 1), key=len)
            chained = [index for run in runs for index in run]
            apart = [subscripts[mode] for mode in group if subscripts[mode] not in chained]
            for mode, index in zip(group, apart + chained, strict=True):
                order[mode] = index
            groups += [tuple(sorted(map(order.index, run))) for run in runs]
        if not groups and access.name in problem.setting.never_expanded:
            return []
        packed = tuple(sorted(groups))
        # As much as setting one mode apart takes. More would be most of the way to expanding it.
        most = len(tensor.shape) * count_cells(tensor.stored_shape)
        if count_cells(stored_shape(tensor.shape, packed)) > most:
            return []
        if packed != tensor.packed:
            whole, indices = replace(access, subscripts=tuple(order)), [*map(str, order)]
            name = copy((access.name, packed), access.name, whole, indices, packed)
            changes[access] = replace(whole, name=name)
    for node in walk(problem.expr):
        if isinstance(node, Orderings):
            every_mode = (tuple(range(len(node.indices))),)
            name = copy(node, "orderings", node, node.indices, every_mode)
            changes[node] = Access(name, node.indices, node.dtype)
    rest = replace(problem, expr=rewrites.replace(problem.expr, changes))
    return [*copies.values(), rest] if copies else []
