"""The README's chart, drawn from the pages of results."""

import re
import sys
from pathlib import Path

# For each bar: its page, the row of that page's summary, the work and the peer.
_BARS = (
    ("mttkrp", "MTTKRP against the CSF baseline", "Sparse MTTKRP", "SPLATT's loop nest"),
    ("cp", "Sparse CP-ALS against pygenten, 1 thread", "Sparse CP-ALS*", "GenTen"),
    ("gcp", "GCP, samples a second at the default batch, 1 thread", "GCP steps*", "GenTen"),
    ("dense-cp", "Dense CP-ALS", "Dense CP-ALS", "pyttb, TensorLy, GenTen"),
    ("tucker", "HOOI against the best peer, 1 thread", "Tucker*", "pyttb, TensorLy"),
    ("products", "TTM against", "Sparse TTM", "SciPy, MKL, PyTorch"),
    ("products", "SpMV against", "SpMV", "SciPy, MKL, PyTorch"),
    ("matrices", "SpGEMM against the best peer", "SpGEMM", "SciPy, MKL"),
    ("tccg", "TCCG against the best peer", "Dense contractions", "NumPy, TBLIS, PyTorch"),
    ("moments", "The fourth moment against the packed", "Fourth moment", "packed syrk"),
)


def _figures(page: Path, row: str) -> tuple[float, float]:
    """The geometric mean and the worst case."""
    line = next(line for line in page.read_text().splitlines() if line.startswith(f"| {row}"))
    mean, worst = (float(re.findall(r"[\d.]+", cell)[0]) for cell in line.split("|")[3:5])
    return mean, worst


def draw(folder: Path) -> None:
    """Write `peers.png`, if the folder has every page that it needs."""
    from matplotlib.figure import Figure

    if not all((folder / f"{page}.md").exists() for page, *_ in _BARS):
        return
    means, worst = zip(*(_figures(folder / f"{p}.md", row) for p, row, *_ in _BARS), strict=True)
    figure = Figure(figsize=(8, 3.3), dpi=110, layout="constrained")
    axes, places = figure.subplots(), range(len(_BARS))
    bars = axes.barh(places, means, 0.7, color="#7fb2dc", label="Geometric mean")
    axes.bar_label(bars, [f"{mean:.1f}x" for mean in means], padding=3)
    axes.plot(worst, places, "k|", markersize=11, markeredgewidth=2, label="Worst case")
    axes.axvline(1, color="grey", linestyle=":")
    axes.set_yticks(places, [f"{work}, against {peer}" for *_, work, peer in _BARS], fontsize=9)
    axes.set(xlabel="Times as fast as the best peer (* one thread)", xlim=(0, 1.12 * max(means)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(folder / "peers.png")


if __name__ == "__main__":
    draw(Path(sys.argv[1]))
