"""The operands that a result may be computed straight over, with no copy between."""

from collections.abc import Sequence

from tcompiler.ir.expr import accesses
from tcompiler.planner.plan import (
    Convert,
    Fused,
    Native,
    Nest,
    Plan,
    Step,
    nests_of,
    read_by,
    written_by,
)
from tcompiler.planner.strips import same_strip


def may_overwrite(plan: Plan, result: str, operand: str) -> bool:
    """Whether each element of `operand` is last read before its place in `result` is written.

    The two must be laid out alike.
    """
    place = next(n for n, step in enumerate(plan.steps) if result in written_by(step))
    step, later = plan.steps[place], plan.steps[place + 1 :]
    # A sparse result that outgrows its estimate has the call start again.
    if not all(isinstance(s, Native) and not nests_of(s)[0].write.lists for s in (step, *later)):
        return False
    names = _with_copies(operand, plan.steps[:place])
    nests = nests_of(step)
    turn = [nest.target.name for nest in nests].index(result)
    writer, target = nests[turn], nests[turn].target
    if any(names.intersection(read_by(other)) for other in (*nests[turn + 1 :], *later)):
        return False
    shares_rows = writer.split.threads > 1 and writer.split.owned < len(writer.split.loops)
    if not writer.fills_result or writer.contraction or shares_rows:
        return False
    runs = step.runs if isinstance(step, Fused) else [nests]
    same_loops = next(run for run in runs if writer in run)
    return all(
        access.subscripts == target.subscripts
        if nest in same_loops
        else same_strip(writer, target, nest, access)
        for nest in nests[: turn + 1]
        for access in accesses(nest.body) + accesses(nest.target)[1:]
        if access.name in names
    )


def _with_copies(operand: str, steps: Sequence[Step]) -> set[str]:
    """A copy that turns out to be needless is the operand itself."""
    names = {operand}
    for step in steps:
        copies = isinstance(step, Convert) or (isinstance(step, Nest) and step.packs)
        if copies and names.intersection(read_by(step)):
            names.update(written_by(step))
    return names
