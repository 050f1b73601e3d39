"""The short way through the door, for operands of just the kinds that have passed it before."""

import sys
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, Protocol

from numpy import ndarray

from tcompiler.backends.cpu.recording import Recording
from tcompiler.kernel.aliases import Aliases, Lookalikes, aliases_among
from tcompiler.kernel.operands import unwrapped
from tcompiler.kernel.overlaps import Overlaps
from tcompiler.kernel.results import Results, as_symmetric, returned
from tcompiler.native.host import usable_cores
from tcompiler.planner.plan import Plan
from tcompiler.records import record
from tcompiler.storage.copies import Copies
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor, copies_of

_LARGEST_NUMBER = int(sys.float_info.max)
# Any value that must be looked at anew in each call. No shortcut is kept for one.
_UNFAMILIAR = object()
_MOST_WAYS = 16


def kinds_of(values: Iterable[Any]) -> list[Hashable]:
    """All that the door and the planner look at in each value."""
    return [
        (value.dtype, value.shape, value.strides, value.flags.aligned)
        if type(value) is ndarray
        else _other_kind(value)
        for value in values
    ]


def _other_kind(value: Any) -> Hashable:
    kind: type = type(value)
    if kind is SparseTensor:
        return copies_of(value).serial
    if kind is Copies:
        return Copies, value.serial
    if kind is SymmetricTensor:
        return value.dtype, value.shape
    if kind is dict:
        return (*value, *kinds_of(value.values()))
    if kind is float or kind is complex or (kind is int and abs(value) <= _LARGEST_NUMBER):
        return kind
    return _UNFAMILIAR


def is_plain(out: Any) -> bool:
    """Whether the kind of `out` tells all about it."""
    arrays = out.values() if type(out) is dict else [out]
    return out is None or all(type(array) is ndarray for array in arrays)


def passed_as_given(given: Sequence[Any], admitted: Iterable[Any]) -> bool:
    """Whether the door changed nothing, and so would not for other values of these kinds."""
    return _UNFAMILIAR not in kinds_of(given) and all(
        after is (copies_of(before) if type(before) is SparseTensor else before)
        for before, after in zip(given, admitted, strict=True)
    )


class Shortcut(Protocol):
    """A call that has been made before, with operands and an `out` of the same kinds."""

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        """What the call returns; or None, with nothing done, if it must go the long way."""


@record
class Fork:
    """A shortcut for each way in which operands that look alike have been the same."""

    sets: Lookalikes
    ways: dict[Aliases, Shortcut]

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        shortcut = self.ways.get(aliases_among(self.sets, operands))
        return shortcut and shortcut.run(operands, out)


def joined(old: Shortcut | None, new: Shortcut) -> Shortcut:
    """The one to keep, of two for the same kinds."""
    if isinstance(old, Fork) and isinstance(new, Fork) and len(old.ways) < _MOST_WAYS:
        return Fork(new.sets, old.ways | new.ways) if old.sets == new.sets else new
    return new


@record
class Packed:
    """A shortcut with symmetric operands or results, of which kernels see the unique entries."""

    inner: Shortcut
    plan: Plan
    symmetric: Collection[str]

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        result = self.inner.run([*map(unwrapped, operands)], out)
        if result is None:
            return None
        values = result if isinstance(result, Results) else [result]
        results = dict(zip(self.plan.results, values, strict=True))
        for name in results.keys() & self.symmetric:
            results[name] = as_symmetric(results[name], name, self.plan)
        return returned(results)


class Recorded:
    """The shortcut that runs a recording."""

    def __init__(
        self, recording: Recording, plan: Plan, follows_cores: bool, overlaps: Overlaps | None
    ) -> None:
        self._run, self._allocators, self._overlaps = recording.run, recording.allocators, overlaps
        self._names = tuple(plan.results)
        self._allocate = self._allocators[0] if len(self._names) == 1 else None
        self._cores = plan.machine.threads if follows_cores else 0

    def run(self, operands: Sequence[Any], out: Any) -> Any:
        if self._cores and self._cores != usable_cores():
            return None
        if self._allocate and out is None:
            result = self._allocate()
            return result if self._run(operands, (result,)) else None
        results: list[Any] = [None] * len(self._names)
        copied = []
        if overlaps := self._overlaps:
            arrays = (*out.values(),) if type(out) is dict else (out,)
            if (direct := overlaps.direct(operands, arrays)) is None:
                return None
            for number, array, is_direct in zip(overlaps.results, arrays, direct, strict=True):
                if is_direct:
                    results[number] = array
                else:
                    copied.append((number, array))
        for number, result in enumerate(results):
            if result is None:
                results[number] = self._allocators[number]()
        if not self._run(operands, results):
            return None
        for number, array in copied:
            array[...], results[number] = results[number], array
        return (
            results[0] if self._allocate else Results(dict(zip(self._names, results, strict=True)))
        )
