"""`TuckerModel`: a core, multiplied by a matrix along some or all of its modes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass  # noqa: TID251 - public
from typing import Any

import numpy as np

from tcompiler.algorithms.models import columns
from tcompiler.algorithms.models.model import Model, check_comparable, checked_parts, factor_arrays
from tcompiler.arguments import checked_count, checked_flag
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.forking import no_fork
from tcompiler.io.saved import TUCKER, Saved
from tcompiler.libraries import imported
from tcompiler.native.memory import Array, require
from tcompiler.native.shortage import within_memory
from tcompiler.records import replace


@dataclass(frozen=True, eq=False, repr=False)
class TuckerModel(Model):
    """The core, multiplied along each of `modes` by its factor, an (extent, rank) matrix.

    By default every mode has a factor. In any other mode, the core has the tensor's extent.
    """

    _KIND = TUCKER

    core: Array
    factors: list[Array]
    modes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        core, factors = checked_parts(self.core, "core", self.factors)
        modes = _checked_modes(self.modes, core.ndim)
        if len(modes) != len(factors) or not core.size:
            raise InvalidValue(
                f"the model has {counted(len(factors), 'factor')} for modes {modes} "
                f"of a core of shape {core.shape}"
            )
        for n, (mode, factor) in enumerate(zip(modes, factors, strict=True)):
            if factor.shape[1] != core.shape[mode]:
                raise InvalidValue(
                    f"factor {n} has {counted(factor.shape[1], 'column')}, "
                    f"and mode {mode} of the core has extent {core.shape[mode]}"
                )
        self._set(core=core, factors=factors, modes=modes)
        super().__post_init__()

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the tensor that the model stands for."""
        extents = {mode: len(factor) for mode, factor in self._by_mode().items()}
        return tuple(extents.get(mode, extent) for mode, extent in enumerate(self.core.shape))

    @property
    def ranks(self) -> tuple[int, ...]:
        """The number of columns of each factor."""
        return tuple(factor.shape[1] for factor in self.factors)

    @within_memory
    def normalized(self) -> "TuckerModel":
        """The same tensor, with columns of length one, whose largest entries are positive."""
        core, factors = self._unit()
        for mode, factor in factors.items():
            flips = columns.peak_signs(factor)
            factor *= flips
            core *= _along(flips, mode, core.ndim)
        fits = np.abs(core).max() <= np.finfo(self.dtype).max
        core, *matrices = (a.astype(self.dtype) if fits else a for a in (core, *factors.values()))
        return replace(self, core=core, factors=matrices)

    @within_memory
    def sorted(self) -> "TuckerModel":
        """The same tensor, normalized, with columns by falling norm of their slices of the core."""
        model = self.normalized()
        core, factors = model.core, []
        squares = np.square(columns.near_one(core)[0])
        for mode, factor in model._by_mode().items():
            others = tuple(other for other in range(core.ndim) if other != mode)
            order = np.argsort(-squares.sum(axis=others), kind="stable")
            core = core.take(order, mode)
            factors.append(factor.take(order, 1))
        return replace(model, core=core, factors=factors)

    @within_memory
    def norm(self) -> float:
        """The Frobenius norm, from the core and factors alone."""
        core, factors = self._unit()
        core, scale = columns.near_one(core)
        return scale * math.sqrt(max(_inner(core, factors, core, factors), 0))

    @within_memory
    def score(self, reference: Any, *, cores: bool = True) -> float:
        """From 0 to 1, and 1 for the same model, however its factors are rotated.

        Each mode scores the mean cosine of the principal angles between the two factors' spans,
        over the reference's dimensions. The score is the product of those and, unless `cores` is
        false, of the tensors' inner product over the larger squared norm. `reference` is a Tucker
        model, ours or pyttb's or TensorLy's.
        """
        other = as_tucker_model(reference, "reference")
        check_comparable(self, other)
        (core, factors), (their_core, their_factors) = self._unit(), other._unit()
        score = math.prod(
            _overlap(factors.get(mode), their_factors.get(mode), self.shape[mode])
            for mode in factors | their_factors
        )
        if checked_flag(cores, "cores") and (scale := max(self.norm(), other.norm())):
            score *= _inner(core / scale, factors, their_core / scale, their_factors)
        return min(max(score, 0.0), 1.0)

    def to_pyttb(self) -> Any:
        """A `pyttb.ttensor` with buffers of its own. A mode with no factor gets the identity."""
        library = imported("pyttb", "to_pyttb")
        core, *factors = (np.array(a, np.float64, order="F") for a in (self.core, *self._all()))
        return library.ttensor(library.tensor(core), factors)

    def to_tensorly(self) -> Any:
        """A TensorLy `TuckerTensor` with buffers of its own, and identities as for pyttb."""
        library = imported("tensorly", "to_tensorly")
        core, *factors = (library.tensor(part.copy()) for part in (self.core, *self._all()))
        return library.tucker_tensor.TuckerTensor((core, factors))

    @classmethod
    def from_pyttb(cls, ttensor: Any, /) -> "TuckerModel":
        """A copy of a `pyttb.ttensor`."""
        return _copy(as_tucker_model(ttensor, "ttensor"))

    @classmethod
    def from_tensorly(
        cls, tucker_tensor: Any, /, modes: Iterable[int] | None = None
    ) -> "TuckerModel":
        """A copy of a TensorLy `TuckerTensor`, or of a core and the factors of `modes`."""
        return _copy(as_tucker_model(tucker_tensor, "tucker_tensor", modes))

    def _by_mode(self) -> dict[int, Array]:
        return dict(zip(self.modes, self.factors, strict=True))

    def _all(self) -> list[Array]:
        """A factor for every mode."""
        factors = self._by_mode()
        for mode, extent in enumerate(self.shape):
            if mode not in factors:
                require(2 * 8 * extent**2, f"an identity matrix for mode {mode}")
                factors[mode] = np.eye(extent, dtype=self.dtype)
        return [factors[mode] for mode in range(self.ndim)]

    def _unit(self) -> tuple[Array, dict[int, Array]]:
        """A core, and factors of unit columns by their mode, in float64."""
        (fractions, exponents), factors = np.frexp(self.core.astype(np.float64)), {}
        for mode, factor in self._by_mode().items():
            factors[mode], lengths = columns.unit_columns(factor)
            fraction, exponent = np.frexp(_along(lengths, mode, self.ndim))
            fractions *= fraction
            exponents += exponent
        with np.errstate(all="ignore"):
            return np.ldexp(fractions, exponents), factors

    def _arrays(self) -> dict[str, Array]:
        return factor_arrays("core", self.core, self.factors)

    def _entry(self, subscripts: list[str]) -> str:
        inner = [f"r{n}" if n in self.modes else s for n, s in enumerate(subscripts)]
        rows = (f"factor_{n}[{subscripts[mode]},r{mode}]" for n, mode in enumerate(self.modes))
        return f"core[{','.join(inner)}] * {' * '.join(rows)}"

    def _panels(self) -> tuple[dict[int, Array], None]:
        return self._by_mode(), None

    def _size(self) -> str:
        return f"ranks={self.ranks}" + f", modes={self.modes}" * (
            self.modes != (*range(self.ndim),)
        )

    def _saved(self) -> Saved:
        saved = super()._saved()
        return saved._replace(facts=saved.facts | {"modes": list(self.modes)})

    @classmethod
    def _parts(cls, saved: Saved) -> tuple[Any, ...]:
        return saved.arrays["core"], saved.factors, saved.facts["modes"]


