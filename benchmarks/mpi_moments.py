"""Moments and cumulants on two ranks against one, with one thread a rank."""

import functools
import math
import time
from typing import Any

import numpy as np
from launch import has_mpi, on_ranks
from timing import Report, Setup, ms, times

import tcompiler as tc

# Rows, columns, the share of entries that are stored, and the order.
_CASES = (
    (80_000, 50, 1, 4),
    (400_000, 30, 1, 4),
    (400_000, 60, 1, 3),
    (20_000, 16, 1, 6),
    (400_000, 100, 0.08, 3),
)
_FUNCTIONS = ("moment", "cumulant")
_TARGET, _JOBS, _CALLS = 1.6, 2, 2


def _samples(rows: int, columns: int, density: float) -> Any:
    rng = np.random.default_rng(0)
    if density == 1:
        return rng.exponential(size=(rows, columns))
    count = int(rows * columns * density)
    coords = rng.integers(rows, size=count), rng.integers(columns, size=count)
    return tc.sparse(coords, rng.exponential(size=count), (rows, columns), "csr")


def measure(target: tc.MPI) -> list[tuple[list[float], np.ndarray]]:
    """For each case and function, this rank's times, and the result's first fibre."""
    found = []
    for *kind, order in _CASES:
        X = target.scatter(_samples(*kind) if target.rank == 0 else None)
        for name in _FUNCTIONS:
            call = functools.partial(getattr(tc, name), X, order, target=target)
            result, seconds = call(), []
            for _ in range(_CALLS):
                start = time.perf_counter()
                call()
                seconds.append(time.perf_counter() - start)
            found.append((seconds, result[(np.arange(X.shape[1]), *[0] * (order - 1))]))
    return found


def run(setup: Setup, report: Report) -> None:
    if not has_mpi(report):
        return
    cases = [(*case, name) for case in _CASES for name in _FUNCTIONS]
    best, fibres = {count: [math.inf] * len(cases) for count in (1, 2)}, {}
    for count in [*best] * _JOBS:
        for case, by_rank in enumerate(zip(*on_ranks(count, measure), strict=True)):
            slowest = np.max([seconds for seconds, _ in by_rank], axis=0)
            best[count][case] = min(best[count][case], slowest.min())
            for _, fibre in by_rank:
                np.testing.assert_allclose(fibre, fibres.setdefault(case, fibre), atol=1e-9)
    table, ratios = [], []
    for (rows, columns, density, order, name), *seconds in zip(cases, *best.values(), strict=True):
        ratios.append(seconds[0] / seconds[1])
        samples = f"{rows:,} x {columns}" + f", {density:.0%} stored" * (density < 1)
        table.append([samples, order, name, *map(ms, seconds), times(ratios[-1])])
    report.table(
        "Two ranks against one",
        "Milliseconds for a call on rows that are scattered already, until every rank has the "
        f"whole result. The best of {_JOBS * _CALLS} calls, in {_JOBS} jobs.",
        ["Samples", "Order", "Function", "1 rank", "2 ranks", "Speed-up"],
        table,
    )
    report.at_least("Moments on two ranks against one", _TARGET, ratios)
