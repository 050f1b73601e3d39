"""Each update's MTTKRP, from the partial results that earlier updates have left valid."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tcompiler.algorithms.cp import programs
from tcompiler.algorithms.cp.programs import Modes
from tcompiler.algorithms.cp.schedule import cheapest_runs, halves
from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.targets import kept_on
from tcompiler.kernel.devices import Device
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.ranks import Target

# Operands, and the modes whose factors they are.
_Names: TypeAlias = list[tuple[str, int]]


class Mttkrp(NamedTuple):
    """The last contraction, which gives `K`. An update may make it part of its own kernel."""

    kernel: Kernel
    operands: dict[str, Any]

    def value(self) -> Any:
        return self.kernel(self.operands)


class Partials:
    """Updates count from zero over the whole fit, so that a resumed one takes the same steps."""

    def __init__(
        self,
        data: Data,
        factors: Sequence[Any],
        target: Target | None,
        device: Device | None = None,
    ) -> None:
        self._tensor, self._target = kept_on(device, data.tensor), device or target
        self._modes, team = tuple(range(len(data.shape))), Team(target)

        def price(run: Modes) -> float:
            kernel, names = self._contraction(self._modes, run)
            plan = kernel.plan({name: factors[n] for name, n in names}, X=self._tensor)
            # Of all ranks together, as the other costs are.
            return team.agreed(plan._seconds) * team.size

        entries = data.tensor.nnz if data.is_sparse else math.prod(data.shape)
        if device:
            # The data stay on a device, and a partial result would have to be copied out and in.
            self.runs: list[Modes] = [(mode,) for mode in self._modes]
        else:
            self.runs = cheapest_runs(data.shape, factors[0].shape[1], entries, price)
        paths = [self._path(run, mode, data.shape) for run in self.runs for mode in run]
        first = -self.runs[0][0] % len(self._modes)
        self._paths = paths[first:] + paths[:first]
        self._held: dict[Modes, Any] = {}

    def mttkrp(self, update: int, factors: Sequence[Any]) -> Mttkrp:
        """That of this update's mode. No factor but those of the updates between has changed."""
        *shared, (_, kernel, names) = self._paths[update % len(self._paths)]
        held, self._held, result = self._held, {}, self._tensor
        for run, earlier, read in shared:
            if (found := held.get(run)) is None:
                held.clear()
                found = earlier({name: factors[mode] for name, mode in read}, X=result)
            result = self._held[run] = found
        return Mttkrp(kernel, {"X": result} | {name: factors[mode] for name, mode in names})

    def forget(self) -> None:
        self._held = {}

    def _contraction(self, held: Modes, kept: Modes) -> tuple[Kernel, _Names]:
        held, kept = tuple(sorted(held)), tuple(sorted(kept))
        source = programs.contraction(held, kept, has_rank=held != self._modes)
        names = programs.named(self._modes, programs.without(held, kept))
        return driver_kernel(source, self._target, "K", calls=programs.CALLS), [*names.items()]

    def _path(
        self, run: Modes, mode: int, shape: Sequence[int]
    ) -> list[tuple[Modes, Kernel, _Names]]:
        """The ever shorter runs from a whole one to `mode`, and how each is computed."""
        path = [(run, *self._contraction(self._modes, run))]
        while len(run) > 1:
            half = next(half for half in halves(run, shape) if mode in half)
            path.append((half, *self._contraction(run, half)))
            run = half
        return path
