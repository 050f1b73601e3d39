"""Fit a Poisson CP model to flight counts, by multiplicative updates written in the language."""

from pathlib import Path

import numpy as np

import tcompiler as tc

X = tc.read(Path(__file__).parent / "data" / "flights.tns.gz")
rng = np.random.default_rng(0)
factors = {name: rng.random((extent, 8)) for name, extent in zip("ABC", X.shape, strict=True)}

# The model M is only ever evaluated where X has an entry.
MODEL = "M[i,j,k] = A[i,s] * B[j,s] * C[k,s];"
RATIO = "X[i,j,k] / M[i,j,k]"
updates = {
    "A": f"new[i,r] = A[i,r] * {RATIO} * B[j,r] * C[k,r] / sum[j,k](B[j,r] * C[k,r])",
    "B": f"new[j,r] = B[j,r] * {RATIO} * A[i,r] * C[k,r] / sum[i,k](A[i,r] * C[k,r])",
    "C": f"new[k,r] = C[k,r] * {RATIO} * A[i,r] * B[j,r] / sum[i,j](A[i,r] * B[j,r])",
}
loss = tc.compile(MODEL + "loss = sum[i,j,k](M[i,j,k] - X[i,j,k] * log(M[i,j,k]))")

for sweep in range(1, 51):
    for name, update in updates.items():
        factors[name] = tc.evaluate(MODEL + update, factors, X=X)
    if sweep % 10 == 0:
        print(f"sweep {sweep}: loss {loss(factors, X=X):.1f}")
