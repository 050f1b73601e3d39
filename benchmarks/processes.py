"""Whole processes, from starting Python to its exit, against one that only imports NumPy."""

import compileall
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import Report, Setup, ms, timed, times

import tcompiler as tc
from tcompiler import backends, frontends

_SOURCE = "M[i,r] = X[i,j,k] * B[j,r] * C[k,r]"
_SHAPE, _ENTRIES, _RANK = (300, 200, 100), 20_000, 16
_TURNS_A_ROUND = 5
_BASELINE = 'python -c "import numpy"'
_FIRST_RESULT = """
import numpy as np, tcompiler as tc
X = tc.sparse(np.load("coords.npy"), np.load("values.npy"), {shape})
np.save("M.npy", tc.{kernel}(X=X, B=np.load("B.npy"), C=np.load("C.npy")))
"""


def _write_operands(folder: Path) -> np.ndarray:
    """Gives the result that they should have."""
    rng = np.random.default_rng(0)
    i, j, k = coords = np.array([rng.integers(extent, size=_ENTRIES) for extent in _SHAPE])
    values, B, C = rng.random(_ENTRIES), *(rng.random((extent, _RANK)) for extent in _SHAPE[1:])
    for name, array in {"coords": coords, "values": values, "B": B, "C": C}.items():
        np.save(folder / name, array)
    np.add.at(expected := np.zeros((_SHAPE[0], _RANK)), i, values[:, None] * B[j] * C[k])
    return expected


def _first_result(kernel: str) -> list[str]:
    return [sys.executable, "-c", _FIRST_RESULT.format(shape=_SHAPE, kernel=kernel)]


def run(setup: Setup, report: Report) -> None:
    # An installer does this, and a checkout may not have.
    for package in (tc, backends, frontends):
        compileall.compile_dir(package.__path__[0], quiet=1)
    script = Path(sys.executable).with_name("tcompiler")
    compiled = _first_result(f"compile({_SOURCE!r})")
    # Each has its command, its target, and whether it keeps its disk cache between runs.
    cases = {
        _BASELINE: ([sys.executable, "-c", "import numpy"], None, False),
        "import tcompiler": ([sys.executable, "-c", "import tcompiler"], 1.3, False),
        "tcompiler --help": ([script, "--help"], 1, False),
        "A cached MTTKRP": (compiled, 2.5, True),
        "A cold MTTKRP": (compiled, 12, False),
    }
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    with tempfile.TemporaryDirectory() as scratch:
        expected, result = _write_operands(folder := Path(scratch)), Path(scratch, "M.npy")
        turns = range(setup.rounds * _TURNS_A_ROUND + 1)
        for turn, (name, (command, _, cached)) in itertools.product(turns, cases.items()):
            cache = folder / "cache" if cached else tempfile.mkdtemp(dir=folder)
            call = functools.partial(
                subprocess.run,
                command,
                cwd=folder,
                env=os.environ | {"TCOMPILER_CACHE_DIR": str(cache)},
                check=True,
                stdout=subprocess.DEVNULL,
            )
            taken = timed(call)
            # The first turn fills the caches.
            seconds[name] += [taken] * bool(turn)
            if "MTTKRP" in name:
                np.testing.assert_allclose(np.load(result), expected, rtol=1e-12)
                result.unlink()
    rows = []
    for name, (_, target, _) in cases.items():
        ratio = statistics.median(np.divide(seconds[name], seconds[_BASELINE]))
        rows.append(
            [name, ms(min(seconds[name])), ms(statistics.median(seconds[name])), times(ratio)]
        )
        if target:
            report.at_most(name, target, [ratio])
    note = (
        f"The processes take {len(turns) - 1} turns, and the ratio is the median of the turns' "
        f"ratios. An MTTKRP process loads {_ENTRIES:,} unsorted entries and two factors of rank "
        f"{_RANK}, builds the sparse tensor, calls the kernel once and saves the result, which is "
        "checked. A cold one starts from an empty disk cache. Bytecode is compiled beforehand."
    )
    report.table("Start-up", note, ["Process", "Best, ms", "Median, ms", "Against NumPy"], rows)
