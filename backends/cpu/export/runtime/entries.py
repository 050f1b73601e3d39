"""Lists of entries, and the steps that go through one: converting, slicing and mirroring.

A list is a COO tensor in mode order, whose entries may be in any order.
"""

from tcompiler.backends.cpu.export.interface import (
    COMPLEX,
    SIZE_BITS,
    SORTED,
    TILES,
    WITHIN_BLOCK,
)
from tcompiler.backends.cpu.export.runtime.arrays import (
    add_elements,
    copy_element,
    magnitude,
)
from tcompiler.backends.cpu.export.runtime.building import assemble
from tcompiler.backends.cpu.export.runtime.memory import discard, discard_one, obtain
from tcompiler.backends.cpu.export.runtime.primitives import load, move, stack, store, zero
from tcompiler.backends.cpu.export.runtime.records import MOST_LEVELS, VAST, WORD, At
from tcompiler.backends.cpu.export.runtime.trees import (
    ascend,
    check_count,
    count_from,
    count_values,
    descend,
    group_end,
    has_format,
    is_dense,
    level_at,
    level_extent,
    level_width,
    new_tensor,
    search,
    width_for,
)

# Entries that may not be wanted are listed so many at a time.
_CHUNK = 1 << 12


def _regrown(run: At, listed: At, array: At, width: int) -> At:
    larger = obtain(run, listed, listed.room * width)
    move(larger, array, count_values(listed) * width)
    discard_one(run, listed, array)
    return larger


def _make_room(run: At, listed: At, more: int) -> None:
    needed = count_values(listed) + more
    if needed <= listed.room:
        return
    check_count(run, needed)
    listed.room = max(needed, listed.room + (listed.room >> 1))
    listed.values = _regrown(run, listed, listed.values, listed.type & SIZE_BITS)
    for mode in range(listed.order):
        level = level_at(listed, mode)
        level.coordinates = _regrown(run, listed, level.coordinates, level_width(listed, level))


def _row_at(listed: At, entry: int, row: At) -> None:
    for mode in range(listed.order):
        row[mode] = load(level_at(listed, mode).coordinates, entry, width_for(listed.shape[mode]))


def _put(listed: At, entry: int, row: At, values: At, index: int) -> None:
    for mode in range(listed.order):
        store(level_at(listed, mode).coordinates, entry, width_for(listed.shape[mode]), row[mode])
    copy_element(listed.values, entry, values, index, listed.type & SIZE_BITS)


def _append(run: At, listed: At, row: At, values: At, index: int) -> None:
    _make_room(run, listed, 1)
    entry = count_values(listed)
    _put(listed, entry, row, values, index)
    count_from(listed, 0, entry + 1)


def _list_level(tensor: At, position: int, first: int, stop: int, column: At, width: int) -> None:
    """What one level says of the coordinates of some values."""
    level, last = level_at(tensor, position), tensor.depth - 1
    extent, own_width = level_extent(tensor, level), level_width(tensor, level)
    is_leaf = group_end(tensor, position) > last and not is_dense(level)
    if is_leaf and width == own_width:
        move(column, level.coordinates + first * width, (stop - first) * width)
        return
    node, value, is_within = (
        ascend(tensor, first, last, position),
        first,
        level.kind == WITHIN_BLOCK,
    )
    while value < stop:
        end = min(descend(tensor, node + 1, position, last), stop)
        key = node % extent if is_dense(level) else load(level.coordinates, node, own_width)
        whole = key * level.block
        for place in range(value - first, end - first):
            store(column, place, width, load(column, place, width) + key if is_within else whole)
        node, value = node + 1, end


def append_entries(
    run: At, listed: At, tensor: At, cut: At, low: int, high: int, shift: int
) -> None:
    """Those whose coordinates in the modes that `cut` flags lie in a range, moved by `shift`."""
    last, root, size = tensor.depth - 1, tensor.levels, tensor.type & SIZE_BITS
    first, stop = 0, count_values(tensor)
    if cut and cut[root.mode] and root.block == 1 and tensor.flags & SORTED:
        first, stop = min(low, root.count), min(high, root.count)
        if not is_dense(root):
            first = search(root.coordinates, level_width(tensor, root), root.count, low)
            stop = search(root.coordinates, level_width(tensor, root), root.count, high)
        first, stop = descend(tensor, first, 0, last), descend(tensor, stop, 0, last)
    sifts, row = cut or level_at(tensor, last).kind == WITHIN_BLOCK, stack(MOST_LEVELS)
    while first < stop:
        end = min(first + _CHUNK, stop) if cut else stop
        _make_room(run, listed, end - first)
        start = count_values(listed)
        for position in range(root.kind == TILES, last + 1):
            column = level_at(listed, level_at(tensor, position).mode)
            width = level_width(listed, column)
            _list_level(tensor, position, first, end, column.coordinates + start * width, width)
        kept = start
        if not sifts:
            move(listed.values + start * size, tensor.values + first * size, (end - first) * size)
            kept += end - first
        for value in range(first, end if sifts else first):
            _row_at(listed, start + value - first, row)
            wanted = not tensor.stored or load(tensor.stored, value, 1)
            for mode in range(listed.order):
                wanted = wanted and row[mode] < tensor.shape[mode]
                if cut and cut[mode]:
                    wanted = wanted and low <= row[mode] < high
                    row[mode] += shift
            if wanted:
                _put(listed, kept, row, tensor.values, value)
                kept += 1
        count_from(listed, 0, kept)
        first = end


