"""DSD operations: checking their operands, writing their records, and their cost on memory."""

import functools
import math
import struct
import types
from collections.abc import Callable, Sequence
from typing import Any

from tcompiler.backends.wse.emulator.csl.numerics import f16_to_bits, f32_to_bits
from tcompiler.backends.wse.emulator.image import Memory4d, OperandKind, Operation, Region
from tcompiler.backends.wse.emulator.machine import records as at
from tcompiler.backends.wse.emulator.settings import Settings
from tcompiler.errors import counted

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
NO_INDEX = "a DSD has .wavelet_index_offset, and this operation has no .index"


class Misuse(Exception):
    """The cause of a fault, to which the core adds the place."""


@functools.cache
def _writer(kinds: tuple[OperandKind, ...], size: int, folds: bool) -> types.CodeType:
    """The code of `Encoder.write` for such operands. A loop over them would take twice as long."""
    lines = ["".join(f"operand{n}, " for n in range(len(kinds))) + "= operands"]
    extents, fields, payloads = [], [], []
    for n, kind in enumerate(kinds):
        operand, first, extent, stride = (f"{x}{n}" for x in ("operand", "at", "extent", "stride"))
        extents += [extent] * (kind not in ("scalar", "pointer"))
        if kind == "mem1d":
            lines += [
                f"try: {first}, {extent}, {stride}, region = {operand}",
                f"except ValueError: raise Misuse({NO_INDEX!r})",
                f"start, end, {stride} = region[1], region[2] - {size}, {stride} * {size}",
                f"last = {first} + ({extent} - 1) * {stride}",
                f"if not (start <= {first} <= end and start <= last <= end) and {extent}:",
                f"    raise outside(min({first}, last), max({first}, last), region)",
            ]
            fields.append(f"{at.STRIDED}, base + {first}, {stride}")
        elif kind == "pointer":
            lines += [
                f"{first}, region = {operand}",
                f"if not region[1] <= {first} <= region[2] - {size}:",
                f"    raise outside({first}, {first}, region)",
            ]
            fields.append(f"{at.FOLDED if folds else at.STRIDED}, base + {first}, 0")
        elif kind == "mem4d":
            lines.append(f"{extent} = prod({operand}[1])")
            fields.append(f"*nested({operand}, base)")
        elif kind == "scalar":
            fields.append(operand)
            # Programs carry integers in floats, and `struct` would change the bits of a NaN.
            value = at.DESTINATION + n * at.OPERAND_WORDS + at.VALUE
            payloads.append(f"if {operand} != {operand}: words[record + {value}] = bits({operand})")
        else:
            lines.append(f"{extent}, {first}, {stride} = {operand}")
            fields.append(f"{at.FABRIC}, {first}, {stride}")
    extents = extents or ["1"]
    lines += [
        f"count = {extents[0]} if {' == '.join([*extents, extents[0]])} else reconciled(operands)",
        "try:",
        f"    pack(words, 8 * record, action, {size // 4}, count, 0, origin, {', '.join(fields)})",
        "except overflow: raise Misuse('an operand has an extent or address of over 64 bits')",
        *payloads,
        "return count",
    ]
    source = "\n    ".join(["def write(record, base, operands, origin):", *lines])
    return compile(source, "<DSD operation>", "exec")


class Encoder:
    """Writes the record of one operation in the source, each time that it runs.

    `write(record, base, operands, origin)` gives the number of elements. `base` is where the PE's
    memory lies, and a fabric operand is its extent, its buffer, and bits to set in each wavelet.
    """

    def __init__(self, operation: Operation, chip: Settings, words: memoryview) -> None:
        self._name, self._kinds = operation.name, operation.kinds
        action, code = _OPERATIONS[operation.name]
        self._size, self._equal_extents = struct.calcsize(code), chip.equal_extents
        folds = self._kinds[:2] == ("pointer", "scalar") and len(self._kinds) == 3
        formats = {
            "scalar": f"{8 * at.VALUE}x{code}{_OPERAND_BYTES - 8 * at.VALUE - self._size}x",
            "mem4d": f"{at.OPERAND_WORDS}q",
        }
        operands = [formats.get(kind, f"3q{_OPERAND_BYTES - 24}x") for kind in self._kinds]
        unused = _OPERAND_BYTES * (4 - len(operands))
        names: dict[str, Any] = {
            "pack": struct.Struct(f"={at.DESTINATION}q{''.join(operands)}{unused}x").pack_into,
            "words": words,
            "action": action,
            "prod": math.prod,
            "bits": f32_to_bits if self._size == 4 else f16_to_bits,
            "overflow": struct.error,
            "Misuse": Misuse,
            "nested": self._nested,
            "outside": self._outside,
            "reconciled": self._reconciled,
        }
        exec(_writer(self._kinds, self._size, folds), names)
        self.write: Callable[[int, int, Sequence[Any], int], int] = names["write"]
        # On memory, `lanes` elements take `beat` cycles.
        if folds or operation.name in _WITHOUT_SIMD:
            self.lanes, self.beat = 1, chip.serial_element_cycles
        else:
            self.lanes, self.beat = chip.peak_32bit if self._size == 4 else chip.peak_16bit, 1

    def _nested(self, operand: Memory4d, base: int) -> list[int]:
        if operand[4:]:
            raise Misuse(NO_INDEX)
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
            f"which has {counted((end - start) // self._size, 'element')} of {8 * self._size} bits"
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
            raise Misuse(
                f"the extents of @{self._name} differ: {', '.join(map(str, extents))}; "
                "to take the shortest, set equal_extents to false"
            )
        return min(extents)
