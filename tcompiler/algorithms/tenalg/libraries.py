"""A runner for one call of TensorLy's, which answers in the library that its operands came from."""

import sys
from typing import Any

import numpy as np

from tcompiler.algorithms.tenalg.runner import Runner
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidValue
from tcompiler.storage.tensor import SparseTensor


class LibraryRunner(Runner):
    def __init__(self, target: CPU | None) -> None:
        super().__init__(target)
        # Those of the operands so far.
        self._libraries: set[str] = set()

    def admit(self, name: str, value: Any) -> Any:
        library = _library_of(value)
        self._libraries.add(library)
        if library == "torch":
            _check_derivatives(name, value)
        elif library == "sparse" and value.ndim == 1 and value.fill_value != 0:
            # TensorLy's sparse back end spells a CP tensor's weights so.
            value = value.todense()
        return super().admit(name, value)

    def returned(self, result: Any) -> Any:
        libraries = self._libraries
        if isinstance(result, SparseTensor):
            if "torch" in libraries:
                return result.to_torch()
            if "sparse" in libraries:
                return result.to_pydata()
            return result.to_scipy() if "scipy" in libraries else result
        if "torch" in libraries:
            return sys.modules["torch"].from_numpy(np.asarray(result))
        if libraries == {"sparse"}:
            return sys.modules["sparse"].COO.from_numpy(np.asarray(result), fill_value=0)
        return result


def _library_of(value: Any) -> str:
    if type(value) is np.ndarray:
        return "numpy"
    found = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((name for name in found if name in ("torch", "sparse", "scipy")), "numpy")


def _check_derivatives(name: str, tensor: Any) -> None:
    torch = sys.modules["torch"]
    tangent = torch.autograd.forward_ad.unpack_dual(tensor).tangent
    if tangent is not None or (tensor.requires_grad and torch.is_grad_enabled()):
        raise InvalidValue(
            f"{name} takes part in a derivative, which the tcompiler back end would lose; "
            'use torch.no_grad(), or tensorly.tenalg.backend_context("core")'
        )
