"""Planning a whole program: which statements are stored, in what formats and memory."""

from collections import ChainMap, Counter
from collections.abc import Collection, Mapping
from dataclasses import field

from tcompiler.collecting import without_collecting
from tcompiler.errors import InvalidType
from tcompiler.ir.canonical import Key
from tcompiler.ir.expr import Access, Expr, Program, accesses, type_of
from tcompiler.ir.promotion import Type
from tcompiler.ir.rewrites import (
    apply,
    literal,
    rename_tensors,
    with_new_indices,
)
from tcompiler.ir.symmetry import Groups
from tcompiler.planner import algebra, sharing
from tcompiler.planner.assignments import Assignment, Typing
from tcompiler.planner.axes import stored_shape
from tcompiler.planner.centring import Centring
from tcompiler.planner.distribution import Distribution, may_gain
from tcompiler.planner.fitting import plan_within
from tcompiler.planner.inlining import is_worth_inlining, needed, reads_of, written_out
from tcompiler.planner.parts import separate, stored_cells, temporary
from tcompiler.planner.plan import (
    CheckRange,
    Computed,
    Costed,
    Machine,
    Plan,
    Scalar,
    Step,
    read_by,
    written_by,
)
from tcompiler.planner.problem import Destination, Problem, Setting
from tcompiler.planner.rows import is_streamed
from tcompiler.planner.steps import Steps
from tcompiler.planner.strips import fuse
from tcompiler.planner.sums import Sums
from tcompiler.planner.symmetries import (
    in_words,
    require_symmetric,
    rows_of_moments,
    statement_symmetries,
)
from tcompiler.planner.tensors import Tensor, absence_of, written_name
from tcompiler.planner.workload import Workload
from tcompiler.records import record, replace
from tcompiler.storage.formats import Format, csf
from tcompiler.storage.statistics import count_cells

# A plan that is not for a first call is kept, and is worth this many calls' planning.
_PLAN_REUSES = 2000
_FEW_CELLS = 1 << 16
_LONGEST_SWEEP = 1e11
_NESTS_PRICED_A_STEP = 25
_MOST_TRIALS = 8
_SHARING_MARGIN = 0.98
_DISTRIBUTED = (
    "In {}, reductions are distributed: products are multiplied out and absent entries are "
    "counted, so that the whole shape is never visited. Floating-point sums are done in double "
    "precision, and a sum of squares is kept non-negative."
)
_CENTRED = (
    "In {}, a central moment is multiplied out into sums over stored entries, in double precision. "
    "A column that is nearly full, and far from zero, can cost as many digits as the number of "
    "rows has, beside the largest entries of the result."
)
_ASKED = "formats asks for it"


@record
class Request:
    """A program with its options. In `formats`, None is dense; `symmetric` has the rest.

    `aliases` gives, for an operand that is the very tensor that another is, the other's name.
    """

    program: Program
    results: tuple[str, ...]
    formats: Mapping[str, Format | None]
    memory_limit: int | None = None
    symmetric: frozenset[str] = frozenset()
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Of the dense results that are not to be in C order, in elements.
    strides: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    lifetime: int | None = None
    # In place of the program's statements: one rank's part of a stage, which is typed already.
    typed: tuple[Assignment | Scalar, ...] = ()
    # Its result keeps its absence, and has this symmetry though its expression may not show it.
    masked: bool = False
    symmetry: Groups = ()


@without_collecting()
def plan_program(request: Request, operands: Mapping[str, Tensor | Type], machine: Machine) -> Plan:
    """The plan for these operands. A Python number is given as a sample of its type."""
    tensors = {name: t for name, t in operands.items() if isinstance(t, Tensor)}
    calls = 1 if any(t.format and t.calls == 1 for t in tensors.values()) else _PLAN_REUSES
    packed = frozenset(name for name, tensor in tensors.items() if tensor.packed)
    return plan_within(
        Setting(machine, tensors, calls=calls, never_expanded=packed, lifetime=request.lifetime),
        lambda setting: _best_plan(request, operands, setting),
        len(request.program.statements),
    )


