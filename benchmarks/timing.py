"""Timing contenders against each other, and tables of the results."""

import importlib.util
import math
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

K = TypeVar("K")

# Long enough for one contender's threads to stop spinning before the next starts.
_SETTLE_SECONDS = 0.012
_BURST_SECONDS = 0.02


@dataclass(frozen=True)
class Setup:
    data: Path
    tensors: Sequence[str]
    threads: Sequence[int]
    rounds: int
    ranks: Sequence[int] = (16, 32)


def race(contenders: Mapping[K, Callable[[], object]], rounds: int) -> dict[K, float]:
    """Each contender's best time. They take turns, with a burst of at least two calls a turn."""
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            calls, burst_start = 0, time.perf_counter()
            while calls < 2 or time.perf_counter() - burst_start < _BURST_SECONDS:
                best[name] = min(best[name], timed(call))
                calls += 1
    return best


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    del result
    return seconds


def geometric_mean(values: Iterable[float]) -> float:
    logs = [math.log(value) for value in values]
    return math.exp(sum(logs) / len(logs))


def ms(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:,.0f}"


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


@dataclass
class Report:
    """Markdown tables, and a line for each target with what was measured."""

    sections: list[str] = field(default_factory=list)
    targets: list[tuple[str, ...]] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    # Matplotlib figures, by the name of the file that each has beside the page.
    figures: dict[str, Any] = field(default_factory=dict)

    def peer(self, module: str) -> ModuleType | None:
        try:
            return importlib.import_module(module)
        except ImportError as error:
            self.skip(f"{module} is not usable ({error})")
            return None

    def installed(self, module: str) -> bool:
        """For a peer that must be imported in a process of its own."""
        if not (found := importlib.util.find_spec(module) is not None):
            self.skip(f"{module} is not installed")
        return found

    def skip(self, why: str) -> None:
        if why not in self.skipped:
            self.skipped.append(why)
            print(f"SKIPPED: {why}", file=sys.stderr)

    def table(
        self, title: str, note: str, heads: Sequence[str], rows: Sequence[Sequence[object]]
    ) -> None:
        self.sections.append(f"## {title}\n\n{note}\n\n{_markdown(heads, rows)}")
        print(self.sections[-1], file=sys.stderr, flush=True)

    def plot(self, name: str, title: str, note: str, panels: int = 1) -> list[Any]:
        """Axes side by side, to draw on. They are saved as `name`.png, and shown on the page."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(max(3.6 * panels, 6), 3.4), dpi=100, layout="constrained")
        self.figures[f"{name}.png"] = figure
        self.sections.append(f"## {title}\n\n{note}\n\n![{title}]({name}.png)")
        return [*figure.subplots(1, panels, squeeze=False)[0]]

    def at_least(
        self, what: str, wanted: float, cases: Sequence[float], *, every: bool = False
    ) -> None:
        """A target for the geometric mean, or with `every`, for the worst case."""
        self._target(what, f"at least {wanted}x", cases, min, lambda ratio: ratio >= wanted, every)

    def at_most(self, what: str, wanted: float, cases: Sequence[float]) -> None:
        self._target(what, f"at most {wanted}x", cases, max, lambda ratio: ratio <= wanted)

    def _target(
        self,
        what: str,
        wanted: str,
        cases: Sequence[float],
        worst: Callable[..., float],
        meets: Callable[[float], bool],
        every: bool = False,
    ) -> None:
        if cases:
            shown = [times(figure) for figure in (geometric_mean(cases), worst(cases))]
            if not meets(worst(cases) if every else geometric_mean(cases)):
                shown[every] = f"**{shown[every]}, missed**"
            met = f"{sum(map(meets, cases))} of {len(cases)}"
            self.targets.append((what, wanted, *shown, met))
            print(*self.targets[-1], file=sys.stderr, flush=True)

    def text(self, suite: str, machine: str) -> str:
        summary = _markdown(
            ["What", "Target", "Geometric mean", "Worst case", "Cases that meet it"], self.targets
        )
        skipped = [f"Skipped: {why}." for why in self.skipped]
        head = [f"# Results: {suite}", machine, *[summary] * bool(self.targets)]
        return "\n\n".join([*head, *skipped, *self.sections]) + "\n"


def _markdown(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
