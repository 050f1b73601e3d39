"""The container of MATLAB's `.mat` files, versions 5 to 7: tagged elements that nest.

Every length is checked against the bytes that are there, so that a damaged file is refused.
"""

import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import IO, TypeAlias

import numpy as np

from tcompiler.errors import counted
from tcompiler.io.problems import Defect
from tcompiler.native.memory import Array, require
from tcompiler.records import record
from tcompiler.storage.elements import MAX_MODES

HEADER_BYTES, TEXT_BYTES = 128, 116
MOST_VARIABLE_BYTES = (1 << 31) - 1
CELL, STRUCT, OBJECT, SPARSE = 1, 2, 3, 5

_MATRIX, _COMPRESSED = 14, 15
_STORED_TYPES = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4"), 1))
_STORED_TYPES |= {9: "f8", 12: "i8", 13: "u8", 16: "u1"}
_CLASS_TYPES = dict(enumerate(("f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), 6))
_COMPLEX, _LOGICAL = 0x800, 0x200
_NAME_BYTES = 32

_Element: TypeAlias = tuple[int, memoryview]


def damaged(detail: str) -> Defect:
    return Defect(f"the .mat file is damaged or truncated ({detail}); get a new copy")


@record
class Matrix:
    """Any MATLAB value. Its content is decoded when it is asked for."""

    name: str
    flags: int
    shape: tuple[int, ...]
    _content: memoryview
    _byte_order: str

    @property
    def kind(self) -> int:
        return self.flags & 0xFF

    @property
    def is_numeric(self) -> bool:
        return self.kind in _CLASS_TYPES

    def array(self) -> Array:
        """A numeric value, in its own class: MATLAB may store whole numbers in a narrower one."""
        if not self.is_numeric:
            raise Defect("a field of the tensor is not a full numeric array; save it again")
        values = self._values(self._parts(), _CLASS_TYPES[self.kind], math.prod(self.shape))
        if len(values) != math.prod(self.shape):
            raise damaged(f"shape {self.shape} has {counted(len(values), 'value')}")
        try:
            return values.reshape(self.shape, order="F")
        except ValueError:
            raise damaged(f"shape {self.shape} is impossible") from None

    def compressed_columns(self) -> tuple[Array, Array, Array]:
        """The row indices, column pointers and values of a sparse matrix."""
        parts = self._parts()
        rows, pointers = (_numbers(_next(parts), self._byte_order) for _ in range(2))
        if len(self.shape) != 2 or {rows.dtype.kind, pointers.dtype.kind} - set("iu"):
            raise damaged("a sparse matrix has no indices")
        return rows, pointers, self._values(parts, "f8", int(pointers.max(initial=0)))

    def cells(self) -> list["Matrix"]:
        if self.kind != CELL:
            raise Defect("the factors of the tensor are not a cell array; save it again")
        return [_matrix(part, self._byte_order) for part in self._parts()]

    def fields(self) -> dict[str, "Matrix"]:
        """The fields of a single structure or object, or else none."""
        if self.kind not in (STRUCT, OBJECT) or math.prod(self.shape) != 1:
            return {}
        parts = self._parts()
        if self.kind == OBJECT:
            _next(parts)
        widths, text = _integers(_next(parts), self._byte_order), bytes(_next(parts)[1])
        step = max(widths[0] if widths else 0, 1)
        names = (_text(text[start : start + step]) for start in range(0, len(text), step))
        return {name: _matrix(_next(parts), self._byte_order) for name in names}

    def _parts(self) -> Iterator[_Element]:
        return _elements(self._content, self._byte_order)

    def _values(self, parts: Iterator[_Element], code: str, count: int) -> Array:
        dtype, (stored, data) = np.dtype(bool if self.flags & _LOGICAL else code), _next(parts)
        # MATLAB tags the one-byte values of a logical sparse matrix as doubles.
        if dtype.kind == "b" and len(data) < 8 * count:
            stored = 2 if stored == 9 else stored
        real = _numbers((stored, data), self._byte_order)
        if self.flags & _COMPLEX:
            dtype = np.dtype(np.complex64 if code == "f4" else np.complex128)
        require(len(real) * dtype.itemsize, f"an array of {len(real):,} values")
        with np.errstate(all="ignore"):
            values = real.astype(dtype)
            if self.flags & _COMPLEX:
                if len(imaginary := _numbers(_next(parts), self._byte_order)) != len(real):
                    raise damaged("real and imaginary parts differ in length")
                values.imag = imaginary
        return values


def variables(file: IO[bytes], wanted: str | None) -> Iterator[Matrix]:
    """The named values of a file. Those that are not `wanted` have no content."""
    length = file.seek(0, 2)
    file.seek(0)
    order = {b"IM": "<", b"MI": ">"}.get(file.read(HEADER_BYTES)[HEADER_BYTES - 2 :])
    if order is None:
        raise damaged("the header is incomplete")
    while tag := file.read(8):
        kind, size = struct.unpack(order + "II", tag.ljust(8, b"\xff"))
        if size > length - file.tell():
            raise damaged(f"a variable declares {size:,} bytes, and fewer follow")
        require(size, "a variable")
        data = file.read(size)
        element = _inflated(data, order) if kind == _COMPRESSED else (kind, memoryview(data))
        matrix = _matrix(element, order)
        if wanted not in (None, matrix.name):
            matrix = Matrix(matrix.name, 0, matrix.shape, memoryview(b""), order)
        if matrix.name:
            yield matrix


def _inflated(data: bytes, order: str) -> _Element:
    try:
        member = zlib.decompressobj()
        kind, size = struct.unpack(order + "II", member.decompress(data, 8))
        require(min(size, 1032 * len(data)), "a variable")
        content = member.decompress(member.unconsumed_tail, size + 8)
    except (zlib.error, struct.error) as error:
        raise damaged(str(error)) from None
    if not member.eof:
        raise damaged("compressed data does not end where it should")
    return kind, memoryview(content)[:size]


def _elements(data: memoryview, order: str) -> Iterator[_Element]:
    at = 0
    while at + 8 <= len(data):
        kind, size = struct.unpack_from(order + "II", data, at)
        # Up to four bytes may share a word with their tag.
        kind, size, start = (
            (kind & 0xFFFF, kind >> 16, at + 4) if kind >> 16 else (kind, size, at + 8)
        )
        if start + size > len(data):
            raise damaged(f"an element declares {size:,} bytes, and fewer follow")
        yield kind, data[start : start + size]
        at = start + size + -(start + size) % 8


def _next(parts: Iterator[_Element]) -> _Element:
    if (part := next(parts, None)) is None:
        raise damaged("a variable is incomplete")
    return part


def _numbers(element: _Element, order: str) -> Array:
    kind, data = element
    if kind not in _STORED_TYPES or len(data) % int(_STORED_TYPES[kind][1]):
        raise damaged(f"expected numbers and found {counted(len(data), 'byte')} of type {kind}")
    return np.frombuffer(data, order + _STORED_TYPES[kind])


def _integers(element: _Element, order: str) -> list[int]:
    numbers = _numbers(element, order)
    if numbers.dtype.kind == "f" or len(numbers) > MAX_MODES or (numbers < 0).any():
        raise damaged("the sizes of a variable are impossible")
    return list(map(int, numbers))


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode(errors="replace")


def _matrix(element: _Element, order: str) -> Matrix:
    kind, data = element
    if kind != _MATRIX:
        raise damaged(f"expected a variable and found type {kind}")
    if not data:
        return Matrix("", 6, (0, 0), memoryview(_element(9, b"", order)), order)
    parts = _elements(data, order)
    flags, second = (*_integers(_next(parts), order), 0)[0], _next(parts)
    # An object of a classdef class has no sizes, and its content is undocumented.
    if flags & 0xFF > max(_CLASS_TYPES) + 1:
        return Matrix(_text(bytes(second[1])), flags, (), data[:0], order)
    shape, name = tuple(_integers(second, order)), bytes(_next(parts)[1])
    return Matrix(_text(name), flags, shape, data[_length_of(data, 3, order) :], order)


def _length_of(data: memoryview, count: int, order: str) -> int:
    """The bytes that the first `count` elements take, which are known to be there."""
    at = 0
    for _ in range(count):
        kind, size = struct.unpack_from(order + "II", data, at)
        at += 8 if kind >> 16 else 8 + size + -size % 8
    return at


def header(text: str) -> bytes:
    return text.encode().ljust(TEXT_BYTES) + bytes(8) + b"\x00\x01IM"


def compressed(variable: bytes) -> bytes:
    data = zlib.compress(variable, 1)
    return struct.pack("<II", _COMPRESSED, len(data)) + data


def pack_array(name: str, array: Array) -> bytes:
    """A numeric array of at least two modes."""
    code = _code(array.real)
    kind = next(kind for kind, known in _CLASS_TYPES.items() if known == code)
    return _pack(name, (kind | _flags(array), 0), array.shape, _pack_values(array))


def pack_sparse(
    name: str, shape: tuple[int, ...], rows: Array, pointers: Array, values: Array
) -> bytes:
    indices = [_pack_numbers(array.astype(np.int32)) for array in (rows, pointers)]
    flags = (SPARSE | _flags(values), max(len(values), 1))
    return _pack(name, flags, shape, indices + _pack_values(values))


def pack_struct(name: str, fields: Mapping[str, Array]) -> bytes:
    names = b"".join(field.encode().ljust(_NAME_BYTES, b"\0") for field in fields)
    content = [struct.pack("<HHi", 5, 4, _NAME_BYTES), _element(1, names)]
    return _pack(name, (STRUCT, 0), (1, 1), content + [pack_array("", a) for a in fields.values()])


def _code(array: Array) -> str:
    return "u1" if array.dtype.kind == "b" else array.dtype.str[1:]


def _flags(values: Array) -> int:
    return {"c": _COMPLEX, "b": _LOGICAL}.get(values.dtype.kind, 0)


def _pack_values(values: Array) -> list[bytes]:
    parts = [values.real, values.imag] if values.dtype.kind == "c" else [values]
    return [_pack_numbers(part) for part in parts]


def _pack_numbers(array: Array) -> bytes:
    code = _code(array)
    kind = next(kind for kind, known in _STORED_TYPES.items() if known == code)
    _check_length(array.nbytes)
    return _element(kind, array.astype("<" + code, copy=False).tobytes("F"))


def _pack(name: str, flags: tuple[int, int], shape: tuple[int, ...], content: list[bytes]) -> bytes:
    _check_length(max(sum(map(len, content)), *shape))
    opening = [_pack_numbers(np.array(flags, np.uint32)), _pack_numbers(np.array(shape, np.int32))]
    return _element(_MATRIX, b"".join([*opening, _element(1, name.encode()), *content]))


def _check_length(length: int) -> None:
    if length > MOST_VARIABLE_BYTES:
        raise Defect("a .mat variable holds at most 2 GiB; write to .npz or .tns")


def _element(kind: int, data: bytes, order: str = "<") -> bytes:
    return b"".join([struct.pack(order + "II", kind, len(data)), data, bytes(-len(data) % 8)])
