"""The folders that plans are exported to. A manifest lists the files, with their digests."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from tcompiler.errors import Error, FileFailure, InvalidType, InvalidValue, MissingFile
from tcompiler.forking import no_fork

MANIFEST = "manifest.json"
_OURS, _DRAFT = "tcompiler ", ".tcompiler-"
_MOST_MANIFEST_BYTES = 16 << 20

FolderName: TypeAlias = str | os.PathLike[str]


def folder_name(folder: object) -> str:
    if not isinstance(folder, str | bytes | os.PathLike):
        raise InvalidType(f"a folder is a string or a path, not {type(folder).__name__}")
    if not (name := os.fsdecode(folder)) or "\0" in name:
        raise InvalidValue(f"{name!r} is not the name of a folder")
    return os.path.expanduser(name)


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@contextlib.contextmanager
def naming(path: str, verb: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        kind = MissingFile if isinstance(error, FileNotFoundError) else FileFailure
        raise kind(f"cannot {verb} {path}: {error.strerror or error}") from None


def read_manifest(folder: str) -> dict[str, Any]:
    """The manifest of an export of any kind. Only its "format" is known to be there."""
    path = os.path.join(folder, MANIFEST)
    if os.path.exists(folder) and not os.path.isfile(path):
        raise InvalidValue(f"{folder} is not an exported folder: it has no {MANIFEST}")
    with naming(folder, "read"), open(path, "rb") as file:
        content = file.read(_MOST_MANIFEST_BYTES)
    try:
        manifest = json.loads(content)
    except (ValueError, RecursionError):
        raise InvalidValue(f"{path} is damaged: it is not JSON") from None
    if not isinstance(manifest, dict) or not str(manifest.get("format")).startswith(_OURS):
        raise InvalidValue(f"{path} was not written by tcompiler")
    return manifest


def check_destination(folder: FolderName) -> list[str]:
    """Refuse a folder that is neither new, empty nor an export. Gives the files to replace."""
    name = folder_name(folder)
    with naming(name, "write"):
        present = os.listdir(name) if os.path.exists(name) else []
    # An export that was killed leaves its draft.
    if all(file.startswith(_DRAFT) for file in present):
        return []
    try:
        listed = read_manifest(name).get("files")
    except InvalidValue:
        listed = None
    if not isinstance(listed, dict):
        raise FileFailure(f"{name} holds files, and is not an export; name a new or empty folder")
    old = [file for file in present if file in listed or file == MANIFEST]
    return [file for file in old if not os.path.isdir(os.path.join(name, file))]


def write_folder(
    folder: FolderName, kind: str, version: int, files: Mapping[str, bytes], **details: Any
) -> None:
    """Write `files` and their manifest, which also gets the `details`, whole or not at all.

    An earlier export is replaced. Whatever else its folder holds is left alone.
    """
    with no_fork():
        import shutil
        import tempfile

    name, old = folder_name(folder), check_destination(folder)
    manifest = {"format": _OURS + kind, "version": version, **details}
    manifest["files"] = {file: digest(content) for file, content in files.items()}
    manifest["digest"] = manifest_digest(manifest)
    files = {**files, MANIFEST: json.dumps(manifest, indent=1).encode() + b"\n"}
    for file in files:
        if file not in old and os.path.lexists(os.path.join(name, file)):
            raise FileFailure(f"{os.path.join(name, file)} is in the way, and was not exported")
    with naming(name, "write"):
        exists = os.path.exists(path := os.path.realpath(name))
        os.makedirs(home := path if exists else os.path.dirname(path), exist_ok=True)
        draft = tempfile.mkdtemp(prefix=_DRAFT, dir=home)
        try:
            os.mkdir(new := os.path.join(draft, "new"))
            for file, content in files.items():
                with open(os.path.join(new, file), "wb") as opened:
                    opened.write(content)
            if exists:
                moves = [(os.path.join(path, file), os.path.join(draft, file)) for file in old]
                _move_all(moves + [(os.path.join(new, f), os.path.join(path, f)) for f in files])
            else:
                os.rename(new, path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def manifest_digest(manifest: Mapping[str, Any]) -> str:
    """Of what a manifest says, however it is laid out."""
    said = {key: value for key, value in manifest.items() if key != "digest"}
    return digest(json.dumps(said, sort_keys=True).encode())


def _move_all(moves: list[tuple[str, str]]) -> None:
    begun = []
    try:
        for source, target in moves:
            begun.append((source, target))
            os.rename(source, target)
    except BaseException:
        for source, target in reversed(begun):
            if not os.path.lexists(source):
                os.rename(target, source)
        raise
