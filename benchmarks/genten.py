"""pygenten's CP-ALS, by its own timers. They also give its MTTKRP, which it does not expose.

It reads its thread count once, so each count needs a process of its own, which runs this file.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import workloads
from timing import Setup

import tcompiler as tc

ITERATIONS = 4


class Timed(NamedTuple):
    """The least seconds of an iteration and of its MTTKRPs, and the fit after `ITERATIONS`."""

    iteration: float
    mttkrps: float
    fit: float


def measure(X: tc.SparseTensor | np.ndarray, setup: Setup) -> dict[tuple[int, int], Timed]:
    """By rank and threads, from `workloads.factors`. On more threads, the better with one."""
    found: dict[tuple[int, int], Timed] = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tensor.npz")
        if isinstance(X, np.ndarray):
            np.savez(path, dense=X)
        else:
            np.savez(path, coords=X.coords, values=X.values, shape=X.shape)
        for threads in setup.threads:
            done = subprocess.run(
                [sys.executable, __file__, path, *map(str, setup.ranks)],
                env=_environment(threads),
                stdout=subprocess.PIPE,
                text=True,
                check=True,
            )
            results = json.loads(done.stdout.splitlines()[-1])
            for rank, result in zip(setup.ranks, results, strict=True):
                found[rank, threads] = Timed(*map(min, result, found.get((rank, 1), result)))
    return found


def _environment(threads: int) -> dict[str, str]:
    from tcompiler.native.host import processor

    chosen = {"OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": str(threads)}
    # The OpenBLAS that it brings is too old to know recent processors.
    chosen["OPENBLAS_CORETYPE"] = {"AVX-512": "SkylakeX", "AVX2": "Haswell"}.get(
        processor().vectors, ""
    )
    return {**os.environ, "OMP_PROC_BIND": "false", **{k: v for k, v in chosen.items() if v}}


def _timed(stored: np.lib.npyio.NpzFile, rank: int) -> Timed:
    import pygenten
    import pyttb

    options = {"rank": rank, "maxiters": ITERATIONS, "tol": 0.0, "printitn": 0}
    if "dense" in stored:
        X = stored["dense"]
        tensor = pygenten.make_gt_tensor(pyttb.tensor(X))
        # Its default for dense tensors is ten times slower on a CPU.
        options["mttkrp_method"] = pygenten.MttkrpPhan
    else:
        X = tc.sparse(stored["coords"], stored["values"], stored["shape"])
        tensor = pygenten.Sptensor(X.shape, np.stack(X.coords, 1, dtype=np.int64), stored["values"])
    start = pygenten.make_gt_ktensor(pyttb.ktensor(workloads.factors(X.shape, rank)))
    model, *_, history = pygenten.cp_als(tensor, init=start, **options)

    # Its last update solved these normal equations, whose right side is its MTTKRP of that mode.
    factors = [np.array(model[mode]) for mode in range(X.ndim)]
    grams = np.prod([factor.T @ factor for factor in factors[:-1]], axis=0)
    theirs = factors[-1] * np.array(model.weights) @ grams
    ours = tc.mttkrp(X, factors, X.ndim - 1, target=tc.CPU(1))
    np.testing.assert_allclose(theirs, ours, atol=1e-6 * np.abs(ours).max())

    entries = [history.getEntry(n) for n in range(ITERATIONS + 1)]
    steps = np.diff([(entry.cum_time, entry.cum_mttkrp_time) for entry in entries], axis=0)
    return Timed(*steps.min(0).tolist(), history.lastEntry().fit)


if __name__ == "__main__":
    print(json.dumps([_timed(np.load(sys.argv[1]), int(rank)) for rank in sys.argv[2:]]))
