"""What comes before a repeated call: reading, the first call, sorting and compiling."""

import functools
import gzip
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import workloads
from timing import Report, Setup, ms, race, timed, times

import tcompiler as tc


def run_reading(setup: Setup, report: Report) -> None:
    pandas, arrow = report.peer("pandas"), report.peer("pyarrow.csv")
    rows, ratios = [], []
    for name in setup.tensors:
        X = workloads.load(setup.data, name)
        with tempfile.TemporaryDirectory() as folder:
            packed, plain = workloads.real_path(setup.data, name), Path(folder, f"{name}.tns")
            if name in workloads.SYNTHETIC:
                # With no shape to declare, the file has no comment line for peers to trip on.
                bare = tc.sparse(X.coords, X.values)
                tc.write(packed := Path(folder, f"{name}.tns.gz"), bare)
            with gzip.open(packed) as source, plain.open("wb") as target:
                shutil.copyfileobj(source, target)
            for path in (plain, packed):
                calls = {"ours": functools.partial(tc.read, path)}
                if pandas:
                    calls["pandas"] = functools.partial(pandas.read_csv, path, sep=" ", header=None)
                    table = calls["pandas"]().to_numpy()
                    read = calls["ours"]()
                    np.testing.assert_array_equal(
                        table.T, [*(c + 1 for c in read.coords), read.values]
                    )
                if arrow:
                    names = arrow.ReadOptions(autogenerate_column_names=True)
                    calls["pyarrow"] = functools.partial(
                        arrow.read_csv, path, names, arrow.ParseOptions(delimiter=" ")
                    )
                    assert calls["pyarrow"]().num_rows == X.nnz
                seconds = race(calls, min(setup.rounds, 2))
                ratios += [seconds["pandas"] / seconds["ours"]] if pandas else []
                timings = [ms(seconds.get(who)) for who in ("ours", "pandas", "pyarrow")]
                rows.append([path.name, *timings, times(ratios[-1] if pandas else None)])
    note = (
        "Ours includes checking the entries and building the tensor. Each uses the cores it likes."
    )
    report.table("Reading", note, ["File", "Ours, ms", "pandas", "pyarrow", "Against pandas"], rows)
    report.at_least("Reading against pandas", 1, ratios)


def _source(order: int, mode: int) -> str:
    indices = [f"i{n}" for n in range(order)]
    factors = " * ".join(f"F{n}[{index},r]" for n, index in enumerate(indices) if n != mode)
    return f"M[{indices[mode]},r] = X[{','.join(indices)}] * {factors}"


def _first_two_calls(
    setup: Setup, name: str, rank: int, mode: int, threads: int
) -> tuple[float, float, np.ndarray]:
    """The best times of a new kernel's first and second call on a new tensor, and its result."""
    first = second = np.inf
    for _ in range(setup.rounds + 1):
        X = workloads.load(setup.data, name)
        operands = {f"F{n}": f for n, f in enumerate(workloads.factors(X.shape, rank)) if n != mode}
        kernel = tc.compile(_source(X.ndim, mode), target=tc.CPU(threads))
        call = functools.partial(kernel, operands, X=X)
        first, second = min(first, timed(call)), min(second, timed(call))
    return first, second, kernel(operands, X=workloads.load(setup.data, name))


def run_first_call(setup: Setup, report: Report) -> None:
    pyttb, rows, ratios = report.peer("pyttb"), [], []
    for name in setup.tensors:
        X = workloads.load(setup.data, name)
        peer = pyttb and pyttb.sptensor(
            np.transpose(X.coords).astype(np.int64), X.values[:, None], X.shape
        )
        for rank in setup.ranks:
            factors, theirs = workloads.factors(X.shape, rank), 0.0
            ours = {threads: np.zeros(2) for threads in setup.threads}
            for mode in range(X.ndim):
                results = [peer.mttkrp(factors, mode)] if peer else []
                if peer:
                    # One more call of a second or so is not much disturbed; a brief one can be.
                    call = functools.partial(peer.mttkrp, factors, mode)
                    seconds = timed(call)
                    theirs += min(seconds, race({0: call}, 2)[0]) if seconds < 0.2 else seconds
                for threads in setup.threads:
                    *seconds, result = _first_two_calls(setup, name, rank, mode, threads)
                    ours[threads] += seconds
                    results.append(result)
                    np.testing.assert_allclose(result, results[0], rtol=1e-9)
            for threads, (first, second) in ours.items():
                ratios += [theirs / first] if peer else []
                rows.append(
                    [
                        name,
                        rank,
                        threads,
                        ms(first),
                        ms(theirs or None),
                        times(theirs / first if peer else None),
                        ms(second),
                    ]
                )
    heads = [
        "Tensor",
        "Rank",
        "Threads",
        "First call, ms",
        "pyttb",
        "Against pyttb",
        "Second call, ms",
    ]
    note = (
        "Summed over all modes, each on a new kernel and a new tensor, "
        "with the machine code cached. "
        "The first call includes statistics, planning and any conversion. The second plans again, "
        "and makes the sorted copy that repeated calls use."
    )
    report.table("First calls", note, heads, rows)
    report.at_least("A first MTTKRP against pyttb", 5, ratios)
    _whole_command(report)


def _whole_command(report: Report) -> None:
    tensor = Path(__file__).parents[1] / "examples" / "data" / "flights.tns.gz"
    command = [sys.executable, "-m", "tcompiler", "run", _source(3, 0), f"X={tensor}"]
    command += ["F1=random", "F2=random", "--size", "r=32"]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "TCOMPILER_CACHE_DIR": folder}
        call = functools.partial(
            subprocess.run, command, env=environment, check=True, capture_output=True
        )
        rows = [["empty", ms(timed(call))], ["filled", ms(min(timed(call) for _ in range(3)))]]
    note = "`tcompiler run` of an MTTKRP on the example tensor, from starting Python to its exit."
    report.table("The whole command", note, ["Disk cache", "ms"], rows)
