"""The ways to arrange ranks in a grid, and cuts that give each about as many nonzeros."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from tcompiler.native.memory import Array
from tcompiler.planner.ranks.grid import Grid, even_cuts, prime_factors
from tcompiler.storage.layout import Layout

# The entries that cuts are placed by: at least so many, and so many for each rank.
_FEWEST_SAMPLED, _SAMPLED_A_RANK = 1 << 15, 64
_MOST_ARRANGEMENTS = 300_000
# A grid is taken if its fullest block is within this of the mean; otherwise the next is tried.
_BALANCED, _GRIDS_TRIED = 1.06, 12
_MOST_RANKS_REFINED, _ROUNDS = 256, 3


def arrangements(ranks: int, preferred: Sequence[int]) -> Array:
    """A row for each way to cut axes among the ranks.

    `preferred` lists all the axes. If there would be too many ways, the last of them stay whole.
    """
    axes = sorted(preferred[: _most_axes(ranks, len(preferred))])
    parts = np.ones((len(ways := _factorings(ranks, len(axes))), len(preferred)), np.int64)
    parts[:, axes] = ways
    return parts


def _most_axes(ranks: int, wanted: int) -> int:
    """For how many axes, up to `wanted`, all arrangements can be listed."""
    powers = Counter(prime_factors(ranks)).values()

    def count(axes: int) -> int:
        return math.prod(math.comb(power + axes - 1, power) for power in powers)

    return next((axes for axes in range(wanted, 1, -1) if count(axes) <= _MOST_ARRANGEMENTS), 1)


@functools.lru_cache(maxsize=32)
def _factorings(ranks: int, axes: int) -> Array:
    """A row for each way to write `ranks` as so many factors. Leading axes are cut first."""
    found = np.ones((1, axes), np.int64)
    for prime, power in Counter(prime_factors(ranks)).items():
        places = np.array([*itertools.combinations_with_replacement(range(axes), power)])
        ways = prime ** (places[:, :, None] == np.arange(axes)).sum(axis=1)
        found = (found[:, None] * ways).reshape(-1, axes)
    return found


def sample_stride(entries: int, ranks: int) -> int:
    return max(entries // max(_FEWEST_SAMPLED, _SAMPLED_A_RANK * ranks), 1)


def sampled_places(count: int, stride: int) -> Array:
    """One of each `stride` places, at offsets that no period in the data can follow."""
    steps = np.arange(-(-count // stride))
    places = steps * stride + (steps**2 * 0.6180339887 % 1 * stride).astype(np.int64)
    return np.asarray(places[places < count])


def sample_of(layout: Layout, stride: int) -> list[Array]:
    """The coordinates of some entries, an array for each mode."""
    places = sampled_places(layout.count, stride)
    if layout.format.block or layout.format.blocks:
        return [column[places] for column in layout.entries()[0]]
    return [layout.coordinates_at(places, mode) for mode in range(len(layout.shape))]


def storage_order(shape: Sequence[int], ranks: int) -> Array:
    """The arrangements over a tensor's modes, from that with the fewest factor rows on a rank."""
    parts = arrangements(ranks, sorted(range(len(shape)), key=lambda mode: -shape[mode]))
    rows = np.array(shape, np.float64) / parts
    idle = np.prod(np.maximum(rows, 1) / np.maximum(rows, 1e-9), axis=1)
    return np.asarray(parts[np.lexsort([rows.sum(axis=1).astype(np.float32), idle])])


def tensor_grid(
    shape: Sequence[int],
    ranks: int,
    sample: Sequence[Array] = (),
    parts: Sequence[int] | None = None,
) -> Grid:
    """Where a tensor lies by default. A sparse one comes with a `sample` of its coordinates."""
    choices = storage_order(shape, ranks) if parts is None else np.array([parts])
    return balanced_grid(shape, choices, dict(enumerate(sample)))


def balanced_grid(extents: Sequence[int], choices: Array, sample: Mapping[int, Array]) -> Grid:
    """The first of `choices` that balances the entries, or else the one that does best.

    `sample` has the coordinates of some entries along some axes. The others are cut evenly.
    """
    ranks, best, least = math.prod(choices[0].tolist()), list[Array](), math.inf
    for parts in choices[: _GRIDS_TRIED if ranks <= _MOST_RANKS_REFINED else 1].tolist():
        cuts = [*map(even_cuts, extents, parts)]
        cut = {axis: at for axis, at in sample.items() if parts[axis] > 1 and len(at)}
        imbalance = _refine(cuts, cut, ranks <= _MOST_RANKS_REFINED) if cut else 1.0
        if imbalance * _BALANCED**0.5 < least:
            best, least = cuts, imbalance
        if least <= _BALANCED:
            break
    return Grid.of(best, ranks)


def _refine(cuts: list[Array], sample: Mapping[int, Array], jointly: bool) -> float:
    """Move the cuts, and give the ratio of the fullest block to the mean.

    After a start from each axis alone, each in turn gets the cuts that are best beside the others'.
    """

    def blocks(axes: Sequence[int]) -> Array:
        labels = np.zeros(count, np.int64)
        for axis in axes:
            part = cuts[axis][1:].searchsorted(sample[axis], "right")
            labels = labels * (len(cuts[axis]) - 1) + part
        return labels

    count, axes = len(next(iter(sample.values()))), [*sample]
    for turn in range(1 + _ROUNDS * (jointly and len(axes) > 1)):
        for axis in axes:
            across = blocks([other for other in axes if turn and other != axis])
            cuts[axis] = _least_heavy(sample[axis], across, cuts[axis])
        mean = count / math.prod(len(cuts[axis]) - 1 for axis in axes)
        if (imbalance := float(np.bincount(blocks(axes)).max() / mean)) <= _BALANCED**0.5:
            break
    return imbalance


def _least_heavy(coordinates: Array, across: Array, old: Array) -> Array:
    """As many cuts as `old` has, so that the fullest block of any strip `across` is least."""
    values, places = np.unique(coordinates, return_inverse=True)
    strips, parts = int(across.max()) + 1, len(old) - 1
    before = np.zeros((strips, len(values) + 1), np.int64)
    np.add.at(before, (across, places + 1), 1)
    before.cumsum(axis=1, out=before)
    # One ascending array, so that one search serves all strips.
    firsts = np.arange(strips) * before.shape[1]
    rising = (before + np.arange(strips)[:, None] * 2 * (len(places) + 1)).ravel()

    def ends(load: int) -> list[int]:
        found = [0]
        for _ in range(parts):
            reached = rising.searchsorted(rising[firsts + found[-1]] + load, "right") - 1
            found.append(int((reached - firsts).min()))
        return found

    low, high = 0, len(places)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if ends(middle)[-1] == len(values) else (middle + 1, high)
    return np.array([0, *np.append(values, old[-1])[ends(low)[1:]]], np.int64)
