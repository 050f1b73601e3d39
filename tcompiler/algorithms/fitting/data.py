"""The tensor that is to be decomposed, checked before any work."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import numpy.ma  # NumPy would import it in the middle of a call, which a fork could split.

from tcompiler.algorithms.fitting.blocks import Blocks, is_sparse
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.modes import indices_for
from tcompiler.backends.mpi.tensor import DistributedTensor, shares_of
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.kernel.conversion import asarray
from tcompiler.kernel.door import admit_tensor
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.kernel import cached_kernel
from tcompiler.kernel.ranks import Target
from tcompiler.native.blas import require_buffers
from tcompiler.native.memory import Array, DType, require
from tcompiler.records import record, replace
from tcompiler.storage.formats import SYMMETRIC
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor, copies_of, sparse

_FLOAT64 = np.dtype(np.float64)
# The mask of a decomposition that takes none, and whose refusals must not advise one.
_NOT_OFFERED = object()


@record(eq=False)
class Data:
    """`tensor` is finite, in float32 or float64, and zero wherever it is not observed.

    `mask` is None if every cell is observed, or else a dense array of bool, or a sparse tensor of
    ones. With a sparse mask, `tensor` is sparse and stores exactly the mask's entries.
    Both may be the caller's own memory, so neither is ever written to.
    The caller's tensor is `scale` times `tensor`, and the norms are those of `tensor`.
    On an MPI `target` both are distributed, with the same cuts.
    """

    tensor: Any
    mask: Any
    observed: int
    squared_norm: float
    labels: dict[str, Array] | None
    scale: float = 1.0
    target: Target | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def dtype(self) -> DType:
        dtype: DType = self.tensor.dtype
        return dtype

    @property
    def is_sparse(self) -> bool:
        return is_sparse(self.tensor)

    @property
    def norm(self) -> float:
        return math.sqrt(self.squared_norm)


def checked_data(
    X: Any,
    mask: Any = _NOT_OFFERED,
    *,
    target: Target | None = None,
    dtype: DType | None = None,
    least_modes: int = 2,
    rescale: bool = False,
    rounded_to: DType | None = None,
) -> Data:
    """`X` in `dtype`; by default float32 stays so, and all else becomes float64.

    `mask` is true where `X` is observed. The gaps of a NumPy masked array count as missing too.
    With `rescale`, very large or small values are brought near 1 by a power of two. Only then are
    they `rounded_to` a narrower type.
    """
    team, takes_mask = Team(target), mask is not _NOT_OFFERED
    mask = mask if takes_mask else None
    with team.together("data", mask is None):
        require_buffers(1)
        labels = X.labels if isinstance(X, SparseTensor | DistributedTensor) else None
        gaps = None
        if isinstance(X, np.ma.MaskedArray):
            X, gaps = X.data, np.ma.getmaskarray(X)
        tensor = _tensor("X", X, target)
        mask = None if mask is None else _tensor("mask", mask, target)
        _check_kinds(tensor, mask, least_modes)
        if team.grid and not (isinstance(team.grid, tuple) and len(team.grid) == tensor.ndim):
            raise InvalidValue(
                f"for a decomposition, grid has a number of parts for each of X's {tensor.ndim} "
                f"modes, and not {team.grid}"
            )
        team.check_same(tensor.shape, tensor.dtype, is_sparse(tensor), is_sparse(mask))
        blocks = Blocks(mask if is_sparse(mask) else tensor, target)
        own = blocks.of(tensor)
        block = _in_type(own, dtype or (own.dtype if own.dtype.kind == "f" else _FLOAT64))
        mask, observed = _checked_mask(mask, gaps, blocks, team)
        if mask is not None:
            block, mask = _observed_part(block, mask)
            mask = blocks.whole(mask)
        tensor = tensor if block is own and blocks.are_those_of(tensor) else blocks.whole(block)
        squared_norm, scale = _squared_norm(tensor, target), 1.0
        limits = np.finfo(rounded_to or tensor.dtype)
        # Whoever rescales wants room for products of squares.
        low, high = (float(end) ** (0.25 if rescale else 1) for end in (limits.tiny, limits.max))
        if not low < squared_norm < high:
            largest = _largest_value(block, blocks.corner, mask is not None, takes_mask, team)
            if not rescale:
                raise InvalidValue(
                    f"the values of X are too {'large' if largest > 1 else 'small'} to square in "
                    f"{limits.dtype} (the largest is {largest:.3g}); scale X first"
                )
            exponent = math.frexp(largest)[1] - 1
            tensor = blocks.whole(_mapped(block, lambda values: np.ldexp(values, -exponent)))
            squared_norm, scale = _squared_norm(tensor, target), 2.0**exponent
        if rounded_to not in (None, tensor.dtype):
            tensor = _in_type(tensor, limits.dtype)
            squared_norm = _squared_norm(tensor, target)
        return Data(tensor, mask, observed, squared_norm, labels, scale, target)


def _check_kinds(tensor: Any, mask: Any, least_modes: int) -> None:
    if tensor.dtype.kind == "c":
        raise InvalidType(f"X is {tensor.dtype}, and decompositions are of real tensors")
    if tensor.ndim < least_modes:
        raise InvalidValue(
            f"X has shape {tensor.shape}, and needs at least {counted(least_modes, 'mode')}"
        )
    if 0 in tensor.shape:
        raise InvalidValue(f"X is empty: its shape is {tensor.shape}")
    if mask is not None and mask.shape != tensor.shape:
        raise InvalidValue(f"mask has shape {mask.shape}, and X has shape {tensor.shape}")


def _squared_norm(tensor: Any, target: Target | None) -> float:
    subscripts = ",".join(indices_for(tensor.ndim))
    source = f"total = sum[{subscripts}]((X[{subscripts}] * one)^2)"
    kernel = cached_kernel(source, target, reproducible=True)
    return float(gathered(kernel(X=tensor, one=np.float64(1))))


def _tensor(name: str, value: Any, target: Target | None) -> Any:
    if isinstance(value, DistributedTensor):
        if shares_of(value).world is not Team(target).world:
            raise InvalidValue(
                f"{name} is distributed; pass the target that it lies on, or gather() it first"
            )
        if value.format != SYMMETRIC:
            return value
        cell = ",".join(indices_for(value.ndim))
        return driver_kernel(f"Y[{cell}] = X[{cell}]", target, "Y")(X=value)
    if not isinstance(value, SparseTensor):
        admitted = admit_tensor(name, value)
        value = admitted.to_dense() if isinstance(admitted, SymmetricTensor) else asarray(admitted)
    if isinstance(value, SparseTensor) and copies_of(value).primary.format.blocks:
        return value.to_format("coo")
    return value


def _in_type(tensor: Any, dtype: DType) -> Any:
    return tensor if tensor.dtype == dtype else _mapped(tensor, lambda values: values.astype(dtype))


def _mapped(tensor: Any, change: Callable[[Array], Array]) -> Any:
    layout = copies_of(tensor).primary if isinstance(tensor, SparseTensor) else None
    values = tensor if layout is None else layout.values
    require(values.size * _FLOAT64.itemsize, "a floating-point copy of X")
    with np.errstate(all="ignore"):
        values = change(values)
    return values if layout is None else SparseTensor(replace(layout, values=values))


def _checked_mask(mask: Any, gaps: Array | None, blocks: Blocks, team: Team) -> tuple[Any, int]:
    """The mask's block as bool or as the pattern of its true cells, and how many all have."""
    gaps, shape = None if gaps is None else blocks.of(gaps, "the mask of X"), blocks.shape
    if mask is not None:
        mask = blocks.of(mask, "mask")
        flags = mask.values if isinstance(mask, SparseTensor) else mask
        if flags.dtype != bool and (other := (flags != 0) & (flags != 1)).any():
            raise InvalidValue(
                f"mask holds {flags[other][0]}; it is true or 1 where X is observed, "
                "and false or 0 elsewhere"
            )
        flags = flags.astype(bool, copy=False)
        if isinstance(mask, SparseTensor):
            flags = flags if gaps is None else flags & ~gaps[mask.coords]
            mask = sparse([column[flags] for column in mask.coords], True, mask.shape)
        else:
            mask = flags if gaps is None else flags & ~gaps
    elif gaps is not None:
        mask = ~gaps
    else:
        return None, math.prod(shape)
    observed = mask.nnz if isinstance(mask, SparseTensor) else int(np.count_nonzero(mask))
    if not (observed := sum(team.everyones(observed))):
        raise InvalidValue("no cell of X is observed: mask must be true where X is known")
    return (None if observed == math.prod(shape) else mask), observed


