"""A whole program as stages: what is written into its readers, and what is computed first."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import field

from tcompiler.errors import InvalidType
from tcompiler.ir.checks import operands_of
from tcompiler.ir.expr import Access, Const, Expr, accesses, type_of
from tcompiler.ir.promotion import Type
from tcompiler.ir.rewrites import as_product, fresh_name, is_product, reduces
from tcompiler.ir.symmetry import Groups
from tcompiler.planner.assignments import Assignment, Typing
from tcompiler.planner.density import FULL, Pattern
from tcompiler.planner.inlining import is_worth_inlining, needed, reads_of, written_out
from tcompiler.planner.parts import Part, stored_size, suits_sparse
from tcompiler.planner.plan import Scalar, read_by
from tcompiler.planner.program import Request, require_packed
from tcompiler.planner.ranks.choice import Parts
from tcompiler.planner.ranks.stages import Held, Schedule, Stage
from tcompiler.planner.ranks.staging import Staging, repeated_work
from tcompiler.planner.splitting import first_product, split_part, split_scatter
from tcompiler.planner.symmetries import require_symmetric, statement_symmetries
from tcompiler.planner.tensors import Tensor, absence_of
from tcompiler.planner.workload import Workload
from tcompiler.records import record, replace
from tcompiler.storage.formats import coo
from tcompiler.storage.statistics import Statistics, count_cells

# In words sent: computing a term, and the waits of one more stage.
_TERM, _STAGE = 0.05, 50_000


def schedule_program(
    request: Request, operands: Mapping[str, Held | Type], ranks: int, given: Parts | None
) -> Schedule:
    """The stages for these operands. A Python number is given as a sample of its type."""
    held = {name: found for name, found in operands.items() if isinstance(found, Held)}
    kinds = {
        name: _with_format(name, found.tensor, request) if isinstance(found, Held) else found
        for name, found in operands.items()
    }
    typing = Typing(request.program, kinds, request.results, dict(request.aliases))
    work = typing.assignments()
    results = {name: typing.stored[name] for name in request.results}
    work = needed(work, set(results.values()))
    steps = [step for step in work if isinstance(step, Assignment)]
    formats = {to: request.formats[n] for n, to in typing.stored.items() if n in request.formats}
    symmetry = statement_symmetries(steps, kinds, formats)
    symmetric = {typing.stored[name] for name in request.symmetric if name in typing.stored}
    reads = [access for step in steps for access in reads_of(step)]
    uses, targets = Counter(access.name for access in reads), [step.target for step in steps]
    indexing = {gather.name for access in reads + targets for gather in accesses(access)[1:]}

    typed = {name: kind for name, kind in kinds.items() if isinstance(kind, Tensor)}
    planner, inlined = _Planner(ranks, given, typed, dict(held)), dict[str, Assignment]()
    for step in steps:
        planner.declare(step)
        name, step = step.target.name, written_out(step, inlined)
        if name in symmetric:
            require_symmetric(step, groups := symmetry.get(name, ()), request.program.source)
            step = replace(step, sparse=False)
            if uses[name] and absence_of(step.expr, planner.typed):
                # Only an ordinary tensor keeps its absence from one stage to the next.
                planner.add(step, masked=True)
                step = replace(step, target=replace(step.target, name=f"{name}*"))
                results = {n: f"{name}*" if to == name else to for n, to in results.items()}
            planner.add(step, packed=groups)
        elif name in formats or name in indexing or name in results.values() or step.kept:
            sparse = formats[name] is not None if name in formats else step.sparse
            step = replace(step, sparse=sparse and name not in indexing and not step.initial)
            planner.add(step, masked=uses[name] > 0, inlined=inlined)
        elif step.target.is_plain and is_worth_inlining(step, uses[name], planner.typed):
            inlined[name] = step
        else:
            planner.add(planner.as_temporary(step), masked=True, inlined=inlined)
    numbers = [name for name in operands if name not in held]
    scalars = [step for step in work if isinstance(step, Scalar)]
    stages = tuple(
        _completed(stage, request, scalars, planner.scalars, numbers) for stage in planner.stages
    )
    places = {name: planner.held.get(name) for name in operands}
    return Schedule(ranks, places, stages, results)


def _with_format(name: str, tensor: Tensor, request: Request) -> Tensor:
    """An operand as the language sees it: a dense one that is given a sparse format is sparse."""
    if name in request.symmetric:
        require_packed(name, tensor)
    if tensor.format or not (format := request.formats.get(name)):
        return tensor
    statistics = Statistics(tensor.shape, count_cells(tensor.shape))
    return Tensor(tensor.shape, tensor.dtype, format=coo(format.order), statistics=statistics)


def _completed(
    stage: Stage,
    request: Request,
    scalars: list[Scalar],
    casts: Mapping[Access, Expr],
    numbers: list[str],
) -> Stage:
    """With the Python numbers that it reads, and the formats that its operands are to have."""
    casts = {access: casts[access] for access in reads_of(stage.step) if access in casts}
    wanted, own = {a.name for value in casts.values() for a in accesses(value)}, list[Scalar]()
    for scalar in reversed(scalars):
        if scalar.name in wanted:
            wanted.update(read_by(scalar))
            own.insert(0, scalar)
    formats = {
        name: request.formats[read.source]
        for name, read in stage.reads.items()
        if read.source in request.formats and read.source in operands_of(request.program)
    }
    step, given = replace(stage.step, scalars=casts), tuple(n for n in numbers if n in wanted)
    return replace(stage, step=step, scalars=tuple(own), numbers=given, formats=formats)


@record(frozen=False)
class _Planner:
    ranks: int
    given: Parts | None
    typed: dict[str, Tensor]
    held: dict[str, Held]
    stages: list[Stage] = field(default_factory=list)
    scalars: dict[Access, Expr] = field(default_factory=dict)
    cost: float = 0.0

    def declare(self, step: Assignment) -> None:
        for part in filter(None, (step.initial, step)):
            self.scalars.update(part.scalars)
            self.typed.update({s.name: Tensor((), type_of(s)) for s in part.scalars})
            for access in (part.target, *reads_of(part)):
                for gather in accesses(access)[1:]:
                    if (tensor := self.typed.get(gather.name)) and (tensor.format or tensor.packed):
                        raise InvalidType(f"{gather.name} is used as an index, so it must be dense")

    def as_temporary(self, step: Assignment) -> Assignment:
        """With the kind that suits a result which only later stages read."""
        if not step.target.is_plain:
            return step
        absence = absence_of(step.expr, self.typed)
        varying = [step.shape[mode] for mode in absence.modes_of(step.target)] if absence else []
        return replace(step, sparse=suits_sparse(varying, stored_size(step.expr, self.typed)))

    def add(
        self,
        step: Assignment,
        *,
        masked: bool = False,
        packed: Groups = (),
        inlined: Mapping[str, Assignment] | None = None,
    ) -> None:
        """The stages of an assignment, after those of the parts that go first."""
        if step.initial and not isinstance(step.initial.expr, Const):
            step = self._after_scatter(step, written_out(step.initial, inlined or {}))
        while all(step.extents.values()) and (part := next(self._reductions(step), None)):
            step = self._after(step, Part(part, part))
        staging = Staging(step, self.typed, self.held, self.ranks, self.given, masked, packed)
        stage, cost = staging.stage()
        if not packed and (first := first_product(step, self.typed)):
            cost += _TERM * repeated_work(stage, step, self.typed)
            rival = _Planner(self.ranks, self.given, dict(self.typed), dict(self.held))
            rival.add(rival._after(step, first), masked=masked)
            if rival.cost < cost + _STAGE:
                self.typed, self.held = rival.typed, rival.held
                self.stages += rival.stages
                self.cost += rival.cost
                return
        elif is_product(step.expr) and len(as_product(step.expr).factors) <= 2:
            cost += _TERM * repeated_work(stage, step, self.typed)
        self.stages.append(stage)
        self.cost += cost + _STAGE
        for read in (*stage.reads.values(), stage.result):
            self.held[read.source] = read.held
        self.typed[step.target.name] = stage.result.held.tensor

    def _after_scatter(self, step: Assignment, initial: Assignment) -> Assignment:
        """What is left of `+=` through a gather, once its terms are added up in zeros."""
        terms, rest = split_scatter(step, initial)
        self.add(terms)
        return rest

    def _after(self, step: Assignment, part: Part) -> Assignment:
        """What is left once `part` has stages of its own."""
        first, rest = split_part(step, part, fresh_name("T'", self.typed))
        self.typed[first.target.name] = Tensor(first.shape, type_of(first.target))
        self.add(self.as_temporary(first), masked=True)
        return rest

    def _reductions(self, step: Assignment) -> Iterator[Expr]:
        """Those within an expression that no grid could cut there, and that are small to store."""
        load = Workload(self.typed, step.extents)
        room = load.entries(step.expr) if step.sparse else count_cells(step.shape)

        def within(expr: Expr, mask: Pattern) -> Iterator[Expr]:
            for part, wanted in load.masked_operands(expr, mask):
                small = load.entries(part) <= max(room, stored_size(part, self.typed))
                if reduces(part) and small and load.work(part) <= 2 * load.work(part, wanted):
                    yield part
                else:
                    yield from within(part, wanted)

        return within(step.expr, FULL)
