"""`.npz` archives: ours, SciPy's, pydata/sparse's, and plain arrays. Nothing is ever unpickled.

Ours is a COO archive that both of those libraries open, with a description and the labels added.
Models and checkpoints have such a description too.
"""

import contextlib
import encodings.cp437  # noqa: F401  (zipfile would import it outside `no_fork`)
import json
import lzma
import zipfile
import zlib
from typing import Any

import numpy as np
from numpy.lib import format as numpy_format

from tcompiler.errors import InvalidType
from tcompiler.io import npy, npz_sparse
from tcompiler.io.entries import report_duplicates
from tcompiler.io.headers import check_version
from tcompiler.io.options import AnyTensor, Options, Tensor
from tcompiler.io.problems import Defect, listed
from tcompiler.io.saved import VERSIONS, Saved
from tcompiler.io.sink import Sink
from tcompiler.io.source import Source
from tcompiler.io.team import ALONE, ReadingTeam
from tcompiler.native.memory import Array
from tcompiler.storage.elements import MAX_MODES, element_type
from tcompiler.storage.symmetric import SymmetricTensor, check_packed_shape, packed_of
from tcompiler.storage.tensor import SparseTensor, check_coordinates, copies_of, sparse

# Version 2 added symmetric tensors. The others are still written as 1, which every release reads.
_VERSION = 2
_DESCRIPTION = "tcompiler"
_DIRECTORY_ENTRY = b"PK\x01\x02"
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, OverflowError, NotImplementedError, UnicodeError),
)


class Archive:
    """The arrays of a zip file, by name, each read when it is asked for."""

    def __init__(self, archive: zipfile.ZipFile, length: int, team: ReadingTeam) -> None:
        self._archive, self._length, self.team = archive, length, team
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        self._members = {member.filename.removesuffix(".npy"): member for member in members}
        self.names = list(self._members)

    def __call__(self, name: str) -> Array:
        return self._read(name, ALONE, 0).array

    def part(self, name: str, axis: int | None = 0) -> npy.Part:
        return self._read(name, self.team, axis)

    def _read(self, name: str, team: ReadingTeam, axis: int | None) -> npy.Part:
        if (member := self._members.get(name)) is None:
            raise Defect(f"the array {name!r} is missing; save the tensor again")
        if member.flag_bits & 1:
            raise Defect("the archive is encrypted; unpack it first")
        ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}.get(member.compress_type)
        length = min(member.file_size, self._length * (ratio or member.file_size))
        with self._archive.open(member) as file:
            try:
                return npy.read_part(Source(name, file, length), team, axis)
            except Defect as defect:
                raise Defect(f"in {name!r}, {defect}") from None


def read(source: Source, options: Options) -> AnyTensor | Saved:
    file = source.seekable()
    length = file.seek(0, 2)
    try:
        with zipfile.ZipFile(file) as opened:
            _check_directory(opened)
            archive = Archive(opened, length, source.team)
            if not archive.names:
                raise Defect(_why_no_arrays(opened.namelist()))
            tensor = _tensor(archive, options, source.name)
    except _DAMAGE as error:
        cause = f"the .npz archive is damaged or truncated ({error}); get a new copy"
        raise Defect(cause) from None
    if not isinstance(tensor, Saved):
        options.confirm(tensor.shape)
    return tensor


def _check_directory(archive: zipfile.ZipFile) -> None:
    """It has no checksum, and with an array hidden, the rest may pass for another kind of file."""
    for member in archive.infolist():
        if member.header_offset < 0:
            raise zipfile.BadZipFile("a member lies outside the file")
        if _DIRECTORY_ENTRY in member.extra + member.comment:
            raise zipfile.BadZipFile("one entry of its directory runs into the next")
        # This compares the name with the member's own copy. Encryption is refused when it matters.
        with contextlib.suppress(RuntimeError):
            archive.open(member).close()


def write(sink: Sink, tensor: Tensor) -> None:
    description: dict[str, Any] = {"version": 1, "format": "dense", "modes": None}
    arrays: dict[str, Any] = {"data": tensor}
    if isinstance(tensor, SparseTensor):
        labels = tensor.labels
        description |= {"format": sink.format or tensor.format, "modes": labels and list(labels)}
        arrays = {
            "format": "coo",
            "shape": np.array(tensor.shape, np.int64),
            "coords": tuple(tensor.coords),
            "data": tensor.values,
            "fill_value": tensor.dtype.type(0),
            "_is_array": True,
            **_label_arrays(labels),
        }
    _write_archive(sink, description, arrays)


def write_symmetric(sink: Sink, tensor: SymmetricTensor) -> None:
    arrays = {"shape": np.array(tensor.shape, np.int64), "unique": packed_of(tensor)}
    _write_archive(sink, {"version": 2, "format": "symmetric", "modes": None}, arrays)


