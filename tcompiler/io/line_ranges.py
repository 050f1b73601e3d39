"""Cutting a plain text file into a range of whole lines for each member of a team."""

import re
from typing import NamedTuple

from tcompiler.io.source import Source

_LINE_BREAK = re.compile(rb"\r\n?|\n")


class LineRange(NamedTuple):
    """This member's bytes and the lines before them, and whether a quote precedes some cut."""

    start: int
    stop: int
    lines_before: int
    follows_quote: bool


def own_range(source: Source) -> LineRange:
    """The first member also has what all have read so far, for the header."""
    team, shared = source.team, source.consumed
    first, last = (shared + at for at in team.run_of(source.stored_bytes - shared))
    start, stop = _next_line(source, first) if team.rank else 0, _next_line(source, last)
    lines, quotes, after_return = 0, False, False
    for chunk in () if team.is_last else source.between(start, stop):
        lines += chunk.count(b"\n") - (after_return and chunk.startswith(b"\n"))
        if b"\r" in chunk:
            lines += chunk.count(b"\r") - chunk.count(b"\r\n")
        quotes, after_return = quotes or b'"' in chunk, chunk.endswith(b"\r")
    counts, quoted = zip(*team.everyones((lines, quotes)), strict=True)
    return LineRange(start, stop, sum(counts[: team.rank]), any(quoted))


def _next_line(source: Source, at: int) -> int:
    """Where the first line that starts after this byte does."""
    end = source.stored_bytes
    for chunk in source.between(at, end):
        if found := _LINE_BREAK.search(chunk):
            at += found.start()
            return at + 1 + (b"".join(source.between(at, min(at + 2, end))) == b"\r\n")
        at += len(chunk)
    return end
