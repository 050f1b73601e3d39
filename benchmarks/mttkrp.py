"""MTTKRP over all modes: against the CSF baseline and pygenten, on two threads, and by rank."""

import functools
from collections.abc import Callable

import baseline
import genten
import numpy as np
import workloads
from timing import Report, Setup, ms, race, times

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
    rows, scaling, over_baseline, gains = [], [], [], []
    over_genten: dict[int, list[float]] = {threads: [] for threads in setup.threads}
    for name in setup.tensors:
        X = workloads.load(setup.data, name)
        total = _all_modes(X, setup)
        timers = genten.measure(X, setup) if report.installed("pygenten") else {}
        for rank in setup.ranks:
            for threads in setup.threads:
                ours, theirs = (total[who, rank, threads] for who in ("ours", "baseline"))
                peer = timers[rank, threads].mttkrps if timers else None
                over_baseline.append(theirs / ours)
                over_genten[threads] += [peer / ours] if peer else []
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
    report.table(
        "MTTKRP",
        "Repeated calls, summed over all modes. "
        "Where pygenten has one time for both thread counts, it was slower on two.",
        heads,
        rows,
    )
    report.at_least("MTTKRP against the CSF baseline", 2.2, over_baseline)
    report.at_least("The same, in every case", 1.2, over_baseline, every=True)
    for threads, ratios in over_genten.items():
        report.at_least(
            f"MTTKRP against pygenten, {threads} thread{'s' * (threads > 1)}", 4, ratios
        )
    if scaling:
        note = f"The target counts the cases where the baseline gains at least {_BASELINE_SCALES}x."
        report.table(
            "MTTKRP on two threads against one",
            note,
            ["Tensor", "Rank", "Ours", "Baseline"],
            scaling,
        )
        report.at_least("Two threads against one", 1.7, gains)


def run_ranks(setup: Setup, report: Report) -> None:
    ranks, rows = (1, 10, 16, 17, 20, 32, 100, 256), []
    ratios: dict[tuple[int, int], list[float]] = {(10, 16): [], (20, 32): []}
    for name in setup.tensors:
        X = workloads.load(setup.data, name)
        factors = {rank: workloads.factors(X.shape, rank) for rank in ranks}
        tree = baseline.Csf(X, range(X.ndim))
        expected = {rank: (tree.mttkrp(f, 1)() * f[0]).sum(0) for rank, f in factors.items()}
        for threads in setup.threads:
            total = dict.fromkeys(ranks, 0.0)
            for mode in range(X.ndim):
                calls = {rank: _ours(X, factors[rank], mode, threads) for rank in ranks}
                for rank, call in calls.items():
                    # Weighted by its own factor, each mode's result sums to the same numbers.
                    sums = (call() * factors[rank][mode]).sum(0)
                    np.testing.assert_allclose(sums, expected[rank], rtol=1e-9)
                for rank, seconds in race(calls, setup.rounds).items():
                    total[rank] += seconds
            rows.append([name, threads, *map(ms, total.values())])
            for (odd, even), found in ratios.items():
                found.append(total[odd] / total[even])
    heads = ["Tensor", "Threads", *(f"Rank {rank}" for rank in ranks)]
    report.table("MTTKRP by rank", "Our milliseconds, summed over all modes.", heads, rows)
    for (odd, even), found in ratios.items():
        report.at_most(f"Time at rank {odd} against rank {even}", 1, found)
