"""The flags of the vendor's compiler."""

import re
import shlex
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tcompiler.errors import InvalidValue

# A folder keeps its usual flags in this file.
FLAGS_FILE = "cslc.flags"
_MOST_CHANNELS = 16
SWITCHES = ("--memcpy", "--verbose")
# These only steer the vendor's code generator, or its buffers outside the rectangle.
_IGNORED_COUNTS = (
    "--width-west-buf",
    "--width-east-buf",
    "--max-inlined-iterations",
    "--max-parallelism",
    "--comptime-func-depth-limit",
)
VALUED = (
    *("--arch", "--params", "--fabric-dims", "--fabric-offsets", "--channels", "-o"),
    *("--colors", "--import-path", "--fp16-format", *_IGNORED_COUNTS),
)


@dataclass
class Flags:
    """A later flag overrules an earlier one, and `--params` does so name by name.

    `colours` are params too, which `out.json` lists apart.
    """

    layout: str = "layout.csl"
    arch: str = "wse2"
    params: dict[str, str] = field(default_factory=dict)
    colours: dict[str, str] = field(default_factory=dict)
    import_paths: list[str] = field(default_factory=list)
    fabric: tuple[int, int] | None = None
    offsets: tuple[int, int] = (4, 1)
    channels: int = 1
    output: str | None = None


def split(text: str, origin: str) -> list[str]:
    """Words as a shell would find them, with `#` comments and continued lines."""
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", text.removeprefix("\ufeff")), comments=True)
    except ValueError as error:
        raise InvalidValue(f"{origin}: {str(error).lower()}") from None


def parse(words: Iterable[str]) -> Flags:
    flags = Flags()
    for flag, value in _pairs(iter(words)):
        match flag:
            case "":
                flags.layout = value
            case "--arch":
                flags.arch = value
            case "--params" | "--colors":
                given = flags.params if flag == "--params" else flags.colours
                given.update(_parameter(flag, each) for each in value.split(","))
            case "--import-path":
                flags.import_paths.append(value)
            case "--fabric-dims":
                flags.fabric = _two_counts(flag, value)
            case "--fabric-offsets":
                flags.offsets = _two_counts(flag, value)
            case "--channels":
                flags.channels = _count(flag, value)
                if not 1 <= flags.channels <= _MOST_CHANNELS:
                    raise InvalidValue(f"--channels is from 1 to {_MOST_CHANNELS}, not {value}")
            case "-o":
                flags.output = value
            case "--fp16-format":
                if value != "f16":
                    raise InvalidValue(f"--fp16-format={value} is not emulated; only f16 is")
            case _:
                _count(flag, value)
    if both := [name for name in flags.colours if name in flags.params]:
        raise InvalidValue(f"{both[0]} is given by both --params and --colors")
    return flags


def _pairs(words: Iterator[str]) -> Iterator[tuple[str, str]]:
    for word in words:
        flag, sign, value = word.partition("=")
        if flag in VALUED:
            value = value if sign else next(words, "")
            if not value:
                raise InvalidValue(f"{flag} needs a value")
            yield flag, value
        elif word.endswith(".csl") and not word.startswith("-"):
            yield "", word
        elif word not in SWITCHES:
            known = ", ".join((*VALUED[:6], SWITCHES[0]))
            raise InvalidValue(f"unknown compiler flag {word!r}; the usual ones are {known}")


def _parameter(flag: str, text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition(":"))
    if not (name.isidentifier() and value):
        raise InvalidValue(f"{flag} takes NAME:VALUE, with commas between, not {text!r}")
    return name, value


def _count(flag: str, text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,18}\s*", text):
        raise InvalidValue(f"{flag} takes whole numbers, not {text!r}")
    return int(text)


def _two_counts(flag: str, text: str) -> tuple[int, int]:
    first, comma, second = text.partition(",")
    if not comma:
        raise InvalidValue(f"{flag} takes two numbers, as in 4,1, not {text!r}")
    return _count(flag, first), _count(flag, second)
