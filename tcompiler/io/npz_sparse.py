"""The entries in the arrays that SciPy and pydata/sparse save."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from tcompiler.errors import counted
from tcompiler.io.npy import Part
from tcompiler.io.options import Shape
from tcompiler.io.problems import Defect
from tcompiler.native.memory import Array, require
from tcompiler.storage.elements import MAX_EXTENT, MAX_MODES, checked_shape


class Load(Protocol):
    """The arrays of an archive: whole, or this member's slices along an axis."""

    def __call__(self, name: str) -> Array: ...

    def part(self, name: str, axis: int | None = 0) -> Part: ...


class Listing(NamedTuple):
    """A member's entries, as the arguments of `sparse`, which checks their coordinates."""

    columns: Sequence[Array]
    values: Array
    shape: Shape
    format: str | None


def text_of(array: Array) -> str:
    if array.size != 1 or array.dtype.kind not in "SU":
        raise Defect(f"expected text and found an array of {array.dtype}; save the tensor again")
    text = array.item()
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def from_coordinates(load: Load) -> Listing:
    shape, coords = _shape(load), _own_integers(load, "coords", 2)
    return _listing(list(coords), load.part("data").array, shape)


def from_scipy(load: Load, names: set[str]) -> Listing:
    kind, shape = text_of(load("format")), _shape(load)
    if kind == "coo" and "coords" in names:
        return from_coordinates(load)
    if kind == "coo":
        coords = [_own_integers(load, "row"), _own_integers(load, "col")]
        return _listing(coords, load.part("data").array, shape)
    if kind == "csr" and len(shape) == 1:
        _, places, values = _compressed(load, 1)
        return _listing([places], values, shape)
    if kind not in ("csr", "csc", "bsr", "dia") or len(shape) != 2:
        raise Defect(
            f"SciPy has no format {kind[:20]!r} of {counted(len(shape), 'mode')}; save it as COO"
        )
    if kind in ("bsr", "dia"):
        return (_from_blocks if kind == "bsr" else _from_diagonals)(load, shape)
    major, minor, values = _compressed(load, shape[kind == "csc"])
    return _listing([major, minor] if kind == "csr" else [minor, major], values, shape, kind)


def from_pydata(load: Load, names: set[str]) -> Listing:
    fill = load("fill_value")
    if fill.size != 1 or fill.dtype.kind not in "biufc" or fill.item() != 0:
        raise Defect(
            f"the fill_value is {str(fill)[:40]}, and an absent entry is always 0 here; "
            "subtract the fill value, or save the array dense"
        )
    if "coords" in names:
        return from_coordinates(load)
    shape = _shape(load)
    if len(shape) == 1:
        return _listing([_own_integers(load, "indices")], load.part("data").array, shape)
    compressed = _integers(load, "compressed_axes").tolist()
    others = [mode for mode in range(len(shape)) if mode not in compressed]
    if sorted(compressed + others) != list(range(len(shape))) or not (compressed and others):
        raise Defect(f"compressed_axes does not fit shape {shape}; save the tensor again")
    *linear, values = _compressed(load, math.prod(shape[mode] for mode in compressed))
    columns = {}
    for modes, rest in zip((compressed, others), linear, strict=True):
        # The first mode takes what remains, so that an index out of range stays so.
        for mode in reversed(modes[1:]):
            rest, columns[mode] = np.divmod(rest.astype(np.int64), max(shape[mode], 1))
        columns[modes[0]] = rest
    return _listing([columns[mode] for mode in range(len(shape))], values, shape)


def expand_pointers(pointers: Array, count: int, room: int, run: range | None = None) -> Array:
    """The row of each entry, or of a `run`, from where `count` rows start among `room` entries."""
    if len(pointers) != count + 1:
        raise Defect(
            f"the shape needs {counted(count + 1, 'index pointer')}, "
            f"and the file has {len(pointers):,}; "
            "save the tensor again"
        )
    if pointers[0] != 0 or int(pointers[-1]) > room or (pointers[1:] < pointers[:-1]).any():
        raise Defect(
            f"the index pointers do not rise from 0 to at most {room:,}, the number of entries; "
            "save the tensor again"
        )
    if run is not None and len(run) < room:
        pointers = pointers.astype(np.int64).clip(run.start, run.stop)
    rows = np.arange(count, dtype=np.min_scalar_type(count))
    return np.repeat(rows, np.diff(pointers).astype(np.int64))


