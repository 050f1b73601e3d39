"""The bytes of a file, in chunks, decompressed if need be. Pipes work too."""

import io
import itertools
import math
import os
import sys
from collections.abc import Iterator
from typing import IO

from tcompiler.io.compression import DAMAGE, Compression, compression_of
from tcompiler.io.problems import Defect
from tcompiler.io.team import ALONE, ReadingTeam
from tcompiler.native.memory import require

# A chunk and the numbers parsed from it stay in the cache, yet dwarf the Python spent on them.
CHUNK_BYTES = 512 << 10

# zlib copies the unused input at the end of every member, and members can be tiny.
_COMPRESSED_CHUNK_BYTES = 64 << 10
_CHUNKS_CHECKED_FOR_DAMAGE = 64
_MEMORY_CHECK_BYTES = 64 << 20


class Source:
    """An open file. `head` is its first chunk, and `chunks` gives them all, once.

    `stored_bytes` is the length of the file, or 0 for a pipe. `consumed` says how many of them
    the chunks so far come from, and the chunks end early at `stop`.
    """

    def __init__(
        self, name: str, file: IO[bytes], stored_bytes: int, team: ReadingTeam = ALONE
    ) -> None:
        self.name, self.team = name, team
        self.consumed, self.stop = 0, sys.maxsize
        self._file, self.stored_bytes = file, stored_bytes
        self._expansion = 1.0
        first = file.read(_COMPRESSED_CHUNK_BYTES)
        self._compression = kind = compression_of(first)
        step = _COMPRESSED_CHUNK_BYTES if kind else CHUNK_BYTES
        rest = self._stored(first, step)
        self.chunks: Iterator[bytes] = self._expand(rest, kind) if kind else rest
        self.head = next(self.chunks, b"")
        self.chunks = itertools.chain([self.head], self.chunks)

    @property
    def expected_bytes(self) -> float:
        """An estimate of the length of this member's share of the content; 0 for a pipe."""
        return self.stored_bytes * self._expansion / self.team.size

    @property
    def is_plain_file(self) -> bool:
        """Whether the content lies on the disk as it is."""
        return bool(self.stored_bytes) and not self._compression

    @property
    def most_bytes(self) -> float:
        """A bound on the length of the content."""
        ratio = self._compression.best_ratio if self._compression else 1
        return self.stored_bytes * ratio or math.inf

    def check_for_damage(self) -> None:
        """Read on towards the checksum: damage to a compressed file first shows as nonsense."""
        if self._compression:
            for _ in itertools.islice(self.chunks, _CHUNKS_CHECKED_FOR_DAMAGE):
                pass

    def seekable(self) -> IO[bytes]:
        """The content, instead of `chunks`: the file itself if possible, or else a copy."""
        if self._file.seekable() and not self._compression:
            self._file.seek(0)
            return self._file
        copy, checked = io.BytesIO(), 0
        for chunk in self.chunks:
            copy.write(chunk)
            if copy.tell() > checked + _MEMORY_CHECK_BYTES:
                require(checked := copy.tell(), "unpacking more of the file")
        copy.seek(0)
        return copy

    def between(self, start: int, stop: int) -> Iterator[bytes]:
        """Some bytes of a plain file, wherever `chunks` has come to."""
        while start < stop:
            if not (chunk := os.pread(self._file.fileno(), min(CHUNK_BYTES, stop - start), start)):
                raise Defect("the file became shorter while it was read; try again")
            start += len(chunk)
            yield chunk

    def _stored(self, chunk: bytes, step: int) -> Iterator[bytes]:
        position = 0
        while chunk:
            self.consumed = position = position + len(chunk)
            yield chunk
            chunk = self._file.read(min(step, self.stop - position))

    def _expand(self, stored: Iterator[bytes], kind: Compression) -> Iterator[bytes]:
        member = None
        pieces: list[bytes] = []
        room, consumed, produced = _chunk_bytes(0), 0, 0
        for data in stored:
            consumed += len(data)
            # A member that filled the last chunk may have more to give, with no more input.
            holds_more = False
            # Zeros may pad a member, as tape archives do.
            while (data := data if member else data.lstrip(b"\0")) or holds_more:
                member = member or kind.decompressor()
                try:
                    pieces.append(member.decompress(data, room))
                except DAMAGE as error:
                    cause = f"the {kind.name} data is damaged ({error}); get a new copy"
                    raise Defect(cause) from None
                room -= len(pieces[-1])
                data = member.unused_data if member.eof else getattr(member, "unconsumed_tail", b"")
                holds_more = not room and not member.eof
                member = None if member.eof else member
                if not room:
                    produced += _chunk_bytes(produced)
                    self.consumed = consumed - len(data)
                    self._expansion = produced / self.consumed
                    yield b"".join(pieces)
                    pieces, room = [], _chunk_bytes(produced)
        if member:
            raise Defect(f"the {kind.name} data is truncated; download or copy the file again")
        yield b"".join(pieces)


def _chunk_bytes(produced: int) -> int:
    """Early chunks are small, so that even a small file is parsed while it is decompressed."""
    return min(max(2 * _COMPRESSED_CHUNK_BYTES, produced // 4), CHUNK_BYTES)
