"""Failing, and the two kinds of memory: the workspace, and blocks whose sizes the data decide."""

from tcompiler.backends.cpu.export.interface import NO_MEMORY, REPORT_BYTES, SPARE_BLOCKS
from tcompiler.backends.cpu.export.runtime.primitives import (
    exchange,
    free,
    malloc,
    prefer_huge_pages,
    print_to,
)
from tcompiler.backends.cpu.export.runtime.records import VAST, WORD, At, record
from tcompiler.native.memory import CACHE_LINE
from tcompiler.native.recycling import MOST_IDLE_BYTES, SMALLEST

# It lies in the cache line before a block.
_HEADER = record("next_block", "owner", "allocated", "capacity", "returns_to")
_WORTH_HUGE_PAGES, _LARGEST_PAGE = 4 << 20, 1 << 16


def fail(run: At, status: int, message: str, a: int, b: int) -> None:
    """`message` is a format for `run.subject`, and then for `a` and `b` if it wants them."""
    if run.report:
        print_to(run.report + WORD, REPORT_BYTES - WORD, message, run.subject, a, b)
    run.status = status


def whole_lines(size: int) -> int:
    return (size + CACHE_LINE - 1) & -CACHE_LINE


def _fresh(run: At, size: int) -> At:
    allocated = malloc(size + 3 * CACHE_LINE)
    if not allocated:
        fail(run, NO_MEMORY, "%.0s%lld bytes are needed, which the system does not allow", size, 0)
    if size >= _WORTH_HUGE_PAGES:
        first = (allocated + _LARGEST_PAGE - 1) & -_LARGEST_PAGE
        prefer_huge_pages(first, allocated + size - first)
    return allocated


def _reused(spare: At, size: int) -> At:
    """An idle allocation has its capacity in its first word, which only its holder may read.

    Kernels of any release may share `spare`, so that word is a part of the interface.
    """
    for slot in range(spare, spare + SPARE_BLOCKS * WORD, WORD):
        idle = exchange(slot, 0)
        if idle and size <= idle[0] <= size + (size >> 3):
            return idle
        if idle:
            free(exchange(slot, idle))
    return 0


def _set_aside(spare: At, idle: At) -> None:
    """The others move back one place, and the oldest are freed."""
    total = 0
    for slot in range(spare, spare + SPARE_BLOCKS * WORD, WORD):
        idle = idle or exchange(slot, 0)
        if idle and total + idle[0] > MOST_IDLE_BYTES:
            free(idle)
            idle = 0
        elif idle:
            total += idle[0]
            idle = exchange(slot, idle)
    free(idle)


def obtain(run: At, owner: At, size: int) -> At:
    """A block that starts a cache line, and lives as long as `owner`; with none, it is its own."""
    if size >= VAST:
        fail(run, NO_MEMORY, "%.0sthese operands need more memory than any machine has", 0, 0)
    spare = run.spare if SMALLEST <= size <= MOST_IDLE_BYTES else 0
    allocated = spare and _reused(spare, size)
    capacity = allocated[0] if allocated else size
    allocated = allocated or _fresh(run, size)
    header: At = whole_lines(allocated)
    header.next_block, header.allocated = run.heap, allocated
    header.capacity, header.returns_to = capacity, spare
    header.owner, run.heap = owner or header + CACHE_LINE, header
    return header + CACHE_LINE


def hand_over(run: At, owner: At, only: At, blocks: At) -> At:
    """Put the blocks of `owner`, or `only` one of them, at the head of a list, and give that."""
    before: At = 0
    header = run.heap
    while header:
        following = header.next_block
        if header.owner == owner and (not only or only == header + CACHE_LINE):
            if before:
                before.next_block = following
            else:
                run.heap = following
            header.next_block, blocks = blocks, header
        else:
            before = header
        header = following
    return blocks


def free_blocks(header: At) -> None:
    while header:
        allocated, capacity, spare = header.allocated, header.capacity, header.returns_to
        header = header.next_block
        if spare:
            allocated[0] = capacity
            _set_aside(spare, allocated)
        else:
            free(allocated)


def discard(run: At, owner: At) -> None:
    free_blocks(hand_over(run, owner, 0, 0))


def discard_one(run: At, owner: At, block: At) -> None:
    """Free `block`, if it is one of `owner`'s."""
    if block:
        free_blocks(hand_over(run, owner, block, 0))


def owner_of(run: At, block: At) -> At:
    """Zero for memory that is the caller's."""
    header = run.heap
    while header and header + CACHE_LINE != block:
        header = header.next_block
    return header and header.owner


def take(run: At, size: int) -> At:
    """The first gap of the workspace that fits, or else a block."""
    size = whole_lines(min(max(size, 0), VAST)) + CACHE_LINE
    start, span, spans = 0, 0, run.taken
    while span < run.held:
        if spans[2 * span] < start + size and start < spans[2 * span + 1]:
            start, span = spans[2 * span + 1], 0
        else:
            span += 1
    if start + size > run.workspace_bytes:
        return obtain(run, 0, size)
    spans[2 * span], spans[2 * span + 1] = start, start + size
    run.held, run.needed = span + 1, max(run.needed, start + size)
    return run.workspace + start


def give_back(run: At, address: At) -> None:
    spans, last = run.taken, run.held - 1
    for span in range(run.held):
        if run.workspace + spans[2 * span] == address:
            spans[2 * span], spans[2 * span + 1] = spans[2 * last], spans[2 * last + 1]
            run.held = last
            return
    discard(run, address)
