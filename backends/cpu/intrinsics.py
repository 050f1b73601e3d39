"""The functions that generated source calls."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import int64, types
from numba.extending import lower_builtin, type_callable

from tcompiler.backends.cpu import elementary
from tcompiler.backends.cpu import lanes as rows
from tcompiler.backends.cpu.elementary import Vector
from tcompiler.backends.cpu.gemm import gemm
from tcompiler.backends.cpu.lanes import Lanes
from tcompiler.backends.cpu.scalars import (
    advance,
    complex_power,
    complex_sign,
    integer_power,
    search,
    times_i,
)
from tcompiler.native.compiler import intrinsic, pointer

__all__ = [
    "Lanes",
    "address",
    "advance",
    "blend",
    "cast",
    "complex_power",
    "complex_sign",
    "exp",
    "fma",
    "gemm",
    "greatest",
    "integer_power",
    "keep",
    "least",
    "load",
    "load_strided",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "pointer",
    "prefetch",
    "product",
    "real_parts",
    "search",
    "shifted",
    "sigmoid",
    "sign",
    "softplus",
    "splat",
    "sqrt",
    "store",
    "store_strided",
    "stream",
    "tanh",
    "times_i",
    "total",
]

# Given a builder and LLVM scalars or vectors, emits one operation on them.
Emit = Callable[..., Any]

# A long function takes each step on this many registers, so that their latencies overlap.
_REGISTERS_IN_STEP = 4


def _kind(element: Any) -> str:
    return (
        "f" if isinstance(element, types.Float) else "i" if getattr(element, "signed", 0) else "u"
    )


def _llvm(name: str, *extra: Any) -> Emit:
    return lambda b, *args: rows.call_llvm(b, name, args[0].type, args[0].type, *args, *extra)


def _instruction(name: str) -> Emit:
    return lambda builder, *args: getattr(builder, name)(*args)


def _elementwise(forms: dict[str, Emit]) -> Emit:
    """numba's lowering of an operation on scalars or on rows, given its forms by kind."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = signature.return_type
        if not isinstance(kind, Lanes):
            return forms[_kind(kind)](builder, *args)
        form = forms[_kind(kind.element)]
        return rows.each_register(builder, lambda *registers: form(builder, *registers), args)

    return lower


def _overload(function: Any, arity: int, on_floats: Emit, on_integers: Emit | None = None) -> None:
    """Make one of Python's operators work on rows."""

    def unary(a: Any) -> Any:
        return a if isinstance(a, Lanes) else None

    def binary(a: Any, b: Any) -> Any:
        return a if isinstance(a, Lanes) and a == b else None

    type_callable(function)(lambda context: unary if arity == 1 else binary)
    integers = on_integers or on_floats
    lower_builtin(function, *[Lanes] * arity)(
        _elementwise({"f": on_floats, "i": integers, "u": integers})
    )


def _overload_comparison(function: Any, symbol: str) -> None:
    def typer(a: Any, b: Any) -> Any:
        return a.flags if isinstance(a, Lanes) and a == b else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = signature.args[0]
        compare = {
            "f": builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered,
            "i": builder.icmp_signed,
            "u": builder.icmp_unsigned,
        }[_kind(lanes.element)]
        flags = rows.each_register(builder, lambda a, b: compare(symbol, a, b), args)
        return rows.regrouped(builder, flags, lanes, lanes.flags)

    type_callable(function)(lambda context: typer)
    lower_builtin(function, Lanes, Lanes)(lower)