def _checked_modes(modes: Any, ndim: int) -> tuple[int, ...]:
    if not isinstance(modes, Iterable | None):
        raise InvalidType(f"modes is a list of integers, not {modes!r}")
    given = [] if modes is None else [checked_count(mode, "a mode", -ndim) for mode in modes]
    if any(mode >= ndim for mode in given) or len({mode % ndim for mode in given}) < len(given):
        raise InvalidValue(f"modes {tuple(given)} are not distinct modes of a core with {ndim}")
    return tuple(mode % ndim for mode in given or range(ndim))


def _along(vector: Array, mode: int, ndim: int) -> Array:
    return vector.reshape([-1 if other == mode else 1 for other in range(ndim)])


def _inner(core: Array, factors: dict[int, Array], other: Array, theirs: dict[int, Array]) -> float:
    """The inner product of two models. Each step shrinks or keeps a core, so none is expanded."""
    for mode in factors.keys() - theirs.keys():
        other = columns.mode_product(other, factors[mode], mode)
    for mode, factor in theirs.items():
        if mode not in factors:
            core = columns.mode_product(core, factor, mode)
        elif factors[mode].shape[1] <= factor.shape[1]:
            other = columns.mode_product(
                other, columns.column_products(factor, factors[mode]), mode
            )
        else:
            core = columns.mode_product(core, columns.column_products(factors[mode], factor), mode)
    return float((core * other).sum())


def _overlap(factor: Array | None, reference: Array | None, extent: int) -> float:
    """A mode without a factor spans everything."""
    if factor is None:
        return 1.0
    basis = _basis(factor)
    if reference is None:
        return float(basis.shape[1] / extent)
    their_basis = _basis(reference)
    if not (basis.size and their_basis.size):
        return float(not their_basis.size)
    products = columns.column_products(basis, their_basis)
    with no_fork():
        return float(np.linalg.svd(products, compute_uv=False).sum() / their_basis.shape[1])


def _basis(factor: Array) -> Array:
    with no_fork():
        vectors, values, _ = np.linalg.svd(factor, full_matrices=False)
    basis: Array = vectors[:, values > values[0] * max(factor.shape) * np.finfo(float).eps]
    return basis


def _copy(model: TuckerModel) -> TuckerModel:
    return TuckerModel(model.core.copy(), [factor.copy() for factor in model.factors], model.modes)


def as_tucker_model(value: Any, name: str, modes: Any = None) -> TuckerModel:
    """From ours, pyttb's or TensorLy's, or a pair of a core and factors."""
    if isinstance(value, TuckerModel):
        return value
    if hasattr(value, "core"):
        factors: Any = getattr(value, "factors", getattr(value, "factor_matrices", None))
        return TuckerModel(value.core, factors, modes)
    if isinstance(value, tuple | list) and len(value) == 2:
        return TuckerModel(value[0], value[1], modes)
    raise InvalidType(f"{name} is a Tucker model, not {type(value).__name__}")