def _best_plan(request: Request, operands: Mapping[str, Tensor | Type], setting: Setting) -> Plan:
    """The program is planned again for each repeated part, which is shared if that is quicker."""

    def planner(shared: frozenset[Key]) -> _Planner:
        return _Planner(request, operands, replace(setting, tensors=dict(setting.tensors)), shared)

    shared = frozenset[Key]()
    first = planner(shared)
    best, effort = first.plan(), _NESTS_PRICED_A_STEP * len(first.steps.steps)
    if setting.byte_price or setting.budget is not None or not first.problems:
        return best
    if not first.problems[0].repays(best.shared_seconds, effort):
        return best
    for trials, keys in enumerate(sharing.proposals(first.problems)[:_MOST_TRIALS], start=1):
        if not first.problems[0].repays(best.shared_seconds, effort * trials):
            break
        rival = planner(shared | keys).plan()
        if rival.shared_seconds < best.shared_seconds * _SHARING_MARGIN:
            best, shared = rival, shared | keys
    return best


class _Planner:
    def __init__(
        self,
        request: Request,
        operands: Mapping[str, Tensor | Type],
        setting: Setting,
        shared: frozenset[Key],
    ) -> None:
        self.request, self.operands, self.setting = request, operands, setting
        self.tensors = setting.tensors
        self.steps = Steps(setting)
        # Tensors that are read under another name, in the format that the user chose.
        self.aliases: dict[str, str] = {}
        self.formats: dict[str, Format | None] = {}
        self.strides: dict[str, tuple[int, ...]] = {}
        self.inlined: dict[str, Assignment] = {}
        self.shared = sharing.Shared(shared, self.steps.compute)
        self.problems: list[Problem] = []
        self.checked: set[tuple[Access, int]] = set()
        self.notes: dict[str, None] = {}
        # Each statement's symmetry, and those that are to be stored as symmetric.
        self.symmetry: dict[str, Groups] = {}
        self.symmetric: set[str] = set()

    def plan(self) -> Plan:
        request = self.request
        given = {name: self.operand(name) for name in self.operands}
        typing = Typing(request.program, given, request.results, dict(request.aliases))
        work = typing.adopted(request.typed) if request.typed else typing.assignments()
        results = {name: typing.stored[name] for name in request.results}
        formats = self.formats = {
            stored: request.formats[name]
            for name, stored in typing.stored.items()
            if name in request.formats
        }
        self.strides = {results[name]: strides for name, strides in request.strides.items()}
        work = needed(work, set(results.values()))
        assignments = [step for step in work if isinstance(step, Assignment)]
        self.find_symmetry(typing, assignments)
        read = [access for step in assignments for access in reads_of(step)]
        uses = Counter([*(access.name for access in read), *request.results * request.masked])
        targets = [step.target for step in assignments]
        indexing = {gather.name for access in read + targets for gather in accesses(access)[1:]}
        converted, computed, rows = {}, [], rows_of_moments(assignments, self.symmetry)
        for step in work:
            if isinstance(step, Scalar):
                self.steps.steps.append(step)
                continue
            name = step.target.name
            self.prepare(step, typing.shapes)
            step, first = self.expanded(step), len(self.steps.steps)
            if name in self.symmetric:
                self.compute(step, sparse=False, read_later=uses[name] > 0)
            elif name in formats:
                self.compute(step, formats[name] is not None, uses[name] > 0)
                converted[name] = self.fix_format(name, formats[name])
            elif name in indexing or name in results.values() or step.kept:
                self.compute(step, step.sparse and name not in indexing, uses[name] > 0)
            elif _is_mostly_zeros(step) and absence_of(step.expr, self.tensors) is None:
                self.keep_diagonal(step)
            elif not step.target.is_plain:
                self.compute(step, step.sparse, uses[name] > 0)
            elif self.worth_inlining(step, uses[name]) or (
                name in rows and is_streamed(step.expr, self.tensors, step.extents)
            ):
                self.inlined[name] = step
            else:
                self.solve(self.temporary(step), name)
            if name not in self.inlined:
                own = tuple(self.steps.steps[first:])
                computed.append(Computed(step.target, step.expr, step.extents, own))
        results = {name: converted.get(stored, stored) for name, stored in results.items()}
        steps = tuple(fuse(_checks_first(self.steps.steps), self.setting, results.values()))
        operands, notes = tuple(self.operands), tuple(self.notes)
        machine = self.setting.machine
        return Plan(machine, self.tensors, operands, steps, results, notes, tuple(computed))

    def find_symmetry(self, typing: Typing, assignments: list[Assignment]) -> None:
        request, stored = self.request, typing.stored
        self.symmetry = statement_symmetries(assignments, typing.operands, self.formats)
        if request.symmetry:
            self.symmetry[request.results[0]] = request.symmetry
        self.symmetric = {stored[name] for name in request.symmetric if name in stored}
        for name, first in request.aliases.items():
            self.notes[f"{name} is the same tensor as {first}."] = None
        for step in assignments:
            groups = self.symmetry.get(name := step.target.name, ())
            if groups and step.shape[groups[0][0]] > 1:
                words = in_words(step.target, groups)
                self.notes[f"{written_name(name)} is symmetric in {words}."] = None
            if name in self.symmetric:
                require_symmetric(step, groups, request.program.source)
                cells = count_cells(stored_shape(step.shape, groups))
                cells = max(cells, self.setting.symmetric_cells)
                self.setting = self.steps.setting = replace(self.setting, symmetric_cells=cells)

    def operand(self, name: str) -> Tensor | Type:
        given = self.operands[name]
        if name in self.request.symmetric:
            require_packed(name, given)
            return given
        if name not in self.request.formats or not isinstance(given, Tensor):
            return given
        format, why = self.request.formats[name], _ASKED
        if given.format and format and format.block and format != given.format:
            format = Format(format.spine + csf(format.block).levels)
            why += ", but with compressed last levels, as dense ones would turn absence into zeros"
        alias = self.aliases[name] = self.steps.convert(name, format, why)
        self.tensors[alias] = replace(self.tensors[alias], fixed=True, copies=())
        # A sparse operand keeps its kind and its absence, however it is stored.
        return given if given.format else self.tensors[alias]

    def fix_format(self, name: str, format: Format | None) -> str:
        converted = self.steps.convert(name, format, _ASKED)
        # Later statements must not take a block's padding for entries.
        if format and not format.block:
            self.aliases[name] = converted
            self.tensors[converted] = replace(self.tensors[converted], fixed=True)
        return converted

    def define(self, scalars: Mapping[Access, Expr]) -> None:
        for scalar, value in scalars.items():
            if scalar.name not in self.tensors:
                self.tensors[scalar.name] = Tensor((), type_of(scalar))
                self.steps.steps.append(Scalar(scalar.name, value))

    def prepare(self, step: Assignment, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """The Python arithmetic and the range checks that come before an assignment."""
        self.define(step.scalars)
        # An inner gather is checked before the one that reads through it.
        for access in sorted(dict.fromkeys([step.target, *reads_of(step)]), key=lambda a: a.depth):
            for mode, subscript in enumerate(access.subscripts):
                if isinstance(subscript, Access):
                    entries = rename_tensors(subscript, self.aliases)
                    assert isinstance(entries, Access)
                    if self.tensors[entries.name].format or self.tensors[entries.name].packed:
                        raise InvalidType(
                            f"{entries.name} is used as an index, so it must be dense"
                        )
                    extent = shapes[access.name][mode]
                    if (entries, extent) not in self.checked:
                        self.checked.add((entries, extent))
                        user = written_name(access.name)
                        self.steps.steps.append(CheckRange(entries, user, mode, extent))

    def expanded(self, step: Assignment) -> Assignment:
        return written_out(step, self.inlined, self.aliases)

    def worth_inlining(self, step: Assignment, uses: int) -> bool:
        cells = stored_cells(self.temporary(step).destination)
        return is_worth_inlining(step, uses, self.tensors, cells, self.setting.budget)

    def keep_diagonal(self, step: Assignment) -> None:
        """Store the diagonal alone. Readers add a zero, as the other elements are not absent."""
        dtype, modes = type_of(step.expr), {f"m{n}": size for n, size in enumerate(step.shape)}
        diagonal = replace(step.target, name=f"{step.target.name}=")
        self.compute(replace(step, target=diagonal), sparse=True, read_later=True)
        whole = replace(step.target, subscripts=tuple(modes))
        entry = replace(whole, name=diagonal.name)
        # Taking zero away keeps the sign of a zero, but is not defined for bool.
        expr = apply("add" if dtype.kind == "b" else "sub", entry, literal(0, dtype))
        self.inlined[whole.name] = replace(step, target=whole, expr=expr, extents=modes)

    def distributed(self, problem: Problem, name: str) -> tuple[Problem, Expr, dict[str, int]]:
        """What is left once the parts that must go first are planned, and its best expression."""
        problem, swept = self.centred(problem, name)
        while True:
            distribution = Distribution(dict(self.tensors), dict(problem.extents), swept=swept)
            if (part := distribution.first_part(problem.expr)) is None:
                break
            first, problem = separate(problem, part)
            self.solve(first, name)
        expr = distribution.rewritten(problem.expr)
        if expr is not problem.expr:
            read = set(accesses(expr))
            self.define({s: value for s, value in distribution.numbers.items() if s in read})
            self.notes[_DISTRIBUTED.format(written_name(name))] = None
        return problem, expr, distribution.extents

    def centred(self, problem: Problem, name: str) -> tuple[Problem, Collection[Expr]]:
        """What is left once sparse central moments are planned, and those to leave as written."""
        sums = Sums(ChainMap({}, self.tensors), dict(problem.extents))

        def store(whole: Problem, expr: Expr, dense: bool) -> Access:
            self.define(sums.numbers)
            return self.shared.value_of(whole, expr, dense)

        centring = Centring(problem, sums, store)
        expr = centring.rewritten() if problem.sparse else problem.expr
        if expr is problem.expr:
            return problem, centring.swept
        self.define(sums.numbers)
        self.notes[_CENTRED.format(written_name(name))] = None
        return replace(problem, expr=expr), centring.swept

    def solve(self, problem: Problem, name: str) -> None:
        """Plan a part of the statement that assigns `name`."""
        expr, extents = problem.expr, dict(problem.extents)
        if all(extents.values()) and may_gain(expr) and not _prefers_sweep(problem):
            problem, expr, extents = self.distributed(problem, name)
        expr = algebra.split_mixed_sums(expr, self.tensors)
        if expr is not problem.expr:
            # The terms bind the same indices, until they are named again.
            kept = problem.destination.target.free
            known, extents = extents, {i: n for i, n in extents.items() if i in kept}
            expr = with_new_indices(expr, extents, known)
        expr = algebra.widen_long_sums(expr, self.tensors, extents)
        self.problems.append(replace(problem, expr=expr, extents=extents))
        self.steps.compute(self.shared.reusing(self.problems[-1]))

    def problem(self, step: Assignment, destination: Destination) -> Problem:
        return Problem(self.setting, destination, step.expr, step.extents)

    def temporary(self, step: Assignment) -> Problem:
        symmetry = self.symmetry.get(step.target.name, ())
        return temporary(
            self.problem(step, Destination(step.target, step.shape, symmetry=symmetry))
        )

    def compute(self, step: Assignment, sparse: bool, read_later: bool) -> None:
        format = self.formats.get(name := step.target.name)
        symmetry = self.symmetry.get(name, ())
        destination = Destination(
            step.target,
            step.shape,
            sparse,
            masked=read_later,
            strides=self.strides.get(name),
            order=format.order if format else None,
            symmetry=symmetry,
            packed=symmetry if name in self.symmetric else (),
        )
        if step.initial:
            self.compute(self.expanded(step.initial), sparse=False, read_later=False)
            destination = Destination(
                step.target, step.shape, continues=True, strides=destination.strides
            )
        self.solve(self.problem(step, destination), step.target.name)


def _checks_first(steps: list[Step]) -> list[Step]:
    """What may refuse the call goes before anything is written, unless it needs a result."""
    written = {name for step in steps if isinstance(step, Costed) for name in written_by(step)}
    return sorted(steps, key=lambda s: isinstance(s, Costed) or not written.isdisjoint(read_by(s)))


def require_packed(name: str, operand: Tensor | Type) -> None:
    if not isinstance(operand, Tensor) or operand.format or len(operand.stored_shape) != 1:
        raise InvalidType(
            f"formats says that {name} is symmetric, so it must be a SymmetricTensor; "
            f"make one with tcompiler.asarray({name}, 'symmetric')"
        )


def _prefers_sweep(problem: Problem) -> bool:
    """Whether memory is all that counts, and the sweep, which needs none, would still end."""
    load = Workload(problem.setting.tensors, problem.extents)
    return problem.setting.byte_price >= 1 and load.work(problem.expr) < _LONGEST_SWEEP


def _is_mostly_zeros(step: Assignment) -> bool:
    """Whether a dense result is a large one that is assigned along a diagonal alone."""
    diagonal = not (step.target.is_plain or step.initial or step.sparse)
    return diagonal and count_cells(step.shape) > _FEW_CELLS
