"""The lines above the body of a text file: counts, sizes, and this package's own comment."""

import re
from typing import NamedTuple

import numpy as np

from tcompiler.errors import counted
from tcompiler.io import fields
from tcompiler.io.options import Shape
from tcompiler.io.problems import Defect, quoted
from tcompiler.io.text import Line, Text
from tcompiler.native.memory import DType
from tcompiler.storage.elements import MAX_EXTENT, MAX_MODES, checked_shape, element_type

DEFAULT_TYPE = np.dtype(np.float64)

_VERSION = 1
_ANY_VERSION = re.compile(rb"[#%]\s*tcompiler\s+version=(\d{1,9})\b")
_THIS_VERSION = re.compile(
    rb"\s+shape=\(((?:\d{1,19},)*\d{1,19}|)\)"
    rb"\s+dtype=(bool|u?int(?:8|16|32|64)|float(?:32|64)|complex(?:64|128))"
    rb"\s+entries=(\d{1,19})"
)


class Stamp(NamedTuple):
    """The comment that keeps what a plain file would lose. Other readers skip it."""

    shape: Shape
    dtype: DType
    entries: int

    def line(self, mark: str = "#") -> bytes:
        return (
            f"{mark} tcompiler version={_VERSION} shape=({','.join(map(str, self.shape))}) "
            f"dtype={self.dtype.name} entries={self.entries}\n"
        ).encode()


def sizes_line(shape: Shape) -> str:
    return " ".join(map(str, shape))


def check_version(version: int, newest: int) -> None:
    if version > newest:
        raise Defect(
            f"the file has format version {version}, and this tcompiler reads version "
            f"{newest}; upgrade tcompiler"
        )


def find_stamp(text: Text) -> Stamp | None:
    """Move past the opening comments, and give the stamp among them."""
    stamps = [_parse_stamp(line) for line in text.skip_comments() if _ANY_VERSION.match(line.text)]
    return stamps[0] if stamps else None


def _parse_stamp(line: Line) -> Stamp:
    opening = _ANY_VERSION.match(line.text)
    assert opening is not None
    check_version(int(opening[1]), _VERSION)
    if not (match := _THIS_VERSION.fullmatch(line.text, opening.end())):
        example = Stamp((2, 3), DEFAULT_TYPE, 4).line().strip().decode()
        raise Defect(f"the tcompiler comment is damaged; it should read like {example!r}")
    shape = checked_shape(int(extent) for extent in match[1].split(b",") if extent)
    return Stamp(shape, element_type(np.dtype(match[2].decode()), "the file"), int(match[3]))


def take_integers(text: Text, count: int, what: str) -> tuple[int, ...]:
    """The next line, as `count` integers from 0 up."""
    if count == 0:
        return ()
    line = text.take(what)
    numbers = fields.numbers(line.text)
    if len(numbers) != count:
        raise Defect(
            f"expected {counted(count, 'field')} for {what} and found {len(numbers)} in "
            f"{quoted(line.text)}; correct the header"
        )
    integers = tuple(fields.to_integer(number, f"a field of {what}") for number in numbers)
    if not all(0 <= integer <= MAX_EXTENT for integer in integers):
        raise Defect(f"{what} must lie in 0 to {MAX_EXTENT}; correct {quoted(line.text)}")
    return integers


def check_modes(modes: int, fewest: int = 1, line: int | None = None) -> int:
    if not fewest <= modes <= MAX_MODES:
        raise Defect(
            f"this gives {modes:,} modes, and the limit is {fewest} to {MAX_MODES}; an entry is "
            "a line of coordinates and then a value, and dense data is best saved as .npy",
            line,
        )
    return modes


def take_shape(text: Text, fewest_modes: int = 1) -> Shape:
    """The next two lines: the number of modes, and their sizes."""
    (modes,) = take_integers(text, 1, "the number of modes")
    return take_integers(text, check_modes(modes, fewest_modes), "the sizes")


def check_total(
    expected: int | None, found: int, what: str, if_more: str = "correct the header"
) -> None:
    if expected is not None and expected != found:
        remedy = "the file may be cut off" if found < expected else if_more
        raise Defect(f"expected {counted(expected, what)} and found {found:,}; {remedy}")
