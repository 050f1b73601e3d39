"""`CPModel`: a weighted sum of outer products."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.arguments import checked_factors
from tcompiler.algorithms.fitting.values import indices, local
from tcompiler.algorithms.models.model import Model
from tcompiler.backends.cpu.target import CPU
from tcompiler.kernel.kernel import cached_kernel
from tcompiler.native.memory import Array, DType


@dataclass(frozen=True, eq=False, repr=False)
class CPModel(Model):
    """The sum over r of `weights[r]` times the outer product of the factors' columns r."""

    weights: Array
    factors: list[Array]

    def __post_init__(self) -> None:
        object.__setattr__(self, "weights", local(self.weights))
        object.__setattr__(self, "factors", [local(factor) for factor in self.factors])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(factor) for factor in self.factors)

    @property
    def rank(self) -> int:
        return len(self.weights)

    def normalized(self) -> "CPModel":
        """The same tensor, with columns of length one and weights that are not negative."""
        lengths = [np.linalg.norm(factor, axis=0) for factor in self.factors]
        factors = [f / np.where(n > 0, n, 1) for f, n in zip(self.factors, lengths, strict=True)]
        factors[0] = np.where(self.weights < 0, -factors[0], factors[0])
        return replace(self, weights=np.abs(self.weights) * np.prod(lengths, 0), factors=factors)

    def sorted(self) -> "CPModel":
        """The same tensor, normalized, with the heaviest component first."""
        model = self.normalized()
        order = np.argsort(-model.weights, kind="stable")
        factors = [factor.take(order, 1) for factor in model.factors]
        return replace(model, weights=model.weights[order], factors=factors)

    def to_dense(self, *, target: CPU | None = None) -> Array:
        modes = indices(len(self.factors))
        product = " * ".join(f"A{n}[{i},r]" for n, i in enumerate(modes))
        kernel = cached_kernel(f"M[{','.join(modes)}] = w[r] * {product}", target)
        return local(kernel({f"A{n}": f for n, f in enumerate(self.factors)}, w=self.weights))


def starting_factors(init: Any, shape: tuple[int, ...], rank: int, dtype: DType) -> list[Array]:
    """Copies of the factors in a list, or of a CP model's with its weights in the last."""
    if isinstance(init, CPModel):
        init = [*init.factors[:-1], init.factors[-1] * init.weights]
    return checked_factors(init, [(extent, rank) for extent in shape], dtype)
