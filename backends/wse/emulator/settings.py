"""The chip: what is documented or measured of it, and each assumption by name."""

import dataclasses
import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tcompiler.backends.wse.emulator.image import Arch, CoreCosts
from tcompiler.errors import InvalidType, InvalidValue

_CHIPS: dict[str, dict[str, Any]] = {
    "wse2": {},
    "wse3": {
        "fabric": (762, 1172),
        "clock_mhz": 875,
        "input_depths": (8, 8, 4, 4, 4, 4, 4, 4),
        "output_depths": (8,) * 8,
        "hop_cycles": 2,
        "peak_32bit": 4,
        "peak_16bit": 8,
    },
}
_MOST = 10**6
_RANGES: dict[str, tuple[float, float]] = {
    "clock_mhz": (1, _MOST),
    "hop_cycles": (1, 16),
    "ramp_cycles": (1, 16),
    "router_words": (1, 1024),
    "unnamed_queue_words": (1, 1024),
    "input_depths": (1, 1024),
    "output_depths": (1, 1024),
    "stream_buffer_words": (1, _MOST),
    "peak_32bit": (1, 64),
    "peak_16bit": (1, 64),
    "iteration_cycles": (1, _MOST),
    "task_cycles": (1, _MOST),
    "words_in_per_cycle": (0.001, 1),
    "words_out_per_cycle": (0.001, 1),
    "host_terabits": (0.001, _MOST),
    "rows_per_channel": (1, _MOST),
    "max_cycles": (1, 10**13),
    "turnaround_cycles": (0, 10**13),
}


@dataclass(frozen=True)
class Settings:
    """The defaults are a WSE-2's. The manual says where each value is from."""

    arch: Arch = "wse2"
    fabric: tuple[int, int] = (757, 996)
    clock_mhz: int = 850
    data_bytes: int = 43_008

    hop_cycles: int = 1
    ramp_cycles: int = 2
    input_depths: tuple[int, ...] = (6, 6, 4, 4, 2, 2, 2, 2)
    output_depths: tuple[int, ...] = (2, 2, 6, 6, 2, 2)
    unnamed_queue_words: int = 2
    router_words: int = 2
    ramp_holds_wavelets: bool = True
    round_robin: bool = True
    multicast_together: bool = True

    scalar_cycles: int = 2
    iteration_cycles: int = 9
    branch_cycles: int = 6
    call_cycles: int = 6
    math_cycles: int = 30
    task_cycles: int = 6
    operation_cycles: int = 15
    serial_element_cycles: int = 2
    peak_32bit: int = 2
    peak_16bit: int = 4
    lowest_task_first: bool = True
    microthreads_share_core: bool = True
    fused_multiply_add: bool = True
    equal_extents: bool = True

    words_in_per_cycle: float = 0.87
    words_out_per_cycle: float = 0.30
    host_terabits: float = 1.2
    rows_per_channel: int = 1
    copy_cycles: int = 50
    launch_cycles: int = 34
    launch_cycles_per_hop: int = 0
    turnaround_cycles: int = 100_000
    quiet_after_stream: bool = True
    stream_buffer_words: int = 1024

    lookahead_cycles: int = 256
    max_cycles: int = 50_000_000


def settings_for(arch: str, changes: Mapping[str, Any]) -> Settings:
    """A chip's settings, with some changed. A value may be given as text."""
    if arch not in _CHIPS:
        raise InvalidValue(f"the architecture is wse2 or wse3, not {arch!r}")
    values: dict[str, Any] = {"arch": arch, **_CHIPS[arch]}
    chip = Settings(**values)
    changed = {name: _checked(chip, name, value) for name, value in changes.items()}
    return dataclasses.replace(chip, **changed)


def core_costs(chip: Settings) -> CoreCosts:
    return CoreCosts(
        chip.scalar_cycles,
        chip.iteration_cycles,
        chip.branch_cycles,
        chip.call_cycles,
        chip.math_cycles,
    )


def host_rate(chip: Settings, inward: bool, rows: int, channels: int) -> float:
    """Words a cycle between the host and a block of PEs that has so many rows."""
    each = chip.words_in_per_cycle if inward else chip.words_out_per_cycle
    used = min(channels, -(-rows // chip.rows_per_channel))
    return min(each * used, chip.host_terabits * 1e6 / 32 / chip.clock_mhz)


def host_copy_cycles(chip: Settings, inward: bool, words: int, rows: int, channels: int) -> int:
    """The whole cost of one host copy. A 16-bit element takes a word, too."""
    return chip.copy_cycles + math.ceil(words / host_rate(chip, inward, rows, channels))


def check_setting_name(name: str) -> None:
    names = [field.name for field in dataclasses.fields(Settings) if field.name != "arch"]
    if name not in names:
        near = difflib.get_close_matches(name, names, 1)
        hint = f"did you mean {near[0]}?" if near else f"they are {', '.join(names)}"
        raise InvalidType(f"the emulator has no setting {name!r}; {hint}")


def _checked(chip: Settings, name: str, value: Any) -> Any:
    check_setting_name(name)
    default = getattr(chip, name)
    if isinstance(default, bool):
        if str(value).lower() not in ("true", "false"):
            raise InvalidValue(f"the setting {name} is true or false, not {value!r}")
        return str(value).lower() == "true"
    if not isinstance(default, tuple):
        return _number(name, type(default), value)
    parts = value if isinstance(value, tuple | list) else str(value).split(",")
    if len(parts) != len(default):
        raise InvalidValue(f"the setting {name} takes {len(default)} numbers, not {value!r}")
    return tuple(_number(name, int, part) for part in parts)


def _number(name: str, kind: type, value: Any) -> Any:
    least, most = _RANGES.get(name, (0, _MOST))
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not least <= number <= most or kind(number) != number:
        what = "a whole number" if kind is int else "a number"
        raise InvalidValue(f"the setting {name} is {what} from {least} to {most:,}, not {value!r}")
    return kind(number)
