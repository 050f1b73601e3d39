"""What a call returns, and the arrays that `out=` puts it in."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue, UnknownName
from tcompiler.ir.checks import normal_name
from tcompiler.kernel.operands import borrowed_arrays
from tcompiler.native.memory import Array
from tcompiler.planner.plan import Nest, Plan, written_by
from tcompiler.storage.symmetric import SymmetricTensor, from_packed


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

    `seconds` has "plan" and "compile", and then one entry for each step of the plan.
    """

    result: Any
    seconds: dict[str, float]


def returned(results: Mapping[str, Any]) -> Any:
    return Results(results) if len(results) > 1 else next(iter(results.values()))


def as_symmetric(packed: Array, name: str, plan: Plan) -> SymmetricTensor:
    shape = plan.tensors[plan.results[name]].shape
    return from_packed(packed, len(shape), shape[0])


def checked_out(out: Any, plan: Plan, symmetric: Collection[str]) -> dict[str, Array]:
    """The caller's arrays, by result name."""
    names = ", ".join(plan.results)
    if isinstance(out, Mapping):
        arrays = {normal_name(str(name)): array for name, array in out.items()}
    elif len(plan.results) == 1:
        arrays = {names: out}
    else:
        raise InvalidType(f"the results are {names}, so out is a dict of arrays by name")
    for name, array in arrays.items():
        if name not in plan.results:
            raise InvalidValue(f"out names {name}, which is not a result; they are {names}")
        result = plan.tensors[plan.results[name]]
        if not isinstance(array, np.ndarray):
            raise InvalidType(f"out for {name} must be a NumPy array, not {type(array).__name__}")
        if result.format or name in symmetric:
            kind = "sparse" if result.format else "symmetric"
            raise InvalidType(
                f"{name} is {kind}, so it cannot go into out; "
                f"compile with formats={{{name!r}: 'dense'}} for an array"
            )
        if array.shape != result.shape:
            raise InvalidValue(
                f"out for {name} has shape {array.shape}, and {name} has {result.shape}"
            )
        if array.dtype.kind not in "biufc" or not np.can_cast(result.dtype, array.dtype):
            raise InvalidType(f"out for {name} is {array.dtype}, which cannot hold {result.dtype}")
        if not array.flags.writeable:
            raise InvalidValue(f"out for {name} is read-only")
        for other, earlier in arrays.items():
            if other == name:
                break
            if np.shares_memory(array, earlier):
                raise InvalidValue(f"out for {other} and out for {name} overlap")
    return arrays


def written_in_place(
    arrays: Mapping[str, Array], plan: Plan, operands: Collection[Any]
) -> dict[str, Array]:
    """Those of the caller's arrays that a kernel can write straight to, by the plan's names."""
    # A step that can still refuse the call must find the caller's arrays untouched.
    checks = [n for n, step in enumerate(plan.steps) if not isinstance(step, Nest)]
    early = {written_by(step) for step in plan.steps[: max(checks, default=0)]}
    read = [operand for operand in operands if isinstance(operand, np.ndarray)]
    read += borrowed_arrays(operands)
    return {
        plan.results[name]: array
        for name, array in arrays.items()
        if plan.results[name] not in early
        and type(array) is np.ndarray
        and array.flags.c_contiguous
        and array.flags.aligned
        and array.dtype == plan.tensors[plan.results[name]].dtype
        and not any(np.may_share_memory(array, operand) for operand in read)
    }
