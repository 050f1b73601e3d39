"""A tensor seen as a matrix, with nothing moved."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tcompiler.algorithms.cp.partials import Mttkrp
from tcompiler.algorithms.fitting.blocks import is_sparse
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.algorithms.tucker.programs import Modes, Programs, named, subscripts, times_factors
from tcompiler.native.memory import Array, DType


class Unfolding:
    """The matrix A whose rows run over the modes `rows` of a tensor.

    That tensor is `tensor` times the transposes of `factors`, and is not formed. A block of
    vectors has a mode for each of `rows`, and a last one for its columns. If the row mode has been
    moved to the front of `tensor`, `home` is where it belongs.
    """

    def __init__(
        self,
        run: Programs,
        tensor: Any,
        rows: Modes,
        factors: Mapping[int, Any] | None = None,
        home: int | None = None,
    ) -> None:
        self.run, self.tensor, self.rows, self.home = run, tensor, rows, home
        self.factors = factors or {}
        self.dtype: DType = tensor.dtype
        self.is_dense = not (factors or is_sparse(tensor))
        self.row_shape, self.height, self._columns = _sides(tensor.shape, rows)

    def transposed(self) -> "Unfolding":
        return Unfolding(self.run, self.tensor, self._columns)

    def block(self, matrix: Array) -> Array:
        return np.ascontiguousarray(matrix, self.dtype).reshape(*self.row_shape, -1)

    def gram(self) -> Array:
        """A times its transpose."""
        if not self.is_dense:
            return self._matrix(self.squared_times(self.block(np.eye(self.height))))
        return self._matrix(self.run(_gram(len(self.tensor.shape), self.rows), X=self.tensor))

    def gram_in(self, basis: Array) -> Array:
        """The Gram matrix in a basis. Large rows do not round small ones away."""
        product: Array = basis.T @ self._matrix(self.squared_times(self.block(basis)))
        return product

    def times(self, block: Any) -> Any:
        """A times a block."""
        source = _times(self.rows, self._columns, (*self.factors,))
        return self.run(source, X=self.tensor, V=block, **named(self.factors))

    def times_slices(self, other: Any) -> Mttkrp:
        """A times the transposed unfolding of `other`, which differs in that one mode alone."""
        (mode,) = self.rows
        source = f"Y[i{mode},r{mode}] = {self._entry} * G[{self._reduced}]"
        return Mttkrp(self.run.kernel(source), {"X": self.tensor, "G": other} | named(self.factors))

    def projected(self, factor: Any) -> Any:
        """The transpose of `factor` times A, as a tensor."""
        (mode,) = self.rows
        if self.home is None:
            return self.run.contracted(self.tensor, {**self.factors, mode: factor})
        return self.run(f"Y[{self._reduced}] = {self._entry} * U[i0,r0]", X=self.tensor, U=factor)

    def squared_times(self, block: Any) -> Any:
        """A times its transpose times a block."""
        order, rows = len(self.tensor.shape), _listed("i", self.rows)
        if self.is_dense:
            return self.times(self.transposed().times(block))
        if self.factors:
            (mode,) = self.rows
            indices = subscripts(order, self.factors).split(",")
            columns = ",".join(indices[:mode] + indices[mode + 1 :])
            source = f"Y[{columns},s] = {self._entry} * V[{rows},s]"
            return self.times(self.run(source, X=self.tensor, V=block, **named(self.factors)))
        # One program, so that the product with the transpose lives on the stored fibres alone.
        summed = _listed("r", self.rows)
        inner = f"sum[{summed}](X[{subscripts(order, self.rows)}] * V[{summed},s])"
        return self.run(f"Y[{rows},s] = {self._entry} * {inner}", X=self.tensor, V=block)

    @property
    def _entry(self) -> str:
        return f"X[{subscripts(len(self.tensor.shape))}]{times_factors(self.factors)}"

    @property
    def _reduced(self) -> str:
        """The subscripts of a core."""
        indices = subscripts(len(self.tensor.shape), [*self.factors, *self.rows]).split(",")
        indices.insert(self.home or 0, indices.pop(0))
        return ",".join(indices)

    def _matrix(self, result: Any) -> Array:
        return gathered(result).reshape(self.height, -1).astype(np.float64, copy=False)


@functools.lru_cache(maxsize=256)
def _sides(shape: Modes, rows: Modes) -> tuple[Modes, int, Modes]:
    """The extents of `rows`, their product, and the other modes."""
    extents = tuple(shape[mode] for mode in rows)
    return extents, math.prod(extents), tuple(n for n in range(len(shape)) if n not in rows)


@functools.lru_cache(maxsize=256)
def _times(rows: Modes, columns: Modes, ranked: Modes) -> str:
    entry = f"X[{subscripts(len(rows + columns))}]{times_factors(ranked)}"
    inner = ",".join(f"{'r' if mode in ranked else 'i'}{mode}" for mode in columns)
    return f"Y[{_listed('i', rows)},s] = {entry} * V[{inner},s]"


@functools.lru_cache(maxsize=256)
def _gram(order: int, rows: Modes) -> str:
    product = f"X[{subscripts(order)}] * X[{subscripts(order, rows)}]"
    return f"Y[{_listed('i', rows)},{_listed('r', rows)}] = {product}"


def _listed(letter: str, modes: Modes) -> str:
    return ",".join(f"{letter}{mode}" for mode in modes)
