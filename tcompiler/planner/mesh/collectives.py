"""Broadcasts and reductions along one axis of the mesh, and the cycles of each pattern."""

import math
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


def group_size(pes: int) -> int:
    """The size that makes both phases equally deep. It is fixed for a program, as routes are."""
    return max(math.isqrt(pes - 1) + 1, 2)


def crossing_cycles(pes: int, chip: Chip) -> int:
    """Routers copy for free, so broadcasts take a cycle a word, and this once for them all."""
    return RAMPS + chip.hop_cycles * (pes - 1)


def best_reduction(words: int, pes: int, group: int, chip: Chip) -> Reduction:
    """A chain passes the words once, through every PE; two phases pass them twice, through few."""
    chain = Reduction(_CHAIN_CALL, words + (RAMPS + chip.hop_cycles) * (pes - 1))
    if pes <= 2 * group:
        return chain
    leaders = -(-pes // group)
    within = (RAMPS + chip.hop_cycles) * (group - 1)
    between = (leaders - 2) * (RAMPS + chip.hop_cycles * group)
    in_groups = Reduction(_GROUPS_CALL, 2 * words + within + between, group)
    return min(chain, in_groups, key=lambda pattern: pattern.call + pattern.transit)
