"""`CPModel`: a weighted sum of outer products."""

import functools
import math
from dataclasses import dataclass  # noqa: TID251 - public
from typing import Any

import numpy as np

from tcompiler.algorithms.fitting.arguments import checked_factors
from tcompiler.algorithms.models import columns
from tcompiler.algorithms.models.model import Model, check_comparable, checked_parts, factor_arrays
from tcompiler.arguments import checked_flag
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.io.saved import CP, Saved
from tcompiler.libraries import imported
from tcompiler.native.memory import Array, DType
from tcompiler.native.shortage import within_memory
from tcompiler.records import replace


@dataclass(frozen=True, eq=False, repr=False)
class CPModel(Model):
    """The sum over r of `weights[r]` times the outer product of the factors' columns r.

    `factors` has an (extent, rank) matrix for each mode. With `weights` None, all are 1.
    """

    _KIND = CP

    weights: Array
    factors: list[Array]

    def __post_init__(self) -> None:
        weights, factors = checked_parts(self.weights, "weights", self.factors)
        for n, factor in enumerate(factors):
            if weights.shape != factor.shape[1:]:
                raise InvalidValue(
                    f"factor {n} has {counted(factor.shape[1], 'column')}, and weights has shape "
                    f"{weights.shape}; each needs one for every component"
                )
        self._set(weights=weights, factors=factors)
        super().__post_init__()

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the tensor that the model stands for."""
        return tuple(len(factor) for factor in self.factors)

    @property
    def rank(self) -> int:
        """The number of components."""
        return len(self.weights)

    @within_memory
    def normalized(self) -> "CPModel":
        """The same tensor, with columns of length one and weights that are not negative.

        In every mode but the last, a column's entry of largest magnitude is positive.
        """
        weights, factors = self._unit()
        signs = np.where(weights < 0, -1.0, 1.0)
        for factor in factors[:-1]:
            flips = columns.peak_signs(factor)
            factor *= flips
            signs *= flips
        factors[-1] *= signs
        # A length can be past the range of float32, though no entry is.
        fits = np.abs(weights).max() <= np.finfo(self.dtype).max
        weights, *factors = (a.astype(self.dtype) if fits else a for a in (weights, *factors))
        return replace(self, weights=np.abs(weights), factors=factors)

    @within_memory
    def sorted(self) -> "CPModel":
        """The same tensor, normalized, with the heaviest component first."""
        model = self.normalized()
        order = np.argsort(-model.weights, kind="stable")
        factors = [factor.take(order, 1) for factor in model.factors]
        return replace(model, weights=model.weights[order], factors=factors)

    @within_memory
    def norm(self) -> float:
        """The Frobenius norm, from the factors alone."""
        weights, factors = self._unit()
        weights, scale = columns.near_one(weights)
        squares = _cosines(factors, factors) * weights * weights[:, None]
        return scale * math.sqrt(max(squares.sum(), 0))

    @within_memory
    def score(self, reference: Any, *, weights: bool = True) -> float:
        """The factor match score: from 0 to 1, and 1 if the model has the reference's components.

        Two components score the product over modes of their columns' absolute cosines, times the
        smaller weight over the larger unless `weights` is false. The score is the mean over the
        reference's components, under the best one-to-one matching. `reference` is a CP model, ours
        or pyttb's or TensorLy's, or a list of factors.
        """
        return float(self._matching(reference, weights)[1].mean())

    @within_memory
    def match(self, reference: Any, *, weights: bool = True) -> Array:
        """For each component of `reference`, the one that `score` pairs it with; or -1."""
        return self._matching(reference, weights)[0]

    def to_pyttb(self) -> Any:
        """A `pyttb.ktensor` with buffers of its own."""
        factors = [np.array(factor, np.float64, order="F") for factor in self.factors]
        return imported("pyttb", "to_pyttb").ktensor(factors, self.weights.astype(np.float64))

    def to_tensorly(self) -> Any:
        """A TensorLy `CPTensor` in TensorLy's present back end, with buffers of its own."""
        library = imported("tensorly", "to_tensorly")
        weights, *factors = (library.tensor(part.copy()) for part in (self.weights, *self.factors))
        return library.cp_tensor.CPTensor((weights, factors))

    @classmethod
    def from_pyttb(cls, ktensor: Any, /) -> "CPModel":
        """A copy of a `pyttb.ktensor`."""
        return _copy(as_cp_model(ktensor, "ktensor"))

    @classmethod
    def from_tensorly(cls, cp_tensor: Any, /) -> "CPModel":
        """A copy of a TensorLy `CPTensor`, or of a pair of weights and factors."""
        return _copy(as_cp_model(cp_tensor, "cp_tensor"))

    def _unit(self) -> tuple[Array, list[Array]]:
        """Weights, which may be negative, and factors of unit columns, in float64."""
        factors, lengths = zip(*map(columns.unit_columns, self.factors), strict=True)
        # Apart, so that a huge length and a tiny one can cancel.
        fractions, exponents = np.frexp([self.weights, *lengths])
        with np.errstate(all="ignore"):
            return np.ldexp(fractions.prod(axis=0), exponents.sum(axis=0)), list(factors)

    def _matching(self, reference: Any, weigh: bool) -> tuple[Array, Array]:
        other = as_cp_model(reference, "reference")
        check_comparable(self, other)
        (weights, factors), (their_weights, their_factors) = self._unit(), other._unit()
        scores = np.abs(_cosines(factors, their_factors)).clip(max=1)
        scores[np.ix_(weights == 0, their_weights == 0)] = 1
        if checked_flag(weigh, "weights"):
            scores *= columns.size_ratio(np.abs(weights)[:, None], np.abs(their_weights))
        assign = imported("scipy.optimize", "score").linear_sum_assignment
        ours, theirs = assign(scores, maximize=True)
        partners, paired = np.full(other.rank, -1), np.zeros(other.rank)
        partners[theirs], paired[theirs] = ours, scores[ours, theirs]
        return partners, paired

    def _arrays(self) -> dict[str, Array]:
        return factor_arrays("weights", self.weights, self.factors)

    def _entry(self, subscripts: list[str]) -> str:
        rows = (f"factor_{mode}[{subscript},r]" for mode, subscript in enumerate(subscripts))
        return f"weights[r] * {' * '.join(rows)}"

    def _panels(self) -> tuple[dict[int, Array], Array]:
        return dict(enumerate(self.factors)), self.weights

    def _size(self) -> str:
        return f"rank={self.rank}"

    @classmethod
    def _parts(cls, saved: Saved) -> tuple[Any, ...]:
        return saved.arrays["weights"], saved.factors