def _across(forms: dict[str, Emit], neutral: int | None = None) -> Any:
    """The function that folds a row into one element."""

    def across(typing: Any, row: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            combine = functools.partial(forms[_kind(row.element)], builder)
            return rows.fold_across(builder, row, args[0], combine, neutral)

        return row.element(row), emit

    return intrinsic(across)


def _elementary(function: Callable[[Vector], Vector]) -> Any:
    """A function of a row, or of a scalar as one lane, so that both give the same bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def apply(register: Any) -> Any:
            return function(Vector(builder, register)).value

        if not isinstance(lanes := signature.return_type, Lanes):
            return builder.extract_element(apply(rows.one_lane(builder, args[0])), rows.I32(0))
        wide = Lanes(lanes.element, lanes.width, lanes.per_register * _REGISTERS_IN_STEP)
        row = rows.regrouped(builder, args[0], lanes, wide)
        return rows.regrouped(builder, rows.each_register(builder, apply, [row]), wide, lanes)

    def typed(typing: Any, a: Any) -> Any:
        return a(a), emit

    return intrinsic(typed)


_ADD = {"f": _instruction("fadd"), "i": _instruction("add"), "u": _instruction("add")}
_MULTIPLY = {"f": _instruction("fmul"), "i": _instruction("mul"), "u": _instruction("mul")}
_MAXIMUM = {"f": _llvm("maximum"), "i": _llvm("smax"), "u": _llvm("umax")}
_MINIMUM = {"f": _llvm("minimum"), "i": _llvm("smin"), "u": _llvm("umin")}

_overload(operator.add, 2, _ADD["f"], _ADD["i"])
_overload(operator.sub, 2, _instruction("fsub"), _instruction("sub"))
_overload(operator.mul, 2, _MULTIPLY["f"], _MULTIPLY["i"])
_overload(operator.and_, 2, _instruction("and_"))
_overload(operator.or_, 2, _instruction("or_"))
_overload(operator.truediv, 2, _instruction("fdiv"))
_overload(operator.neg, 1, _instruction("fneg"), lambda builder, a: builder.sub(a.type(None), a))
_overload(abs, 1, _llvm("fabs"), _llvm("abs", rows.BIT(0)))
_overload_comparison(operator.lt, "<")
_overload_comparison(operator.le, "<=")
_overload_comparison(operator.gt, ">")
_overload_comparison(operator.ge, ">=")
_overload_comparison(operator.eq, "==")
_overload_comparison(operator.ne, "!=")

total, product = _across(_ADD, neutral=0), _across(_MULTIPLY, neutral=1)
greatest, least = _across(_MAXIMUM), _across(_MINIMUM)

exp, log, log1p = map(_elementary, (elementary.exp, elementary.log, elementary.log1p))
tanh, sigmoid = map(_elementary, (elementary.tanh, elementary.sigmoid))
softplus = _elementary(elementary.softplus)


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return c(c, c, c), _elementwise({"f": _llvm("fmuladd")})


@intrinsic
def sqrt(typing: Any, a: Any) -> Any:
    return a(a), _elementwise({"f": _llvm("sqrt")})


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    return a(a, a), _elementwise(_MAXIMUM)


@intrinsic
def minimum(typing: Any, a: Any, b: Any) -> Any:
    return a(a, a), _elementwise(_MINIMUM)


@intrinsic
def sign(typing: Any, row: Any) -> Any:
    def of_floats(builder: Any, a: Any) -> Any:
        x = Vector(builder, a)
        return x.choose(">", 0, 1, x.choose("<", 0, -1, x.call("fabs"))).value

    def of_unsigned(builder: Any, a: Any) -> Any:
        return _MINIMUM["u"](builder, a, rows.uniform(a.type, 1))

    def of_signed(builder: Any, a: Any) -> Any:
        low, high = (rows.uniform(a.type, bound) for bound in (-1, 1))
        return _MAXIMUM["i"](builder, _MINIMUM["i"](builder, a, high), low)

    return row(row), _elementwise({"f": of_floats, "i": of_signed, "u": of_unsigned})


@intrinsic
def blend(typing: Any, flags: Any, a: Any, b: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        chosen = rows.regrouped(builder, args[0], flags, a)
        return rows.each_register(builder, builder.select, [chosen, *args[1:]])

    return a(flags, a, a), emit


@intrinsic
def keep(typing: Any, flag: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(value.bitwidth)
        # Through empty assembly, or LLVM would see the choice in this mask, and branch on it.
        mask = builder.sext(args[0], rows.I64)
        mask = builder.asm(ir.FunctionType(rows.I64, [rows.I64]), "", "=r,0", [mask], False)
        bits = builder.and_(builder.bitcast(args[1], word), builder.trunc(mask, word))
        return builder.bitcast(bits, args[1].type)

    return value(types.boolean, value), emit


@intrinsic
def shifted(typing: Any, buffer: Any, offset: Any) -> Any:
    return buffer(buffer, int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@intrinsic
def address(typing: Any, buffer: Any) -> Any:
    return int64(buffer), lambda context, builder, _, args: builder.ptrtoint(args[0], rows.I64)


@intrinsic
def real_parts(typing: Any, buffer: Any) -> Any:
    reals = pointer(buffer.dtype.underlying_float)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(reals))

    return reals(buffer), emit


@intrinsic
def splat(typing: Any, kind: Any, scalar: Any) -> Any:
    lanes = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return rows.repeated(builder, lanes, args[1])

    return lanes(kind, lanes.element), emit


@intrinsic
def cast(typing: Any, kind: Any, row: Any) -> Any:
    lanes = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return rows.converted(builder, args[1], row, lanes, context.get_value_type(lanes.element))

    return lanes(kind, row), emit


@intrinsic
def load(typing: Any, kind: Any, buffer: Any, offset: Any) -> Any:
    lanes = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, align = builder.gep(args[1], [args[2]]), lanes.element.bitwidth // 8
        return rows.join(builder, [rows.load_piece(builder, p, first, align) for p in lanes.pieces])

    return lanes(kind, buffer, int64), emit


@intrinsic
def store(typing: Any, buffer: Any, offset: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first = builder.gep(args[0], [args[1]])
        for piece, register in zip(row.pieces, rows.split(builder, args[2]), strict=True):
            rows.store_piece(builder, piece, first, row.element.bitwidth // 8, register)

    return types.void(buffer, int64, row), emit


@intrinsic
def stream(typing: Any, buffer: Any, offset: Any, row: Any) -> Any:
    """Other threads see these stores after an atomic operation, with which each task ends."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        first, hint = builder.gep(args[0], [args[1]]), builder.module.add_metadata([rows.I32(1)])
        for piece, register in zip(row.pieces, rows.split(builder, args[2]), strict=True):
            assert piece.used == piece.size
            place = builder.gep(first, [rows.I64(piece.start)])
            place = builder.bitcast(place, register.type.as_pointer())
            stored = builder.store(register, place, align=piece.size * row.element.bitwidth // 8)
            stored.set_metadata("nontemporal", hint)

    return types.void(buffer, int64, row), emit


@intrinsic
def prefetch(typing: Any, buffer: Any, offset: Any, lines: Any) -> Any:
    if not isinstance(lines, types.IntegerLiteral):
        # numba then tries again, with literal types.
        return None

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        rows.prefetch_lines(builder, builder.gep(args[0], [args[1]]), lines.literal_value)

    return types.void(buffer, int64, lines), emit


def _strided(builder: Any, buffer: Any, offset: Any, step: Any, width: int) -> list[Any]:
    offsets = (builder.add(offset, builder.mul(step, rows.I64(lane))) for lane in range(width))
    return [builder.gep(buffer, [place]) for place in offsets]


@intrinsic
def load_strided(typing: Any, kind: Any, buffer: Any, offset: Any, step: Any) -> Any:
    lanes = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = _strided(builder, args[1], args[2], args[3], lanes.width)
        return rows.from_elements(builder, lanes, [builder.load(place) for place in places])

    return lanes(kind, buffer, int64, int64), emit


@intrinsic
def store_strided(typing: Any, buffer: Any, offset: Any, step: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        places = _strided(builder, args[0], args[1], args[2], row.width)
        for value, place in zip(rows.elements(builder, row, args[3]), places, strict=True):
            builder.store(value, place)

    return types.void(buffer, int64, int64, row), emit
