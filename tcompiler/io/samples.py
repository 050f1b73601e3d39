"""Opening a file whose rows are samples, without holding all of it where that can be avoided."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tcompiler.io import npy
from tcompiler.io.events.heading import chosen_places
from tcompiler.io.events.numbers import NumberTable
from tcompiler.io.file_formats import FileFormat, named_by, recognise
from tcompiler.io.options import AnyTensor, Options, Shape
from tcompiler.io.problems import Defect, PathName
from tcompiler.io.reading import opened, read_as
from tcompiler.io.saved import Saved
from tcompiler.io.source import Source
from tcompiler.io.text import readable_head, reading_text
from tcompiler.native.memory import Array
from tcompiler.records import replace
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor, sparse

_PART_BYTES = 32 << 20
# A keyword of `.tns`, our comment, or the names that we give to a table of coordinates.
_TENSOR_TEXT = re.compile(
    rb"(?im)^[ \t]*(?:(?:(?:sp|k)?tensor(?: indices\S*)?|(?:fac)?matrix)\s*$|# *tcompiler version"
    rb"|# extended FROSTT|mode_0[,;\t].*value\s*$)"
)


class SampleFile(NamedTuple):
    """The names of the chosen columns, if it has any, and matrices that hold their rows in turn."""

    names: list[str] | None
    parts: Iterator[SparseTensor | Array]


@contextlib.contextmanager
def open_samples(
    path: PathName, options: Options, header: bool | None, progress: bool | None
) -> Iterator[SampleFile]:
    """A table of numbers is streamed, and a `.npy` file mapped. Any other file is read whole."""
    with opened(path, progress) as source:
        plain = replace(options, columns=None)
        kind = recognise(source, plain)
        if is_number_table(source, kind, options, header):
            with reading_text(source, options.encoding) as text:
                table = NumberTable(text, options, header)
                yield SampleFile(table.names, _gathered(table.blocks()))
            return
        if kind.read is npy.read and source.is_plain_file:
            kind = replace(kind, read=npy.mapped)
        if isinstance(matrix := read_as(source, kind, plain), Saved):
            raise Defect("this is a model or a checkpoint; give a matrix of samples")
        yield _of_matrix(matrix, options, source.name)


def is_number_table(
    source: Source, kind: FileFormat, options: Options, header: bool | None
) -> bool:
    is_tensor = (
        kind.start
        or ((named := named_by(source.name)) and "columns" not in named.own_options)
        or options.given(("shape", "index_base", "order", "variable"))
        or _TENSOR_TEXT.search(readable_head(source, options.encoding))
    )
    if is_tensor and header is not None:
        raise Defect(f"a {kind.name} file has no row of names; leave out --header")
    return not is_tensor


def _gathered(blocks: Iterator[Array]) -> Iterator[Array]:
    """Few large matrices, as each costs a pass over the result."""
    held: list[Array] = []
    size = 0
    for block in blocks:
        held.append(block)
        if (size := size + block.nbytes) >= _PART_BYTES:
            part, held, size = np.concatenate(held), [], 0
            yield part
    if size:
        yield np.concatenate(held)


def _of_matrix(tensor: AnyTensor, options: Options, file: str) -> SampleFile:
    if isinstance(tensor, SymmetricTensor):
        raise Defect("the file holds a symmetric tensor, not samples")
    if isinstance(tensor, np.ndarray) and tensor.ndim == 1:
        tensor = tensor[:, None]
    names, places = chosen_columns(tensor.shape, getattr(tensor, "labels", None), options, file)
    return SampleFile(names, iter([tensor]) if places is None else _columns(tensor, places))


def chosen_columns(
    shape: Shape, labels: dict[str, Array] | None, options: Options, file: str
) -> tuple[list[str] | None, list[int] | None]:
    """Their names, if they have any, and their places, unless all are taken."""
    if len(shape) != 2:
        raise Defect(f"the tensor has shape {shape}, and samples are the rows of a matrix")
    names = [*labels.values()][1].astype(str).tolist() if labels else None
    if not options.columns:
        return names, None
    names = names or [str(place) for place in range(shape[1])]
    places = chosen_places(options.columns, names, file)
    return [names[place] for place in places], places


def _columns(matrix: SparseTensor | Array, places: list[int]) -> Iterator[SparseTensor | Array]:
    if isinstance(matrix, np.ndarray):
        step = max(_PART_BYTES // (8 * len(places)), 1)
        for start in range(0, len(matrix), step):
            yield matrix[start : start + step].take(places, axis=1)
        return
    renumbered = np.full(matrix.shape[1], -1)
    renumbered[places] = range(len(places))
    rows, columns = matrix.coords
    kept = renumbered[columns] >= 0
    shape = matrix.shape[0], len(places)
    yield sparse((rows[kept], renumbered[columns[kept]]), matrix.values[kept], shape)
