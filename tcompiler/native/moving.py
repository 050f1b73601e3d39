"""Copying runs of rows from one array to another, on several threads."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.native import pool
from tcompiler.native.functions import obtain
from tcompiler.native.memory import Array, address

_COPY = """
define void @SYMBOL(ptr %frame) nounwind {
  %arguments = getelementptr i64, ptr %frame, i64 1
  %all = load { ptr, ptr, i64 }, ptr %arguments
  %target = extractvalue { ptr, ptr, i64 } %all, 0
  %source = extractvalue { ptr, ptr, i64 } %all, 1
  %bytes = extractvalue { ptr, ptr, i64 } %all, 2
  call void @llvm.memcpy.p0.p0.i64(ptr %target, ptr %source, i64 %bytes, i1 false)
  ret void
}
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
"""


def _translate(symbol: str) -> Any:
    import llvmlite.binding as llvm

    return llvm.parse_assembly(_COPY.replace("SYMBOL", symbol))


def copy_runs(
    sources: Sequence[Array],
    targets: Sequence[Array],
    runs: tuple[Array, Array, Array],
    threads: int,
) -> None:
    """For each pair of contiguous arrays; `runs` is their first rows, new places and lengths."""
    frames = np.zeros((len(runs[0]), len(sources), 4), np.int64)
    for n, (source, target) in enumerate(zip(sources, targets, strict=True)):
        row = source.itemsize * math.prod(source.shape[1:])
        firsts, places, lengths = (part * row for part in runs)
        frames[:, n, 1:] = np.transpose(
            [address(target) + places, address(source) + firsts, lengths]
        )
    pool.run(obtain(_COPY, _translate), frames.reshape(-1, 4), threads)
