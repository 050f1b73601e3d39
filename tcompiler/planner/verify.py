"""The check of a plan, which the tests run on every one that is made."""

from tcompiler.ir.expr import Reduce, walk
from tcompiler.planner.plan import Nest, Plan, Write, plans_of, read_by, written_by


def verify(plan: Plan) -> None:
    """Assert what the later stages rely on."""
    known = set(plan.operands)
    for step in plan.steps:
        assert known.issuperset(read_by(step)), step
        known.add(written_by(step) or "")
        for inner in plans_of(step):
            verify(inner)
        if isinstance(step, Nest):
            bound = [index for loop in step.loops for index in loop.indices]
            assert len(bound) == len(set(bound)), step
            outer = {index for loop in step.outer for index in loop.indices}
            assert step.body.free | step.target.free <= outer, step
            assert step.write is not Write.STORE or outer == step.target.free, step
            assert set(step.split.loops) <= set(step.loops), step
            for node in walk(step.body):
                assert node.dtype is not None, node
                assert not isinstance(node, Reduce) or node.indices in step.inner, node
    assert known.issuperset(plan.results.values())
