"""`write`: from a tensor to a file, whole or not at all."""

from typing import Any

import numpy as np
import numpy.ma  # NumPy would import it in the middle of a call, which a fork could split.

from tcompiler.errors import InvalidType, InvalidValue, OutOfMemory
from tcompiler.io.compression import COMPRESSIONS, split_suffix
from tcompiler.io.file_formats import FILE_FORMATS, FileFormat, named_by
from tcompiler.io.options import AnyTensor
from tcompiler.io.problems import PathName, file_name, listed, naming, warn
from tcompiler.io.replacing import destination, try_folder
from tcompiler.io.saved import CP, Saveable, Saved
from tcompiler.io.sink import new_file
from tcompiler.native.memory import Array
from tcompiler.storage import foreign
from tcompiler.storage.elements import element_type
from tcompiler.storage.layout import Layout
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor


def write(path: PathName, tensor: Any, *, layout: str | None = None) -> None:
    """Write a tensor, ours or another library's, whole or not at all, as the suffix says.

    The suffixes are `.npz`, `.npy`, `.mat`, and the text formats `.tns`, `.mtx`, `.ttx`, `.csv` and
    `.tsv`, which `.gz`, `.bz2` or `.xz` may follow. Only `.npz` keeps everything. `layout` makes a
    `.tns` file just as another tool expects it: "frostt", "b-csf", "mlir" or "toolbox".

    `.npz` holds the unique entries of a `SymmetricTensor`, and the other formats all its entries.
    It also holds a model whole. `.tns` holds a CP model's weights and factors, as a `ktensor`.

    All ranks call this for a `DistributedTensor`, and the first writes the file.
    """
    name = file_name(path)
    if isinstance(tensor, Saveable):
        _write_model(name, tensor._saved(), layout)
    else:
        write_tensor(name, tensor, layout)


def write_tensor(name: str, tensor: Any, layout: str | None, format: str | None = None) -> None:
    """`format` is the one that a sparse tensor is to come back in, if not its own."""
    with naming(name, "write"):
        checked = _checked(tensor)
        kind = _format(name, isinstance(checked, SparseTensor), layout)
        with new_file(name, layout, format) as sink:
            if not isinstance(checked, SymmetricTensor):
                kind.write(sink, checked)
            elif kind.write_symmetric:
                kind.write_symmetric(sink, checked)
            else:
                kind.write(sink, _expanded(checked))
    if isinstance(checked, SparseTensor) and not kind.holds_labels and checked.labels is not None:
        warn(name, "this format has no place for the labels; .npz and .csv keep them")


def _write_model(name: str, model: Saved, layout: str | None) -> None:
    with naming(name, "write"):
        kind = _model_format(name, model.kind, layout)
        with new_file(name, layout) as sink:
            kind.write_saved[model.kind](sink, model)
    if model.labels is not None and not kind.holds_labels:
        warn(name, "this format has no place for the labels; .npz keeps them")


def check_writable(path: PathName, *, sparse: bool = False, layout: str | None = None) -> None:
    """Refuse now what `write` would refuse later about this path. Nothing is created."""
    name = file_name(path)
    with naming(name, "write"):
        _format(name, sparse, layout)
        destination(name)


def check_model_writable(path: PathName, model: str) -> None:
    """As `check_writable`, for a kind of model."""
    name = file_name(path)
    with naming(name, "write"):
        _model_format(name, model, None)
    try_folder(name)


def _model_format(name: str, model: str, layout: str | None) -> FileFormat:
    kind = named_by(name)
    if kind is None or model not in kind.write_saved:
        text = ", or as a ktensor to .tns" * (model == CP)
        raise InvalidValue(f"a model is written to .npz{text}; for its full array, call to_dense()")
    if layout not in (None, "toolbox"):
        raise InvalidValue(f"a model has no layout {layout!r}; leave out layout=")
    return _format(name, False, layout)


def _format(name: str, sparse: bool, layout: str | None) -> FileFormat:
    kind = named_by(name)
    if kind is None or (split_suffix(name)[1] and not kind.is_text):
        binary, text = (
            ", ".join(s for each in FILE_FORMATS if each.is_text == is_text for s in each.suffixes)
            for is_text in (False, True)
        )
        packed = ", ".join(each.suffix for each in COMPRESSIONS)
        raise InvalidValue(
            f"the suffix names no format that can be written; use one of {binary}, "
            f"or one of {text}, alone or followed by one of {packed}"
        )
    if sparse and not kind.holds_sparse:
        raise InvalidType(
            f"{kind.suffixes[0]} holds only dense arrays; call to_dense() first (--format dense), "
            "or write to .npz or .tns"
        )
    if layout is not None and layout not in list(kind.layouts):
        known = f"use one of {listed(kind.layouts)}" if kind.layouts else "leave out layout="
        raise InvalidValue(f"a {kind.name} file has no layout {layout!r}; {known}")
    return kind


def _checked(tensor: Any) -> AnyTensor:
    if isinstance(tensor, SparseTensor | SymmetricTensor):
        return tensor
    tensor = foreign.view(tensor, "the tensor")
    if isinstance(tensor, Layout):
        return SparseTensor(tensor)
    if np.ma.is_masked(tensor):
        raise InvalidType("a file cannot hold a mask; call filled() first")
    try:
        array = np.asarray(tensor)
    except (TypeError, ValueError) as error:
        raise InvalidType(f"the tensor is not an array: {error}") from None
    return array.astype(element_type(array.dtype, f"the {type(tensor).__name__}"), copy=False)


def _expanded(tensor: SymmetricTensor) -> Array:
    try:
        return tensor.to_dense()
    except OutOfMemory as error:
        raise OutOfMemory(f"{error}; .npz holds only the unique entries") from None
