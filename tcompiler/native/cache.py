"""The disk cache of object code. It is only ever an aid: any failure is a miss."""

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tcompiler.forking import no_fork

_MAGIC = b"tcompiler object 1\n"
_DIGEST_BYTES = 32
# A process that takes longer over one entry may have been suspended.
_PATIENCE_SECONDS, _PAUSE_SECONDS = 10.0, 0.005


def folder() -> Path:
    """`TCOMPILER_CACHE_DIR`, or the user's cache folder."""
    if chosen := os.environ.get("TCOMPILER_CACHE_DIR"):
        return Path(chosen)
    with no_fork():
        import platformdirs

    return platformdirs.user_cache_path("tcompiler")


def _digest(key: str, code: bytes) -> bytes:
    # The key is hashed too, so that a sound entry under the wrong name is not run.
    return hashlib.sha256(key.encode() + code).digest()


def entry(key: str, make: Callable[[], bytes]) -> bytes:
    """The object code of `key`. Of the processes that miss it together, only one calls `make`."""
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
    path = folder() / f"{key}.lock"
    file = claim.enter_context(path.open("ab"))
    claim.callback(_remove, path)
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


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _fetch(key: str) -> bytes | None:
    """The object code stored under `key`, if it is there and undamaged."""
    try:
        stored = (folder() / f"{key}.o").read_bytes()
    except (OSError, RuntimeError):
        return None
    code = stored[len(_MAGIC) + _DIGEST_BYTES :]
    return code if stored.startswith(_MAGIC + _digest(key, code)) else None


def _store(key: str, code: bytes) -> None:
    """Keep object code. The rename makes the entry appear whole, whoever else is writing it."""
    with contextlib.suppress(OSError, RuntimeError):
        home = folder()
        handle, draft = tempfile.mkstemp(dir=home, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_MAGIC + _digest(key, code) + code)
            os.replace(draft, home / f"{key}.o")
        finally:
            Path(draft).unlink(missing_ok=True)
