"""Clearing, copying, adding and checking dense arrays. Strides are in elements."""

from tcompiler.backends.cpu.export.interface import (
    BOOLEAN,
    COMPLEX,
    OUT_OF_RANGE,
    REAL,
    SIGNED,
    SIZE_BITS,
)
from tcompiler.backends.cpu.export.runtime.memory import fail
from tcompiler.backends.cpu.export.runtime.primitives import (
    add_line,
    add_reals,
    load,
    move,
    stack,
    store,
    zero,
)
from tcompiler.backends.cpu.export.runtime.records import MOST_LEVELS, WORD, At, record
from tcompiler.backends.cpu.export.runtime.threads import in_parts, parts_for
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.cuts import BYTES_A_THREAD

_TRANSFER = record("element", "adds", "to", "origin", "axes", "last_axis")
# Its steps are in bytes.
_AXIS = record("length", "to_step", "origin_step")


def clear(run: At, address: At, size: int) -> None:
    if size > 0:
        in_parts(run, _clear_part, address, size, parts_for(run, size, BYTES_A_THREAD))


def _clear_part(frame: At) -> None:
    zero(frame.work + frame.low, frame.high - frame.low)


def copy_element(target: At, place: int, source: At, index: int, size: int) -> None:
    if size == WORD:
        target[place] = source[index]
    elif size > WORD:
        target[2 * place], target[2 * place + 1] = source[2 * index], source[2 * index + 1]
    else:
        store(target, place, size, load(source, index, size))


def part_bytes(type: int) -> int:
    """The size of an element, or of each half of a complex one."""
    return (type & SIZE_BITS) >> (type > COMPLEX)


def add_elements(type: int, target: At, source: At, count: int) -> None:
    """Add one run of elements to another, as NumPy's `+=` does."""
    size, end = part_bytes(type), target + count * (type & SIZE_BITS)
    while type > REAL and target + CACHE_LINE <= end:
        add_line(target, source, size)
        target, source = target + CACHE_LINE, source + CACHE_LINE
    while target < end:
        a, b = load(target, 0, size), load(source, 0, size)
        total = add_reals(a, b, size) if type > REAL else a | b if type == BOOLEAN + 1 else a + b
        store(target, 0, size, total)
        target, source = target + size, source + size


def transfer(
    run: At,
    type: int,
    order: int,
    shape: At,
    target: At,
    target_strides: At,
    source: At,
    source_strides: At,
    adds: int,
) -> None:
    """Copy an array to another, or add it."""
    axes, size = stack(_AXIS * 2 * MOST_LEVELS), type & SIZE_BITS
    axis, total = axes, size
    axis.length, axis.to_step, axis.origin_step = 1, size, size
    for mode in range(order):
        length, to, origin = shape[mode], target_strides[mode] * size, source_strides[mode] * size
        total *= length
        if length > 1:
            runs_on = axis.to_step == to * length and axis.origin_step == origin * length
            if axis.length > 1 and not runs_on:
                axis += _AXIS * WORD
                axis.length = 1
            axis.length, axis.to_step, axis.origin_step = axis.length * length, to, origin
    if total:
        parts = parts_for(run, total, BYTES_A_THREAD)
        in_parts(run, _transfer_part, [type, adds, target, source, axes, axis], axes.length, parts)


def _transfer_part(frame: At) -> None:
    work, low = frame.work, frame.low
    axis = work.axes
    target, source = work.to + low * axis.to_step, work.origin + low * axis.origin_step
    _transfer_along(work, axis, frame.high - low, target, source)


def _transfer_along(work: At, axis: At, count: int, target: At, source: At) -> None:
    size, inner, adds = work.element & SIZE_BITS, axis + _AXIS * WORD, work.adds
    to, origin, is_last = axis.to_step, axis.origin_step, axis == work.last_axis
    if is_last and to == origin == size:
        if adds:
            add_elements(work.element, target, source, count)
        else:
            move(target, source, count * size)
        return
    for _ in range(count):
        if not is_last:
            _transfer_along(work, inner, inner.length, target, source)
        elif adds:
            add_elements(work.element, target, source, 1)
        else:
            copy_element(target, 0, source, 0, size)
        target, source = target + to, source + origin


def magnitude(type: int, values: At, part: int) -> int:
    """Zero if one part of an element is; and above the bits of infinity if it is a NaN."""
    size = part_bytes(type)
    bits: int = load(values, part, size)
    return bits & ((1 << (8 * size - 1)) - 1) if type > REAL else bits


def holds_nan(type: int, values: At, count: int) -> bool:
    infinity = 0x7FF << 52 if part_bytes(type) == WORD else 0xFF << 23
    part, parts = 0, count << (type > COMPLEX)
    while part < parts and magnitude(type, values, part) <= infinity:
        part += 1
    return part < parts


def integer_at(type: int, values: At, index: int) -> int:
    size = type & SIZE_BITS
    spare = 8 * (WORD - size) if type - size == SIGNED else 0
    bits: int = load(values, index, size)
    return bits << spare >> spare


def check_range(
    run: At, type: int, values: At, count: int, step: int, extent: int, message: str
) -> None:
    size = type & SIZE_BITS
    # Read as unsigned, a negative number is larger than any that its type can hold.
    limit = min(extent, 1 << (8 * size - 1)) if SIGNED < type < SIGNED + WORD else extent
    for index in range(count):
        if not 0 <= load(values, index * step, size) < limit:
            fail(run, OUT_OF_RANGE, message, integer_at(type, values, index * step), extent)
