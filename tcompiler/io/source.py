"""The bytes of a file, in chunks, decompressed if need be. Nothing seeks, so pipes work too."""

import itertools
import math
import os
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from tcompiler.io.problems import Defect

# A chunk and the numbers parsed from it stay in the cache, yet dwarf the Python spent on them.
CHUNK_BYTES = 512 << 10
GZIP_WINDOW = 16 + zlib.MAX_WBITS

_GZIP_MAGIC = b"\x1f\x8b"
# zlib copies the unused input at the end of every member, and members can be tiny.
_COMPRESSED_CHUNK_BYTES = 64 << 10
_DEFLATE_BEST_RATIO = 1032
_CHUNKS_CHECKED_FOR_DAMAGE = 64


class Source:
    """An open file. `head` is its first chunk, and `chunks` gives them all, once."""

    def __init__(self, name: str, file: BinaryIO) -> None:
        self.name = name
        self._file = file
        self._stored_bytes = os.fstat(file.fileno()).st_size
        self._expansion = 1.0
        first = file.read(_COMPRESSED_CHUNK_BYTES)
        self._compressed = first.startswith(_GZIP_MAGIC)
        step = _COMPRESSED_CHUNK_BYTES if self._compressed else CHUNK_BYTES
        rest = itertools.chain([first], iter(lambda: file.read(step), b""))
        self.chunks: Iterator[bytes] = self._inflate(rest) if self._compressed else rest
        self.head = next(self.chunks, b"")
        self.chunks = itertools.chain([self.head], self.chunks)

    @property
    def expected_bytes(self) -> float:
        """An estimate of the length of the content; 0 for a pipe."""
        return self._stored_bytes * self._expansion

    @property
    def most_bytes(self) -> float:
        """A bound on the length of the content."""
        return self._stored_bytes * (_DEFLATE_BEST_RATIO if self._compressed else 1) or math.inf

    def check_for_damage(self) -> None:
        """Read on towards the checksum: damage to a gzip file first shows as nonsense text."""
        if self._compressed:
            for _ in itertools.islice(self.chunks, _CHUNKS_CHECKED_FOR_DAMAGE):
                pass

    def _inflate(self, stored: Iterator[bytes]) -> Iterator[bytes]:
        member = None
        pieces: list[bytes] = []
        room, consumed, produced = _chunk_bytes(0), 0, 0
        for data in stored:
            consumed += len(data)
            # Zeros may pad a member, as tape archives do.
            while data := data if member else data.lstrip(b"\0"):
                member = member or zlib.decompressobj(GZIP_WINDOW)
                try:
                    pieces.append(member.decompress(data, room))
                except zlib.error as error:
                    raise Defect(f"the gzip data is damaged ({error}); get a new copy") from None
                room -= len(pieces[-1])
                data = member.unused_data if member.eof else member.unconsumed_tail
                member = None if member.eof else member
                if not room:
                    produced += _chunk_bytes(produced)
                    self._expansion = produced / (consumed - len(data))
                    yield b"".join(pieces)
                    pieces, room = [], _chunk_bytes(produced)
        if member:
            raise Defect("the gzip data is truncated; download or copy the file again")
        yield b"".join(pieces)


def _chunk_bytes(produced: int) -> int:
    """Early chunks are small, so that even a small file is parsed while it is decompressed."""
    return min(max(2 * _COMPRESSED_CHUNK_BYTES, produced // 4), CHUNK_BYTES)
