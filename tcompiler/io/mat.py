"""Tensors in `.mat` files: MATLAB's arrays, Tensor Toolbox's classes, and plain rows of text."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from tcompiler.errors import counted
from tcompiler.io import fields, mat_elements
from tcompiler.io.entries import summed
from tcompiler.io.factored import expand_ktensor, expand_ttensor
from tcompiler.io.headers import DEFAULT_TYPE, check_modes, check_version
from tcompiler.io.mat_elements import SPARSE, TEXT_BYTES, Matrix
from tcompiler.io.npz_sparse import expand_pointers
from tcompiler.io.options import Options, Shape, Tensor
from tcompiler.io.problems import Defect, listed
from tcompiler.io.rows import RowParser
from tcompiler.io.sink import Sink
from tcompiler.io.source import Source
from tcompiler.io.team import shaped
from tcompiler.io.text import readable_head, reading_text
from tcompiler.native.memory import Array
from tcompiler.storage.elements import MAX_EXTENT, coordinate_type
from tcompiler.storage.tensor import SparseTensor, sparse

_Fields: TypeAlias = dict[str, Matrix]

_VERSION = 1
# MATLAB has no array of fewer than two modes, so the true number is kept in the header's text.
_STAMP = re.compile(rb"tcompiler version=(\d{1,9})(?: modes=(\d{1,2}))?")
_DEEPEST_STRUCTURE = 8
# A MATLAB sparse matrix takes memory for every column.
_MOST_EMPTY_COLUMNS = 1 << 24


def read(source: Source, options: Options) -> Tensor:
    if source.head.startswith(b"MATLAB 7.3"):
        raise Defect("this is a version 7.3 .mat file, which is HDF5; save it with save -v7")
    if not source.head.startswith(b"MATLAB"):
        return _fitted(_read_text(source, options), options.shape, options)
    stamp = _STAMP.search(source.head[:TEXT_BYTES])
    check_version(int(stamp[1]) if stamp else _VERSION, _VERSION)
    wanted = options.variable and options.variable.partition(".")[0]
    everything = {m.name: m for m in mat_elements.variables(source.seekable(), wanted)}
    candidates = dict(_candidates(everything.items(), 0))
    if not candidates and (wanted is None or wanted in everything):
        raise Defect(
            f"there is no numeric array or tensor in {listed([wanted] if wanted else everything)}; "
            "text, cells, tables and other classdef objects cannot be read"
        )
    others = [name for name in everything if wanted not in (None, name)]
    tensor = _tensor(candidates[options.choose([*candidates, *others])], source.name)
    modes = int(stamp[2]) if stamp and stamp[2] else tensor.ndim
    return _fitted(
        tensor, tensor.shape[:modes] if options.shape is None else options.shape, options
    )


def write(sink: Sink, tensor: Tensor) -> None:
    """One variable, X: an array, a sparse matrix, or a structure with an sptensor's fields."""
    if not isinstance(tensor, SparseTensor):
        padding = (1,) * (2 - tensor.ndim)
        variable = mat_elements.pack_array("X", tensor.reshape(tensor.shape + padding))
    elif sink.layout is None and _suits_sparse_matrix(tensor):
        rows, columns = tensor.coords
        by_column = np.argsort(columns, kind="stable")
        pointers = np.searchsorted(columns[by_column], np.arange(tensor.shape[1] + 1))
        entries = (rows[by_column], pointers, tensor.values[by_column])
        variable = mat_elements.pack_sparse("X", tensor.shape, *entries)
    else:
        index = np.float64 if max(tensor.shape) < fields.EXACT_FLOAT_LIMIT else np.int64
        content = {
            "subs": np.array(tensor.coords, index).T + 1,
            "vals": tensor.values[:, None],
            "size": np.array([tensor.shape], index),
        }
        variable = mat_elements.pack_struct("X", content)
    text = f"MATLAB 5.0 MAT-file, tcompiler version={_VERSION} modes={tensor.ndim}"
    sink.file.writelines([mat_elements.header(text), mat_elements.compressed(variable)])


def _suits_sparse_matrix(tensor: SparseTensor) -> bool:
    return (
        tensor.ndim == 2
        and tensor.dtype.name in ("float64", "complex128", "bool")
        and max(tensor.shape) < 1 << 31
        and tensor.shape[1] <= tensor.nnz + _MOST_EMPTY_COLUMNS
    )


def _fitted(tensor: Tensor, shape: Shape | None, options: Options) -> Tensor:
    """An array takes any shape that differs from its own only by modes of size 1."""
    fits = shape is not None and [n for n in shape if n != 1] == [n for n in tensor.shape if n != 1]
    if fits and shape is not None and not isinstance(tensor, SparseTensor):
        tensor = shaped(tensor, shape, "F")
    options.confirm(tensor.shape)
    return tensor


