"""What CP and Tucker models have in common."""

import abc
import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field  # noqa: TID251 - public
from typing import Any, ClassVar, NoReturn, Self

import numpy as np
from numpy.typing import ArrayLike

from tcompiler.algorithms.fitting.arguments import real_array
from tcompiler.algorithms.fitting.values import gathered, plain
from tcompiler.algorithms.models import plotting
from tcompiler.algorithms.models.columns import FEW_CALLS
from tcompiler.algorithms.models.coordinates import checked_coordinates
from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.io import write
from tcompiler.io.file_formats import recognise
from tcompiler.io.options import Options
from tcompiler.io.problems import Defect, PathName
from tcompiler.io.reading import opened, read_as
from tcompiler.io.saved import CHECKPOINT, CP, TUCKER, VERSIONS, Saveable, Saved, named_factors
from tcompiler.kernel.drivers import driver_kernel
from tcompiler.kernel.ranks import Target
from tcompiler.kernel.targets import checked_target
from tcompiler.native.memory import Array, DType, allocate, require
from tcompiler.native.shortage import within_memory
from tcompiler.records import replace
from tcompiler.storage.elements import MAX_MODES
from tcompiler.storage.labels import checked_labels

INTERRUPTED = "interrupted"
_NAMES = {CP: "CP model", TUCKER: "Tucker model"}
_FACTS = ("fit", "loss", "loss_is_exact", "history", "stopped")
# Whatever a plan stores for each coordinate is then stored for only so many.
_COORDINATES_A_CALL = 1 << 16


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Model(Saveable):
    """Methods leave a model as it is, and return a new one."""

    _KIND: ClassVar[str]
    __array_ufunc__ = None

    fit: float | None = None
    loss: float | None = None
    loss_is_exact: bool = True
    history: list[dict[str, Any]] = field(default_factory=list)
    labels: dict[str, Array] | None = None
    stopped: str | None = None

    def __post_init__(self) -> None:
        for name in ("fit", "loss"):
            if not isinstance(value := getattr(self, name), numbers.Real | None):
                raise InvalidType(f"{name} is a number or None, not {value!r}")
            self._set(**{name: None if value is None else float(value)})
        if not isinstance(self.stopped, str | None):
            raise InvalidType(f"stopped is text or None, not {self.stopped!r}")
        records = self.history
        if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
            raise InvalidType("history is a list of dicts")
        if self.labels is not None:
            self._set(labels=checked_labels(self.labels, self.shape))
        self._set(history=list(records), loss_is_exact=bool(self.loss_is_exact))

    def _set(self, **fields: Any) -> None:
        self.__dict__.update(fields)

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """That of the tensor that the model stands for."""

    @property
    def ndim(self) -> int:
        """The number of modes."""
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        """The element type: float64 or float32."""
        return next(iter(self._arrays().values())).dtype

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C ended the run that made this model."""
        return self.stopped == INTERRUPTED

    def with_labels(self, labels: Mapping[str, ArrayLike] | None) -> Self:
        """The same model, with each mode's name, in order, and the labels of its coordinates."""
        return replace(self, labels=None if labels is None else checked_labels(labels, self.shape))

    @within_memory
    def to_dense(self, *, target: Target | None = None) -> Array:
        """The full array, if memory can hold it."""
        require(math.prod(self.shape) * self.dtype.itemsize, f"a dense array of shape {self.shape}")
        subscripts = [f"i{mode}" for mode in range(self.ndim)]
        source = f"M[{','.join(subscripts)}] = {self._entry(subscripts)}"
        return gathered(
            driver_kernel(source, checked_target(target), calls=FEW_CALLS)(self._arrays())
        )

    @within_memory
    def predict(self, coords: Any, *, target: Target | None = None) -> Any:
        """The model's values at some cells, at the cost of those alone.

        `coords` is one index array a mode, as `numpy.nonzero` gives, and the arrays broadcast. It
        may also be a sparse tensor, for its entries, or map each mode's name to labels.
        """
        columns = checked_coordinates(coords, self.shape, self.labels)
        result = allocate(columns[0].shape, self.dtype, "the predictions")
        source = f"y[s] = {self._entry([f'I{mode}[s]' for mode in range(self.ndim)])}"
        kernel, flat = (
            driver_kernel(source, checked_target(target), calls=FEW_CALLS),
            result.reshape(-1),
        )
        for start in range(0, flat.size, _COORDINATES_A_CALL):
            run = slice(start, start + _COORDINATES_A_CALL)
            part = {f"I{mode}": _flat(column)[run] for mode, column in enumerate(columns)}
            flat[run] = gathered(kernel(self._arrays() | part))
        return result[()]

    def plot(self, path: PathName | None = None, *, components: Any = None) -> Any:
        """A matplotlib figure of the factors, with a row a component and a column a mode.

        With `path`, it is written there as the suffix says. Without, `pyplot.show()` shows it.
        `components` is how many to draw, or a list of them; by default, the first ten.
        """
        return plotting.plot(*self._panels(), self.labels, components, path)

    def save(self, path: PathName) -> None:
        """Write the model to `.npz`, whole or not at all, as `tcompiler.write` does."""
        write(path, self)

    @classmethod
    def load(cls, path: PathName) -> Self:
        """The model that `save` wrote. A CP model may also be another tool's `ktensor` text."""
        options = Options(factored=True)
        with opened(path, None) as source:
            found = read_as(source, recognise(source, options), options)
            if not isinstance(found, Saved):
                raise Defect(f"this is a tensor, and not a {_NAMES[cls._KIND]}")
            return cls._restored(found)

    @abc.abstractmethod
    def _arrays(self) -> dict[str, Array]:
        """The parts, by the names that programs and files give them."""

    @abc.abstractmethod
    def _entry(self, subscripts: list[str]) -> str:
        """The value at these subscripts, in the language."""

    @abc.abstractmethod
    def _panels(self) -> tuple[dict[int, Array], Array | None]:
        """The factors by their mode, and the components' weights if they have any."""

    @abc.abstractmethod
    def _size(self) -> str:
        """The rank or ranks, for `repr`."""

    @classmethod
    @abc.abstractmethod
    def _parts(cls, saved: Saved) -> tuple[Any, ...]:
        """The constructor's positional arguments."""

    def _saved(self) -> Saved:
        facts = plain({name: getattr(self, name) for name in _FACTS})
        return Saved(self._KIND, facts | {"shape": list(self.shape)}, self._arrays(), self.labels)

    @classmethod
    def _restored(cls, saved: Saved) -> Self:
        if saved.kind == CHECKPOINT:
            raise Defect("this is a checkpoint; give it to the same call again, as checkpoint=")
        if saved.kind != cls._KIND:
            raise Defect(f"this is a {_NAMES[saved.kind]}, and not a {_NAMES[cls._KIND]}")
        facts = {name: saved.facts[name] for name in _FACTS if name in saved.facts}
        try:
            model = cls(*cls._parts(saved), **facts, labels=saved.labels)
            if saved.facts.get("shape", list(model.shape)) != list(model.shape):
                raise InvalidValue("the factors do not have its shape")
            return model
        except (KeyError, InvalidType, InvalidValue) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise Defect(f"the model is damaged ({cause}); save it again") from None

    def __getstate__(self) -> dict[str, Any]:
        """Users store this, so it has a version and names none of our private types."""
        return {"version": VERSIONS[self._KIND], **self._saved()._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.get("version")) != VERSIONS[self._KIND]:
            raise InvalidValue(
                f"the model was pickled in version {version} of its state, and this tcompiler "
                f"reads version {VERSIONS[self._KIND]}; upgrade tcompiler"
            )
        self._set(**vars(self._restored(Saved(*(state[name] for name in Saved._fields)))))

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise InvalidType("a model is never multiplied out implicitly; call to_dense()")

    def __repr__(self) -> str:
        parts = [f"shape={self.shape}", self._size()]
        parts += [f"names={tuple(self.labels)}"] if self.labels else []
        parts += [f"{n}={v:.8g}" for n in ("fit", "loss") if (v := getattr(self, n)) is not None]
        parts += [f"history=<{counted(len(self.history), 'record')}>"] * bool(self.history)
        parts += [f"stopped={self.stopped!r}"] * bool(self.stopped)
        return f"{type(self).__name__}({', '.join(parts)})"


