"""What expressions evaluate to: values, and places that hold them."""

import itertools
import struct
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tcompiler.backends.wse.emulator.csl.types import ANONYMOUS, INTEGER, VOID, Type

_OWN_WEIGHT = 16


@dataclass(slots=True, eq=False)
class Varying:
    """A compile-time datum for each of the PEs that are being compiled together, not all alike."""

    each: list[Any]


class Split(Exception):
    """The PEs must be compiled apart, those with equal keys together."""

    def __init__(self, keys: Sequence[Hashable]) -> None:
        self.keys = keys


def identity(raw: Any) -> Any:
    """A key that tells the two zeros apart, and matches a NaN with itself."""
    if type(raw) is tuple:
        return tuple(map(identity, raw))
    return struct.pack("d", raw) if type(raw) is float else raw


def gather(each: list[Any]) -> Any:
    first = identity(each[0])
    return each[0] if all(identity(raw) == first for raw in each) else Varying(each)


def spread(raw: Any, count: int) -> list[Any]:
    return raw.each if type(raw) is Varying else [raw] * count


def lift(function: Callable[..., Any], *raws: Any) -> Any:
    """`function` of some data, PE by PE if any of them varies."""
    if Varying not in map(type, raws):
        return function(*raws)
    columns = (raw.each if type(raw) is Varying else itertools.repeat(raw) for raw in raws)
    return gather(list(map(function, *columns)))


def uniform(raw: Any) -> Any:
    if type(raw) is Varying:
        raise Split([identity(one) for one in raw.each])
    return raw


@dataclass(slots=True, eq=False)
class Known:
    """A compile-time value. `raw` is what it would be at run time, or a `Varying` of such."""

    type: Type
    raw: Any
    # Whether arithmetic wrapped on the way to it, which is a mistake in a size.
    wrapped: bool = False


@dataclass(slots=True, eq=False)
class Computed:
    """A run-time value, in a Python variable that nothing else writes. Aggregates are tuples."""

    type: Type
    code: str


@dataclass(slots=True, eq=False)
class Aggregate:
    """An array, struct, tuple or range, whose items may be known or not, each by itself."""

    type: Type
    items: list["Value"]
    names: tuple[str, ...] = ()
    all_zero: bool = False
    # The work of copying it, in values.
    weight: int = field(init=False)

    def __post_init__(self) -> None:
        is_array = self.type.kind == "array"
        sample = self.items[:1] if is_array else self.items
        inside = sum(x.weight if type(x) is Aggregate else 1 for x in sample)
        self.weight = _OWN_WEIGHT + inside * (len(self.items) if is_array else 1)


Value = Known | Computed | Aggregate


@dataclass(slots=True, eq=False)
class Stored:
    """A place in the PE's memory. Unless it is `inside` its region, each use checks that."""

    type: Type
    address: Value
    region: Value
    mutable: bool
    inside: bool = True


@dataclass(slots=True, eq=False)
class Register:
    """A run-time variable whose address is never taken."""

    type: Type
    code: str


@dataclass(slots=True, eq=False)
class Box:
    """A compile-time variable, or an item of one: `items[index]`."""

    type: Type
    items: list[Value]
    index: int
    mutable: bool = True


Place = Stored | Register | Box
NOTHING = Known(VOID, None)


def integer(raw: Any) -> Known:
    return Known(INTEGER, raw)


def record(**fields: Value) -> Aggregate:
    return Aggregate(ANONYMOUS, list(fields.values()), tuple(fields))


def is_known(value: Value) -> bool:
    if isinstance(value, Aggregate):
        return value.all_zero or all(map(is_known, value.items))
    return isinstance(value, Known)


def copied(value: Value) -> Value:
    if not isinstance(value, Aggregate):
        return value
    return Aggregate(value.type, [copied(item) for item in value.items], value.names)
