"""A kernel's entry points: they check what they are given, and run one of its plans."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tcompiler.backends.cpu.export import interface
from tcompiler.backends.cpu.export.code import Code, Scope, format_words, message
from tcompiler.backends.cpu.export.launches import gemm_option
from tcompiler.backends.cpu.export.numbers import Numbers
from tcompiler.backends.cpu.export.runtime.records import LEVEL, TENSOR, WORD
from tcompiler.backends.cpu.export.signature import NUMBER, SPARSE, SYMMETRIC, Argument, Signature
from tcompiler.backends.cpu.export.steps import write_plan
from tcompiler.backends.cpu.needs import is_compact
from tcompiler.ir.expr import type_of
from tcompiler.ir.open_extents import Open
from tcompiler.planner.dense.mapping import Blas
from tcompiler.planner.plan import Blocked, Plan, nests_of, plans_of

# Past both of these, memory for each coordinate costs more than sorting the entries does.
_VAST_EXTENT, _VAST_RATIO = 1 << 20, 16

_ENTRIES = """
def run_entry(operands, results, options, report):
    state = stack(RUN)
    serve_call(state, EXECUTE, operands, results, options, report)
    return end(state)

def workspace_entry(operands, options, report):
    state = stack(RUN)
    serve_call(state, MEASURE, operands, 0, options, report)
    return end(state)

def prepare_entry(which, operand, options, report):
    state = stack(RUN)
    prepare_operand(state, which, operand, options, report)
    return end(state)

def release_entry(tensor):
    release(tensor)

def unsupported_entry():
    return lacked_feature()
"""


class Plans(NamedTuple):
    """`with_blas` is run if the caller has the products that it calls, `for_empty` if an open
    extent is zero, `for_vast` if one that only sparse tensors have dwarfs their entries, and
    `for_one_thread` if the caller allows no more, and has its products too."""

    plain: Plan
    with_blas: Plan | None = None
    for_empty: Plan | None = None
    for_vast: Plan | None = None
    for_one_thread: Plan | None = None


class Driver(NamedTuple):
    """`kernels` has the name that `source` knows each generated module by."""

    source: str
    kernels: dict[str, str]


def gemms_of(plan: Plan) -> set[str]:
    """The fields of the options that a plan calls."""
    found = set()
    for step in plan.steps:
        for inner in [*plans_of(step), *([step.plain] if isinstance(step, Blocked) else [])]:
            found |= gemms_of(inner)
        for product in (nest.contraction for nest in nests_of(step)):
            if product and isinstance(product.method, Blas):
                found.add(gemm_option(type_of(product.left).name))
    return found


def sparse_extents(operands: Iterable[Argument], results: Iterable[Argument]) -> set[str]:
    """The open extents that no dense operand or result has."""
    every = [*operands, *results]
    dense = {n for argument in every if argument.kind != SPARSE for n in argument.shape}
    return {n for argument in every for n in argument.shape if isinstance(n, str)} - dense


def _is_vast(code: Code, signature: Signature, records: Mapping[Argument, str]) -> str:
    """Of the sparse operands in `records`, whose extents have been checked."""
    extents = sparse_extents(signature.operands, signature.results)
    entries = " + ".join(code.call("count_leaves", record) for record in records.values())
    tests = [
        f"n[{number}] > max({_VAST_EXTENT}, {_VAST_RATIO} * ({entries}))"
        for number, extent in enumerate(code.extents)
        if extent in extents and any(extent in operand.shape for operand in records)
    ]
    return " or ".join(tests) or "False"


def _blas_serves(plan: Plan, extents: Sequence[str]) -> list[str]:
    """The conditions for calling a plan's products, if it has any."""
    if not (given := [f"run.{gemm}" for gemm in sorted(gemms_of(plan))]):
        return []
    # BLAS counts in 32 bits.
    sizes = (math.prod(t.shape) for t in plan.tensors.values() if not t.format)
    spelled = (Code(extents, {}).spelled(size) for size in sizes if isinstance(size, Open))
    return given + [f"{size} < {1 << 31}" for size in dict.fromkeys(spelled)]


