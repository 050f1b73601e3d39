"""Tensors and times as text."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.io.problems import quoted
from tcompiler.native.memory import Array, format_bytes
from tcompiler.planner.reasons import format_seconds
from tcompiler.storage.tensor import SparseTensor, copies_of

_ENTRIES_SHOWN = 10
_LABELS_SHOWN = 6
_CHUNK = 1 << 20


def heading(tensor: Any) -> str:
    shape = " x ".join(map(str, tensor.shape)) or "scalar"
    if isinstance(tensor, SparseTensor):
        return f"sparse {shape} {tensor.dtype}, {tensor.nnz:,} entries"
    return f"dense {shape} {tensor.dtype}"


def _figures(values: Array) -> str:
    if not values.size:
        return "no values"
    flat, wide = values.ravel("K"), np.result_type(values.dtype, np.float64)
    with np.errstate(all="ignore"):
        parts = (np.abs(flat[n : n + _CHUNK].astype(wide)) for n in range(0, flat.size, _CHUNK))
        norm = math.sqrt(sum(float(np.square(part).sum()) for part in parts))
        figures = {"sum": flat.sum(dtype=wide), "norm": norm}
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
    if with_values and sparse:
        lines += _first_entries(name, tensor)
    elif with_values:
        lines.append(np.array2string(tensor, max_line_width=100, threshold=200))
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
    return lines + [f"  ... and {tensor.nnz - shown:,} more; -o writes them all"] * (
        tensor.nnz > shown
    )


def describe_file(path: str, tensor: Any) -> str:
    lines = [f"{path}: {heading(tensor)}"]
    if not isinstance(tensor, SparseTensor):
        lines.append(
            f"  {format_bytes(tensor.nbytes)} in memory, {np.count_nonzero(tensor):,} nonzeros"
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
            f"  mode {mode}: extent {extent:,}, {len(counts):,} slices in use, "
            f"the fullest with {counts.max(initial=0):,} entries"
        )
        if labels:
            lines.append(f"    {quoted(labels[mode][0])}: {_some_labels(labels[mode][1])}")
    return "\n".join(lines)


def _some_labels(labels: Array) -> str:
    """The first few and the last."""
    shown = labels if len(labels) <= _LABELS_SHOWN else labels[[*range(_LABELS_SHOWN - 2), -1]]
    texts = [str(label) if labels.dtype.kind in "biufM" else quoted(str(label)) for label in shown]
    if len(shown) < len(labels):
        texts.insert(-1, "...")
    return ", ".join(texts)


def describe_times(title: str, seconds: Mapping[str, float]) -> str:
    rows = {**seconds, "in all": sum(seconds.values())}
    return "\n".join([title, *(f"  {format_seconds(t):>9}  {what}" for what, t in rows.items())])
