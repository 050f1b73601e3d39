"""Where a command runs, and what differs when that is on several ranks."""

import argparse
from collections.abc import Callable
from typing import Any

import tcompiler
from tcompiler.algorithms.fitting.blocks import Blocks
from tcompiler.backends.mpi.tensor import DistributedTensor, shares_of
from tcompiler.cli.target_flags import DEFAULT_TARGET, TARGETS, spelled
from tcompiler.errors import InvalidValue
from tcompiler.kernel.devices import Device
from tcompiler.kernel.ranks import MPI, Target


def target_of(arguments: argparse.Namespace) -> Target | Device:
    row = TARGETS[getattr(arguments, "target", None) or DEFAULT_TARGET]
    flags = sorted({flag for each in TARGETS.values() for flag in each.flags})
    given = {flag: value for flag in flags if (value := getattr(arguments, flag, None)) is not None}
    for flag in given:
        if flag not in row.flags:
            takers = {name: each.called for name, each in TARGETS.items() if flag in each.flags}
            advice = f"add --target {next(iter(takers))}"
            if DEFAULT_TARGET in takers:
                advice = f"{row.called} has {', '.join(map(spelled, row.flags)) or 'no flags'}"
            raise InvalidValue(f"{spelled(flag)} is for {' and '.join(takers.values())}; {advice}")
    target: Target | Device = getattr(tcompiler, row.public_name)(**given)
    return target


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
