"""The call of `cblas_?gemm`, through an address, for generated source."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from tcompiler.backends.cpu.lanes import I64
from tcompiler.native.compiler import intrinsic

_ROW_MAJOR, _NOT_TRANSPOSED = 101, 111


@intrinsic
def gemm(
    typing: Any,
    address: Any,
    flips_a: Any,
    flips_b: Any,
    m: Any,
    n: Any,
    k: Any,
    a: Any,
    a_pitch: Any,
    b: Any,
    b_pitch: Any,
    adds: Any,
    c: Any,
    c_pitch: Any,
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        scales = [
            context.cast(builder, flag, types.boolean, c.dtype)
            for flag in (cgutils.true_bit, args[10])
        ]
        if isinstance(c.dtype, types.Complex):
            scales = [cgutils.alloca_once_value(builder, scale) for scale in scales]
        flips = [builder.add(I64(_NOT_TRANSPOSED), flip) for flip in args[1:3]]
        # Each integer has a 64-bit register or slot, so a library that reads 32 bits is served too.
        passed = [
            I64(_ROW_MAJOR),
            *flips,
            *args[3:6],
            scales[0],
            *args[6:10],
            scales[1],
            *args[11:],
        ]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in passed])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), passed)

    word = types.int64
    return types.void(*[word] * 6, a, word, b, word, types.boolean, c, word), emit
