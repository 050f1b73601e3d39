"""Carrying out the host's commands in order, and counting where the cycles go.

The machine runs only while the host waits, so a command that does not block is put off until then.
"""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from tcompiler.backends.wse.emulator.faults import Fault, located
from tcompiler.backends.wse.emulator.host.commands import Command, Copy, Launch, Stream
from tcompiler.backends.wse.emulator.host.streams import Streams
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.machine import stalls
from tcompiler.backends.wse.emulator.machine.core import Core
from tcompiler.backends.wse.emulator.machine.mesh import Mesh
from tcompiler.backends.wse.emulator.report import LINKS, PHASES, Report, Span
from tcompiler.backends.wse.emulator.settings import host_copy_cycles


class Driver:
    def __init__(self, mesh: Mesh, channels: int, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self.mesh, self._clock, self._chip, self._channels = mesh, mesh.clock, mesh.chip, channels
        self._streams = Streams(mesh, channels)
        self._queue: deque[Command] = deque()
        self._launch: Launch | None = None
        self._cycles = dict.fromkeys(PHASES, 0)
        self._spans: list[Span] = []
        # Tasks that start by themselves get their time before the first command.
        self._unsettled = True

    def submit(self, command: Command) -> None:
        self._queue.append(command)

    def wait(self, command: Command) -> None:
        while not command.begun:
            self._begin(self._queue.popleft())
        if command is self._launch:
            self._finish_launch()
        elif isinstance(command, Stream) and not command.done:
            self._finish_stream(command)

    def finish(self) -> None:
        """Complete all commands, and warn of what is left in the machine."""
        while self._queue:
            self._begin(self._queue.popleft())
        self._catch_up()
        for stream in [stream for stream in self._streams.open if not stream.inward]:
            self.wait(stream)
        left = {
            "unfinished operations": stalls.unfinished(self.mesh),
            "wavelets in flight": [*stalls.in_flight(self.mesh), *self._streams.findings()],
        }
        for what, findings in left.items():
            if lines := stalls.listed(findings):
                self._warn(f"stop() at cycle {self._clock.now} finds {what}:{lines}")

    def report(self) -> Report:
        mesh, shape = self.mesh, (self.mesh.image.height, self.mesh.image.width)
        steps, *links = mesh.fabric.counters().T.reshape(-1, *shape)
        return Report(
            self._chip,
            {"total": sum(self._cycles.values()), **self._cycles},
            tuple(self._spans),
            np.reshape([core.program.data_bytes for core in mesh.cores], shape),
            np.reshape([core.busy for core in mesh.cores], shape),
            steps,
            dict(zip(LINKS, links, strict=True)),
            mesh.fabric.words[at.EVENTS] + self._clock.tasks_run,
        )

    def _begin(self, command: Command) -> None:
        if isinstance(command, Stream):
            if command.inward:
                self._let_earlier_input_pass()
            self._streams.begin(command)
            self._unsettled = True
        else:
            self._catch_up()
        command.begun = True
        if isinstance(command, Copy):
            self._copy(command)
        elif isinstance(command, Launch):
            self._launch, skew = command, self._chip.launch_cycles_per_hop
            now = self._clock.now + self._chip.launch_cycles
            for core in self.mesh.cores:
                core.launch(command.name, command.arguments, now + skew * (core.x + core.y))

    def _let_earlier_input_pass(self) -> None:
        """A launch or a stream to the PEs goes first, as far as it can without the next stream."""
        earlier: list[Command] = [stream for stream in self._streams.open if stream.inward]
        if self._launch is not None and self._clock.held:
            earlier.insert(0, self._launch)
        if earlier:
            streams = self._streams.open
            with self._counting(earlier[0].label):
                self._run(lambda: not (self._clock.held or any(each.inward for each in streams)))

    def _catch_up(self) -> None:
        """Let earlier commands end. A stream gets as far as it can without what follows it."""
        if self._launch is not None:
            self._finish_launch()
        if self._unsettled:
            with self._counting(self._streams.open[0].label if self._streams.open else "run()"):
                self._run(lambda: not self._streams.open)
                self._settle()

    def _finish_launch(self) -> None:
        assert self._launch is not None
        while True:
            with self._counting(self._launch.label):
                if self._run(lambda: not self._clock.held):
                    self._settle()
                    break
            later = next((each for each in self._queue if isinstance(each, Stream)), None)
            if later is None:
                raise self._deadlock(self._launch)
            self._queue.remove(later)
            self._begin(later)
        self._launch.done, self._launch = True, None

    def _finish_stream(self, stream: Stream) -> None:
        while True:
            with self._counting(stream.label):
                if self._run(lambda: stream.done):
                    if self._chip.quiet_after_stream:
                        self._run(lambda: False)
                    return
            if self._queue:
                self._begin(self._queue.popleft())
            elif stream.inward and self._streams.backlog(stream) <= self._chip.stream_buffer_words:
                return
            else:
                raise self._deadlock(stream)

    def _copy(self, copy: Copy) -> None:
        mesh, clock, block = self.mesh, self._clock, copy.block
        cycles = host_copy_cycles(
            self._chip, copy.inward, copy.rows.size, block.height, self._channels
        )
        start = clock.now
        clock.renew_limits(cycles, 0)
        is_active = mesh.run(lambda: False, start + cycles)
        clock.now = start + cycles
        self._cycles["copy_in" if copy.inward else "copy_out"] += cycles
        self._spans.append(Span(copy.label, start, clock.now))
        size, data = block.length * copy.rows.itemsize, copy.rows.reshape(-1).view(np.uint8).data
        cores = [mesh.cores[pe] for pe in block.pes(mesh.image.width) if size]
        self._warn_if_early(copy, cores, is_active)
        for row, core in enumerate(cores):
            if (pointer := core.instance.pointers.get(copy.name)) is None:
                raise self._copy_fault(copy, core, f"{core.program.file} does not export it")
            first, (name, low, high) = pointer()
            if not low <= first <= high - size:
                has = f"{name} has {max(high - first, 0):,} from where it points"
                cause = (
                    f"it moves {size:,} bytes, and {has if low < high else 'the pointer is null'}"
                )
                raise self._copy_fault(copy, core, f"the copy is out of bounds: {cause}")
            if copy.inward:
                core.memory[first : first + size] = data[row * size : (row + 1) * size]
            else:
                data[row * size : (row + 1) * size] = core.memory[first : first + size]
        copy.complete()

    def _warn_if_early(self, copy: Copy, cores: list[Core], is_active: bool) -> None:
        finds = f"{copy.label} at cycle {self._clock.now} finds"
        if is_active:
            self._warn(f"{finds} the machine still running; is unblock_cmd_stream() too early?")
        elif lines := stalls.listed(stalls.within_tasks(self.mesh, cores)):
            self._warn(f"{finds} stalled tasks, which would hold it up on the device:{lines}")

    def _copy_fault(self, copy: Copy, core: Core, cause: str) -> Fault:
        where = f"PE ({core.x}, {core.y}), cycle {self._clock.now}"
        site = core.program.symbols.get(copy.name)
        return Fault(located(f"{where}: {copy.label}: {cause}", site))

    def _run(self, done: Callable[[], object]) -> bool:
        """Whether `done()` came true before the machine came to rest."""
        if not self.mesh.run(done, self._clock.deadline):
            return False
        if not done():
            lines = stalls.listed([*stalls.waiting(self.mesh), *stalls.in_flight(self.mesh)])
            cause = self._clock.still_running("the machine")
            raise Fault(f"cycle {self._clock.now}: {cause}{lines}")
        return True

    def _settle(self) -> None:
        """The host is slow to send its next command, and a core takes none within a task."""
        clock = self._clock
        self._run(lambda: not clock.working)
        self.mesh.run(lambda: False, min(clock.now + self._chip.turnaround_cycles, clock.deadline))
        self._run(lambda: not clock.working)
        self._unsettled = bool(self._streams.open)

    def _deadlock(self, command: Command) -> Fault:
        held = [*self._streams.findings(), *stalls.unread(self.mesh)]
        lines = stalls.listed([*stalls.waiting(self.mesh), *held])
        return Fault(
            f"deadlock at cycle {self._clock.now}: the host waits for {command.label}, "
            f"and nothing can move{lines}"
        )

    @contextlib.contextmanager
    def _counting(self, label: str) -> Iterator[None]:
        """Of the cycles that pass, streams get theirs first, and then the busiest PE's tasks."""
        clock, cores, words = self._clock, self.mesh.cores, self.mesh.fabric.words
        start, busy = clock.now, [core.busy for core in cores]
        words[at.STREAMED_IN] = words[at.STREAMED_OUT] = 0
        streaming = sum(each.rows.size / self._streams.rate(each) for each in self._streams.open)
        clock.renew_limits(math.ceil(streaming), sum(each.rows.size for each in self._streams.open))
        try:
            yield
        finally:
            left, latency = clock.now - start, self._chip.copy_cycles
            shares = {
                phase: words[field] and latency + (words[field] >> at.FRACTION)
                for phase, field in (("copy_in", at.STREAMED_IN), ("copy_out", at.STREAMED_OUT))
            }
            shares["compute"] = max(c.busy - b for c, b in zip(cores, busy, strict=True))
            for phase, share in {**shares, "communicate": left}.items():
                self._cycles[phase] += min(share, left)
                left -= min(share, left)
            if clock.now > start:
                self._spans.append(Span(label, start, clock.now))
