"""Version 1 of the C interface, as `interface.h` declares it. Exports of it exist: never change it.

Every field of its structures is one 64-bit word.
"""

from tcompiler.native.memory import DType

KIND, VERSION = "kernel", 1

TENSOR = (
    *("type", "order", "shape", "values", "strides"),
    *("depth", "levels", "stored", "flags", "copies", "memory"),
)
LEVEL = ("mode", "kind", "block", "count", "starts", "coordinates")
OPTIONS = (
    *("threads", "workspace", "workspace_bytes", "choices", "pool", "spare"),
    *("sgemm", "dgemm", "cgemm", "zgemm"),
)
# The first word of a report is the size of the workspace, and the rest is the message.
REPORT_BYTES = 512

# An element type is one of these, plus its size in bytes.
BOOLEAN, SIGNED, UNSIGNED, REAL, COMPLEX = 0x100, 0x200, 0x300, 0x400, 0x500
SIZE_BITS = 0xFF

DENSE, COMPRESSED, SINGLETON, WITHIN_BLOCK, TILES = range(5)

SYMMETRIC, SORTED, UNSORTED = 1, 2, 4
SHARE_INDICES = 1
SPARE_BLOCKS = 16

OK, WRONG_CPU, BAD_ARGUMENT, BAD_SHAPE, BAD_STRUCTURE = range(5)
OUT_OF_RANGE, TOO_LARGE, NO_MEMORY, SMALL_WORKSPACE = range(5, 9)


def type_code(dtype: DType) -> int:
    kinds = {"b": BOOLEAN, "i": SIGNED, "u": UNSIGNED, "f": REAL, "c": COMPLEX}
    return kinds[dtype.kind] + dtype.itemsize
