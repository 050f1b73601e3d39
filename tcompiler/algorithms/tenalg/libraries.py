"""A runner for one call of TensorLy's, which answers in the library that its operands came from."""

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tcompiler.algorithms.tenalg.runner import Runner, merged_shape
from tcompiler.backends.cpu.target import CPU
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.kernel.autograd import torch_function
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.ranks import Target
from tcompiler.storage.tensor import SparseTensor

# Between our calls TensorLy uses BLAS, whose idle threads spin and hold up a brief job's helpers.
_WORTH_THREADS, _ONE_THREAD = 2_000_000, CPU(1)
# Each keeps its backward kernels.
_differentiable = functools.lru_cache(maxsize=256)(torch_function)


class LibraryRunner(Runner):
    """Only the tensors that autograd follows stay PyTorch's within a call."""

    def __init__(self, target: Target | None) -> None:
        super().__init__(target)
        self._chooses_threads = target is None
        self._libraries: set[str] = set()
        # By the identity of each operand made from one of PyTorch's tensors: it, and that tensor.
        self._views: dict[int, tuple[Any, Any]] = {}

    def admit(self, name: str, value: Any) -> Any:
        kind: type = type(value)
        self._libraries.add(library := _library_of(kind))
        if library == "sparse" and value.ndim == 1 and value.fill_value != 0:
            # TensorLy's sparse back end spells a CP tensor's weights so.
            value = value.todense()
        if library != "torch":
            return super().admit(name, value)
        torch = sys.modules["torch"]
        if torch.autograd.forward_ad.unpack_dual(value).tangent is not None:
            raise InvalidValue(
                f"{name} has a tangent, and kernels have no forward-mode derivatives"
            )
        operand = super().admit(name, value)
        if value.requires_grad and torch.is_grad_enabled():
            return value
        self._views[id(operand)] = operand, value
        return operand

    def expect(self, products: int) -> None:
        if self._chooses_threads:
            self.target = _ONE_THREAD if products < _WORTH_THREADS else None

    def call(self, kernel: Kernel, operands: dict[str, Any]) -> Any:
        if "torch" not in self._libraries or not any(map(_is_followed, operands.values())):
            return super().call(kernel, operands)
        return _differentiable(kernel)({name: self._saved(v) for name, v in operands.items()})

    def unchanged(self, tensor: Any) -> Any:
        return tensor if _is_followed(tensor) else super().unchanged(tensor)

    def merged(self, tensor: Any, groups: Sequence[Sequence[int]]) -> Any:
        if not _is_followed(tensor):
            return super().merged(tensor, groups)
        if tensor.layout != sys.modules["torch"].strided:
            raise InvalidType(
                "PyTorch cannot reshape a sparse tensor and keep its gradient; "
                "make the operands dense, or detach() them"
            )
        shape = merged_shape([tensor.shape[mode] for mode in group] for group in groups)
        return tensor.permute([*itertools.chain(*groups)]).reshape(shape)

    def returned(self, result: Any) -> Any:
        libraries = self._libraries
        if isinstance(result, SparseTensor):
            if "torch" in libraries:
                return result.to_format("coo").to_torch()
            if "sparse" in libraries:
                return result.to_format("coo").to_pydata()
            return result.to_scipy() if "scipy" in libraries else result
        if "torch" in libraries and not _is_followed(result):
            return sys.modules["torch"].from_numpy(np.asarray(result))
        if libraries == {"sparse"}:
            return sys.modules["sparse"].COO.from_numpy(np.asarray(result), fill_value=0)
        return result

    def _saved(self, operand: Any) -> Any:
        """For the backward pass: PyTorch notices a change to its own tensors, but not to arrays."""
        if view := self._views.get(id(operand)):
            return view[1]
        return operand.copy() if isinstance(operand, np.ndarray) else operand


def _is_followed(tensor: Any) -> bool:
    kind: type = type(tensor)
    return _library_of(kind) == "torch"


@functools.lru_cache(maxsize=64)
def _library_of(kind: type) -> str:
    found = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((name for name in found if name in ("torch", "sparse", "scipy")), "numpy")
