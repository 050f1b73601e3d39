"""DSD operations: checking their operands, writing their records, and their cost on memory."""

import math
import struct
from collections.abc import Sequence
from typing import Any

from tcompiler.backends.wse.emulator.image import Memory4d, Operation, Region
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.settings import Settings

_FLOAT_ACTIONS = {
    "fmov": at.MOVE,
    "fneg": at.NEGATE,
    "fabs": at.ABSOLUTE,
    "fadd": at.ADD,
    "fsub": at.SUBTRACT,
    "fmul": at.MULTIPLY,
    "fmax": at.MAXIMUM,
    "fmac": at.FMA,
}
# Each operation's action, and the `struct` code of its elements.
_OPERATIONS = {
    **{f"{name}s": (action, "f") for name, action in _FLOAT_ACTIONS.items()},
    **{f"{name}h": (action, "e") for name, action in _FLOAT_ACTIONS.items()},
    "mov32": (at.MOVE, "I"),
    "mov16": (at.MOVE, "H"),
    "add16": (at.INTEGER_ADD, "H"),
    "sub16": (at.INTEGER_SUBTRACT, "H"),
}
_WITHOUT_SIMD = ("fmacs", "fmuls")
_OPERAND_BYTES = 8 * at.OPERAND_WORDS


class Misuse(Exception):
    """The cause of a fault, to which the core adds the place."""


class Encoder:
    """Writes the record of one operation in the source, each time that it runs."""

    def __init__(self, operation: Operation, chip: Settings, words: memoryview) -> None:
        self._name, self._kinds, self._words = operation.name, operation.kinds, words
        self._action, code = _OPERATIONS[operation.name]
        self._size = struct.calcsize(code)
        self._wide = self._size == 4
        self._folds = self._kinds[:2] == ("pointer", "scalar") and len(self._kinds) == 3
        self._equal_extents = chip.equal_extents
        formats = {
            "scalar": f"{8 * at.VALUE}x{code}{_OPERAND_BYTES - 8 * at.VALUE - self._size}x",
            "mem4d": f"{at.OPERAND_WORDS}q",
        }
        operands = [formats.get(kind, f"3q{_OPERAND_BYTES - 24}x") for kind in self._kinds]
        unused = _OPERAND_BYTES * (4 - len(operands))
        self._pack = struct.Struct(f"={at.DESTINATION}q{''.join(operands)}{unused}x").pack_into
        # On memory, `lanes` elements take `beat` cycles.
        if self._folds or operation.name in _WITHOUT_SIMD:
            self.lanes, self.beat = 1, chip.serial_element_cycles
        else:
            self.lanes, self.beat = chip.peak_32bit if self._wide else chip.peak_16bit, 1

    def write(self, record: int, base: int, operands: Sequence[Any], origin: int = 0) -> int:
        """Give the number of elements. A fabric operand is its extent and its buffer."""
        size, count, equal = self._size, -1, True
        fields: list[Any] = []
        for kind, operand in zip(self._kinds, operands):  # noqa: B905
            if kind == "mem1d":
                first, extent, stride, (_, start, end) = operand
                stride *= size
                last, end = first + (extent - 1) * stride, end - size
                if not (start <= first <= end and start <= last <= end) and extent:
                    raise self._outside(min(first, last), max(first, last), operand[3])
                fields += (at.STRIDED, base + first, stride)
            elif kind == "scalar":
                fields.append(operand)
                continue
            elif kind == "pointer":
                first, region = operand
                if not region.start <= first <= region.end - size:
                    raise self._outside(first, first, region)
                fields += (at.FOLDED if self._folds else at.STRIDED, base + first, 0)
                continue
            elif kind == "mem4d":
                extent = math.prod(operand[1])
                fields += self._nested(operand, base)
            else:
                extent, buffer = operand
                fields += (at.FABRIC, buffer, 0)
            if count < 0:
                count = extent
            elif extent != count:
                equal = False
        if not equal:
            count = self._reconciled(operands)
        action = self._action
        if count < 0:
            count = 1
        elif count == 0 and self._folds:
            # Only the scalar is left to store.
            action, count, fields[4] = at.MOVE, 1, at.SCALAR
        self._pack(self._words, 8 * record, action, self._wide, count, 0, origin, *fields)
        return count

    def _nested(self, operand: Memory4d, base: int) -> list[int]:
        first, extents, strides, region = operand
        levels = [(n, stride * self._size) for n, stride in zip(extents, strides, strict=True)]
        reaches = [(extent - 1) * stride for extent, stride in levels]
        low = first + sum(reach for reach in reaches if reach < 0)
        high = first + sum(reach for reach in reaches if reach > 0)
        if all(extents) and not (region.start <= low and high <= region.end - self._size):
            raise self._outside(low, high, region)
        shape = [*reversed(levels), *[(1, 0)] * (4 - len(levels))]
        return [at.NESTED, base + first, 0, 0, *(word for level in shape for word in level)]

    def _outside(self, low: int, high: int, region: Region) -> Misuse:
        name, start, end = region
        if start == end:
            return Misuse(f"an operand of @{self._name} is out of bounds: it points at no array")
        return Misuse(
            f"an operand of @{self._name} is out of bounds: it reaches from element "
            f"{(low - start) // self._size} to {-((start - high) // self._size)} of {name}, "
            f"which has {(end - start) // self._size} elements of {8 * self._size} bits"
        )

    def _reconciled(self, operands: Sequence[Any]) -> int:
        extents: list[int] = [
            math.prod(operand[1]) if kind == "mem4d" else operand[kind == "mem1d"]
            for kind, operand in zip(self._kinds, operands, strict=True)
            if kind not in ("scalar", "pointer")
        ]
        # The vendor's tutorials send whole arrays through an output whose extent is 1.
        if self._kinds == ("fabout", "mem1d") and extents[0] == 1 < extents[1]:
            return extents[1]
        if self._equal_extents:
            raise Misuse(f"the extents of @{self._name} differ: {', '.join(map(str, extents))}")
        return min(extents)
