"""Generalized CP on two ranks: speed against one, where the time goes, and time to a loss."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import workloads
from launch import has_mpi, on_ranks
from timing import Report, Setup, ms, times

import tcompiler as tc

RANK, METHODS = 16, ("adam", "local-sgd", "elastic")
_SCALED, _FITTED = ("nell", "babynames", "flights-5d"), ("flights-3d", "flights-5d", "codex-m")
_LARGE_BATCH, _EPOCH_SAMPLES = 256_000, 4_096_000
_PHASES = {
    "Gradient": ("sampling_seconds", "gradient_seconds"),
    "Communication": ("communication_seconds",),
    "Update": ("update_seconds",),
}
_NEAR = 0.01


class Case(NamedTuple):
    method: str
    batch: int | None = 64_000
    period: int | None = None
    rank: int = RANK


_STUDIES = {
    "batch": ("Batch size", METHODS, (4_000, 16_000, 64_000, 256_000)),
    "period": ("Period", METHODS[1:], (1, 4, 16, 64)),
    "rank": ("Rank", METHODS, (8, 16, 32, 64)),
}


def _best_epochs(
    target: tc.MPI, setup: Setup, cases: dict[str, list[Case]]
) -> dict[tuple[str, Case], dict[str, Any]]:
    """The record of the quickest epoch, by tensor and case."""
    found = {}
    for name, wanted in cases.items():
        X = target.scatter(workloads.load(setup.data, name) if target.rank == 0 else None)
        for case in dict.fromkeys(wanted):
            batch = case.batch or max(sum(X.shape), 2000)
            options = {"method": case.method, "period": case.period, "batch_size": batch}
            options |= {"epoch_iters": _EPOCH_SAMPLES // batch, "max_epochs": 3, "seed": 1}
            history = tc.gcp(X, case.rank, progress=False, target=target, **options).history
            found[name, case] = min(history, key=lambda record: record["seconds"])
    return found


def _scaling(names: Sequence[str], one: dict, two: dict, report: Report) -> None:
    rows, ratios = [], {_LARGE_BATCH: [], None: []}
    for name in names:
        for batch, found in ratios.items():
            alone = one[name, Case("adam", batch)]["seconds"]
            gains = [alone / two[name, Case(method, batch)]["seconds"] for method in METHODS]
            found.append(gains[METHODS.index("local-sgd")])
            rows.append([name, f"{batch:,}" if batch else "Default", ms(alone), *map(times, gains)])
    report.table(
        "Two ranks against one",
        f"The best of three epochs of about {_EPOCH_SAMPLES:,} samples, with its loss estimate. "
        f"Poisson, rank {RANK}, one thread a rank, and each method's default period.",
        ["Tensor", "Batch", "One rank, ms", *METHODS],
        rows,
    )
    report.at_least(f"Local SGD, two ranks, batches of {_LARGE_BATCH:,}", 1.6, ratios[_LARGE_BATCH])
    report.at_least("Local SGD, two ranks, the default batch", 1.6, ratios[None])


def _study(field: str, name: str, epochs: dict, report: Report) -> None:
    title, methods, values = _STUDIES[field]
    note = (
        f"The phases of an epoch of {_EPOCH_SAMPLES:,} samples of {name}, on two ranks. What does "
        f"not vary is a batch of {Case('').batch:,}, the default period, and rank {RANK}. "
        "The gradient includes sampling, and communication includes waiting."
    )
    panels = report.plot(f"mpi-gcp-{field}", title, note, panels=len(methods))
    for axes, method in zip(panels, methods, strict=True):
        records = [epochs[name, Case(method, **{field: value})] for value in values]
        below = np.zeros(len(values))
        for phase, keys in _PHASES.items():
            heights = [1e3 * sum(record[key] for key in keys) for record in records]
            axes.bar([f"{value:,}" for value in values], heights, bottom=below, label=phase)
            below += heights
        axes.set(title=method, xlabel=title)
    top = 1.05 * max(axes.get_ylim()[1] for axes in panels)
    for axes in panels:
        axes.set_ylim(0, top)
    panels[0].set_ylabel("Milliseconds an epoch")
    panels[0].figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3
    )


def _descents(
    target: tc.MPI, setup: Setup, names: Sequence[str], methods: Sequence[str]
) -> dict[tuple[str, str], tuple[np.ndarray, np.ndarray, int]]:
    """The time and the loss after each epoch, at default settings; and the epochs that sample."""
    found = {}
    for name in names:
        X = target.scatter(workloads.load(setup.data, name) if target.rank == 0 else None)
        for method in methods:
            options = {"method": method, "seed": 0, "progress": False, "target": target}
            tc.gcp(X, RANK, **options, max_epochs=1, epoch_iters=1)
            model = tc.gcp(X, RANK, **options)
            seconds, losses = np.transpose([(r["seconds"], r["loss"]) for r in model.history])
            sampled = sum(record["samples"] > 0 for record in model.history)
            found[name, method] = seconds.cumsum(), losses + (model.loss - losses[-1]), sampled
    return found


def _convergence(setup: Setup, report: Report) -> None:
    names = [name for name in _FITTED if workloads.real_path(setup.data, name).exists()]
    if not names:
        report.skip(f"none of {', '.join(_FITTED)} is in the --data folder")
        return
    one = on_ranks(1, _descents, setup, names, ["adam"])[0]
    two = on_ranks(2, _descents, setup, names, METHODS)[0]
    note = (
        f"Poisson, rank {RANK}, from the same random starts, with every setting at its default. "
        f"The goal is within {_NEAR:.0%} of the loss at which Adam ends on one rank. Final losses "
        "are exact; earlier ones are the run's estimates, shifted to end there."
    )
    rows, excesses = [], []
    panels = report.plot("mpi-gcp-losses", "Loss against time", note, panels=len(names))
    for name, axes in zip(names, panels, strict=True):
        serial = one[name, "adam"][1][-1]
        goal = serial + _NEAR * abs(serial)
        runs = {"adam, one rank": one[name, "adam"]} | {m: two[name, m] for m in METHODS}
        for label, (seconds, losses, sampled) in runs.items():
            reached, excess = seconds[losses <= goal], (losses - serial) / abs(serial)
            shown = ms(reached[0] if len(reached) else None), ms(seconds[-1])
            rows.append([name, label, *shown, f"{losses[-1]:.6g}", f"{excess[-1]:+.2%}"])
            rows[-1].append(f"{losses[sampled - 1]:.6g}")
            excesses += [1 + excess[-1]] * (label in METHODS)
            axes.plot(seconds, 100 * excess, label=label)
        axes.axhline(100 * _NEAR, color="grey", linestyle=":")
        axes.set(title=name, xlabel="Seconds")
    panels[0].set_ylabel("% above serial Adam's loss")
    panels[-1].legend()
    report.table(
        "Time to the same loss",
        "The same runs. Times are of epochs alone.",
        [
            *("Tensor", "Method", "To the goal, ms", "To the end, ms"),
            *("Loss", "Against serial Adam", "Loss before the polish"),
        ],
        rows,
    )
    report.at_most("The loss on two ranks, against serial Adam's", 1 + _NEAR, excesses)


def run(setup: Setup, report: Report) -> None:
    if not has_mpi(report):
        return
    names = [name for name in _SCALED if name in setup.tensors] or [*setup.tensors[:1]]
    batches = (_LARGE_BATCH, None)
    cases = {name: [Case(m, batch) for m in METHODS for batch in batches] for name in names}
    for field, (_, methods, values) in _STUDIES.items():
        cases[names[0]] += [Case(m, **{field: value}) for m in methods for value in values]
    alone = {name: [Case("adam", batch) for batch in batches] for name in names}
    one, two = (on_ranks(n, _best_epochs, setup, c)[0] for n, c in ((1, alone), (2, cases)))
    _scaling(names, one, two, report)
    for field in _STUDIES:
        _study(field, names[0], two, report)
    _convergence(setup, report)
