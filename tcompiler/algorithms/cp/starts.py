"""The factors that the iterations start from, as a model of the data divided by its norm."""

import math
from collections.abc import Sequence

import numpy as np

from tcompiler.algorithms.fitting.data import Data
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.tucker.singular import leading_vectors
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array, allocate

# A start that is further than this many powers of two from the data's scale is brought to it.
_FURTHEST = 100


def random_factors(shape: Sequence[int], rank: int, seed: int) -> list[Array]:
    # A stream of its own, or data made from the same seed would be started at its answer.
    (generator,) = np.random.default_rng(seed).spawn(1)
    factors = [_room(extent, rank) for extent in shape]
    for factor in factors:
        generator.random(out=factor)
        factor *= (3 / len(factor)) ** 0.5
    return factors


def singular_factors(
    data: Data, rank: int, seed: int, nonnegative: bool, target: Target | None
) -> list[Array]:
    """Each unfolding's leading singular vectors, and random columns past as many as it has."""
    factors = random_factors(data.shape, rank, seed)
    cells = math.prod(data.shape)
    for mode, (extent, factor) in enumerate(zip(data.shape, factors, strict=True)):
        count = min(rank, extent, cells // extent)
        vectors = gathered(leading_vectors(data.tensor, mode, count, target))
        factor[:, :count] = np.abs(vectors) if nonnegative else vectors
    return factors


def given_factors(factors: Sequence[Array], data: Data) -> list[Array]:
    """The same model over the data's norm. Its scale goes to the first factor."""
    powers = [np.frexp(np.abs(factor).max(0))[1] for factor in factors]
    scaled = [
        np.ldexp(factor, -power, out=_room(*factor.shape))
        for factor, power in zip(factors, powers, strict=True)
    ]
    fraction, power = math.frexp(data.norm)
    total = np.sum(powers, 0) - power - round(math.log2(data.scale))
    if abs(total.max()) > _FURTHEST:
        total -= total.max()
    scaled[0] *= np.ldexp(1 / fraction, total)
    return scaled


def _room(extent: int, rank: int) -> Array:
    return allocate((extent, rank), np.dtype(np.float64), "a factor")