def write_driver(signature: Signature, plans: Plans) -> Driver:
    extents, kernels = list(signature.extents), dict[str, str]()
    choices = [("True", plans.plain)]
    if plans.with_blas:
        choices.insert(0, (" and ".join(_blas_serves(plans.with_blas, extents)), plans.with_blas))
    if alone := plans.for_one_thread:
        choices.insert(
            0, (" and ".join(["run.threads == 1", *_blas_serves(alone, extents)]), alone)
        )
    if plans.for_vast:
        records = {o: f"checked[{n}]" for n, o in enumerate(signature.operands) if o.kind == SPARSE}
        choices.insert(0, (_is_vast(Code(extents, {}), signature, records), plans.for_vast))
    if plans.for_empty:
        empty = " or ".join(f"not n[{number}]" for number in range(len(extents)))
        choices.insert(0, (empty, plans.for_empty))
    lines, written = [_ENTRIES], []
    for number, (_, plan) in enumerate(choices):
        written.append(code := Code(extents, kernels))
        _write_computing(Scope(code, plan, is_likely=plan is not plans.for_empty), signature)
        lines += [f"def measure{number}(run, n):", " pass", *code.measuring]
        lines += [f"def compute{number}(run, n, operands, checked, results):", *code.running]

    entry = Code(extents, kernels)
    spans = 2 * max(code.takes for code in written) + 2
    entry.do("begin", "run", "job", "options", "report", f"stack({spans})", signature.most_threads)
    _write_checks(entry, signature, plans.plain)
    for number, (condition, _) in enumerate(choices):
        with entry.block(f"if {condition}"):
            entry.line(f"measure{number}(run, n)")
            with entry.block("if job == MEASURE"):
                entry.line("return report_workspace(run)")
            entry.line("use_workspace(run, options)")
            entry.line(f"return compute{number}(run, n, operands, checked, results)")
    lines += ["def serve_call(run, job, operands, results, options, report):", *entry.running]
    vast = [
        code for code, (_, plan) in zip(written, choices, strict=True) if plan is plans.for_vast
    ]
    preparing = _preparing(signature, plans.plain, [c for c in written if c not in vast], vast)
    lines += ["def prepare_operand(run, which, operand, options, report):", *preparing]
    return Driver("\n".join(lines), kernels)


def _record(code: Code, array: str, place: int) -> str:
    return code.let("record", f"{array} + {place * TENSOR * WORD}")


def _refuse_if(code: Code, condition: str, status: str, text: str) -> None:
    with code.block(f"if {condition}"):
        code.do("fail", "run", status, message(text), 0, 0)


def _check_sparse(code: Code, record: str, operand: Argument, plan: Plan) -> str:
    """Gives our own copy of the record."""
    order, format = len(operand.shape), plan.tensors[operand.name].format
    ours = code.let("ours", f"stack({TENSOR + (order + 2) * LEVEL})")
    kind = interface.type_code(operand.dtype)
    code.do("check_sparse", "run", record, ours, repr(operand.name), kind, order)
    if format and format.block:
        # Converting to it would turn absent entries into zeros.
        other = f"run.job != MEASURE and not {code.call('has_format', ours, format_words(format))}"
        _refuse_if(code, other, "BAD_STRUCTURE", f"{operand.name} must be in the format {format}")
    return ours


def _check_dense(code: Code, record: str, argument: Argument) -> str:
    """Gives the number of its elements."""
    flags = interface.SYMMETRIC if argument.kind == SYMMETRIC else 0
    words = repr(argument.name), interface.type_code(argument.dtype), len(argument.shape), flags
    return code.let("count", code.call("check_dense", "run", record, *words))


def _check_shape(
    code: Code, record: str, argument: Argument, signature: Signature, bound: set[str]
) -> None:
    for mode, extent in enumerate(argument.shape):
        found, told = f"{record}.shape[{mode}]", f"mode {mode} of {argument.name} has extent \0"
        wanted = f"n[{code.extents.index(extent)}]" if isinstance(extent, str) else str(extent)
        if isinstance(extent, str) and extent not in bound:
            bound.add(extent)
            least, most = signature.extents[extent]
            refusal = message(f"{told}, and must have from {least} to {most}")
            code.do("check_open", "run", found, str(least), str(most), refusal)
            code.line(f"{wanted} = {found}")
        else:
            code.do("check_extent", "run", found, wanted, message(f"{told}, and must have \0"))


