"""Robust tensor PCA: a part of low multilinear rank, and outliers.

It minimises a weighted sum of the nuclear norms of the unfoldings of L, plus the 1-norm of S, where
L + S = X at the observed cells. ADMM keeps a copy of L for each unfolding.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field  # noqa: TID251 - public
from typing import Any, cast

import numpy as np

from tcompiler.algorithms.fitting import loop
from tcompiler.algorithms.fitting.data import Data, checked_data
from tcompiler.algorithms.fitting.driver import Record, State
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.targets import collective, refuse_ranks
from tcompiler.algorithms.tenalg.runner import Runner
from tcompiler.algorithms.tenalg.svd import FullSVD
from tcompiler.algorithms.tucker.programs import ONE, Programs
from tcompiler.arguments import checked_count, checked_number
from tcompiler.errors import InvalidType
from tcompiler.io.problems import PathName
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import checked_target
from tcompiler.native.blas import serially
from tcompiler.native.memory import Array, require

# A matrix has the weight of principal component pursuit. A tensor's unfoldings are thin, and
# recover planted parts most often with a share of it. With more modes, a low-rank part has more
# peaks, which would be taken for outliers.
_SHARES, _HIGH_ORDER_SHARE = {1: 1.0, 3: 0.5}, 0.39
# The step changes by a factor when one residual is so many times the other.
_IMBALANCE, _STEP_FACTOR = 3.0, 1.5
# ADMM is sure to converge once it has stopped changing.
_MOST_CHANGES = 100
_ROUNDINGS, _TINY = 32, 1e-300


@dataclass(frozen=True, eq=False, repr=False)
class RobustParts:
    """The result of `robust_pca`, which unpacks and is indexed as `low_rank, outliers`.

    Both are arrays, or on an MPI target, distributed tensors.
    """

    low_rank: Any
    outliers: Any
    history: list[Record] = field(default_factory=list)
    stopped: str | None = None
    labels: dict[str, Array] | None = None

    def __iter__(self) -> Iterator[Any]:
        return iter((self.low_rank, self.outliers))

    def __len__(self) -> int:
        return 2

    def __getitem__(self, place: int | slice) -> Any:
        return (*self,)[place]

    def __repr__(self) -> str:
        S = self.outliers
        count = f", outliers={np.count_nonzero(S)}" if isinstance(S, np.ndarray) else ""
        return f"RobustParts(shape={S.shape}{count}, stopped={self.stopped!r})"


@collective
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
    if checkpoint is not None:
        why = "its state is several times the tensor, which one rank would have to hold"
        refuse_ranks("robust_pca with a checkpoint", target, why)
    data = checked_data(X, mask, target=target, rescale=True)
    if data.is_sparse:
        raise InvalidType(
            "robust_pca gives two dense tensors, and takes a dense X and mask; call to_dense()"
        )
    copies = 3 * len(data.shape) + 8
    cells = math.prod(data.shape) // Team(target).size
    require(copies * cells * data.dtype.itemsize, f"robust PCA of {data.shape}")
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
            _SHARES.get(len(modes), _HIGH_ORDER_SHARE)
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
        X, (old, A, B, step) = self.data.tensor, (self.now[n] for n in ("L", "A", "B", "step"))
        multipliers = {f"A{n}": multiplier for n, multiplier in enumerate(A)}
        S, *shifted = self._outliers(old, B, step, multipliers)
        copies = {}
        for n, (mode, weight) in enumerate(self.weights.items()):
            copies[f"J{n}"] = self._thresholded(shifted.pop(0), mode, weight * step)
        # The multipliers cancel in this mean, as B is the sum of A.
        total = "".join(f" + {J}[]" for J in copies)
        squares = "".join(f" + ({J}[] - L[])^2" for J in copies)
        program = f"""
            L[] = (X[] - S[]{total}) / {len(copies) + 1}
            apart = sum[](one * ((X[] - S[] - L[])^2{squares}))
            moved = sum[](one * (old[] - L[])^2)
            pull = sum[](one * B[]^2)
        """
        L, *sums = self.run.fused(
            program, ("L", "apart", "moved", "pull"), X=X, S=S, old=old, B=B, one=ONE, **copies
        )
        apart, moved, pull = (math.sqrt(float(each)) for each in sums)
        primal, dual = apart / self.data.norm, moved / max(pull, moved, _TINY)
        residual, change = max(primal, dual), 1.0
        if self.now["changes"] < _MOST_CHANGES and residual > _IMBALANCE * min(primal, dual):
            change = _STEP_FACTOR if dual > primal else 1 / _STEP_FACTOR
        names = [f"N{n}" for n in range(len(A))]
        lines = [f"N{n}[] = change * (A{n}[] + L[] - J{n}[])" for n in range(len(A))]
        lines.append(f"B[] = {' + '.join(f'{name}[]' for name in names)}")
        *A, B = self.run.fused(
            "; ".join(lines), (*names, "B"), L=L, change=change, **multipliers, **copies
        )
        changes = self.now["changes"] + (change != 1)
        self.now = {"L": L, "S": S, "A": A, "B": B, "step": step * change}
        self.now |= {"changes": changes, "residual": residual}
        return {"residual": residual}

    def _outliers(self, L: Any, B: Any, step: float, multipliers: dict[str, Any]) -> Any:
        """S, and then L plus each multiplier."""
        shrunk, mask = "R[] - min(max(R[], -step), step)", {}
        if self.data.mask is not None:
            shrunk, mask = f"where(M[], {shrunk}, R[])", {"M": self.data.mask}
        lines = ["R[] = X[] - L[] + B[]", f"S[] = {shrunk}"]
        lines += [f"L{name}[] = L[] + {name}[]" for name in multipliers]
        results = ("S", *(f"L{name}" for name in multipliers))
        return self.run.fused(
            "; ".join(lines),
            results,
            X=self.data.tensor,
            L=L,
            B=B,
            step=step,
            **multipliers,
            **mask,
        )

    def _thresholded(self, tensor: Any, mode: int, threshold: float) -> Any:
        """With the singular values of an unfolding lowered, by way of its shorter side."""
        shape = tensor.shape
        others = tuple(n for n in range(len(shape)) if n != mode)
        rows = (mode,) if shape[mode] ** 2 <= math.prod(shape) else others
        runner = Runner(self.run.target, self.run.calls)
        return FullSVD(runner, tensor, rows, "X").thresholded(threshold)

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
        return RobustParts(
            *(self.run.cellwise("X[] * by", X=X, by=self.data.scale) for X in (L, S))
        )
