"""The functions that generated source calls."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import int64, types
from numba.extending import lower_builtin, type_callable

from tcompiler.backends.cpu import lanes as rows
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
    "advance",
    "cast",
    "complex_power",
    "complex_sign",
    "fma",
    "gemm",
    "integer_power",
    "keep",
    "load",
    "load_strided",
    "maximum",
    "minimum",
    "pointer",
    "prefetch",
    "real_parts",
    "search",
    "shifted",
    "splat",
    "sqrt",
    "store",
    "store_strided",
    "times_i",
    "total",
]

# Given a builder and LLVM scalars or vectors, emits one operation on them.
Emit = Callable[..., Any]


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


_overload(operator.add, 2, _instruction("fadd"), _instruction("add"))
_overload(operator.sub, 2, _instruction("fsub"), _instruction("sub"))
_overload(operator.mul, 2, _instruction("fmul"), _instruction("mul"))
_overload(operator.truediv, 2, _instruction("fdiv"))
_overload(operator.neg, 1, _instruction("fneg"), lambda builder, a: builder.sub(a.type(None), a))
_overload(abs, 1, _llvm("fabs"), _llvm("abs", rows.BIT(0)))


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    return c(c, c, c), _elementwise({"f": _llvm("fmuladd")})


@intrinsic
def sqrt(typing: Any, a: Any) -> Any:
    return a(a), _elementwise({"f": _llvm("sqrt")})


@intrinsic
def maximum(typing: Any, a: Any, b: Any) -> Any:
    return a(a, a), _elementwise({"f": _llvm("maximum"), "i": _llvm("smax"), "u": _llvm("umax")})


@intrinsic
def minimum(typing: Any, a: Any, b: Any) -> Any:
    return a(a, a), _elementwise({"f": _llvm("minimum"), "i": _llvm("smin"), "u": _llvm("umin")})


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
def total(typing: Any, row: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        add = builder.fadd if _kind(row.element) == "f" else builder.add
        return rows.sum_across(builder, row, args[0], add)

    return row.element(row), emit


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
