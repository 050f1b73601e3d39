"""The check of a plan, which the tests run on every one that is made."""

from tcompiler.ir.expr import Reduce, walk
from tcompiler.planner.loop import Write
from tcompiler.planner.plan import Plan, nests_of, plans_of, read_by, written_by


def verify(plan: Plan) -> None:
    """Assert what the later stages rely on."""
    known = set(plan.operands)
    for step in plan.steps:
        assert known.issuperset(read_by(step)), step
        known.update(written_by(step))
        for inner in plans_of(step):
            verify(inner)
        for nest in nests_of(step):
            bound = [index for loop in nest.loops for index in loop.indices]
            assert len(bound) == len(set(bound)), nest
            outer = {index for loop in nest.outer for index in loop.indices}
            assert nest.body.free | nest.target.free <= outer, nest
            assert nest.write is not Write.STORE or outer == nest.target.free, nest
            assert set(nest.split.loops) <= set(nest.loops), nest
            for node in walk(nest.body):
                assert node.dtype is not None, node
                assert not isinstance(node, Reduce) or node.indices in nest.inner, node
    assert known.issuperset(plan.results.values())
