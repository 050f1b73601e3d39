"""Singular vectors of an unfolding, from Gram matrices, to the accuracy of a full SVD.

Kernels do all that is as large as the tensor, and LAPACK sees only matrices of the mode's extent.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tcompiler.algorithms.einsum import einsum
from tcompiler.algorithms.fitting.blocks import Blocks, own_block
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.modes import access, indices_for
from tcompiler.algorithms.tenalg.runner import Runner
from tcompiler.errors import InvalidValue
from tcompiler.forking import no_fork
from tcompiler.native import blas
from tcompiler.native.memory import Array

_EPSILON = float(np.finfo(float).eps)
# A Gram matrix gives singular values above this share of the largest with 12 digits or more.
_RESOLVED = 1e-2
# Entries are scaled if the largest is beyond 2 to this power, or its inverse, as they get squared.
_SAFE_EXPONENT = 200
# Below this extent, LAPACK's threads gain less than they cost the kernels by spinning afterwards.
_WORTH_THREADS = 768

T = TypeVar("T")


class FullSVD:
    """A tensor times `scale`, in double precision, seen as the matrix whose rows are some modes."""

    def __init__(self, runner: Runner, tensor: Any, rows: tuple[int, ...], name: str) -> None:
        self._runner, self._rows, self._indices = runner, rows, indices_for(len(tensor.shape))
        self._row_shape = tuple(tensor.shape[mode] for mode in rows)
        self._a, self._b = (",".join(f"{letter}{mode}" for mode in rows) for letter in "ab")
        self._type = tensor.dtype if tensor.dtype.kind in "fc" else np.dtype(float)
        self._tensor = self._cast(tensor, np.result_type(self._type, float))
        self.scale = 1.0
        self._gram = self._gram_of(self._tensor)
        largest = np.abs(self._gram.diagonal()).max(initial=0)
        if 0 not in tensor.shape and not 4.0**-_SAFE_EXPONENT < largest < 4.0**_SAFE_EXPONENT:
            self._rescale(name)

    def left_singular(self, down_to: float = 0.0) -> tuple[Array, Array]:
        """The vectors, and the values from the largest, which are accurate above `down_to`."""
        squares, U = self._small(lambda: np.linalg.eigh(self._gram))
        s, U = np.sqrt(np.maximum(squares[::-1], 0)), np.ascontiguousarray(U[:, ::-1])
        if not len(s) or max(s[-1], down_to) >= _RESOLVED * s[0]:
            return U, s
        # In that basis the rows are nearly orthogonal, so small ones are not lost beside large.
        gram = self._gram_of(self._times(U.conj().T, self._tensor))
        norms = np.sqrt(gram.diagonal().real)
        divisors = np.where(norms > 0, norms, 1)

        def refined() -> tuple[Array, Array]:
            squares, V = np.linalg.eigh(gram / divisors / divisors[:, None])
            W, s, _ = np.linalg.svd(norms[:, None] * V * np.sqrt(np.maximum(squares, 0)))
            return U @ W, s

        return self._small(refined)

    def thresholded(self, threshold: float | Array) -> Any:
        """The tensor with its singular values lowered by so much, but not below zero."""
        with np.errstate(over="ignore"):
            t = np.multiply(threshold, self.scale, dtype=float)
        U, s = self.left_singular(down_to=float(t.min(initial=np.inf)))
        kept = np.divide(s - t, s, out=np.zeros_like(s), where=s > t)
        return self.finished(self.mixed(U, kept / self.scale, U))

    def mixed(self, left: Array, weights: Array, right: Array) -> Any:
        """`left @ diag(weights) @ right.H` times the rows."""
        return self._times(self._small(lambda: (left * weights) @ right.conj().T), self._tensor)

    def polar_factor(self) -> Any:
        """The nearest orthonormal rows. There must be no more rows than columns."""
        U, s = self.left_singular()
        if not len(s) or s[-1] > _RESOLVED * s[0]:
            return self.mixed(U, 1 / s, U)
        known = s > s[0] * _EPSILON * len(s)
        Q = self.mixed(np.eye(len(s)), np.divide(1, s, out=np.zeros_like(s), where=known), U)
        if not known.all():
            # Any directions will do for the rest.
            block, corner = own_block(Q)
            drawn = np.random.default_rng(corner).standard_normal(block.shape)
            noise = Blocks(Q, self._runner.target).whole(drawn)
            source = f"{self._at('Y')} = {self._at('Q')} + free[{self._a}] * {self._at('noise')}"
            Q = self._run(source, Q=Q, free=1.0 * ~known.reshape(self._row_shape), noise=noise)
        # Gram-Schmidt, twice. Going from the largest value down, it moves only what is uncertain.
        for basis in (np.eye(len(s)), U):
            Q = self._times(self._orthonormaliser(Q, basis), Q)
        return Q

    def finished(self, result: Any) -> Any:
        """A result in the precision of the tensor that was given."""
        return self._cast(result, self._type)

    def _orthonormaliser(self, Q: Any, basis: Array) -> Array:
        gram = self._gram_of(Q)
        gram = gram + np.diag(gram.diagonal() * _EPSILON * math.sqrt(len(gram)) * 4)
        return np.asarray(self._small(lambda: basis @ np.linalg.inv(np.linalg.cholesky(gram))))

    def _rescale(self, name: str) -> None:
        x = access("X", self._indices)
        source = f"m = {access('max', self._indices)}(max(abs(real({x})), abs(imag({x}))))"
        largest = float(self._run(source, X=self._tensor))
        if not math.isfinite(largest):
            raise InvalidValue(f"{name} holds NaN or infinity, so it has no singular values")
        self.scale = 2.0 ** min(max(-math.frexp(largest)[1], -1000), 1000)
        source = f"{self._at('Y')} = scale * {self._at('X')}"
        self._tensor = self._run(source, X=self._tensor, scale=self.scale)
        self._gram = self._gram_of(self._tensor)

    def _run(self, source: str, **operands: Any) -> Any:
        return self._runner.run(source, operands)

    def _at(self, name: str, row: str = "a") -> str:
        return access(
            name, (f"{row}{n}" if n in self._rows else i for n, i in enumerate(self._indices))
        )

    def _gram_of(self, X: Any) -> Array:
        other = self._at("X", "b")
        other = f"conj({other})" if X.dtype.kind == "c" else other
        gram = self._run(f"G[{self._a},{self._b}] = {self._at('X')} * {other}", X=X)
        return gathered(gram).reshape([math.prod(self._row_shape)] * 2)

    def _times(self, W: Array, X: Any) -> Any:
        source = f"{self._at('Y')} = W[{self._a},{self._b}] * {self._at('X', 'b')}"
        return self._run(source, W=np.ascontiguousarray(W).reshape(self._row_shape * 2), X=X)

    def _cast(self, X: Any, dtype: Any) -> Any:
        if X.dtype == dtype:
            return X
        return einsum(
            "...", X, dtype=dtype, order="C", casting="same_kind", target=self._runner.target
        )

    def _small(self, work: Callable[[], T]) -> T:
        """Ranks all take one answer, as their LAPACKs need not choose the same vectors."""
        with no_fork():
            found = blas.serially(work) if len(self._gram) < _WORTH_THREADS else work()
        return Team(self._runner.target).agreed(found)
