"""Making a file whole or not at all, and seeing ahead of time that it can be made."""

import contextlib
import io
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tcompiler.errors import FileFailure, MissingFile
from tcompiler.io.problems import naming

_OPEN_FILES = "/proc/self/fd"


def destination(name: str) -> Path:
    # A link stays a link: it is the file behind it that is replaced.
    target = Path(os.path.realpath(name))
    if not target.parent.is_dir():
        raise MissingFile(f"there is no folder {target.parent}; create it first")
    if target.exists() and not target.is_file():
        raise FileFailure("this is a folder or a device, not a file; choose another name")
    for place in (target.parent, target):
        if place.exists() and not os.access(place, os.W_OK):
            raise FileFailure(f"{place} is read-only; change its permissions or the path")
    return target


def try_folder(name: str) -> None:
    """Before long work, see that the file can be made: permissions do not tell everything."""
    with naming(name, "write"):
        tempfile.TemporaryFile(dir=destination(name).parent).close()


class _Draft(io.BufferedWriter):
    """Given a descriptor, NumPy and Pillow write to it from C, and overlook a short last write."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextlib.contextmanager
def replacing(name: str) -> Iterator[BinaryIO]:
    """A new file that takes the target's place once it is complete and on the disk."""
    target = destination(name)
    # Not from tempfile, whose files only their owner may read.
    temporary = target.with_name(f".tcompiler-{os.urandom(8).hex()}.part")
    try:
        nameless = _nameless(target.parent)
        with nameless or io.FileIO(temporary, "x") as raw, _Draft(raw) as file:
            with contextlib.suppress(OSError):
                os.chmod(raw.name, stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(raw.fileno())
            if nameless:
                _give_name(nameless, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _nameless(folder: Path) -> io.FileIO | None:
    """A file that a killed process does not leave behind, where the system has such."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with contextlib.suppress(OSError):
            return io.FileIO(os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o666), "r+")
    return None


def _give_name(file: io.FileIO, path: Path) -> None:
    link = f"{_OPEN_FILES}/{file.fileno()}"
    try:
        # The descriptor is not used, but without one Python does not follow the link.
        os.link(link, path, src_dir_fd=file.fileno())
    except OSError:
        file.seek(0)
        with open(path, "xb") as copy:
            os.chmod(path, stat.S_IMODE(os.fstat(file.fileno()).st_mode))
            shutil.copyfileobj(file, copy)
            copy.flush()
            os.fsync(copy.fileno())