def _write_checks(code: Code, signature: Signature, plan: Plan) -> None:
    operands, results = signature.operands, signature.results
    code.line(f"n, checked = stack({len(code.extents) + 1}), stack({len(operands) + 1})")
    _refuse_if(code, "job == EXECUTE and not results", "BAD_ARGUMENT", "results is null")
    for place, result in enumerate(results):
        if result.kind == SPARSE:
            with code.block("if results"):
                code.do("zero", _record(code, "results", place), TENSOR * WORD)
    if operands:
        _refuse_if(code, "not operands", "BAD_ARGUMENT", "operands is null")
    bound, records, dense = set[str](), dict[str, str](), list[tuple[str, str]]()
    for place, operand in enumerate(operands):
        record = records[operand.name] = _record(code, "operands", place)
        if operand.kind == SPARSE:
            code.line(f"checked[{place}] = {_check_sparse(code, record, operand, plan)}")
        else:
            dense.append((record, _check_dense(code, record, operand)))
        _check_shape(code, record, operand, signature, bound)
        if operand.same_as:
            differs = f"{record}.values != {records[operand.same_as]}.values"
            _refuse_if(code, differs, "BAD_ARGUMENT", f"{operand.name} must be {operand.same_as}")
    sparse = [f"checked[{n}]" for n, operand in enumerate(operands) if operand.kind == SPARSE]
    with code.block("if job == EXECUTE"):
        for place, result in enumerate(results):
            if result.kind != SPARSE:
                count = _check_dense(code, record := _record(code, "results", place), result)
                _check_shape(code, record, result, signature, bound)
                code.do("check_row_major", "run", record)
                for other in dense:
                    code.do("check_apart", "run", record, count, *other)
                for ours in sparse:
                    code.do("check_apart_from_sparse", "run", record, count, ours)
                dense.append((record, count))


def _write_computing(scope: Scope, signature: Signature) -> None:
    code, plan = scope.code, scope.plan
    for place, operand in enumerate(signature.operands):
        if operand.kind == SPARSE:
            scope.given[operand.name] = place, code.let("given", f"checked[{place}]")
            continue
        record, tensor = _record(code, "operands", place), plan.tensors.get(operand.name)
        values = f"{record}.values"
        if tensor and tensor.shape and operand.kind != SYMMETRIC:
            values = code.call("laid_out", "run", record, math.prod(tensor.shape), tensor.strides)
        scope.values[operand.name] = code.let("values", values)
    names = [plan.results[result.name] for result in signature.results]
    records = [_record(code, "results", place) for place in range(len(names))]
    for name, record in zip(names, records, strict=True):
        if not (tensor := plan.tensors[name]).format and is_compact(tensor):
            scope.into[name] = code.let("values", f"{record}.values")
    write_plan(
        scope, Numbers(scope, {o.name: o.dtype for o in signature.operands if o.kind == NUMBER})
    )
    sparse = [
        (scope.value(n), r) for n, r in zip(names, records, strict=True) if n not in scope.into
    ]
    assert all(plan.tensors[name].format for name in names if name not in scope.into)
    assert all(scope.values[name] == values for name, values in scope.into.items())
    # One result may share the levels of another.
    for made, _ in sparse:
        code.do("own_levels", "run", made)
    for made, record in sparse:
        code.do("deliver", "run", made, record)


def _preparing(
    signature: Signature, plan: Plan, usual: Sequence[Code], vast: Sequence[Code]
) -> list[str]:
    code, operands = Code(list(signature.extents), {}), signature.operands
    code.line(f"n = stack({len(code.extents) + 1})")
    code.do("begin", "run", "PREPARE", "options", "report", "stack(2)", signature.most_threads)
    wrong = f"not operand or not 0 <= which < {len(operands)}"
    _refuse_if(code, wrong, "BAD_ARGUMENT", "there is no such operand")
    for place, operand in enumerate(operands):
        if operand.kind == SPARSE:
            with code.block(f"if which == {place}"):
                ours = _check_sparse(code, "operand", operand, plan)
                _check_shape(code, "operand", operand, signature, set())
                code.do("mark_prepared", "run", "operand", ours)
                is_vast = _is_vast(code, signature, {operand: ours}) if vast else "False"
                for condition, written in ((is_vast, vast), (f"not ({is_vast})", usual)):
                    formats = (f for own in written for f in own.formats.get(place, ()))
                    with code.block(f"if {condition}"):
                        for format in dict.fromkeys(formats):
                            code.do("keep_copy", "run", "operand", ours, format_words(format))
    return code.running
