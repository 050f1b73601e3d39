"""Tucker decompositions against pyttb and TensorLy. pygenten has none."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl
import workloads
from growth import _resident as resident
from timing import Report, Setup, ms, race, timed, times

import tcompiler as tc

Ranks = tuple[int, ...]

_DENSE = [
    *(((n, n, n), (10, 10, 10)) for n in (20, 40, 80, 120)),
    ((512, 512, 3), (50, 50, 3)),
    ((40, 40, 40, 40), (8, 8, 8, 8)),
    ((250, 250, 250), (20, 20, 20)),
]
_SMALL_SPARSE = {"kinship": (10, 10, 10), "umls": (10, 10, 10), "flights-3d": (8, 8, 8)}
# The peers would need dense intermediates of gigabytes for these.
_LARGE_SPARSE = {
    "sotu-trigrams": (10, 10, 10),
    "wn18rr": (10, 10, 10),
    "flights-5d": (5, 3, 5, 5, 5),
}
_ITERATIONS, _ITERATIONS_IF_LARGE, _LARGE_CELLS = 20, 4, 600_000
_TARGET = 1.5


def _planted(shape: Ranks, ranks: Ranks) -> np.ndarray:
    """A model of twice the ranks, whose values decay, and a tenth of noise."""
    rng = np.random.default_rng(0)
    wider = [min(2 * rank, extent) for rank, extent in zip(ranks, shape, strict=True)]
    factors = [
        rng.standard_normal((n, r)) / np.arange(1, r + 1) for n, r in zip(shape, wider, strict=True)
    ]
    X = tc.TuckerModel(rng.standard_normal(wider), factors).to_dense()
    return X + 0.1 * X.std() * rng.standard_normal(shape)


def _cases(setup: Setup, report: Report) -> Iterator[tuple[str, Any, Ranks]]:
    for shape, ranks in _DENSE:
        yield " x ".join(map(str, shape)), _planted(shape, ranks), ranks
    if (path := setup.data.parent / "dense" / "aminoacids.npy").exists():
        yield "aminoacids", np.load(path), (3, 3, 3)
    else:
        report.skip("dense/aminoacids.npy is not beside the --data folder")
    yield "sparse 300 x 300 x 300", workloads.skewed_tensor((300,) * 3, 100_000), (10, 10, 10)
    for name, ranks in _SMALL_SPARSE.items():
        if workloads.real_path(setup.data, name).exists():
            yield f"{name}, sparse", workloads.load(setup.data, name), ranks
        else:
            report.skip(f"{name}.tns.gz is not in the --data folder")


def _peers(report: Report, X: Any, ranks: Ranks, start: list, count: int) -> dict[str, Callable]:
    """Each gives its core. A sparse tensor is offered in dense form too, which is often quicker."""
    dense, peers = tc.asarray(X, "dense"), {}
    if pyttb := report.peer("pyttb"):

        def als(tensor: Any) -> Callable:
            options = {"stoptol": 0, "maxiters": count, "init": start, "printitn": 0}
            return lambda: pyttb.tucker_als(tensor, ranks, **options)[0].core.double()

        peers["pyttb"] = als(pyttb.tensor(dense))
        if dense is not X:
            peers["pyttb, sparse"] = als(X.to_pyttb())
    if tensorly := report.peer("tensorly.decomposition"):
        peers["TensorLy"] = lambda: (
            tensorly.tucker(
                dense, ranks, init=(np.zeros(ranks), [*start]), n_iter_max=count, tol=0
            ).core
        )
    return peers


def _against_peers(setup: Setup, report: Report) -> None:
    rows, ratios = [], {threads: [] for threads in setup.threads}
    names = ("tcompiler", "pyttb", "pyttb, sparse", "TensorLy")
    for name, X, ranks in _cases(setup, report):
        is_large = math.prod(X.shape) > _LARGE_CELLS
        count = _ITERATIONS_IF_LARGE if is_large else _ITERATIONS
        rng = np.random.default_rng(1)
        start = [np.linalg.qr(rng.random(each))[0] for each in zip(X.shape, ranks, strict=True)]
        peers = _peers(report, X, ranks, start, count)
        for threads in setup.threads:
            options = {"init": start, "max_iters": count, "tol": 0, "progress": False}
            options["target"] = tc.CPU(threads)

            def ours(X: Any = X, ranks: Ranks = ranks, options: dict = options) -> np.ndarray:
                return tc.tucker(X, ranks, **options).core

            with threadpoolctl.threadpool_limits(threads):
                cores, seconds = [ours()], {}
                for peer, call in peers.items():
                    seconds[peer] = timed(lambda call=call, cores=cores: cores.append(call()))
                norms = [*map(np.linalg.norm, cores)]
                assert np.ptp(norms) < 1e-8 * norms[0], (name, norms)
                # A peer that is far behind is timed only that once.
                close = {p: peers[p] for p in peers if seconds[p] < 2 * min(seconds.values())}
                rounds = 1 if is_large else setup.rounds
                seconds |= race({"tcompiler": ours, **close}, rounds)
            ratio = min(seconds[peer] for peer in peers) / seconds["tcompiler"] if peers else None
            ratios[threads] += [ratio] if ratio else []
            each = (ms(seconds[who] / count if who in seconds else None) for who in names)
            rows.append([name, ", ".join(map(str, ranks)), threads, *each, times(ratio)])
    report.table(
        "HOOI",
        f"Milliseconds an iteration, of a whole call of {_ITERATIONS} (large tensors: "
        f"{_ITERATIONS_IF_LARGE}) from one start. The cores agree to 1e-8. Compiling, sorting "
        "and each peer's conversion to its own type are not timed.",
        ["Tensor", "Ranks", "Threads", *names, "Against the best"],
        rows,
    )
    for threads, cases in ratios.items():
        report.at_least(
            f"HOOI against the best peer, {threads} thread{'s' * (threads > 1)}", _TARGET, cases
        )


def measure(path: str, threads: int, ranks: Ranks) -> dict[str, Any]:
    X = tc.read(path)
    Path("/proc/self/clear_refs").write_text("5")
    idle, began = resident("VmRSS"), time.perf_counter()
    model = tc.tucker(X, ranks, max_iters=5, tol=0, progress=False, target=tc.CPU(threads))
    whole, peak = time.perf_counter() - began, resident("VmHWM") - idle
    steps = [record["seconds"] for record in model.history]
    # The core of orthonormal factors has the same product with the data as with itself.
    product = X.values @ model.predict(X)
    assert abs(product - np.square(model.core).sum()) < 1e-9 * product
    figures = {"set-up": whole - len(steps) * min(steps), "iteration": min(steps), "peak": peak}
    return figures | {"fit": model.fit, "two modes": 8 * math.prod(sorted(X.shape)[-2:])}


def _large_sparse(setup: Setup, report: Report) -> None:
    rows = []
    for name, ranks in _LARGE_SPARSE.items():
        if not (path := workloads.real_path(setup.data, name)).exists():
            report.skip(f"{name}.tns.gz is not in the --data folder")
            continue
        for threads in setup.threads:
            # The first run fills the cache, so that the compiler is not counted.
            command = [sys.executable, __file__, path, *map(str, (threads, *ranks))]
            run = [json.loads(subprocess.check_output(command)) for _ in range(2)][-1]
            sizes = (f"{run[key] / 1e6:,.0f}" for key in ("peak", "two modes"))
            seconds = (ms(run[key]) for key in ("set-up", "iteration"))
            rows.append(
                [name, ", ".join(map(str, ranks)), threads, *seconds, f"{run['fit']:.6f}", *sizes]
            )
    report.table(
        "Large sparse tensors",
        "Each in a process of its own. Set-up is planning, sorting and the HOSVD, in milliseconds. "
        "Memory is the peak above that with the tensor read, beside a dense matrix of the two "
        "longest modes.",
        ["Tensor", "Ranks", "Threads", "Set-up", "Iteration", "Fit", "Peak, MB", "Two modes, MB"],
        rows,
    )


def run(setup: Setup, report: Report) -> None:
    _against_peers(setup, report)
    if sys.platform.startswith("linux"):
        _large_sparse(setup, report)
    else:
        report.skip("peak memory is measured on Linux only")


if __name__ == "__main__":
    threads, *ranks = map(int, sys.argv[2:])
    print(json.dumps(measure(sys.argv[1], threads, tuple(ranks))))
