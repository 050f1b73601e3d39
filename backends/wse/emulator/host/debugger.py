"""What the SDK's `debug_util` reads from PEs, at no cost in cycles."""

from typing import Any

import numpy as np

from tcompiler.backends.wse.emulator.host.arguments import whole
from tcompiler.backends.wse.emulator.machine.core import Core
from tcompiler.backends.wse.emulator.machine.mesh import Mesh
from tcompiler.errors import InvalidValue
from tcompiler.native.memory import Array


class Debugger:
    """Its coordinates are the fabric's: the program's, plus `offsets`."""

    def __init__(self, mesh: Mesh, offsets: tuple[int, int]) -> None:
        self._mesh, self._offsets = mesh, offsets

    def read_trace(self, px: int, py: int, name: str) -> list[float | str]:
        """What the <debug> module with this key has recorded."""
        traces = self._core(px, py).instance.traces
        if not isinstance(name, str) or name not in traces:
            known = ", ".join(traces) or "none"
            raise InvalidValue(f"the PE at ({px}, {py}) has no trace {name!r}; it has {known}")
        return list(traces[name])

    def get_symbol(self, px: int, py: int, name: str, dtype: Any) -> Array:
        """A copy of the bytes of a global `var`, which need not be exported."""
        core, kind = self._core(px, py), np.dtype(dtype)
        if not isinstance(name, str) or name not in core.program.variables:
            known = ", ".join(core.program.variables) or "none"
            raise InvalidValue(f"the PE at ({px}, {py}) has no variable {name!r}; it has {known}")
        _, start, end = core.program.variables[name]
        if not kind.itemsize or (end - start) % kind.itemsize:
            raise InvalidValue(f"the {end - start} bytes of {name} are no whole number of {kind}")
        return np.frombuffer(core.memory[start:end], kind)

    def _core(self, px: int, py: int) -> Core:
        image, (west, north) = self._mesh.image, self._offsets
        x, y = whole(px, "a PE's column") - west, whole(py, "a PE's row") - north
        if not (0 <= x < image.width and 0 <= y < image.height):
            raise InvalidValue(
                f"({px}, {py}) is outside the rectangle of {image.width} x {image.height} PEs, "
                f"which starts at ({west}, {north}) in the fabric"
            )
        return self._mesh.cores[y * image.width + x]
