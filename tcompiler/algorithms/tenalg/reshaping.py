"""Unfolding, folding and vectorising, in TensorLy's order: the last mode varies fastest."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.blocks import is_sparse
from tcompiler.algorithms.modes import checked_mode
from tcompiler.algorithms.tenalg.runner import entries, reshaper_for
from tcompiler.errors import InvalidValue
from tcompiler.kernel.ranks import Target
from tcompiler.native.shortage import within_memory
from tcompiler.storage.elements import MAX_MODES, checked_shape, coordinate_type
from tcompiler.storage.tensor import from_entries


@within_memory
def unfold(tensor: Any, mode: int, *, target: Target | None = None) -> Any:
    """The matrix whose rows are the slices along `mode`. An array gives a view where it can."""
    runner = reshaper_for("unfold", target)
    X = runner.admit("tensor", tensor)
    mode = checked_mode(mode, len(X.shape), "tensor")
    return runner.merged(X, [[mode], [n for n in range(len(X.shape)) if n != mode]])


@within_memory
def fold(
    unfolded_tensor: Any, mode: int, shape: Iterable[int], *, target: Target | None = None
) -> Any:
    """The tensor of `shape` that has this unfolding along `mode`. An array gives a view."""
    M = reshaper_for("fold", target).admit("unfolded_tensor", unfolded_tensor)
    extents = checked_shape(shape)
    if len(extents) > MAX_MODES:
        raise InvalidValue(f"a tensor has at most {MAX_MODES} modes, not {len(extents)}")
    mode = checked_mode(mode, len(extents), "shape")
    others = extents[:mode] + extents[mode + 1 :]
    if M.shape != (wanted := (extents[mode], math.prod(others))):
        raise InvalidValue(
            f"shape {extents} unfolds along mode {mode} to {wanted}, "
            f"and unfolded_tensor has shape {M.shape}"
        )
    if not is_sparse(M):
        return np.moveaxis(np.asarray(M).reshape(extents[mode], *others), 0, mode)
    (rows, rest), values = entries(M)
    columns = []
    for extent in others[::-1]:
        rest, column = np.divmod(rest, np.int64(max(extent, 1)))
        columns.append(column.astype(coordinate_type(extent)))
    columns.reverse()
    columns.insert(mode, rows.astype(coordinate_type(extents[mode])))
    return from_entries([*columns, values], extents)


def vectorize(tensor: Any, *, target: Target | None = None) -> Any:
    """The vector of all entries, in row-major order. An array gives a view where it can."""
    runner = reshaper_for("vectorize", target)
    X = runner.admit("tensor", tensor)
    return runner.merged(X, [range(len(X.shape))])
