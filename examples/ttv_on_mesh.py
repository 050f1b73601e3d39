"""Multiply a sparse tensor by a vector on an emulated 8 x 8 mesh, by each strategy.

The cycles are the emulator's; nothing runs on hardware.
"""

import numpy as np

import tcompiler as tc

TTV = "Y[i,j] = X[i,j,k] * v[k]"
rng = np.random.default_rng(0)
X, v = tc.sparse(rng.integers(64, size=(3, 512)), rng.random(512), (64, 64, 64)), rng.random(64)
expected = tc.evaluate(TTV, X=X, v=v).to_dense()

cycles = {}
for strategy in ("reduce", "segments", "fibres", "auto"):
    run = tc.compile(TTV, target=tc.WSE(mesh=(8, 8), strategy=strategy)).profile(X=X, v=v)
    np.testing.assert_allclose(run.result.to_dense(), expected, rtol=1e-5)
    cycles[strategy] = run.cycles["total"]
    print(f"{strategy:>8}:", ", ".join(f"{name} {count:,}" for name, count in run.cycles.items()))
