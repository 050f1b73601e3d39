"""A run as a timeline and as a heat map."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.backends.wse.emulator.machine.clock import MOST_SLICES, Slice
from tcompiler.backends.wse.emulator.machine.records import MAIN
from tcompiler.backends.wse.emulator.report import LINKS, Report
from tcompiler.libraries import imported

_HOST = 1
_LANES = MAIN + 2


def timeline(report: Report, slices: Sequence[Slice]) -> dict[str, Any]:
    """The Trace Event format, with a process for each PE and a microsecond for each cycle."""
    width = report.memory.shape[1]
    events = [_name("process_name", _HOST, _HOST, "host")]
    for command, start, end in report.commands:
        events.append(_span(_HOST, _HOST, command, start, end, {}))
    for pe in sorted({each.pe for each in slices}):
        process = _thread(pe, MAIN)
        events.append(_name("process_name", process, process, f"PE ({pe % width}, {pe // width})"))
    for pe, lane in sorted({(each.pe, each.lane) for each in slices}):
        name = "tasks" if lane == MAIN else f"microthread {lane}"
        events.append(_name("thread_name", _thread(pe, MAIN), _thread(pe, lane), name))
    # A slice must come before those that it holds.
    for pe, lane, name, site, start, end in sorted(slices, key=lambda s: (s.start, -s.end)):
        details = {"source": str(site)} if site else {}
        events.append(_span(_thread(pe, MAIN), _thread(pe, lane), name, start, end, details))
    facts = {"unit": "1 us stands for 1 cycle", "truncated": len(slices) >= MOST_SLICES}
    return {"traceEvents": events, "otherData": facts}


def _thread(pe: int, lane: int) -> int:
    return (pe + 1) * _LANES + (lane + 1) % (MAIN + 1)


def _name(kind: str, process: int, thread: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": kind, "pid": process, "tid": thread, "args": {"name": name}}


def _span(
    process: int, thread: int, name: str, start: int, end: int, details: dict[str, str]
) -> dict[str, Any]:
    when = {"ts": start, "dur": end - start}
    return {"ph": "X", "name": name, "pid": process, "tid": thread, **when, "args": details}


def heat_map(report: Report) -> Any:
    """A matplotlib figure of the mesh: each PE's work, its traffic and its memory."""
    figures = imported("matplotlib.figure", "a heat map")
    panels = {
        "Cycles in tasks": report.busy,
        "Elements of fabric operations": report.steps,
        "Wavelets to neighbours": np.sum([report.links[link] for link in LINKS[:4]], axis=0),
        "Bytes of memory": report.memory,
    }
    height, width = report.memory.shape
    is_strip = width >= 4 * height
    figure = figures.Figure(figsize=(10, 7 if is_strip else 8), layout="constrained")
    figure.suptitle(str(report).splitlines()[0])
    grid = figure.subplots(*((4, 1) if is_strip else (2, 2)))
    for axes, (title, values) in zip(grid.flat, panels.items(), strict=True):
        most = max(int(values.max()), 1)
        drawn = axes.imshow(values, aspect="auto", interpolation="nearest", vmin=0, vmax=most)
        axes.set(title=title, xlabel="x", ylabel="y")
        axes.locator_params(integer=True, min_n_ticks=1)
        figure.colorbar(drawn, ax=axes)
    return figure
