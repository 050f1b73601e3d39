"""What a call returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field  # noqa: TID251 - public
from typing import TYPE_CHECKING, Any, SupportsIndex

from tcompiler.errors import UnknownName
from tcompiler.ir.checks import normal_name
from tcompiler.native.memory import Array
from tcompiler.storage.symmetric import SymmetricTensor, from_packed

if TYPE_CHECKING:
    from tcompiler.planner.plan import Plan


class Results(tuple[Any, ...]):
    """Several results: a tuple that can also be indexed by name."""

    names: tuple[str, ...]

    def __new__(cls, results: Mapping[str, Any]) -> "Results":
        self = super().__new__(cls, results.values())
        self.names = tuple(results)
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (dict(zip(self.names, self, strict=True)),)

    def __getitem__(self, key: str | SupportsIndex | slice) -> Any:
        if isinstance(key, str):
            if (name := normal_name(key)) not in self.names:
                raise UnknownName(f"no result is named {key}; they are {', '.join(self.names)}")
            key = self.names.index(name)
        return super().__getitem__(key)

    def __repr__(self) -> str:
        pairs = (f"{name}={value!r}" for name, value in zip(self.names, self, strict=True))
        return f"Results({', '.join(pairs)})"


@dataclass(frozen=True)
class Profile:
    """A call's result, with the seconds that each step took.

    `seconds` has "plan" and "compile", and then one entry for each step of the plan. On MPI it
    has this rank's times, and `words` is the most elements that one rank sent. On the mesh the
    times are the emulator's, and `cycles` has the emulated cycles, in all and by phase.
    """

    result: Any
    seconds: dict[str, float]
    words: int = 0
    cycles: dict[str, int] = field(default_factory=dict)


def returned(results: Mapping[str, Any]) -> Any:
    return Results(results) if len(results) > 1 else next(iter(results.values()))


def as_symmetric(packed: Array, name: str, plan: "Plan") -> SymmetricTensor:
    shape = plan.tensors[plan.results[name]].shape
    return from_packed(packed, len(shape), shape[0])
