"""The kernels of iterative drivers, whose small steps are not worth long compiling."""

import functools

from tcompiler.frontends.parser import parse
from tcompiler.kernel.devices import Device
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.options import make_request
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import kernel_target
from tcompiler.records import replace

# The iterations of some dozens of runs, as compiled code is kept on disk.
USUAL_CALLS = 2000


@functools.lru_cache(maxsize=512)
def driver_kernel(
    source: str, target: Target | Device | None, *results: str, calls: int = USUAL_CALLS
) -> Kernel:
    """A shared, reproducible kernel, which spends on compiling what so many `calls` would repay.

    If `results` are named, they are the program's outputs, and are dense.
    """
    request = make_request(parse(source), dict.fromkeys(results, "dense"), results or None, None)
    return Kernel(replace(request, lifetime=calls), kernel_target(target), reproducible=True)
