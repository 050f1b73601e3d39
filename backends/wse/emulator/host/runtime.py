"""The host interface of the vendor's SDK, on the emulator."""

import contextlib
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from tcompiler.backends.wse.emulator import pictures
from tcompiler.backends.wse.emulator.build import Build
from tcompiler.backends.wse.emulator.faults import Fault
from tcompiler.backends.wse.emulator.host import arguments
from tcompiler.backends.wse.emulator.host.arguments import MemcpyDataType as MemcpyDataType
from tcompiler.backends.wse.emulator.host.arguments import MemcpyOrder as MemcpyOrder
from tcompiler.backends.wse.emulator.host.commands import Command, Copy, Launch, Stream
from tcompiler.backends.wse.emulator.host.driver import Driver
from tcompiler.backends.wse.emulator.image import Export
from tcompiler.backends.wse.emulator.machine.mesh import Mesh
from tcompiler.backends.wse.emulator.report import Report
from tcompiler.errors import InvalidType, InvalidValue

_MOST_WARNINGS = 20
_log = logging.getLogger("tcompiler")


class SdkRuntime:
    """One emulated machine that runs a `Build`. With `timeline`, it records its tasks.

    A fault or Ctrl-C leaves it `failed`: it can still report, and takes no more commands.
    """

    def __init__(self, program: Build, *, timeline: bool = False) -> None:
        if not isinstance(program, Build):
            raise InvalidType(f"SdkRuntime takes the result of build(), not {program!r}")
        self._build, self._image, self._records = program, program._image, timeline
        self._ids = {export.name: number for number, export in enumerate(self._image.exports)}
        self._driver: Driver | None = None
        self._commands: weakref.WeakSet[Command] = weakref.WeakSet()
        self._state = "new"
        self.warnings: list[str] = []

    @property
    def failed(self) -> bool:
        """Whether a fault or Ctrl-C has ended the run. If so, `load()` starts it afresh."""
        return self._state == "failed"

    def get_id(self, name: str) -> int:
        """The number of an exported name, for `memcpy_h2d` and `memcpy_d2h`."""
        if not isinstance(name, str) or name not in self._ids:
            known = ", ".join(self._ids) or "none"
            raise InvalidValue(f"unknown name {name!r}; the exported names are {known}")
        return self._ids[name]

    def load(self) -> None:
        """Put the program on the PEs, with its variables as they are at the start."""
        if self._state == "running":
            raise Fault("load() comes while the program runs; call stop() first")
        mesh = Mesh(self._image, self._build.settings, self._records)
        self._driver = Driver(mesh, self._build._flags.channels, self._warn)
        self._state, self.warnings = "loaded", []
        self._commands.clear()

    def run(self) -> None:
        """Start the PEs."""
        if self._state != "loaded":
            raise Fault("run() must come once, after load()")
        self._state = "running"

    def stop(self) -> None:
        """Finish all commands, and warn of wavelets and operations that are left."""
        if self._state == "running":
            with self._driving("stop") as driver:
                driver.finish()
            self._state = "stopped"

    def memcpy_h2d(
        self,
        dest: int,
        src: Any,
        px: int,
        py: int,
        w: int,
        h: int,
        elem_per_pe: int,
        *,
        streaming: bool = False,
        data_type: MemcpyDataType = MemcpyDataType.MEMCPY_32BIT,
        order: MemcpyOrder = MemcpyOrder.ROW_MAJOR,
        nonblock: bool = False,
    ) -> Command:
        """Move a host array to a block of PEs: to an exported pointer, or as a stream."""
        sides = px, py, w, h, elem_per_pe
        return self._issue(
            self._movement(True, dest, src, sides, streaming, data_type, order), nonblock
        )

    def memcpy_d2h(
        self,
        dest: Any,
        src: int,
        px: int,
        py: int,
        w: int,
        h: int,
        elem_per_pe: int,
        *,
        streaming: bool = False,
        data_type: MemcpyDataType = MemcpyDataType.MEMCPY_32BIT,
        order: MemcpyOrder = MemcpyOrder.ROW_MAJOR,
        nonblock: bool = False,
    ) -> Command:
        """Fill a host array from a block of PEs."""
        sides = px, py, w, h, elem_per_pe
        return self._issue(
            self._movement(False, src, dest, sides, streaming, data_type, order), nonblock
        )

    def launch(self, name: str, *scalars: Any, nonblock: bool = False) -> Command:
        """Run an exported function on every PE, until each has called `unblock_cmd_stream()`."""
        driver = self._running("launch")
        function = self._image.exports[self.get_id(name)]
        if function.parameters is None:
            raise InvalidValue(f"launch: {name} is an exported pointer, not a function")
        values = arguments.scalars_for(function, scalars)
        for core in driver.mesh.cores:
            if name not in core.instance.functions:
                cause = f"{core.program.file} does not export it"
                raise Fault(f"PE ({core.x}, {core.y}): launch of {name}: {cause}")
        return self._issue(Launch(f"launch of {name}", name, values), nonblock)

    def task_wait(self, task: Command) -> None:
        """Wait for a command that was given with `nonblock=True`."""
        if not isinstance(task, Command) or task not in self._commands:
            raise InvalidType(f"task_wait takes a command of this runtime, not {task!r}")
        if not task.done:
            with self._driving("task_wait") as driver:
                driver.wait(task)

    def is_task_done(self, task: Command) -> bool:
        """Time passes only while the host waits, so this waits too."""
        self.task_wait(task)
        return True

    def report(self) -> Report:
        """What the run has cost so far."""
        return self._loaded("report").report()

    def timeline(self) -> dict[str, Any]:
        """The run so far as trace events, which Perfetto opens once they are written as JSON."""
        driver = self._loaded("timeline")
        if (slices := driver.mesh.clock.slices) is None:
            raise InvalidValue("no timeline was recorded; make the runtime with timeline=True")
        unfinished = [each for core in driver.mesh.cores for each in core.unfinished()]
        return pictures.timeline(driver.report(), slices + unfinished)

    def _warn(self, warning: str) -> None:
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(warning)
            _log.warning("warning: %s", warning)

    def _loaded(self, call: str) -> Driver:
        if self._driver is None:
            raise Fault(f"{call}() comes before load()")
        return self._driver

    def _running(self, call: str) -> Driver:
        if self._state != "running":
            after = {"stopped": "after stop()", "failed": "after a fault or an interruption"}
            raise Fault(f"{call}() comes {after.get(self._state, 'before run()')}")
        return self._loaded(call)

    @contextlib.contextmanager
    def _driving(self, call: str) -> Iterator[Driver]:
        driver = self._running(call)
        self._state = "failed"
        yield driver
        self._state = "running"

    def _issue(self, command: Command, nonblock: bool) -> Command:
        self._running("a command").submit(command)
        self._commands.add(command)
        if not nonblock:
            self.task_wait(command)
        return command

    def _movement(
        self,
        inward: bool,
        device: Any,
        array: Any,
        sides: tuple[Any, ...],
        streaming: bool,
        data_type: Any,
        order: Any,
    ) -> Command:
        call = "memcpy_h2d" if inward else "memcpy_d2h"
        self._running(call)
        device = arguments.whole(device, f"{call}: the id or colour on the device")
        block = arguments.block_of(self._image, call, sides)
        words = arguments.host_words(array, block, call, written=not inward)
        wide, layout = arguments.layout_of(call, data_type, order)
        rows = np.zeros(
            (block.height * block.width, block.length), "u4" if wide or streaming else "u2"
        )
        if inward:
            shape = block.height, block.width, block.length
            rows.reshape(shape)[...] = words.reshape(shape, order=layout)
        host = None if inward else words
        if not streaming:
            name = self._pointer(call, device, inward).name
            return Copy(f"{call} of {name}", block, layout, rows, host, name)
        if device not in (colours := self._image.streams_in if inward else self._image.streams_out):
            raise InvalidValue(
                f"{call}: colour {device} is no MEMCPY{call[-3:].upper()} colour of "
                f"<memcpy/get_params>; it has {', '.join(map(str, sorted(colours))) or 'none'}"
            )
        mask = 0xFFFF_FFFF if wide else 0xFFFF
        return Stream(f"{call} on colour {device}", block, layout, rows, host, device, mask)

    def _pointer(self, call: str, number: int, written: bool) -> Export:
        if not 0 <= number < len(self._image.exports):
            raise InvalidValue(f"{call}: unknown id {number}; take it from get_id()")
        export = self._image.exports[number]
        if export.parameters is not None:
            raise InvalidValue(f"{call}: {export.name} is an exported function, not a pointer")
        if written and not export.mutable:
            raise Fault(f"{call}: the host cannot write through {export.name}, an immutable export")
        return export
