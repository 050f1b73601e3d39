"""What the cores of one machine share: the time, their alarms, and the record of the run."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from tcompiler.backends.wse.emulator.faults import Site
from tcompiler.backends.wse.emulator.image import Operation
from tcompiler.backends.wse.emulator.machine.operations import Encoder

MOST_SLICES = 1_000_000
# Fabric operations are the slowest thing to emulate, so the cycle limit bounds their number too.
_CYCLES_AN_OPERATION, _LEAST_OPERATIONS, _OPERATIONS_A_WORD = 250, 200_000, 16


class Slice(NamedTuple):
    """A task or a fabric operation on the timeline. The lane is the operation's slot."""

    pe: int
    lane: int
    name: str
    site: Site | None
    start: int
    end: int


class Clock:
    """No code may run past `deadline`, and no PE start over `most_started` fabric operations.

    `held` PEs have yet to call `unblock_cmd_stream()`, and `working` ones have a task to finish.
    A wavelet's origin is a place in `origins`, where the first stands for the host.
    """

    def __init__(self, max_cycles: int, slices: list[Slice] | None) -> None:
        self._max_cycles, self.most_started = max_cycles, _LEAST_OPERATIONS
        self.started: defaultdict[int, int] = defaultdict(int)
        self.now = self.deadline = self.held = self.working = self.tasks_run = 0
        self.slices = slices
        self.encoders: dict[Operation, Encoder] = {}
        self.origins: dict[tuple[int, Operation] | None, int] = {None: 0}
        self.times: list[int] = []
        self._alarms: dict[int, list[Callable[[], None]]] = {}

    def renew_limits(self, channel_cycles: int, streamed_words: int) -> None:
        """The host starts to wait. What it moves meanwhile is no sign of an endless loop."""
        self.deadline = self.now + self._max_cycles + channel_cycles
        self.most_started = max(self._max_cycles // _CYCLES_AN_OPERATION, _LEAST_OPERATIONS)
        self.most_started += _OPERATIONS_A_WORD * streamed_words
        self.started.clear()

    def still_running(self, who: str, detail: str = "") -> str:
        return (
            f"{who} is still running at the cycle limit of {self._max_cycles:,} for one "
            f"command{detail}; if this is no endless loop, raise max_cycles (--max-cycles)"
        )

    def at(self, cycle: int, call: Callable[[], None]) -> None:
        if (calls := self._alarms.get(cycle)) is None:
            self._alarms[cycle] = [call]
            heapq.heappush(self.times, cycle)
        else:
            calls.append(call)

    def ring(self) -> None:
        """Make the calls that are due."""
        times = self.times
        while times and times[0] <= self.now:
            for call in self._alarms.pop(heapq.heappop(times)):
                call()
