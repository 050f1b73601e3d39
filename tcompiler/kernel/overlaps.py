"""Where the arrays of a repeated call's `out` lie, against its operands and one another."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tcompiler.kernel.out import can_replace, checked_out, written_in_place
from tcompiler.native.memory import Array, address
from tcompiler.planner.plan import Plan


class _Reach(NamedTuple):
    """An array may share memory with another if it starts between these many bytes past it."""

    low: int
    high: int
    # It is right to write directly all the same, if the two start together.
    replaces: bool = False


class Overlaps:
    """For operands and an `out` of the kinds that it was made with."""

    def __init__(self, out: Any, plan: Plan, operands: Sequence[Any]) -> None:
        arrays = checked_out(out, plan.returned, ())
        self._dense = [n for n, operand in enumerate(operands) if type(operand) is np.ndarray]
        # For each array of `out`, the number of its result.
        self.results = [[*plan.results].index(name) for name in arrays]
        self._fits = [bool(written_in_place({name: a}, plan, ())) for name, a in arrays.items()]
        # Over each dense operand, and then over each earlier array.
        self._reaches = [
            [
                _reach(array, operands[n])._replace(
                    replaces=can_replace(array, name, operands[n], plan.operands[n], plan)
                )
                for n in self._dense
            ]
            + [_reach(array, earlier) for earlier in [*arrays.values()][:number]]
            for number, (name, array) in enumerate(arrays.items())
        ]
        self._last: tuple[list[int], list[bool] | None] = [], None

    def direct(self, operands: Sequence[Any], arrays: Sequence[Array]) -> list[bool] | None:
        """Whether each array can be written directly; None if they must be checked in full."""
        for array in arrays:
            if not array.flags.writeable:
                return None
        starts = [address(operands[n]) for n in self._dense]
        starts += map(address, arrays)
        if (last := self._last)[0] != starts:
            last = self._last = starts, self._decided(starts)
        return last[1]

    def _decided(self, starts: list[int]) -> list[bool] | None:
        first, direct = len(self._dense), [*self._fits]
        for number, reaches in enumerate(self._reaches):
            for other, (low, high, replaces) in enumerate(reaches):
                if low < (apart := starts[first + number] - starts[other]) < high:
                    if other >= first:
                        return None
                    direct[number] &= replaces and not apart
        return direct


def _reach(array: Array, other: Array) -> _Reach:
    (low, high), (other_low, other_high) = map(np.lib.array_utils.byte_bounds, (array, other))
    apart = address(array) - address(other)
    return _Reach(other_low - high + apart, other_high - low + apart)
