"""An iteration of CP-ALS: sparse against pygenten, and dense against pyttb and TensorLy too."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import genten
import numpy as np
import threadpoolctl
import workloads
from timing import Report, Setup, ms, times

import tcompiler as tc

# Our passes over the data repeat within three iterations, so only whole sixes are alike.
_WINDOW = 6
_DENSE_SHAPES = ((200, 200, 200), (60, 60, 60, 60), (1000, 300, 30), (24, 24, 24, 24, 24))
_SAME_FIT = 1e-6
# Tensors of more entries get fewer iterations.
_LARGE = 2_000_000


class Ours(NamedTuple):
    iteration: float
    # All of the first call that its iterations would not take again.
    set_up: float
    fits: list[float]


def _ours(X: Any, rank: int, threads: int, rounds: int) -> Ours:
    start, began = workloads.factors(X.shape, rank), time.perf_counter()
    count = _WINDOW + rounds * (
        2 if (X.size if isinstance(X, np.ndarray) else X.nnz) > _LARGE else 6
    )
    model = tc.cp(X, rank, init=start, max_iters=count, tol=0, target=tc.CPU(threads))
    whole = time.perf_counter() - began
    seconds = [record["seconds"] for record in model.history]
    iteration = np.convolve(seconds, np.ones(_WINDOW) / _WINDOW, "valid").min()
    fits = [record["fit"] for record in model.history]
    return Ours(iteration, whole - iteration * len(seconds), fits)


def run(setup: Setup, report: Report) -> None:
    rows = []
    ratios: dict[int, list[float]] = {threads: [] for threads in setup.threads}
    for name in setup.tensors:
        X = workloads.load(setup.data, name)
        theirs = genten.measure(X, setup) if report.installed("pygenten") else {}
        for rank, threads in itertools.product(setup.ranks, setup.threads):
            ours = _ours(workloads.load(setup.data, name), rank, threads, setup.rounds)
            peer = ratio = None
            if timed := theirs.get((rank, threads)):
                np.testing.assert_allclose(
                    ours.fits[genten.ITERATIONS - 1], timed.fit, atol=_SAME_FIT
                )
                peer = timed.iteration
                ratios[threads].append(ratio := peer / ours.iteration)
            figures = ms(ours.iteration), ms(ours.set_up), ms(peer), times(ratio)
            rows.append([name, rank, threads, *figures])
    report.table(
        "Sparse CP-ALS",
        "One iteration, from the same start. Our set-up is checking, planning, sorting, any "
        "compiling, and normalising the result. "
        "Where pygenten has one time for both thread counts, it was slower on two.",
        ["Tensor", "Rank", "Threads", "Ours, ms", "Our set-up", "pygenten", "Against it"],
        rows,
    )
    for threads, found in ratios.items():
        what = f"Sparse CP-ALS against pygenten, {threads} thread{'s' * (threads > 1)}"
        report.at_least(what, 3.5, found)


def _dense_tensors(setup: Setup, report: Report) -> Iterator[tuple[str, np.ndarray]]:
    for shape in _DENSE_SHAPES:
        yield "x".join(map(str, shape)), np.random.default_rng(0).random(shape)
    if (path := setup.data.parent / "dense" / "aminoacids.npy").exists():
        yield "aminoacids", np.load(path)
    else:
        report.skip("dense/aminoacids.npy is not beside the --data folder")
    if workloads.real_path(setup.data, "flights-3d").exists():
        yield "flights-3d", workloads.load(setup.data, "flights-3d").to_dense()


def _an_iteration(owner: Any, name: str, order: int, fit: Callable[[], Any]) -> tuple[float, Any]:
    """The least time from one iteration's first call of a peer's MTTKRP to the next, or the end."""
    clock, mttkrp = [], getattr(owner, name)

    def stamped(*arguments: Any) -> Any:
        clock.append(time.perf_counter())
        return mttkrp(*arguments)

    with mock.patch.object(owner, name, stamped):
        model = fit()
    return np.diff([*clock[::order], time.perf_counter()]).min(), model


def _dense_peers(
    X: np.ndarray, rank: int, count: int, report: Report
) -> dict[str, tuple[float, float]]:
    """Each one's seconds for an iteration, and its fit after `count`."""
    found = {}
    if pyttb := report.peer("pyttb"):
        tensor, start = pyttb.tensor(X), pyttb.ktensor(workloads.factors(X.shape, rank))
        options = {"init": start, "maxiters": count, "stoptol": 0, "printitn": 0}
        seconds, (*_, record) = _an_iteration(
            pyttb.tensor, "mttkrp", X.ndim, lambda: pyttb.cp_als(tensor, rank, **options)
        )
        found["pyttb"] = seconds, record["fit"]
    if tensorly := report.peer("tensorly.decomposition._cp"):
        factors = np.ones(rank), workloads.factors(X.shape, rank)
        seconds, (_, errors) = _an_iteration(
            tensorly,
            "unfolding_dot_khatri_rao",
            X.ndim,
            lambda: tensorly.parafac(X, rank, count, factors, tol=1e-300, return_errors=True),
        )
        found["TensorLy"] = seconds, 1 - errors[-1]
    return found


def run_dense(setup: Setup, report: Report) -> None:
    names, rows, ratios = ("pyttb", "TensorLy", "pygenten"), [], []
    for name, X in _dense_tensors(setup, report):
        by_genten = genten.measure(X, setup) if report.installed("pygenten") else {}
        for rank, threads in itertools.product(setup.ranks, setup.threads):
            ours = _ours(X, rank, threads, setup.rounds)
            count = 2 if X.size > _LARGE else _WINDOW
            with threadpoolctl.threadpool_limits(threads):
                peers = _dense_peers(X, rank, count, report)
            for _, fit in peers.values():
                np.testing.assert_allclose(ours.fits[count - 1], fit, atol=_SAME_FIT)
            if timed := by_genten.get((rank, threads)):
                peers["pygenten"] = timed.iteration, timed.fit
                fit = ours.fits[genten.ITERATIONS - 1]
                np.testing.assert_allclose(fit, timed.fit, atol=_SAME_FIT)
            seconds = {peer: taken for peer, (taken, _) in peers.items()}
            ratio = min(seconds.values()) / ours.iteration if seconds else None
            ratios += [ratio] if ratio else []
            theirs = [ms(seconds.get(peer)) for peer in names]
            figures = ms(ours.iteration), ms(ours.set_up), *theirs, times(ratio)
            rows.append([name, rank, threads, *figures])
    report.table(
        "Dense CP-ALS",
        "One iteration, from the same start. Our set-up is checking, planning and any compiling.",
        ["Tensor", "Rank", "Threads", "Ours, ms", "Our set-up", *names, "Against the best"],
        rows,
    )
    report.at_least("Dense CP-ALS against the best of pyttb, TensorLy and pygenten", 2, ratios)
