"""The CSF baseline: the loop nest of SPLATT and TACO in numba, for any order and run-time rank."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numba
import numpy as np

import tcompiler as tc


@numba.njit(nogil=True)
def _clear(elements: np.ndarray) -> None:
    """As a plain loop this becomes memset; an assignment to a slice does not."""
    for n in range(len(elements)):
        elements[n] = 0.0


@numba.njit(nogil=True)
def _row_buffer(rank: int) -> np.ndarray:
    """On cache lines of its own, so that threads do not fight over them."""
    raw = np.empty(rank + 24)
    start = 8 + (64 - np.int64(raw.ctypes.data) % 64) % 64 // 8
    return raw[start : start + rank]


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy that starts on a cache line, as SPLATT's matrices do."""
    raw = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, raw, -raw.ctypes.data % 64)
    copy[...] = array
    return copy


@functools.cache
def _nest(order: int) -> Callable[..., None]:
    """One loop a level, each summing its children's rows into a buffer of its own."""
    leaf = order - 1
    lines = ["for n0 in range(first, last):", "    sum0 = out[ids0[n0]]"]
    for level in range(1, order):
        pad = "    " * level
        lines.append(
            f"{pad}for n{level} in range(ptr{level}[n{level - 1}], ptr{level}[n{level - 1} + 1]):"
        )
        lines += [f"{pad}    sum{level}[:] = 0.0"] * (level < leaf)
    for level in range(leaf, 0, -1):
        pad, weight = "    " * (level + 1), "value" if level == leaf else f"sum{level}[r]"
        lines += [f"{pad}value = values[n{level}]"] * (level == leaf)
        lines.append(f"{pad}row = factor{level}[ids{level}[n{level}]]")
        lines.append(f"{pad}for r in range(rank):")
        lines.append(f"{pad}    sum{level - 1}[r] += {weight} * row[r]")
    setup = ["rank = out.shape[1]", *(f"sum{level} = row_buffer(rank)" for level in range(1, leaf))]
    levels = ", ".join(f"ptr{n}, ids{n}, factor{n}" for n in range(1, order))
    arguments = f"out, values, ids0, {levels}"
    source = "\n    ".join([f"def walk(first, last, {arguments}):", *setup, *lines]) + (
        f"\ndef spread(cuts, rows, {arguments}):"
        "\n    for part in numba.prange(len(cuts) - 1):"
        "\n        clear(out[rows[part] : rows[part + 1]].reshape(-1))"
        f"\n        walk(cuts[part], cuts[part + 1], {arguments})"
    )
    namespace = {"np": np, "numba": numba, "clear": _clear, "row_buffer": _row_buffer}
    exec(source, namespace)
    namespace["walk"] = numba.njit(namespace["walk"], fastmath=True, nogil=True)
    serial, parallel = (numba.njit(namespace["spread"], parallel=flag) for flag in (False, True))
    return lambda cuts, *rest: (parallel if len(cuts) > 2 else serial)(cuts, *rest)


class Csf:
    """A tensor compressed in one mode order, for the MTTKRP of the first of those modes."""

    def __init__(self, tensor: tc.SparseTensor, order: Sequence[int]) -> None:
        self.order, self.extent = order, tensor.shape[order[0]]
        permutation = np.lexsort([tensor.coords[mode] for mode in reversed(order)])
        self.values = tensor.values[permutation]
        new = np.zeros(tensor.nnz, bool)
        new[0] = True
        self.ids, firsts = [], []
        for mode in order:
            column = tensor.coords[mode][permutation]
            new[1:] |= column[1:] != column[:-1]
            firsts.append(np.flatnonzero(new))
            self.ids.append(column[firsts[-1]])
        self.pointers = [
            np.append(below.searchsorted(above), len(below))
            for above, below in itertools.pairwise(firsts)
        ]
        self.slice_starts = firsts[0]

    def mttkrp(self, factors: Sequence[np.ndarray], threads: int) -> Callable[[], np.ndarray]:
        """A call with all its set-up done: aligned matrices, and slices split by entries."""
        factors = [aligned(factor) for factor in factors]
        out = factors[self.order[0]]
        shares = np.arange(threads + 1) * len(self.values) / threads
        ends = np.append(self.slice_starts, len(self.values))
        cuts = np.abs(ends[:, None] - shares).argmin(axis=0)
        rows = np.append(self.ids[0], self.extent)[cuts]
        rows[0] = 0
        levels = zip(self.pointers, self.ids[1:], (factors[m] for m in self.order[1:]), strict=True)
        arguments = (
            cuts,
            rows,
            out,
            self.values,
            self.ids[0],
            *(a for level in levels for a in level),
        )
        nest = _nest(len(self.order))

        def call() -> np.ndarray:
            nest(*arguments)
            return out

        return call


def orders(shape: Sequence[int], mode: int) -> list[tuple[int, ...]]:
    """The orders worth trying: the modes as they come, and SPLATT's, shortest first."""
    others = [m for m in range(len(shape)) if m != mode]
    return list({(mode, *others), (mode, *sorted(others, key=shape.__getitem__))})
