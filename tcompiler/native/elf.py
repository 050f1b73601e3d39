"""Mapping the usual kind of object code without LLVM, which takes longer to load than a call.

That kind is for x86-64 Linux, has only code and constants, and calls at most the C library.
"""

import ctypes
import mmap
import struct
from typing import NamedTuple

_X86_64_OBJECT = b"\x7fELF\x02\x01\x01" + bytes(9) + struct.pack("<HH", 1, 62)
_SYMBOLS, _RELOCATIONS, _ZEROS = 2, 4, 8
_WRITTEN, _LOADED = 1, 2
_PC32, _PLT32 = 2, 4
# A jump to the address that follows it, as the C library may be beyond the reach of a call.
_JUMP = b"\xff\x25\x00\x00\x00\x00"


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    target: int
    alignment: int
    entry_size: int


def mapped(code: bytes, symbol: str) -> int | None:
    """The address of `symbol` in a lasting copy of `code`; None if that takes a real linker."""
    if not code.startswith(_X86_64_OBJECT) or not (linked := _linked(code, symbol.encode())):
        return None
    image, start = linked
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(len(image))
    libc.mmap.restype = ctypes.c_ssize_t
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    base: int = libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, None)
    if base == -1:
        return None
    ctypes.memmove(base, bytes(image), len(image))
    if libc.mprotect(ctypes.c_void_p(base), size, mmap.PROT_READ | mmap.PROT_EXEC):
        libc.munmap(ctypes.c_void_p(base), size)
        return None
    return base + start


def _linked(code: bytes, wanted: bytes) -> tuple[bytearray, int] | None:
    """An image that runs from the start of any page, and the place of a symbol in it."""
    table, count = struct.unpack_from("<Q12xH", code, 40)
    headers = struct.iter_unpack("<IIQQQQIIQQ", code[table : table + 64 * count])
    sections = [*map(_Section._make, headers)]

    def content(section: _Section) -> bytes:
        return code[section.offset : section.offset + section.size]

    image, starts = bytearray(), dict[int, int]()
    for number, section in enumerate(sections):
        if section.flags & _LOADED:
            is_variable = section.flags & _WRITTEN or section.kind == _ZEROS
            if is_variable or section.alignment > mmap.PAGESIZE:
                return None
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += content(section)

    symbols = next(section for section in sections if section.kind == _SYMBOLS)
    names, places, found = content(sections[symbols.link]), list[int | None](), None
    for at, home, value in struct.iter_unpack("<I2xHQ8x", content(symbols)):
        name, place = names[at : names.index(0, at)], None
        if home in starts:
            place = starts[home] + value
        elif name and not home:
            try:
                function = ctypes.CDLL(None)[name.decode()]
            except AttributeError:
                return None
            place = len(image)
            image += _JUMP + struct.pack("<Q", ctypes.cast(function, ctypes.c_void_p).value)
        places.append(place)
        found = place if name == wanted else found

    jumps = max(starts[n] + sections[n].size for n in starts)
    for section in (s for s in sections if s.kind == _RELOCATIONS and s.target in starts):
        for offset, kind, number, addend in struct.iter_unpack("<QIIq", content(section)):
            at, place = starts[section.target] + offset, places[number]
            if place is None or not (kind == _PLT32 or (kind == _PC32 and place < jumps)):
                return None
            struct.pack_into("<i", image, at, place + addend - at)
    return None if found is None else (image, found)
