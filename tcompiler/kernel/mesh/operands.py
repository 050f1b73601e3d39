"""Operands and results as the mesh's host holds them: flat float32, with patterns apart."""

import hashlib
import math
from collections.abc import Collection, Hashable, Mapping
from typing import Any

import numpy as np

from tcompiler.backends.wse.emitter.results import coordinates_of
from tcompiler.errors import InvalidValue
from tcompiler.ir.numbers import evaluate_number, is_number
from tcompiler.ir.printing import show
from tcompiler.ir.promotion import Type
from tcompiler.kernel.devices import token_of
from tcompiler.kernel.door import refuse_distributed
from tcompiler.kernel.mesh.integers import check_integers
from tcompiler.kernel.operands import describe
from tcompiler.kernel.spec import Spec
from tcompiler.native.host import usable_cores
from tcompiler.native.memory import Array, DType, allocate, require
from tcompiler.planner.mesh.entries import Pattern
from tcompiler.planner.mesh.plan import Known, MeshPlan
from tcompiler.planner.mesh.staging import F32, Staged, past_float32
from tcompiler.planner.program import Request, require_packed
from tcompiler.planner.tensors import Tensor
from tcompiler.records import replace
from tcompiler.storage import convert, packing
from tcompiler.storage.copies import Borrowed, Copies
from tcompiler.storage.formats import coo, is_symmetric, parse_format
from tcompiler.storage.symmetric import SymmetricTensor, from_packed
from tcompiler.storage.tensor import SparseTensor, copies_of, sparse


def held(operands: Mapping[str, Any], request: Request) -> dict[str, Any]:
    """With symmetric operands expanded, and dense ones listed where `formats` says so."""
    refuse_distributed(operands)
    values = dict(operands)
    for name, value in operands.items():
        if name in request.symmetric:
            require_packed(name, describe(value, None, True))
        if isinstance(value, SymmetricTensor):
            value = value.to_dense()
        elif isinstance(value, Spec) and is_symmetric(value.format):
            value = Spec(value.shape, value.dtype)
        if request.formats.get(name) and isinstance(value, np.ndarray):
            value = Borrowed(convert.from_dense(value, coo(range(value.ndim)), usable_cores()))
        elif request.formats.get(name) and isinstance(value, Spec) and value.format == "dense":
            value = Spec(value.shape, value.dtype, "coo", int(np.prod(value.shape, dtype=object)))
        values[name] = value
    return values


def tokens_of(operands: Mapping[str, Any]) -> dict[str, object]:
    """Of the operands, other than sparse ones, that cannot change between calls."""
    tokens = {n: token_of(v, lasts=isinstance(v, SymmetricTensor)) for n, v in operands.items()}
    return {name: token for name, token in tokens.items() if token}


def kind_of(value: Any) -> Tensor | Type:
    """Both kinds of float get one plan, as they become float32."""
    kind = describe(value, None, True)
    return replace(kind, dtype=_planned_type(kind.dtype)) if isinstance(kind, Tensor) else kind


def _planned_type(dtype: DType) -> DType:
    return np.dtype(np.float64) if dtype.kind == "f" else dtype


def identity_of(value: Any, is_index: bool) -> Hashable:
    """What operands that share a plan, and so its lists of entries, have in common."""
    if isinstance(value, np.ndarray):
        return value.shape, _planned_type(value.dtype), is_index and _digest([value])
    if isinstance(value, Borrowed):
        return value.shape, value.dtype, _digest(value.primary.entries()[0])
    if isinstance(value, Copies):
        return value.serial
    return value if isinstance(value, Spec) else type(value).__qualname__


def _digest(arrays: list[Array]) -> bytes:
    digest = hashlib.blake2b()
    for array in arrays:
        digest.update(array.dtype.str.encode() + array.tobytes())
    return digest.digest()


def known_of(values: Mapping[str, Any], indexes: Collection[str], kept: Collection[str]) -> Known:
    patterns = {}
    for name, value in values.items():
        if isinstance(value, Copies):
            columns, stored = value.primary.entries()
            wide = (column.astype(np.int64) for column in columns)
            patterns[name] = Pattern(len(stored), dict(enumerate(wide)))
    lasting = (
        name
        for name, value in values.items()
        if type(value) is Copies or (isinstance(value, Spec) and value.format != "dense")
    )
    given = {name: values[name] for name in indexes if isinstance(values[name], np.ndarray)}
    return Known(patterns, given, frozenset((*lasting, *kept)))


