"""What index operands need: stages for sparse tensors, and early requests for dense rows."""

from tcompiler.ir import rewrites
from tcompiler.ir.expr import Access, accesses
from tcompiler.ir.rewrites import fresh_name
from tcompiler.planner import traffic
from tcompiler.planner.plan import Nest
from tcompiler.planner.problem import Destination, Problem, Setting
from tcompiler.records import replace
from tcompiler.storage.statistics import count_cells

# Looking up this many cells for each entry is no slower than listing and sorting the entries.
_LOOKUPS_AN_ENTRY = 4


def far_gathers(nest: Nest, setting: Setting) -> tuple[Access, ...]:
    """The gathers and scatters of dense tensors that outgrow the second-level cache."""
    room = traffic.usable_caches(setting.machine.processor)[1]
    return tuple(
        access
        for access in dict.fromkeys([nest.target, *accesses(nest.body)])
        # A gather within a gather would be a load, which must not run ahead of its task.
        if access.depth == 2 and not nest.contraction
        if not any(
            setting.tensors[a.name].format or setting.tensors[a.name].packed
            for a in accesses(access)
        )
        if traffic.tensor_bytes(setting.tensors[access.name]) > room
    )


def staged_gather(problem: Problem) -> tuple[Problem, Problem] | None:
    """For `A[I[s],I[t]]`, the problem of gathering along one mode first, and what is then left.

    A loop over a gather takes every one of its indices' values, so two would take every pair.
    """
    for access in problem.sparse:
        gathers, statistics = access.children, problem.tensor(access).statistics
        assert statistics is not None
        spanned = frozenset().union(*(gather.free for gather in gathers))
        lookups = count_cells(problem.extents[index] for index in spanned)
        separate = not any(gather.free == spanned for gather in gathers)
        if (
            gathers
            and separate
            and not problem.setting.byte_price
            and lookups > _LOOKUPS_AN_ENTRY * statistics.entries
        ):
            return _along_first(problem, access)
    return None


def _along_first(problem: Problem, access: Access) -> tuple[Problem, Problem]:
    gather, shape = next(g for g in access.children if g.free), problem.tensor(access).shape
    extents = {index: problem.extents[index] for index in sorted(gather.free)}
    read, later = list(access.subscripts), list[str | int | Access](extents)
    for mode, subscript in enumerate(access.subscripts):
        if subscript != gather:
            read[mode] = index = fresh_name("m", [*extents, *problem.extents])
            extents[index] = shape[mode]
            later.append(subscript)
    reserved = problem.reserved | {problem.destination.target.name}
    name = fresh_name("T'", [*problem.setting.tensors, *reserved])
    target = Access(name, tuple(extents), access.dtype)
    destination = Destination(target, tuple(extents.values()), sparse=True, masked=True)
    first = Problem(
        problem.setting, destination, replace(access, subscripts=tuple(read)), extents, reserved
    )
    rest = rewrites.replace(problem.expr, {access: replace(target, subscripts=tuple(later))})
    return first, replace(problem, expr=rest)
