"""A text file as lines: one at a time for headers, and in blocks for bodies."""

import codecs
import contextlib
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from tcompiler.forking import no_fork
from tcompiler.io.fields import is_comment
from tcompiler.io.line_ranges import own_range
from tcompiler.io.problems import Defect
from tcompiler.io.source import Source

MAX_LINE_BYTES = 4 << 20

# The UTF-32 mark begins with the UTF-16 one, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8-sig",
}
_HEAD_BYTES = 32 << 10
_VISIBLE = re.compile(rb"\S")


class Line(NamedTuple):
    """A line without the blanks around it, and its number from 1."""

    number: int
    text: bytes


class Text:
    """A cursor in a text file. Whatever the file has, lines are UTF-8 and end in a line feed."""

    def __init__(self, source: Source, encoding: str | None) -> None:
        self.source = source
        self.lines_passed = 0
        self.ends_mid_line = False
        self._is_utf8 = (_encoding(source.head) or encoding) in (None, "UTF-8-sig")
        self._blocks: Iterator[bytes] = self._whole_lines(_as_utf8(source, encoding))
        self._block, self._offset = b"", 0

    def peek(self, count: int = 1, *, comments: bool = False) -> list[Line]:
        """Up to `count` coming lines, without moving. Blank lines are left out."""
        lines: list[Line] = []
        offset, number = self._offset, self.lines_passed
        while len(lines) < count:
            if visible := _VISIBLE.search(self._block, offset):
                end = self._block.index(b"\n", visible.start()) + 1
                number += self._block.count(b"\n", offset, end)
                offset, text = end, self._block[visible.start() : end].rstrip()
                if comments or not is_comment(text):
                    lines.append(Line(number, text))
            elif more := self._next_block(number + 1):
                self._block += more
            else:
                break
        return lines

    def ahead(self, length: int) -> bytes:
        """The coming lines as they are, up to the one that reaches `length` bytes."""
        while len(self._block) - self._offset < length:
            if not (more := self._next_block(self.lines_passed + self._block.count(b"\n") + 1)):
                break
            self._block += more
        end = self._block.find(b"\n", self._offset + length) + 1
        return self._block[self._offset : end or None]

    def skip_comments(self) -> Iterator[Line]:
        """Move to the next line with content, giving the comments on the way."""
        while (lines := self.peek(comments=True)) and is_comment(lines[0].text):
            self.move_past(lines[0].number)
            yield lines[0]

    def take(self, expected: str) -> Line:
        """Move past the next line with content."""
        if not (lines := self.peek()):
            raise Defect(f"the file ends before {expected}; it may be cut off, so get a new copy")
        self.move_past(lines[0].number)
        return lines[0]

    def blocks(self, until: re.Pattern[bytes] | None = None) -> Iterator[bytes]:
        """The rest of the file, or what precedes a match. The caller adds to `lines_passed`."""
        block, self._block, self._offset = self._block[self._offset :], b"", 0
        while block := block or next(self._blocks, b""):
            if until and (match := until.search(block)):
                self._block = block[match.start() :]
                yield block[: match.start()]
                return
            yield block
            block = b""

    def go_to_share(self, *, quotes_join_lines: bool = False) -> Iterator[bytes]:
        """Leave `blocks` with only this member's run of the rest of the file.

        A plain file is entered at that byte. Any other is streamed up to it: then this gives the
        blocks on the way, and the caller adds to `lines_passed`.
        """
        source, team = self.source, self.source.team
        if team.size == 1:
            return
        if source.is_plain_file and self._is_utf8:
            own = own_range(source)
            if not (quotes_join_lines and own.follows_quote):
                source.stop = own.stop
                if team.rank:
                    self._block, self._offset, self.lines_passed = b"", 0, own.lines_before
                    self._blocks = self._whole_lines(source.between(own.start, own.stop))
                return

        def owner() -> int:
            return min(source.consumed * team.size // (source.stored_bytes + 1), team.size - 1)

        if team.rank:
            yield self._block[self._offset :]
            self._block, self._offset = b"", 0
            for block in self._blocks:
                if owner() >= team.rank:
                    self._blocks = itertools.chain([block], self._blocks)
                    break
                yield block
        self._blocks = itertools.takewhile(lambda _: owner() <= team.rank, self._blocks)

    def end_shares(self) -> None:
        """Once all members have parsed their runs, each is at the end of the file."""
        self.lines_passed = max(self.source.team.everyones(self.lines_passed))

    def move_past(self, line: int) -> None:
        """Move past a line that `peek` or `ahead` has shown."""
        for _ in range(line - self.lines_passed):
            self._offset = self._block.index(b"\n", self._offset) + 1
        self.lines_passed = line
        if 2 * self._offset > len(self._block):
            self._block, self._offset = self._block[self._offset :], 0

    def _next_block(self, line: int) -> bytes:
        if len(self._block) - self._offset > 4 * MAX_LINE_BYTES:
            raise Defect("megabytes of blank lines or comments follow; remove them", line)
        try:
            return next(self._blocks, b"")
        except Defect as defect:
            raise Defect(str(defect), line) from None

    def _whole_lines(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        partial, after_return = b"", False
        for chunk in filter(None, chunks):
            # The halves of a CRLF may lie in two chunks.
            if after_return:
                chunk = chunk.removeprefix(b"\n")
            after_return = chunk.endswith(b"\r")
            if b"\r" in chunk:
                chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            end = chunk.rfind(b"\n") + 1
            if len(partial) + (chunk.index(b"\n") if end else len(chunk)) > MAX_LINE_BYTES:
                raise Defect(
                    f"a line is longer than the limit of {MAX_LINE_BYTES:,} bytes; "
                    "write one entry a line"
                )
            if end:
                yield partial + memoryview(chunk)[:end]
                partial = b""
            partial += chunk[end:]
        if partial:
            self.ends_mid_line = True
            yield partial + b"\n"


@contextlib.contextmanager
def reading_text(source: Source, encoding: str | None) -> Iterator[Text]:
    """A cursor in the file. A defect gets a line number, unless damage underneath explains it."""
    text = Text(source, encoding)
    try:
        yield text
    except Defect as defect:
        source.check_for_damage()
        raise Defect(str(defect), defect.line or max(text.lines_passed, 1)) from None


def readable_head(source: Source, encoding: str | None) -> bytes:
    """The start of a file in UTF-8, for recognising it."""
    start = source.head[:_HEAD_BYTES]
    with no_fork():  # A codec is imported on first use.
        return start.decode(_encoding(start) or encoding or "UTF-8", "replace").encode(
            errors="replace"
        )


def _encoding(head: bytes) -> str | None:
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), None)


def _as_utf8(source: Source, given: str | None) -> Iterator[bytes]:
    encoding = _encoding(source.head) or given
    if encoding in (None, "UTF-8-sig"):
        yield next(source.chunks).removeprefix(codecs.BOM_UTF8)
        yield from source.chunks
        return
    assert encoding is not None
    try:
        with no_fork():  # A codec is imported on first use.
            codecs.lookup(encoding)
        yield from (text.encode() for text in codecs.iterdecode(source.chunks, encoding))
    except UnicodeError:
        raise Defect(f"the {encoding} text is damaged or cut off; save it as UTF-8") from None
