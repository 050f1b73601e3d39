"""Each update's MTTKRP, from the partial results that earlier updates have left valid."""

import math
from collections.abc import Sequence
from typing import Any

from tcompiler.algorithms.cp import programs
from tcompiler.algorithms.cp.programs import Modes
from tcompiler.algorithms.cp.schedule import cheapest_runs, halves
from tcompiler.algorithms.fitting.data import Data
from tcompiler.kernel.drivers import USUAL_CALLS, driver_kernel
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.ranks import Target

# A pass is compiled once for all tensors of its order and rank.
_PASSES = 50 * USUAL_CALLS


class Partials:
    """Updates count from zero over the whole fit, so that a resumed one takes the same steps."""

    def __init__(self, data: Data, factors: Sequence[Any], target: Target | None) -> None:
        self._tensor, self._target = data.tensor, target
        self._modes = tuple(range(len(data.shape)))

        def price(run: Modes) -> float:
            kernel, contracted = self._contraction(self._modes, run)
            return kernel.plan(programs.named(factors, contracted), X=self._tensor)._seconds

        entries = data.tensor.nnz if data.is_sparse else math.prod(data.shape)
        self.runs = cheapest_runs(data.shape, factors[0].shape[1], entries, price)
        self.seconds = sum(map(price, self.runs)) / sum(map(len, self.runs))
        paths = [self._path(run, mode, data.shape) for run in self.runs for mode in run]
        first = -self.runs[0][0] % len(self._modes)
        self._paths = paths[first:] + paths[:first]
        self._held: dict[Modes, Any] = {}

    def mttkrp(self, update: int, factors: Sequence[Any]) -> Any:
        """That of this update's mode. No factor but those of the updates between has changed."""
        path = self._paths[update % len(self._paths)]
        self._held = {run: self._held[run] for run, _, _ in path if run in self._held}
        result = self._tensor
        for run, kernel, contracted in path:
            if run not in self._held:
                self._held[run] = kernel(programs.named(factors, contracted), X=result)
            result = self._held[run]
        return result

    def forget(self) -> None:
        self._held = {}

    def _contraction(self, held: Modes, kept: Modes) -> tuple[Kernel, Modes]:
        held, kept = tuple(sorted(held)), tuple(sorted(kept))
        source = programs.contraction(held, kept, has_rank=held != self._modes)
        return driver_kernel(source, self._target, "K", calls=_PASSES), programs.without(held, kept)

    def _path(
        self, run: Modes, mode: int, shape: Sequence[int]
    ) -> list[tuple[Modes, Kernel, Modes]]:
        """The ever shorter runs from a whole one to `mode`, and how each is computed."""
        path = [(run, *self._contraction(self._modes, run))]
        while len(run) > 1:
            half = next(half for half in halves(run, shape) if mode in half)
            path.append((half, *self._contraction(run, half)))
            run = half
        return path
