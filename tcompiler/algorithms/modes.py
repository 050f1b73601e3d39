"""Modes as the ready-made operations take them, and the indices that stand for them."""

from collections.abc import Iterable
from typing import Any

from tcompiler.arguments import checked_integer
from tcompiler.errors import InvalidAxis, counted


def checked_mode(mode: Any, ndim: int, name: str) -> int:
    """A mode of the tensor `name`, counted from 0. A negative one counts from the end."""
    number = checked_integer(mode, "mode")
    if not -ndim <= number < ndim:
        raise InvalidAxis(
            f"mode {mode} is out of range: {name} has {counted(ndim, 'mode')}, counted from 0"
        )
    return number % ndim


def indices_for(ndim: int, letter: str = "i") -> list[str]:
    return [f"{letter}{mode}" for mode in range(ndim)]


def access(name: str, indices: Iterable[str]) -> str:
    """The text of a tensor's element."""
    return f"{name}[{','.join(indices)}]"
