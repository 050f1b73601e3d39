"""What CP and Tucker models have in common."""

from dataclasses import dataclass, field
from typing import Any

from tcompiler.native.memory import Array

INTERRUPTED = "interrupted"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model:
    fit: float | None = None
    loss: float | None = None
    loss_is_exact: bool = True
    history: list[dict[str, Any]] = field(default_factory=list)
    labels: dict[str, Array] | None = None
    stopped: str | None = None

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C ended the run that made this model."""
        return self.stopped == INTERRUPTED
