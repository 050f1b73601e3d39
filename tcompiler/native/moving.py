"""Moving runs of rows within arrays, or from some arrays to others, on several threads."""

import math
from collections.abc import Sequence

import numpy as np

from tcompiler.native import pool
from tcompiler.native.functions import assembled
from tcompiler.native.memory import Array, address

# The frame has the target, the source, the bytes of a row, and where the runs start and stop.
_MOVE = """
%run = type { i64, i64, i64 }
define void @SYMBOL(ptr %frame) nounwind {
entry:
  %arguments = getelementptr i64, ptr %frame, i64 1
  %all = load { ptr, ptr, i64, ptr, ptr }, ptr %arguments
  %target = extractvalue { ptr, ptr, i64, ptr, ptr } %all, 0
  %source = extractvalue { ptr, ptr, i64, ptr, ptr } %all, 1
  %row = extractvalue { ptr, ptr, i64, ptr, ptr } %all, 2
  %first = extractvalue { ptr, ptr, i64, ptr, ptr } %all, 3
  %stop = extractvalue { ptr, ptr, i64, ptr, ptr } %all, 4
  br label %move
move:
  %this = phi ptr [%first, %entry], [%next, %move]
  %run = load %run, ptr %this
  %from.row = extractvalue %run %run, 0
  %to.row = extractvalue %run %run, 1
  %rows = extractvalue %run %run, 2
  %from.byte = mul i64 %from.row, %row
  %to.byte = mul i64 %to.row, %row
  %bytes = mul i64 %rows, %row
  %from = getelementptr i8, ptr %source, i64 %from.byte
  %to = getelementptr i8, ptr %target, i64 %to.byte
  call void @llvm.memmove.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  %next = getelementptr %run, ptr %this, i64 1
  %done = icmp eq ptr %next, %stop
  br i1 %done, label %exit, label %move
exit:
  ret void
}
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
"""


def move_runs(
    sources: Sequence[Array],
    targets: Sequence[Array],
    runs: list[tuple[int, int, int]],
    threads: int,
) -> None:
    """Each run is its first row, its new place and its length. Within one array they go in turn."""
    table, frames = np.array(runs, np.int64), []
    first, step = address(table), table.strides[0]
    for source, target in zip(sources, targets, strict=True):
        row, each = (
            source.itemsize * math.prod(source.shape[1:]),
            len(runs) if source is target else 1,
        )
        for run in range(0, len(runs), each):
            span = first + run * step, first + (run + each) * step
            frames.append((0, address(target), address(source), row, *span))
    pool.run(assembled(_MOVE), np.array(frames, np.int64), threads)
