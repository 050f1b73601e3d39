"""The update of one factor, when every cell is observed.

An update takes the mode, all factors, the mode's MTTKRP with the data, and the elementwise product
of the other modes' Gram matrices. Factors model the data divided by its norm.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tcompiler.algorithms.cp.equations import PseudoInverse, orthogonaliser
from tcompiler.algorithms.cp.partials import Mttkrp
from tcompiler.algorithms.cp.programs import CALLS
from tcompiler.algorithms.fitting.blocks import is_sparse
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.kernel.devices import Device
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array

# The columns that one pass over a factor updates.
_BLOCK = 4
# Seconds for such a pass: to start, and for each element.
_PASS, _ELEMENT = 3e-5, 1e-9
_FEWEST_SWEEPS, _MOST_SWEEPS = 2, 8
_GRAM = "G[r,s] = A[i,r] * A[i,s]"
_PRODUCT = f"A[i,r] = K[i,s] * S[s,r]; {_GRAM}"
DOT = "dot = sum[i,r](A[i,r] * K[i,r])"
# The elements of a factor up to which a call of a kernel is dear beside its work.
_SMALL = 1 << 15


class Updated(NamedTuple):
    """A new factor, its Gram matrix, its MTTKRP, and if known, their inner product."""

    factor: Any
    gram: Array
    mttkrp: Any
    dot: float | None = None


class Update(Protocol):
    def __call__(self, mode: int, factors: Sequence[Any], mttkrp: Mttkrp, gram: Array) -> Updated:
        """The old factor is left as it is."""


def gram_of(factor: Any, target: Target | None) -> Array:
    return gathered(driver_kernel(_GRAM, target)(A=factor))


class LeastSquares:
    def __init__(self, norm: float, rank: int, target: Target | None) -> None:
        self._inverse, self._target = PseudoInverse(rank, 1 / norm), target
        self._product = driver_kernel(_PRODUCT, target, "A", "G", calls=CALLS)
        self._joined: dict[Kernel, Kernel | None] = {}

    def __call__(self, mode: int, factors: Sequence[Any], mttkrp: Mttkrp, gram: Array) -> Updated:
        matrices = self._inverse(gram)
        if len(matrices) == 1 and (joined := self._joined_with(mttkrp, factors[mode])):
            right, factor, gram, dot = joined(mttkrp.operands, S=matrices[0])
            return Updated(factor, gathered(gram), right, dot)
        factor = right = mttkrp.value()
        for matrix in matrices:
            factor, gram = self._product(K=factor, S=matrix)
        return Updated(factor, gathered(gram), right)

    def orthonormal(self, mttkrp: Any) -> Updated | None:
        """A factor that spans the same columns, unless they are too few."""
        if (matrix := orthogonaliser(gram_of(mttkrp, self._target))) is None:
            return None
        factor, gram = self._product(K=mttkrp, S=matrix)
        return Updated(factor, gathered(gram), mttkrp)

    def _joined_with(self, mttkrp: Mttkrp, factor: Any) -> Kernel | None:
        """The whole update of a small factor. A sparse pass is not worth planning again."""
        if (kernel := mttkrp.kernel) not in self._joined:
            self._joined[kernel] = None
            apart = is_sparse(mttkrp.operands["X"]) or isinstance(kernel._target, Device)
            if math.prod(factor.shape) <= _SMALL and not apart:
                source, results = f"{kernel.source}; {_PRODUCT}; {DOT}", ("K", "A", "G", "dot")
                self._joined[kernel] = driver_kernel(source, self._target, *results, calls=CALLS)
        return self._joined[kernel]


class Hals:
    """Hierarchical ALS: each column in turn becomes the best one that is not negative.

    A factor is swept several times if its MTTKRP, of so many `seconds`, is dear beside a sweep.
    """

    def __init__(self, norm: float, rank: int, seconds: float, target: Target | None) -> None:
        self._norm, self._seconds, self._width = norm, seconds, min(rank, _BLOCK)
        self._target = target
        self._columns = driver_kernel(_columns_in_turn(self._width), target)

    def __call__(self, mode: int, factors: Sequence[Any], mttkrp: Mttkrp, gram: Array) -> Updated:
        factor, right, blocks = factors[mode], mttkrp.value(), self._blocks(gram)
        sweep = len(blocks) * (_PASS + _ELEMENT * factor.shape[0] * len(gram))
        for _ in range(min(_FEWEST_SWEEPS + int(self._seconds / sweep / 2), _MOST_SWEEPS)):
            for block in blocks:
                factor = self._columns(block, K=right, A=factor)
        return Updated(factor, gram_of(factor, self._target), right)

    def _blocks(self, gram: Array) -> list[dict[str, Array]]:
        rank, width = len(gram), self._width
        identity = np.eye(rank)
        # A component that is zero in another mode keeps its column, and so can come back.
        alive = gram.diagonal() > np.finfo(np.float64).tiny
        scales = 1 / np.where(alive, gram.diagonal(), np.inf)
        couplings = gram * scales * (1 - identity) - identity * ~alive
        blocks = []
        for first in range(0, rank, width):
            # The last block starts early, and so updates some columns twice.
            chosen = slice(min(first, rank - width), first + width)
            others = couplings[:, chosen].copy()
            earlier = np.triu(others[chosen], 1)
            others[chosen] -= earlier
            places = identity[chosen]
            weights = places.T * (scales[chosen] / self._norm)
            block = {"E": weights.copy(), "U": others, "P": places, "keep": 1 - places.sum(0)}
            blocks.append(block | ({"L": earlier} if width > 1 else {}))
        return blocks


def _columns_in_turn(width: int) -> str:
    """Y is each column's best value, but for the new values of the block's earlier columns."""
    lines = ["Y[i,q] = sum[s](K[i,s] * E[s,q] - A[i,s] * U[s,q])"]
    for q in range(width):
        earlier = "".join(f" - c{p}[i] * L[{p},{q}]" for p in range(q))
        lines.append(f"c{q}[i] = max(Y[i,{q}]{earlier}, 0)")
    placed = "".join(f" + c{q}[i] * P[{q},r]" for q in range(width))
    return "\n".join([*lines, f"N[i,r] = A[i,r] * keep[r]{placed}"])
