"""A tensor in any format, from a list of entries in any order."""

from tcompiler.backends.cpu.export.interface import SIZE_BITS, TILES, WITHIN_BLOCK
from tcompiler.backends.cpu.export.runtime.arrays import add_elements, clear, copy_element
from tcompiler.backends.cpu.export.runtime.memory import discard, discard_one, obtain
from tcompiler.backends.cpu.export.runtime.primitives import load, stack, store, times
from tcompiler.backends.cpu.export.runtime.records import MOST_LEVELS, WORD, At
from tcompiler.backends.cpu.export.runtime.sorting import (
    COLUMN,
    column_at,
    first_difference,
    sort_entries,
)
from tcompiler.backends.cpu.export.runtime.trees import (
    POSITION,
    check_count,
    count_values,
    group_end,
    is_dense,
    level_at,
    level_extent,
    level_width,
    new_tensor,
    width_for,
)


def assemble(run: At, listed: At, shape: At, format: At) -> At:
    """`listed` is COO in mode order, and is used up. Duplicates are summed."""
    tensor = new_tensor(run, listed.type, listed.order, shape, format)
    columns, depth, count = stack(COLUMN * (MOST_LEVELS + 1)), tensor.depth, count_values(listed)
    check_count(run, count)
    for position in range(depth):
        _make_key(run, listed, tensor, level_at(tensor, position), column_at(columns, position))
    values = column_at(columns, depth)
    values.elements, values.width = listed.values, listed.type & SIZE_BITS
    sort_entries(run, listed, columns, depth, count)

    # For each entry: the first level at which it has a new node, and its node so far.
    differs, nodes = obtain(run, listed, count), obtain(run, listed, count * WORD)
    distinct = 0
    for entry in range(count):
        new = first_difference(columns, 0, depth, entry) if entry else 0
        store(differs, entry, 1, new)
        nodes[entry], distinct = 0, distinct + (new < depth)
    position = 0
    while position < depth:
        _fill_level(run, tensor, position, columns, count, differs, nodes)
        end = group_end(tensor, position)
        for used in range(position, end):
            discard_one(run, listed, column_at(columns, used).elements)
        position = end
    _fill_values(run, tensor, values.elements, count, distinct, nodes)
    discard(run, listed)
    return tensor


def _make_key(run: At, listed: At, tensor: At, level: At, key: At) -> None:
    column, block, is_within = level_at(listed, level.mode), level.block, level.kind == WITHIN_BLOCK
    source, width = column.coordinates, level_width(listed, column)
    key.elements, key.limit = source, level_extent(tensor, level)
    key.width = width_for(key.limit)
    if block > 1 or is_within or level.kind == TILES or key.width != width:
        key.elements = obtain(run, listed, column.count * key.width)
        for entry in range(column.count):
            whole = load(source, entry, width)
            store(key.elements, entry, key.width, whole % block if is_within else whole // block)


def _fill_level(
    run: At, tensor: At, position: int, columns: At, count: int, differs: At, nodes: At
) -> None:
    """A level and its singletons. `nodes` moves down to them."""
    level, end = level_at(tensor, position), group_end(tensor, position)
    parents = level_at(tensor, position - 1).count if position else 1
    if is_dense(level):
        key = column_at(columns, position)
        level.count = times(parents, key.limit)
        for entry in range(count):
            nodes[entry] = nodes[entry] * key.limit + load(key.elements, entry, key.width)
        return
    starts, total = obtain(run, tensor, times(parents + 1, POSITION)), 0
    clear(run, starts, (parents + 1) * POSITION)
    for entry in range(count):
        total += load(differs, entry, 1) < end
        store(starts, nodes[entry] + 1, POSITION, total)
        nodes[entry] = total - 1
    reached = 0
    for parent in range(parents + 1):
        reached = max(reached, load(starts, parent, POSITION))
        store(starts, parent, POSITION, reached)
    level.starts = starts
    for own in range(position, end):
        level, key = level_at(tensor, own), column_at(columns, own)
        source, width, target = key.elements, key.width, obtain(run, tensor, total * key.width)
        level.count, level.coordinates = total, target
        for entry in range(count):
            store(target, nodes[entry], width, load(source, entry, width))


def _fill_values(run: At, tensor: At, source: At, count: int, distinct: int, nodes: At) -> None:
    total, size = count_values(tensor), tensor.type & SIZE_BITS
    check_count(run, total)
    values, stored = obtain(run, tensor, total * size), 0
    if total > distinct:
        clear(run, values, total * size)
        if level_at(tensor, tensor.depth - 1).kind == WITHIN_BLOCK:
            stored = obtain(run, tensor, total)
            clear(run, stored, total)
    tensor.values, tensor.stored, last = values, stored, -1
    for entry in range(count):
        node = nodes[entry]
        if node == last:
            add_elements(tensor.type, values + node * size, source + entry * size, 1)
        else:
            copy_element(values, node, source, entry, size)
        if stored:
            store(stored, node, 1, 1)
        last = node
