"""Native functions that clear a run of elements, and add one to another as NumPy's `+=` does."""

import functools

from tcompiler.native.functions import Function, assembled
from tcompiler.native.memory import CACHE_LINE, DType

_START = """
define void @SYMBOL(ptr %frame) nounwind {
entry:
  %sums.slot = getelementptr i64, ptr %frame, i64 1
  %terms.slot = getelementptr i64, ptr %frame, i64 2
  %size.slot = getelementptr i64, ptr %frame, i64 3
  %sums = load ptr, ptr %sums.slot
  %terms = load ptr, ptr %terms.slot
  %size = load i64, ptr %size.slot
  br label %lines
"""
_LOOP = """
{name}:
  %{name}.at = phi i64 [{start}, %{before}], [%{name}.next, %{name}.add]
  %{name}.next = add i64 %{name}.at, {step}
  %{name}.fits = icmp sle i64 %{name}.next, %size
  br i1 %{name}.fits, label %{name}.add, label %{after}

{name}.add:
  %{name}.to = getelementptr i8, ptr %sums, i64 %{name}.at
  %{name}.from = getelementptr i8, ptr %terms, i64 %{name}.at
  %{name}.old = load {kind}, ptr %{name}.to, align 1
  %{name}.term = load {kind}, ptr %{name}.from, align 1
  %{name}.new = {add} {kind} %{name}.old, %{name}.term
  store {kind} %{name}.new, ptr %{name}.to, align 1
  br label %{name}
"""
_END = """
exit:
  ret void
}
"""
_CLEAR = """
define void @SYMBOL(ptr %frame) nounwind {
  %first.slot = getelementptr i64, ptr %frame, i64 1
  %size.slot = getelementptr i64, ptr %frame, i64 2
  %first = load ptr, ptr %first.slot
  %size = load i64, ptr %size.slot
  call void @llvm.memset.p0.i64(ptr %first, i8 0, i64 %size, i1 false)
  ret void
}

declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)
"""


@functools.cache
def clearer() -> Function:
    """Its frame has an address, and a size in bytes."""
    return assembled(_CLEAR)


@functools.cache
def adder(dtype: DType) -> Function:
    """Its frame has the addresses of the sums and of the terms, and their size in bytes."""
    size = dtype.itemsize // (2 if dtype.kind == "c" else 1)
    if dtype.kind in "fc":
        kind, add = {4: "float", 8: "double"}[size], "fadd"
    else:
        kind, add = f"i{8 * size}", "or" if dtype.kind == "b" else "add"
    loop = functools.partial(_LOOP.format, add=add)
    vector = f"<{CACHE_LINE // size} x {kind}>"
    lines = loop(name="lines", kind=vector, start=0, step=CACHE_LINE, before="entry", after="rest")
    rest = loop(name="rest", kind=kind, start="%lines.at", step=size, before="lines", after="exit")
    return assembled(_START + lines + rest + _END)
