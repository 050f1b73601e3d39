"""Restore spectra whose peaks a detector has cut off, with a loss of one's own.

A reading at the detector's limit says only that the truth is at least that, so the model may be
above it at no cost. The loss is one line, and its gradient is derived and compiled.

Writes custom_loss.png, and needs matplotlib: pip install ".[plot]".
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import tcompiler as tc

LIMIT = 300
truth = tc.read(Path(__file__).parent / "data" / "aminoacids.npz")
X = np.minimum(truth, LIMIT)

squares = tc.cp(X, 3, seed=0, max_iters=500, tol=1e-8)
loss = f"where(x < {LIMIT}, (m - x)^2, min(m - x, 0)^2)"
censored = tc.gcp(X, 3, loss=loss, init=squares, seed=0)

cut = np.nonzero(truth > LIMIT)
sample, _, excitation = np.unravel_index(truth.argmax(), truth.shape)
rows = np.arange(truth.shape[1])
figure = Figure(figsize=(7, 4), layout="constrained")
plot = figure.subplots()
plot.plot(250 + rows, truth[sample, :, excitation], ":", color="grey", label="true spectrum")
plot.plot(250 + rows, X[sample, :, excitation], color="black", label="what both models saw")

errors = {}
for name, model in {"least squares": squares, "censored loss": censored}.items():
    errors[name] = np.abs(model.predict(cut) / truth[cut] - 1).mean()
    print(f"{name}: the {len(cut[0]):,} readings that were cut are off by {errors[name]:.1%}")
    plot.plot(250 + rows, model.predict((sample, rows, excitation)), label=name)
plot.set(xlabel="emission (nm)", ylabel="intensity")
plot.set_title(f"Sample {sample + 1}, excited at {240 + excitation} nm")
plot.legend()
figure.savefig("custom_loss.png", dpi=120)
