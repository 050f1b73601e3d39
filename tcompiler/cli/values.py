"""The values of flags, from their text."""

import argparse
import csv
import re

from tcompiler.native.sizes import parse_bytes


def pair(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not (sign and name.strip() and value):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name.strip(), value


def count(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,19}\s*", text):
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def sizes(text: str) -> list[tuple[str, int]]:
    return [(name, count(value)) for name, value in map(pair, text.split(","))]


def extents(text: str) -> tuple[int, ...]:
    return tuple(map(count, re.split("[,x]", text)))


def mesh(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[0-9]{1,19}[,x][0-9]{1,19}", text):
        raise argparse.ArgumentTypeError(f"expected a width and height such as 8x4, not {text!r}")
    return extents(text)


def grid(text: str) -> dict[str, int] | tuple[int, ...]:
    if "=" not in text:
        return extents(text)
    if len(parts := dict(named := sizes(text))) < len(named):
        raise argparse.ArgumentTypeError(f"an index is named twice in {text!r}")
    return parts


def named_extents(text: str) -> tuple[str, tuple[int, ...]]:
    name, shape = pair(text)
    return name, extents(shape)


def byte_count(text: str) -> int:
    if (size := parse_bytes(text)) is None:
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB, not {text!r}")
    return size


def bases(text: str) -> int | tuple[int, ...]:
    if not re.fullmatch(r"[01](,[01])*", text):
        raise argparse.ArgumentTypeError(f"expected 0 or 1, or one for each mode, not {text!r}")
    return tuple(map(int, text.split(","))) if "," in text else int(text)


def names(text: str) -> list[str]:
    """A list with commas, in which a name that holds one is quoted."""
    try:
        return next(csv.reader([text], skipinitialspace=True), [])
    except csv.Error:
        raise argparse.ArgumentTypeError(f"expected names and commas, not {text!r}") from None


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number, not {text!r}") from None