def _read_text(source: Source, options: Options) -> Array:
    """A row a line, as SPLATT and `save -ascii` write. One column is a vector."""
    head = readable_head(source, options.encoding)
    if b"\0" in head or re.search(rb"(?m)^# (?:name|type): ", head):
        raise Defect("this is not a MATLAB .mat file of version 5 to 7; save it with save -v7")
    with reading_text(source, options.encoding) as text:
        if not (first := text.peek()):
            raise Defect("the file is empty; get a new copy")
        width, parts = len(fields.split(first[0].text)), list[Array]()
        # Two fields with a comma between them and no point could be one number.
        doubtful = width == 2 and b"." not in first[0].text and b"," in first[0].text
        separator = fields.BLANKS if doubtful else fields.separator_of(first[0].text)
        parser = RowParser(0, width, DEFAULT_TYPE, separator)
        parser.feed(text, lambda rows: parts.append(rows.values))
    return np.concatenate(parts).reshape((-1, width) if width > 1 else -1)


def _candidates(named: Iterable[tuple[str, Matrix]], depth: int) -> Iterator[tuple[str, Matrix]]:
    """The tensors among some values, and inside their structures, by dotted name."""
    for name, matrix in named:
        inner = matrix.fields()
        if matrix.is_numeric or matrix.kind == SPARSE or _class_of(inner):
            yield name, matrix
        elif depth < _DEEPEST_STRUCTURE:
            yield from _candidates(((f"{name}.{n}", m) for n, m in inner.items()), depth + 1)


def _class_of(content: _Fields) -> Callable[[_Fields, str], Tensor] | None:
    classes: dict[tuple[str, ...], Callable[[_Fields, str], Tensor]] = {
        ("subs", "vals", "size"): _sptensor,
        ("data", "size"): _full_tensor,
        ("lambda", "u"): _ktensor,
        ("core", "u"): _ttensor,
    }
    return next((make for names, make in classes.items() if content.keys() >= {*names}), None)


def _tensor(matrix: Matrix, name: str) -> Tensor:
    if make := _class_of(content := matrix.fields()):
        return make(content, name)
    if matrix.kind != SPARSE:
        return matrix.array()
    rows, pointers, values = matrix.compressed_columns()
    columns = expand_pointers(pointers, matrix.shape[1], min(len(rows), len(values)))
    return sparse([rows[: len(columns)], columns], values[: len(columns)], matrix.shape, "csc")


def _whole(array: Array, what: str, lowest: int, highest: int) -> Array:
    if array.dtype.kind == "c":
        raise Defect(f"{what} is complex; correct it")
    with np.errstate(invalid="ignore"):
        integers = array.astype(np.int64)
    for wrong in array[(integers != array) | (integers < lowest) | (integers > highest)][:1]:
        advice = "; if it counts from 0, add 1" if wrong == 0 else "; correct it"
        raise Defect(f"{what} holds {wrong}, not a whole number from {lowest} to {highest}{advice}")
    return integers


def _size(content: _Fields, fewest: int) -> Shape:
    sizes = content["size"].array().ravel()
    check_modes(len(sizes), fewest)
    return tuple(_whole(sizes, "size", 0, MAX_EXTENT).tolist())


def _sptensor(content: _Fields, name: str) -> SparseTensor:
    if "type" in content and content["type"].shape == (1, len("incomplete")):
        raise Defect("in an incomplete sptensor absent entries are not zero; save it as sparse")
    shape, subs, values = _size(content, 1), content["subs"].array(), content["vals"].array()
    if (subs.size or values.size) and subs.shape != (values.size, len(shape)):
        raise Defect(
            f"subs has shape {subs.shape}, "
            f"and {counted(values.size, 'value')} in {counted(len(shape), 'mode')} "
            f"need {(values.size, len(shape))}; correct the sptensor"
        )
    subs = subs.reshape(values.size, len(shape))
    columns = [
        (_whole(subs[:, mode], f"mode {mode} of subs", 1, extent) - 1).astype(
            coordinate_type(extent)
        )
        for mode, extent in enumerate(shape)
    ]
    return summed([*columns, values.ravel()], shape, name)


def _full_tensor(content: _Fields, name: str) -> Array:
    shape, data = _size(content, 0), content["data"].array()
    if data.size != math.prod(shape):
        raise Defect(
            f"data has {counted(data.size, 'value')}, and that does not fill size {shape}; "
            "correct it"
        )
    return shaped(data, shape, "F")


def _factors(content: _Fields, widths: Callable[[int], Shape]) -> list[Array]:
    factors = [cell.array() for cell in content["u"].cells()]
    expected = [(width,) for width in widths(check_modes(len(factors)))]
    if [factor.shape[1:] for factor in factors] != expected:
        shapes = ", ".join(str(factor.shape) for factor in factors)
        raise Defect(f"factors of shapes {shapes} do not fit the weights or the core; correct them")
    return factors


def _ktensor(content: _Fields, name: str) -> Array:
    weights = content["lambda"].array().ravel()
    return expand_ktensor(weights, _factors(content, lambda modes: (len(weights),) * modes))


def _ttensor(content: _Fields, name: str) -> Array:
    if _class_of(content["core"].fields()) is _ttensor:
        raise Defect("the core of the ttensor is a ttensor; save it with a full core")
    core = _tensor(content["core"], name)
    core = core.to_dense() if isinstance(core, SparseTensor) else core
    # MATLAB drops sizes of 1 from the end, but keeps two.
    kept = core.shape[:1] if core.shape[1:] == (1,) else core.shape
    factors = _factors(content, lambda modes: kept + (1,) * (modes - len(kept)))
    return expand_ttensor(core.reshape([factor.shape[1] for factor in factors]), factors)