def _shape(load: Load) -> Shape:
    extents = _integers(load, "shape")
    if not 1 <= len(extents) <= MAX_MODES:
        raise Defect(f"a sparse tensor has 1 to {MAX_MODES} modes, not {len(extents):,}")
    return checked_shape(extents.tolist())


def _integers(load: Load, name: str) -> Array:
    return _checked_integers(load(name), name, 1)


def _own_integers(load: Load, name: str, ndim: int = 1) -> Array:
    """Those of this member's entries, which lie along the last axis."""
    return _checked_integers(load.part(name, ndim - 1).array, name, ndim)


def _checked_integers(array: Array, name: str, ndim: int) -> Array:
    if array.ndim != ndim or (array.size and array.dtype.kind not in "iu"):
        raise Defect(
            f"{name!r} should be a {ndim}-dimensional array of integers, and is "
            f"{array.dtype} of shape {array.shape}; save the tensor again"
        )
    if name == "coords" and len(array) > MAX_MODES:
        raise Defect(f"a sparse tensor has 1 to {MAX_MODES} modes, not {len(array):,}")
    return array if array.size else array.astype(np.int64)


def _listing(
    columns: Sequence[Array], values: Array, shape: Shape, format: str | None = None
) -> Listing:
    if values.ndim != 1 or [len(column) for column in columns] != [len(values)] * len(shape):
        raise Defect(
            f"the indices do not fit shape {shape} and 'data' of shape {values.shape}; "
            "save the tensor again"
        )
    return Listing(columns, values, shape, format)


def _compressed(load: Load, count: int, data: Part | None = None) -> tuple[Array, Array, Array]:
    """The major index, the minor index and the data of each entry."""
    minor, (values, start, whole, _) = _own_integers(load, "indices"), data or load.part("data")
    if values.shape[:1] != minor.shape:
        raise Defect("'indices' and 'data' differ in length; save the tensor again")
    run = range(start, start + len(minor))
    major = expand_pointers(_integers(load, "indptr"), count, whole[0], run)
    return major, minor[: len(major)], values[: len(major)]


def _from_blocks(load: Load, shape: Shape) -> Listing:
    data = load.part("data")
    block = data.shape[1:]
    if len(block) != 2 or 0 in block or shape[0] % block[0] or shape[1] % block[1]:
        raise Defect(f"blocks of shape {block} do not tile shape {shape}; save the matrix again")
    rows, columns, blocks = _compressed(load, shape[0] // block[0], data)
    if ((columns < 0) | (columns >= shape[1] // block[1])).any():
        raise Defect(f"a block lies outside shape {shape}; save the matrix again")
    require(32 * blocks.size, f"listing {blocks.size:,} coordinates")
    which, *within = np.unravel_index(np.arange(blocks.size), blocks.shape)
    coords = [
        index.astype(np.int64)[which] * size + offset
        for index, size, offset in zip((rows, columns), block, within, strict=True)
    ]
    return _listing(coords, blocks.reshape(-1), shape)


def _from_diagonals(load: Load, shape: Shape) -> Listing:
    """Zeros are left out, as SciPy does: in this format they are mostly padding."""
    (data, start, _, _), offsets = load.part("data", 1), _integers(load, "offsets")
    if data.ndim != 2 or len(data) != len(offsets) or int(offsets.max(initial=0)) > MAX_EXTENT:
        raise Defect("'offsets' and 'data' do not fit each other; save the matrix again")
    diagonals, columns = np.nonzero(data[:, : max(shape[1] - start, 0)])
    values, columns = data[diagonals, columns], columns + start
    rows = columns - offsets.astype(np.int64)[diagonals]
    inside = (rows >= 0) & (rows < shape[0])
    return _listing([rows[inside], columns[inside]], values[inside], shape)
