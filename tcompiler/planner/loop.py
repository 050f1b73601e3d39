"""The parts of a planned nest: its loops, how it writes, and how it is cut into tasks."""

import enum

from tcompiler.ir.expr import Access
from tcompiler.records import record

# Python, and so numba, cannot nest more than 20 blocks.
MAX_LOOP_DEPTH = 18
# The smallest tasks are this many to a thread's share, which bounds how long any thread waits.
FINEST_TASKS = 24


class Find(enum.Enum):
    """How a loop finds its coordinate in a level that does not drive it."""

    SEARCH = "searched"
    MERGE = "merged, or galloped through where the lengths differ widely"
    MAP = "spread over a dense map first, as it is read many times"


@record
class Required:
    """A level, of about `length` nodes, without whose node a trip has nothing to do."""

    access: Access
    depth: int
    find: Find = Find.SEARCH
    length: float = 1.0


@record
class Loop:
    """A loop that binds `indices` together.

    With no `drivers` it takes every coordinate, and with several, those that any of them stores.
    With `widths` it runs in vector lanes: panels of the first width, then of the next, and so on.
    """

    indices: tuple[str, ...]
    drivers: tuple[Access, ...] = ()
    widths: tuple[int, ...] = ()
    # One panel holds the whole extent, so that no loop is left and the index is always bound.
    whole: bool = False
    trips: float = 1.0
    # Independent partial sums, which hide the latency of adding.
    interleave: int = 1
    # The loop is written out, trip by trip.
    unrolled: bool = False
    required: tuple[Required, ...] = ()
    # Sparse operands too large for the cache, of which each coordinate selects a row to fetch.
    fetches: tuple[Required, ...] = ()
    # About how many coordinates the drivers hold, of which `trips` are in the required levels too;
    # or in lanes, how many `at_most` leaves.
    offered: float = 0.0
    # For each driver of a union, the levels of its fellow factors: without them it has no say.
    fellows: tuple[tuple[Required, ...], ...] = ()
    # Indices of outer loops, each at most the one before it. This one is at most the last.
    at_most: tuple[str, ...] = ()

    @property
    def intersected(self) -> list[Required]:
        return [level for level in self.required if level.find is not Find.SEARCH]


class Write(enum.Enum):
    STORE = "each element is stored once"
    ADD = "contributions are added to the result"
    APPEND = "entries are listed in order"
    COLLECT = "each row is summed in a dense workspace, then listed in order"
    SORT = "contributions are listed, then sorted and summed"

    @property
    def lists(self) -> bool:
        """Whether the result is sparse, with a pattern of its own."""
        return self not in (Write.STORE, Write.ADD)


@record
class Split:
    """How a nest is cut into tasks, each with a range of every loop in `loops`.

    If `access` is given, the loops walk its leading levels, and the cuts balance its entries.
    The first `owned` loops bind result indices only. A task that cuts below them adds to a
    private copy of that part of the result.
    """

    threads: int = 1
    loops: tuple[Loop, ...] = ()
    access: Access | None = None
    owned: int = 0
    # Neighbouring roots are visited in order of length, so that inner exits can be predicted.
    by_length: bool = False
    # The share of the work that no cut can divide.
    heaviest: float = 0.0
    # One task for each thread, as every task repeats some work.
    even: bool = False
    # The work up to a coordinate of the first loop grows as this power of it.
    power: float = 1
