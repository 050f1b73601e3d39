"""What a kernel needs of a target other than the CPU."""

import abc
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from tcompiler.ir.promotion import Type
    from tcompiler.kernel.explained import Plan
    from tcompiler.kernel.results import Profile
    from tcompiler.planner.program import Request
    from tcompiler.planner.tensors import Tensor

# What to plan for operands of these kinds.
RequestFor: TypeAlias = "Callable[[Mapping[str, Tensor | Type]], Request]"


class Calls(Protocol):
    """Takes all the calls of one kernel. `admit` checks the operands, and gives them."""

    def plan(self, operands: Mapping[str, Any]) -> "Plan": ...

    def call(self, admit: Callable[[], Mapping[str, Any]], out: Any) -> Any: ...

    def profile(self, admit: Callable[[], Mapping[str, Any]], out: Any) -> "Profile": ...


class Device(abc.ABC):
    """A target beside the host, which runs kernels and leaves all other work to the host."""

    @abc.abstractmethod
    def _calls(self, request: "Request", request_for: RequestFor) -> Calls: ...


_TOKENS: dict[int, object] = {}


def token_of(value: Any, *, lasts: bool = False) -> object | None:
    """What stands for `value` alone, once a caller has promised that it `lasts` unchanged.

    A device may keep such an operand between calls.
    """
    if lasts and id(value) not in _TOKENS:
        weakref.finalize(value, _TOKENS.pop, id(value), None)
        _TOKENS[id(value)] = object()
    return _TOKENS.get(id(value))
