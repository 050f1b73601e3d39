"""Figures of a model's factors."""

import contextlib
import os
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from tcompiler.arguments import checked_count
from tcompiler.errors import InvalidValue, counted
from tcompiler.io.problems import PathName, file_name, naming
from tcompiler.io.replacing import replacing, try_folder
from tcompiler.libraries import imported
from tcompiler.native.memory import Array

_DEFAULT_COMPONENTS, _MOST_COMPONENTS = 10, 100
_MOST_BARS, _MOST_SLANTED, _LARGEST_SHOWN, _LABEL_CHARACTERS = 24, 16, 12, 14
_PANEL_INCHES = (3.6, 1.3)
_SUFFIXES = (".png", ".pdf", ".svg", ".jpg", ".jpeg", ".eps")
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([ T]\d\d:\d\d(:\d\d(\.\d{1,6})?)?)?)?")


def check_plottable(path: PathName) -> None:
    """Refuse now what `plot` would refuse later about this path."""
    name = file_name(path)
    imported("matplotlib", "a plot")
    if not name.lower().endswith(_SUFFIXES):
        raise InvalidValue(f"{name}: a plot is written to one of {', '.join(_SUFFIXES)}")
    try_folder(name)


def plot(
    factors: dict[int, Array],
    weights: Array | None,
    labels: dict[str, Array] | None,
    components: Any,
    path: PathName | None,
) -> Any:
    rank = max(factor.shape[1] for factor in factors.values())
    chosen, modes = _chosen(components, rank), list((labels or {}).items())
    if path is None:
        new_figure = imported("matplotlib.pyplot", "a plot").figure
    else:
        check_plottable(path)
        new_figure = imported("matplotlib.figure", "a plot").Figure
    width, height = _PANEL_INCHES
    size = (width * len(factors), height * len(chosen) + 0.6)
    figure = new_figure(figsize=size, layout="constrained")
    grid = figure.subplots(len(chosen), len(factors), squeeze=False)
    for panels, (mode, factor) in zip(grid.T, factors.items(), strict=True):
        name, ticks = modes[mode] if modes else (f"mode {mode}", np.arange(len(factor)))
        ticks = _as_dates(ticks) if len(ticks) > _MOST_BARS else ticks
        for panel, component in zip(panels, chosen, strict=True):
            if component < factor.shape[1]:
                _draw(panel, factor[:, component], ticks, f"C{component % 10}")
            else:
                panel.set_axis_off()
        if not _is_ordered(ticks) and len(ticks) > _MOST_BARS:
            name += f" (the largest {_LARGEST_SHOWN} of {len(ticks):,})"
        panels[0].set_title(name, fontsize="medium", parse_math=False)
    for panel, component in zip(grid[:, 0], chosen, strict=True):
        weight = "" if weights is None else f"\nweight {weights[component]:.3g}"
        panel.set_ylabel(f"component {component}{weight}", fontsize="small")
    if len(chosen) < rank:
        figure.suptitle(f"{len(chosen)} of {counted(rank, 'component')}", fontsize="medium")
    if path is not None:
        with naming(name := file_name(path), "write"), replacing(name) as file:
            figure.savefig(file, format=os.path.splitext(name)[1][1:].lower() or None, dpi=120)
    return figure


def _chosen(components: Any, rank: int) -> list[int]:
    if isinstance(components, Iterable):
        chosen = [checked_count(component, "a component", 0) for component in components]
    else:
        count = _DEFAULT_COMPONENTS if components is None else components
        chosen = list(range(min(checked_count(count, "components"), rank)))
    if not 1 <= len(chosen) <= _MOST_COMPONENTS:
        raise InvalidValue(f"a plot shows 1 to {_MOST_COMPONENTS} components, not {len(chosen)}")
    if max(chosen) >= rank:
        raise InvalidValue(f"there is no component {max(chosen)}: the model has {rank}, from 0")
    return chosen


def _as_dates(ticks: Array) -> Array:
    """A table's dates are text. Labels that are all year-first dates become dates."""
    texts = ticks.tolist()
    if all(isinstance(text, str) and _ISO_DATE.fullmatch(text) for text in texts):
        with contextlib.suppress(ValueError):
            dates = np.array(texts, "datetime64")
            # matplotlib pads the axis, and knows only the years 1 to 9999.
            if min(texts) >= "1000" and max(texts) < "3000":
                return dates
    return ticks


def _is_ordered(ticks: Array) -> bool:
    return ticks.dtype.kind in "iufM"


def _draw(panel: Any, values: Array, ticks: Array, colour: str) -> None:
    """A curve over many numbers or dates; otherwise a bar a label, or for the largest few."""
    panel.axhline(0, color="silver", linewidth=0.6)
    panel.spines[["top", "right"]].set_visible(False)
    panel.tick_params(labelsize="x-small")
    for axis in (panel.xaxis, panel.yaxis):
        axis.get_offset_text().set_fontsize("x-small")
    if len(values) > _MOST_BARS and _is_ordered(ticks):
        order = np.argsort(ticks, kind="stable")
        panel.plot(ticks[order], values[order], color=colour, linewidth=1)
        if ticks.dtype.kind == "M":
            dates = imported("matplotlib.dates", "a plot")
            panel.xaxis.set_major_formatter(
                dates.ConciseDateFormatter(panel.xaxis.get_major_locator())
            )
        return
    shown = np.arange(len(values))
    if len(values) > _MOST_BARS:
        shown = np.argsort(-np.abs(values), kind="stable")[:_LARGEST_SHOWN]
    texts = [_shortened(str(tick)) for tick in ticks[shown]]
    panel.bar(range(len(shown)), values[shown], color=colour)
    crowded = len(texts) * (max(map(len, texts)) + 1) > 50
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    if len(texts) > _MOST_SLANTED and crowded:
        slant = {"rotation": 90}
    panel.set_xticks(range(len(shown)), texts, parse_math=False, **slant)


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _LABEL_CHARACTERS else text[: _LABEL_CHARACTERS - 1] + "…"
