"""The two halves of a stochastic step: a sampled gradient, and an update that consumes it."""

import math
from collections.abc import Sequence

from tcompiler.algorithms.gcp import programs
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.losses import Loss
from tcompiler.algorithms.gcp.sampling import Batch, Sampler
from tcompiler.backends.cpu.target import CPU
from tcompiler.kernel.drivers import driver_kernel

_MEAN_DECAY, _SQUARE_DECAY = 0.9, 0.999
# Far below any squared gradient, in any units. It also keeps the moments of rows that no
# sample touches from decaying into subnormal numbers, which are slow.
_TINY = 1e-280
# The longest step of plain SGD, in typical steps. A model value near 0 can give any gradient.
_LONGEST = 10
# Entries stay this part of a step above their bound. On it, a model value of zero under a count
# has a gradient of 1e10, which stops Adam in those rows for thousands of steps.
_MARGIN = 0.02
_CALLS, _ZEROS_CALLS = 10**6, 20_000


class Gradient:
    """Adds a batch's estimate of the gradient at `factors` to `total`, in one pass.

    Where the sampler leaves the zeros out, their exact term is added too.
    """

    def __init__(self, loss: Loss, factors: Factors, drawn: Sampler, target: CPU) -> None:
        order, self.total = len(factors.shape), factors.like()
        self._out = self.total.named("G")
        self._operands = factors.named("A") | self._out
        source = programs.sampled_gradient(loss, order, drawn.corrected, drawn.weighted)
        self._kernel, self._of_zeros = driver_kernel(source, target, calls=_CALLS), None
        if drawn.omits_zeros:
            source = programs.gradient_of_zeros(loss, order)
            self._of_zeros = driver_kernel(source, target, *self._out, calls=_ZEROS_CALLS)

    def add(self, batch: Batch) -> None:
        if self._of_zeros:
            self._of_zeros(self._operands, out=self._out)
        if len(batch["x"]):
            self._kernel(self._operands | batch, out=self._out)


class Update:
    """Moves `factors` against `gradient`, and clears that, in one pass.

    Among the `fixed` operands, S has a typical size for each entry, of which a rate is a fraction.
    """

    # The new value of each moment, and the direction of a step.
    moments: tuple[tuple[str, str], ...] = ()
    direction = ""

    def __init__(
        self,
        factors: Factors,
        gradient: Factors,
        fixed: dict[str, Factors],
        bound: float | None,
        target: CPU,
    ) -> None:
        self.steps, self.gradient, self.fixed, self.bound = 0, gradient, fixed, bound
        self.changing = {"A": factors} | {name: factors.like() for name, _ in self.moments}
        moved = f"A[e] - rate * S[e] * {self.direction}"
        kept = moved if bound is None else f"max({moved}, bound + margin * S[e])"
        # As a product, the clearing reads what the others do, and so joins their pass.
        changes = (*self.moments, ("A", kept), ("G", "0 * G[e]"))
        source = "\n".join(f"{name}1[e] = {text}" for name, text in changes)
        self._results = {f"{name}1": name for name, _ in changes}
        self._kernel = driver_kernel(source, target, *self._results, calls=_CALLS)
        self.confine([slice(None)])

    def confine(self, spans: Sequence[slice]) -> None:
        """Move only these spans of the vector."""
        blocks, self._calls = self.changing | self.fixed | {"G": self.gradient}, []
        for span in spans:
            operands = {name: block.vector[span] for name, block in blocks.items()}
            out = {result: operands[name] for result, name in self._results.items()}
            self._calls += [(operands, out)] * bool(len(operands["A"]))

    def apply(self, rate: float) -> None:
        self.steps += 1
        numbers = {} if self.bound is None else {"bound": self.bound, "margin": _MARGIN * rate}
        numbers["rate"] = rate * self._correction(self.steps)
        for operands, out in self._calls:
            self._kernel(operands | numbers, out=out)

    def _correction(self, steps: int) -> float:
        return 1.0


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
    """Plain SGD. The fixed operand H brings a typical gradient to 1."""

    direction = f"max(min(H[e] * G[e], {_LONGEST}), -{_LONGEST})"
