"""What a kernel needs of a target other than the CPU."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeAlias

if TYPE_CHECKING:
    from tcompiler.ir.promotion import Type
    from tcompiler.kernel.explained import Plan
    from tcompiler.kernel.results import Profile
    from tcompiler.native.memory import DType
    from tcompiler.planner.program import Request
    from tcompiler.planner.tensors import Tensor

# What to plan for operands of these kinds.
RequestFor: TypeAlias = "Callable[[Mapping[str, Tensor | Type]], Request]"


class Job(NamedTuple):
    """What a kernel hands to its target."""

    request: "Request"
    request_for: RequestFor
    # What tells a repeated call from a first one; None if plans are not to depend on that.
    identity: int | None


class Calls(Protocol):
    """Takes all the calls of one kernel. `admit` checks the operands, and gives them."""

    def plan(self, operands: Mapping[str, Any], out: Any) -> "Plan": ...

    def call(self, admit: Callable[[], Mapping[str, Any]], out: Any) -> Any: ...

    def profile(self, admit: Callable[[], Mapping[str, Any]], out: Any) -> "Profile": ...


class Elsewhere:
    """A target that takes over a kernel's calls. It is hashable, and equal ones share kernels."""

    # In a refusal, after "does not run on".
    _called: ClassVar[str]

    # Not an abstract class, as `isinstance` is slow for those.
    def _calls(self, job: Job) -> Calls:
        raise NotImplementedError

    def _planning(self, given: Iterable[Any]) -> contextlib.AbstractContextManager[None]:
        """What surrounds `Kernel.plan` for these operands, which have passed no check."""
        return contextlib.nullcontext()

    def _timed_on(self, profile: "Profile") -> str:
        """What a profile's times are those of, for the command's report."""
        return self._called


class Device(Elsewhere):
    """A target beside the host, which runs kernels and leaves all other work to the host."""

    # The one type that it computes in; None if it has those of the language.
    _element: ClassVar["DType | None"] = None


_TOKENS: dict[int, object] = {}


def token_of(value: Any, *, lasts: bool = False) -> object | None:
    """What stands for `value` alone, once a caller has promised that it `lasts` unchanged.

    A device may keep such an operand between calls.
    """
    if lasts and id(value) not in _TOKENS:
        weakref.finalize(value, _TOKENS.pop, id(value), None)
        _TOKENS[id(value)] = object()
    return _TOKENS.get(id(value))
