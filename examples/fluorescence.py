"""Separate the spectra of three amino acids, from five mixtures of them, with a CP model.

A sample's fluorescence is the sum, over what it holds, of amount x emission x excitation spectrum.
That is a CP model, and CP models are unique, so the components are the pure substances.

Writes fluorescence.png, and needs matplotlib: pip install ".[plot]".
"""

from pathlib import Path

import numpy as np

import tcompiler as tc

X = tc.read(Path(__file__).parent / "data" / "aminoacids.npz")
emission, excitation = np.arange(250, 451), np.arange(240, 301)
labels = {"sample": [1, 2, 3, 4, 5], "emission (nm)": emission, "excitation (nm)": excitation}

model = tc.cp(X, 3, seed=0, max_iters=500, tol=1e-10).with_labels(labels)
print(f"fit {model.fit:.6f} after {len(model.history)} iterations")

# The three emit at ever longer wavelengths.
peaks = emission[model.factors[1].argmax(axis=0)]
for name, r in zip(("phenylalanine", "tyrosine", "tryptophan"), np.argsort(peaks), strict=True):
    excited = excitation[model.factors[2][:, r].argmax()]
    print(f"component {r} is {name}: excited at {excited} nm, it emits at {peaks[r]} nm")
model.plot("fluorescence.png")
