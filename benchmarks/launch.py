"""Running a suite's function on the ranks of an MPI job."""

import importlib.util
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from timing import Report

import tcompiler as tc

T = TypeVar("T")

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def _mpiexec() -> str | None:
    folders = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    return shutil.which("mpiexec", path=folders)


def has_mpi(report: Report) -> bool:
    if not (found := bool(_mpiexec() and importlib.util.find_spec("mpi4py"))):
        report.skip("mpiexec or mpi4py is not installed")
    return found


def on_ranks(count: int, function: Callable[..., T], *arguments: object) -> list[T]:
    """What `function(target, *arguments)` returns on each rank of a new job, one thread a rank.

    The function is at the top level of its module, and all that goes in and out can be pickled.
    """
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        # mpi4py's runner ends the whole job if one rank raises.
        program = [sys.executable, "-m", "mpi4py", __file__, folder]
        subprocess.run(
            [_mpiexec() or "mpiexec", "-n", str(count), *program],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            env=os.environ | _ONE_THREAD,
            check=True,
        )
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _serve(folder: Path) -> None:
    target = tc.MPI(threads=1)
    function, arguments = pickle.loads((folder / "call").read_bytes())
    (folder / str(target.rank)).write_bytes(pickle.dumps(function(target, *arguments)))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
