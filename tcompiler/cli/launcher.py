"""What `mpiexec` has told this process, which is known before MPI is started."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from tcompiler.errors import InvalidValue

# MPICH and its relatives, and Open MPI.
_PREFIXES = ("PMI", "OMPI_COMM_WORLD")


def launched() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    for prefix in _PREFIXES:
        with contextlib.suppress(KeyError, ValueError):
            return int(os.environ[f"{prefix}_RANK"]), int(os.environ[f"{prefix}_SIZE"])
    return 0, 1


@contextlib.contextmanager
def silent_unless_first(rank: int) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if rank:
            nowhere = stack.enter_context(open(os.devnull, "w", errors="replace"))
            stack.enter_context(contextlib.redirect_stdout(nowhere))
            stack.enter_context(contextlib.redirect_stderr(nowhere))
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
        yield


def check_lone_process(arguments: argparse.Namespace) -> None:
    """Under `mpiexec`, a command with no `--target` would do all its work once on each rank."""
    rank, size = launched()
    if size == 1 or arguments.command in ("info", "plan") or getattr(arguments, "target", None):
        return
    fact = f"each of the {size:,} processes that mpiexec started"
    advice = "add --target mpi to share the work, or --target cpu if each is to work alone"
    if arguments.command in ("convert", "emulate"):
        advice = f"{arguments.command} runs on one process"
    elif any(getattr(arguments, flag, None) for flag in ("output", "checkpoint", "plot")):
        raise InvalidValue(f"{fact} would do all the work and write the files; {advice}")
    if rank == 0:
        print(f"tcompiler: {fact} does all the work; {advice}", file=sys.stderr)
