"""Counts of bytes, as people write them."""

import re

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def format_bytes(count: float) -> str:
    """A size in the largest fitting decimal unit."""
    for unit in ("bytes", "kB", "MB", "GB", "TB", "PB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} EB"


def parse_bytes(text: str) -> int | None:
    """The bytes in a text such as `500MB` or `2 GiB`; None if it is no size."""
    pattern = r"([0-9]{1,19}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?"
    if not (match := re.fullmatch(pattern, text.strip().lower())):
        return None
    unit: int = (1024 if match[3] else 1000) ** _POWERS[match[2] or ""]
    return int(float(match[1]) * unit)
