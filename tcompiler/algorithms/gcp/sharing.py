"""How each method keeps the copies of a factor row together during an epoch."""

from collections.abc import Callable
from typing import Any

from tcompiler.algorithms.gcp.centre import Centre
from tcompiler.algorithms.gcp.partition import MPIPartition
from tcompiler.algorithms.gcp.replicas import Replicas
from tcompiler.algorithms.gcp.steps import Update

# The mean squares of the gradients change slowly, and are exchanged about once in so many steps.
# With squares of its own, each copy of a row would move equally fast however much data it had,
# and their mean would settle off the minimum.
_SQUARES_PERIOD = 100


class Sharing:
    """One process has nothing to share."""

    def start(self) -> None:
        """Before an epoch."""

    def before_update(self) -> None:
        """The gradient of this rank's block is ready."""

    def after_update(self, steps: int) -> None:
        """So many steps of the epoch are done."""

    def finish(self, steps: int) -> None:
        """Make all copies of the factors equal, and leave each row's moments with its owner."""


class Summed(Sharing):
    """A row's owner gets the sum of its gradients, takes the step, and sends the row back."""

    def __init__(self, team: MPIPartition, update: Update) -> None:
        factors = update.changing["A"]
        self._gradient, self._factors = Replicas(team, update.gradient), Replicas(team, factors)
        own = (factors.span(mode, owners[team.rank]) for mode, owners in enumerate(team.owners))
        update.confine([*own])

    def before_update(self) -> None:
        self._gradient.add_up()
        self._gradient.clear_others()

    def after_update(self, steps: int) -> None:
        self._factors.spread()


class _Apart(Sharing):
    """Each rank takes steps of its own on all its rows, and exchanges them now and then."""

    def __init__(
        self, period: int, factors: Callable[[], None], squares: Callable[[], None]
    ) -> None:
        self._exchanges = (period, factors), (period * -(-_SQUARES_PERIOD // period), squares)

    def after_update(self, steps: int) -> None:
        for period, exchange in self._exchanges:
            if not steps % period:
                exchange()

    def finish(self, steps: int) -> None:
        for period, exchange in self._exchanges:
            if steps % period:
                exchange()


class Averaged(_Apart):
    """Local SGD: every `period` steps, the copies of a row become their mean."""

    def __init__(self, team: MPIPartition, update: Update, period: int) -> None:
        factors, self._means, squares = (Replicas(team, update.changing[name]) for name in "ABC")
        super().__init__(period, factors.average, squares.average)

    def finish(self, steps: int) -> None:
        super().finish(steps)
        self._means.average()


class Elastic(_Apart):
    """Every `period` steps, a rank's copy and the centre pull at each other."""

    CENTRES = 2

    def __init__(self, team: MPIPartition, update: Update, period: int, window: Any) -> None:
        self._factors = Centre(team, window, 0, update.changing["A"], update.bound)
        self._squares = Centre(team, window, 1, update.changing["C"], 0.0)
        self._moments = [Replicas(team, update.changing[name]) for name in "BC"]
        super().__init__(period, self._factors.pull, self._squares.pull)

    def start(self) -> None:
        self._factors.start()
        self._squares.start()

    def finish(self, steps: int) -> None:
        super().finish(steps)
        self._factors.finish()
        for moment in self._moments:
            moment.average()
