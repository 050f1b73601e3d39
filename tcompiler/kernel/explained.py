"""A plan as users see it."""

from typing import Any

from tcompiler.backends.cpu.execute import generated_source
from tcompiler.planner import explain, plan


class Plan:
    """What a call would do, and why. Print it, or get one from `Kernel.plan`."""

    def __init__(self, decisions: plan.Plan, program: str) -> None:
        self._plan, self._program = decisions, program

    @property
    def program(self) -> str:
        """The program that was planned, in the tensor language."""
        return self._program

    @property
    def source(self) -> str:
        """The generated code."""
        return generated_source(self._plan)

    @property
    def flops(self) -> int:
        """The estimated number of arithmetic operations."""
        return explain.total_flops(self._plan)

    @property
    def temporary_bytes(self) -> int:
        """The most memory that temporaries and new converted copies are estimated to take."""
        return self._plan.temporary_bytes

    def to_dict(self) -> dict[str, Any]:
        """The plan as data that `json.dumps` accepts."""
        return explain.as_data(self._plan)

    def __str__(self) -> str:
        return explain.as_text(self._plan)

    __repr__ = __str__
