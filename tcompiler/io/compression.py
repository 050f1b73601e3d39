"""The compressions that any file may be under. Each allows several members in one file."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

_GZIP_WINDOW = 16 + zlib.MAX_WBITS
DAMAGE = (zlib.error, lzma.LZMAError, OSError)


class Compression(NamedTuple):
    name: str
    suffix: str
    start: bytes
    # The most that a byte can expand to.
    best_ratio: int
    decompressor: Callable[[], Any]
    # Higher levels take several times as long on digits, for about a tenth off the size.
    compress: Callable[[bytes], bytes]


GZIP = Compression(
    "gzip",
    ".gz",
    rb"\x1f\x8b",
    1032,
    lambda: zlib.decompressobj(_GZIP_WINDOW),
    lambda block: zlib.compress(block, 2, _GZIP_WINDOW),
)
COMPRESSIONS = (
    GZIP,
    Compression("bzip2", ".bz2", rb"BZh\d[1\x17]", 1 << 21, bz2.BZ2Decompressor, bz2.compress),
    Compression(
        "xz",
        ".xz",
        rb"\xfd7zXZ",
        1 << 13,
        lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
        lambda block: lzma.compress(block, preset=1),
    ),
)


def compression_of(head: bytes) -> Compression | None:
    return next((kind for kind in COMPRESSIONS if re.match(kind.start, head)), None)


def split_suffix(name: str) -> tuple[str, Compression | None]:
    """A name in lower case without the suffix of a compression, and that compression."""
    name = name.lower()
    kind = next((kind for kind in COMPRESSIONS if name.endswith(kind.suffix)), None)
    return name.removesuffix(kind.suffix) if kind else name, kind
