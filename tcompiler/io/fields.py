"""What a line of numbers may look like, and why one is refused.

This is the definition. `scanner.py` reads the common spellings fast, and leaves the rest to it.
"""

import re
from decimal import Decimal, InvalidOperation

from tcompiler.io.problems import Defect, quoted

BLANKS = b" "
EXACT_FLOAT_LIMIT = 1 << 53
VALUE_NAME = rb"val(?:ues?)?|counts?"

_NUMBER = re.compile(rb"[+-]?(?:(?:\d++\.?\d*+|\.\d++)(?:[ed][+-]?\d++)?|inf(?:inity)?|nan)", re.I)
_INTEGER = re.compile(rb"[+-]?\d{1,100}")
# A semicolon starts a comment, unless the line is an entry that lacks its first field.
# A spreadsheet saves an empty row as bare separators.
_COMMENT = re.compile(rb"[#%]|//|[,; ]+$|;(?! *\d+ *;[-+.,;\deEdD ]*$)")
_DECIMAL_COMMA = re.compile(rb"(?:[^,]*[^,\s][\s;]+)?[+-]?[\d.]*\d,\d+(?:[ed][+-]?\d+)?", re.I)
_FORTRAN_EXPONENT = bytes.maketrans(b"dD", b"ee")


def is_comment(line: bytes) -> bool:
    return bool(_COMMENT.match(line))


def is_number(field: bytes) -> bool:
    return bool(_NUMBER.fullmatch(field))


def separator_of(line: bytes) -> bytes:
    return next((mark for mark in (b";", b",") if mark in line), BLANKS)


def split(line: bytes, separator: bytes | None = None) -> list[bytes]:
    """The fields of a line, unchecked, and without the quotes that a spreadsheet may add."""
    separator = separator or separator_of(line)
    if separator == BLANKS:
        return line.split()
    stripped = map(bytes.strip, line.split(separator))
    return [field[1:-1] if field[:1] == field[-1:] == b'"' else field for field in stripped]


def numbers(line: bytes, separator: bytes | None = None) -> list[bytes]:
    """The fields of a line, each of them a number."""
    fields = split(line, separator)
    if not all(fields):
        raise Defect(f"{quoted(line)} has an empty field; fill it in or remove the spare separator")
    for field in fields:
        if not is_number(field):
            raise Defect(_why_not_a_number(field, line))
    return fields


def to_float(number: bytes) -> float:
    return float(number.translate(_FORTRAN_EXPONENT))


def to_integer(number: bytes, what: str) -> int:
    """A whole number, however it is spelled. No digit is lost to floating point."""
    if _INTEGER.fullmatch(number):
        return int(number)
    if abs(to_float(number)) >= EXACT_FLOAT_LIMIT:
        raise Defect(
            f"{what} is {quoted(number)}, too large to be exact in this spelling; "
            "write it as a plain integer of at most 64 bits"
        )
    try:
        exact = Decimal(number.translate(_FORTRAN_EXPONENT).decode())
        if exact == exact.to_integral_value():
            return int(exact)
    except InvalidOperation:
        pass
    raise Defect(f"{what} is {quoted(number)}, which is not a whole number; correct it")


def _why_not_a_number(field: bytes, line: bytes) -> str:
    if b"\0" in line:
        return "this is binary data, or UTF-16 without a byte-order mark; save it as UTF-8 text"
    parts = re.split(rb"[\s,;]+", field)
    if len(parts) > 1 and all(is_number(part) for part in parts if part):
        if len(line) < 1000 and _DECIMAL_COMMA.fullmatch(line):
            return f"{quoted(line)} has a decimal comma; write a decimal point"
        return (
            f"{quoted(line)} has mixed separators or a decimal comma; "
            "use blanks, commas or semicolons throughout, and decimal points"
        )
    if is_number(field.replace(b"_", b"")):
        return f"{quoted(field)} is not a number; remove the underscore"
    if is_number(field + b"0"):
        return f"{quoted(field)} is an unfinished number; the file may be cut off, so check it"
    cause = f"{quoted(field)} is not a number; correct it, or start the line with # to skip it"
    if field[:1].isalpha() and separator_of(line) != BLANKS:
        cause += " (for a CSV of labelled events, pass columns= or --columns)"
    return cause
