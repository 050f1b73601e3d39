"""What the SDK's `debug_util` reads from PEs, at no cost in cycles."""

from typing import Any

from tcompiler.backends.wse.emulator.host.arguments import whole
from tcompiler.backends.wse.emulator.machine.core import Core
from tcompiler.backends.wse.emulator.machine.mesh import Mesh
from tcompiler.errors import InvalidValue


class Debugger:
    """Its coordinates are the fabric's: the program's, plus `offsets`."""

    def __init__(self, mesh: Mesh, offsets: tuple[int, int]) -> None:
        self._mesh, self._offsets = mesh, offsets

    def read_trace(self, px: int, py: int, name: str) -> list[float | str]:
        """What the <debug> module with this key has recorded."""
        core = self._core(px, py)
        return list(_named(core, core.instance.traces, "trace", name))

    def _core(self, px: int, py: int) -> Core:
        image, (west, north) = self._mesh.image, self._offsets
        x, y = whole(px, "a PE's column") - west, whole(py, "a PE's row") - north
        if not (0 <= x < image.width and 0 <= y < image.height):
            raise InvalidValue(
                f"({px}, {py}) is outside the rectangle of {image.width} x {image.height} PEs, "
                f"which starts at ({west}, {north}) in the fabric"
            )
        return self._mesh.cores[y * image.width + x]


def _named(core: Core, things: Any, kind: str, name: str) -> Any:
    if not isinstance(name, str) or name not in things:
        known = ", ".join(things) or "none"
        raise InvalidValue(f"PE ({core.x}, {core.y}) has no {kind} {name!r}; it has {known}")
    return things[name]