def _entries_of(run: At, tensor: At) -> At:
    listed = new_tensor(run, tensor.type, tensor.order, tensor.shape, 0)
    if group_end(tensor, 0) < tensor.depth:
        append_entries(run, listed, tensor, 0, 0, 0, 0)
        return listed
    for position in range(tensor.depth):
        level = level_at(tensor, position)
        level_at(listed, level.mode).coordinates = level.coordinates
    listed.values = tensor.values
    count_from(listed, 0, count_values(tensor))
    return listed


def converted(run: At, tensor: At, format: At) -> At:
    return assemble(run, _entries_of(run, tensor), tensor.shape, format)


def copy_in(tensor: At, format: At) -> At:
    """The tensor or the prepared copy of it that has this format, or zero."""
    while tensor and not has_format(tensor, format):
        tensor = tensor.copies
    return tensor


def in_format(run: At, tensor: At, format: At) -> At:
    return copy_in(tensor, format) or converted(run, tensor, format)


def slice_of(run: At, tensor: At, cut: At, low: int, high: int, shape: At, format: At) -> At:
    listed = new_tensor(run, tensor.type, tensor.order, tensor.shape, 0)
    append_entries(run, listed, tensor, cut, low, high, -low)
    return assemble(run, listed, shape, format)


def append_slice(run: At, listed: At, part: At, cut: At, low: int) -> None:
    append_entries(run, listed, part, cut, 0, VAST, low)


def to_dense(run: At, tensor: At, values: At, flags: At) -> None:
    """Both arrays are row-major, and start as zeros."""
    listed, row, size = _entries_of(run, tensor), stack(MOST_LEVELS), tensor.type & SIZE_BITS
    for entry in range(count_values(listed)):
        _row_at(listed, entry, row)
        cell = 0
        for mode in range(tensor.order):
            cell = cell * tensor.shape[mode] + row[mode]
        if load(flags, cell, 1):
            add_elements(tensor.type, values + cell * size, listed.values + entry * size, 1)
        else:
            copy_element(values, cell, listed.values, entry, size)
        store(flags, cell, 1, 1)
    discard(run, listed)


def from_dense(run: At, listed: At, values: At, strides: At, format: At) -> At:
    """The nonzero elements of an array. `listed` is new, and has its type and shape."""
    row, type, cells, offset = stack(MOST_LEVELS), listed.type, 1, 0
    zero(row, listed.order * WORD)
    for mode in range(listed.order):
        cells *= listed.shape[mode]
    for _ in range(cells):
        element = values + offset * (type & SIZE_BITS)
        if magnitude(type, element, 0) or magnitude(type, element, type > COMPLEX):
            _append(run, listed, row, element, 0)
        mode = listed.order - 1
        while mode and row[mode] + 1 == listed.shape[mode]:
            offset, row[mode] = offset - row[mode] * strides[mode], 0
            mode -= 1
        offset, row[mode] = offset + strides[mode], row[mode] + 1
    return assemble(run, listed, listed.shape, format)


def _swap(row: At, a: int, b: int) -> None:
    row[a], row[b] = row[b], row[a]


def _next_ordering(row: At, modes: At, length: int) -> bool:
    """Put some modes' coordinates in their next order; after the last, in the first again."""
    pivot = length - 2
    while pivot >= 0 and row[modes[pivot]] >= row[modes[pivot + 1]]:
        pivot -= 1
    for turn in range((length - 1 - pivot) >> 1):
        _swap(row, modes[pivot + 1 + turn], modes[length - 1 - turn])
    if pivot < 0:
        return False
    larger = pivot + 1
    while row[modes[larger]] <= row[modes[pivot]]:
        larger += 1
    _swap(row, modes[pivot], modes[larger])
    return True


def mirrored(run: At, tensor: At, groups: At, format: At) -> At:
    """Every ordering of each entry. `groups` has each one's length and modes, and then a zero."""
    unique, row = _entries_of(run, tensor), stack(MOST_LEVELS)
    listed = new_tensor(run, tensor.type, tensor.order, tensor.shape, 0)
    _make_room(run, listed, 2 * count_values(unique))
    for entry in range(count_values(unique)):
        _row_at(unique, entry, row)
        group = groups
        while group[0]:
            # Stepping on past the last ordering leaves the group sorted.
            while _next_ordering(row, group + WORD, group[0]):
                pass
            group += (1 + group[0]) * WORD
        group = groups
        while group[0]:
            _append(run, listed, row, unique.values, entry)
            group = groups
            while group[0] and not _next_ordering(row, group + WORD, group[0]):
                group += (1 + group[0]) * WORD
    discard(run, unique)
    return assemble(run, listed, tensor.shape, format)
