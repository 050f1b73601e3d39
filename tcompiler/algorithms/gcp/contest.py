"""Several starts side by side, of which the best goes on."""

from typing import Generic, TypeVar

from tcompiler.algorithms.fitting.driver import Driver, Record, State
from tcompiler.algorithms.gcp.stepper import PHASES
from tcompiler.algorithms.models.cp import CPModel

D = TypeVar("D", bound=Driver[CPModel])

# A start that is heading for a poor local minimum has mostly shown it by then.
TRIAL_EPOCHS = 3
_TOTALS = ("samples", "evaluations", *PHASES)


class Contest(Generic[D]):
    """A record is that of the leader, with the work of all. Each driver's state has its "loss"."""

    def __init__(self, drivers: list[D]) -> None:
        self._drivers, self._running, self._epochs = drivers, drivers, 0

    @property
    def leader(self) -> D:
        return self._running[0]

    def step(self) -> Record:
        records = {driver: driver.step() for driver in self._running if not driver.stopped()}
        self._epochs += 1
        self._running = sorted(self._running, key=lambda driver: driver.state()["loss"])
        if self._epochs >= TRIAL_EPOCHS:
            self._running = self._running[: max(len(self._running) // 2, 1)]
        best = min(records.values(), key=lambda record: record["loss"])
        totals = {key: sum(r[key] for r in records.values()) for key in best if key in _TOTALS}
        return best | totals | {"loss": self.leader.state()["loss"]}

    def stopped(self) -> str | None:
        reasons = [driver.stopped() for driver in self._running]
        return reasons[0] if all(reasons) else None

    def state(self) -> State:
        return {"epochs": self._epochs, "running": [driver.state() for driver in self._running]}

    def restore(self, state: State) -> None:
        self._epochs, self._running = state["epochs"], self._drivers[: len(state["running"])]
        for driver, own in zip(self._running, state["running"], strict=True):
            driver.restore(own)

    def model(self) -> CPModel:
        return self.leader.model()