def write_saved(sink: Sink, saved: Saved) -> None:
    modes = saved.labels and list(saved.labels)
    description = {"version": VERSIONS[saved.kind], "format": saved.kind, "modes": modes}
    arrays = saved.arrays | _label_arrays(saved.labels)
    # Factors hardly compress, and a long run waits for each of its checkpoints.
    _write_archive(sink, description | {"facts": saved.facts}, arrays, zipfile.ZIP_STORED)


def _label_arrays(labels: dict[str, Array] | None) -> dict[str, Array]:
    modes = enumerate((labels or {}).items())
    return {f"labels_{mode}": _without_objects(name, array) for mode, (name, array) in modes}


def _write_archive(
    sink: Sink,
    description: dict[str, Any],
    arrays: dict[str, Any],
    method: int = zipfile.ZIP_DEFLATED,
) -> None:
    arrays = {_DESCRIPTION: json.dumps(description)} | arrays
    with zipfile.ZipFile(sink.file, "w", method, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                if isinstance(array, tuple):
                    npy.write_stacked(member, array)
                else:
                    numpy_format.write_array(member, np.asarray(array), allow_pickle=False)


def _why_no_arrays(names: list[str]) -> str:
    if "xl/workbook.xml" in names or "content.xml" in names:
        return "this is a spreadsheet or another document; save the table as CSV"
    return f"the zip archive holds no .npy array, only {listed(names)}; unpack it first"


def _tensor(archive: Archive, options: Options, file: str) -> AnyTensor | Saved:
    names = set(archive.names)
    if options.variable is None and _DESCRIPTION in names:
        return _ours(archive)
    if options.variable is None and {"shape", "data"} <= names and {"fill_value", "format"} & names:
        entries = npz_sparse.from_pydata if "fill_value" in names else npz_sparse.from_scipy
        listing, team = entries(archive, names), archive.team
        count, format, tensor = len(listing.values), listing.format, _own(listing, team)
        del listing
        if team.size > 1:
            arrays = copies_of(tensor).primary.entry_arrays()
            tensor = team.sparse(arrays, tensor.shape).to_format(format or "coo")
        report_duplicates(file, team.total(count - tensor.nnz))
        return tensor
    return _dense(archive, options.choose(archive.names))


def _own(listing: npz_sparse.Listing, team: ReadingTeam) -> SparseTensor:
    if before := sum(team.everyones(len(listing.values))[: team.rank]):
        for mode, extent in enumerate(listing.shape):
            check_coordinates(mode, listing.columns[mode], extent, before)
    return sparse(*listing)


def _dense(archive: Archive, name: str) -> Array:
    run = _values(archive, name)
    array: Array = archive.team.dense(run.array, run.shape, run.order)
    return array


def _values(archive: Archive, name: str) -> npy.Part:
    run = archive.part(name, None)
    element_type(run.array.dtype, f"the array {name!r}")
    return run


def _ours(archive: Archive) -> AnyTensor | Saved:
    try:
        description = json.loads(npz_sparse.text_of(archive(_DESCRIPTION)))
        format = description.get("format")
        check_version(description["version"], VERSIONS.get(format, _VERSION))
        format, modes = description["format"], description["modes"]
        names = None if modes is None else list(modes)
        facts = dict(description["facts"]) if format in VERSIONS else None
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Defect("the tcompiler description is damaged; save the tensor again") from None
    if facts is not None:
        parts = [n for n in archive.names if n != _DESCRIPTION and not n.startswith("labels_")]
        return Saved(format, facts, {n: archive(n) for n in parts}, _labels(archive, names))
    if format == "dense":
        return _dense(archive, "data")
    if format == "symmetric":
        return _symmetric(archive)
    tensor = _own(npz_sparse.from_coordinates(archive), archive.team)
    tensor = tensor.with_labels(_labels(archive, names))
    # Last, as a dense level takes memory by the shape, which the labels have now confirmed.
    restored: Tensor = tensor.to_format(format)
    return restored


def _labels(archive: Archive, names: list[Any] | None) -> dict[str, Array] | None:
    if names is None:
        return None
    return {str(name): archive(f"labels_{n}") for n, name in enumerate(names)}


def _symmetric(archive: Archive) -> SymmetricTensor:
    shape = archive("shape")
    listed = shape.dtype.kind in "iu" and shape.ndim == 1 and 1 <= len(shape) <= MAX_MODES
    if not listed or not 0 <= shape.min() == shape.max():
        raise Defect("the shape is not that of a symmetric tensor; save the tensor again")
    run, order, extent = _values(archive, "unique"), len(shape), int(shape[0])
    check_packed_shape(run.shape, order, extent)
    tensor: SymmetricTensor = archive.team.symmetric(run.array, order, extent)
    return tensor


def _without_objects(name: str, labels: Array) -> Array:
    if labels.dtype.kind not in "OTV":
        return labels
    items = labels.tolist()
    if {type(item) for item in items} not in (set(), {str}, {int}, {float}) or (
        (plain := np.array(items)).tolist() != items or plain.dtype.hasobject
    ):
        raise InvalidType(f"the labels of {name!r} are Python objects; make them text or numbers")
    return plain
