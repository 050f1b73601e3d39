"""A row of elements held in vector registers, as a numba type.

A row is a tuple of LLVM vectors, one a register, because LLVM breaks a vector whose length is no
power of two into scalars. The last one is only as wide as it must be, and masked if it is padded.
A row of flags is cut like one of doubles, whatever was compared to make it.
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
        self.element, self.width, self.per_register = element, width, per_register
        used = [
            (start, min(per_register, width - start)) for start in range(0, width, per_register)
        ]
        self.pieces = [Piece(start, n, 1 << (n - 1).bit_length()) for start, n in used]
        super().__init__(f"{element}x{width}/{per_register}")

    @property
    def flags(self) -> "Lanes":
        """The type of a comparison of two such rows."""
        if self.element == types.boolean:
            return self
        return Lanes(types.boolean, self.width, self.per_register * self.element.bitwidth // 64)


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


def one_lane(builder: Any, scalar: Any) -> Any:
    return builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))


def repeated(builder: Any, lanes: Lanes, scalar: Any) -> Any:
    one = one_lane(builder, scalar)
    return join(builder, [shuffle(builder, one, [0] * piece.size) for piece in lanes.pieces])


def uniform(kind: Any, number: float) -> Any:
    """A constant of the vector type `kind`."""
    return kind([kind.element(number)] * kind.count)


def regrouped(builder: Any, row: Any, source: Lanes, target: Lanes) -> Any:
    """The same elements, cut into vectors as `target` is."""
    if source.pieces == target.pieces:
        return row
    registers = split(builder, row)

    def part(start: int, size: int) -> Any:
        n = min(start // source.per_register, len(registers) - 1)
        piece = source.pieces[n]
        if size <= piece.size or n == len(registers) - 1:
            first = start - piece.start
            return shuffle(
                builder, registers[n], [(first + lane) % piece.size for lane in range(size)]
            )
        low, high = part(start, size // 2), part(start + size // 2, size // 2)
        return builder.shuffle_vector(low, high, ir.VectorType(I32, size)([*range(size)]))

    return join(builder, [part(piece.start, piece.size) for piece in target.pieces])


def fold_across(
    builder: Any, lanes: Lanes, row: Any, combine: Callable[[Any, Any], Any], neutral: int | None
) -> Any:
    """Combine the registers pairwise, halving the widest until one lane is left.

    Padding is replaced by `neutral`, or without one, by elements that then count twice.
    """
    *pending, last = split(builder, row)
    piece = lanes.pieces[-1]
    if piece.used == piece.size:
        pending.append(last)
    elif neutral is None:
        pending.append(shuffle(builder, last, [lane % piece.used for lane in range(piece.size)]))
    else:
        pending.append(builder.select(piece.mask(), last, uniform(last.type, neutral)))
    while len(pending) > 1 or pending[0].type.count > 1:
        pending.sort(key=lambda register: -register.type.count)
        widest = pending.pop(0)
        size = widest.type.count
        if pending and pending[0].type.count == size:
            pending.append(combine(widest, pending.pop(0)))
        else:
            low, high = (shuffle(builder, widest, range(n, n + size // 2)) for n in (0, size // 2))
            pending.append(combine(low, high))
    return builder.extract_element(pending[0], I32(0))


def converted(builder: Any, row: Any, source: Lanes, target: Lanes, element: Any) -> Any:
    """`row` in another element type, whose LLVM type is `element`."""
    before, after = source.element, target.element
    if after == types.boolean:
        compare = builder.fcmp_unordered if before in types.real_domain else builder.icmp_unsigned
        flags = each_register(builder, lambda r: compare("!=", r, r.type(None)), [row])
        return regrouped(builder, flags, source, target)
    if before == types.boolean:
        instruction = builder.uitofp if isinstance(after, types.Float) else builder.zext
    elif isinstance(before, types.Float):
        instruction = builder.fpext if after.bitwidth > before.bitwidth else builder.fptrunc
    elif isinstance(after, types.Float):
        instruction = builder.sitofp if before.signed else builder.uitofp
    elif after.bitwidth > before.bitwidth:
        instruction = builder.sext if before.signed else builder.zext
    else:
        instruction = builder.trunc
    row = regrouped(builder, row, source, target)
    return each_register(
        builder, lambda r: instruction(r, ir.VectorType(element, r.type.count)), [row]
    )