def _flat(column: Array) -> Any:
    return column if column.ndim == 1 else column.flat


def checked_parts(centre: Any, name: str, factors: Any) -> tuple[Array, list[Array]]:
    """The weights or the core, and the factors, in one floating type."""
    if not isinstance(factors, Iterable) or isinstance(factors, str):
        raise InvalidType(f"factors is a list of matrices, not {type(factors).__name__}")
    matrices = [real_array(factor, f"factor {n}") for n, factor in enumerate(factors)]
    if not 1 <= len(matrices) <= MAX_MODES:
        raise InvalidValue(f"a model has 1 to {MAX_MODES} factors, not {len(matrices)}")
    for n, matrix in enumerate(matrices):
        if matrix.ndim != 2 or not matrix.size:
            raise InvalidValue(f"factor {n} has shape {matrix.shape}, and must be (extent, rank)")
    if centre is None and name == "weights":
        centre = np.ones(matrices[0].shape[1], matrices[0].dtype)
    array = real_array(centre, name)
    dtype = np.result_type(array, *matrices)
    return np.asarray(array, dtype), [np.asarray(matrix, dtype) for matrix in matrices]


def factor_arrays(name: str, centre: Array, factors: list[Array]) -> dict[str, Array]:
    return {name: centre} | named_factors(factors)


def check_comparable(model: Model, other: Model) -> None:
    if model.shape != other.shape:
        raise InvalidValue(f"the models have different shapes, {model.shape} and {other.shape}")
    if not all(np.isfinite(a).all() for each in (model, other) for a in each._arrays().values()):
        raise InvalidValue("a model holds NaN or infinity")
    if model.labels and other.labels:
        for (name, ours), theirs in zip(model.labels.items(), other.labels.values(), strict=True):
            if not np.array_equal(ours.astype(str), theirs.astype(str)):
                raise InvalidValue(
                    f"the models' labels of {name!r} differ; "
                    "to pair coordinates all the same, drop them with with_labels(None)"
                )
