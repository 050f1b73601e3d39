"""Solving with a rank-by-rank matrix of inner products, which may be singular."""

import numpy as np

from tcompiler.native import blas
from tcompiler.native.cholesky import Inverter
from tcompiler.native.memory import Array

# A product with an explicit inverse loses as many digits as its trace has, at a diagonal of ones.
_LARGEST_TRACE = 1e6
# Of the angle between a column and the earlier ones.
_LEAST_SINE = 1e-6
_EPSILON = float(np.finfo(np.float64).eps)


class PseudoInverse:
    """One or two matrices, to be applied in turn, whose product is `scale` times it.

    Through the eigenvectors, rounding errors stay in the directions that hardly affect the model.
    """

    def __init__(self, rank: int, scale: float) -> None:
        self._inverter, self._scale = Inverter(rank, scale), scale

    def __call__(self, gram: Array) -> list[Array]:
        inverse = self._inverter(gram)
        if inverse is not None:
            trace = inverse.diagonal().dot(gram.diagonal()) / self._scale
            if 0 < trace < _LARGEST_TRACE:
                return [inverse]
        scales = _scales(gram)
        values, vectors = blas.serially(np.linalg.eigh, gram * scales * scales[:, None])
        values[values <= values[-1] * len(gram) * _EPSILON] = np.inf
        vectors *= scales[:, None]
        return [vectors * (self._scale / values), vectors.T.copy()]


def orthogonaliser(gram: Array) -> Array | None:
    """The matrix that does Gram-Schmidt to columns with these products; None if they depend."""
    scales = _scales(gram)
    try:
        triangle = blas.serially(np.linalg.cholesky, gram * scales * scales[:, None])
    except np.linalg.LinAlgError:
        return None
    if not triangle.diagonal().min() > _LEAST_SINE:
        return None
    return np.ascontiguousarray(blas.serially(np.linalg.inv, triangle).T * scales[:, None])


def damped_inverse(gram: Array) -> Array:
    """A positive definite matrix near the inverse, for a preconditioner."""
    scales = _scales(gram)
    damped = gram * scales * scales[:, None] + np.eye(len(gram)) / _LARGEST_TRACE
    return np.asarray(blas.serially(np.linalg.inv, damped) * scales * scales[:, None])


def _scales(gram: Array) -> Array:
    """What makes the diagonal one, or leaves it zero."""
    squares = gram.diagonal()
    return np.asarray(np.where(squares > np.finfo(np.float64).tiny, squares, np.inf) ** -0.5)
