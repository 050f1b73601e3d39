"""The state behind <time>, <random> and <simprint>. Each PE has its own."""

import math
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass

_LONGEST_LINE = 4096
# The device starts from this state too, but its generator is another.
_FIRST_SEED = 0xDEADBEEF


@dataclass
class Counter:
    """A PE's timestamp counter. It runs from the first cycle, unless it is disabled."""

    zero_at: int = 0
    stopped_at: int | None = None

    def _last(self, now: int) -> int:
        return now if self.stopped_at is None else self.stopped_at

    def enable(self, now: int) -> None:
        self.zero_at += now - self._last(now)
        self.stopped_at = None

    def disable(self, now: int) -> None:
        self.stopped_at = self._last(now)

    def reset(self, now: int) -> None:
        self.zero_at = self._last(now)

    def cycles(self, now: int) -> int:
        return self._last(now) - self.zero_at

    def words(self, now: int) -> tuple[int, ...]:
        return tuple(self.cycles(now) >> shift & 0xFFFF for shift in (0, 16, 32))


class Dice:
    """Everything comes from `random()`, whose sequence Python keeps from version to version."""

    def __init__(self) -> None:
        self._source = random.Random(_FIRST_SEED)

    def seed(self, seed: int) -> None:
        self._source.seed(seed)

    def uniform(self, lower: float, upper: float, rounded: Callable[[float], float]) -> float:
        drawn = rounded(lower + (upper - lower) * self._source.random())
        return lower if drawn == upper else drawn

    def bits(self, count: int) -> int:
        return int(self._source.random() * (1 << min(count, 32)))

    def normal(self) -> float:
        radius = math.sqrt(-2 * math.log(1 - self._source.random()))
        return radius * math.cos(math.tau * self._source.random())


class Printer:
    """Writes each whole line to standard error, after the cycle that ends it."""

    def __init__(self) -> None:
        self._line = ""

    def write(self, now: int, *pieces: str) -> None:
        *whole, self._line = "".join((self._line, *pieces)).split("\n")
        if len(self._line) > _LONGEST_LINE:
            whole, self._line = [*whole, self._line], ""
        for line in whole:
            shown = "".join(c if c.isprintable() or c == "\t" else " " for c in line)
            print(f"@{now} {shown}", file=sys.stderr)
