"""The checks of what a caller passes. Messages begin with `run.subject`, the tensor's name."""

from tcompiler.backends.cpu.export.interface import (
    BAD_ARGUMENT,
    BAD_SHAPE,
    BAD_STRUCTURE,
    COMPRESSED,
    DENSE,
    SINGLETON,
    SIZE_BITS,
    SORTED,
    SYMMETRIC,
    TOO_LARGE,
    UNSORTED,
    WITHIN_BLOCK,
)
from tcompiler.backends.cpu.export.runtime.arrays import part_bytes
from tcompiler.backends.cpu.export.runtime.memory import fail
from tcompiler.backends.cpu.export.runtime.primitives import load, move, stack, times, zero
from tcompiler.backends.cpu.export.runtime.records import (
    LEVEL,
    MEASURE,
    MOST_LEVELS,
    TENSOR,
    VAST,
    WORD,
    At,
)
from tcompiler.backends.cpu.export.runtime.sorting import (
    COLUMN,
    column_at,
    descends,
    first_difference,
)
from tcompiler.backends.cpu.export.runtime.trees import (
    POSITION,
    check_count,
    descend,
    group_end,
    is_dense,
    level_at,
    level_extent,
    level_width,
)
from tcompiler.storage.formats import MAX_BLOCK_SIZE


def _check_heading(run: At, tensor: At, name: str, type: int, order: int) -> None:
    run.subject = name
    if tensor.type != type:
        fail(run, BAD_ARGUMENT, "%s has type %#llx, and must have %#llx", tensor.type, type)
    if tensor.order != order:
        fail(run, BAD_SHAPE, "%s has %lld modes, and must have %lld", tensor.order, order)
    if order and not tensor.shape:
        fail(run, BAD_ARGUMENT, "%s has no shape", 0, 0)
    for mode in range(order):
        if tensor.shape[mode] < 0:
            fail(run, BAD_SHAPE, "%s has extent %lld in mode %lld", tensor.shape[mode], mode)


def _check_values(run: At, tensor: At, count: int) -> None:
    if times(count, tensor.type & SIZE_BITS) >= VAST:
        fail(run, TOO_LARGE, "%s is larger than any memory", 0, 0)
    if count and not tensor.values and run.job != MEASURE:
        fail(run, BAD_ARGUMENT, "%s has no values", 0, 0)
    if count and tensor.values & (part_bytes(tensor.type) - 1):
        fail(run, BAD_ARGUMENT, "%s has values that are not aligned to their type", 0, 0)


def check_dense(run: At, tensor: At, name: str, type: int, order: int, flags: int) -> int:
    """Gives the number of stored elements."""
    _check_heading(run, tensor, name, type, order)
    if tensor.depth:
        fail(run, BAD_ARGUMENT, "%s must be dense, and has levels", 0, 0)
    if tensor.flags != flags:
        fail(run, BAD_ARGUMENT, "%s has flags %lld, and must have %lld", tensor.flags, flags)
    if flags == SYMMETRIC and tensor.strides:
        fail(run, BAD_ARGUMENT, "%s is symmetric, so it cannot have strides", 0, 0)
    count = 1
    for mode in range(order):
        extent = min(tensor.shape[mode], VAST)
        count = times(count, extent + mode) // (mode + 1) if flags else times(count, extent)
    _check_values(run, tensor, count)
    return count


def check_extent(run: At, found: int, wanted: int, message: str) -> None:
    if found != wanted:
        fail(run, BAD_SHAPE, message, found, wanted)


def check_open(run: At, found: int, least: int, most: int, message: str) -> None:
    if not least <= found <= most:
        fail(run, BAD_SHAPE, message, found, 0)


def check_sparse(run: At, given: At, tensor: At, name: str, type: int, order: int) -> None:
    """`tensor` becomes a copy of `given` with every count, and is flagged if it is sorted."""
    _check_heading(run, given, name, type, order)
    if not order <= given.depth <= order + 2 or not given.levels:
        fail(run, BAD_ARGUMENT, "%s must be sparse, with a level for each mode", 0, 0)
    if given.flags != 0 and given.flags != SORTED and given.flags != UNSORTED:
        fail(run, BAD_ARGUMENT, "%s cannot have flags %lld", given.flags, 0)
    move(tensor, given, TENSOR * WORD)
    tensor.levels = tensor + TENSOR * WORD
    move(tensor.levels, given.levels, given.depth * LEVEL * WORD)
    _check_format(run, tensor)
    if run.job == MEASURE:
        return
    parents = 1
    for position in range(tensor.depth):
        level = level_at(tensor, position)
        if is_dense(level):
            level.count = times(parents, level_extent(tensor, level))
        elif level.kind == SINGLETON:
            level.count = parents
        else:
            _check_starts(run, tensor, position, parents)
        parents = level.count
        if parents and not is_dense(level) and not level.coordinates:
            fail(run, BAD_ARGUMENT, "%s has no coordinates in level %lld", position, 0)
    check_count(run, parents)
    _check_values(run, tensor, parents)
    if not tensor.flags:
        tensor.flags = SORTED
        for position in range(tensor.depth):
            if level_at(tensor, position).kind == COMPRESSED:
                _check_coordinates(run, tensor, position)


