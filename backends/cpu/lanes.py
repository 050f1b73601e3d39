"""A row of elements held in vector registers, as a numba type.

A row is a tuple of LLVM vectors, one a register, because LLVM breaks a vector whose length is no
power of two into scalars. The last one is only as wide as it must be, and masked if it is padded.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from tcompiler.native.memory import CACHE_LINE

I32, I64, BIT = ir.IntType(32), ir.IntType(64), ir.IntType(1)


class Piece(NamedTuple):
    """A register of `size` lanes, which holds `used` elements of the row from `start` on."""

    start: int
    used: int
    size: int

    def mask(self) -> Any:
        return ir.VectorType(BIT, self.size)([lane < self.used for lane in range(self.size)])


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, element: Any, width: int, per_register: int) -> None:
        self.element, self.width = element, width
        used = [
            (start, min(per_register, width - start)) for start in range(0, width, per_register)
        ]
        self.pieces = [Piece(start, n, 1 << (n - 1).bit_length()) for start, n in used]
        super().__init__(f"{element}x{width}/{per_register}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.element).get_value_type()
        registers = [ir.VectorType(element, piece.size) for piece in lanes.pieces]
        super().__init__(manager, lanes, ir.LiteralStructType(registers))


def split(builder: Any, row: Any) -> list[Any]:
    return [builder.extract_value(row, n) for n in range(len(row.type.elements))]


def join(builder: Any, registers: Sequence[Any]) -> Any:
    return cgutils.make_anonymous_struct(builder, registers)


def each_register(builder: Any, function: Callable[..., Any], rows: Sequence[Any]) -> Any:
    columns = zip(*(split(builder, row) for row in rows), strict=True)
    return join(builder, [function(*registers) for registers in columns])


def elements(builder: Any, lanes: Lanes, row: Any) -> Iterator[Any]:
    for piece, register in zip(lanes.pieces, split(builder, row), strict=True):
        for lane in range(piece.used):
            yield builder.extract_element(register, I32(lane))


def from_elements(builder: Any, lanes: Lanes, values: Sequence[Any]) -> Any:
    registers = []
    for piece in lanes.pieces:
        register = ir.VectorType(values[0].type, piece.size)(None)
        for lane in range(piece.used):
            register = builder.insert_element(register, values[piece.start + lane], I32(lane))
        registers.append(register)
    return join(builder, registers)


def call_llvm(builder: Any, name: str, overload: Any, result: Any, *args: Any) -> Any:
    """Call the LLVM intrinsic `name`, in its form for the type `overload`."""
    if isinstance(overload, ir.VectorType):
        suffix = f"v{overload.count}{overload.element.intrinsic_name}"
    else:
        suffix = overload.intrinsic_name
    signature = ir.FunctionType(result, [arg.type for arg in args])
    full_name = f"llvm.{name}.{suffix}" + ".p0" * name.startswith("masked")
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), args)


def load_piece(builder: Any, piece: Piece, first: Any, align: int) -> Any:
    kind = ir.VectorType(first.type.pointee, piece.size)
    place = builder.bitcast(builder.gep(first, [I64(piece.start)]), kind.as_pointer())
    if piece.used == piece.size:
        return builder.load(place, align=align)
    return call_llvm(
        builder, "masked.load", kind, kind, place, I32(align), piece.mask(), kind(None)
    )


def store_piece(builder: Any, piece: Piece, first: Any, align: int, register: Any) -> None:
    place = builder.bitcast(builder.gep(first, [I64(piece.start)]), register.type.as_pointer())
    if piece.used == piece.size:
        builder.store(register, place, align=align)
    else:
        arguments = (register, place, I32(align), piece.mask())
        call_llvm(builder, "masked.store", register.type, ir.VoidType(), *arguments)


def prefetch_lines(builder: Any, place: Any, lines: int) -> None:
    byte = builder.bitcast(place, ir.IntType(8).as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [byte.type, I32, I32, I32])
    hint = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for_reading, into_every_cache, of_data = I32(0), I32(3), I32(1)
    for line in range(lines):
        ahead = builder.gep(byte, [I64(line * CACHE_LINE)])
        builder.call(hint, [ahead, for_reading, into_every_cache, of_data])


def shuffle(builder: Any, register: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(register, register, ir.VectorType(I32, len(lanes))(list(lanes)))


def repeated(builder: Any, lanes: Lanes, scalar: Any) -> Any:
    one = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return join(builder, [shuffle(builder, one, [0] * piece.size) for piece in lanes.pieces])


def sum_across(builder: Any, lanes: Lanes, row: Any, add: Callable[[Any, Any], Any]) -> Any:
    """Add the registers pairwise, halving the widest until one lane is left."""
    pending = []
    for piece, register in zip(lanes.pieces, split(builder, row), strict=True):
        padded = piece.used < piece.size
        pending.append(
            builder.select(piece.mask(), register, register.type(None)) if padded else register
        )
    while len(pending) > 1 or pending[0].type.count > 1:
        pending.sort(key=lambda register: -register.type.count)
        widest = pending.pop(0)
        size = widest.type.count
        if pending and pending[0].type.count == size:
            pending.append(add(widest, pending.pop(0)))
        else:
            low, high = (shuffle(builder, widest, range(n, n + size // 2)) for n in (0, size // 2))
            pending.append(add(low, high))
    return builder.extract_element(pending[0], I32(0))


def converted(builder: Any, row: Any, source: Lanes, target: Lanes, element: Any) -> Any:
    """`row` in another element type, whose LLVM type is `element`."""
    before, after = source.element, target.element
    if isinstance(before, types.Float):
        instruction = builder.fpext if after.bitwidth > before.bitwidth else builder.fptrunc
    elif isinstance(after, types.Float):
        instruction = builder.sitofp if before.signed else builder.uitofp
    elif after.bitwidth > before.bitwidth:
        instruction = builder.sext if before.signed else builder.zext
    else:
        instruction = builder.trunc
    # LLVM turns this regrouping into shuffles, and folds those into loads.
    regrouped = from_elements(builder, target, list(elements(builder, source, row)))
    return each_register(
        builder, lambda r: instruction(r, ir.VectorType(element, r.type.count)), [regrouped]
    )
