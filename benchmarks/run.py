"""Run the benchmarks, and write their results as Markdown. See README.md for the method."""

import argparse
import importlib
import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

# The module and the function of each suite. They are imported once the environment is ready.
SUITES = {
    "mttkrp": ("mttkrp", "run"),
    "ranks": ("mttkrp", "run_ranks"),
    "products": ("products", "run"),
    "reading": ("startup", "run_reading"),
    "first-call": ("startup", "run_first_call"),
    "start-up": ("processes", "run"),
    "exported": ("exported", "run"),
    "growth": ("growth", "run"),
    "matrices": ("matrices", "run"),
    "einsum": ("sparse_einsum", "run"),
    "shapes": ("shapes", "run"),
    "calls": ("calls", "run"),
    "single-index": ("dense", "run_single_index"),
    "tccg": ("dense", "run_listed"),
    "dense-mttkrp": ("dense", "run_mttkrp"),
    "elementwise": ("elementwise", "run"),
    "moments": ("moments", "run"),
    "moment-orders": ("moments", "run_orders"),
    "moments-large": ("moments", "run_large"),
    "mpi-moments": ("mpi_moments", "run"),
    "gcp": ("gcp", "run"),
    "tucker": ("tucker", "run"),
    "mpi-gcp": ("mpi_gcp", "run"),
    "mpi-cp": ("mpi_cp", "run"),
    "mpi-words": ("mpi_words", "run"),
    "cp": ("cp", "run"),
    "dense-cp": ("cp", "run_dense"),
    "ceilings": ("ceilings", "run"),
    "emulator": ("emulator", "run"),
    "mesh": ("mesh", "run"),
    "mesh-large": ("mesh", "run_large"),
}
_PACKAGES = (
    *("numba", "numpy", "scipy", "mkl", "torch", "sparse"),
    *("opt_einsum", "pytblis", "pygenten", "pyttb", "tensorly", "pandas", "pyarrow"),
    *("mpi4py", "mpich"),
)


def _processor_text() -> str:
    return path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""


def prepare_environment() -> None:
    """What the peers need to run at their best. They read it when they are imported."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    if "AMD" in _processor_text() and "avx512f" in _processor_text():
        # TBLIS does not know these processors, and would run its plain C kernels.
        os.environ.setdefault("BLIS_ARCH_TYPE", "skx")
    # Threads still spin between a contender's own calls, but not into the next one's turn.
    os.environ.update(KMP_BLOCKTIME="5", GOMP_SPINCOUNT="100000", OPENBLAS_THREAD_TIMEOUT="23")
    for library in Path(sys.prefix, "lib").glob("libmkl_rt.so*"):
        os.environ.setdefault("MKL_RT", str(library))
    warnings.filterwarnings("ignore", "Sparse CSR tensor support")


def describe_machine() -> str:
    import threadpoolctl

    from tcompiler.native.host import processor, usable_cores

    installed = {d.name: d.version for d in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    blas = {pool.get("architecture") for pool in threadpoolctl.threadpool_info()} - {None}
    return (
        f"Each table is from one run on {usable_cores()} cores "
        f"({processor().name}, {processor().vectors}), "
        f"in float64 unless it says otherwise. Python {platform.python_version()}, {versions}. "
        f"OpenBLAS ran its {', '.join(sorted(blas))} kernels."
    )


def run_suite(suite: str, arguments: argparse.Namespace) -> None:
    import chart
    import workloads
    from timing import Report, Setup

    report, tensors = Report(), []
    for name in arguments.tensors:
        if name in workloads.SYNTHETIC or workloads.real_path(arguments.data, name).exists():
            tensors.append(name)
        else:
            report.skip(f"{name}.tns.gz is not in the --data folder")
    setup = Setup(arguments.data, tensors, sorted(arguments.threads), arguments.rounds)
    module, function = SUITES[suite]
    if tensors:
        getattr(importlib.import_module(module), function)(setup, report)
    text = report.text(suite, describe_machine())
    if not arguments.output:
        print(text)
        return
    arguments.output.mkdir(exist_ok=True)
    (arguments.output / f"{suite}.md").write_text(text)
    for name, figure in report.figures.items():
        figure.savefig(arguments.output / name)
    chart.draw(arguments.output)


def main() -> None:
    prepare_environment()
    import workloads

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--data", type=Path, default=Path(), help="the folder of real tensors")
    everything = [*workloads.SYNTHETIC, *workloads.REAL]
    parser.add_argument(
        "--tensors",
        nargs="+",
        default=everything,
        help="synthetic names, or files in --data without .tns.gz",
    )
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=4, help="turns for each contender")
    parser.add_argument("-o", "--output", type=Path, help="a folder, for a page from each suite")
    arguments = parser.parse_args()

    if len(arguments.suites) == 1:
        run_suite(*arguments.suites, arguments)
        return
    failed = []
    with tempfile.TemporaryDirectory() as cache:
        for suite in arguments.suites:
            # A process each, so that none inherits the threads and the memory of another's peers.
            command, began = [sys.executable, *sys.argv, "--suites", suite], time.monotonic()
            if subprocess.run(
                command, env={"TCOMPILER_CACHE_DIR": cache} | os.environ, check=False
            ).returncode:
                failed.append(suite)
            print(f"{suite} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"These suites failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
