"""`read`: from a path to a tensor."""

import contextlib
import io
import os
from collections.abc import Iterable, Iterator, Mapping

from numpy.typing import ArrayLike

from tcompiler.errors import InvalidType
from tcompiler.io.file_formats import FILE_FORMATS, FileFormat, recognise
from tcompiler.io.options import AnyTensor, Options, checked_options
from tcompiler.io.problems import Defect, PathName, file_name, naming, warn
from tcompiler.io.progress import MeteredFile
from tcompiler.io.saved import Saved
from tcompiler.io.source import Source
from tcompiler.io.team import ALONE, ReadingTeam
from tcompiler.native.host import usable_cores
from tcompiler.records import replace
from tcompiler.storage import symmetric
from tcompiler.storage.convert import from_dense
from tcompiler.storage.formats import is_symmetric, parse_format
from tcompiler.storage.tensor import SparseTensor


def read(
    path: PathName,
    *,
    format: str | None = None,
    shape: Iterable[int] | None = None,
    index_base: int | Iterable[int] | None = None,
    order: str | None = None,
    ignore_extra: bool = False,
    variable: str | None = None,
    encoding: str | None = None,
    labels: Mapping[str, ArrayLike] | None = None,
    columns: Iterable[str] | None = None,
    value: str | None = None,
    names: Iterable[str] | None = None,
    same_labels: Iterable[str] | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    missing: str | None = None,
    progress: bool | None = None,
) -> AnyTensor | Saved:
    """The tensor in a file, compressed or not: a `SparseTensor`, or for dense data a NumPy array.

    The file is `.tns`, Matrix Market, `.npy`, `.npz`, `.mat`, or a CSV table of events. A
    `SymmetricTensor` that was written to `.npz` comes back as one, and so does a model.

    `format` is the storage format of the result, such as "csf" or "dense". `shape` gives the
    extents where the file has only entries. `index_base` is 0 or 1, the first coordinate in the
    file, or one such for each mode. `order` is "C" or "F", for a `matrix` file that lists its rows
    or columns one value a line. `ignore_extra` drops dense values past the declared sizes.
    `variable` chooses among the arrays of a `.npz` or `.mat` file. `encoding` is that of text which
    is not UTF-8 and has no byte-order mark. `labels` maps the name of a mode to its labels.

    In a table, `columns` become the modes, and rows are counted, or column `value` is summed.
    `names` names the columns of a table that does not. The columns of `same_labels` share one list
    of labels. `separator` overrules the one found, `decimal` may be ",", and `missing` may be
    "drop", to leave out incomplete rows.

    A long read shows a bar on standard error: by default only if that is a terminal, or as
    `progress` says.
    """
    name = file_name(path)
    options = checked_options(
        shape=shape,
        index_base=index_base,
        order=order,
        ignore_extra=ignore_extra,
        variable=variable,
        encoding=encoding,
        labels=labels,
        columns=columns,
        value=value,
        names=names,
        same_labels=same_labels,
        separator=separator,
        decimal=decimal,
        missing=missing,
    )
    with opened(name, progress) as source:
        tensor = read_as(source, recognise(source, options), options)
        return (
            tensor
            if format is None or isinstance(tensor, Saved)
            else in_format(tensor, format, name)
        )


@contextlib.contextmanager
def opened(path: PathName, progress: bool | None, team: ReadingTeam = ALONE) -> Iterator[Source]:
    """A file to read. Whatever goes wrong meanwhile is refused under its name."""
    name = file_name(path)
    with naming(name, "read"), io.BufferedReader(MeteredFile(name, progress)) as file:
        yield Source(name, file, os.fstat(file.fileno()).st_size, team)


def read_as(source: Source, kind: FileFormat, options: Options) -> AnyTensor | Saved:
    for other in FILE_FORMATS:
        for option in set(options.given(other.own_options)) - set(kind.own_options):
            raise Defect(f"{option}= does not apply to a {kind.name} file; leave it out")
    if options.labels is None or "columns" in kind.own_options:
        return kind.read(source, options)
    shape = tuple(map(len, options.labels.values())) if options.shape is None else options.shape
    tensor = kind.read(source, replace(options, shape=shape))
    if isinstance(tensor, Saved):
        return tensor._replace(labels=options.labels)
    if not isinstance(tensor, SparseTensor):
        raise InvalidType("the file is dense, and a NumPy array has no labels; leave out labels=")
    return tensor.with_labels(options.labels)


def in_format(tensor: AnyTensor, format: str, name: str) -> AnyTensor:
    """`tensor`, which is from the file `name`, in a storage format."""
    if is_symmetric(format):
        return symmetric.from_dense(tensor)
    if isinstance(tensor, symmetric.SymmetricTensor):
        parse_format(format, tensor.ndim)
        tensor = tensor.to_dense()
    if isinstance(tensor, SparseTensor):
        converted: AnyTensor = tensor.to_format(format)
        if not isinstance(converted, SparseTensor) and tensor.labels is not None:
            warn(name, "the labels are dropped, as a NumPy array has none")
        return converted
    parsed = parse_format(format, tensor.ndim)
    return tensor if parsed is None else SparseTensor(from_dense(tensor, parsed, usable_cores()))
