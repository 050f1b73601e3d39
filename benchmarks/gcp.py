"""Generalized CP against pygenten: samples a second, and time to the same loss.

pygenten reads its thread count once, so it runs this file as a script, in a process of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import workloads
from timing import Report, Setup, ms, times

import tcompiler as tc

RANK, STEPS, EPOCHS = 16, 30, 10
# Its rate is absolute, so it is tried at these multiples of the start's mean entry.
_RATES = (0.1, 0.5, 2.5)
_JUDGED = 100_000


class Length(NamedTuple):
    batch: int
    steps: int
    epochs: int


_LARGE = Length(100_000, 10, 3)


class Run(NamedTuple):
    """`useful` is the time to the end of the last epoch that lowered the loss."""

    epochs: list[float]
    useful: float
    loss: float
    setup: float


def poisson_loss(X: tc.SparseTensor, weights: np.ndarray, factors: list[np.ndarray]) -> float:
    """Exact, and the same function for every contender's model."""
    cell = ",".join(f"i{n}" for n in range(X.ndim))
    product = " * ".join(f"A{n}[i{n},r]" for n in range(X.ndim))
    source = f"total = sum[{cell}](X[{cell}] * log(sum[r](w[r] * {product}) + 1e-10))"
    logs = tc.evaluate(source, {f"A{n}": f for n, f in enumerate(factors)}, X=X, w=weights)
    return float(weights @ np.prod([factor.sum(0) for factor in factors], 0) - logs)


def _ours(X: tc.SparseTensor, threads: int, length: Length, **options: object) -> Run:
    began = time.perf_counter()
    model = tc.gcp(
        X,
        RANK,
        batch_size=length.batch,
        epoch_iters=length.steps,
        max_epochs=length.epochs,
        max_fails=length.epochs,
        polish=False,
        seed=1,
        progress=False,
        target=tc.CPU(threads),
        **{"sampling": "semi-stratified"} | options,
    )
    taken, seconds = time.perf_counter() - began, [record["seconds"] for record in model.history]
    if length.epochs == EPOCHS:
        loss = poisson_loss(X, model.weights, model.factors)
        np.testing.assert_allclose(model.loss, loss, rtol=1e-8)
    return Run(seconds, sum(seconds), model.loss, taken - sum(seconds))


def _usual(X: tc.SparseTensor, epochs: int = EPOCHS) -> Length:
    """With our default batch."""
    return Length(max(sum(X.shape), 2000), STEPS, epochs)


def _time_to(loss: float, X: tc.SparseTensor, threads: int, start: list[np.ndarray]) -> Run | None:
    """The shortest run that ends at or below `loss`."""
    _ours(X, threads, _usual(X, 1), init=start, sampling=None)
    runs = (
        _ours(X, threads, _usual(X, n), init=start, sampling=None) for n in (1, 2, 3, 4, 6, 9, 14)
    )
    return next((run for run in runs if run.loss <= loss), None)


def _genten(path: Path, threads: int, jobs: list[tuple[float, Length]]) -> list[Run]:
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "OMP_PROC_BIND": "false"}
    command = [sys.executable, __file__, path, json.dumps(jobs)]
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return [Run(*fields) for fields in json.loads(path.with_suffix(".json").read_text())]


def _genten_run(stored: np.lib.npyio.NpzFile, rate: float, length: Length) -> Run:
    import pygenten

    shape, coords, values = tuple(stored["shape"].tolist()), stored["coords"], stored["values"]
    start = [stored[f"arr_{mode}"] for mode in range(len(shape))]
    began = time.perf_counter()
    model, _, history = pygenten.gcp_sgd(
        pygenten.Sptensor(shape, coords.T.astype(np.int64, order="C"), values),
        init=pygenten.Ktensor(np.ones(RANK), start),
        rank=RANK,
        loss_function_type="poisson",
        sampling_type=pygenten.SemiStratified,
        fuse=True,
        num_samples_nonzeros_grad=length.batch // 2,
        num_samples_zeros_grad=length.batch // 2,
        num_samples_nonzeros_value=_JUDGED,
        num_samples_zeros_value=_JUDGED,
        epoch_iters=length.steps,
        maxiters=length.epochs,
        max_fails=length.epochs,
        rate=rate,
        printitn=0,
        gcp_seed=1,
    )
    taken = time.perf_counter() - began
    entries = [history.getEntry(n) for n in range(length.epochs + 1)]
    seconds = np.diff([entry.cum_time for entry in entries]).tolist()
    useful = sum(seconds[: max(int(np.nanargmin([entry.residual for entry in entries])), 1)])
    factors = [np.array(model[mode]) for mode in range(len(shape))]
    loss = poisson_loss(tc.sparse(coords, values, shape), np.array(model.weights), factors)
    return Run(seconds, useful, loss, taken - sum(seconds))


