"""What a caller can tell a reader about a file."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.forking import no_fork
from tcompiler.io.problems import Defect, listed
from tcompiler.native.memory import Array
from tcompiler.records import record
from tcompiler.storage.elements import checked_shape
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor

Tensor: TypeAlias = SparseTensor | Array
# What `read` gives and `write` takes. Only `.npz` holds a symmetric tensor as it is.
AnyTensor: TypeAlias = Tensor | SymmetricTensor
Shape: TypeAlias = tuple[int, ...]

TABLE_OPTIONS = ("columns", "value", "names", "same_labels", "separator", "decimal", "missing")


@record
class Options:
    """The arguments of `read`; None leaves the matter to the file."""

    shape: Shape | None = None
    index_base: int | tuple[int, ...] | None = None
    order: str | None = None
    ignore_extra: bool = False
    variable: str | None = None
    encoding: str | None = None
    labels: dict[str, Array] | None = None
    columns: tuple[str, ...] | None = None
    value: str | None = None
    names: tuple[str, ...] | None = None
    same_labels: tuple[str, ...] | None = None
    separator: str | None = None
    decimal: str | None = None
    missing: str | None = None
    # Whether a `ktensor` in text stays factored. Only the loading of models asks for that.
    factored: bool = False

    def __post_init__(self) -> None:
        for name in ("order", "variable", "encoding", "value", "separator", "decimal", "missing"):
            if not isinstance(given := getattr(self, name), str | None):
                raise InvalidType(f"{name} is a string, not {type(given).__name__}")
        if self.order not in (None, "C", "F"):
            raise InvalidValue(f'order is "C" (by rows) or "F" (by columns), not {self.order!r}')
        if self.decimal not in (None, ".", ","):
            raise InvalidValue(f'decimal is "." or ",", not {self.decimal!r}')
        if self.missing not in (None, "refuse", "drop"):
            raise InvalidValue(f'missing is "refuse" or "drop", not {self.missing!r}')
        mark = self.separator
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise InvalidValue(f"separator is one ASCII character other than a quote, not {mark!r}")
        try:
            with no_fork():  # A codec is imported on first use.
                b"text".decode(self.encoding or "UTF-8", "replace")
        except (LookupError, ValueError):
            raise InvalidValue(f"{self.encoding!r} is not a known text encoding") from None

    def given(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    def confirm(self, declared: Shape) -> None:
        """Refuse a file whose own shape is not the one asked for."""
        if self.shape not in (None, declared):
            raise Defect(f"the file declares shape {declared}, not {self.shape}; leave out shape=")

    def choose(self, candidates: list[str]) -> str:
        """The one array of a file that is meant."""
        if self.variable in candidates or (self.variable is None and len(candidates) == 1):
            return self.variable or candidates[0]
        found = "several arrays" if self.variable is None else f"no array {self.variable!r}"
        raise Defect(
            f"the file holds {found}; choose one of {listed(candidates)} "
            "with variable= (--variable)"
        )


def checked_options(**given: Any) -> Options:
    """From the keywords of `read`, as a user gives them."""
    if unknown := given.keys() - (Options.__dataclass_fields__.keys() - {"factored"}):
        raise InvalidType(f"read has no option {min(unknown)}=")
    checks: dict[str, Callable[[Any], Any]] = {
        "shape": checked_shape,
        "index_base": _checked_base,
        "ignore_extra": bool,
        "labels": _label_arrays,
        **{n: partial(_checked_names, option=n) for n in ("columns", "names", "same_labels")},
    }
    return Options(
        **{n: checks[n](v) if n in checks else v for n, v in given.items() if v is not None}
    )


def _checked_base(base: Any) -> int | tuple[int, ...]:
    bases = tuple(base) if np.iterable(base) else (base,)
    if not bases or not all(np.ndim(each) == 0 and each in (0, 1) for each in bases):
        raise InvalidValue(f"index_base is 0 or 1, or one of those for each mode, not {base!r}")
    return tuple(map(int, bases)) if np.iterable(base) else int(base)


def _checked_names(names: Any, option: str) -> tuple[str, ...]:
    found = tuple(names) if np.iterable(names) and not isinstance(names, str) else (names,)
    if not found or not all(isinstance(name, str) for name in found):
        raise InvalidType(f"{option} is a list of the names of columns, not {names!r}")
    return found


def _label_arrays(labels: Any) -> dict[str, Array]:
    try:
        if isinstance(labels, Mapping) and all(isinstance(name, str) for name in labels):
            arrays = {name: np.asarray(given) for name, given in labels.items()}
            if all(array.ndim == 1 for array in arrays.values()):
                return arrays
    except ValueError:
        pass
    raise InvalidType("labels maps the name of a mode to a list of its labels")
