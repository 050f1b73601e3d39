"""The loop that runs every decomposition: history, progress, checkpoints and Ctrl-C."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, TypeVar

from tcompiler.algorithms.fitting.arguments import checked_flag
from tcompiler.algorithms.fitting.checkpoints import Checkpoint, Stage
from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.driver import Driver, Record
from tcompiler.algorithms.fitting.interrupts import Interrupts
from tcompiler.algorithms.fitting.values import plain
from tcompiler.algorithms.models.model import INTERRUPTED, Model
from tcompiler.errors import FileFailure, InvalidValue
from tcompiler.io import progress as bars
from tcompiler.io.problems import PathName, counted, warn

M = TypeVar("M", bound=Model)

# Between checkpoints: a quarter of the time so far, within these bounds.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 1.0, 60.0
# But saving takes no more than this share of a run.
_SAVING_SHARE = 0.05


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
    shown = bars.is_shown(None if progress is None else checked_flag(progress, "progress"))
    file = None if checkpoint is None else Checkpoint(checkpoint, name, data, options)
    saved = file.load() if file else None
    if file and saved and len(saved.history) > limit:
        raise InvalidValue(
            f"{file.path} has run {counted(len(saved.history), unit)}, and the limit is {limit:,}; "
            "allow as many, or remove it"
        )
    driver = start()
    if file and saved:
        try:
            driver.restore(saved.state)
        except (LookupError, TypeError, ValueError) as error:
            raise InvalidValue(
                f"{file.path}: the checkpoint is damaged ({error!r}); remove it"
            ) from None
    job = _Run(driver, saved.history if saved else [], name, unit, file)
    return replace(job.to_the_end(limit, shown), labels=data.labels)


class _Run(Generic[M]):
    def __init__(
        self,
        driver: Driver[M],
        history: list[Record],
        name: str,
        unit: str,
        file: Checkpoint | None,
    ) -> None:
        self._driver, self._name, self._unit, self._file = driver, name, unit, file
        # One assignment completes a step, so Ctrl-C finds the state and the count in agreement.
        self._history, self._done = history, (driver.state(), len(history))
        self._began, self._saved_count = time.monotonic(), len(history) or -1
        self._next_save = self._began + SHORTEST_INTERVAL
        self._bar: Any = None

    def to_the_end(self, limit: int, shown: bool) -> M:
        interrupts = Interrupts(self._name, self._unit)
        try:
            with interrupts.watched(), contextlib.closing(self):
                while not self._driver.stopped() and self._done[1] < limit:
                    self._step()
                    if interrupts.pressed:
                        raise KeyboardInterrupt
                    if shown:
                        self._show(limit)
                    if time.monotonic() >= self._next_save:
                        self._save()
                self._save()
                return self._model(self._driver.stopped() or "limit")
        except KeyboardInterrupt:
            pass
        except Exception:
            if not interrupts.pressed:
                raise
        state, count = self._done
        warn(self._name, f"interrupted after {counted(count, self._unit)}; keeping the best model")
        self._save()
        if self._file and self._saved_count == count:
            warn(self._name, f"the same call goes on from {self._file.path}")
        self._driver.restore(state)
        return self._model(INTERRUPTED)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _step(self) -> None:
        count, began = self._done[1] + 1, time.perf_counter()
        record = plain(self._driver.step())
        state = self._driver.state()
        self._history.append({self._unit: count, **record, "seconds": time.perf_counter() - began})
        self._done = (state, count)

    def _model(self, stopped: str) -> M:
        return replace(
            self._driver.model(), history=self._history[: self._done[1]], stopped=stopped
        )

    def _show(self, limit: int) -> None:
        if self._bar is None and time.monotonic() - self._began < bars.QUIET_SECONDS:
            return
        record, count = self._history[-1], self._done[1]
        figures = ", ".join(
            f"{key} {record[key]:.7g}" for key in ("fit", "loss") if record.get(key) is not None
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
        if self._file is None:
            self._next_save = math.inf
        elif count != self._saved_count:
            try:
                self._file.save(Stage(state, self._history[:count]))
                self._saved_count = count
            except FileFailure as error:
                # A full disk should not cost the work that it was to protect.
                warn(self._name, f"going on without this checkpoint: {error}")
            now = time.monotonic()
            interval = min(max((now - self._began) / 4, SHORTEST_INTERVAL), LONGEST_INTERVAL)
            self._next_save = now + max(interval, (now - began) / _SAVING_SHARE)
