"""Products, sums and masked products of sparse matrices, and SpMV in blocks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
import threadpoolctl
import workloads
from timing import Report, Setup, ms, race, timed, times

import tcompiler as tc

_GRAPHS = ("codex-m", "wn18rr")
_SOURCES = {
    "SpGEMM": "C[i,j] = A[i,k] * B[k,j]",
    "Addition": "C[i,j] = A[i,j] + B[i,j]",
    "Triangles": "t = A[i,k] * B[k,j] * A[i,j]",
}
_NOTES = {
    "SpGEMM": "`A @ B`, with sorted indices. SciPy's time without the sort is shown too.",
    "Addition": "`A + B`. The stencil's two patterns are the same, and so is its result's.",
    "Triangles": "`(L @ L * L).sum()` of the graph's lower triangle; ours never forms `L @ L`.",
}


def _matrix(rows: np.ndarray, columns: np.ndarray, n: int) -> Any:
    values = 1 + np.random.default_rng(len(rows)).random(len(rows))
    return sp.csr_array((values, (rows.astype(np.int32), columns.astype(np.int32))), (n, n))


def _stencil(side: int) -> Any:
    line = sp.diags_array([1.0, 4.0, 2.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.csr_array(sp.kron(sp.kron(line, line, "csr"), line, "csr")).sorted_indices()


def _matrices(setup: Setup) -> Iterator[tuple[str, Any]]:
    rng = np.random.default_rng(0)
    for n, each in ((200_000, 5), (30_000, 16), (3_000, 50)):
        yield f"uniform, {n:,} rows of {each}", _matrix(*rng.integers(n, size=(2, n * each)), n)
    law = np.cumsum(np.arange(1, 100_001) ** -0.6)
    ends = rng.permutation(len(law))[law.searchsorted(law[-1] * rng.random((2, 600_000)))]
    yield "power law, 100,000 rows of 6", _matrix(*ends, len(law))
    yield "27-point stencil, 35^3", _stencil(35)
    for name in (name for name in _GRAPHS if name in setup.tensors):
        X = workloads.load(setup.data, name)
        yield name, _matrix(X.coords[0], X.coords[2], max(X.shape))


def _operands(work: str, A: Any) -> tuple[Any, Any]:
    if work == "Triangles":
        lower = sp.tril(A + A.T, -1, "csr").sorted_indices()
        lower.data[:] = 1
        return lower, lower
    return A, A if work == "SpGEMM" else sp.csr_array(A.T)


def _sorted(matrix: Any) -> Any:
    matrix.sort_indices()
    return matrix


def _peers(work: str, A: Any, B: Any, report: Report) -> dict[str, Callable[[], Any]]:
    mkl, torch = report.peer("sparse_dot_mkl"), report.peer("torch")
    calls: dict[str, Callable[[], Any]] = {}
    if work == "SpGEMM":
        calls = {"SciPy": lambda: _sorted(A @ B), "SciPy, unsorted": lambda: A @ B}
        if mkl:
            calls["MKL"] = lambda: mkl.dot_product_mkl(A, B, reorder_output=True)
    elif work == "Triangles":
        calls["SciPy"] = lambda: (A @ B * A).sum()
        if mkl:
            calls["MKL"] = lambda: (mkl.dot_product_mkl(A, B) * A).sum()
    else:
        calls["SciPy"] = lambda: A + B
        if torch:
            parts = ([*map(torch.from_numpy, (m.indptr, m.indices, m.data))] for m in (A, B))
            a, b = (torch.sparse_csr_tensor(*p, A.shape, check_invariants=False) for p in parts)
            calls["PyTorch"] = lambda: a + b
    return calls


def _check(ours: Any, theirs: Any) -> None:
    if not isinstance(ours, tc.SparseTensor):
        assert ours == theirs
        return
    if hasattr(theirs, "crow_indices"):
        parts = (theirs.values(), theirs.col_indices(), theirs.crow_indices())
        theirs = sp.csr_array(tuple(part.numpy() for part in parts), ours.shape)
    listed = _sorted(theirs).tocoo()
    np.testing.assert_array_equal(ours.to_format("coo").coords, listed.coords)
    np.testing.assert_allclose(ours.to_format("coo").values, listed.data, rtol=1e-12)


def _race(
    work: str, A: Any, B: Any, threads: int, setup: Setup, report: Report
) -> dict[str, float]:
    kernel, peers = tc.compile(_SOURCES[work], target=tc.CPU(threads)), _peers(work, A, B, report)
    ours = functools.partial(kernel, A=tc.asarray(A), B=tc.asarray(B))
    setting_up = timed(ours) + timed(ours)
    if torch := report.peer("torch"):
        torch.set_num_threads(threads)
    with threadpoolctl.threadpool_limits(threads):
        for call in peers.values():
            _check(ours(), call())
        contenders = {"Ours": ours, "On SciPy's arrays": functools.partial(kernel, A=A, B=B)}
        seconds = race(contenders | peers, setup.rounds)
    return seconds | {"Our set-up": max(setting_up - 2 * seconds["Ours"], 0)}


def run(setup: Setup, report: Report) -> None:
    matrices = dict(_matrices(setup))
    for work, note in _NOTES.items():
        rows, seconds = [], {}
        against: dict[int, list[float]] = {threads: [] for threads in setup.threads}
        against_best = []
        for name, matrix in matrices.items():
            for threads in setup.threads:
                seconds = _race(work, *_operands(work, matrix), threads, setup, report)
                best = min(seconds[who] for who in ("SciPy", "MKL", "PyTorch") if who in seconds)
                against[threads].append(seconds["SciPy"] / seconds["Ours"])
                against_best.append(best / seconds["Ours"])
                ratios = map(times, (against[threads][-1], against_best[-1]))
                rows.append([name, threads, *map(ms, seconds.values()), *ratios])
        heads = ["Matrix", "Threads", *seconds, "Against SciPy", "Against the best"]
        report.table(work, f"{note} Times are in ms.", heads, rows)
        for threads, ratios in against.items():
            wanted = 3 if work == "Triangles" else 1.2 if threads == 1 else 2
            report.at_least(f"{work} against SciPy, {threads} thread(s)", wanted, ratios)
        report.at_least(f"{work} against the best peer", 1, against_best)
    _run_blocks(setup, report)


def _run_blocks(setup: Setup, report: Report) -> None:
    rows, rng, source = [], np.random.default_rng(0), "y[i] = A[i,j] * x[j]"
    for size, side, fill in (
        (2, 30, 1),
        (3, 24, 1),
        (4, 12, 1),
        (4, 24, 1),
        (4, 24, 0.75),
        (6, 16, 1),
    ):
        A = sp.csr_array(sp.kron(_stencil(side), np.ones((size, size)), "csr")).sorted_indices()
        A.data *= rng.random(A.nnz) < fill
        A.eliminate_zeros()
        blocks, tensor, x = A.tobsr((size, size)), tc.asarray(A), rng.random(A.shape[1])
        kernels = [tc.compile(source, formats=f, target=tc.CPU(1)) for f in ({}, {"A": "csr"})]
        calls = [functools.partial(kernel, A=tensor, x=x) for kernel in kernels]
        setting_up = timed(calls[0]) + timed(calls[0])
        calls += [functools.partial(matrix.dot, x) for matrix in (A, blocks)]
        for call in calls:
            np.testing.assert_allclose(call(), A @ x, rtol=1e-12)
        seconds = list(race(dict(enumerate(calls)), setup.rounds).values())
        picked = "yes" if "bsr" in str(kernels[0].plan(A=tensor, x=x)) else "no"
        case = [f"{size} x {size}", f"{fill:.0%}", f"{A.nnz:,}", picked]
        rows.append([*case, *map(ms, [*seconds, setting_up]), times(min(seconds[2:]) / seconds[0])])
    heads = ["Blocks", "Full", "Entries", "Picked", "Ours", "Ours in CSR", "SciPy CSR", "SciPy BSR"]
    note = "A stencil of blocks, given as CSR, on one thread. Times are in ms."
    report.table("SpMV in blocks", note, [*heads, "Our set-up", "Against the best"], rows)
