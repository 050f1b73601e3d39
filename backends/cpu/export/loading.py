"""Reading an exported folder, and mapping the best of its builds into this process."""

import codecs
import ctypes
import itertools
import os
import platform
import sys
from collections.abc import Callable
from typing import IO, Any, NamedTuple

from tcompiler.backends import folders
from tcompiler.backends.cpu.export.interface import KIND, VERSION
from tcompiler.backends.cpu.export.processors import X86_LEVELS
from tcompiler.backends.cpu.export.signature import ENTRY_POINTS, Signature, signature_from
from tcompiler.errors import InvalidValue
from tcompiler.forking import no_fork

_WORD = ctypes.c_int64
_PROTOTYPES = (
    ctypes.CFUNCTYPE(ctypes.c_int, *[_WORD] * 4),
    ctypes.CFUNCTYPE(ctypes.c_int, *[_WORD] * 3),
    ctypes.CFUNCTYPE(ctypes.c_int, *[_WORD] * 4),
    ctypes.CFUNCTYPE(None, _WORD),
    ctypes.CFUNCTYPE(ctypes.c_char_p),
)


class Entries(NamedTuple):
    run: Callable[..., int]
    workspace: Callable[..., int]
    prepare: Callable[[int, int, int, int], int]
    release: Callable[[int], None]
    unsupported: Callable[[], bytes | None]


class Loaded(NamedTuple):
    name: str
    signature: Signature
    cpu: str
    entries: Entries
    calls_blas: bool
    checks_first: bool
    # The manifest's, which covers every file.
    digest: str


# By the object code. It stays for good, as helper threads may be in it.
_mapped: dict[bytes, Entries] = {}
_libraries = itertools.count(1)


def load_folder(folder: folders.FolderName) -> Loaded:
    path = folders.folder_name(folder)
    manifest = _checked_manifest(path)
    try:
        files = {file: _content(path, file, digest) for file, digest in manifest["files"].items()}
        name, signature, refusals = manifest["name"], signature_from(manifest), []
        for build in manifest["builds"]:
            if not (refusal := _unfit(build)):
                entries = _entries(name, files[build["object"]], files.get(build["library"]))
                if not (lacked := entries.unsupported()):
                    facts = bool(build["gemms"]), build["checks_first"], manifest["digest"]
                    return Loaded(name, signature, build["cpu"], entries, *facts)
                refusal = f"needs {lacked.decode()}, which this processor lacks"
            refusals.append(f"the one for {build['cpu']} {refusal}")
    except (KeyError, TypeError, AttributeError) as error:
        raise InvalidValue(f"the manifest of {path} is damaged: {error!r}") from None
    raise InvalidValue(
        f"{path} has no kernel for this CPU: {'; '.join(refusals)}. Export it with another cpu="
    )


def _checked_manifest(path: str) -> dict[str, Any]:
    manifest = folders.read_manifest(path)
    if manifest["format"] != f"tcompiler {KIND}":
        raise InvalidValue(f"{path} holds a {manifest['format']}, and not a kernel for a CPU")
    if type(version := manifest.get("version")) is int and version > VERSION:
        raise InvalidValue(
            f"{path} has version {version} of the export format, which is newer than "
            f"this tcompiler's, {VERSION}; upgrade tcompiler, or export the kernel again"
        )
    if manifest.get("digest") != folders.manifest_digest(manifest):
        raise InvalidValue(f"{os.path.join(path, folders.MANIFEST)} is damaged, or was edited")
    return manifest


def _content(folder: str, file: str, digest: str) -> bytes | None:
    """None for a header or a library that is not there, which a package may leave out."""
    path = os.path.join(folder, file)
    if file.endswith((".h", ".so")) and not os.path.lexists(path):
        return None
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidValue(f"{path} is damaged: it is not a file")
    with folders.naming(path, "read"), open(path, "rb") as opened:
        content = opened.read()
    if file.endswith(".h"):
        content = content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if folders.digest(content) != digest:
        raise InvalidValue(f"{path} is damaged: it is not the file that was exported")
    return content


def _unfit(build: dict[str, Any]) -> str | None:
    """Why a build is not to be mapped."""
    if sys.platform != "linux" or build["architecture"] != platform.machine():
        here = f"{platform.system()} on {platform.machine()}"
        return f"needs Linux on {build['architecture']}, and this is {here}"
    allowed = X86_LEVELS.get(level := os.environ.get("TCOMPILER_CPU", ""), build["features"])
    beyond = [feature for feature in build["features"] if feature not in allowed]
    return f"needs {', '.join(beyond)}, and TCOMPILER_CPU is {level}" if beyond else None


def _entries(name: str, code: Any, library: bytes | None) -> Entries:
    if code not in _mapped:
        symbols = [f"{name}_{entry}" for entry in ENTRY_POINTS]
        with no_fork():
            try:
                addresses = library and _from_library(library, symbols)
                lack = "this kernel has no shared library"
            except OSError as error:
                addresses, lack = None, f"this kernel's shared library does not load ({error})"
            addresses = addresses or _from_object(code, symbols, lack)
        typed = (prototype(at) for prototype, at in zip(_PROTOTYPES, addresses, strict=True))
        _mapped.setdefault(code, Entries._make(typed))
    return _mapped[code]


def _from_library(content: bytes, symbols: list[str]) -> list[int]:
    """The bytes that were checked are mapped, and not the file, which may be replaced."""
    # The dynamic linker knows a library by its path, so each gets a spelling of its own.
    padding = f"{next(_libraries):b}".replace("0", "/").replace("1", "./")
    with _nameless_file() as file:
        file.write(content)
        file.flush()
        library = ctypes.CDLL(f"/proc/self/fd/{padding}{file.fileno()}")
    return [ctypes.cast(library[symbol], ctypes.c_void_p).value or 0 for symbol in symbols]


def _nameless_file() -> IO[bytes]:
    """In memory, unless this Python was built for an old C library."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("tcompiler"), "wb")
    with no_fork():
        import tempfile

    return tempfile.TemporaryFile()


def _from_object(code: bytes, symbols: list[str], lack: str) -> list[int]:
    try:
        with no_fork():
            from tcompiler.native import objects
    except ImportError:
        raise InvalidValue(f"{lack}, and its object file needs llvmlite") from None
    engine = objects.new_engine()
    objects.link(code, symbols[0], engine)
    return [int(engine.get_function_address(symbol)) for symbol in symbols]
