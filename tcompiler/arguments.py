"""Checks of a caller's plain arguments: integers, numbers, flags and choices."""

import contextlib
import difflib
import math
import numbers
import operator
import reprlib
from collections.abc import Collection
from typing import Any

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue


def checked_integer(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool | np.bool_):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise InvalidType(f"{name} is an integer, not {reprlib.repr(value)}")


def checked_count(value: Any, name: str, least: int = 1, most: float = math.inf) -> int:
    if not least <= (count := checked_integer(value, name)) <= most:
        wanted = f"at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise InvalidValue(f"{name} must be {wanted}, not {count:,}")
    return count


def checked_number(value: Any, name: str, *, positive: bool = False) -> float:
    """A finite number that is not negative, such as a tolerance."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidType(f"{name} is a number, not {value!r}")
    number = float(value)
    if not math.isfinite(number) or number < 0 or (positive and not number):
        wanted = "above 0" if positive else "at least 0"
        raise InvalidValue(f"{name} must be finite and {wanted}, not {value}")
    return number


def checked_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidType(f"{name} is True or False, not {reprlib.repr(value)}")
    return bool(value)


def checked_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if isinstance(value, str) and value in choices:
        return value
    close = difflib.get_close_matches(str(value).lower(), choices, 1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    raise InvalidValue(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}{hint}")
