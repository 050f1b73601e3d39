"""A PE's memory: little-endian bytes, and beside them its pointers and DSDs, by address."""

import struct
from dataclasses import dataclass, field
from typing import Any

from tcompiler.backends.wse.emulator.csl import numerics
from tcompiler.backends.wse.emulator.csl.types import F16, F32, MEM1D, MEM4D, Type
from tcompiler.backends.wse.emulator.csl.values import Varying, gather, spread
from tcompiler.backends.wse.emulator.image import Region

NOWHERE = Region("a null pointer's target", 0, 0)
_FLOATS = {
    F32: ("I", numerics.f32_to_bits, numerics.f32_from_bits),
    F16: ("H", numerics.f16_to_bits, numerics.f16_from_bits),
}
_WORD = 8


class ConstantRegion(Region):
    """Code has the values of a constant folded into it, so it would miss a write here."""

    __slots__ = ()


def blank(type: Type) -> Any:
    """The scalar that zeroed memory holds."""
    if type.code:
        return {"float": 0.0, "bool": False}.get(type.kind, 0)
    if type.kind != "dsd":
        return (0, NOWHERE)
    return {MEM1D: (0, 0, 0, NOWHERE), MEM4D: (0, (0,), (0,), NOWHERE)}.get(type, (0, None, None))


def read(type: Type, data: bytearray, objects: dict[int, Any], address: int) -> Any:
    if type.kind == "struct":
        fields = zip(type.parts, type.numbers, strict=True)
        return tuple(read(part, data, objects, address + offset) for part, offset in fields)
    element, count = (type.element, type.count) if type.kind == "array" else (type, 1)
    if element in _FLOATS:
        code, _, from_bits = _FLOATS[element]
        items = tuple(map(from_bits, struct.unpack_from(f"<{count}{code}", data, address)))
    elif element.code:
        items = struct.unpack_from(f"<{count}{element.code}", data, address)
    elif element is type:
        return objects.get(address) or blank(type)
    else:
        items = tuple(
            read(element, data, objects, address + n * element.size) for n in range(count)
        )
    return items[0] if element is type else items


def write(type: Type, data: bytearray, objects: dict[int, Any], address: int, raw: Any) -> None:
    if type.kind == "struct":
        for part, offset, item in zip(type.parts, type.numbers, raw, strict=True):
            write(part, data, objects, address + offset, item)
        return
    element, items = (type.element, raw) if type.kind == "array" else (type, (raw,))
    if element in _FLOATS and (total := sum(items)) != total:
        code, to_bits, _ = _FLOATS[element]
        struct.pack_into(f"<{len(items)}{code}", data, address, *map(to_bits, items))
    elif element.code:
        struct.pack_into(f"<{len(items)}{element.code}", data, address, *items)
    elif element is type:
        objects[address] = raw
    else:
        for n, item in enumerate(items):
            write(element, data, objects, address + n * element.size, item)


@dataclass
class Contents:
    data: bytearray = field(default_factory=bytearray)
    objects: dict[int, Any] = field(default_factory=dict)

    def reaching(self, end: int) -> bytearray:
        self.data.extend(bytes(max(0, end - len(self.data))))
        return self.data


class InitialMemory:
    """Memory at the start. The PEs share one copy until something that varies is written."""

    def __init__(self, pes: int) -> None:
        self._pes, self._end = pes, _WORD
        self._copies = [Contents()]

    def allocate(self, name: str, size: int, alignment: int) -> Region:
        start = self._end + -self._end % max(alignment, _WORD)
        self._end = start + size
        return Region(name, start, self._end)

    def read(self, type: Type, address: Any) -> Any:
        count = self._pes if isinstance(address, Varying) else len(self._copies)
        copies = self._copies * (count // len(self._copies))
        return gather(
            [
                read(type, copy.reaching(at + type.size), copy.objects, at)
                for copy, at in zip(copies, spread(address, count), strict=True)
            ]
        )

    def write(self, type: Type, address: Any, raw: Any) -> None:
        if len(self._copies) == 1 and (isinstance(address, Varying) or isinstance(raw, Varying)):
            (one,) = self._copies
            self._copies = [Contents(one.data[:], {**one.objects}) for _ in range(self._pes)]
        count = len(self._copies)
        for copy, at, item in zip(
            self._copies, spread(address, count), spread(raw, count), strict=True
        ):
            write(type, copy.reaching(at + type.size), copy.objects, at, item)

    def finished(self) -> list[tuple[bytes, dict[int, Any]]]:
        """The bytes and objects of each PE."""
        size = self._end + -self._end % _WORD
        distinct: dict[bytes, bytes] = {}
        each = []
        for copy in self._copies:
            start = bytes(copy.data)
            if start not in distinct:
                distinct[start] = start.ljust(size, b"\0")
            each.append((distinct[start], copy.objects))
        return each * (self._pes // len(each))
