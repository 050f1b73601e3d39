"""Matrix Market files, with the `vector` and `tensor` objects that other tools have added."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from tcompiler.errors import counted
from tcompiler.io import fields
from tcompiler.io.dense_values import read_values
from tcompiler.io.entries import Entries
from tcompiler.io.headers import (
    Stamp,
    check_modes,
    find_stamp,
    sizes_line,
    take_integers,
)
from tcompiler.io.options import Options, Shape, Tensor
from tcompiler.io.problems import Defect, quoted
from tcompiler.io.rows import RowParser, Rows
from tcompiler.io.sink import Sink
from tcompiler.io.source import Source
from tcompiler.io.team import ReadingTeam
from tcompiler.io.text import Text, reading_text
from tcompiler.io.tns_sparse import skip_names
from tcompiler.native.memory import Array, DType, allocate
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.tensor import SparseTensor, from_entries

BANNER = rb"%+ ?(?i:MatrixMarket)[\s,;]"

_MODES = {"matrix": 2, "vector": 1, "tensor": None}
_TYPES = {
    "real": "float64",
    "double": "float64",
    "integer": "int64",
    "unsigned-integer": "uint64",
    "complex": "complex128",
    "pattern": "float64",
}
_SYMMETRIES = ("general", "symmetric", "skew-symmetric", "hermitian")


class _Banner(NamedTuple):
    object: str
    format: str
    field: str
    symmetry: str


def read(source: Source, options: Options) -> Tensor:
    with reading_text(source, options.encoding) as text:
        banner, stamp = _take_banner(text), find_stamp(text)
        dtype = stamp.dtype if stamp else np.dtype(_TYPES[banner.field])
        declared, count = _take_sizes(text, banner)
        # A vector or a scalar is written with modes of size 1 added.
        shape = (
            stamp.shape if stamp and _padded(stamp.shape, len(declared)) == declared else declared
        )
        options.confirm(shape)
        if count is None:
            array: Array = _read_array(text, banner, declared, shape, dtype, options)
            return array
        tensor = _read_entries(text, banner, declared, count, dtype, options)
    if banner.symmetry != "general":
        tensor = _with_mirror_image(tensor, banner.symmetry, source.team)
    if shape and shape != declared:
        return from_entries([*tensor.coords[: len(shape)], tensor.values], shape)
    return tensor


def write(sink: Sink, tensor: Tensor) -> None:
    shape = _padded(tensor.shape, 2 if sink.suffix == ".mtx" else 1)
    field = {"f": "real", "c": "complex"}.get(tensor.dtype.kind, "integer")
    field = "unsigned-integer" if tensor.dtype == np.uint64 else field
    if isinstance(tensor, SparseTensor):
        format, values, sizes = "coordinate", tensor.values, (*shape, tensor.nnz)
        padding = [np.broadcast_to(0, tensor.nnz)] * (len(shape) - tensor.ndim)
        coordinates = [*tensor.coords, *padding]
    else:
        format, values, sizes, coordinates = "array", tensor.T, shape, []
    kind = "matrix" if len(shape) == 2 else "tensor"
    header = f"%%MatrixMarket {kind} {format} {field} general\n".encode()
    if shape != tensor.shape or tensor.dtype != _TYPES[field]:
        header += Stamp(tensor.shape, tensor.dtype, values.size).line("%")
    sink.write_rows(header + f"{sizes_line(sizes)}\n".encode(), coordinates, values)


def _padded(shape: Shape, modes: int) -> Shape:
    return shape + (1,) * (modes - len(shape))


def _take_banner(text: Text) -> _Banner:
    example = "'%%MatrixMarket matrix coordinate real general'"
    line = next((line for line in text.skip_comments() if re.match(BANNER, line.text)), None)
    if line is None:
        raise Defect(f"the Matrix Market banner is missing; start with a line such as {example}", 1)
    words = re.findall(r"[\w-]+", line.text.decode(errors="replace").lower())[1:]
    choices = ([*_MODES], ["coordinate", "array"], [*_TYPES], [*_SYMMETRIES])
    if len(words) != len(choices):
        raise Defect(
            f"the banner has {counted(len(words) + 1, 'word')}; it should read like {example}"
        )
    for word, what, known in zip(words, _Banner._fields, choices, strict=True):
        if word not in known:
            raise Defect(f"the {what} {quoted(word.encode())} is unknown; use {', '.join(known)}")
    banner = _Banner(*words)
    if (banner.format, banner.field) == ("array", "pattern"):
        raise Defect("an array cannot be a pattern, which has no values; correct the banner")
    return banner


def _take_sizes(text: Text, banner: _Banner) -> tuple[Shape, int | None]:
    """The shape and, for coordinates, the number of entries."""
    has_count, modes = banner.format == "coordinate", _MODES[banner.object]
    if modes is None:
        lines = text.peek()
        modes = check_modes(len(fields.split(lines[0].text)) - has_count) if lines else 1
    sizes = take_integers(text, modes + has_count, "the sizes" + " and the entry count" * has_count)
    shape = sizes[:modes]
    if banner.symmetry != "general" and (modes != 2 or shape[0] != shape[1]):
        raise Defect(
            f"only a square matrix can be {banner.symmetry}, and the shape is {shape}; "
            "correct the sizes or the banner"
        )
    return shape, sizes[-1] if has_count else None


def _read_entries(
    text: Text, banner: _Banner, shape: Shape, count: int, dtype: DType, options: Options
) -> SparseTensor:
    base = 1 if options.index_base is None else options.index_base
    entries, valued = (
        Entries(text.source, len(shape), dtype, shape, base),
        banner.field != "pattern",
    )

    def add(rows: Rows) -> None:
        entries.add(rows if valued else rows._replace(values=np.ones(len(rows.lines), dtype)))

    skip_names(text)
    separator = next((fields.separator_of(line.text) for line in text.peek()), fields.BLANKS)
    RowParser(len(shape), valued, dtype, separator).feed(text, add)
    return entries.finish(count)


def _read_array(
    text: Text, banner: _Banner, declared: Shape, shape: Shape, dtype: DType, options: Options
) -> Any:
    team = text.source.team
    if banner.symmetry == "general":
        values = read_values(text, math.prod(shape), dtype, 1, ignore_extra=options.ignore_extra)
        return team.dense(values, shape, "F")
    size, below = declared[0], int(banner.symmetry == "skew-symmetric")
    count = size * (size + 1) // 2 - below * size
    triangle = read_values(text, count, dtype, 1, ignore_extra=options.ignore_extra)
    if team.size > 1:
        half = _triangle_entries(triangle, size, below, team)
        return team.filled(_with_mirror_image(half, banner.symmetry, team))
    mirrored = _mirrored(triangle, banner.symmetry)
    columns, end = allocate(declared, dtype, f"an array of shape {shape}", zeroed=True), 0
    for column in range(size):
        first = column + below
        start, end = end, end + size - first
        columns[first:, column] = mirrored[start:end]
        columns[column, first:] = triangle[start:end]
    _check_diagonal(np.arange(size), columns.diagonal(), banner.symmetry)
    return team.dense(columns.reshape(-1), shape, "F")


def _triangle_entries(run: Array, size: int, below: int, team: ReadingTeam) -> SparseTensor:
    """A member's run of a lower triangle that is listed by columns."""
    places = np.arange(len(run)) + sum(team.everyones(len(run))[: team.rank])
    ends = np.cumsum(size - below - np.arange(size))
    columns = ends.searchsorted(places, "right")
    both = (size - (ends[columns] - places), columns)
    return from_entries([*(c.astype(coordinate_type(size)) for c in both), run], (size, size))


