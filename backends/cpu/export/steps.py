"""The part of a driver that runs a plan, as `execute.py` and `views.py` do."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import assert_never

from tcompiler.backends.cpu.export.code import Scope, Word, format_words, message
from tcompiler.backends.cpu.export.interface import type_code
from tcompiler.backends.cpu.export.launches import Launching
from tcompiler.backends.cpu.export.numbers import Numbers
from tcompiler.backends.cpu.needs import releases, stored_bytes
from tcompiler.backends.cpu.views import padded_shape
from tcompiler.ir.expr import Access
from tcompiler.ir.printing import show
from tcompiler.planner.blocking import is_ragged
from tcompiler.planner.plan import (
    Blocked,
    CheckRange,
    Convert,
    Fused,
    Mirror,
    Nest,
    Plan,
    Scalar,
    Sliced,
    View,
)
from tcompiler.planner.tensors import Tensor, row_major


def write_plan(scope: Scope, numbers: Numbers | None = None) -> None:
    plan, code = scope.plan, scope.code
    for step, dead in zip(plan.steps, releases(plan), strict=True):
        match step:
            case Nest() | Fused():
                Launching(scope, step).write()
            case Convert():
                _convert(scope, step)
            case Mirror():
                groups = [*(word for group in step.groups for word in (len(group), *group)), 0]
                words = (
                    scope.value(step.source),
                    groups,
                    format_words(plan.tensors[step.name].format),
                )
                scope.hold(step.name, code.call("mirrored", "run", *words))
            case Blocked():
                _blocked(scope, step)
            case Sliced():
                _sliced(scope, step)
            case Scalar():
                if numbers:
                    numbers.compute(step)
            case CheckRange():
                _check_range(scope, step)
            case _:
                assert_never(step)
        for name in dead:
            scope.drop(name)


def _convert(scope: Scope, step: Convert) -> None:
    code, source, target = scope.code, *(scope.plan.tensors[n] for n in (step.source, step.name))
    if not target.format:
        record = (
            scope.given[step.source][1] if step.source in scope.given else scope.value(step.source)
        )
        values = scope.allocate(step.name, zeroed=True)
        code.do("to_dense", "run", record, values, scope.masks[step.name])
    elif source.format:
        scope.convert(step.name, step.source)
    else:
        words = code.new_sparse(target, None), scope.value(step.source), source.strides
        scope.hold(step.name, code.call("from_dense", "run", *words, format_words(target.format)))


def _check_range(scope: Scope, step: CheckRange) -> None:
    code, tensors, entries = scope.code, scope.plan.tensors, step.entries
    extents: dict[str, int] = {}

    def survey(access: Access) -> None:
        for subscript, extent in zip(access.subscripts, tensors[access.name].shape, strict=True):
            if isinstance(subscript, Access):
                survey(subscript)
            elif isinstance(subscript, str):
                extents[subscript] = extent

    def element(access: Access) -> str:
        tensor, terms = tensors[access.name], [scope.value(access.name)]
        for subscript, stride in zip(access.subscripts, tensor.strides, strict=True):
            if isinstance(subscript, Access):
                kind = type_code(tensors[subscript.name].dtype)
                at: Word = code.call("integer_at", kind, element(subscript), 0)
            else:
                at = counters.get(subscript, 0) if isinstance(subscript, str) else subscript
            terms.append(f"{at} * {code.spelled(stride * tensor.dtype.itemsize)}")
        return " + ".join(terms)

    survey(entries)
    tensor, inside = (
        tensors[entries.name],
        frozenset[str]().union(*(g.free for g in entries.children)),
    )
    # The runtime goes along one index, and the driver over the others.
    last = max(sorted(entries.free - inside), key=extents.__getitem__, default=None)
    along = sum(n for s, n in zip(entries.subscripts, tensor.strides, strict=True) if s == last)
    refusal = message(
        f"{show(entries)} holds \0, which is out of range: "
        f"mode {step.mode} of {step.user} has extent \0",
        unsigned=tensor.dtype.kind == "u",
    )
    with contextlib.ExitStack() as loops:
        counters = {
            i: loops.enter_context(code.each("i", n)) for i, n in extents.items() if i != last
        }
        words = element(entries), extents[last] if last else 1, along, step.extent, refusal
        code.do("check_range", "run", type_code(tensor.dtype), *words)


def _inner(scope: Scope, plan: Plan, whole: Mapping[str, str], is_likely: bool = True) -> Scope:
    """A scope for `plan`, in which some names stand for whole tensors of the outer one."""
    inner = Scope(scope.code, plan, is_likely=scope.is_likely and is_likely)
    for name, source in whole.items():
        if source in scope.given:
            inner.given[name] = scope.given[source]
        if source in scope.values:
            inner.values[name] = scope.values[source]
        if source in scope.masks:
            inner.masks[name] = scope.masks[source]
    return inner


def _run_inner(inner: Scope) -> tuple[str, Tensor]:
    write_plan(inner)
    (name,) = inner.plan.results.values()
    return inner.value(name), inner.plan.tensors[name]


def _blocked(scope: Scope, step: Blocked) -> None:
    code, name, tensors = scope.code, step.result.source, scope.plan.tensors
    result, whole = tensors[name], scope.allocate(name, zeroed=False)
    for view in step.views.values():
        scope.value(view.source)
    inner = Scope(code, step.plan)
    for own, view in step.views.items():
        source, value, split = (
            tensors[view.source],
            scope.value(view.source),
            step.plan.tensors[own],
        )
        if source.format:
            inner.hold(
                own, code.call("as_grid", "run", value, split.shape, format_words(split.format))
            )
        elif is_ragged(source.shape, view.widths):
            inner.values[own] = inner.reserve(own, stored_bytes(split))
            _pad(scope, view, inner.values[own])
        else:
            inner.values[own] = value
    if not is_ragged(result.shape, step.result.widths):
        inner.into[name] = whole
    padded, _ = _run_inner(inner)
    if not inner.into:
        strides = row_major(padded_shape(result.shape, step.result.widths))
        code.transfer(result, result.shape, (whole, result.strides), (padded, strides))
    inner.close()
    if result.dtype.kind in "fc":
        found = code.call("holds_nan", type_code(result.dtype), whole, math.prod(result.shape))
        with code.block(f"if {found}"):
            plain = _inner(scope, step.plain, {n: n for n in step.plain.operands}, is_likely=False)
            plain.into[name] = whole
            _run_inner(plain)
            plain.close()


def _pad(scope: Scope, view: View, padded: str) -> None:
    """Copy a tensor, and repeat its last elements up to whole blocks."""
    code, source = scope.code, scope.plan.tensors[view.source]
    wide, done = padded_shape(source.shape, view.widths), list(source.shape)
    strides = row_major(wide)
    code.transfer(source, done, (padded, strides), (scope.value(view.source), source.strides))
    for mode, extent in enumerate(source.shape):
        if wide[mode] != extent:
            step, done[mode] = strides[mode] * source.dtype.itemsize, wide[mode] - extent
            first, last = (f"{padded} + {code.spelled(n * step)}" for n in (extent, extent - 1))
            still = [0 if m == mode else stride for m, stride in enumerate(strides)]
            code.transfer(source, done, (first, strides), (last, still))
            done[mode] = wide[mode]


def _sliced(scope: Scope, step: Sliced) -> None:
    code, name = scope.code, step.result.source
    result = scope.plan.tensors[name]
    if result.format:
        whole = code.new_sparse(result, None)
    else:
        whole = scope.value(name) if step.continues else scope.allocate(name, zeroed=True)
    rest = step.extent - step.extent % step.width
    with code.each("low", 0, rest, step.width) as low:
        _slice(scope, step, step.plan, low, step.width, whole)
    if step.last:
        _slice(scope, step, step.last, str(rest), step.extent - rest, whole)
    if result.format:
        scope.hold(
            name, code.call("assemble", "run", whole, result.shape, format_words(result.format))
        )


def _moved(address: str, low: str, strides: Sequence[int], widths: Sequence[int], size: int) -> str:
    step = sum(stride for stride, width in zip(strides, widths, strict=True) if width)
    return f"{address} + {low} * {step * size}"


def _slice(scope: Scope, step: Sliced, plan: Plan, low: str, width: int, whole: str) -> None:
    code, tensors = scope.code, scope.plan.tensors
    inner = _inner(scope, plan, {n: v.source for n, v in step.views.items() if not any(v.widths)})
    for own, view in ((own, view) for own, view in step.views.items() if any(view.widths)):
        source, part = tensors[view.source], plan.tensors[own]
        value = (
            scope.given[view.source][1] if view.source in scope.given else scope.value(view.source)
        )
        if source.format:
            words = view.widths, low, f"{low} + {width}", part.shape, format_words(part.format)
            inner.hold(own, code.call("slice_of", "run", value, *words))
            continue
        moved = _moved(value, low, source.strides, view.widths, source.dtype.itemsize)
        inner.values[own] = code.let("slice", moved)
        if source.mask is not None:
            strides, shape = row_major(source.mask_shape), part.mask_shape
            flags = _moved(
                scope.masks[view.source], low, strides, [view.widths[m] for m in source.mask], 1
            )
            inner.masks[own] = inner.reserve(own, math.prod(shape))
            words_of_flags = shape, inner.masks[own], row_major(shape), flags, strides, False
            code.do("transfer", "run", "BOOLEAN + 1", len(shape), *words_of_flags)
    value, part = _run_inner(inner)
    result, widths = tensors[step.result.source], step.result.widths
    if result.format:
        code.do("append_slice", "run", whole, value, widths, low)
    else:
        region = _moved(whole, low, result.strides, widths, result.dtype.itemsize)
        ends = (region, result.stored_strides), (value, part.stored_strides)
        code.transfer(result, part.stored_shape, *ends, step.continues or not any(widths))
    inner.close()
