"""`read`: from a path to a tensor."""

from collections.abc import Iterable

from tcompiler.io.file_formats import recognise
from tcompiler.io.options import Options, Tensor
from tcompiler.io.problems import Defect, PathName, file_name, naming
from tcompiler.io.source import Source
from tcompiler.native.host import usable_cores
from tcompiler.storage.convert import from_dense
from tcompiler.storage.formats import parse_format
from tcompiler.storage.tensor import SparseTensor, checked_shape


def read(
    path: PathName,
    *,
    shape: Iterable[int] | None = None,
    index_base: int | None = None,
    format: str | None = None,
    order: str | None = None,
) -> Tensor:
    """The tensor in a `.tns` or `.npy` file, gzipped or not: a `SparseTensor` or a NumPy array.

    `shape` gives the extents where the file has only entries. `index_base` is 0 or 1, the first
    coordinate in the file. `format` is the storage format of the result, such as "csf" or "dense".
    `order` is "C" or "F", for a `matrix` file that lists its rows or columns one value a line.
    """
    name = file_name(path)
    options = Options(None if shape is None else checked_shape(shape), index_base, order)
    with naming(name, "read"), open(name, "rb") as file:
        source = Source(name, file)
        kind = recognise(source)
        if kind.read is None:
            raise Defect(f"{kind.name} files cannot be read yet; {kind.advice}")
        tensor = kind.read(source, options)
        return tensor if format is None else _in_format(tensor, format)


def _in_format(tensor: Tensor, format: str) -> Tensor:
    if isinstance(tensor, SparseTensor):
        converted: Tensor = tensor.to_format(format)
        return converted
    parsed = parse_format(format, tensor.ndim)
    return tensor if parsed is None else SparseTensor(from_dense(tensor, parsed, usable_cores()))
