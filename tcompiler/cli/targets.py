"""Where a command runs, and what differs when that is on several ranks."""

import argparse
from collections.abc import Callable
from typing import Any

import tcompiler
from tcompiler.algorithms.fitting.blocks import Blocks
from tcompiler.backends.cpu.target import CPU
from tcompiler.backends.mpi.tensor import DistributedTensor, shares_of
from tcompiler.errors import InvalidValue
from tcompiler.kernel.devices import Device
from tcompiler.kernel.ranks import MPI, Target


def target_of(arguments: argparse.Namespace) -> Target | Device:
    threads, grid, processes = (
        getattr(arguments, n, None) for n in ("threads", "grid", "processes")
    )
    mesh = {n: v for n in ("mesh", "strategy", "arch") if (v := getattr(arguments, n, None))}
    on_mesh = getattr(arguments, "target", None) == "wse"
    if mesh and not on_mesh:
        raise InvalidValue(f"--{min(mesh)} is for the mesh; add --target wse")
    if getattr(arguments, "target", None) == "mpi":
        return MPI(grid=grid, threads=threads, processes=processes)
    if grid is not None or processes is not None:
        flag = "--processes" if grid is None else "--grid"
        raise InvalidValue(f"{flag} is for MPI; add --target mpi")
    if on_mesh and threads is not None:
        raise InvalidValue("--threads is for the CPU and MPI; the mesh has --mesh")
    return tcompiler.WSE(**mesh) if on_mesh else CPU(threads)


def ranks_of(target: Target) -> MPI | None:
    """The target, if it has ranks that run."""
    return target if isinstance(target, MPI) and target._world else None


def is_first(target: Target) -> bool:
    """Whether this is the process that writes files."""
    return not isinstance(target, MPI) or target.rank == 0


def by_blocks(function: Callable[[Any], Any], tensor: Any, target: Target) -> Any:
    """A function of each entry alone, of a dense or sparse tensor that may be distributed."""
    if not isinstance(tensor, DistributedTensor):
        return function(tensor)
    whole = Blocks(tensor, target).whole(function(tensor.local))
    labels = tensor.labels if whole.format != "dense" else None
    return DistributedTensor(shares_of(whole), labels=labels)
