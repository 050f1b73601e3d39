"""How trouble with a file reaches the user: as a refusal or a warning that names the file."""

import contextlib
import contextvars
import logging
import os
from collections.abc import Collection, Iterator
from typing import TypeAlias

from tcompiler.errors import Error, FileFailure, InvalidType, InvalidValue, MissingFile, OutOfMemory

PathName: TypeAlias = str | os.PathLike[str]

_QUOTED_BYTES = 40
_NAMES_LISTED = 20
_held_warnings = contextvars.ContextVar[list[str] | None]("held_warnings", default=None)


class Defect(Exception):
    """What is wrong with a file's content, and the remedy. Callers add the line and the name."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


def file_name(path: PathName) -> str:
    try:
        name = os.fsdecode(path)
        usable = b"\0" not in os.fsencode(name)
    except TypeError:
        raise InvalidType(f"a path is a string or a Path, not {type(path).__name__}") from None
    except UnicodeError:
        usable = False
    if not usable:
        raise InvalidValue(f"{path!r} holds a character that no file name may hold")
    return name


@contextlib.contextmanager
def naming(name: str, action: str) -> Iterator[None]:
    """Turn whatever goes wrong into a refusal that names the file."""
    try:
        yield
    except Defect as defect:
        place = f"{name}, line {defect.line}" if defect.line else name
        raise InvalidValue(f"{place}: {defect}") from None
    except Error as error:
        # One with a note comes from another rank, which has named the file.
        if not hasattr(error, "__notes__"):
            error.args = (f"{name}: {error}",)
        raise
    except FileNotFoundError:
        raise MissingFile(f"cannot {action} {name}: no such file; check the path") from None
    except OSError as error:
        raise FileFailure(f"cannot {action} {name}: {error.strerror or error}") from None
    except MemoryError:
        raise OutOfMemory(f"cannot {action} {name}: there is not enough memory") from None


def warn(name: str, message: str) -> None:
    if (held := _held_warnings.get()) is None:
        logging.getLogger("tcompiler").warning("%s: %s", name, message)
    else:
        held.append(message)


@contextlib.contextmanager
def holding_warnings() -> Iterator[list[str]]:
    """Collect the messages of `warn` in place of giving them."""
    held: list[str] = []
    token = _held_warnings.set(held)
    try:
        yield held
    finally:
        _held_warnings.reset(token)


def listed(names: Collection[str]) -> str:
    shown = [quoted(name) for name in list(names)[:_NAMES_LISTED]]
    more = f" and {len(names) - len(shown):,} more" if len(names) > len(shown) else ""
    return (", ".join(shown) or "nothing") + more


def quoted(text: bytes | str) -> str:
    """A short, printable excerpt of a file."""
    text = text.encode(errors="replace") if isinstance(text, str) else text
    excerpt = text[:_QUOTED_BYTES].decode(errors="replace")
    return repr(excerpt + "..." * (len(text) > _QUOTED_BYTES))
