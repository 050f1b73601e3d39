"""Broadcasts and reductions along one axis of the mesh, and the cycles of each pattern."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tcompiler.planner.mesh.chips import RAMPS, Chip

# What a PE spends in each function of `axis.csl`, on finding its part and starting it.
BROADCAST_CALL, _CHAIN_CALL, _GROUPS_CALL = 34, 46, 116


class Reduction(NamedTuple):
    """Groups of `group` PEs each add up in a chain, and then their first PEs do.

    With no `group`, there is one chain. `transit` is the cycles on the fabric.
    """

    call: int
    transit: int
    group: int = 0


def crossing_cycles(pes: int, chip: Chip) -> int:
    """Routers copy for free, so broadcasts take a cycle a word, and this once for them all."""
    return RAMPS + chip.hop_cycles * (pes - 1)


def reduction(words: int, pes: int, group: int, chip: Chip) -> Reduction:
    """A chain passes the words once, through every PE; two phases pass them twice, through few."""
    if not 0 < group < pes:
        return Reduction(_CHAIN_CALL, words + (RAMPS + chip.hop_cycles) * (pes - 1))
    leaders = -(-pes // group)
    within = (RAMPS + chip.hop_cycles) * (group - 1)
    between = (leaders - 2) * (RAMPS + chip.hop_cycles * group)
    return Reduction(_GROUPS_CALL, 2 * words + within + between, group)


def best_group(sums: Sequence[tuple[int, int, int]], length: int, chip: Chip) -> int:
    """For all the sums along an axis, which share its routes. Each has rounds, words and PEs.

    Zero is one chain. The other choice makes both phases equally deep.
    """

    def cycles(group: int) -> int:
        patterns = ((rounds, reduction(words, pes, group, chip)) for rounds, words, pes in sums)
        return sum(rounds * (pattern.call + pattern.transit) for rounds, pattern in patterns)

    return min(0, math.isqrt(length - 1) + 1, key=cycles) if sums else 0
