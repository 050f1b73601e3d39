"""The factors that the iterations start from, as a model of the data divided by its norm."""

from collections.abc import Sequence

import numpy as np

from tcompiler.native.memory import Array, allocate

# A start that is further than this many powers of two from the data's scale is brought to it.
_FURTHEST = 100


def random_factors(shape: Sequence[int], rank: int, seed: int | None) -> list[Array]:
    # A stream of its own, or data made from the same seed would be started at its answer.
    (generator,) = np.random.default_rng(seed).spawn(1)
    factors = [_room(extent, rank) for extent in shape]
    for factor in factors:
        generator.random(out=factor)
        factor *= (3 / len(factor)) ** 0.5
    return factors


def given_factors(factors: Sequence[Array], norm: float) -> list[Array]:
    """The same model over `norm`. Its scale goes to the first factor."""
    powers = [np.frexp(np.abs(factor).max(0))[1] for factor in factors]
    scaled = [
        np.ldexp(factor, -power, out=_room(*factor.shape))
        for factor, power in zip(factors, powers, strict=True)
    ]
    fraction, power = np.frexp(norm)
    total = np.sum(powers, 0) - power
    if abs(total.max()) > _FURTHEST:
        total -= total.max()
    scaled[0] *= np.ldexp(1 / fraction, total)
    return scaled


def _room(extent: int, rank: int) -> Array:
    return allocate((extent, rank), np.dtype(np.float64), "a factor")
