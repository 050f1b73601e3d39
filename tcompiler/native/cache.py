"""The disk cache of object code. It is only ever an aid: any failure is a miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from tcompiler.forking import no_fork

_MAGIC = b"tcompiler object 1\n"
_DIGEST_BYTES = 32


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


def fetch(key: str) -> bytes | None:
    """The object code stored under `key`, if it is there and undamaged."""
    try:
        entry = (folder() / f"{key}.o").read_bytes()
    except (OSError, RuntimeError):
        return None
    code = entry[len(_MAGIC) + _DIGEST_BYTES :]
    return code if entry.startswith(_MAGIC + _digest(key, code)) else None


def store(key: str, code: bytes) -> None:
    """Keep object code. The rename makes the entry appear whole, whoever else is writing it."""
    with contextlib.suppress(OSError, RuntimeError):
        home = folder()
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, draft = tempfile.mkstemp(dir=home, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_MAGIC + _digest(key, code) + code)
            os.replace(draft, home / f"{key}.o")
        finally:
            Path(draft).unlink(missing_ok=True)
