"""An iteration of CP-ALS on two ranks against one, with a thread each."""

from pathlib import Path
from typing import Any

import numpy as np
import workloads
from launch import has_mpi, on_ranks
from timing import Report, Setup, ms, times

import tcompiler as tc

# The passes over the data repeat within three iterations, so only whole sixes are alike.
_WINDOW = 6
_JOBS = 2
_RANK = 32
_SPARSE = ("nell", "uber", "babynames")
_DENSE = ((400, 400, 400), (90, 90, 90, 90))
_SAME_FIT = 1e-8

Case = str | tuple[int, ...]


def _tensor(data: Path, case: Case) -> Any:
    if isinstance(case, str):
        return workloads.load(data, case)
    return np.random.default_rng(0).random(case)


def iteration(target: tc.MPI, setup: Setup, case: Case) -> tuple[float, float]:
    """The seconds of an iteration, and the last fit. One rank is the CPU target."""
    X = _tensor(setup.data, case) if target.rank == 0 else None
    X, where = (target.scatter(X), target) if target.size > 1 else (X, tc.CPU(1))
    start, count = workloads.factors(X.shape, _RANK), _WINDOW + 2 * setup.rounds
    model = tc.cp(X, _RANK, init=start, max_iters=count, tol=0, target=where)
    seconds = [record["seconds"] for record in model.history]
    return np.convolve(seconds, np.ones(_WINDOW), "valid").min() / _WINDOW, model.fit


def run(setup: Setup, report: Report) -> None:
    if not has_mpi(report):
        return
    cases: list[Case] = [*(name for name in setup.tensors if name in _SPARSE), *_DENSE]
    rows, ratios = [], []
    for case in cases:
        # Jobs take turns, so that a slow minute of the machine meets both counts.
        jobs = [on_ranks(count, iteration, setup, case)[0] for count in (1, 2) * _JOBS]
        seconds, fits = np.transpose(jobs)
        np.testing.assert_allclose(fits, fits[0], atol=_SAME_FIT)
        one, two = seconds.reshape(_JOBS, 2).min(0)
        name = case if isinstance(case, str) else f"dense {'x'.join(map(str, case))}"
        ratios.append(one / two)
        rows.append([name, ms(one), ms(two), times(ratios[-1])])
    report.table(
        "CP-ALS on ranks",
        f"One iteration at rank {_RANK}, from the same start, with one thread a process; "
        f"the better of {_JOBS} jobs. "
        "One process runs on the CPU target, and so pays nothing for MPI.",
        ["Tensor", "One process, ms", "Two ranks", "Speed-up"],
        rows,
    )
    report.at_least("CP-ALS on two ranks against one", 1.6, ratios)
