"""The functions that `primitives.ll` defines, and those of `processors.py`."""

from typing import Any

from tcompiler.backends.cpu.export.runtime.records import At


def _native(*arguments: Any) -> At:
    raise NotImplementedError


# (words): see `words`.
stack = _native
# (address, index, bytes of an element), and to store, the value. Loads extend with zeros.
load = store = _native
# (target, source, bytes), and (address, bytes).
move = zero = _native
# (a, b), to at most VAST in size.
times = _native
# (a, b, bytes): the sum of two floating-point numbers, as bits. (target, source, bytes of an
# element): the same for a cache line of them, in place.
add_reals = add_line = _native
# (scale, part, whole, degree in 256ths): scale * (part / whole)^(1 / degree), rounded.
scaled_root = _native
# (address), (address, value), and (address, expected, new), which gives whether it was so.
atomic_load = atomic_store = replace_if = _native
# (address, new), which gives the old value.
exchange = _native
# (function, argument)
call = _native
# (): the words that all calls share, which start as zeros.
statics = _native
# (frame): the function of `pool.ll`.
serve_board = _native
# (buffer, its size, format, a string, two numbers)
print_to = _native
# The C library's, under names of our own.
malloc = free = prefer_huge_pages = physical_bytes = usable_cores = process_id = _native
start_thread = new_bell = lock = unlock = wait_for = notify = _native
# (leaf, subleaf, register), () for the registers that the system saves, and () for a table.
cpuid = saved_state = needed_features = _native
