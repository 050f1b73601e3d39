"""The loop that runs every decomposition."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.driver import Driver, Record
from tcompiler.algorithms.models.model import INTERRUPTED, Model
from tcompiler.io.problems import PathName

M = TypeVar("M", bound=Model)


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
    driver = start()
    history: list[Record] = []
    state, count = driver.state(), 0
    try:
        while not (stopped := driver.stopped()) and count < limit:
            began = time.perf_counter()
            record = driver.step()
            history.append({unit: count + 1, **record, "seconds": time.perf_counter() - began})
            state, count = driver.state(), count + 1
    except KeyboardInterrupt:
        driver.restore(state)
        stopped = INTERRUPTED
    model = driver.model()
    return replace(model, history=history[:count], labels=data.labels, stopped=stopped or "limit")
