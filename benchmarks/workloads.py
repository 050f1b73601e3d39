"""The tensors that the benchmarks run on."""

import functools
from pathlib import Path

import numpy as np

import tcompiler as tc

# Shape, entries, and for long fibres, how many entries to draw for each fibre.
SYNTHETIC = {
    "nell": ((12092, 9184, 28818), 5_000_000, None),
    "nell-fibres": ((12092, 9184, 28818), 5_000_000, 80),
    "uber": ((183, 24, 1140, 1717), 3_000_000, None),
}
REAL = ("babynames", "sotu-trigrams", "flights-5d", "codex-m", "wn18rr")


def skewed_tensor(
    shape: tuple[int, ...], entries: int, per_fibre: int | None = None
) -> tc.SparseTensor:
    """Counts at coordinates that follow Zipf's law in each mode, as those of real data do."""
    rng = np.random.default_rng(0)

    def coordinates(extent: int, count: int) -> np.ndarray:
        labels, harmonic = rng.permutation(extent), np.cumsum(1 / np.arange(1, extent + 1))
        return labels[harmonic.searchsorted(harmonic[-1] * rng.random(count))].astype(np.int32)

    # Twice as many draws as entries, since many land on the same cell.
    if per_fibre:
        chosen = rng.integers(entries // per_fibre, size=2 * entries)
        drawn = [coordinates(extent, entries // per_fibre)[chosen] for extent in shape[:-1]]
        drawn.append(coordinates(shape[-1], 2 * entries))
    else:
        drawn = [coordinates(extent, 2 * entries) for extent in shape]
    distinct = tc.sparse(drawn, True, shape)
    kept = rng.random(distinct.nnz) < entries / distinct.nnz
    counts = 1.0 + rng.poisson(1.0, np.count_nonzero(kept))
    return tc.sparse([column[kept] for column in distinct.coords], counts, shape)


def real_path(data: Path, name: str) -> Path:
    return data / f"{name}.tns.gz"


@functools.cache
def _load(data: Path, name: str) -> tc.SparseTensor:
    return skewed_tensor(*SYNTHETIC[name]) if name in SYNTHETIC else tc.read(real_path(data, name))


def load(data: Path, name: str) -> tc.SparseTensor:
    """A tensor as if freshly read: in COO, with no copies and no statistics."""
    tensor = _load(data, name)
    return tc.sparse(tensor.coords, tensor.values, tensor.shape)


def factors(shape: tuple[int, ...], rank: int) -> list[np.ndarray]:
    """Plain NumPy arrays, aligned however NumPy leaves them."""
    rng = np.random.default_rng(rank)
    return [rng.random((extent, rank)) for extent in shape]
