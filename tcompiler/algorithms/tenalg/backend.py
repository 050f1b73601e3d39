"""The `tenalg` back end, through which TensorLy's own algorithms run on our kernels."""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any

from tcompiler.algorithms.targets import refuse_ranks
from tcompiler.algorithms.tenalg import contractions, products
from tcompiler.algorithms.tenalg.libraries import LibraryRunner
from tcompiler.algorithms.tenalg.runner import lent_runner
from tcompiler.errors import InvalidType
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import checked_target
from tcompiler.libraries import imported

NAME = "tcompiler"
_LIBRARIES = ("numpy", "numpy.sparse", "pytorch")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "_tt_matrix_to_tensor": contractions.tt_matrix_to_tensor,
    "batched_outer": products.batched_outer,
    "higher_order_moment": contractions.higher_order_moment,
    "inner": contractions.inner,
    "khatri_rao": products.khatri_rao,
    "kronecker": products.kronecker,
    "mode_dot": contractions.mode_dot,
    "multi_mode_dot": contractions.multi_mode_dot,
    "outer": products.outer,
    "tensordot": contractions.tensordot,
    "unfolding_dot_khatri_rao": contractions.unfolding_dot_khatri_rao,
}


def use_in_tensorly(*, target: Target | None = None) -> None:
    """Make "tcompiler" one of TensorLy's `tenalg` back ends, and switch to it.

    `tensorly.tenalg.set_backend("core")` switches back.
    """
    why = "TensorLy's algorithms need whole arrays; tcompiler's own cp and tucker run on ranks"
    refuse_ranks("use_in_tensorly", checked_target(target), why)
    tenalg = imported("tensorly.tenalg", "use_in_tensorly")
    backend = _backend_class()
    for name, operation in _OPERATIONS.items():
        backend.register_method(name, _adapted(operation, target))
    if NAME not in tenalg.available_backend_names:
        tenalg.available_backend_names.append(NAME)
    tenalg.set_backend(NAME)


def _adapted(operation: Callable[..., Any], target: Target | None) -> Callable[..., Any]:
    @functools.wraps(operation)
    def adapted(*arguments: Any, **options: Any) -> Any:
        if (library := sys.modules["tensorly"].get_backend()) not in _LIBRARIES:
            raise InvalidType(
                f"the {NAME} back end serves TensorLy on numpy and pytorch, not on {library}; "
                'switch it off with tensorly.tenalg.set_backend("core")'
            )
        # In a context of its own, so that the runner cannot outlast the call.
        context, runner = contextvars.copy_context(), LibraryRunner(target)
        context.run(lent_runner.set, runner)
        return runner.returned(context.run(operation, *arguments, **options))

    return adapted


@functools.cache
def _backend_class() -> Any:
    base = sys.modules["tensorly.tenalg.base_tenalg"].TenalgBackend
    # Defining a subclass is what registers it.
    return type("TcompilerTenalgBackend", (base,), {}, backend_name=NAME)
