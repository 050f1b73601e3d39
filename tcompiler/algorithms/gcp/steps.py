"""The two halves of a stochastic step: a sampled gradient, and an update that consumes it."""

import math

from tcompiler.algorithms.fitting.driver import State
from tcompiler.algorithms.gcp import programs
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.losses import Loss
from tcompiler.algorithms.gcp.sampling import Batch
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array, allocate

_MEAN_DECAY, _SQUARE_DECAY = 0.9, 0.999
# Far below any squared gradient, in any units. It also keeps the moments of rows that no
# sample touches from decaying into subnormal numbers, which are slow.
_TINY = 1e-280
# The longest step of plain SGD, in typical steps. A model value near 0 can give any gradient.
_LONGEST = 10
# Entries stay this part of a step above their bound. On it, a model value of zero under a count
# has a gradient of 1e10, which stops Adam in those rows for thousands of steps.
_MARGIN = 0.02
_CALLS = 10**6


class Gradient:
    """Adds a batch's estimate of the gradient at `factors` to `total`, in one pass."""

    def __init__(self, loss: Loss, factors: Factors, corrected: bool, target: Target) -> None:
        source = programs.sampled_gradient(loss, len(factors.shape), corrected)
        self.total = factors.like()
        self._kernel = driver_kernel(source, target, calls=_CALLS)
        self._out = self.total.named("G")
        self._operands = factors.named("A") | self._out

    def add(self, batch: Batch) -> None:
        self._kernel(self._operands | batch, out=self._out)


class Update:
    """Moves the vector `values` against the vector `gradient`, and clears that, in one pass.

    `scales` has a typical size for each value, of which a rate is a fraction. The vectors may be
    any share of the factors.
    """

    # The new value of each moment, and the direction of a step.
    moments: tuple[tuple[str, str], ...] = ()
    direction = ""

    def __init__(
        self, values: Array, gradient: Array, scales: Array, bound: float | None, target: Target
    ) -> None:
        self._steps, self._gradient = 0, gradient
        self._changing = {"A": values}
        for name, _ in self.moments:
            self._changing[name] = allocate(values.shape, values.dtype, "a moment", zeroed=True)
        self._fixed = {"S": scales}
        self._bound = bound
        moved = f"A[e] - rate * S[e] * {self.direction}"
        kept = moved if bound is None else f"max({moved}, bound + margin * S[e])"
        # As a product, the clearing reads what the others do, and so joins their pass.
        changes = (*self.moments, ("A", kept), ("G", "0 * G[e]"))
        self._out = {
            f"{name}1": array for name, array in (self._changing | {"G": gradient}).items()
        }
        source = "\n".join(f"{name}1[e] = {text}" for name, text in changes)
        self._kernel = driver_kernel(source, target, *self._out, calls=_CALLS)

    def apply(self, rate: float) -> None:
        self._steps += 1
        operands = {**self._changing, **self._fixed, "G": self._gradient}
        numbers = {} if self._bound is None else {"bound": self._bound, "margin": _MARGIN * rate}
        numbers["rate"] = rate * self._correction(self._steps)
        self._kernel(operands | numbers, out=self._out)

    def _correction(self, steps: int) -> float:
        return 1.0

    def state(self) -> State:
        copies = {name: array.copy() for name, array in self._changing.items()}
        return {**copies, **self._fixed, "steps": self._steps}

    def restore(self, state: State) -> None:
        for name, array in self._changing.items():
            array[...] = state[name]
        self._fixed = {name: state[name] for name in self._fixed}
        self._steps, self._gradient[...] = state["steps"], 0


class Adam(Update):
    moments = (
        ("B", f"{_MEAN_DECAY} * B[e] + {1 - _MEAN_DECAY} * G[e] + {_TINY}"),
        ("C", f"{_SQUARE_DECAY} * C[e] + {1 - _SQUARE_DECAY} * G[e]^2 + {_TINY}"),
    )
    direction = "B1[e] / sqrt(C1[e])"

    def _correction(self, steps: int) -> float:
        """For moments that start at zero."""
        return math.sqrt(1 - _SQUARE_DECAY**steps) / (1 - _MEAN_DECAY**steps)


class Descent(Update):
    """Plain SGD. `gains` bring a typical gradient to 1."""

    direction = f"max(min(H[e] * G[e], {_LONGEST}), -{_LONGEST})"

    def __init__(
        self,
        values: Array,
        gradient: Array,
        scales: Array,
        bound: float | None,
        target: Target,
        gains: Array,
    ) -> None:
        super().__init__(values, gradient, scales, bound, target)
        self._fixed["H"] = gains
