"""Ctrl-C during a run."""

import contextlib
import signal
import threading
from collections.abc import Iterator

from tcompiler.algorithms.fitting.team import Team
from tcompiler.forking import no_fork
from tcompiler.io.problems import warn


class Interrupts:
    """Knows that Ctrl-C was pressed, even if a library swallows or disguises the exception."""

    def __init__(self, name: str, unit: str, team: Team) -> None:
        self._name, self._unit, self._team, self.pressed = name, unit, team, False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """A handler of the program's own is left alone."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        try:
            signal.signal(signal.SIGINT, self._handle)
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _handle(self, *_: object) -> None:
        self.pressed = True
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Ranks must stop at the same point. And a half-imported or half-run compiler could not
        # give the model that is to be kept.
        if self._team.size == 1 and not no_fork()._is_owned():  # type: ignore[attr-defined]
            raise KeyboardInterrupt
        if self._team.is_first:
            with contextlib.suppress(RuntimeError):
                warn(self._name, f"stopping after this {self._unit}; Ctrl-C again stops at once")
