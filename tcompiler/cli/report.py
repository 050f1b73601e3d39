"""Tensors and times as text."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.blocks import is_sparse
from tcompiler.errors import counted
from tcompiler.io.problems import quoted
from tcompiler.native.memory import Array
from tcompiler.native.sizes import format_bytes
from tcompiler.planner.reasons import format_seconds
from tcompiler.storage import packing
from tcompiler.storage.formats import SYMMETRIC
from tcompiler.storage.symmetric import SymmetricTensor, offsets_of, packed_of
from tcompiler.storage.tensor import SparseTensor, copies_of

_ENTRIES_SHOWN = 10
_LABELS_SHOWN = 6
_DENSE_SHOWN = 200
_CHUNK = 1 << 17


def heading(tensor: Any) -> str:
    shape = " x ".join(map(str, tensor.shape)) or "scalar"
    if is_sparse(tensor):
        return f"sparse {shape} {tensor.dtype}, {counted(tensor.nnz, 'entry')}"
    if isinstance(tensor, SymmetricTensor) or getattr(tensor, "format", None) == SYMMETRIC:
        unique = packing.packed_size(tensor.ndim, tensor.shape[0])
        return f"symmetric {shape} {tensor.dtype}, {counted(unique, 'unique entry')}"
    return f"dense {shape} {tensor.dtype}"


def _repeats(tensor: Array | SymmetricTensor, size: int) -> Iterator[tuple[slice, Array | int]]:
    """Runs of the stored values, and how many entries each value stands for."""
    for start in range(0, size, _CHUNK):
        run = slice(start, min(start + _CHUNK, size))
        if isinstance(tensor, SymmetricTensor):
            yield (
                run,
                packing.multiplicities(packing.coordinates_at(start, run.stop, offsets_of(tensor))),
            )
        else:
            yield run, 1


def _figures(values: Array | SymmetricTensor) -> str:
    flat = packed_of(values) if isinstance(values, SymmetricTensor) else values.ravel("K")
    if not flat.size:
        return "no values"
    wide, total, squares = np.result_type(flat.dtype, np.float64), 0.0, 0.0
    with np.errstate(all="ignore"):
        for run, repeats in _repeats(values, flat.size):
            part = flat[run].astype(wide)
            total += (part * repeats).sum()
            squares += (np.square(np.abs(part)) * repeats).sum()
        figures = {"sum": total, "norm": math.sqrt(squares)}
        if flat.dtype.kind != "c":
            figures |= {"min": float(flat.min()), "max": float(flat.max())}
    return ", ".join(f"{name} {value:.12g}" for name, value in figures.items())


def describe_result(name: str, tensor: Any, *, with_values: bool) -> str:
    if not tensor.ndim:
        return f"{name} = {tensor}"
    sparse = isinstance(tensor, SparseTensor)
    title = f"{name}: {heading(tensor)}"
    if sparse and copies_of(tensor).primary.format.blocks:
        # The padding in blocks is no entry.
        tensor = tensor.to_format("coo")
    lines = [f"{title}; {_figures(copies_of(tensor).primary.values if sparse else tensor)}"]
    if with_values and isinstance(tensor, SymmetricTensor):
        lines += _unique_entries(name, tensor)
    elif with_values and sparse:
        lines += _first_entries(name, tensor)
    elif with_values:
        lines.append(np.array2string(tensor, max_line_width=100, threshold=_DENSE_SHOWN))
    return "\n".join(lines)


def _first_entries(name: str, tensor: SparseTensor) -> list[str]:
    """In stored order, as sorting a large result only to show a few entries would be slow."""
    layout, shown = copies_of(tensor).primary, min(tensor.nnz, _ENTRIES_SHOWN)
    if not shown:
        return []
    leaves, *within = np.unravel_index(np.arange(shown), layout.values.shape)
    block = dict(zip(layout.format.block, within, strict=True))
    columns = [
        block[m] if m in block else layout.coordinates_at(leaves, m) for m in range(tensor.ndim)
    ]
    lines = [
        f"  {name}[{','.join(str(column[n]) for column in columns)}] = {layout.values.flat[n]}"
        for n in range(shown)
    ]
    return lines + _more(tensor.nnz - shown)


def _unique_entries(name: str, tensor: SymmetricTensor) -> list[str]:
    packed = packed_of(tensor)
    shown = len(packed) if len(packed) <= _DENSE_SHOWN else _ENTRIES_SHOWN
    entries = packing.coordinates_at(0, shown, offsets_of(tensor)).T.tolist()
    lines = [f"  {name}[{','.join(map(str, at))}] = {packed[n]!s}" for n, at in enumerate(entries)]
    return lines + _more(len(packed) - shown)


def _more(count: int) -> list[str]:
    return [f"  ... and {count:,} more; -o writes them all"] * (count > 0)


def describe_file(path: str, tensor: Any) -> str:
    lines = [f"{path}: {heading(tensor)}"]
    if isinstance(tensor, SymmetricTensor):
        dense = format_bytes(math.prod(tensor.shape) * tensor.dtype.itemsize)
        lines.append(f"  {format_bytes(tensor.nbytes)} in memory, and {dense} if expanded")
        return "\n".join([*lines, f"  {_figures(tensor)}"])
    if not isinstance(tensor, SparseTensor):
        lines.append(
            f"  {format_bytes(tensor.nbytes)} in memory, "
            f"{counted(int(np.count_nonzero(tensor)), 'nonzero')}"
        )
        return "\n".join([*lines, f"  {_figures(tensor)}"])
    size = sum(array.nbytes for array in copies_of(tensor).primary.arrays())
    density = tensor.nnz / max(math.prod(tensor.shape), 1)
    lines += [
        f"  {format_bytes(size)} in memory, density {density:.3g}",
        f"  {_figures(tensor.values)}",
    ]
    labels = [*(tensor.labels or {}).items()]
    for mode, (extent, column) in enumerate(zip(tensor.shape, tensor.coords, strict=True)):
        counts = np.unique(column, return_counts=True)[1]
        lines.append(
            f"  mode {mode}: extent {extent:,}, {counted(len(counts), 'slice')} in use, "
            f"the fullest with {counted(counts.max(initial=0), 'entry')}"
        )
        if labels:
            lines.append(f"    {quoted(labels[mode][0])}: {some_labels(labels[mode][1])}")
    return "\n".join(lines)


def some_labels(labels: Array) -> str:
    """The first few and the last."""
    shown = labels if len(labels) <= _LABELS_SHOWN else labels[[*range(_LABELS_SHOWN - 2), -1]]
    texts = [label_text(label) for label in shown]
    if len(shown) < len(labels):
        texts.insert(-1, "...")
    return ", ".join(texts)


def label_text(label: Any) -> str:
    return str(label) if np.asarray(label).dtype.kind in "biufM" else quoted(str(label))


def describe_times(title: str, seconds: Mapping[str, float]) -> str:
    rows = {**seconds, "in all": sum(seconds.values())}
    return "\n".join([title, *(f"  {format_seconds(t):>9}  {what}" for what, t in rows.items())])


def describe_cycles(title: str, cycles: Mapping[str, int]) -> str:
    rows = {phase.replace("_", " "): count for phase, count in cycles.items() if phase != "total"}
    rows["in all"] = cycles["total"]
    return "\n".join([title, *(f"  {count:>13,}  {what}" for what, count in rows.items())])
