"""The table of file formats. A new format is one module and one row."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import field

from tcompiler.io import mat, matrix_market, npy, npz, tns
from tcompiler.io.compression import split_suffix
from tcompiler.io.events import reading as events
from tcompiler.io.events.writing import write as write_events
from tcompiler.io.options import TABLE_OPTIONS, AnyTensor, Options, Tensor
from tcompiler.io.problems import Defect
from tcompiler.io.saved import CP, VERSIONS, Saved
from tcompiler.io.sink import Sink
from tcompiler.io.source import Source
from tcompiler.io.text import readable_head
from tcompiler.records import record
from tcompiler.storage.symmetric import SymmetricTensor


@record
class FileFormat:
    """A format is known by how its files start or, where no format's start fits, by its suffix."""

    name: str
    start: bytes | None
    suffixes: tuple[str, ...]
    read: Callable[[Source, Options], AnyTensor | Saved]
    write: Callable[[Sink, Tensor], None]
    # The options of `read` that would mean nothing for most other formats.
    own_options: tuple[str, ...] = ()
    layouts: Collection[str] = ()
    is_text: bool = False
    holds_sparse: bool = True
    holds_labels: bool = False
    # Whether `read` gives each member of a team its own share. If not, the first reads it all.
    in_shares: bool = False
    # Without it, a symmetric tensor is written as a dense array.
    write_symmetric: Callable[[Sink, SymmetricTensor], None] | None = None
    # A writer for each kind of model that the format holds.
    write_saved: Mapping[str, Callable[[Sink, Saved], None]] = field(default_factory=dict)


_TNS = FileFormat(
    "tensor text",
    None,
    (".tns",),
    tns.read,
    tns.write,
    (),
    tns.LAYOUTS,
    is_text=True,
    in_shares=True,
    write_saved={CP: tns.write_ktensor},
)
_TABLE = FileFormat(
    "table",
    None,
    events.SUFFIXES,
    events.read,
    write_events,
    TABLE_OPTIONS,
    is_text=True,
    holds_labels=True,
    in_shares=True,
)
FILE_FORMATS = [
    FileFormat(
        "NumPy", rb"\x93NUMPY", (".npy",), npy.read, npy.write, holds_sparse=False, in_shares=True
    ),
    FileFormat(
        ".npz",
        rb"PK[\x03\x05]",
        (".npz",),
        npz.read,
        npz.write,
        ("variable",),
        holds_labels=True,
        in_shares=True,
        write_symmetric=npz.write_symmetric,
        write_saved=dict.fromkeys(VERSIONS, npz.write_saved),
    ),
    FileFormat(
        "MATLAB",
        rb"MATLAB \d",
        (".mat",),
        mat.read,
        mat.write,
        ("variable",),
        ["toolbox"],
    ),
    FileFormat(
        "Matrix Market",
        rb"(?:\s|[#%].*+\n)*?" + matrix_market.BANNER,
        (".mtx", ".ttx"),
        matrix_market.read,
        matrix_market.write,
        is_text=True,
        in_shares=True,
    ),
    _TNS,
    _TABLE,
]
# How other files start, so that they are refused by name.
_UNREADABLE = {
    rb"\x89HDF": "HDF5 files cannot be read; convert it to .npz, or in MATLAB use save -v7",
    rb"PAR1[\x15\0]": "Parquet files cannot be read; save the table as CSV",
    rb"\xd0\xcf\x11\xe0": "Excel files cannot be read; save the table as CSV",
    rb"(?:sptn|dntn)[\0-\x08]": "GenTen's binary files cannot be read; save it as text",
    rb"\x80[\x02-\x05]": "a pickle is never loaded, as it can run code; save it as .npz",
    rb"\x28\xb5\x2f\xfd": "zstd files cannot be read; unpack it first",
    rb"(?s).{257}ustar[ \0]": "tar archives cannot be read; unpack it first",
}


def named_by(name: str) -> FileFormat | None:
    plain = split_suffix(name)[0]
    return next((kind for kind in FILE_FORMATS if plain.endswith(kind.suffixes)), None)


def recognise(source: Source, options: Options) -> FileFormat:
    text = readable_head(source, options.encoding)
    for kind in FILE_FORMATS:
        if kind.start and re.match(kind.start, text if kind.is_text else source.head):
            return kind
    for start, cause in _UNREADABLE.items():
        if re.match(start, source.head):
            raise Defect(cause)
    if source.name.lower().endswith(".bin") and b"\0" in text:
        raise Defect("SPLATT's binary files cannot be read; save it as .tns")
    named = named_by(source.name)
    if named not in (None, _TNS, _TABLE):
        assert named is not None
        return named
    return _TABLE if events.is_table(source, options) else _TNS
