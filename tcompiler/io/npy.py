"""NumPy's `.npy` format. Nothing is ever unpickled."""

import io
import math
import warnings
from typing import BinaryIO, Literal

import numpy as np
from numpy.lib import format as numpy_format

from tcompiler.io.options import Options, Shape, Tensor
from tcompiler.io.problems import Defect
from tcompiler.io.sink import Sink
from tcompiler.io.source import Source
from tcompiler.native.memory import Array, DType, allocate
from tcompiler.storage.elements import MAX_MODES, element_type

_MOST_BYTES = np.iinfo(np.intp).max


def read(source: Source, options: Options) -> Array:
    return read_array(source, options)


def mapped(source: Source, options: Options) -> Array:
    """The array of a plain file, which stays on the disk until its parts are used."""
    head = io.BytesIO(source.head)
    shape, fortran_order, stored = _checked_header(head, options)
    size, found = math.prod(shape) * stored.itemsize, source.most_bytes - head.tell()
    if found != size:
        raise _wrong_length(shape, size, "fewer" if found < size else "more")
    if not size:
        return np.empty(shape, stored)
    order: Literal["C", "F"] = "F" if fortran_order else "C"
    return np.memmap(source.name, stored, "r", head.tell(), shape, order)


def read_array(source: Source, tensor_options: Options | None = None) -> Array:
    """An array of any plain type or, given options, one that is a tensor and agrees with them."""
    head = io.BytesIO(source.head)
    shape, fortran_order, stored = _checked_header(head, tensor_options)
    dtype = stored.newbyteorder("=")
    size, found = math.prod(shape) * dtype.itemsize, -head.tell()
    if size - found > source.most_bytes:
        raise _wrong_length(shape, size, "fewer")
    array = allocate(shape[::-1] if fortran_order else shape, dtype, f"an array of shape {shape}")
    target = array.reshape(-1).view(np.uint8).data
    for chunk in source.chunks:
        data, start, found = memoryview(chunk)[max(-found, 0) :], max(found, 0), found + len(chunk)
        if found > size:
            raise _wrong_length(shape, size, "more")
        target[start:found] = data
    if found < size:
        raise _wrong_length(shape, size, "fewer")
    if not stored.isnative:
        array.byteswap(inplace=True)
    return array.T if fortran_order else array


def write(sink: Sink, tensor: Tensor) -> None:
    np.save(sink.file, tensor, allow_pickle=False)


def _checked_header(head: BinaryIO, tensor_options: Options | None) -> tuple[Shape, bool, DType]:
    shape, fortran_order, stored = _header(head)
    if stored.hasobject:
        raise Defect("the array holds Python objects, which are never loaded; save it as numbers")
    if tensor_options:
        element_type(stored, "the array")
        tensor_options.confirm(shape)
    if stored.kind == "V" or not stored.itemsize:
        raise Defect(f"the array has element type {stored}; save plain numbers or text")
    return shape, fortran_order, stored


def _header(head: BinaryIO) -> tuple[Shape, bool, DType]:
    try:
        major, _ = numpy_format.read_magic(head)
        # Version 3 differs from 2 only in the names of fields, which no tensor has.
        parse = {1: numpy_format.read_array_header_1_0}.get(
            major, numpy_format.read_array_header_2_0
        )
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = parse(head)
    # NumPy evaluates the header as a Python literal, which can fail in almost any way.
    except Exception:
        raise Defect("the .npy header is damaged or truncated; save the array again") from None
    if major not in (1, 2, 3):
        raise Defect(f".npy version {major} is unknown; save the array with numpy.save")
    cells = math.prod(extent or 1 for extent in shape)
    if len(shape) > MAX_MODES or min(shape, default=0) < 0 or cells > _MOST_BYTES:
        raise Defect("the .npy header declares an impossible shape; save the array again")
    return tuple(map(int, shape)), fortran_order, dtype


def _wrong_length(shape: Shape, size: int, found: str) -> Defect:
    remedy = "it is truncated, so get a new copy" if found == "fewer" else "save one array a file"
    return Defect(f"shape {shape} takes {size:,} bytes, and the file holds {found}; {remedy}")
