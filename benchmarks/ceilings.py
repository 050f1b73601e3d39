"""How near some much-run and some weak cases come to what the machine allows."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
import scipy.sparse
import threadpoolctl
import workloads
from baseline import aligned
from timing import Report, Setup, ms, race

import tcompiler as tc

_ONE = tc.CPU(1)
_CP_RANK, _GCP_RANK, _STEPS = 32, 16, 10
_CONTRACTIONS = {
    "fdea,ecfb->dcba": dict.fromkeys("bcdef", 32) | {"a": 28},
    "afbce,df->edcba": dict.fromkeys("abcdef", 24),
    "ijkl,ir,jr,lr->kr": dict.fromkeys("ijkl", 60) | {"r": 64},
}


class Case(NamedTuple):
    """`bare` does only the part of the work that `bound` names."""

    name: str
    ours: float
    bound: str
    bare: float


@numba.njit(fastmath={"contract"})
def _gather_singly(values: np.ndarray, columns: np.ndarray, x: np.ndarray) -> float:
    a = b = c = d = 0.0
    for p in range(len(values) // 4):
        a += values[4 * p] * x[columns[4 * p]]
        b += values[4 * p + 1] * x[columns[4 * p + 1]]
        c += values[4 * p + 2] * x[columns[4 * p + 2]]
        d += values[4 * p + 3] * x[columns[4 * p + 3]]
    return a + b + c + d


@numba.njit(fastmath=True)
def _gather_in_lanes(values: np.ndarray, columns: np.ndarray, x: np.ndarray) -> float:
    total = 0.0
    for p in range(len(values)):
        total += values[p] * x[columns[p]]
    return total


@numba.njit
def _touch_rows(rows: np.ndarray, factor: np.ndarray) -> float:
    """One load from each cache line of each row."""
    total = np.uint64(0)
    for row in rows:
        for column in range(0, factor.shape[1], 8):
            total ^= factor[row, column]
    return total


def _best(call: Callable[[], Any], rounds: int) -> float:
    call()
    return race({"": call}, rounds)[""]


def _gathering(coords: Any, factors: list[np.ndarray], rounds: int) -> list[float]:
    """For each mode, the time to fetch its factor's row for each coordinate."""
    pairs = (
        (c.astype(np.uint32), aligned(f).view(np.uint64))
        for c, f in zip(coords, factors, strict=True)
    )
    return [_best(functools.partial(_touch_rows, *pair), rounds) for pair in pairs]


def _copying(size: int, rounds: int) -> float:
    """The time to read so many bytes, and write as many."""
    source, target = np.ones(size, np.uint8), np.empty(size, np.uint8)
    return _best(functools.partial(np.copyto, target, source), rounds)


def _rewriting(elements: int, rounds: int) -> float:
    """The time to read so many numbers, and write them back."""
    array = np.ones(elements)
    return _best(functools.partial(np.negative, array, out=array), rounds)


def _matrix_cases(name: str, X: tc.SparseTensor, rounds: int) -> Iterator[Case]:
    side, modes = max(X.shape), sorted(np.argsort(X.shape, kind="stable")[-2:])
    A = scipy.sparse.csr_array((X.values, tuple(X.coords[m] for m in modes)), (side, side))
    S, T, x = tc.asarray(A), tc.asarray(A.T.tocsr()), np.ones(side)
    product = functools.partial(tc.compile("y[i] = S[i,j] * x[j]", target=_ONE), S=S, x=x)
    arrays, loops = (A.data, A.indices.astype(np.uint32), x), (_gather_singly, _gather_in_lanes)
    flat = min(_best(functools.partial(loop, *arrays), rounds) for loop in loops)
    yield Case(f"SpMV, {name}", _best(product, rounds), "Gathers", flat)
    addition = functools.partial(tc.compile("C[i,j] = S[i,j] + T[i,j]", target=_ONE), S=S, T=T)
    copying = _copying(2 * 12 * A.nnz, rounds)
    yield Case(f"Addition, {name}", _best(addition, rounds), "Traffic", copying)