def _observed_part(tensor: Any, mask: Any) -> tuple[Any, Any]:
    shape, dtype = tensor.shape, tensor.dtype
    if isinstance(mask, np.ndarray):
        if isinstance(tensor, np.ndarray):
            require(tensor.nbytes, "a copy of X without its missing values")
            return np.where(mask, tensor, 0), mask
        kept = mask[tensor.coords]
        return sparse([c[kept] for c in tensor.coords], tensor.values[kept], shape), mask
    if isinstance(tensor, np.ndarray):
        values = tensor[mask.coords]
    else:
        both = [np.concatenate(pair) for pair in zip(tensor.coords, mask.coords, strict=True)]
        in_mask = sparse(both, np.arange(len(both[0])) >= tensor.nnz, shape).values
        padded = np.concatenate([tensor.values, np.zeros(mask.nnz, dtype)])
        values = sparse(both, padded, shape).values[in_mask]
    return sparse(mask.coords, values, shape), _in_type(mask, dtype)


def _largest_value(
    block: Any, corner: tuple[int, ...], masked: bool, takes_mask: bool, team: Team
) -> float:
    """The largest magnitude, which must be finite and not zero."""
    values = block.values if is_sparse(block) else block
    count, first = int(np.count_nonzero(bad := ~np.isfinite(values))), None
    if count:
        at = np.unravel_index(np.argmax(bad), bad.shape)
        place = [column[at] for column in block.coords] if is_sparse(block) else at
        first = tuple(int(a) + b for a, b in zip(place, corner, strict=True)), float(values[at])
    largest = max(float(values.max(initial=0)), -float(values.min(initial=0)))
    counts, firsts, largests = zip(*team.everyones((count, first, largest)), strict=True)
    if count := sum(counts):
        cell, value = min(filter(None, firsts))
        more = f", and {count - 1:,} more that are not finite" * (count > 1)
        advice = "mask must be false there" if masked else "leave missing values out with a mask"
        advice = advice if takes_mask else "fill missing values in first"
        raise InvalidValue(f"X holds {value} at {cell}{more}; {advice}")
    if not any(largests):
        raise InvalidValue(f"X is empty: it has no nonzero entry{' that is observed' * masked}")
    return float(max(largests))
