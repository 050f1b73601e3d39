"""How a ready-made operation meets the MPI target: all ranks run it together, or it is refused."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from tcompiler.backends.cpu.target import CPU
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.errors import InvalidValue
from tcompiler.kernel.devices import Device, token_of
from tcompiler.kernel.door import admit_tensor
from tcompiler.kernel.ranks import MPI, Target, running
from tcompiler.kernel.targets import checked_target
from tcompiler.native.shortage import refusal

P = ParamSpec("P")
T = TypeVar("T")


def collective(function: Callable[P, T]) -> Callable[P, T]:
    """On an MPI `target=`, what the function raises on one rank is raised on all."""

    @functools.wraps(function)
    def together(*arguments: P.args, **options: P.kwargs) -> T:
        try:
            if not isinstance(target := options.get("target"), MPI):
                return function(*arguments, **options)
            with running(target).together(function.__name__):
                return function(*arguments, **options)
        except MemoryError as error:
            raise refusal(error) from None

    return together


def refuse_ranks(name: str, target: Target | None, why: str) -> None:
    if isinstance(target, MPI):
        raise InvalidValue(f"{name} does not run on an MPI target: {why}")


def admitted(name: str, value: Any, target: Target | Device | None) -> Any:
    """As `admit_tensor`, but on an MPI target a distributed tensor passes too."""
    if isinstance(value, DistributedTensor) and isinstance(target, MPI):
        return value
    return admit_tensor(name, value)


def own_cores(target: Target | None) -> CPU:
    """The target for work that each process does by itself."""
    target = checked_target(target)
    return CPU(target.threads) if isinstance(target, MPI) else target


def host_and_device(target: Target | Device | None) -> tuple[Target | None, Device | None]:
    """A device takes a decomposition's passes over its data, and the host's cores the rest."""
    return (None, target) if isinstance(target, Device) else (target, None)


def kept_on(device: Device | None, tensor: Any) -> Any:
    """A decomposition's data, which cannot change while it runs, and so may stay on a device."""
    if device and isinstance(tensor, np.ndarray):
        # A view, as the promise ends with the run.
        token_of(tensor := tensor.view(), lasts=True)
    return tensor
