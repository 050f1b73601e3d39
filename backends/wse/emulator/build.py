"""From CSL files and the vendor's flags to a program that a runtime can load."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tcompiler.backends.wse.emulator.csl import compile_layout
from tcompiler.backends.wse.emulator.flags import FLAGS_FILE, Flags, parse, split
from tcompiler.backends.wse.emulator.image import Image
from tcompiler.backends.wse.emulator.settings import Settings, core_costs, settings_for
from tcompiler.errors import FileFailure, InvalidType, InvalidValue, MissingFile

_MOST_FLAG_BYTES = 1 << 20
_log = logging.getLogger("tcompiler")


@dataclass(frozen=True, eq=False, repr=False)
class Build:
    """A compiled program, with the chip that it is for. Any number of runtimes can load it."""

    settings: Settings
    _flags: Flags
    _image: Image

    @property
    def params(self) -> dict[str, str]:
        """What `--params` gave."""
        return dict(self._flags.params)

    def __repr__(self) -> str:
        return f"<Build for {self._image.width} x {self._image.height} PEs of {self.settings.arch}>"


def build(
    source: str | os.PathLike[str] | Mapping[str, str],
    flags: str | Sequence[str] = (),
    **settings: Any,
) -> Build:
    """Compile the `layout.csl` of a folder, or of a mapping from file names to their text.

    `flags` are those of the vendor's compiler, and overrule any in a file `cslc.flags` there.
    Keywords change the chip's settings.
    """
    words = split(flags, "the flags") if isinstance(flags, str) else flags
    if not isinstance(words, Sequence) or not all(isinstance(word, str) for word in words):
        raise InvalidType(f"flags are a string or a list of strings, not {flags!r}")
    if isinstance(source, Mapping):
        if not all(isinstance(part, str) for item in source.items() for part in item):
            raise InvalidType("a mapping of sources has file names and their text, all strings")
        folder, texts, kept = Path(), source, source.get(FLAGS_FILE, "")
    elif isinstance(source, str | os.PathLike):
        folder, texts = Path(source), None
        kept = _kept_flags(folder)
    else:
        raise InvalidType(f"the source is a folder or a mapping, not {type(source).__name__}")
    chosen = parse([*split(kept, str(folder / FLAGS_FILE)), *words])
    chip = settings_for(chosen.arch, settings)
    fabric = chosen.fabric or chip.fabric
    if fabric[0] > chip.fabric[0] or fabric[1] > chip.fabric[1]:
        raise InvalidValue(
            f"--fabric-dims={fabric[0]},{fabric[1]} is larger than the fabric of {chip.arch}, "
            f"{chip.fabric[0]} x {chip.fabric[1]}"
        )
    image = compile_layout(
        str(folder / chosen.layout),
        arch=chip.arch,
        params=chosen.params | chosen.colours,
        fabric=fabric,
        offsets=chosen.offsets,
        costs=core_costs(chip),
        data_bytes=chip.data_bytes,
        sources=texts,
        import_paths=[folder / each for each in chosen.import_paths],
    )
    for warning in image.warnings:
        _log.warning("warning: %s", warning)
    return Build(chip, chosen, image)


def _kept_flags(folder: Path) -> str:
    path = folder / FLAGS_FILE
    if not os.path.isdir(folder):
        raise MissingFile(f"{folder}: no such folder; give the folder that holds layout.csl")
    if not os.path.isfile(path):
        return ""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_FLAG_BYTES + 1)
        if len(content) > _MOST_FLAG_BYTES:
            raise InvalidValue(f"{path}: over {_MOST_FLAG_BYTES:,} bytes of flags")
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8")
    except UnicodeDecodeError:
        raise InvalidValue(f"{path}: not UTF-8 text") from None
    except OSError as error:
        raise FileFailure(f"{path}: cannot read it: {error.strerror}") from None
