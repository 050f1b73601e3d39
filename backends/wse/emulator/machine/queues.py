"""Which colour each queue of a PE has, and which operation holds it."""

from typing import Any, NamedTuple

from tcompiler.backends.wse.emulator.image import Image, Transfer
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.machine.fabric import Fabric
from tcompiler.backends.wse.emulator.machine.operations import NO_INDEX, Misuse
from tcompiler.backends.wse.emulator.machine.wiring import Stage
from tcompiler.backends.wse.emulator.settings import Settings


class Port(NamedTuple):
    """A fabric operand of an operation that has started."""

    stage: Stage
    queue: int | None
    colour: int
    buffer: int


class Live(NamedTuple):
    """An operation that has started and not ended."""

    transfer: Transfer
    ports: list[Port]
    record: int
    start: int

    def __str__(self) -> str:
        return f"@{self.transfer.operation.name} at {self.transfer.operation.site}"


class Queues:
    """`live` has the operations by microthread, with a task's own under `MAIN`."""

    def __init__(self, fabric: Fabric, image: Image, chip: Settings, pe: int) -> None:
        self._fabric, self._image, self._chip, self._pe = fabric, image, chip, pe
        program = image.tiles[pe].program
        self._initial: dict[Stage, Any] = {"in": program.input_queues, "out": program.output_queues}
        self._colours: dict[tuple[Stage, int], int] = {}
        self.live: dict[int, Live] = {}
        for stage, colours in self._initial.items():
            for queue, colour in colours.items():
                if colour is not None:
                    self._tie(stage, queue, colour, 0)

    def claim(self, transfer: Transfer, now: int) -> tuple[int, list[Port], list[Any]]:
        """An operation's slot and ports, and its operands with buffers in place of colours."""
        operation, ports, operands = transfer.operation, list[Port](), list(transfer.operands)
        for position, kind in enumerate(operation.kinds):
            if kind == "fabin" or kind == "fabout":
                extent, colour, queue, *index = operands[position]
                if None in index:
                    raise Misuse(NO_INDEX)
                port = self._port("in" if kind == "fabin" else "out", colour, queue, ports, now)
                ports.append(port)
                operands[position] = extent, port.buffer, index[0] << 16 if index else 0
        if not operation.asynchronous:
            return at.MAIN, ports, operands
        queues = [port.queue for port in ports if port.queue is not None]
        if transfer.microthread is None and not queues:
            raise Misuse("an asynchronous operation must name a queue, which gives its microthread")
        slot = queues[0] if transfer.microthread is None else transfer.microthread
        if other := self.live.get(slot):
            raise Misuse(
                f"two live operations share microthread {slot}: this one, on colour "
                f"{ports[0].colour}, and {other}, on colour {other.ports[0].colour}; a microthread "
                "has the id of its output queue, or else of its first input queue"
            )
        return slot, ports, operands

    def _port(
        self, stage: Stage, colour: int | None, queue: int | None, earlier: list[Port], now: int
    ) -> Port:
        initial = self._initial[stage]
        if self._image.arch == "wse3" and queue not in initial:
            which = "names no queue" if queue is None else f"uses {stage}put queue {queue}"
            on = "" if colour is None else f" on colour {colour}"
            raise Misuse(
                f"a fab{stage} DSD{on} {which}, and on WSE-3 its queue must be initialised "
                "by @initialize_queue"
            )
        if colour is None and (colour := initial.get(queue)) is None:
            has = "it names no queue" if queue is None else f"{stage}put queue {queue} has none"
            raise Misuse(f"a fab{stage} DSD has no colour: it has no .fabric_color, and {has}")
        for port in earlier:
            if port.stage == stage and (port.colour == colour or port.queue == queue is not None):
                shared = f"colour {colour}" if port.colour == colour else f"input queue {queue}"
                raise Misuse(f"both fabric inputs of one operation read {shared}")
        if queue is not None:
            for other in self.live.values():
                if any(port[:2] == (stage, queue) for port in other.ports):
                    raise Misuse(
                        f"two live operations share {stage}put queue {queue}: "
                        f"this one, on colour {colour}, and {other}"
                    )
            if self._colours.get((stage, queue)) != colour:
                self._tie(stage, queue, colour, now)
        for other in self.live.values() if stage == "in" else ():
            if any(port.stage == "in" and port.colour == colour for port in other.ports):
                raise Misuse(f"two live operations read colour {colour}: this one, and {other}")
        return Port(stage, queue, colour, self._fabric.buffer(self._pe, colour, stage))

    def _tie(self, stage: Stage, queue: int, colour: int, now: int) -> None:
        old = self._colours.get((stage, queue))
        self._colours[stage, queue] = colour
        if old is not None and (buffer := self._ramp(stage, old)):
            held = self._fabric.words[buffer + at.COUNT]
            if stage == "out":
                occupied = held > self._chip.ramp_cycles * self._chip.ramp_holds_wavelets
            else:
                occupied = held and (self._fabric.arrival(buffer) or 0) <= now
            if occupied:
                raise Misuse(
                    f"{stage}put queue {queue} changes from colour {old} to colour {colour} "
                    "while it is not empty"
                )
            if not any(key[0] == stage and tied == old for key, tied in self._colours.items()):
                self._fabric.set_depth(buffer, self._chip.unnamed_queue_words)
        if buffer := self._ramp(stage, colour):
            depths = self._chip.input_depths if stage == "in" else self._chip.output_depths
            self._fabric.set_depth(buffer, depths[queue])

    def _ramp(self, stage: Stage, colour: int) -> int | None:
        """The buffer whose size a queue of this colour sets. The host's has its own."""
        buffer = self._fabric.buffer(self._pe, colour, stage)
        is_hosts = stage == "out" and colour in self._image.streams_out
        return None if is_hosts or buffer == at.NOWHERE else buffer
