"""The loop that runs every decomposition: history, progress, checkpoints and Ctrl-C."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from tcompiler.algorithms.fitting.checkpoints import Checkpoint, Snapshot
from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.driver import Driver, Record
from tcompiler.algorithms.fitting.interrupts import Interrupts
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.fitting.values import plain
from tcompiler.algorithms.models.model import INTERRUPTED, Model
from tcompiler.arguments import checked_flag
from tcompiler.errors import FileFailure, InvalidValue, counted
from tcompiler.io import progress as bars
from tcompiler.io.problems import PathName, warn
from tcompiler.records import replace

M = TypeVar("M", bound=Model)

# Between checkpoints: a quarter of the time so far, within these bounds.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 1.0, 60.0
# But saving takes no more than this share of a run.
_SAVING_SHARE = 0.05
_SHOWN = ("fit", "loss", "residual")


def run(
    start: Callable[[], Driver[M]],
    data: Data,
    *,
    name: str,
    options: Mapping[str, Any],
    limit: int,
    unit: str = "iteration",
    progress: bool | None = None,
    checkpoint: PathName | None = None,
) -> M:
    """Step the driver that `start` makes until it stops, or has taken `limit` steps in all.

    `name` is the public function's. `options` has every argument but the data, the limit and the
    target that bears on the result, as a `State` would hold it: a checkpoint serves only those.
    """
    team = Team(data.target)
    with team.together(name, limit, checkpoint is None):
        shown = bars.is_shown(None if progress is None else checked_flag(progress, "progress"))
        file = None if checkpoint is None else Checkpoint(checkpoint, name, data, options)
        saved = file.load() if file else None
        if file and saved and len(saved.history) > limit:
            raise InvalidValue(
                f"{file.path} has run {counted(len(saved.history), unit)}, "
                f"and the limit is {limit:,}; allow as many, or remove it"
            )
        driver = start()
        if file and saved:
            try:
                driver.restore(saved.state)
            except (LookupError, TypeError, ValueError) as error:
                raise InvalidValue(
                    f"{file.path}: the checkpoint is damaged ({error!r}); remove it"
                ) from None
        job = _Run(driver, saved.history if saved else [], name, unit, file, team)
        return replace(job.to_the_end(limit, shown and team.is_first), labels=data.labels)


class _Outcome(NamedTuple):
    """A step as one rank saw it."""

    record: Record
    seconds: float
    stopped: str | None
    pressed: bool
    is_time_to_save: bool


class _Run(Generic[M]):
    def __init__(
        self,
        driver: Driver[M],
        history: list[Record],
        name: str,
        unit: str,
        file: Checkpoint | None,
        team: Team,
    ) -> None:
        self._driver, self._name, self._unit, self._file = driver, name, unit, file
        self._team, self._interrupts = team, Interrupts(name, unit, team)
        # One assignment completes a step, so Ctrl-C finds the state and the count in agreement.
        self._history, self._done = history, (driver.state(), len(history))
        self._began, self._saved_count = time.monotonic(), len(history) or -1
        self._next_save = self._began + SHORTEST_INTERVAL if file else math.inf
        self._bar: Any = None

    def to_the_end(self, limit: int, shown: bool) -> M:
        team, interrupts = self._team, self._interrupts
        try:
            with interrupts.watched(), team.together("steps"), contextlib.closing(self):
                stopped = team.agreed(self._driver.stopped())
                while not stopped and self._done[1] < limit:
                    outcome = self._step()
                    if outcome.pressed:
                        raise KeyboardInterrupt
                    if shown:
                        self._show(limit)
                    if outcome.is_time_to_save:
                        self._save()
                    stopped = outcome.stopped
                self._save()
                return self._model(stopped or "limit")
        except KeyboardInterrupt:
            pass
        except Exception:
            if team.size > 1 or not interrupts.pressed:
                raise
        state, count = self._done
        team.check_same(count)
        self._warn(f"interrupted after {counted(count, self._unit)}; keeping the best model")
        self._save()
        if self._file and self._saved_count == count:
            self._warn(f"the same call goes on from {self._file.path}")
        self._driver.restore(state)
        return self._model(INTERRUPTED)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _warn(self, message: str) -> None:
        if self._team.is_first:
            warn(self._name, message)

    def _step(self) -> _Outcome:
        """All ranks go by the first one's record and clock, and by anyone's Ctrl-C."""
        count, began = self._done[1] + 1, time.perf_counter()
        record = plain(self._driver.step())
        state, stopped = self._driver.state(), self._driver.stopped()
        seconds, is_time = time.perf_counter() - began, time.monotonic() >= self._next_save
        outcome = _Outcome(record, seconds, stopped, self._interrupts.pressed, is_time)
        if self._team.size > 1:
            outcomes = self._team.everyones(outcome)
            outcome = outcomes[0]._replace(pressed=any(each.pressed for each in outcomes))
        self._history.append({self._unit: count, **outcome.record, "seconds": outcome.seconds})
        self._done = (state, count)
        return outcome

    def _model(self, stopped: str) -> M:
        return replace(
            self._driver.model(), history=self._history[: self._done[1]], stopped=stopped
        )

    def _show(self, limit: int) -> None:
        if self._bar is None and time.monotonic() - self._began < bars.QUIET_SECONDS:
            return
        record, count = self._history[-1], self._done[1]
        figures = ", ".join(
            f"{key} {record[key]:.7g}" for key in _SHOWN if record.get(key) is not None
        )
        if self._bar is None:
            self._bar = bars.new_bar(
                desc=self._name, initial=count, total=limit, unit=f" {self._unit}", postfix=figures
            )
        else:
            self._bar.set_postfix_str(figures, refresh=False)
            self._bar.update(count - self._bar.n)

    def _save(self) -> None:
        (state, count), began = self._done, time.monotonic()
        if self._file and count != self._saved_count:
            try:
                self._file.save(Snapshot(state, self._history[:count]))
                self._saved_count = count
            except FileFailure as error:
                # A full disk should not cost the work that it was to protect.
                self._warn(f"going on without this checkpoint: {error}")
            self._saved_count = self._team.agreed(self._saved_count)
            now = time.monotonic()
            interval = min(max((now - self._began) / 4, SHORTEST_INTERVAL), LONGEST_INTERVAL)
            self._next_save = now + max(interval, (now - began) / _SAVING_SHARE)
