"""What a run cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tcompiler.backends.wse.emulator.settings import Settings
from tcompiler.native.memory import Array

PHASES = ("copy_in", "compute", "communicate", "copy_out")
# The last two are the ramp: down from the router to the core, and up.
LINKS = ("north", "south", "east", "west", "down", "up")
_VERSION = 1


class Span(NamedTuple):
    """The cycles in which the host waited for one command."""

    command: str
    start: int
    end: int


@dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Cycles, memory and traffic. Arrays are indexed `[y, x]`.

    `cycles` has the four phases and their "total". `busy` is each PE's cycles in tasks, and `steps`
    the elements of its fabric operations. `links` has the wavelets that left by each link. `events`
    counts all that was emulated: element steps, moves of wavelets, tasks and DSD operations.
    """

    settings: Settings
    cycles: Mapping[str, int]
    commands: tuple[Span, ...]
    memory: Array
    busy: Array
    steps: Array
    links: Mapping[str, Array]
    events: int

    def since(self, earlier: "Report") -> "Report":
        """The part of this run that came after an earlier report of it."""
        return Report(
            self.settings,
            {phase: count - earlier.cycles[phase] for phase, count in self.cycles.items()},
            self.commands[len(earlier.commands) :],
            self.memory,
            self.busy - earlier.busy,
            self.steps - earlier.steps,
            {link: count - earlier.links[link] for link, count in self.links.items()},
            self.events - earlier.events,
        )

    def to_dict(self) -> dict[str, Any]:
        """The same, ready for JSON."""
        height, width = self.memory.shape
        return {
            "version": _VERSION,
            "width": width,
            "height": height,
            "settings": dict(vars(self.settings)),
            "cycles": dict(self.cycles),
            "commands": [span._asdict() for span in self.commands],
            "memory": self.memory.tolist(),
            "busy": self.busy.tolist(),
            "steps": self.steps.tolist(),
            "links": {link: count.tolist() for link, count in self.links.items()},
            "events": self.events,
        }

    def __repr__(self) -> str:
        (height, width), total, chip = self.memory.shape, self.cycles["total"], self.settings
        phases = ", ".join(f"{name.replace('_', ' ')} {self.cycles[name]:,}" for name in PHASES)
        working = self.busy + self.steps
        lines = [
            f"{width} x {height} PEs of an emulated WSE-{chip.arch[-1]}: {total:,} cycles, "
            f"{total / chip.clock_mhz:,.2f} us at {chip.clock_mhz} MHz",
            f"  cycles  {phases}",
            f"  memory  {self.memory.max():,} of {chip.data_bytes:,} bytes on "
            f"{_largest(self.memory)}; {self.memory.mean():,.0f} on average",
            f"  busy    {working.max():,} cycles on {_largest(working)}; "
            f"{working.mean():,.0f} on average",
        ]
        if hops := sum(int(self.links[link].sum()) for link in LINKS[:4]):
            link = max(LINKS[:4], key=lambda link: self.links[link].max())
            lines.append(
                f"  links   wavelet hops {hops:,}; the most, {self.links[link].max():,}, "
                f"{link} from {_largest(self.links[link])}"
            )
        return "\n".join(lines)


def _largest(values: Array) -> str:
    y, x = np.unravel_index(values.argmax(), values.shape)
    return f"PE ({x}, {y})"