def _cp_case(name: str, X: tc.SparseTensor, peak: float, rounds: int) -> Case:
    factors = workloads.factors(X.shape, _CP_RANK)
    model = tc.cp(X, _CP_RANK, init=factors, max_iters=3 + 2 * rounds, tol=0, target=_ONE)
    # However a mode's pass is ordered, it fetches a row of another factor for each entry.
    gathering = X.ndim * min(_gathering(X.coords, factors, rounds))
    rows = sum(len(np.unique(column)) for column in X.coords)
    bare = gathering + 3 * rows * _CP_RANK**2 / peak
    ours = min(record["seconds"] for record in model.history)
    return Case(f"CP-ALS iteration, {name}", ours, "Gathers and flops", bare)


def _gcp_case(name: str, X: tc.SparseTensor, rounds: int) -> Case:
    options = {"epoch_iters": _STEPS, "max_epochs": rounds, "polish": False, "starts": 1}
    history = tc.gcp(X, _GCP_RANK, seed=0, progress=False, target=_ONE, **options).history
    ours = min(record["gradient_seconds"] + record["update_seconds"] for record in history)
    drawn = np.sort(np.random.default_rng(0).integers(X.nnz, size=history[0]["samples"] // _STEPS))
    factors = workloads.factors(X.shape, _GCP_RANK)
    # A sample fetches a row of each factor and gradient. Adam rewrites four arrays in place.
    gathering = 2 * sum(_gathering([column[drawn] for column in X.coords], factors, rounds))
    bare = gathering + _rewriting(4 * sum(factor.size for factor in factors), rounds)
    return Case(f"GCP gradient and update, {name}", ours / _STEPS, "Gathers and traffic", bare)


def _dense_cases(peak: float, rounds: int) -> Iterator[Case]:
    for subscripts, extents in _CONTRACTIONS.items():
        *terms, output = subscripts.replace("->", ",").split(",")
        arrays = [np.ones([extents[index] for index in term]) for term in terms]
        ours = _best(functools.partial(tc.einsum, subscripts, *arrays, target=_ONE), rounds)
        size = sum(array.nbytes for array in arrays) + 8 * math.prod(map(extents.get, output))
        bounds = {"Flops": 2 * math.prod(extents.values()) / peak}
        bounds["Traffic"] = _copying(size // 2, rounds)
        yield Case(f"`{subscripts}`", ours, *max(bounds.items(), key=lambda bound: bound[1]))


def run(setup: Setup, report: Report) -> None:
    square, rounds = np.ones((2000, 2000)), setup.rounds
    with threadpoolctl.threadpool_limits(1):
        peak = 2 * len(square) ** 3 / _best(lambda: square @ square, 2)
        cases = [*_dense_cases(peak, rounds)]
        for name in (
            name for name in setup.tensors if name in ("nell", "sotu-trigrams", "codex-m")
        ):
            X = workloads.load(setup.data, name)
            cases += [*_matrix_cases(name, X, rounds), _cp_case(name, X, peak, rounds)]
            cases.append(_gcp_case(name, X, rounds))
    report.table(
        "Against the machine",
        "One thread; times in ms. The bare time is that of the named part of the work alone. "
        f"Flops are at dgemm's peak of {peak / 1e9:.0f} GFLOP/s, and traffic is a copy or a "
        "rewrite of as many bytes. "
        "Gathers are the same loads in one flat loop, with no rows to end and no result. "
        f"CP is at rank {_CP_RANK}, and GCP at rank {_GCP_RANK}.",
        ["Case", "Ours", "Bound by", "Bare", "Bare, as a share of ours"],
        [
            [case.name, ms(case.ours), case.bound, ms(case.bare), f"{case.bare / case.ours:.0%}"]
            for case in sorted(cases)
        ],
    )
