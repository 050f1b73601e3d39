"""Whole processes, from starting Python to its exit, against one that only imports NumPy."""

import compileall
import functools
import itertools
import os
import shutil
import statistics
import subprocess
import sysconfig
import tempfile
import venv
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


def _installed(folder: Path) -> Path:
    """The Python of a new environment, with the package as a wheel would lay it out.

    An editable install's import hook would add to every process, and so flatter each ratio.
    """
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in (tc, backends, frontends):
        shutil.copytree(package.__path__[0], site.joinpath(*package.__name__.split(".")))
    compileall.compile_dir(site, quiet=1)
    (site / "dependencies.pth").write_text(str(Path(np.__file__).parents[1]))
    return folder / "bin" / "python"


def _write_operands(folder: Path) -> np.ndarray:
    """And the exported kernel. Gives the result that they should have."""
    rng = np.random.default_rng(0)
    i, j, k = coords = np.array([rng.integers(extent, size=_ENTRIES) for extent in _SHAPE])
    values, B, C = rng.random(_ENTRIES), *(rng.random((extent, _RANK)) for extent in _SHAPE[1:])
    for name, array in {"coords": coords, "values": values, "B": B, "C": C}.items():
        np.save(folder / name, array)
    plan = tc.compile(_SOURCE).plan(X=tc.sparse(coords, values, _SHAPE), B=B, C=C)
    plan.export(folder / "exported")
    np.add.at(expected := np.zeros((_SHAPE[0], _RANK)), i, values[:, None] * B[j] * C[k])
    return expected


def _first_result(kernel: str) -> list[str]:
    return ["-c", _FIRST_RESULT.format(shape=_SHAPE, kernel=kernel)]


def run(setup: Setup, report: Report) -> None:
    compiled = _first_result(f"compile({_SOURCE!r})")
    # Each has its arguments, its target, and whether it keeps its disk cache between runs.
    cases = {
        _BASELINE: (["-c", "import numpy"], None, False),
        "import tcompiler": (["-c", "import tcompiler"], 1.3, False),
        "tcompiler --help": (["-m", "tcompiler", "--help"], 1, False),
        "A loaded MTTKRP": (_first_result("load('exported')"), 2.5, False),
        "A cached MTTKRP": (compiled, 2.5, True),
        "A cold MTTKRP": (compiled, 12, False),
    }
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    with tempfile.TemporaryDirectory() as scratch:
        expected, result = _write_operands(folder := Path(scratch)), Path(scratch, "M.npy")
        python = _installed(folder / "environment")
        turns = range(setup.rounds * _TURNS_A_ROUND + 1)
        for turn, (name, (arguments, _, cached)) in itertools.product(turns, cases.items()):
            cache = folder / "cache" if cached else tempfile.mkdtemp(dir=folder)
            call = functools.partial(
                subprocess.run,
                [python, *arguments],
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
        "checked. A loaded or cold one starts from an empty disk cache. The package is laid out "
        "as a wheel installs it, with its bytecode."
    )
    report.table("Start-up", note, ["Process", "Best, ms", "Median, ms", "Against NumPy"], rows)
