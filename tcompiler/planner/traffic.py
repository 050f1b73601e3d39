"""The price of touching memory, in nanoseconds, measured on one machine and used as ratios."""

import math
from collections.abc import Callable

from tcompiler.ir.symmetry import Groups
from tcompiler.lazy import remembered
from tcompiler.native.host import Processor
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.axes import stored_shape
from tcompiler.planner.cursors import level_counts
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.copies import sort_passes
from tcompiler.storage.elements import POSITION, coordinate_type
from tcompiler.storage.formats import Format
from tcompiler.storage.sorting import Key, count_passes
from tcompiler.storage.statistics import count_cells

# A cache line from each level of cache, and from memory: at a random place, and in sequence.
_GATHERED_LINE = (0.12, 0.15, 0.45, 2.0)
_STREAMED_LINE = (0.15, 0.3, 0.5, 1.1)
# The wait for a gathered row's first line, as far as other loads do not hide it.
_GATHER_WAIT = (0.0, 0.08, 0.3, 4.4)
_SORT_PASS_AN_ARRAY = 2.5
_REGROUP_AN_ENTRY = 0.35
_REGROUP_A_NODE = 4.0
_PASSES_TO_BLOCK = 3
_FINDING_BYTES_A_NODE = 36
_CONVERSION_START = 60_000.0


def usable_caches(processor: Processor) -> list[float]:
    """The part of each cache that one operand can count on."""
    return [size / 2 for size in processor.cache_bytes]


def streamed(processor: Processor, footprint: float, touched: float) -> float:
    """Reading `touched` bytes in sequence, from an array of `footprint` bytes."""
    level = sum(footprint > size for size in usable_caches(processor))
    return touched / CACHE_LINE * _STREAMED_LINE[level]


def gathered(processor: Processor, lines: float, hit_rate: Callable[[float], float]) -> float:
    """Reading a row of `lines` lines; `hit_rate(n)` is the chance that it is among n kept rows."""
    price = served = 0.0
    rates = [hit_rate(size / (lines * CACHE_LINE)) for size in usable_caches(processor)]
    for rate, line, wait in zip([*rates, 1.0], _GATHERED_LINE, _GATHER_WAIT, strict=True):
        price += (rate - served) * (lines * line + wait)
        served = rate
    return price


def second_level_misses(
    processor: Processor, lines: float, hit_rate: Callable[[float], float]
) -> float:
    return 1 - hit_rate(usable_caches(processor)[1] / (lines * CACHE_LINE))


def tensor_bytes(tensor: Tensor, format: Format | None = None) -> float:
    """The size of a tensor, or of its copy in another sparse format."""
    format = format or tensor.format
    if format is None:
        return tensor.dense_bytes
    return _sparse_bytes(tensor, format)


@remembered
def _sparse_bytes(tensor: Tensor, format: Format) -> float:
    assert tensor.statistics is not None
    if format.blocks:
        each = math.prod(format.blocks) * (tensor.dtype.itemsize + 1) + POSITION.itemsize
        rows = tensor.shape[format.order[0]] / format.blocks[0]
        return tensor.statistics.block_count(format.block_sizes) * each + rows * POSITION.itemsize
    size, counts = tensor.statistics.entries * tensor.dtype.itemsize, level_counts(tensor, format)
    for depth, level in enumerate(format.spine):
        if not level.dense:
            width = sum(coordinate_type(tensor.shape[mode]).itemsize for mode in level.modes)
            size += counts[depth] * POSITION.itemsize + counts[depth + 1] * width
    return size


def sorting(entries: float, arrays: int, passes: int) -> float:
    return _CONVERSION_START + entries * (_REGROUP_AN_ENTRY + _SORT_PASS_AN_ARRAY * passes) * arrays


def mirrored_entries(unique: Tensor, groups: Groups) -> float:
    """About how many entries a symmetric sparse tensor has, given its unique ones."""
    assert unique.statistics is not None
    cells, stored = (
        count_cells(shape) for shape in (unique.shape, stored_shape(unique.shape, groups))
    )
    return min(unique.statistics.entries * cells / max(stored, 1), cells)


def mirroring(unique: Tensor, groups: Groups) -> tuple[float, float]:
    """The time to list and sort all those entries, and the bytes that it takes meanwhile."""
    entries, shape = mirrored_entries(unique, groups), unique.shape
    passes = count_passes([*map(Key, range(len(shape)))], shape)
    each = unique.dtype.itemsize + sum(coordinate_type(extent).itemsize for extent in shape)
    return sorting(entries, len(shape) + 1, passes + 1), entries * each


def passes_needed(tensor: Tensor, format: Format) -> int:
    assert tensor.format is not None
    return min(sort_passes(held, format, tensor.shape) for held in (tensor.format, *tensor.copies))


def keeps_leaves(source: Format, target: Format) -> bool:
    plain = not any(f.block or f.blocks or f.tiling for f in (source, target))
    return plain and source.order == target.order


def conversion_scratch(tensor: Tensor, format: Format) -> float:
    """The bytes in which the nodes above the leaves are found, before their arrays are made."""
    if format.blocks or format == tensor.format or format in tensor.copies:
        return 0.0
    return max(level_counts(tensor, format)[1:-1], default=0.0) * _FINDING_BYTES_A_NODE


@remembered
def conversion(tensor: Tensor, format: Format) -> tuple[float, float]:
    """The time to put a sparse tensor in `format`, and the bytes that the copy adds."""
    assert tensor.format is not None
    assert tensor.statistics is not None
    if format == tensor.format or format in tensor.copies:
        return 0.0, 0.0
    entries, passes = tensor.statistics.entries, passes_needed(tensor, format)
    if format.blocks or tensor.format.blocks:
        return sorting(entries, 5, passes + _PASSES_TO_BLOCK), tensor_bytes(tensor, format)
    upper_nodes = sum(level_counts(tensor, format)[1:-1])
    time = sorting(entries, len(tensor.shape) + 1, passes) + upper_nodes * _REGROUP_A_NODE
    size = tensor_bytes(tensor, format)
    if not passes and not tensor.format.block:
        shared = set(format.spine[-1].modes) & set(tensor.format.spine[-1].modes)
        widths = (coordinate_type(tensor.shape[mode]).itemsize for mode in shared)
        size -= entries * (tensor.dtype.itemsize + sum(widths))
    return time, max(size, 0.0)
