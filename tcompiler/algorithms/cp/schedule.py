"""Which updates share a pass over the data.

Updates go round and round the modes. A run is some consecutive updates, of all modes but one at
most: the other modes' factors stay as they are meanwhile, so one product of the data with them
serves the whole run. Runs may straddle iterations, which at order three makes three passes serve
two iterations (Ma and Solomonik's multi-sweep dimension tree).
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from tcompiler.algorithms.cp.programs import Modes

# Seconds to write or read an element of a partial result, and to call a kernel.
_ELEMENT, _CALL = 6e-10, 1e-5
_MULTIPLY_ADD = 5e-11
# A partial result may be this large, or as large as the data.
_ALWAYS_AFFORDABLE = 1 << 18
# Runs are priced for as long as that takes less time than so many passes over the data.
_SECONDS_TO_PLAN, _PASSES_TO_PLAN = 0.1, 30
# Each further run is more kernels to compile, and another sorted copy of sparse data.
_SECONDS_A_RUN, _SHARE_A_RUN = 1e-4, 0.015


def halves(run: Modes, shape: Sequence[int]) -> tuple[Modes, Modes]:
    """The cut of a run that leaves the smallest partial results."""
    cuts = ((run[:cut], run[cut:]) for cut in range(1, len(run)))
    return min(cuts, key=lambda parts: sum(_cells(part, shape) for part in parts))


def cheapest_runs(
    shape: Sequence[int], rank: int, entries: int, price: Callable[[Modes], float]
) -> list[Modes]:
    """Runs that follow each other in a cycle. `price` is the planner's, of a run's pass."""
    order, room = len(shape), max(entries, _ALWAYS_AFFORDABLE)
    runs = (
        tuple((first + step) % order for step in range(length))
        for first, length in itertools.product(range(order), range(1, order))
    )
    trees = {
        run: _tree_seconds(run, shape, rank)
        for run in runs
        if len(run) == 1 or _cells(run, shape) * rank <= room
    }
    passes: dict[Modes, float] = {}
    best, least = list[Modes](), math.inf
    while True:
        # A pass that has no price yet is taken to be as quick as the quickest that has.
        guess = min(passes.values(), default=entries * rank * _MULTIPLY_ADD)
        seconds = {run: passes.get(run, guess) + tree for run, tree in trees.items()}
        cycle = _cheapest_cycle(seconds, order)
        if all(run in passes for run in cycle) and any((n,) not in passes for n in range(order)):
            # The guess may have hidden that passes with small results are much quicker.
            cycle = [(mode,) for mode in range(order)]
        unpriced = [run for run in cycle if run not in passes]
        if best and (len(passes) + len(unpriced)) * _SECONDS_TO_PLAN > least * _PASSES_TO_PLAN:
            return best
        passes |= {run: price(run) for run in unpriced}
        taken = _an_iteration(cycle, {run: passes[run] + trees[run] for run in cycle}, order)
        if taken < least:
            best, least = cycle, taken
        if not unpriced:
            return best


def _cells(run: Modes, shape: Sequence[int]) -> int:
    return math.prod(shape[mode] for mode in run)


def _tree_seconds(run: Modes, shape: Sequence[int], rank: int) -> float:
    """The time to get each mode's MTTKRP from a run's partial result."""
    if len(run) == 1:
        return 0.0
    below = sum(_tree_seconds(half, shape, rank) for half in halves(run, shape))
    return 2 * (_cells(run, shape) * rank * _ELEMENT + _CALL) + below


def _an_iteration(cycle: Sequence[Modes], seconds: dict[Modes, float], order: int) -> float:
    iterations = sum(map(len, cycle)) / order
    taken = sum(seconds[run] for run in cycle) / iterations
    return taken + (_SECONDS_A_RUN + _SHARE_A_RUN * taken) * len(cycle)


def _cheapest_cycle(seconds: dict[Modes, float], order: int) -> list[Modes]:
    starting: list[list[Modes]] = [[run for run in seconds if run[0] == n] for n in range(order)]

    @functools.cache
    def cheapest(mode: int, updates: int) -> tuple[float, tuple[Modes, ...]]:
        if not updates:
            return 0.0, ()
        ways = []
        for run in (run for run in starting[mode] if len(run) <= updates):
            rest, following = cheapest((mode + len(run)) % order, updates - len(run))
            ways.append((seconds[run] + rest, (run, *following)))
        return min(ways)

    lengths = [order * iterations for iterations in range(1, min(order, 4))]
    cycles = (cheapest(mode, length)[1] for length in lengths for mode in range(order))
    return list(min(cycles, key=lambda cycle: _an_iteration(cycle, seconds, order)))