def _check_format(run: At, tensor: At) -> None:
    # For each mode: the block of its level, and once its `WITHIN_BLOCK` has come, minus one.
    blocks, compressed, above = stack(MOST_LEVELS), False, DENSE
    zero(blocks, tensor.order * WORD)
    for position in range(tensor.depth):
        level = level_at(tensor, position)
        mode, kind, block = level.mode, level.kind, level.block or 1
        if not (
            0 <= mode < tensor.order
            and DENSE <= kind <= WITHIN_BLOCK
            and 1 <= block <= MAX_BLOCK_SIZE
            and blocks[mode] == (block if kind == WITHIN_BLOCK else 0)
            and (kind != SINGLETON or COMPRESSED <= above <= SINGLETON)
            and (kind == WITHIN_BLOCK or above != WITHIN_BLOCK)
        ):
            fail(
                run, BAD_STRUCTURE, "%s has a wrong mode, kind or block in level %lld", position, 0
            )
        level.block, blocks[mode] = block, -1 if kind == WITHIN_BLOCK else block
        compressed, above = compressed or kind == COMPRESSED, kind
    for mode in range(tensor.order):
        if blocks[mode] != 1 and blocks[mode] != -1:
            fail(run, BAD_STRUCTURE, "%s lacks a level for mode %lld", mode, 0)
    if not compressed:
        fail(run, BAD_STRUCTURE, "%s has no compressed level", 0, 0)
    if tensor.stored and above != WITHIN_BLOCK:
        fail(run, BAD_ARGUMENT, "%s has no blocks, so it cannot have `stored`", 0, 0)


def _check_starts(run: At, tensor: At, position: int, parents: int) -> None:
    level = level_at(tensor, position)
    starts, count = level.starts, level.count
    if count < 0 or parents >= VAST:
        fail(run, BAD_STRUCTURE, "%s has a count out of range in level %lld", position, 0)
    check_count(run, count)
    if not position:
        return
    if not starts:
        fail(run, BAD_ARGUMENT, "%s has no starts in level %lld", position, 0)
    if load(starts, 0, POSITION) or load(starts, parents, POSITION) != count:
        message = "%s has starts in level %lld that do not run from 0 to its count, %lld"
        fail(run, BAD_STRUCTURE, message, position, count)
    for parent in range(0 if tensor.flags else parents):
        if load(starts, parent, POSITION) > load(starts, parent + 1, POSITION):
            message = "%s has starts in level %lld that fall after place %lld"
            fail(run, BAD_STRUCTURE, message, position, parent)


def _check_coordinates(run: At, tensor: At, position: int) -> None:
    """Kernels also rely on order, and on every node's having an entry; a copy is made if not."""
    columns, end = stack(COLUMN * MOST_LEVELS), group_end(tensor, position)
    count, keys, last = level_at(tensor, position).count, end - position, tensor.depth - 1
    for key in range(keys):
        level, column = level_at(tensor, position + key), column_at(columns, key)
        elements, width = level.coordinates, level_width(tensor, level)
        column.elements, column.width, extent = elements, width, level_extent(tensor, level)
        for node in range(count):
            if not 0 <= load(elements, node, width) < extent:
                message = "%s has a coordinate out of range in level %lld, at place %lld"
                fail(run, BAD_STRUCTURE, message, position + key, node)
    for parent in range(level_at(tensor, position - 1).count if position else 1):
        first = descend(tensor, parent, position - 1, position) if position else 0
        stop = descend(tensor, parent + 1, position - 1, position) if position else count
        for node in range(first + 1, stop):
            key = first_difference(columns, 0, keys, node)
            if key == keys or descends(columns, key, node):
                tensor.flags = UNSORTED
    for node in range(count if end <= last else 0):
        if descend(tensor, node, position, last) == descend(tensor, node + 1, position, last):
            tensor.flags = UNSORTED
