"""Checking a `target=` argument."""

from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.kernel.devices import Device
from tcompiler.kernel.ranks import Target


def kernel_target(target: Target | Device | None) -> Target | Device:
    if not isinstance(target, Target | Device | None):
        raise InvalidType(f"target is a tcompiler.CPU(), MPI() or WSE(), or None, not {target!r}")
    return target or CPU()


def checked_target(target: Target | None) -> Target:
    """For an operation whose driver needs double precision, or the processors beside it."""
    if isinstance(found := kernel_target(target), Device):
        raise InvalidValue(
            f"this operation does not run on {found._called}; kernels and gradients do, and "
            "einsum, tensordot, ttv, ttm, mttkrp, cp and power_method"
        )
    return found
