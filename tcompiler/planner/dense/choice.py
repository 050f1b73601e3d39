"""The cheapest mapping of a dense contraction, as a nest."""

import math
from collections.abc import Iterator

from tcompiler.ir.expr import type_of
from tcompiler.native import blas
from tcompiler.planner import traffic
from tcompiler.planner.compiling import share_of_compiling
from tcompiler.planner.cost import STEP_START, Priced
from tcompiler.planner.dense.candidate import Candidate, fused_steps, shared_out
from tcompiler.planner.dense.forms import forms
from tcompiler.planner.dense.gemms import gemms
from tcompiler.planner.dense.mapping import Blas
from tcompiler.planner.dense.strides import size
from tcompiler.planner.dense.tiles import tilings
from tcompiler.planner.loop import Loop, Write
from tcompiler.planner.nest import Draft
from tcompiler.planner.packing import can_copy
from tcompiler.planner.plan import Cost, Nest
from tcompiler.planner.problem import Choice, Problem
from tcompiler.records import replace

# With fewer multiply-adds, tiles save microseconds and take seconds longer to compile.
_FEWEST_CELLS = 30_000
# BLAS takes a tenth of the time to compile, and so wins a near tie.
_LEAD_OF_BLAS = 0.96


def candidates(problem: Problem) -> Iterator[Candidate]:
    is_small = size(problem.owners, problem.extents) < _FEWEST_CELLS
    # Calls of BLAS compile soonest, and one kernel serves every shape.
    if is_small and problem.setting.lifetime is None:
        return
    for form in forms(problem):
        yield from () if is_small else tilings(form)
        yield from (c for c in gemms(form) if all(can_copy(problem, a) for a in c.copies))


def best_mapping(problem: Problem) -> Priced | None:
    ranked = sorted(map(shared_out, candidates(problem)), key=_total)
    # The library is looked for only once it is wanted.
    usable = (c for c in ranked if not isinstance(c.product.method, Blas) or _has_blas(problem))
    return next(map(_as_nest, usable), None)


def least_price(problem: Problem) -> float:
    """No mapping is cheaper than its multiply-adds at the peak rate; infinite if there is none."""
    if (form := next(forms(problem), None)) is None:
        return math.inf
    peak = fused_steps(form, form.size(tuple(problem.owners))) / problem.setting.machine.threads
    return _total(Candidate(form, form.product, peak * _LEAD_OF_BLAS, ()))


def _has_blas(problem: Problem) -> bool:
    known = problem.setting.machine.blas
    return bool(blas.library()) if known is None else known


def _scratch(candidate: Candidate) -> float:
    split, result = candidate.split, candidate.form.result
    private = (split.threads - 1) * traffic.tensor_bytes(result) * (not split.owned)
    return split.threads * candidate.scratch_bytes + private


def _total(candidate: Candidate) -> float:
    problem = candidate.form.problem
    copies = sum(traffic.tensor_bytes(problem.tensor(access)) for access in candidate.copies)
    memory = (_scratch(candidate) + copies) * problem.setting.byte_price
    lead = _LEAD_OF_BLAS if isinstance(candidate.product.method, Blas) else 1
    compiling = share_of_compiling(problem, candidate.product.method)
    return (STEP_START + candidate.nanoseconds * lead) * 1e-9 + memory + compiling


def _as_nest(candidate: Candidate) -> Priced:
    form, product, problem = candidate.form, candidate.product, candidate.form.problem
    cut = {loop.indices: loop for loop in candidate.split.loops}
    groups = (product.batch, product.rows, product.columns, product.depth)
    *outer, depth = (cut.get(g) or Loop(g, trips=form.size(g)) for g in groups if g)
    nest = Nest(
        problem.destination.target,
        form.body(product),
        tuple(outer),
        {product.depth: depth},
        problem.extents,
        Write.STORE,
        candidate.split,
        contraction=product,
        flat=problem.flat,
    )
    flops = form.size(sum(groups, ())) * (8 if type_of(form.whole).kind == "c" else 2)
    seconds = (STEP_START + candidate.nanoseconds) * 1e-9
    cost = Cost(seconds, flops, _scratch(candidate), traffic=candidate.traffic)
    draft = Draft(problem, Choice(()), replace(nest, cost=cost), {}, form.result)
    return Priced(draft, {}, cost, _total(candidate), candidate.copies)
