"""What goes wrong in a CSL program, and where."""

from typing import NamedTuple

from tcompiler.errors import Error, InvalidValue

_QUOTED_COLUMNS = 100


class Site(NamedTuple):
    """A place in a CSL file. Lines and columns count from 1, and `text` is the whole line."""

    file: str
    line: int
    column: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def quote(self) -> str:
        """The line, with a caret under the place."""
        first = max(0, self.column - _QUOTED_COLUMNS + 20)
        shown = "".join(c if c.isprintable() else " " for c in self.text[first:][:_QUOTED_COLUMNS])
        indent = min(len(shown) - len(shown.lstrip()), self.column - 1 - first)
        return f"    {shown[indent:].rstrip()}\n    {' ' * (self.column - 1 - first - indent)}^"


def located(cause: str, site: Site | None) -> str:
    return cause if site is None else f"{site}: {cause}\n{site.quote()}"


class CompileError(InvalidValue):
    """A program that the compiler refuses."""


class Fault(Error, RuntimeError):
    """Something that a running program or its host does, on which the device would misbehave."""
