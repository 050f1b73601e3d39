"""Time and peak memory as a tensor grows, each size in a process of its own."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import workloads
from timing import Report, Setup, ms, timed

import tcompiler as tc
from tcompiler.storage.tensor import copies_of

_SHAPE, _RANK = workloads.SYNTHETIC["nell"][0], 16
_ENTRIES = (5_000_000, 15_000_000, 50_000_000)
# Ten times the entries do not fit the same caches, so "linear" allows this much for each.
_LINEAR = 1.25


def _resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def measure(path: str) -> dict[str, float]:
    """Read a tensor, and run the MTTKRP of each mode until it has settled."""
    factors = workloads.factors(_SHAPE, _RANK)
    tc.mttkrp(tc.sparse([[0], [0], [0]], 1.0, _SHAPE), factors, 0)
    Path("/proc/self/clear_refs").write_text("5")
    idle, tensors = _resident("VmRSS"), []
    figures = {"read": timed(lambda: tensors.append(tc.read(path, shape=_SHAPE)))}
    (X,) = tensors

    def sweep() -> list[float]:
        return [(tc.mttkrp(X, factors, mode) * factors[mode]).sum() for mode in range(3)]

    figures |= {"first": timed(sweep), "second": timed(sweep)}
    figures["repeated"] = min(timed(sweep) for _ in range(4))
    assert max(sums := sweep()) - min(sums) < 1e-9 * max(sums)
    orders = {(layout.format.order, layout.format.tiling) for layout in copies_of(X).layouts()}
    return figures | {"entries": X.nnz, "orders": len(orders), "peak": _resident("VmHWM") - idle}


def run(setup: Setup, report: Report) -> None:
    if not sys.platform.startswith("linux"):
        report.skip("peak memory is measured on Linux only")
        return
    sizes = []
    for entries in _ENTRIES:
        with tempfile.TemporaryDirectory() as folder:
            tc.write(path := Path(folder, "tensor.tns"), workloads.skewed_tensor(_SHAPE, entries))
            # The first run fills the cache, so that the compiler's memory is not counted.
            runs = [
                json.loads(subprocess.check_output([sys.executable, __file__, path]))
                for _ in range(3)
            ]
            sizes.append({key: min(run[key] for run in runs[1:]) for key in runs[0]})
    stages = ("read", "first", "second", "repeated")
    shares = [size["peak"] / (20 * size["entries"] * size["orders"]) for size in sizes]
    rows = [
        [
            f"{size['entries']:,}",
            *(ms(size[stage]) for stage in stages),
            f"{size['peak'] / 1e6:,.0f}",
            size["orders"],
            f"{share:.2f}x",
        ]
        for size, share in zip(sizes, shares, strict=True)
    ]
    heads = [
        "Entries",
        "Read, ms",
        "First sweep",
        "Second",
        "Repeated",
        "Peak, MB",
        "Orders kept",
        "Peak an order, in COO sizes",
    ]
    note = (
        f"The shape and law of `nell`, rank {_RANK}, all cores. "
        "A sweep is the MTTKRP of each mode. "
        "The peak is resident memory above the idle process; COO is 20 bytes an entry."
    )
    report.table("Growth", note, heads, rows)
    report.at_most("Peak memory for each order kept, against COO", 2.5, shares)
    small, large = sizes[0], sizes[-1]
    growth = large["entries"] / small["entries"]
    for what, keys in (
        ("Time of a repeated sweep", stages[3:]),
        ("Time of all set-up", stages[:3]),
        ("Peak memory", ("peak",)),
    ):
        ratio = sum(large[key] for key in keys) / sum(small[key] for key in keys) / growth
        report.at_most(f"{what} for each entry, 50 against 5 million", _LINEAR, [ratio])


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
