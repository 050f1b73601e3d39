"""TTV, TTM, SpMV, SpMM and SDDMM against SciPy, MKL and PyTorch."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import workloads
from baseline import aligned
from timing import Report, Setup, ms, race, times

import tcompiler as tc

PEERS = ("SciPy", "MKL", "PyTorch")
TARGETS = {"TTV": 1.0, "SpMV": 1.0, "TTM": 1.5, "SpMM": 1.5, "SDDMM": 1.5}
NOTES = {
    "TTV": "Summed over all modes. Peers are given a ready CSR matrix of the nonempty fibres.",
    "TTM": "Summed over the first and last modes. Peers are given the same ready matrix, and the "
    "dense one transposed and aligned, which `tc.ttm` does in each call.",
    "SpMV": "The matrix is the tensor summed down to its two longest modes.",
    "SpMM": "The same matrix.",
    "SDDMM": "The same matrix. PyTorch's `sampled_addmm` does not also multiply by its values.",
}


@dataclass(frozen=True)
class Case:
    """Our call, given a target, and the matrix and dense operands that peers are given."""

    ours: Callable[[tc.CPU], Callable[[], Any]]
    matrix: Any
    operands: tuple[np.ndarray, ...]
    # Puts our result's elements in the order of a peer's.
    flatten: Callable[[Any], np.ndarray] = np.ravel


def _csr(rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> Any:
    return scipy.sparse.csr_array((values, (rows.astype(np.int32), columns)), shape)


def _fibres(X: tc.SparseTensor, mode: int) -> tuple[Any, list[np.ndarray]]:
    """A row for each nonempty fibre along `mode`, and the fibres' coordinates."""
    others = [m for m in range(X.ndim) if m != mode]
    extents = [X.shape[m] for m in others]
    cells, rows = np.unique(
        np.ravel_multi_index([X.coords[m] for m in others], extents), return_inverse=True
    )
    matrix = _csr(rows, X.coords[mode], X.values, (len(cells), X.shape[mode]))
    return matrix, list(np.unravel_index(cells, extents))


def _tensor_cases(X: tc.SparseTensor, work: str, rank: int) -> Iterator[Case]:
    for mode in range(X.ndim) if work == "TTV" else (0, X.ndim - 1):
        matrix = _fibres(X, mode)[0]
        U = workloads.factors(X.shape, rank)[mode]
        if work == "TTV":
            v = U[:, 0].copy()
            yield Case(
                lambda t, v=v, m=mode: lambda: tc.ttv(X, v, m, target=t),
                matrix,
                (v,),
                lambda Y: Y.values,
            )
            continue
        # Contracting the result with a vector checks it without listing its many coordinates.
        weights = np.linspace(1, 2, rank)
        call = functools.partial(tc.ttm, X, U.T.copy(), mode)
        yield Case(
            lambda t, call=call: functools.partial(call, target=t),
            matrix,
            (U,),
            lambda Y, m=mode, w=weights: tc.ttv(Y, w, m).values,
        )


def _matrix_case(X: tc.SparseTensor, work: str, rank: int) -> Case:
    row, column = sorted(np.argsort(X.shape, kind="stable")[-2:])
    matrix = _csr(X.coords[row], X.coords[column], X.values, (X.shape[row], X.shape[column]))
    listed = matrix.tocoo()
    S = tc.sparse(listed.coords, listed.data, listed.shape, "csr")
    A, B = workloads.factors(S.shape, rank)
    source, operands = {
        "SpMV": ("y[i] = S[i,j] * x[j]", {"x": B[:, 0].copy()}),
        "SpMM": ("Y[i,r] = S[i,j] * B[j,r]", {"B": B}),
        "SDDMM": ("Y[i,j] = S[i,j] * A[i,r] * B[j,r]", {"A": A, "B": B}),
    }[work]
    return Case(
        lambda target: functools.partial(tc.compile(source, target=target), S=S, **operands),
        matrix,
        tuple(operands.values()),
        (lambda Y: Y.values / S.values) if work == "SDDMM" else np.ravel,
    )


def _peers(case: Case, report: Report) -> dict[str, Callable[[], Any]]:
    matrix, operands = case.matrix, [aligned(operand) for operand in case.operands]
    calls: dict[str, Callable[[], Any]] = {}
    if len(operands) == 1:
        calls["SciPy"] = lambda: matrix @ operands[0]
        if mkl := report.peer("sparse_dot_mkl"):
            calls["MKL"] = lambda: mkl.dot_product_mkl(matrix, operands[0])
    if torch := report.peer("torch"):
        parts = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
        sparse = torch.sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)
        dense = [torch.from_numpy(operand) for operand in operands]
        if len(dense) == 1:
            calls["PyTorch"] = lambda: sparse @ dense[0]
        else:
            calls["PyTorch"] = lambda: torch.sparse.sampled_addmm(
                sparse, dense[0], dense[1].T, beta=0
            ).values()
    return calls


def _measure(case: Case, work: str, setup: Setup, report: Report) -> dict[int, dict[str, float]]:
    import threadpoolctl

    peers, seconds = _peers(case, report), {}
    for threads in setup.threads:
        ours = case.ours(tc.CPU(threads))
        ours()
        expected = case.flatten(ours())
        if torch := report.peer("torch"):
            torch.set_num_threads(threads)
        with threadpoolctl.threadpool_limits(threads):
            for call in peers.values():
                theirs = np.asarray(call())
                if work == "TTM":
                    theirs = np.einsum("fr,r->f", theirs, np.linspace(1, 2, theirs.shape[1]))
                np.testing.assert_allclose(theirs.ravel(), expected, rtol=1e-9)
            seconds[threads] = race({"ours": ours, **peers}, setup.rounds)
    return seconds


def run(setup: Setup, report: Report, works: tuple[str, ...] = tuple(TARGETS)) -> None:
    for work in works:
        rows, ratios = [], []
        ranks = setup.ranks if TARGETS[work] > 1 else (1,)
        for name, rank in itertools.product(setup.tensors, ranks):
            X = workloads.load(setup.data, name)
            cases = (
                _tensor_cases(X, work, rank) if work[0] == "T" else [_matrix_case(X, work, rank)]
            )
            measured = [_measure(case, work, setup, report) for case in cases]
            for threads in setup.threads:
                each = [seconds[threads] for seconds in measured]
                total = {who: sum(seconds[who] for seconds in each) for who in each[0]}
                if len(total) > 1:
                    # The fastest peer is chosen afresh for each mode.
                    best = sum(
                        min(t for who, t in seconds.items() if who != "ours") for seconds in each
                    )
                    ratios.append(best / total["ours"])
                    timings = [ms(total.get(who)) for who in ("ours", *PEERS)]
                    rows.append([name, rank, threads, *timings, times(ratios[-1])])
        heads = ["Tensor", "Rank", "Threads", "Ours, ms", *PEERS, "Ours against the best"]
        report.table(work, NOTES[work], heads, rows)
        report.at_least(f"{work} against the best peer", TARGETS[work], ratios)
