"""The title of each step, in plans and in profiles."""

from tcompiler.errors import counted
from tcompiler.ir.expr import Access
from tcompiler.ir.printing import show
from tcompiler.planner.plan import (
    Blocked,
    CheckRange,
    Convert,
    Fused,
    Mirror,
    Plan,
    Scalar,
    Sliced,
    Step,
)


def title(step: Step, plan: Plan) -> str:
    match step:
        case Scalar():
            return f"Compute the number {step.name}"
        case CheckRange():
            return f"Check that {show(step.entries)} lies within mode {step.mode} of {step.user}"
        case Convert():
            format = plan.tensors[step.name].format or "dense"
            return f"Convert {step.source} to {format}, as {step.name}"
        case Mirror():
            return f"Expand the unique entries in {step.source} to all of {step.name}"
        case Blocked():
            return f"Compute {step.result.source} block by block"
        case Sliced():
            slices = -(-step.extent // step.width)
            return f"Compute {step.result.source} in {counted(slices, 'slice')} of {step.index}"
        case Fused():
            return f"Compute {', '.join(nest.target.name for nest in step.nests)} in one pass"
    if step.packs:
        return f"Copy {step.reads[0]} into aligned rows, as {step.target.name}"
    body, groups = step.body, plan.tensors[step.target.name].packed
    if isinstance(body, Access) and plan.tensors[body.name].packed not in ((), groups):
        return f"{'Unfold' if groups else 'Expand'} {body.name}, as {step.target.name}"
    return f"Compute {step.target.name}"
