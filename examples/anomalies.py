"""Find planted anomalies that PCA misses, with principal kurtosis vectors.

A few samples stray in a direction along which the rest vary little. They add almost no variance,
but they make the tails heavy, which the fourth cumulant sees. It is zero for Gaussian data.

Writes anomalies.png, and needs matplotlib: pip install ".[plot]".
"""

import numpy as np
from matplotlib.figure import Figure

import tcompiler as tc

SAMPLES, SENSORS, PLANTED = 20_000, 12, 40

rng = np.random.default_rng(0)
axes = np.linalg.qr(rng.normal(size=(SENSORS, SENSORS)))[0]
X = (rng.normal(size=(SAMPLES, SENSORS)) * np.linspace(2, 0.7, SENSORS)) @ axes.T
X[:PLANTED] += np.outer(rng.choice([-1, 1], PLANTED) * rng.uniform(7, 10, PLANTED), axes[:, 7])
X -= X.mean(axis=0)

directions = {
    "PCA": np.linalg.eigh(tc.cumulant(X, 2).to_dense()).eigenvectors[:, ::-1],
    "Principal kurtosis vectors": tc.kurtosis_vectors(tc.cumulant(X, 4))[1],
}

found = {}
figure = Figure(figsize=(10, 4.5), layout="constrained")
for (method, vectors), plot in zip(directions.items(), figure.subplots(1, 2), strict=True):
    # Suspect the samples that lie farthest out in the plane of the first two vectors.
    scores = X @ vectors[:, :2]
    scores /= scores.std(axis=0)
    suspects = np.argsort(np.hypot(*scores.T))[-PLANTED:]
    found[method] = np.count_nonzero(suspects < PLANTED)
    print(f"{method}: {found[method]} of the {PLANTED} farthest samples are anomalies")

    plot.scatter(*scores[PLANTED:].T, s=4, color="silver", label="ordinary")
    plot.scatter(*scores[:PLANTED].T, s=22, color="crimson", marker="x", label="planted")
    plot.set(title=f"{method}: {found[method]} of {PLANTED} found", xlim=(-11, 11), ylim=(-6, 6))
    plot.set(xlabel="first vector, in standard deviations", ylabel="second vector")
    plot.legend(loc="upper left")
figure.savefig("anomalies.png", dpi=120)