def _mirrored(values: Array, symmetry: str) -> Array:
    if symmetry != "skew-symmetric":
        return values.conj() if symmetry == "hermitian" and values.dtype.kind == "c" else values
    kind = values.dtype.kind
    if kind in "ub" or (kind == "i" and (values == np.iinfo(values.dtype).min).any()):
        raise Defect(f"{values.dtype} cannot hold the negated values; declare the field as real")
    return -values


def _check_diagonal(places: Array, values: Array, symmetry: str) -> None:
    if symmetry == "symmetric":
        return
    must_be, wrong = ("real", values.imag) if symmetry == "hermitian" else ("zero", values)
    for first in np.flatnonzero(wrong)[:1]:
        place = int(places[first]) + 1
        raise Defect(
            f"the diagonal of a {symmetry} matrix is {must_be}, and entry ({place}, {place}) is "
            f"{values[first]}; correct it or the banner"
        )


def _with_mirror_image(half: SparseTensor, symmetry: str, team: ReadingTeam) -> SparseTensor:
    (rows, columns), values = half.coords, half.values
    off = rows != columns
    _check_diagonal(rows[~off], values[~off], symmetry)
    image = (columns[off], rows[off], _mirrored(values[off], symmetry))
    arrays = [*map(np.concatenate, zip((rows, columns, values), image, strict=True))]
    whole = team.sparse(arrays, half.shape)
    if team.total(half.nnz + len(image[0]) - whole.nnz):
        folded = [np.maximum(rows, columns), np.minimum(rows, columns), np.ones(half.nnz, np.int8)]
        times = team.sparse(folded, half.shape)
        twice = [
            [int(c[n]) + 1 for c in times.coords] for n in np.flatnonzero(times.values > 1)[:1]
        ]
        row, column = min(pair for pairs in team.everyones(twice) for pair in pairs)
        raise Defect(
            f"the file is {symmetry}, yet holds both ({row}, {column}) and ({column}, {row}), "
            "which mirroring would add; keep one triangle, or write general in the banner"
        )
    return whole
