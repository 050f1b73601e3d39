"""The runtime's records and limits. A field's name alone gives its place, in whichever record."""

from typing import Any, TypeAlias

from tcompiler.backends.cpu.export import interface

# The address of a record or of some words.
At: TypeAlias = Any

WORD = 8
# Products of sizes stop growing here, which is past any memory.
VAST = 1 << 56
# With a level of tiles, and two within blocks.
MOST_LEVELS = 64 + 3

FIELDS: dict[str, int] = {}


def record(*names: str, after: int = 0) -> int:
    """Enter a record's fields, and give its size in words."""
    for place, name in enumerate(names, start=after):
        assert FIELDS.setdefault(name, place) == place, name
    return after + len(names)


TENSOR = record(*interface.TENSOR)
LEVEL = record(*interface.LEVEL)
OPTIONS = record(*interface.OPTIONS)

# One call of an entry point: its options, and then what it has found and holds.
RUN = record(
    *("job", "status", "report", "subject"),
    *("taken", "held", "needed", "heap"),
    after=OPTIONS,
)
EXECUTE, MEASURE, PREPARE = range(3)
