"""The value of a program's last statement as the planner rewrote it, without compiling anything.

Compiling takes a thousand times as long, so this lets a property test try far more rewrites.
"""

import contextlib
from unittest import mock

import numpy as np

import tcompiler as tc
from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import Access, Cast, Const, Reduce
from tcompiler.ir.numbers import evaluate_number
from tcompiler.ir.operators import OPERATORS
from tcompiler.planner.distribution import Distribution
from tcompiler.planner.plan import Scalar
from tcompiler.planner.steps import Steps


class _Rewritten(Exception):
    pass


def rewritten_value(source, operands):
    """Values and presence, for one statement whose subscripts are all indices."""
    found = {}

    def capture(steps, problem):
        numbers = (step for step in steps.steps if isinstance(step, Scalar))
        found.update({step.name: evaluate_number(step.expr, operands, {}) for step in numbers})
        found[None] = problem
        raise _Rewritten

    with (
        mock.patch.object(Steps, "compute", capture),
        mock.patch.object(Distribution, "first_part", return_value=None),
        contextlib.suppress(_Rewritten),
    ):
        tc.compile(source).plan(operands)
    problem = found[None]
    with np.errstate(all="ignore"):
        axes = problem.destination.target.subscripts
        return _value(problem.expr, axes, problem.extents, operands | found)


def _value(expr, axes, extents, operands):
    shape = [extents[axis] for axis in axes]
    data, present = _node(expr, axes, extents, operands)
    data = np.broadcast_to(np.asarray(data).astype(expr.dtype), shape)
    return np.where(present, data, data.dtype.type(0)), np.broadcast_to(present, shape)


def _node(expr, axes, extents, operands):
    if isinstance(expr, Const):
        return expr.value, True
    if isinstance(expr, Access):
        grids = np.indices([extents[axis] for axis in axes])
        cells, tensor = tuple(grids[axes.index(s)] for s in expr.subscripts), operands[expr.name]
        if not isinstance(tensor, tc.SparseTensor):
            return np.asarray(tensor, expr.dtype)[cells], True
        stored = np.zeros(tensor.shape, bool)
        stored[tensor.coords] = True
        return tensor.to_dense()[cells], stored[cells]
    if isinstance(expr, Cast):
        return _value(expr.arg, axes, extents, operands)
    if isinstance(expr, Reduce):
        return _reduction(expr, axes, extents, operands)
    data, flags = zip(*(_value(arg, axes, extents, operands) for arg in expr.args), strict=True)
    ways = [np.all([flags[0] | True, *(flags[n] for n in c)], 0) for c in presence_clauses(expr)]
    return OPERATORS[expr.op].numpy(*data), np.any(ways, 0)


def _reduction(expr, axes, extents, operands):
    kept = [axis for axis in axes if axis in expr.free]
    data, present = _value(expr.body, (*kept, *expr.indices), extents, operands)
    name, along = expr.op.removesuffix("_stored"), tuple(range(len(kept), data.ndim))
    if name != expr.op:
        neutral = 1 if name == "prod" else np.sort(data, None)[0 if name == "max" else -1]
        if name == "min" and data.dtype.kind == "f":
            neutral = np.inf
        data = np.where(present, data, data.dtype.type(neutral))
    present = present.all(along) if expr.op == "prod" else present.any(along)
    shape = [extents[axis] if axis in kept else 1 for axis in axes]
    return np.reshape(getattr(np, name)(data, along), shape), np.reshape(present, shape)
