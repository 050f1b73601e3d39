"""The CPU as a target."""

import operator
from dataclasses import dataclass  # noqa: TID251 - public

from tcompiler.errors import InvalidType, InvalidValue

MAX_THREADS = 1024


@dataclass(frozen=True)
class CPU:
    """Run on this machine, on at most `threads` threads; None is the cores the process may use."""

    threads: int | None = None

    def __post_init__(self) -> None:
        if self.threads is None:
            return
        if isinstance(self.threads, bool) or not hasattr(self.threads, "__index__"):
            raise InvalidType(f"threads is an integer or None, not {self.threads!r}")
        object.__setattr__(self, "threads", operator.index(self.threads))
        if not 1 <= self.threads <= MAX_THREADS:
            raise InvalidValue(f"threads must be from 1 to {MAX_THREADS}, not {self.threads}")
