"""`torch_function`: a kernel as a function of PyTorch tensors, with a derived backward pass."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.forking import no_fork
from tcompiler.frontends.derivatives.reverse import derivative
from tcompiler.ir.limits import stack_room
from tcompiler.kernel.devices import Elsewhere
from tcompiler.kernel.door import by_name
from tcompiler.kernel.gradients import has_complex
from tcompiler.kernel.kernel import Kernel, cached_kernel
from tcompiler.kernel.operands import collect, describe
from tcompiler.kernel.results import Results, returned
from tcompiler.planner.program import Request
from tcompiler.storage.tensor import SparseTensor

Names = tuple[str, ...]

_KEPT_BACKWARD = 64


class _Function:
    """Call it like its kernel. Its backward pass is one too, so derivatives go to any order."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._backward: dict[object, tuple[_Function, Mapping[str, str]]] = {}

    def __call__(self, /, *operands: Mapping[str, Any], **named: Any) -> Any:
        given = by_name(operands, named, self.kernel._operands)
        results = _node().apply(self, *given.values())
        return returned(dict(zip(self.kernel._request.results, results, strict=True)))

    def __repr__(self) -> str:
        return f"torch_function({self.kernel!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return torch_function, (self.kernel,)

    def forward(self, given: tuple[Any, ...]) -> tuple[Any, ...]:
        names = self.kernel._operands
        # Arrays take the kernel's short way for repeated calls.
        results = self.kernel(dict(zip(names, map(_as_operand, given), strict=True)))
        return tuple(map(_as_torch, results if isinstance(results, Results) else [results]))

    def backward(
        self, given: list[Any], needed: tuple[bool, ...], seeds: tuple[Any, ...]
    ) -> list[Any]:
        """The gradient for each operand that needs one, from the seeds that are not None."""
        kernel = self.kernel
        operands = dict(zip(kernel._operands, given, strict=True))
        wrt = tuple(name for name, needs in zip(operands, needed, strict=True) if needs)
        pairs = zip(kernel._request.results, seeds, strict=True)
        seeded = {name: seed for name, seed in pairs if seed is not None}
        if not seeded:
            return [None] * len(given)
        key = (wrt, *seeded, None, *[getattr(value, "dtype", type(value)) for value in given])
        if (found := self._backward.get(key)) is None:
            if len(self._backward) >= _KEPT_BACKWARD:
                self._backward.clear()
            found = self._backward[key] = self._derived(operands, wrt, tuple(seeded))
        function, seed_names = found
        results = function(operands | {seed: seeded[name] for name, seed in seed_names.items()})
        gradients = dict(zip(wrt, results if len(wrt) > 1 else [results], strict=True))
        return [
            _laid_out_like(gradients[name], operand) if name in gradients else None
            for name, operand in operands.items()
        ]

    def _derived(
        self, operands: dict[str, Any], wrt: Names, results: Names
    ) -> tuple["_Function", Mapping[str, str]]:
        kernel = self.kernel
        kinds = {n: describe(v, None, False) for n, v in collect((), operands, operands).items()}
        with stack_room():
            request = kernel._request_for(kinds)
        derived = derivative(
            request.program, results, wrt, seeded=True, is_complex=has_complex(kinds)
        )
        # A sparse format would confine a dense operand's gradient to its nonzeros.
        formats = {n: f for n, f in request.formats.items() if n in operands and n not in wrt}
        gradients = tuple(derived.gradients.values())
        backward = Request(
            derived.program, gradients, formats, request.memory_limit, lifetime=request.lifetime
        )
        return _Function(Kernel(backward, kernel._target, kernel._identity is None)), derived.seeds


@functools.cache
def _torch() -> Any:
    try:
        with no_fork():
            import torch
    except ImportError:
        raise InvalidValue("torch_function needs PyTorch, which is not installed") from None
    return torch


@functools.cache
def _node() -> Any:
    """The class of the nodes that PyTorch records, which cannot be made before it is imported."""
    torch = _torch()

    def forward(context: Any, function: _Function, *given: Any) -> tuple[Any, ...]:
        results = function.forward(given)
        context.function = function
        context.constants = [None if torch.is_tensor(value) else value for value in given]
        context.save_for_backward(*(value if torch.is_tensor(value) else None for value in given))
        context.set_materialize_grads(False)
        exact = (r for r in results if not (r.is_floating_point() or r.is_complex()))
        context.mark_non_differentiable(*exact)
        return results

    def backward(context: Any, *seeds: Any) -> tuple[Any, ...]:
        pairs = zip(context.saved_tensors, context.constants, strict=True)
        given = [constant if tensor is None else tensor for tensor, constant in pairs]
        return None, *context.function.backward(given, context.needs_input_grad[1:], seeds)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("Kernel", (torch.autograd.Function,), methods)


def _as_operand(value: Any) -> Any:
    """A plain dense tensor as an array on its memory. The kernel judges anything else."""
    if _torch().is_tensor(value):
        try:
            return value.detach().numpy()
        except (TypeError, RuntimeError):
            pass
    return value


def _as_torch(result: Any) -> Any:
    if isinstance(result, SparseTensor):
        return result.to_format("coo").to_torch()
    return _torch().from_numpy(np.asarray(result))


def _laid_out_like(gradient: Any, operand: Any) -> Any:
    """A sparse gradient is listed entry by entry, and PyTorch wants it stored as its operand is."""
    torch = _torch()
    if operand.layout == torch.strided:
        return gradient
    if operand.layout == torch.sparse_coo and not operand.dense_dim():
        return gradient
    if operand.layout in (torch.sparse_csr, torch.sparse_csc) and operand.ndim == 2:
        return gradient.to_sparse(layout=operand.layout)
    raise InvalidType(
        f"a gradient cannot be given for a {operand.layout} tensor with blocks, batches or dense "
        "modes; use plain COO, CSR or CSC, or detach() it"
    )


def torch_function(kernel: Kernel | str, /) -> Callable[..., Any]:
    """A kernel, or a program, as a function of PyTorch tensors that autograd can differentiate.

    It takes operands by name, as a kernel does, and gives tensors. Any operand that is not a
    PyTorch tensor is a constant.
    """
    if isinstance(kernel, str):
        return _of_source(kernel)
    if not isinstance(kernel, Kernel):
        raise InvalidType(
            f"torch_function takes a Kernel or a program, not {type(kernel).__name__}"
        )
    if isinstance(kernel._target, Elsewhere):
        raise InvalidValue(
            f"torch_function does not run on {kernel._target._called}: PyTorch's tensors are whole "
            "in one process's memory; compile for the CPU, or use tcompiler.grad on the target"
        )
    request = kernel._request
    if symmetric := request.symmetric.intersection(request.results):
        raise InvalidValue(
            f"PyTorch has no symmetric tensors; compile without that format for {min(symmetric)}"
        )
    _torch()
    return _Function(kernel)


@functools.lru_cache(maxsize=256)
def _of_source(source: str) -> Callable[..., Any]:
    return torch_function(cached_kernel(source))
