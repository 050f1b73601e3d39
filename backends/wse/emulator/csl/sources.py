"""Finds and reads the files of a program."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tcompiler.backends.wse.emulator.csl.limits import MAX_FILE_BYTES
from tcompiler.backends.wse.emulator.csl.syntax import Node, parse
from tcompiler.backends.wse.emulator.faults import CompileError, Site, located


class Source(NamedTuple):
    """A parsed file. Its name is its path from the layout's folder."""

    name: str
    items: tuple[Node, ...]


class Sources:
    """The files under a folder or, if `texts` is given, those alone."""

    def __init__(
        self, folder: Path, texts: Mapping[str, str] | None, import_paths: Sequence[Path]
    ) -> None:
        self._folder, self._texts = folder, texts
        self._import_paths = [os.path.relpath(each, folder) for each in import_paths]
        self._found: dict[tuple[str, str], Source] = {}

    def find(self, path: str, importer: str, site: Site | None) -> Source:
        if (importer, path) not in self._found:
            beside = os.path.normpath(os.path.join(os.path.dirname(importer), path))
            name = self.on_import_path(path) or beside
            try:
                text = self._read(name)
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or error
                shown = name if site else self._folder / name
                raise CompileError(located(f"cannot read {shown}: {cause}", site)) from None
            self._found[importer, path] = Source(name, parse(name, text))
        return self._found[importer, path]

    def on_import_path(self, path: str) -> str | None:
        """The file that `<name>` or `<name.csl>` stands for, if there is one."""
        for folder in self._import_paths if path[:1] + path[-1:] == "<>" else ():
            name = os.path.normpath(os.path.join(folder, path[1:-1].removesuffix(".csl") + ".csl"))
            if os.path.isfile(self._folder / name) if self._texts is None else name in self._texts:
                return name
        return None

    def _read(self, name: str) -> str:
        if self._texts is not None:
            if name not in self._texts:
                raise ValueError("there is no such file")
            data = self._texts[name].encode(errors="replace")
        else:
            path = self._folder / name
            if not path.is_file():
                raise ValueError("it is not a file" if path.exists() else "there is no such file")
            with path.open("rb") as file:
                data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
        # Only comments can hold anything but ASCII, so their encoding does not matter.
        is_wide = data[:2] in (b"\xff\xfe", b"\xfe\xff")
        return data.decode("utf-16" if is_wide else "utf-8", errors="replace")


def library_source(name: str, file: str) -> Source:
    return Source(name, parse(name, Path(__file__).with_name(file).read_text(encoding="utf-8")))
