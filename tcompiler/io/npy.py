"""NumPy's `.npy` format. Nothing is ever unpickled."""

import io
import math
import warnings
from typing import IO, BinaryIO, Literal, NamedTuple

import numpy as np
from numpy.lib import format as numpy_format

from tcompiler.io.options import Options, Shape, Tensor
from tcompiler.io.problems import Defect
from tcompiler.io.sink import Sink
from tcompiler.io.source import CHUNK_BYTES, Source
from tcompiler.io.team import ReadingTeam
from tcompiler.native.memory import Array, DType, allocate
from tcompiler.storage.elements import MAX_MODES, element_type

_MOST_BYTES = np.iinfo(np.intp).max


class Part(NamedTuple):
    """A member's part of an array of `shape`, which begins at `start`."""

    array: Array
    start: int
    shape: Shape
    order: str


def read(source: Source, options: Options) -> Array:
    run = read_part(source, source.team, None, options)
    array: Array = source.team.dense(run.array, run.shape, run.order)
    return array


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


def read_part(
    source: Source, team: ReadingTeam, axis: int | None, tensor_options: Options | None = None
) -> Part:
    """A member's slices along `axis`, or with None, its flat run of the values as they are stored.

    Given options, the array must be a tensor and agree with them.
    """
    head = io.BytesIO(source.head)
    shape, fortran_order, stored = _checked_header(head, tensor_options)
    dtype, order = stored.newbyteorder("="), "F" if fortran_order else "C"
    size, skipped = math.prod(shape) * dtype.itemsize, head.tell()
    if size + skipped > source.most_bytes:
        raise _wrong_length(shape, size, "fewer")
    extents = [math.prod(shape)] if axis is None else [*(shape[::-1] if fortran_order else shape)]
    start, spans = 0, [(0, size)]
    if team.size > 1 and (axis or 0) < len(extents):
        cut = 0 if axis is None else len(shape) - 1 - axis if fortran_order else axis
        start, stop = team.run_of(extent := extents[cut])
        step, extents[cut] = math.prod(extents[cut + 1 :]) * dtype.itemsize, stop - start
        firsts = range(0, size, extent * step) if size else ()
        spans = [(first + start * step, first + stop * step) for first in firsts]
    array = allocate(tuple(extents), dtype, f"an array of shape {shape}")
    chunks, found = source.chunks, -skipped
    if source.team.size > 1 and source.is_plain_file and spans:
        found = spans[0][0]
        chunks = source.between(skipped + found, source.stored_bytes)
    target, spans = array.reshape(-1).view(np.uint8).data, spans[::-1]
    for chunk in chunks:
        at, found = found, found + len(chunk)
        if found > size:
            raise _wrong_length(shape, size, "more")
        while spans and spans[-1][0] <= found:
            low, high = spans[-1]
            data = memoryview(chunk)[max(low - at, 0) : high - at]
            target[: len(data)], target = data, target[len(data) :]
            if high > found:
                break
            spans.pop()
        # The last member sees to the length and the checksum.
        if not spans and not team.is_last:
            break
    else:
        if found < size:
            raise _wrong_length(shape, size, "fewer")
    if not stored.isnative:
        array.byteswap(inplace=True)
    return Part(array.T if fortran_order else array, start, shape, order)


def write(sink: Sink, tensor: Tensor) -> None:
    array = np.asarray(tensor)
    if not (array.size and array.flags.forc):
        np.save(sink.file, array, allow_pickle=False)
        return
    # NumPy would copy it in pieces of 16 MiB, as the file is not one that it writes to directly.
    numpy_format.write_array_header_1_0(sink.file, numpy_format.header_data_from_array_1_0(array))
    sink.file.write(array.ravel("K").view(np.uint8).data)


def write_stacked(file: IO[bytes], rows: tuple[Array, ...]) -> None:
    """The matrix of these rows, without making it."""
    dtype, length = np.result_type(*rows), len(rows[0])
    header = {"descr": dtype.str, "fortran_order": False, "shape": (len(rows), length)}
    numpy_format.write_array_header_1_0(file, header)
    for row in rows:
        for start in range(0, length, CHUNK_BYTES):
            file.write(row[start : start + CHUNK_BYTES].astype(dtype).data)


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
