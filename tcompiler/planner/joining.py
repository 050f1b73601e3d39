"""One index in place of several that run through every tensor's memory end to end.

An array of points or of pixels has a last mode too short to fill a vector register.
"""

import math

from tcompiler.ir.expr import Reduce, type_of, walk
from tcompiler.planner.dense.forms import forms
from tcompiler.planner.dense.strides import steps_of
from tcompiler.planner.problem import Problem
from tcompiler.records import replace

_SHORT, _FEW_CELLS = 64, 4096


def joined(problem: Problem) -> Problem | None:
    """`problem` with a short contiguous index running on through those outside it, if it can.

    Its operands must then be read in place, as a copy could have gaps between its rows.
    """
    destination, extents = problem.destination, dict(problem.extents)
    if destination.sparse or destination.continues or destination.packed or problem.packed:
        return None
    if problem.can_be_absent or problem.folds or math.prod(extents.values()) < _FEW_CELLS:
        return None
    if not destination.target.is_plain or any(access.children for access in problem.accesses):
        return None
    steps = [steps_of(access, problem.tensor(access)) for access in problem.accesses]
    steps.append(steps_of(destination.target, destination.dense(type_of(problem.expr))))
    binders = [node.indices for node in walk(problem.expr) if isinstance(node, Reduce)]

    def continues(outer: str, inner: str) -> bool:
        together = all((outer in bound) == (inner in bound) for bound in binders)
        return together and all(s.get(outer, 0) == s.get(inner, 0) * extents[inner] for s in steps)

    flat: set[str] = set()
    for inner in [index for index in extents if any(s.get(index) == 1 for s in steps)]:
        while 1 < extents[inner] < _SHORT and (
            outer := next((i for i in problem.owners if extents[i] > 1 and continues(i, inner)), "")
        ):
            extents[inner], extents[outer] = extents[inner] * extents[outer], 1
            flat |= {inner, outer}
    if not flat or next(forms(problem), None):
        return None
    return replace(problem, extents=extents, flat=frozenset(flat))
