"""Other libraries' tensors. They are known by the names of their classes, so none is imported."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from tcompiler.errors import Error
from tcompiler.native.memory import Array
from tcompiler.storage.foreign import pydata, pyttb, scipy, torch
from tcompiler.storage.layout import Layout

__all__ = ["pydata", "pyttb", "scipy", "torch", "type_name", "view"]

_Reader: TypeAlias = Callable[[Any], Layout | Array]

_READERS: dict[tuple[str, str], _Reader] = {
    ("scipy", "sparray"): scipy.view,
    ("scipy", "spmatrix"): scipy.view,
    ("sparse", "SparseArray"): pydata.view,
    ("torch", "Tensor"): torch.view,
    **{("pyttb", name): reader for name, reader in pyttb.READERS.items()},
}


def view(value: Any, what: str) -> Any:
    """A checked layout or an array, which may share another library's memory; or else `value`."""
    kind: type = type(value)
    if (reader := _reader(kind)) is None:
        return value
    try:
        return reader(value)
    except Error as error:
        raise type(error)(f"{what}, a {type_name(kind)}: {error}") from None


def type_name(kind: type) -> str:
    return f"{_library(kind)} {kind.__name__}"


def _library(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


@functools.lru_cache(maxsize=256)
def _reader(kind: type) -> _Reader | None:
    found = (_READERS.get((_library(base), base.__name__)) for base in kind.__mro__)
    return next(filter(None, found), None)
