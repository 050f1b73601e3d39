"""The disk cache of object code and other bytes that are slow to make. Any failure is a miss."""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import time
from collections.abc import Callable
from pathlib import Path

from tcompiler.native.cache_folder import cap, discard, folder, make_room, path_of

_MAGIC = b"tcompiler object 1\n"
_DIGEST_BYTES = 32
# A process that takes longer over one entry may have been suspended.
_PATIENCE_SECONDS, _PAUSE_SECONDS = 10.0, 0.005
# An entry's time says when it was last used, but most uses need not write to the disk.
_RECENT_SECONDS = 3600


def key_of(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()[:32]


def version_of(package: str) -> str:
    """A key for the installed numba or llvmlite, found without importing it."""
    spec = importlib.util.find_spec(package)
    origin = spec and spec.origin
    return key_of(Path(origin).with_name("_version.py").read_text("utf-8")) if origin else ""


def _digest(key: str, code: bytes) -> bytes:
    # The key is hashed too, so that a sound entry under the wrong name is not run.
    return hashlib.sha256(key.encode() + code).digest()


def entry(key: str, make: Callable[[], bytes]) -> bytes:
    """The object code of `key`. Of the processes that miss it together, only one calls `make`."""
    if not cap():
        return make()
    if (code := _fetch(key)) is not None:
        return code
    with contextlib.ExitStack() as claim:
        with contextlib.suppress(OSError, RuntimeError):
            _claim_or_wait(key, claim)
        if (code := _fetch(key)) is None:
            _store(key, code := make())
        return code


def _claim_or_wait(key: str, claim: contextlib.ExitStack) -> None:
    """Hold the lock of `key` until `claim` ends, or else wait for the process that holds it.

    A record lock ends with its process and is not inherited by a fork. One who has waited keeps no
    lock, so that if the entry cannot be stored, the rest compile at once and not in turn.
    """
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    path = path_of(key, "lock")
    file = claim.enter_context(path.open("ab"))
    claim.callback(discard, path)
    if _lock(file.fileno()):
        return
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not _lock(file.fileno()) and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
    claim.close()


def _lock(handle: int) -> bool:
    try:
        fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _fetch(key: str) -> bytes | None:
    """The object code stored under `key`, if it is there and undamaged."""
    try:
        stored = (path := path_of(key, "o")).read_bytes()
    except (OSError, RuntimeError):
        return None
    with contextlib.suppress(OSError):
        if path.stat().st_mtime < time.time() - _RECENT_SECONDS:
            os.utime(path)
    code = stored[len(_MAGIC) + _DIGEST_BYTES :]
    return code if stored.startswith(_MAGIC + _digest(key, code)) else None


def _store(key: str, code: bytes) -> None:
    """Keep object code. The rename makes the entry appear whole, whoever else is writing it."""
    stored = _MAGIC + _digest(key, code) + code
    with contextlib.suppress(OSError, RuntimeError):
        if make_room(len(stored)):
            draft = path_of(key, f"{os.urandom(8).hex()}.part")
            try:
                with open(
                    os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644), "wb"
                ) as file:
                    file.write(stored)
                os.replace(draft, path_of(key, "o"))
            finally:
                discard(draft)
