"""The disk cache's folder: which of its files are ours, and keeping them under the size cap.

Any of them may be deleted at any time, at the cost of compiling again, so nothing here locks.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from tcompiler.errors import InvalidValue
from tcompiler.forking import no_fork
from tcompiler.native.sizes import parse_bytes

_DEFAULT_CAP = 250_000_000
_OUR_NAME = re.compile(r"tcompiler-[0-9a-f]{32}\.(?:o|lock|[0-9a-f]{16}\.part)")
_BLOCK_BYTES = 4096
# A process looks at the folder again once it has added this share of the cap, as others add too.
_SHARE_BETWEEN_LOOKS = 1 / 16
# A lock or a draft of this age was left by a process that was killed.
_ABANDONED_SECONDS = 3600

# For each folder and cap, the bytes that this process may add before it must look again.
_allowances: dict[tuple[Path, int], float] = {}


class File(NamedTuple):
    """One of ours. They sort by when they were last used."""

    used: float
    path: str
    size: int

    @property
    def is_entry(self) -> bool:
        return self.path.endswith(".o")


def folder() -> Path:
    """`TCOMPILER_CACHE_DIR`, or the user's cache folder."""
    if chosen := os.environ.get("TCOMPILER_CACHE_DIR"):
        return Path(chosen).expanduser()
    with no_fork():
        import platformdirs

    return platformdirs.user_cache_path("tcompiler")


def cap() -> int:
    """The bytes that `TCOMPILER_CACHE_SIZE` allows."""
    if not (text := os.environ.get("TCOMPILER_CACHE_SIZE")):
        return _DEFAULT_CAP
    if (size := parse_bytes(text)) is None:
        raise InvalidValue(f"TCOMPILER_CACHE_SIZE is {text!r}; it must be a size such as 500MB")
    return size


def path_of(key: str, suffix: str) -> Path:
    """Where a file is kept for `key`, which is 32 hexadecimal digits."""
    return folder() / f"tcompiler-{key}.{suffix}"


def on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def files(home: Path) -> list[File]:
    """The plain files that have our names. The folder may hold anything else besides."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(home) as listing:
        for item in listing:
            if _OUR_NAME.fullmatch(item.name) and item.is_file(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    status = item.stat(follow_symlinks=False)
                    found.append(File(status.st_mtime, item.path, on_disk(status.st_size)))
    return found


def discard(path: str | Path) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def make_room(size: int) -> bool:
    """Delete the least recently used entries until `size` more bytes fit, if they can."""
    home, most, size = folder(), cap(), on_disk(size)
    if size > most:
        return False
    allowance = _allowances.get((home, most), 0.0)
    if allowance < size:
        allowance = max(most * _SHARE_BETWEEN_LOOKS, size)
        _trim(home, most - allowance)
    _allowances[home, most] = allowance - size
    return True


def _trim(home: Path, most: float) -> None:
    found, long_ago = files(home), time.time() - _ABANDONED_SECONDS
    excess = sum(file.size for file in found) - most
    for file in sorted(found):
        if excess > 0 if file.is_entry else file.used < long_ago:
            discard(file.path)
            excess -= file.size
