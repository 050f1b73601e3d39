"""A PE's core: its tasks, which run ahead of the machine until they need it, and microthreads."""

from collections.abc import Sequence
from typing import Any

from tcompiler.backends.wse.emulator.faults import Fault, Site, located
from tcompiler.backends.wse.emulator.image import Image, Operation, Steps, Transfer
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.machine.clock import MOST_SLICES, Clock, Slice
from tcompiler.backends.wse.emulator.machine.fabric import Fabric
from tcompiler.backends.wse.emulator.machine.operations import Encoder, Misuse
from tcompiler.backends.wse.emulator.machine.queues import Live, Queues
from tcompiler.backends.wse.emulator.settings import Settings


class Core:
    """`activated` and `blocked` have a bit for each task id. `site` is where code last stopped."""

    def __init__(self, clock: Clock, fabric: Fabric, image: Image, chip: Settings, pe: int) -> None:
        tile, self.pe = image.tiles[pe], pe
        self.y, self.x = divmod(pe, image.width)
        self._clock, self._fabric, self._chip, self._words = clock, fabric, chip, fabric.words
        self._record, self._encoders = fabric.record(pe), clock.encoders
        self.now = self.horizon = self.busy = self._steps_seen = 0
        self.program, self.memory = tile.program, bytearray(tile.memory)
        self._base = fabric.where(self.memory)
        self._queues = Queues(fabric, image, chip, pe)
        self.live = self._queues.live
        self.activated = sum(1 << task for task in tile.program.activated)
        self.blocked = sum(1 << task for task in tile.program.blocked)
        self._blocked_at: dict[int, int] = {}
        # The colour and the buffer of each data task.
        self.readers: dict[int, tuple[int, int]] = {}
        for task, bound in tile.program.tasks.items():
            colour = task if image.arch == "wse2" else tile.program.input_queues.get(task)
            if bound.is_data and colour is not None:
                self.readers[task] = colour, fabric.buffer(pe, colour, "in")
        self.site: Site | None = None
        self.task_name = ""
        self.is_working = self.holds_commands = False
        self._call: tuple[int, str, Sequence[Any]] | None = None
        self._steps: Steps | None = None
        self._issued: Transfer | None = None
        self._task_start: tuple[Site | None, int] = (None, 0)
        self.instance = tile.bind(self, self.memory)

    def operate(self, operation: Operation, *operands: Any) -> None:
        encoder = self._encoders.get(operation) or self._encoder(operation)
        try:
            count = encoder.write(at.SCRATCH, self._base, operands, 0)
        except Misuse as misuse:
            raise self.fault(str(misuse), operation.site) from None
        cycles = self._chip.operation_cycles - (-count // encoder.lanes) * encoder.beat
        # Asked first, since nothing interrupts native code and a mem4d_dsd may be all but endless.
        if self.now + cycles > self._clock.deadline:
            raise self._still_running(operation.site)
        self._fabric.operate()
        self.now += cycles

    def activate(self, task: int, site: Site) -> None:
        self._check_activation(task, site)
        self.activated |= 1 << task

    def block(self, task: int, site: Site) -> None:
        self.blocked |= 1 << task
        self._blocked_at[task] = self.now

    def unblock(self, task: int, site: Site) -> None:
        self.blocked &= ~(1 << task)

    def unblock_commands(self, site: Site) -> None:
        if self.holds_commands:
            self.holds_commands = False
            self._clock.held -= 1

    def fault(self, cause: str, site: Site | None) -> Fault:
        return Fault(located(f"PE ({self.x}, {self.y}), cycle {self.now}: {cause}", site))

    def launch(self, name: str, arguments: Sequence[Any], cycle: int) -> None:
        """Run an exported function from a cycle on, once no task is runnable."""
        self._call = cycle, name, arguments
        self._clock.held += 1
        self._clock.at(cycle, self.wake)

    def wake(self) -> None:
        """Go on from the present cycle, if the core is free to. A needless call does no harm."""
        clock, words, record = self._clock, self._words, self._record
        now, due = clock.now, words[record + at.DUE]
        if due > now:
            if due > self.now:
                # Microthreads have taken some of the task's cycles.
                self.now = due
                clock.at(due, self.wake)
            return
        self.now, self.horizon = now, clock.deadline
        if issued := self._issued:
            self._issued = None
            self._start(issued)
        if self.live:
            self._check_readers()
            if at.MAIN in self.live:
                return
            # While operations move, code must keep in step with what they read and write.
            moving = issued or words[record + at.STEPS] != self._steps_seen
            self._steps_seen = words[record + at.STEPS]
            self.horizon = min(self.horizon, now + (1 if moving else self._chip.lookahead_cycles))
        try:
            self._run()
        except RecursionError:
            raise self.fault(f"the stack overflows in {self.task_name}", self.site) from None
        working = self.now > now or self._steps is not None
        clock.working += working - self.is_working
        self.is_working = working
        if working:
            self.busy += self.now - now
            words[record + at.DUE] = self.now
            clock.at(self.now, self.wake)

    def end(self, slot: int) -> None:
        """An operation has done its last element."""
        live = self.live.pop(slot)
        if (slices := self._clock.slices) is not None and len(slices) < MOST_SLICES:
            slices.append(self._operation_slice(slot, live))
        self._fire(live.transfer)
        self.wake()

    def unfinished(self) -> list[Slice]:
        """The task and the operations in hand, up to now."""
        slices = [self._operation_slice(slot, live) for slot, live in self.live.items()]
        slices += [self._task_slice()] if self._steps is not None else []
        return [each._replace(name=f"{each.name} (unfinished)") for each in slices]

    def _run(self) -> None:
        """Run code until it needs the machine. With nothing to disturb it, run further tasks."""
        while self._steps is not None or self._begin_task():
            request = None if self._steps is None else next(self._steps, None)
            if isinstance(request, Transfer):
                self._issued, self.site = request, request.operation.site
                self.now += self._chip.operation_cycles
                return
            self.site = request or self.site
            if self.now >= self._clock.deadline:
                raise self._still_running(self.site)
            if request is not None:
                return
            self._steps = None
            if (slices := self._clock.slices) is not None and len(slices) < MOST_SLICES:
                slices.append(self._task_slice())
            if (self.live or self.readers) and self.now > self._clock.now:
                return

    def _still_running(self, site: Site | None, detail: str = "") -> Fault:
        return self.fault(self._clock.still_running(self.task_name, detail), site)

    def _begin_task(self) -> bool:
        runnable = self.activated
        for task, (_, buffer) in self.readers.items():
            if not self.blocked >> task & 1:
                arrival = self._fabric.arrival(buffer)
                if arrival is None:
                    self._words[buffer + at.LISTENING] = 1
                elif arrival > self.now:
                    self._clock.at(arrival, self.wake)
                else:
                    runnable |= 1 << task
        runnable &= ~self.blocked
        arguments: Sequence[Any] = ()
        if runnable:
            task = (runnable & -runnable if self._chip.lowest_task_first else runnable).bit_length()
            task -= 1
            self.task_name, _, self.site = self.program.tasks[task]
            self.activated &= ~(1 << task)
            entry = self.instance.tasks[task]
            if task in self.readers:
                arguments = (self._fabric.take(self.readers[task][1], self.now),)
        elif self._call is not None and self._call[0] <= self.now:
            (_, self.task_name, arguments), self._call = self._call, None
            self.holds_commands, self.site = True, self.program.symbols.get(self.task_name)
            entry = self.instance.functions[self.task_name]
        else:
            return False
        self._task_start = self.site, self.now
        self._clock.tasks_run += 1
        self.now += self._chip.task_cycles
        self._steps = entry(*arguments)
        return True

    def _start(self, transfer: Transfer) -> None:
        operation, words, origins = transfer.operation, self._words, self._clock.origins
        if transfer.activate is not None:
            self._check_activation(transfer.activate, operation.site)
        self._clock.started[self.pe] += 1
        if self._clock.started[self.pe] > (most := self._clock.most_started):
            detail = f", which allows a PE {most:,} fabric operations"
            raise self._still_running(operation.site, detail)
        origin = origins.setdefault((self.pe, operation), len(origins))
        encoder = self._encoders.get(operation) or self._encoder(operation)
        try:
            slot, ports, operands = self._queues.claim(transfer, self.now)
            record = words[self._record + at.OPERATIONS] + slot * at.OPERATION_WORDS
            count = encoder.write(record, self._base, operands, origin)
        except Misuse as misuse:
            raise self.fault(str(misuse), operation.site) from None
        if count:
            self.live[slot] = Live(transfer, ports, record, self.now)
            words[self._record + at.LIVE] |= 1 << slot
            self._fabric.poke(self._record, self.now)
        else:
            # A fold of nothing still stores its scalar.
            encoder.write(at.SCRATCH, self._base, operands, origin)
            self._fabric.operate()
            self._fire(transfer)

    def _fire(self, transfer: Transfer) -> None:
        if transfer.activate is not None:
            self.activated |= 1 << transfer.activate
        # A task that has run ahead may have blocked it at a later cycle than this.
        task = transfer.unblock
        if task is not None and self._blocked_at.get(task, 0) <= self._clock.now:
            self.blocked &= ~(1 << task)

    def _check_activation(self, task: int, site: Site) -> None:
        if (bound := self.program.tasks.get(task)) is None:
            raise self.fault(f"task id {task} is activated, and no task is bound to it", site)
        if bound.is_data:
            raise self.fault(f"{bound.name} is a data task, which only a wavelet activates", site)

    def _check_readers(self) -> None:
        for task, (colour, _) in self.readers.items():
            for live in () if self.blocked >> task & 1 else self.live.values():
                if any(port.stage == "in" and port.colour == colour for port in live.ports):
                    name, operation = self.program.tasks[task].name, live.transfer.operation
                    cause = f"the unblocked data task {name} and @{operation.name} both read"
                    raise self.fault(f"{cause} colour {colour}", operation.site)

    def _encoder(self, operation: Operation) -> Encoder:
        encoder = self._encoders[operation] = Encoder(operation, self._chip, self._words)
        return encoder

    def _task_slice(self) -> Slice:
        end = max(self.now, self._clock.now)
        return Slice(self.pe, at.MAIN, self.task_name, *self._task_start, end)

    def _operation_slice(self, slot: int, live: Live) -> Slice:
        operation, now = live.transfer.operation, self._clock.now
        return Slice(self.pe, slot, f"@{operation.name}", operation.site, live.start, now)
