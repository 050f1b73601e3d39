"""DSD operations. They are checked here, and done by the machine."""

import functools
from typing import NamedTuple

from tcompiler.backends.wse.emulator.csl import places, types
from tcompiler.backends.wse.emulator.csl.builtins.descriptors import at_index
from tcompiler.backends.wse.emulator.csl.builtins.handles import usable
from tcompiler.backends.wse.emulator.csl.builtins.registry import builtin, known, options
from tcompiler.backends.wse.emulator.csl.builtins.tasks import task_id
from tcompiler.backends.wse.emulator.csl.context import Context
from tcompiler.backends.wse.emulator.csl.conversions import NUMBERS, bitcast, coerce, coerce_count
from tcompiler.backends.wse.emulator.csl.types import F16, F32, U16, U32, Type
from tcompiler.backends.wse.emulator.csl.values import NOTHING, Value
from tcompiler.backends.wse.emulator.image import OperandKind, Operation, Transfer


class _Form(NamedTuple):
    element: Type
    # For each source: d for a DSD, s for a scalar, e for either.
    sources: str
    # What it does with a pointer to a scalar as its destination, if it takes one.
    to_scalar: str = ""


_FORMS = {
    "fmovs": _Form(F32, "e", "move"),
    "fmovh": _Form(F16, "e", "move"),
    "mov32": _Form(U32, "e", "move"),
    "mov16": _Form(U16, "e", "move"),
    **dict.fromkeys(("fnegs", "fabss"), _Form(F32, "e")),
    **dict.fromkeys(("fnegh", "fabsh"), _Form(F16, "e")),
    **dict.fromkeys(("fadds", "fsubs", "fmuls", "fmaxs"), _Form(F32, "ee", "fold")),
    **dict.fromkeys(("faddh", "fsubh", "fmulh", "fmaxh"), _Form(F16, "ee", "fold")),
    "add16": _Form(U16, "ee"),
    "sub16": _Form(U16, "de"),
    "fmacs": _Form(F32, "dds"),
    "fmach": _Form(F16, "dds"),
}
_ASYNC_OPTIONS = ("activate", "unblock", "ut_id")
_KINDS: dict[Type, OperandKind] = {
    types.MEM1D: "mem1d",
    types.MEM4D: "mem4d",
    types.FABIN: "fabin",
    types.FABOUT: "fabout",
}


def _scalar(cx: Context, value: Value, element: Type, what: str) -> Value:
    if element.kind == "float":
        return coerce(cx, value, element, what)
    if value.type is types.INTEGER:
        cause = f"{what} is {{0}}, which does not fit in {8 * element.size} bits"
        cx.require(f"{-(element.high + 1) // 2} <= {{0}} <= {element.high}", cause, value)
        return cx.rounded(element, "{0}", value)
    if value.type.kind not in NUMBERS or value.type.size != element.size:
        raise cx.error(f"{what} must have {8 * element.size} bits, but has type {value.type}")
    return bitcast(cx, value, element)


def _destination(cx: Context, name: str, value: Value) -> OperandKind:
    form = _FORMS[name]
    if value.type.kind == "dsd" and value.type is not types.FABIN:
        return _KINDS[value.type]
    if value.type.kind != "pointer" or not form.to_scalar:
        raise cx.error(f"the destination of @{name} cannot be a {value.type}")
    target = value.type.element
    is_bits = form.element.kind == "int" and target.kind in NUMBERS
    if value.type.const or not (
        target is form.element or (is_bits and target.size == form.element.size)
    ):
        raise cx.error(f"@{name} cannot write its {form.element} through a {value.type}")
    return "pointer"


def _source(cx: Context, name: str, number: int, value: Value) -> tuple[OperandKind, Value]:
    form, what = _FORMS[name], f"argument {number + 2} of @{name}"
    allowed = form.sources[number]
    if value.type.kind == "dsd":
        if allowed == "s" or value.type is types.FABOUT:
            needed = "must be a scalar, not" if allowed == "s" else "is read, so it cannot be"
            raise cx.error(f"{what} {needed} a {value.type}")
        return _KINDS[value.type], value
    if allowed == "d":
        raise cx.error(f"{what} must be a DSD, not {value.type}")
    if value.type.kind == "pointer" and value.type.element.kind in NUMBERS:
        value = places.load(cx, places.dereference(cx, value))
    return "scalar", _scalar(cx, value, form.element, what)


def _completion(cx: Context, fields: dict[str, Value]) -> tuple[bool, list[Value]]:
    """Whether it is asynchronous; then its task to activate, task to unblock and microthread."""
    is_async = "async" in fields and known(cx, fields["async"], types.BOOL, ".async")
    if "activate" in fields and "unblock" in fields:
        raise cx.error("both .activate and .unblock are given; an operation takes one at most")
    values: list[Value] = []
    for name in _ASYNC_OPTIONS:
        if name not in fields:
            values.append(NOTHING)
        elif not is_async:
            raise cx.error(f".{name} needs .async = true")
        elif name == "ut_id":
            values.append(usable(cx, fields[name], types.MICROTHREAD, ".ut_id"))
        else:
            values.append(task_id(cx, fields[name], name))
    return is_async, values


def _operate(name: str, cx: Context, destination: Value, *rest: Value) -> None:
    if cx.frame.writer is None:
        raise cx.error(f"@{name} runs only at run time, in a function or a task")
    form = _FORMS[name]
    count = len(form.sources)
    first = _destination(cx, name, destination)
    sources = [_source(cx, name, n, value) for n, value in enumerate(rest[:count])]
    kinds = (first, *(kind for kind, _ in sources))
    if first == "pointer" and form.to_scalar == "fold" and not kinds[1] == "scalar" != kinds[2]:
        raise cx.error(f"a fold takes a scalar and then a DSD, as in @{name}(&s, s, a)")
    if kinds.count("fabin") > 1 and cx.layout.arch == "wse3":
        raise cx.error("an operation has at most one fabric input on wse3")
    if first != "fabout":
        places.require_writable(cx, destination, "[1]" if first == "pointer" else "[3]")
    allowed = ("async", "index", *_ASYNC_OPTIONS)
    fields = options(cx, rest[count], "an operation's options", (), allowed) if rest[count:] else {}
    is_async, extras = _completion(cx, fields)
    values = [destination, *(value for _, value in sources)]
    if "index" in fields:
        index = coerce_count(cx, fields["index"], U16, ".index")
        values = [at_index(cx, value, index, form.element) for value in values]
    operation = cx.constant(Operation(name, kinds, cx.site, is_async))
    operands = ", ".join(map(cx.code, values))
    if "fabin" in kinds or "fabout" in kinds:
        transfer = f"{operation}, ({operands}), {', '.join(map(cx.code, extras))}"
        cx.suspend(f"{cx.constant(Transfer)}({transfer})")
    elif is_async:
        raise cx.error(".async needs a fabric operand, and this operation has none")
    else:
        cx.on_core(f"operate({operation}, {operands})")


for _name, _form in _FORMS.items():
    builtin(_name, len(_form.sources) + 1, len(_form.sources) + 2)(
        functools.partial(_operate, _name)
    )
