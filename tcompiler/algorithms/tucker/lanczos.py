"""Leading singular vectors by the block Lanczos method, which needs only products with blocks."""

import functools
from typing import Any

import numpy as np

from tcompiler.algorithms.tucker.unfolding import Unfolding
from tcompiler.algorithms.tucker.vectors import inner, mixed, noise, orthonormal, plus_mixed
from tcompiler.native.memory import Array

# The basis has this many blocks, or more of narrow ones. A restart keeps a third.
_BLOCKS, _VECTORS = 9, 48
_FEWEST_BLOCKS, _SPARE_BLOCKS = 4, 3
# Only values that nearly tie take longer, and then either's vector is as good.
_MOST_STEPS = 200
_TOLERANCES = {"float32": 1e-5, "float64": 1e-9}
_ROUNDINGS = 32


def has_room(height: int, count: int) -> bool:
    return height // count >= _FEWEST_BLOCKS + _SPARE_BLOCKS


def lanczos_vectors(matrix: Unfolding, count: int, guess: Any = None) -> Any:
    """Vectors whose values are lost beside the largest are sought again, with the rest locked."""
    run, dtype, shape = matrix.run, matrix.dtype, (matrix.height, count)
    epsilon, start = float(np.finfo(dtype).eps), noise(shape, dtype, 0)
    if guess is not None:
        # A guess alone could span an invariant subspace that is not the leading one.
        start = plus_mixed(run, guess, start, _TOLERANCES[dtype.name] ** 0.4 * np.eye(count))
    values, found = _Lanczos(matrix, [], run.squared_norm(matrix.tensor), count).solved(start)
    largest, locked, done = values[0], None, 0
    while True:
        trusted = int(np.count_nonzero(values > epsilon**0.5 * values[0]))
        if values[0] <= epsilon**2 * largest or done + trusted >= count:
            trusted = count - done
        if trusted == count:
            return found
        placed = np.eye(count, k=done) * (np.arange(count) < trusted)[:, None]
        locked = plus_mixed(run, locked, found, placed) if done else mixed(run, found, placed)
        done += trusted
        if done == count:
            return locked
        search = _Lanczos(matrix, [locked], values[trusted - 1] * epsilon**0.5, count - done)
        values, found = search.solved(noise(shape, dtype, done))


class _Lanczos:
    """For the `wanted` largest eigenvalues of A times its transpose, which are about `scale`."""

    def __init__(self, matrix: Unfolding, locked: list[Any], scale: float, wanted: int) -> None:
        self.matrix, self.run, self.locked, self.wanted = matrix, matrix.run, locked, wanted
        self.scale = max(scale, float(np.finfo(matrix.dtype).tiny))

    def solved(self, start: Any) -> tuple[Array, Any]:
        run, (height, width) = self.run, start.shape
        most = min(max(_BLOCKS, _VECTORS // width), height // width - _SPARE_BLOCKS)
        basis, projected = [orthonormal(run, start, self.locked)], np.zeros((0, 0))
        for step in range(1, _MOST_STEPS + 1):
            image = mixed(run, self.matrix.squared_times(basis[-1]), np.eye(width) / self.scale)
            projected = np.pad(projected, (0, width))
            projected[-width:] = np.hstack([inner(run, image, block) for block in basis])
            # This leaves little along the basis, so that one more pass is usually enough.
            for place, block in enumerate(basis):
                along = projected[-width:, place * width : (place + 1) * width]
                image = plus_mixed(run, image, block, -along.T)
            for block in self.locked:
                image = plus_mixed(run, image, block, -inner(run, block, image))
            values, vectors = run.agreed(np.linalg.eigh(projected))
            values, vectors = values[::-1], vectors[:, ::-1]
            gram = inner(run, image, image)
            if step == _MOST_STEPS or self.converged(values, vectors[-width:], gram):
                break
            following = orthonormal(run, self.whitened(image, gram), self.locked + basis, step)
            if len(basis) == most:
                kept = max(most // 3, 2)
                parts = np.split(vectors[:, : kept * width], kept, axis=1)
                basis = [self.combined(basis, part) for part in parts]
                projected = np.diag(values[: kept * width])
            basis.append(following)
        return values[:width] * self.scale, self.combined(basis, vectors[:, :width])

    def converged(self, values: Array, last_rows: Array, gram: Array) -> bool:
        dtype, ends = self.matrix.dtype, last_rows[:, : self.wanted]
        residuals = np.sqrt(np.abs(((gram @ ends) * ends).sum(axis=0)))
        floor = _ROUNDINGS * np.finfo(dtype).eps * max(values[0], np.finfo(dtype).eps ** 0.5)
        return bool((residuals <= _TOLERANCES[dtype.name] * values[: self.wanted] + floor).all())

    def whitened(self, block: Any, gram: Array) -> Any:
        """The same span, with columns that are nearly orthonormal if they are independent."""
        values, vectors = self.run.agreed(np.linalg.eigh(gram))
        least = values[-1] * np.finfo(block.dtype).eps
        return mixed(self.run, block, (vectors / np.sqrt(np.maximum(values, least)))[:, ::-1])

    def combined(self, basis: list[Any], weights: Array) -> Any:
        first, *rest = zip(basis, np.split(weights, len(basis)), strict=True)
        return functools.reduce(
            lambda total, term: plus_mixed(self.run, total, *term), rest, mixed(self.run, *first)
        )
