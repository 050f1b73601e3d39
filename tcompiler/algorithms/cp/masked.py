"""The update of one factor, when cells are missing.

Each row then has normal equations of its own. They are never formed: conjugate gradients run on
all rows at once, each with its own step lengths, and a step is one pass over the observed cells.
No step raises a row's error, counting any ridge.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.cp import programs
from tcompiler.algorithms.cp.equations import damped_inverse
from tcompiler.algorithms.cp.partials import Mttkrp
from tcompiler.algorithms.cp.updates import Updated, gram_of
from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array

# The steps end when this share is left of what the error could fall by.
_UNSOLVED = 1e-3
_MOST_STEPS = 10
# The first ridge, beside the relative squared error, and what each iteration leaves of it.
_RIDGE, _FADING = 0.5, 0.87

# R is what the normal equations lack. F is one for the entries that may move, and else zero.
# seen[i] * v[r] is about the diagonal of a row's equations.
_LACK = "R[i,r] = K[i,r] * scale - H[i,r]"
_FIRST_DIRECTION = """
    P[i,r] = F[i,r] * sum[s](R[i,s] * F[i,s] * S[s,r])
    g[i] = sum[r](R[i,r] * P[i,r])
    gain = sum[i](where(seen[i] > 0, g[i] / seen[i], 0))
"""
# The small diagonal keeps a row with too few observations from drifting on rounding errors.
_STEP = """
    Q[i,r] = F[i,r] * (H[i,r] + 1e-10 * seen[i] * v[r] * P[i,r])
    curve[i] = sum[r](P[i,r] * Q[i,r])
    length[i] = where(curve[i] > 1e-290, g[i] / curve[i], 0)
    A2[i,r] = A[i,r] + length[i] * P[i,r]
    R2[i,r] = F[i,r] * R[i,r] - length[i] * Q[i,r]
    Z[i,r] = F[i,r] * sum[s](R2[i,s] * S[s,r])
    g2[i] = sum[r](R2[i,r] * Z[i,r])
    P2[i,r] = Z[i,r] + where(g[i] > 1e-290, g2[i] / g[i], 0) * P[i,r]
    gain = sum[i](where(seen[i] > 0, g2[i] / seen[i], 0))
"""
_DOWNHILL = "P[i,r] = where(seen[i] * v[r] > 0, max(R[i,r] / (seen[i] * v[r]), -A[i,r]), 0)"
_FREE = "F[i,r] = where(A[i,r] * seen[i] * v[r] + R[i,r] > 0, 1.0, 0.0)"
_TOWARDS = "P[i,r] = F[i,r] * max(goal[i,r], 0) - A[i,r]"
_BEST_ALONG = """
    curve[i] = sum[r](P[i,r] * H[i,r])
    slope[i] = sum[r](P[i,r] * R[i,r])
    length[i] = where(curve[i] > 1e-290, min(max(slope[i] / curve[i], 0), 1), 0)
    A2[i,r] = max(A[i,r] + length[i] * P[i,r], 0)
    R2[i,r] = R[i,r] - length[i] * H[i,r]
"""


@functools.cache
def _times_equations(order: int, mode: int) -> str:
    """Each row of the mode's factor, times its own normal equations."""
    modes, i = range(order), f"i{mode}"
    others = programs.rows(programs.without(modes, [mode]))
    return f"""
        T[{i},r] = W[{programs.subscripts(modes)}] * {programs.model(order)} * {others}
        H[{i},r] = T[{i},r] + ridge * seen[{i}] * (1 - seen[{i}]) * v[r] * A{mode}[{i},r]
    """


def shares_seen(data: Data, target: Target | None) -> list[Any]:
    """For each mode, the share of each slice's cells that is observed."""
    modes = range(len(data.shape))
    cells = np.prod(data.shape, dtype=np.float64)
    return [
        driver_kernel(f"seen[i{mode}] = W[{programs.subscripts(modes)}] * share", target, "seen")(
            W=data.mask, share=extent / cells
        )
        for mode, extent in enumerate(data.shape)
    ]


class RowWise:
    """Weighted least squares, or with `nonnegative`, a projected step towards its solution."""

    def __init__(
        self, data: Data, seen: Sequence[Any], nonnegative: bool, target: Target | None
    ) -> None:
        self._data, self._seen, self._nonnegative, self._target = data, seen, nonnegative, target
        self._ridge = 0.0

    def restrain(self, iteration: int, fit: float) -> None:
        """Set a ridge that fades away. Without one, a poor start can grow in the unseen cells."""
        self._ridge = _RIDGE * (1 - fit) ** 2 * _FADING**iteration

    def __call__(self, mode: int, factors: Sequence[Any], mttkrp: Mttkrp, gram: Array) -> Updated:
        factor = self._factor(mode, factors, right := mttkrp.value(), gram)
        return Updated(factor, gram_of(factor, self._target), right)

    def _factor(self, mode: int, factors: Sequence[Any], mttkrp: Any, gram: Array) -> Any:
        factor, diagonal = factors[mode], {"seen": self._seen[mode], "v": gram.diagonal().copy()}
        equations = driver_kernel(_times_equations(len(factors), mode), self._target, "H")
        operands = programs.named(factors, range(len(factors))) | diagonal
        operands |= {"W": self._data.mask, "ridge": self._ridge}

        def times(rows: Any) -> Any:
            return equations(operands | {f"A{mode}": rows})

        def solved(rows: Any, lack: Any, free: Any) -> Any:
            fixed = {"S": damped_inverse(gram), "seen": diagonal["seen"]}
            direction, g, gain = self._run(_FIRST_DIRECTION, "P g gain", free, R=lack, **fixed)
            enough, fixed = float(gathered(gain)) * _UNSOLVED, fixed | diagonal
            for _ in range(min(len(gram), _MOST_STEPS)):
                state = {"A": rows, "R": lack, "P": direction, "g": g, "H": times(direction)}
                rows, lack, direction, g, gain = self._run(
                    _STEP, "A2 R2 P2 g2 gain", free, **state, **fixed
                )
                if float(gathered(gain)) <= enough:
                    break
            return rows

        def best_along(rows: Any, lack: Any, direction: Any) -> Any:
            return self._run(_BEST_ALONG, "A2 R2", A=rows, R=lack, P=direction, H=times(direction))

        lack = self._run(_LACK, "R", K=mttkrp, H=times(factor), scale=1 / self._data.norm)
        if not self._nonnegative:
            return solved(factor, lack, None)
        # The gradient step makes sure of progress, and finds the entries that stay at zero.
        downhill = self._run(_DOWNHILL, "P", A=factor, R=lack, **diagonal)
        factor, lack = best_along(factor, lack, downhill)
        free = self._run(_FREE, "F", A=factor, R=lack, **diagonal)
        towards = self._run(_TOWARDS, "P", free, goal=solved(factor, lack, free), A=factor)
        return best_along(factor, lack, towards)[0]

    def _run(self, source: str, results: str, free: Any = None, /, **operands: Any) -> Any:
        if free is not None:
            operands["F"] = free
        else:
            source = source.replace("F[i,r] * ", "").replace("F[i,s] * ", "")
        return driver_kernel(source, self._target, *results.split())(operands)
