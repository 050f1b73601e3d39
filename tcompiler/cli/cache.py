"""`tcompiler cache`."""

import os
import time
from pathlib import Path

from tcompiler.errors import FileFailure
from tcompiler.native.cache_folder import File, cap, files, folder
from tcompiler.native.sizes import format_bytes


def cache(action: str) -> None:
    try:
        found = files(home := folder().absolute())
    except RuntimeError:
        raise FileFailure("this user has no home folder; set TCOMPILER_CACHE_DIR") from None
    except OSError as error:
        raise FileFailure(f"cannot read the cache {error.filename}: {error.strerror}") from None
    (_clear if action == "clear" else _show)(home, found)


def _amount(found: list[File]) -> str:
    count, size = sum(file.is_entry for file in found), sum(file.size for file in found)
    return f"{count:,} {'entry' if count == 1 else 'entries'}, {format_bytes(size)}"


def _show(home: Path, found: list[File]) -> None:
    most = cap()
    print(home)
    print(f"  holds: {_amount(found)}")
    print(f"  size cap: {format_bytes(most)}" + ("" if most else ", so the cache is off"))
    if used := [file.used for file in found if file.is_entry]:
        first, last = (time.strftime("%Y-%m-%d", time.localtime(f(used))) for f in (min, max))
        print(f"  last used: {first}" + (f" to {last}" if first != last else ""))
    nearest = next(path for path in (home, *home.parents) if os.path.exists(path))
    if not os.access(nearest, os.W_OK | os.X_OK):
        print("  it cannot be written, so each process compiles what it lacks")


def _clear(home: Path, found: list[File]) -> None:
    left, why = [], None
    for file in found:
        try:
            Path(file.path).unlink(missing_ok=True)
        except OSError as error:
            left.append(file)
            why = error.strerror
    if left:
        raise FileFailure(f"cannot delete {_amount(left)}, from {home}: {why}")
    print(f"Deleted {_amount(found)}, from {home}")
