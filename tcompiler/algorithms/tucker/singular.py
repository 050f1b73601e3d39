"""The leading left singular vectors of an unfolding, dense or sparse."""

import math
from typing import Any

import numpy as np

from tcompiler.algorithms.tucker.lanczos import has_room, lanczos_vectors
from tcompiler.algorithms.tucker.programs import Programs
from tcompiler.algorithms.tucker.unfolding import Unfolding
from tcompiler.algorithms.tucker.vectors import orthonormal
from tcompiler.kernel.ranks import Target
from tcompiler.native.blas import serially
from tcompiler.native.lapack import largest_eigenpairs
from tcompiler.native.memory import Array, require

# A sparse tensor's Gram matrix costs a product with so many vectors as the mode is long.
_LONGEST_SPARSE_GRAM = 128
# In multiply-adds of a matrix product: an eigenproblem for each cube of its side, and the Lanczos
# method for each cell and vector, and for each row and pair of vectors.
_EIGEN, _LANCZOS_PRODUCTS, _LANCZOS_BASIS = 2, 60, 1000
_NOT_WORTH_LANCZOS = 1e8
# Columns made from right singular vectors lose orthogonality by the ratio of their values.
_WELL_CONDITIONED = {"f": 1e-1, "d": 1e-3}
_EPSILONS = {char: float(np.finfo(char).eps) for char in "fd"}


def leading_vectors(tensor: Any, mode: int, count: int, target: Target | None = None) -> Any:
    """An (extent, count) orthonormal matrix, with the largest singular value's vector first.

    `tensor` is of float32 or float64. Past its rank the vectors are arbitrary, but never random.
    """
    matrix = Unfolding(Programs(target).once, tensor, (mode,))
    return serially(lambda: left_vectors(matrix, count))


def left_vectors(matrix: Unfolding, count: int, guess: Any = None) -> Any:
    """`leading_vectors`, which may be found sooner from a `guess` of them."""
    height = matrix.height
    if matrix.is_dense:
        cells = math.prod(matrix.tensor.shape)
        side = min(height, cells // height)
        direct = side * cells / 2 + _EIGEN * side**3
        iterative = count * (_LANCZOS_PRODUCTS * cells + _LANCZOS_BASIS * height * count)
        is_long = direct > iterative + _NOT_WORTH_LANCZOS
    else:
        side, is_long = height, height > _LONGEST_SPARSE_GRAM
    if is_long and has_room(height, count):
        return lanczos_vectors(matrix, count, guess)
    if side > _LONGEST_SPARSE_GRAM:
        require(4 * 8 * side**2, f"the singular vectors of a mode of extent {height:,}")
    if side == height:
        return matrix.block(_eigenpairs(matrix, count)[1])
    return _from_right_vectors(matrix, count)


def _from_right_vectors(matrix: Unfolding, count: int) -> Any:
    other, kind = matrix.transposed(), matrix.dtype.char
    values, vectors = _eigenpairs(other, min(count, other.height))
    if len(values) == count and values[-1] > _WELL_CONDITIONED[kind] * values[0]:
        return matrix.times(other.block(vectors / np.sqrt(values)))
    known = int(np.count_nonzero(values > values[0] * _EPSILONS[kind] ** 2))
    scaled = np.zeros((other.height, count))
    scaled[:, :known] = vectors[:, :known] / np.sqrt(values[:known])
    return orthonormal(matrix.run, matrix.times(other.block(scaled)))


def _eigenpairs(matrix: Unfolding, count: int) -> tuple[Array, Array]:
    """The largest of the Gram matrix.

    Squaring loses the values that are small beside the largest. If those are wanted, the Gram
    matrix is taken again in the space that is left, where they are the large ones.
    """
    epsilon, done, agreed = _EPSILONS[matrix.dtype.char], 0, matrix.run.agreed
    values, vectors = agreed(largest_eigenpairs(gram := matrix.gram(), count))
    if values[count - 1] > epsilon**0.5 * values[0]:
        return values[:count], vectors[:, :count]
    if len(values) < len(gram):
        values, vectors = agreed(largest_eigenpairs(gram, len(gram)))
    while values[done] > epsilon**2 * values[0]:
        resolved = epsilon**0.5 * values[done]
        done += int(np.count_nonzero(values[done:] > resolved))
        if done >= count:
            break
        rest = matrix.gram_in(vectors)[done:, done:]
        values[done:], turn = agreed(largest_eigenpairs(rest, len(rest)))
        vectors[:, done:] = vectors[:, done:] @ turn
    return values[:count], vectors[:, :count]
