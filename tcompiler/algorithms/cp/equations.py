"""Solving with a rank-by-rank matrix of inner products, which may be singular."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tcompiler.native import blas
from tcompiler.native.memory import Array

T = TypeVar("T")

# A product with an explicit inverse loses as many digits as its trace has.
_LARGEST_TRACE = 1e6
_EPSILON = float(np.finfo(np.float64).eps)


def inverse_factors(gram: Array) -> list[Array]:
    """One or two matrices whose product is the pseudo-inverse, to be applied in turn.

    Through the eigenvectors, rounding errors stay in the directions that hardly affect the model.
    """
    return _serially(_inverse_factors, gram)


def damped_inverse(gram: Array) -> Array:
    """A positive definite matrix near the inverse, for a preconditioner."""
    scales = _scales(gram)
    damped = gram * scales * scales[:, None] + np.eye(len(gram)) / _LARGEST_TRACE
    return np.asarray(_serially(np.linalg.inv, damped) * scales * scales[:, None])


def _inverse_factors(gram: Array) -> list[Array]:
    scales = _scales(gram)
    both = scales * scales[:, None]
    cosines = gram * both
    with contextlib.suppress(np.linalg.LinAlgError):
        inverse = np.linalg.inv(cosines)
        if np.abs(inverse.diagonal()).sum() < _LARGEST_TRACE:
            return [inverse * both]
    values, vectors = np.linalg.eigh(cosines)
    values[values <= values[-1] * len(gram) * _EPSILON] = np.inf
    vectors *= scales[:, None]
    return [vectors / values, vectors.T.copy()]


def _scales(gram: Array) -> Array:
    """What makes the diagonal one, or leaves it zero."""
    squares = gram.diagonal()
    return np.asarray(np.where(squares > np.finfo(np.float64).tiny, squares, np.inf) ** -0.5)


def _serially(work: Callable[[Array], T], matrix: Array) -> T:
    # BLAS's own threads would spin afterwards, on the cores that the next kernel needs.
    library = blas.library()
    return library.serially(work, matrix) if library else work(matrix)
