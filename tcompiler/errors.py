"""Refusals. Each is a `tcompiler.Error` and also the built-in exception that fits it."""


class Error(Exception):
    """The base of every refusal."""


class InvalidValue(Error, ValueError):
    """A program, operand, option or file whose content is wrong."""


class InvalidType(Error, TypeError):
    """An operand or option that is missing, unknown or of the wrong type."""


class InvalidAxis(InvalidValue, IndexError):
    """A mode that a tensor does not have. NumPy's error for that is of both kinds too."""


class OutOfMemory(Error, MemoryError):
    """Work that needs more memory than is allowed."""


class FileFailure(Error, OSError):
    """A file that cannot be opened, read or written."""


class MissingFile(FileFailure, FileNotFoundError):
    """A file or folder that does not exist."""


class NotPermitted(Error, PermissionError):
    """Something that the system does not allow this process to do."""


class UnknownName(Error, KeyError):
    """A result or a method that is looked up under a name that none has."""


def counted(count: int, noun: str) -> str:
    """A number with its noun, for a message: "1 mode", "2 indices", "1,000 entries"."""
    if count != 1:
        irregular = {"index": "indices", "entry": "entries", "pass": "passes"}
        adjective, space, last = noun.rpartition(" ")
        noun = adjective + space + irregular.get(last, f"{last}s")
    return f"{count:,} {noun}"