def _cosines(first: list[Array], second: list[Array]) -> Array:
    return functools.reduce(np.multiply, map(columns.column_products, first, second))


def _copy(model: CPModel) -> CPModel:
    return CPModel(model.weights.copy(), [factor.copy() for factor in model.factors])


def _weights_and_factors(value: Any) -> tuple[Any, Any] | None:
    if hasattr(value, "weights"):
        factors = getattr(value, "factors", getattr(value, "factor_matrices", None))
        return value.weights, factors
    if isinstance(value, tuple | list) and len(value) == 2:
        first = value[0]
        is_list = isinstance(first, tuple | list) and all(map(np.isscalar, first))
        if first is None or is_list or getattr(first, "ndim", None) == 1:
            return first, value[1]
    return None


def as_cp_model(value: Any, name: str) -> CPModel:
    """From ours, pyttb's or TensorLy's, a pair of weights and factors, or a list of factors."""
    if isinstance(value, CPModel):
        return value
    parts = _weights_and_factors(value)
    if parts is None and not isinstance(value, tuple | list):
        raise InvalidType(f"{name} is a CP model or a list of factors, not {type(value).__name__}")
    weights: Any = parts and parts[0]
    return CPModel(weights, parts[1] if parts else value)


def starting_factors(init: Any, shape: tuple[int, ...], rank: int, dtype: DType) -> list[Array]:
    """Copies of the factors in a list, or of any CP model's with its weights in the last."""
    if hasattr(init, "core") or _weights_and_factors(init):
        model = as_cp_model(init, "init")
        init = [*model.factors[:-1], model.factors[-1] * model.weights]
    return checked_factors(init, [(extent, rank) for extent in shape], dtype)
