"""Runs an emitted program on the emulator, through the host interface alone."""

import threading
import time
from collections.abc import Mapping

from tcompiler.backends.wse.emitter.host import run_stage
from tcompiler.backends.wse.emitter.program import compiler_flags, program_files
from tcompiler.backends.wse.emitter.tables import host_stages
from tcompiler.backends.wse.emulator.build import build
from tcompiler.backends.wse.emulator.host.runtime import MemcpyDataType, MemcpyOrder, SdkRuntime
from tcompiler.native.memory import Array
from tcompiler.planner.mesh.plan import MeshPlan

_COPIES = {
    "streaming": False,
    "data_type": MemcpyDataType.MEMCPY_32BIT,
    "order": MemcpyOrder.ROW_MAJOR,
    "nonblock": False,
}
# Emitted loops all end, however long a round is.
_NO_CYCLE_LIMIT = 10**13


class Runner:
    """A loaded program. What a call leaves on its mesh serves the next."""

    def __init__(self, plan: MeshPlan) -> None:
        self._stages, self._titles = host_stages(plan), [*map(str, plan.staged.stages)]
        self._built = build(program_files(plan), compiler_flags(plan), max_cycles=_NO_CYCLE_LIMIT)
        self._idle: SdkRuntime | None = None
        self._taking = threading.Lock()

    def run(self, tensors: dict[str, Array], seconds: dict[str, float]) -> Mapping[str, int]:
        """Adds each stage's result to `tensors`, and gives the emulated cycles."""
        # A call that fails, or that finds the mesh taken, never hands back half a state.
        with self._taking:
            device, self._idle = self._idle, None
        again = device is not None
        if device is None:
            device = SdkRuntime(self._built)
            device.load()
            device.run()
        before = device.report()
        for number, (title, stage) in enumerate(zip(self._titles, self._stages, strict=True), 1):
            start = time.perf_counter()
            tensors[stage.tensor] = run_stage(device, _COPIES, stage, tensors, again)
            seconds[f"{number}. {title}"] = time.perf_counter() - start
        cycles = dict(device.report().since(before).cycles)
        self._idle = device
        return cycles
