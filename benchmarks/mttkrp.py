"""MTTKRP over all modes: against the CSF baseline and pygenten, on two threads, and by rank."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import baseline
import numpy as np
import workloads
from timing import Report, Setup, geometric_mean, ms, race, times

import tcompiler as tc

# Where the baseline gains less than this from a second thread, the case does not scale.
_BASELINE_SCALES = 1.7


def _ours(
    X: tc.SparseTensor, factors: list[np.ndarray], mode: int, threads: int
) -> Callable[[], np.ndarray]:
    call = functools.partial(tc.mttkrp, X, factors, mode, target=tc.CPU(threads))
    # The second call sorts the tensor, if that pays.
    call()
    call()
    return call


def _genten(X: tc.SparseTensor, setup: Setup) -> dict[tuple[int, int], float]:
    """Seconds by rank and threads; on more threads, the better of that and fewer.

    It reads its thread count once, so each count needs a process of its own.
    """
    seconds: dict[tuple[int, int], float] = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tensor.npz")
        np.savez(path, coords=X.coords, values=X.values, shape=X.shape)
        for threads in setup.threads:
            command = [
                sys.executable,
                Path(__file__).with_name("genten.py"),
                path,
                *map(str, setup.ranks),
            ]
            environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "false"}
            done = subprocess.run(
                command, env=environment, stdout=subprocess.PIPE, text=True, check=True
            )
            for rank, taken in zip(
                setup.ranks, json.loads(done.stdout.splitlines()[-1]), strict=True
            ):
                seconds[rank, threads] = min(taken, seconds.get((rank, 1), taken))
    return seconds


def _all_modes(X: tc.SparseTensor, setup: Setup) -> dict[tuple[str, int, int], float]:
    """Seconds by contender, rank and threads. The baseline takes its better order for each mode."""
    total: dict[tuple[str, int, int], float] = {}
    for mode in range(X.ndim):
        trees = [baseline.Csf(X, order) for order in baseline.orders(X.shape, mode)]
        for rank in setup.ranks:
            factors, calls = workloads.factors(X.shape, rank), {}
            for threads in setup.threads:
                ours = calls["ours", threads, 0] = _ours(X, factors, mode, threads)
                for n, tree in enumerate(trees):
                    theirs = calls["baseline", threads, n] = tree.mttkrp(factors, threads)
                    np.testing.assert_allclose(ours(), theirs(), rtol=1e-9)
            seconds = race(calls, setup.rounds)
            for who, threads in {key[:2] for key in calls}:
                best = min(t for key, t in seconds.items() if key[:2] == (who, threads))
                total[who, rank, threads] = total.get((who, rank, threads), 0) + best
    return total


def run(setup: Setup, report: Report) -> None:
    rows, scaling, over_baseline, over_genten, gains = [], [], [], [], []
    for name in setup.tensors:
        X = workloads.load(setup.data, name)
        total = _all_modes(X, setup)
        genten = _genten(X, setup) if report.installed("pygenten") else {}
        for rank in setup.ranks:
            for threads in setup.threads:
                ours, theirs = (total[who, rank, threads] for who in ("ours", "baseline"))
                peer = genten.get((rank, threads))
                over_baseline.append(theirs / ours)
                over_genten += [peer / ours] if peer else []
                ratios = times(theirs / ours), times(peer and peer / ours)
                rows.append([name, rank, threads, ms(ours), ms(theirs), ms(peer), *ratios])
            if {1, 2} <= set(setup.threads):
                ours, theirs = (total[w, rank, 1] / total[w, rank, 2] for w in ("ours", "baseline"))
                scaling.append([name, rank, times(ours), times(theirs)])
                gains += [ours] * (theirs >= _BASELINE_SCALES)
    heads = [
        "Tensor",
        "Rank",
        "Threads",
        "Ours, ms",
        "Baseline",
        "pygenten",
        "Against the baseline",
        "Against pygenten",
    ]
    report.table("MTTKRP", "Repeated calls, summed over all modes.", heads, rows)
    report.at_least("MTTKRP against the CSF baseline", 2.2, geometric_mean(over_baseline))
    report.at_least("The same, worst case", 1.2, min(over_baseline))
    report.at_least("MTTKRP against pygenten", 4, geometric_mean(over_genten))
    if scaling:
        note = f"The target counts the cases where the baseline gains at least {_BASELINE_SCALES}x."
        report.table(
            "MTTKRP on two threads against one",
            note,
            ["Tensor", "Rank", "Ours", "Baseline"],
            scaling,
        )
        worst = f" (worst case {times(min(gains))})" if gains else ""
        report.at_least(f"Two threads against one{worst}", 1.7, geometric_mean(gains))


def run_ranks(setup: Setup, report: Report) -> None:
    ranks, rows = (1, 10, 16, 17, 20, 32, 100, 256), []
    ratios: dict[tuple[int, int], list[float]] = {(10, 16): [], (20, 32): []}
    for name in setup.tensors:
        X = workloads.load(setup.data, name)
        factors = {rank: workloads.factors(X.shape, rank) for rank in ranks}
        for threads in setup.threads:
            total = dict.fromkeys(ranks, 0.0)
            for mode in range(X.ndim):
                calls = {rank: _ours(X, factors[rank], mode, threads) for rank in ranks}
                for rank, call in calls.items():
                    # Summing the result's columns with any weights gives the same for every mode.
                    np.testing.assert_allclose(
                        (call() * factors[rank][mode]).sum(0),
                        (tc.mttkrp(X, factors[rank], 0) * factors[rank][0]).sum(0),
                        rtol=1e-9,
                    )
                for rank, seconds in race(calls, setup.rounds).items():
                    total[rank] += seconds
            rows.append([name, threads, *map(ms, total.values())])
            for (odd, even), found in ratios.items():
                found.append(total[odd] / total[even])
    heads = ["Tensor", "Threads", *(f"Rank {rank}" for rank in ranks)]
    report.table("MTTKRP by rank", "Our milliseconds, summed over all modes.", heads, rows)
    for (odd, even), found in ratios.items():
        what = f"Time at rank {odd} against rank {even} (worst case {times(max(found))})"
        report.at_most(what, 1, geometric_mean(found))
