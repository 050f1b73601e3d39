"""Fit one Poisson model by three distributed methods, and see where their time goes.

Needs MPI: pip install ".[mpich]". Run it as: mpiexec -n 2 python examples/distributed_gcp.py
"""

from pathlib import Path

import tcompiler as tc

target = tc.MPI()
X = target.read(Path(__file__).parent / "data" / "flights.tns.gz")

losses = {}
for method in ("adam", "local-sgd", "elastic"):
    model = tc.gcp(X, 8, loss="poisson", method=method, seed=0, progress=False, target=target)
    losses[method] = model.loss
    phases = ("gradient", "communication", "update")
    times = (f"{p} {sum(r[f'{p}_seconds'] for r in model.history):.2f} s" for p in phases)
    if target.rank == 0:
        print(f"{method:>9}: loss {model.loss:.0f}; {', '.join(times)}")
