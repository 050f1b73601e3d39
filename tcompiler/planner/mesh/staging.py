"""A whole program as stages. Each inner reduction has a stage of its own."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import field

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.ir.absence import presence_clauses
from tcompiler.ir.expr import (
    Access,
    Apply,
    Cast,
    Const,
    Expr,
    Reduce,
    accesses,
    map_children,
    type_of,
    walk,
)
from tcompiler.ir.printing import show
from tcompiler.ir.promotion import Type
from tcompiler.ir.rewrites import apply, as_product, fresh_name, literal, multiply, stored
from tcompiler.planner.algebra import split_mixed_sums
from tcompiler.planner.assignments import Assignment, Typing
from tcompiler.planner.density import Densities
from tcompiler.planner.inlining import is_worth_inlining, needed, reads_of, written_out
from tcompiler.planner.mesh.stage import Stage
from tcompiler.planner.parts import Part
from tcompiler.planner.plan import CheckRange, Scalar
from tcompiler.planner.program import Request
from tcompiler.planner.splitting import first_product, split_part, split_scatter, trimmed
from tcompiler.planner.symmetries import require_symmetric, statement_symmetries
from tcompiler.planner.tensors import Tensor, written_name
from tcompiler.records import record, replace
from tcompiler.storage.formats import Format, Level
from tcompiler.storage.statistics import Statistics, count_cells

F32 = np.dtype(np.float32)
_MOST_FACTORS = 64


@record
class Result:
    """The tensor that holds a result, and the kind that the language gives it."""

    name: str
    shape: tuple[int, ...]
    sparse: bool
    is_flag: bool


@record
class Staged:
    """`numbers` is the arithmetic on Python numbers, which the host does first.

    `typed` is the program in the language's own types.
    """

    numbers: tuple[Scalar, ...]
    checks: tuple[CheckRange, ...]
    stages: tuple[Stage, ...]
    results: Mapping[str, Result]
    typed: tuple[Assignment, ...]


def stage_program(
    request: Request, operands: Mapping[str, Tensor | Type], factored: bool
) -> Staged:
    """A Python number is given as a sample of its type.

    If `factored`, each sum of a product's best order is a stage, however little work that saves.
    """
    typing = Typing(request.program, operands, request.results)
    work = typing.assignments()
    stored_as = {name: typing.stored[name] for name in request.results}
    work = needed(work, set(stored_as.values()))
    steps = {step.target.name: step for step in work if isinstance(step, Assignment)}
    numbers = [step for step in work if isinstance(step, Scalar)]
    tensors = {name: _listed(t) for name, t in operands.items() if isinstance(t, Tensor)}
    staging = _Staging(tensors, factored)
    for step in steps.values():
        _refuse_types(step)
        for part in filter(None, (step.initial, step)):
            numbers += [Scalar(access.name, value) for access, value in part.scalars.items()]
            staging.tensors.update({access.name: Tensor((), F32) for access in part.scalars})
    checks = tuple(_checks(list(steps.values()), operands, typing.shapes))
    if symmetric := [typing.stored[n] for n in request.symmetric if typing.stored.get(n) in steps]:
        symmetry = statement_symmetries(list(steps.values()), operands, {})
        for name in symmetric:
            require_symmetric(steps[name], symmetry.get(name, ()), request.program.source)

    uses = Counter(access.name for step in steps.values() for access in reads_of(step))
    inlined: dict[str, Assignment] = {}
    for name, step in steps.items():
        step = written_out(step, inlined)
        if step.initial and not isinstance(step.initial.expr, Const):
            terms, step = split_scatter(step, written_out(step.initial, inlined))
            staging.assign(terms)
        free = name not in stored_as.values() and not step.kept and step.target.is_plain
        if free and not step.initial and is_worth_inlining(step, uses[name], staging.tensors):
            inlined[name] = step
        else:
            staging.assign(step)
    results = {
        name: Result(to, steps[to].shape, steps[to].sparse, type_of(steps[to].expr).kind == "b")
        for name, to in stored_as.items()
    }
    return Staged(tuple(numbers), checks, tuple(staging.stages), results, tuple(steps.values()))


def _listed(tensor: Tensor) -> Tensor:
    """An operand as the host holds it: in C order, or as a list of all its coordinates."""
    if not tensor.format:
        return Tensor(tensor.shape, F32)
    format = Format((Level(tuple(range(len(tensor.shape)))),))
    return Tensor(tensor.shape, F32, format=format, statistics=tensor.statistics)


def _refuse_types(step: Assignment) -> None:
    name = written_name(step.target.name)
    for node in walk(step.expr):
        if type_of(node).kind == "c":
            raise InvalidType(
                f"{name} needs {type_of(node)}, and the mesh has no complex numbers; "
                "write the real and imaginary parts as statements of their own, or use the CPU"
            )
        if isinstance(node, Cast) and node.dtype.kind in "iu" and type_of(node.arg).kind == "f":
            raise InvalidType(f"{name} truncates to {node.dtype}, and the mesh computes in float32")
        if isinstance(node, Const) and float(np.finfo(F32).max) < abs(node.value) < math.inf:
            raise past_float32(f"the statement for {name}", abs(node.value))


def past_float32(name: str, largest: float) -> InvalidValue:
    limits = np.finfo(F32)
    return InvalidValue(
        f"{name} has a largest magnitude of {largest:.3g}, and the mesh computes in float32, "
        f"which holds {limits.smallest_normal:.3g} to {limits.max:.3g}; scale it first"
    )


def _checks(
    steps: list[Assignment],
    operands: Mapping[str, Tensor | Type],
    shapes: Mapping[str, tuple[int, ...]],
) -> Iterator[CheckRange]:
    found = dict.fromkeys(access for step in steps for access in (step.target, *reads_of(step)))
    for access in sorted(found, key=lambda access: access.depth):
        for mode, gather in enumerate(access.subscripts):
            if not isinstance(gather, Access):
                continue
            if not isinstance(tensor := operands.get(gather.name), Tensor):
                raise InvalidType(
                    f"on the mesh an index must be an operand, as the host resolves it, and "
                    f"{show(gather)} is computed; compute it first, and pass it in"
                )
            if tensor.format or tensor.packed:
                raise InvalidType(f"{gather.name} is used as an index, so it must be dense")
            yield CheckRange(gather, written_name(access.name), mode, shapes[access.name][mode])


def _in_float32(expr: Expr) -> Expr:
    """Without conversions. A flag is zero or one."""
    if isinstance(expr, Access | Const):
        return replace(expr, dtype=F32)
    plain = map_children(expr, _in_float32)
    if isinstance(plain, Cast):
        plain = plain.arg
    elif isinstance(plain, Apply):
        plain = Apply(plain.op, plain.args, F32)
        match expr:
            case Apply("div", (_, Cast(arg))) if type_of(arg).kind == "i":
                # An integer zero has no sign to give an infinity.
                unsigned = apply("add", plain.args[1], literal(0, F32))
                plain = Apply("div", (plain.args[0], unsigned), F32)
    adds = isinstance(expr, Apply | Reduce) and expr.op in ("add", "sum")
    if type_of(expr).kind == "b" and (adds or isinstance(expr, Cast)):
        return apply("ne", plain, literal(0, F32))
    return plain


@record(frozen=False)
class _Staging:
    tensors: dict[str, Tensor]
    factored: bool
    stages: list[Stage] = field(default_factory=list)

    def assign(self, step: Assignment) -> None:
        self._add(replace(step, expr=split_mixed_sums(_in_float32(step.expr), self.tensors)))

    def _add(self, step: Assignment) -> None:
        step = trimmed(step)
        while part := self._first_product(step):
            step = self._after(step, part)
        while inner := next(self._inner_reductions(step), None):
            step = self._after(step, inner)
        fold, summed, body = self._outermost(step)
        if step.target.children and fold is None:
            fold = "sum"
        tensors = {access.name: self.tensors[access.name] for access in accesses(body)}
        stage = Stage(
            step.target,
            step.shape,
            fold,
            summed,
            body,
            step.extents,
            tensors,
            step.sparse,
            filled=step.initial is not None,
        )
        self.stages.append(stage)
        self.tensors[step.target.name] = self._result(stage, step)

    def _first_product(self, step: Assignment) -> Part | None:
        if not (isinstance(step.expr, Reduce) and step.expr.op == "sum"):
            return None
        return first_product(step, self.tensors, _MOST_FACTORS, self.factored)

    def _after(self, step: Assignment, part: Part) -> Assignment:
        """What is left once `part` has stages of its own."""
        first, rest = split_part(step, part, fresh_name("T'", self.tensors))
        self.tensors[first.target.name] = Tensor(first.shape, F32)
        self._add(first)
        return rest

    def _outermost(self, step: Assignment) -> tuple[str | None, tuple[str, ...], Expr]:
        """The reduction that the stage itself does, its indices, and what it reduces."""
        expr = step.expr
        if not isinstance(expr, Reduce) or not (expr.op == "sum" or step.target.is_plain):
            return None, (), expr
        is_empty = not all(step.extents[index] for index in expr.indices)
        if expr.op == "prod" and is_empty:
            return None, (), literal(1, F32)
        # An empty sum is zero whatever its terms are, so no factor may move into it.
        if expr.op != "sum" or not (is_empty or all(step.extents.values())):
            return expr.op, expr.indices, expr.body
        product = as_product(expr)
        return "sum", product.indices, multiply(product.factors, F32)

    def _inner_reductions(self, step: Assignment) -> Iterator[Part]:
        """Each is computed only where the sparse operands that annihilate the whole body are."""
        _, _, body = self._outermost(step)
        masks = [a for a in _annihilators(body) if self.tensors[a.name].varying_modes]
        for node in walk(body):
            if isinstance(node, Reduce):
                masked = node.body
                # A mask would make a reduction of no terms absent, where it is zero.
                if all(step.extents[index] for index in node.indices):
                    for mask in dict.fromkeys(mask for mask in masks if mask.free <= node.free):
                        masked = apply("mul", stored(mask, F32), masked)
                yield Part(Reduce(node.op, node.indices, masked), node)

    def _result(self, stage: Stage, step: Assignment) -> Tensor:
        if not (modes := stage.result_modes):
            return Tensor(stage.shape, F32, mask=modes)
        block = (
            Level((mode,), dense=True) for mode in range(len(stage.shape)) if mode not in modes
        )
        densities = Densities(self.tensors, step.extents)
        entries = densities.cells(step.target.free) * densities.of(step.expr).density
        statistics = Statistics(stage.shape, min(entries, count_cells(stage.shape)))
        return Tensor(
            stage.shape, F32, format=Format((Level(modes), *block)), statistics=statistics
        )


def _annihilators(expr: Expr) -> Iterator[Access]:
    """The accesses outside reductions whose absence makes `expr` absent."""
    if isinstance(expr, Access):
        yield expr
    elif isinstance(expr, Apply):
        clauses = presence_clauses(expr)
        for place, arg in enumerate(expr.args):
            if all(place in clause for clause in clauses):
                yield from _annihilators(arg)
