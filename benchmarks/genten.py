"""Print pygenten's seconds for the MTTKRPs of all modes, at each rank: `genten.py FILE RANK...`.

It exposes no sparse MTTKRP, so this reads the timers of its CP-ALS.
"""

import json
import sys

import numpy as np
import pygenten

import tcompiler as tc

_SWEEPS = 5


def seconds_a_sweep(stored: np.lib.npyio.NpzFile, rank: int) -> float:
    shape, coords, values = tuple(stored["shape"].tolist()), stored["coords"], stored["values"]
    tensor = pygenten.Sptensor(shape, coords.T.astype(np.int64, order="C"), values)
    model, *_, history = pygenten.cp_als(
        tensor, rank=rank, maxiters=_SWEEPS, tol=0.0, printitn=0, seed=1
    )

    # Its last update solved these normal equations, whose right side is its MTTKRP of that mode.
    factors = [np.array(model[mode]) for mode in range(len(shape))]
    grams = np.prod([factor.T @ factor for factor in factors[:-1]], axis=0)
    theirs = factors[-1] * np.array(model.weights) @ grams
    ours = tc.mttkrp(tc.sparse(coords, values, shape), factors, len(shape) - 1, target=tc.CPU(1))
    np.testing.assert_allclose(theirs, ours, atol=1e-6 * np.abs(ours).max())

    clock = [history.getEntry(n).cum_mttkrp_time for n in range(_SWEEPS)]
    return float(np.diff(clock).min())


if __name__ == "__main__":
    print(json.dumps([seconds_a_sweep(np.load(sys.argv[1]), int(rank)) for rank in sys.argv[2:]]))
