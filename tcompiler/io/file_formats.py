"""The table of file formats. A new format is one module and one row."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import BinaryIO, TypeAlias

from tcompiler.io import npy, tns
from tcompiler.io.fields import VALUE_NAME
from tcompiler.io.options import Options, Tensor
from tcompiler.io.source import Source
from tcompiler.io.text import readable_head

Writer: TypeAlias = Callable[[BinaryIO, Tensor], None]


@dataclass(frozen=True)
class FileFormat:
    """A format is known by how its files start or, where no format's start fits, by its suffix.

    One without a reader is listed so that it is refused by name, with `advice`.
    """

    name: str
    start: bytes | None
    suffixes: tuple[str, ...] = ()
    read: Callable[[Source, Options], Tensor] | None = None
    writers: Mapping[str, Writer] = field(default_factory=dict)
    holds_sparse: bool = True
    advice: str = "convert it to .tns or .npy"


_TNS = FileFormat(
    "tensor text",
    # Column names that end in "value" tell a list of entries from a table of events.
    rb'(?i)[^\r\n\0]*[,;\t] *"?%s"? *[\r\n]' % VALUE_NAME,
    read=tns.read,
    writers={".tns": tns.write, ".tns.gz": tns.write_gzipped},
)
FILE_FORMATS = (
    FileFormat("NumPy", rb"\x93NUMPY", (".npy",), npy.read, {".npy": npy.write}, False),
    FileFormat("Matrix Market", rb"(?i)\s*%+ ?MatrixMarket\s", (".mtx", ".ttx")),
    FileFormat(".npz or other zip", rb"PK[\x03\x05]", (".npz",), advice="unpack it first"),
    FileFormat("MATLAB .mat", rb"MATLAB \d", (".mat",)),
    FileFormat("HDF5", rb"\x89HDF"),
    FileFormat("Parquet", rb"PAR1"),
    FileFormat("GenTen or SPLATT binary", rb"sptn|dntn", (".bin",)),
    FileFormat("bzip2, xz or zstd", rb"BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd", advice="unpack it first"),
    FileFormat("tar", rb"(?s).{257}ustar[ \0]", advice="unpack it first"),
    _TNS,
    FileFormat(
        "CSV event",
        None,
        (".csv", ".tsv"),
        advice="if each row is coordinates and then a value, rename the file to .tns",
    ),
)


def recognise(source: Source) -> FileFormat:
    heads = (source.head[:512], readable_head(source))
    for candidate in FILE_FORMATS:
        if candidate.start and any(re.match(candidate.start, head) for head in heads):
            return candidate
    name = source.name.lower().removesuffix(".gz")
    return next((f for f in FILE_FORMATS if name.endswith(f.suffixes)), _TNS)
