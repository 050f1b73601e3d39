"""A mesh of the Wafer-Scale Engine as a target."""

import operator
from dataclasses import dataclass  # noqa: TID251 - public
from typing import Any

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.forking import no_fork
from tcompiler.kernel.devices import Calls, Device, Job
from tcompiler.planner.mesh import strategies
from tcompiler.planner.mesh.chips import CHIPS


@dataclass(frozen=True)
class WSE(Device):
    """Emit CSL for a `mesh` of (width, height) PEs, and run it on the emulator, in float32.

    `strategy` is "reduce", "segments" or "fibres"; "auto" picks by a cycle model, and may leave PEs
    idle. `arch` is "wse2" or "wse3".
    """

    mesh: tuple[int, int] = (4, 4)
    strategy: str = "auto"
    arch: str = "wse2"

    _called = "the mesh"
    _element = np.dtype(np.float32)

    def __post_init__(self) -> None:
        _check_choice("strategy", self.strategy, strategies.CHOICES)
        _check_choice("arch", self.arch, tuple(CHIPS))
        (width, height), chip = _two_counts(self.mesh), CHIPS[self.arch]
        if not (1 <= width <= chip.mesh[0] and 1 <= height <= chip.mesh[1]):
            raise InvalidValue(
                f"a mesh on the {chip.name} is from 1 x 1 to {chip.mesh[0]} x {chip.mesh[1]} PEs, "
                f"not {width} x {height}"
            )
        object.__setattr__(self, "mesh", (width, height))

    def _calls(self, job: Job) -> Calls:
        with no_fork():
            from tcompiler.kernel.mesh import OnMesh
            from tcompiler.planner.mesh.plan import Wafer
        return OnMesh(Wafer(self.arch, self.mesh, self.strategy), job.request, job.request_for)

    def _timed_on(self, profile: object) -> str:
        return "of the emulator, and not of a device"


def _check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        kind = InvalidValue if isinstance(value, str) else InvalidType
        raise kind(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")


def _two_counts(mesh: Any) -> tuple[int, int]:
    try:
        width, height = mesh
        if not isinstance(width, bool) and not isinstance(height, bool):
            return operator.index(width), operator.index(height)
    except (TypeError, ValueError):
        pass
    raise InvalidType(f"mesh is (width, height), two integers, not {mesh!r}")
