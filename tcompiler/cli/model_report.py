"""A model as text."""

from typing import Any

import numpy as np

from tcompiler.algorithms.models.cp import CPModel
from tcompiler.cli.report import label_text, some_labels
from tcompiler.errors import counted
from tcompiler.io.problems import quoted
from tcompiler.native.memory import Array
from tcompiler.planner.reasons import format_seconds

_COMPONENTS_SHOWN, _LARGEST_SHOWN = 10, 3


def model_heading(model: Any) -> str:
    shape = f"{' x '.join(map(str, model.shape))} {model.dtype}"
    if isinstance(model, CPModel):
        return f"CP model of {shape}, rank {model.rank}"
    modes = f" in modes {', '.join(map(str, model.modes))}" * (len(model.modes) < model.ndim)
    return f"Tucker model of {shape}, core {' x '.join(map(str, model.core.shape))}{modes}"


def describe_model(name: str, model: Any) -> str:
    lines = [f"{name}: {model_heading(model)}"]
    figures = [f"{n} {v:.10g}" for n in ("fit", "loss") if (v := getattr(model, n)) is not None]
    if figures:
        lines.append(f"  {', '.join(figures)}{' (estimated)' * (not model.loss_is_exact)}")
    if model.stopped:
        lines.append(f"  {_describe_run(model.history)}; stopped: {model.stopped}")
    labels = [*(model.labels or {}).items()]
    lines += [f"  mode {n}, {quoted(mode)}: {some_labels(a)}" for n, (mode, a) in enumerate(labels)]
    if isinstance(model, CPModel):
        for r, weight in enumerate(model.weights[:_COMPONENTS_SHOWN]):
            modes = zip(model.factors, labels, strict=False)
            largest = [_largest(factor[:, r], names) for factor, (_, names) in modes]
            lines.append(f"  component {r}: " + "; ".join([f"weight {weight:.6g}", *largest]))
        if model.rank > _COMPONENTS_SHOWN:
            lines.append(f"  ... and {model.rank - _COMPONENTS_SHOWN:,} more")
    return "\n".join(lines)


def _describe_run(history: list[dict[str, Any]]) -> str:
    if not history:
        return "the start"
    steps = counted(len(history), "epoch" if "epoch" in history[0] else "iteration")
    seconds = sum(t for record in history if isinstance(t := record.get("seconds"), float))
    return f"{steps} in {format_seconds(seconds)}"


def _largest(column: Array, labels: Array) -> str:
    """The labels of the few largest entries, but not of those that hardly count."""
    sizes = np.abs(column)
    places = np.argsort(-sizes, kind="stable")[:_LARGEST_SHOWN]
    return ", ".join(label_text(labels[n]) for n in places if sizes[n] >= sizes[places[0]] / 10)
