"""Robust tensor PCA: a part of low multilinear rank, and outliers.

It minimises a weighted sum of the nuclear norms of the unfoldings of L, plus the 1-norm of S, where
L + S = X at the observed cells. ADMM keeps a copy of L for each unfolding.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from tcompiler.algorithms.fitting import loop
from tcompiler.algorithms.fitting.arguments import checked_count, checked_number
from tcompiler.algorithms.fitting.data import Data, checked_data
from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.fitting.values import local
from tcompiler.algorithms.tucker.programs import Programs, serially
from tcompiler.algorithms.tucker.singular import eigenpairs
from tcompiler.algorithms.tucker.unfolding import Unfolding
from tcompiler.errors import InvalidType
from tcompiler.io.problems import PathName
from tcompiler.kernel.kernel import checked_target
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array, require

# A matrix has the weight of principal component pursuit. A tensor's unfoldings are thin, and
# recover planted parts most often with this share of it.
_TENSOR_SHARE = 0.5
# The step changes by a factor when one residual is so many times the other.
_IMBALANCE, _STEP_FACTOR = 3.0, 1.5
# ADMM is sure to converge once it has stopped changing.
_MOST_CHANGES = 100
_ROUNDINGS, _TINY = 32, 1e-300


@dataclass(frozen=True, eq=False, repr=False)
class RobustParts:
    """The result of `robust_pca`, which unpacks as `low_rank, outliers`."""

    low_rank: Array
    outliers: Array
    history: list[Record] = field(default_factory=list)
    stopped: str | None = None
    labels: dict[str, Array] | None = None

    def __iter__(self) -> Iterator[Array]:
        return iter((self.low_rank, self.outliers))

    def __repr__(self) -> str:
        count = np.count_nonzero(self.outliers)
        return (
            f"RobustParts(shape={self.outliers.shape}, outliers={count}, stopped={self.stopped!r})"
        )


def robust_pca(
    X: Any,
    *,
    mask: Any = None,
    penalty: float = 1.0,
    max_iters: int = 500,
    tol: float = 1e-6,
    progress: bool | None = None,
    checkpoint: PathName | None = None,
    target: Target | None = None,
) -> RobustParts:
    """Split a dense `X` into `.low_rank` and `.outliers`, which are zero at most cells.

    `mask` is true where `X` is observed, and `.low_rank` fills in the rest. A higher `penalty`
    gives fewer outliers. The run ends when the relative residuals are below `tol`.
    """
    run, limit = Programs(checked_target(target)), checked_count(max_iters, "max_iters", 0)
    penalty, tol = checked_number(penalty, "penalty", positive=True), checked_number(tol, "tol")
    data = checked_data(X, mask, target=target, rescale=True)
    if data.is_sparse:
        raise InvalidType(
            "robust_pca gives two dense tensors, and takes a dense X and mask; call to_dense()"
        )
    copies = 3 * len(data.shape) + 8
    require(copies * math.prod(data.shape) * data.dtype.itemsize, f"robust PCA of {data.shape}")
    # The loop takes any dataclass that has a place for the history.
    start: Any = functools.partial(_Splitting, run, data, penalty, tol)
    parts: Any = loop.run(
        start,
        data,
        name="robust_pca",
        options={"penalty": penalty, "tol": tol},
        limit=limit,
        progress=progress,
        checkpoint=checkpoint,
    )
    return cast(RobustParts, parts)


class _Splitting:
    """A and B are the multipliers, times `step`, of the copies of L and of L + S = X."""

    def __init__(self, run: Programs, data: Data, penalty: float, tol: float) -> None:
        self.run, self.data = run, data
        self.tol = tol and max(tol, _ROUNDINGS * float(np.finfo(data.dtype).eps))
        cells = math.prod(data.shape)
        # A mode of extent 1 says nothing of rank, and a matrix's two unfoldings are the same.
        modes = [mode for mode, extent in enumerate(data.shape) if extent > 1] or [0]
        modes = modes[:1] if len(modes) == 2 else modes
        sides = {mode: max(data.shape[mode], cells // data.shape[mode]) for mode in modes}
        share = (
            (_TENSOR_SHARE if modes[1:] else 1)
            * math.sqrt(data.observed / cells)
            / penalty
            / len(modes)
        )
        self.weights = {mode: share * math.sqrt(side) for mode, side in sides.items()}
        zeros = run.cellwise("0 * abs(X[])", X=data.tensor)
        self.now: State = {
            "L": zeros,
            "S": zeros,
            "A": [zeros] * len(modes),
            "B": zeros,
            "step": data.norm / math.sqrt(data.observed),
            "changes": 0,
            "residual": None,
        }

    def step(self) -> Record:
        return serially(self._step)

    def _step(self) -> Record:
        run, X, cellwise = self.run, self.data.tensor, self.run.cellwise
        old, A, B, step = (self.now[name] for name in ("L", "A", "B", "step"))
        S = cellwise("X[] - L[] + B[]", X=X, L=old, B=B)
        shrunk = "S[] - min(max(S[], -step), step)"
        if self.data.mask is None:
            S = cellwise(shrunk, S=S, step=step)
        else:
            S = cellwise(f"where(M[], {shrunk}, S[])", S=S, step=step, M=self.data.mask)
        copies = [
            self._thresholded(cellwise("L[] + A[]", L=old, A=multiplier), mode, weight * step)
            for multiplier, (mode, weight) in zip(A, self.weights.items(), strict=True)
        ]
        # The multipliers cancel in this mean, as B is the sum of A.
        named = {f"J{n}": copy for n, copy in enumerate(copies)}
        total = "".join(f" + {name}[]" for name in named)
        L = cellwise(f"(X[] - S[]{total}) / {len(copies) + 1}", X=X, S=S, **named)
        apart = run.total("(X[] - S[] - L[])^2", X=X, S=S, L=L)
        apart += sum(run.total("(J[] - L[])^2", J=copy, L=L) for copy in copies)
        primal, moved = math.sqrt(apart), math.sqrt(run.total("(J[] - L[])^2", J=old, L=L))
        size = math.sqrt(run.total("B[]^2", B=B))
        primal, dual = primal / self.data.norm, moved / max(size, moved, _TINY)
        change = 1.0
        if self.now["changes"] < _MOST_CHANGES and max(primal, dual) > _IMBALANCE * min(
            primal, dual
        ):
            change = _STEP_FACTOR if dual > primal else 1 / _STEP_FACTOR
        A = [
            cellwise("change * (A[] + L[] - J[])", A=multiplier, L=L, J=copy, change=change)
            for multiplier, copy in zip(A, copies, strict=True)
        ]
        named = {f"A{n}": multiplier for n, multiplier in enumerate(A)}
        self.now = {
            "L": L,
            "S": S,
            "A": A,
            "B": cellwise(" + ".join(f"{name}[]" for name in named), **named),
            "step": step * change,
            "changes": self.now["changes"] + (change != 1),
            "residual": max(primal, dual),
        }
        return {"loss": max(primal, dual)}

    def _thresholded(self, tensor: Any, mode: int, threshold: float) -> Any:
        """With the singular values of an unfolding lowered, by way of its shorter side."""
        matrix = Unfolding(self.run, tensor, (mode,))
        matrix = min(matrix, matrix.transposed(), key=lambda side: side.height)
        squares, vectors = eigenpairs(matrix, matrix.height, threshold**2)
        kept = squares > threshold**2
        vectors, shares = vectors[:, kept], 1 - threshold / np.sqrt(squares[kept])
        return matrix.rows_mixed((vectors * shares) @ vectors.T)

    def stopped(self) -> str | None:
        residual = self.now["residual"]
        return "converged" if residual is not None and residual < self.tol else None

    def state(self) -> State:
        return self.now

    def restore(self, state: State) -> None:
        self.now = state

    def model(self) -> RobustParts:
        L, S = self.now["L"], self.now["S"]
        if self.data.mask is not None:
            S = self.run.cellwise("where(M[], S[], 0)", S=S, M=self.data.mask)
        return RobustParts(local(L) * self.data.scale, local(S) * self.data.scale)
