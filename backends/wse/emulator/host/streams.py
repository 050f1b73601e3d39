"""Host streams in progress. Those for one ramp and colour take their turns."""

from collections import deque
from collections.abc import Iterator

from tcompiler.backends.wse.emulator.host.commands import Stream
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.machine.mesh import Mesh
from tcompiler.backends.wse.emulator.machine.stalls import Finding
from tcompiler.backends.wse.emulator.machine.wiring import named
from tcompiler.backends.wse.emulator.settings import host_rate


class Streams:
    def __init__(self, mesh: Mesh, channels: int) -> None:
        self._mesh, self._channels = mesh, channels
        self.open: list[Stream] = []
        # For each buffer: the streams that want it, and the row of each that is its own.
        self._turns: dict[int, deque[tuple[Stream, int]]] = {}
        mesh.on_streamed = self._next_turn

    def rate(self, stream: Stream) -> float:
        return host_rate(self._mesh.chip, stream.inward, stream.block.height, self._channels)

    def begin(self, stream: Stream) -> None:
        if not stream.rows.size:
            stream.complete()
            return
        mesh, stream.pes_left = self._mesh, len(stream.rows)
        self.open.append(stream)
        for row, pe in enumerate(stream.block.pes(mesh.image.width)):
            buffer = mesh.fabric.buffer(pe, stream.colour, "in" if stream.inward else "out")
            turns = self._turns.setdefault(buffer, deque())
            turns.append((stream, row))
            if len(turns) == 1:
                self._start(buffer, mesh.chip.copy_cycles)
        self._share_channels()

    def backlog(self, stream: Stream) -> int:
        """The most words that one PE has yet to take, up to the end of this stream."""
        return max((left for _, each, left in self._remaining() if each is stream), default=0)

    def findings(self) -> Iterator[Finding]:
        for buffer, stream, left in self._remaining():
            pe = named(self._mesh.image, self._mesh.fabric.place(buffer).pe)
            what = f"has {left:,} more wavelets for" if stream.inward else f"awaits {left:,} from"
            yield stream, f"the host {what} {pe} on colour {stream.colour}".__str__

    def _remaining(self) -> Iterator[tuple[int, Stream, int]]:
        for buffer, turns in self._turns.items():
            left = self._mesh.fabric.words[buffer + at.STREAM_LEFT]
            for number, (stream, _) in enumerate(turns):
                left += stream.block.length if number else 0
                yield buffer, stream, left

    def _start(self, buffer: int, latency: int) -> None:
        (stream, row), fabric = self._turns[buffer][0], self._mesh.fabric
        cost, (pes, length) = 1 / self.rate(stream), stream.rows.shape
        due = self._mesh.clock.now + latency + row * cost
        fabric.stream(buffer, fabric.where(stream.rows[row]), length, due, cost, pes)

    def _next_turn(self, buffer: int) -> None:
        stream, _ = self._turns[buffer].popleft()
        if self._turns[buffer]:
            self._start(buffer, self._mesh.chip.copy_cycles)
        else:
            del self._turns[buffer]
        stream.pes_left -= 1
        if not stream.pes_left:
            stream.complete(stream.mask)
            self.open.remove(stream)
            self._share_channels()

    def _share_channels(self) -> None:
        for field, inward in ((at.STREAMS_IN, True), (at.STREAMS_OUT, False)):
            colours = {stream.colour for stream in self.open if stream.inward == inward}
            self._mesh.fabric.words[field] = len(colours)