def _peer_runs(
    X: tc.SparseTensor, start: list[np.ndarray], setup: Setup
) -> dict[int, list[tuple[Run, Run]]]:
    """By threads, on so many and on fewer: a run of large batches, and one at its best rate."""
    runs: list[tuple[Run, Run]] = []
    rates = [rate * float(np.concatenate(start).mean()) for rate in _RATES]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tensor.npz")
        np.savez(path, *start, coords=X.coords, values=X.values, shape=X.shape)
        for threads in setup.threads:
            jobs = [(rates[0], _LARGE), *((rate, _usual(X)) for rate in rates)]
            large, *usual = _genten(path, threads, jobs)
            best, rate = min(zip(usual, rates, strict=True), key=lambda pair: pair[0].loss)
            runs, rates = [*runs, (large, best)], [rate]
    return {threads: runs[: n + 1] for n, threads in enumerate(setup.threads)}


def _start(X: tc.SparseTensor) -> list[np.ndarray]:
    """Our random start, with columns of equal length in all modes, as pygenten keeps them."""
    model = tc.gcp(X, RANK, starts=1, max_epochs=0, seed=1)
    return [factor * model.weights ** (1 / X.ndim) for factor in model.factors]


def run(setup: Setup, report: Report) -> None:
    if not report.installed("pygenten"):
        return
    speeds, races = [], []
    figures = ("samples a second", "samples a second at the default batch", "time to its loss")
    ratios = {(what, n): [] for what in figures for n in setup.threads}
    # Samples do not follow fibres, so that tensor would repeat its twin.
    for name in (name for name in setup.tensors if name != "nell-fibres"):
        X = workloads.load(setup.data, name)
        start = _start(X)
        first = poisson_loss(X, np.ones(RANK), start)
        for threads, peers in _peer_runs(X, start, setup).items():
            for n, length in enumerate((_LARGE, _usual(X))):
                ours = _ours(X, threads, length, init=start)
                stratified = _ours(X, threads, length._replace(epochs=2), sampling="stratified")
                epoch, theirs = min(ours.epochs), min(min(peer[n].epochs) for peer in peers)
                ratios[figures[n], threads].append(theirs / epoch)
                millions = length.batch * length.steps / 1e6
                shown = (ms(time / millions) for time in (epoch, min(stratified.epochs), theirs))
                case = [name, threads, f"{length.batch:,}"]
                speeds.append([*case, *shown, times(theirs / epoch), ms(ours.setup)])

            peer = min((usual for _, usual in peers), key=lambda run: run.useful)
            reached = _time_to(peer.loss, X, threads, start)
            seconds = reached.useful if reached else None
            # A loss that is never reached counts as far slower.
            ratio = peer.useful / seconds if seconds else 0.01
            ratios["time to its loss", threads].append(ratio)
            default = _ours(X, threads, _usual(X), init=start, sampling=None)
            losses = (f"{loss:.5g}" for loss in (first, peer.loss, ours.loss, default.loss))
            races.append([name, threads, *losses, ms(seconds), ms(peer.useful), times(ratio)])
    report.table(
        "A million samples",
        "Milliseconds for a million semi-stratified samples in the best epoch of Adam, with its "
        f"loss estimate; Poisson, rank {RANK}. An epoch is {_LARGE.steps} large batches, or "
        f"{STEPS} of our default size. pygenten is fused, and on two threads has the better of its "
        "times. Set-up is the rest of our call: checks, the start, and the exact loss and fit.",
        [
            *("Tensor", "Threads", "Batch", "Ours", "Stratified", "pygenten"),
            *("Against pygenten", "Our set-up"),
        ],
        speeds,
    )
    report.table(
        "Time to the same loss",
        f"Both begin at our random start, with our default batch. pygenten runs {EPOCHS} epochs of "
        f"{STEPS} steps at the best of {len(_RATES)} rates, and is timed to the end of the last "
        "that lowered its estimate. At the default rate and sampling, which draws only nonzeros, "
        "we run until an epoch ends at or below its loss. Our two losses are after as many epochs "
        "as it has. Losses are exact, by one function. Neither time includes set-up.",
        [
            *("Tensor", "Threads", "Loss at the start", "pygenten's", "Ours, semi-stratified"),
            *("Ours, by default", "Ours to reach it, ms", "pygenten, ms", "Against pygenten"),
        ],
        races,
    )
    for (what, threads), found in ratios.items():
        report.at_least(f"GCP, {what}, {threads} thread{'s' * (threads > 1)}", 3, found)


if __name__ == "__main__":
    file = Path(sys.argv[1])
    results = [_genten_run(np.load(file), rate, Length(*n)) for rate, n in json.loads(sys.argv[2])]
    file.with_suffix(".json").write_text(json.dumps(results))
