"""The levels of a sparse tensor, and moving between them.

A format is an array: the number of levels, and then each one's mode, kind and block.
"""

from tcompiler.backends.cpu.export.interface import (
    COMPRESSED,
    DENSE,
    SINGLETON,
    SIZE_BITS,
    SORTED,
    TILES,
    TOO_LARGE,
    WITHIN_BLOCK,
)
from tcompiler.backends.cpu.export.runtime.memory import fail, obtain
from tcompiler.backends.cpu.export.runtime.primitives import load, move, times, zero
from tcompiler.backends.cpu.export.runtime.records import LEVEL, TENSOR, WORD, At, record
from tcompiler.storage.elements import MAX_ENTRIES

POSITION = 4
# A tensor of our own. While entries are being listed, its arrays have room for so many.
_OWN_TENSOR = record("room", after=TENSOR)


def level_at(tensor: At, position: int) -> At:
    return tensor.levels + position * LEVEL * WORD


def is_dense(level: At) -> At:
    return level.kind == DENSE or level.kind == WITHIN_BLOCK


def level_extent(tensor: At, level: At) -> At:
    if level.kind == WITHIN_BLOCK:
        return level.block
    return -(-tensor.shape[level.mode] // level.block)


def width_for(extent: int) -> int:
    """The bytes of a coordinate."""
    return 4 if extent < 1 << 31 else 8


def level_width(tensor: At, level: At) -> int:
    return width_for(level_extent(tensor, level))


def count_values(tensor: At) -> At:
    return level_at(tensor, tensor.depth - 1).count


def count_leaves(tensor: At) -> At:
    """The nodes of the last compressed level, which a caller's record is sure to give."""
    count = 0
    for position in range(tensor.depth):
        if level_at(tensor, position).kind == COMPRESSED:
            count = level_at(tensor, position).count
    return count


def group_end(tensor: At, position: int) -> int:
    """The position after a level and the singletons that follow it."""
    position += 1
    while position < tensor.depth and level_at(tensor, position).kind == SINGLETON:
        position += 1
    return position


def check_count(run: At, count: int) -> None:
    if count > MAX_ENTRIES:
        message = "%.0sa sparse tensor holds at most %lld entries, not %lld"
        fail(run, TOO_LARGE, message, MAX_ENTRIES, count)


def new_tensor(run: At, type: int, order: int, shape: At, format: At) -> At:
    """A tensor without arrays, which will own them. With no format, it is COO in mode order."""
    depth = format[0] if format else order
    size = (_OWN_TENSOR + order + depth * LEVEL) * WORD
    tensor = obtain(run, 0, size)
    zero(tensor, size)
    tensor.type, tensor.order, tensor.depth, tensor.flags = type, order, depth, SORTED
    tensor.shape = tensor + _OWN_TENSOR * WORD
    tensor.levels = tensor.shape + order * WORD
    move(tensor.shape, shape, order * WORD)
    for position in range(depth):
        level = level_at(tensor, position)
        level.mode, level.kind, level.block = position, SINGLETON if position else COMPRESSED, 1
        if format:
            move(level, format + (1 + 3 * position) * WORD, 3 * WORD)
    return tensor


def has_format(tensor: At, format: At) -> bool:
    if tensor.depth != format[0] or not tensor.flags & SORTED:
        return False
    for word in range(3 * tensor.depth):
        if level_at(tensor, word // 3)[word % 3] != format[1 + word]:
            return False
    return True


def count_from(tensor: At, position: int, count: int) -> int:
    """Give a level `count` nodes, and the levels below it, none compressed, theirs."""
    level_at(tensor, position).count = count
    for below in range(position + 1, tensor.depth):
        level = level_at(tensor, below)
        count = times(count, level_extent(tensor, level)) if is_dense(level) else count
        level.count = count
    return count


def with_pattern(run: At, tensor: At, source: At, levels: int) -> At:
    """Give `tensor` so many leading levels of `source`, and room for its values."""
    for position in range(levels):
        ours, theirs = level_at(tensor, position), level_at(source, position)
        ours.count, ours.starts, ours.coordinates = theirs.count, theirs.starts, theirs.coordinates
    count = count_from(tensor, levels - 1, level_at(source, levels - 1).count)
    tensor.values = obtain(run, tensor, times(count, tensor.type & SIZE_BITS))
    return tensor.values


def as_grid(run: At, matrix: At, shape: At, format: At) -> At:
    """A matrix in blocks as a tensor of four modes, of which the padding is a part."""
    grid = new_tensor(run, matrix.type, 4, shape, format)
    for position in range(4):
        ours, theirs = level_at(grid, position), level_at(matrix, position)
        ours.count, ours.starts, ours.coordinates = theirs.count, theirs.starts, theirs.coordinates
    grid.values = matrix.values
    return grid


def descend(tensor: At, node: int, position: int, to_position: int) -> int:
    """The first node at `to_position` under a node at `position`."""
    for below in range(position + 1, to_position + 1):
        level = level_at(tensor, below)
        if level.kind == COMPRESSED:
            node = load(level.starts, node, POSITION)
        elif level.kind != SINGLETON:
            node *= level_extent(tensor, level)
    return node


def search(array: At, width: int, count: int, target: int) -> int:
    """The first place in a sorted array whose element is at least `target`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) >> 1
        if load(array, middle, width) < target:
            low = middle + 1
        else:
            high = middle
    return low


def ascend(tensor: At, node: int, position: int, to_position: int) -> int:
    while position > to_position:
        level = level_at(tensor, position)
        position -= 1
        if level.kind == COMPRESSED:
            node = search(level.starts, POSITION, level_at(tensor, position).count, node + 1) - 1
        elif level.kind != SINGLETON:
            node //= max(level_extent(tensor, level), 1)
    return node


def coordinate_of(tensor: At, node: int, position: int, wanted: int) -> At:
    """The coordinate at level `wanted` on the way to a node."""
    level, node = level_at(tensor, wanted), ascend(tensor, node, position, wanted)
    if is_dense(level):
        return node % level_extent(tensor, level)
    return load(level.coordinates, node, level_width(tensor, level))


def count_tiles(tensor: At) -> At:
    return tensor.levels.count if tensor.levels.kind == TILES else 1