def flat_values(staged: Staged, values: Mapping[str, Any]) -> dict[str, Array]:
    """Of each operand and number that a stage reads."""
    found = dict(values)
    for scalar in staged.numbers:
        found[scalar.name] = evaluate_number(scalar.expr, found, {})
    check_integers(staged, found)
    read = dict.fromkeys(access.name for stage in staged.stages for access in stage.reads)
    written = {scalar.name: show(scalar.expr) for scalar in staged.numbers}
    return {name: _flat(written.get(name, name), found[name]) for name in read if name in found}


def _flat(name: str, value: Any) -> Array:
    if isinstance(value, complex):
        raise InvalidValue(f"{name} is {value}, and the mesh has no complex numbers")
    array: Any = value.primary.entries()[1] if isinstance(value, Copies) else value
    array = np.asarray(float(array) if is_number(array) else array)
    require(4 * array.size, f"a float32 copy of {name}")
    try:
        with np.errstate(all="ignore", over="raise"):
            flat = np.ascontiguousarray(array, F32).reshape(-1)
    except FloatingPointError:
        raise past_float32(name, np.abs(array[np.isfinite(array)]).max()) from None
    # A tiny scalar is as a rule a guard against zero, and tiny entries among others are noise.
    if array.ndim and array.dtype == np.float64:
        largest = max(array.max(initial=0), -array.min(initial=0))
        if 0 < largest < np.finfo(F32).smallest_normal:
            raise past_float32(name, largest)
    return flat


def result_of(name: str, plan: MeshPlan, tensors: Mapping[str, Array], request: Request) -> Any:
    """A result as users get it."""
    result = plan.staged.results[name]
    values = tensors[result.name].astype(bool if result.is_flag else F32, copy=False)
    coordinates, format = coordinates_of(plan, result), request.formats.get(name)
    listed = format or (result.sparse and name not in request.formats)
    if listed and coordinates is not None and name not in request.symmetric:
        return sparse(coordinates, values, result.shape, str(format) if format else None)
    if coordinates is None and values.size:
        dense = values.reshape(result.shape)
    else:
        what = f"{name}, of shape {result.shape},"
        dense = allocate(result.shape, values.dtype, what, zeroed=True)
        if coordinates is not None:
            dense[*coordinates] = values
    if name in request.symmetric:
        order, extent = dense.ndim, len(dense)
        size, table = packing.packed_size(order, extent), packing.offsets(order, extent)
        return from_packed(dense[*packing.coordinates_at(0, size, table)], order, extent)
    if format:
        return SparseTensor(convert.from_dense(dense, format, usable_cores()))
    return dense if dense.ndim else dense[()]


def values_like(name: str, plan: MeshPlan, result: Any) -> Array:
    """Another target's result, as the values that the mesh gives for it."""
    coordinates = coordinates_of(plan, plan.staged.results[name])
    if isinstance(result, SparseTensor):
        assert coordinates is not None
        values = np.empty(result.nnz)
        values[np.lexsort(coordinates[::-1])] = result.values
        return values
    dense = np.asarray(result, np.float64)
    return dense.reshape(-1) if coordinates is None else dense[*coordinates]


def in_row_order(value: Any) -> Any:
    """With a sparse operand's values in the order in which users see them."""
    if not isinstance(value, Copies):
        return value
    return type(value)(value.get(coo(range(len(value.shape))), usable_cores(), keep=False))


def drawn(name: str, spec: Spec, index_below: int | None, rng: np.random.Generator) -> Any:
    """Random values for a `Spec`."""
    tensor = describe(spec, None, True)
    count = int(getattr(getattr(tensor, "statistics", None), "entries", 0))
    if parse_format(spec.format, len(spec.shape)) is None:
        array = allocate(spec.shape, spec.dtype, f"a random {name}")
        require(8 * array.size, f"a random {name}")
        array[...] = (
            rng.integers(0, index_below or 2, spec.shape)
            if spec.dtype.kind != "f"
            else rng.random(spec.shape)
        )
        return array
    require(16 * (len(spec.shape) + 1) * count, f"a random {name}")
    if 0 < (cells := math.prod(spec.shape)) < 1 << 62:
        coordinates = [*np.unravel_index(rng.choice(cells, count, replace=False), spec.shape)]
    else:
        # Among so many cells, hardly any is drawn twice.
        coordinates = [rng.integers(0, max(extent, 1), count) for extent in spec.shape]
    return copies_of(sparse(coordinates, rng.random(count).astype(F32), spec.shape))
