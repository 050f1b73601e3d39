"""Random operands, which are the same on one process and on any number of ranks."""

import math
from typing import Any

import numpy as np

from tcompiler.kernel.ranks import MPI
from tcompiler.kernel.ranks.reading import ReadingRanks
from tcompiler.kernel.spec import Spec
from tcompiler.native.memory import Array, require

# An operand of up to so many elements is whole on every rank, and a larger is drawn in such pieces.
_FEW = 1 << 16


def drawn(
    name: str, spec: Spec, limit: int | None, rng: np.random.Generator, on: MPI | None
) -> Any:
    """Uniform in [0, 1), or over the integers below `limit`."""

    def draw(count: int) -> Array:
        require(count * spec.dtype.itemsize, f"random operand {name}, of shape {spec.shape},")
        return rng.random(count, spec.dtype) if limit is None else rng.integers(limit, size=count)

    def skip(count: int) -> None:
        bits: Any = rng.bit_generator
        if spec.dtype == np.float64:
            # Each takes one step. Advancing would drop the half of a word that is kept for later.
            before = bits.state
            bits.state = before | {"state": bits.advance(count).state["state"]}
        else:
            for done in range(0, count, _FEW):
                draw(min(_FEW, count - done))

    if (size := math.prod(spec.shape)) <= _FEW or on is None:
        return draw(size).reshape(spec.shape)
    start, stop = (ranks := ReadingRanks(on)).run_of(size)
    require((stop - start) * spec.dtype.itemsize, f"a rank's share of random operand {name}")
    skip(start)
    run = draw(stop - start)
    skip(size - stop)
    return ranks.dense(run, spec.shape, "C")
