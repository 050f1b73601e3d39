"""Expanding the CP and Tucker models that files hold into full arrays."""

import math

import numpy as np

from tcompiler.native.memory import Array, allocate, require


def expand_ktensor(weights: Array, factors: list[Array]) -> Array:
    """The sum of the weighted outer products of the factors' columns."""
    shape, dtype = tuple(map(len, factors)), np.result_type(np.float64, weights, *factors)
    what = f"expanding a ktensor of shape {shape}"
    dense = allocate(shape, dtype, what, zeroed=True)
    if dense.size and weights.size:
        # Leaving the longest mode for the matrix product keeps the temporary smallest.
        longest = int(np.argmax(shape))
        last, rows = factors[longest], weights[None, :].astype(dtype)
        require(dense.nbytes * 2 + dense.size // len(last) * rows.nbytes, what)
        with np.errstate(all="ignore"):
            for factor in factors[:longest] + factors[longest + 1 :]:
                rows = (rows[:, None, :] * factor).reshape(-1, len(weights))
            target = np.moveaxis(dense, longest, -1)
            target[...] = (rows @ last.T).reshape(target.shape)
    return dense


def expand_ttensor(core: Array, factors: list[Array]) -> Array:
    """The core, multiplied by a factor in each mode."""
    dense = core.astype(np.result_type(np.float64, core, *factors))
    what = f"expanding a ttensor of shape {tuple(map(len, factors))}"
    require(2 * dense.itemsize * math.prod(max(factor.shape) for factor in factors), what)
    with np.errstate(all="ignore"):
        for factor in factors:
            dense = np.tensordot(dense, factor, (0, 1))
    return dense
