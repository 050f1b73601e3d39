"""The checks of operands' names and types, as generated code checks nothing."""

import difflib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tcompiler.errors import InvalidType
from tcompiler.ir.checks import normal_name
from tcompiler.lazy import class_if_imported
from tcompiler.native.memory import Array
from tcompiler.storage import foreign
from tcompiler.storage.copies import Borrowed, Copies
from tcompiler.storage.elements import ELEMENT_TYPES, element_type
from tcompiler.storage.layout import Layout
from tcompiler.storage.symmetric import SymmetricTensor
from tcompiler.storage.tensor import SparseTensor, copies_of

# NumPy calls a complex array aligned even if its strides are not whole elements.
_COMPILE_OPTIONS = ("formats", "outputs", "target", "memory_limit", "reproducible")
_REAL_TYPES = {dtype for dtype in ELEMENT_TYPES.values() if dtype.kind != "c"}


def by_name(
    positional: tuple[Any, ...], keywords: dict[str, Any], expected: Collection[str]
) -> dict[str, Any]:
    """The operands of a call in the program's order, as they were given."""
    if positional:
        if len(positional) > 1 or not isinstance(positional[0], Mapping):
            example = ", ".join(f"{name}=..." for name in expected)
            raise InvalidType(f"operands are given by name ({example}), or as one mapping")
        named = {normal_name(str(name)): value for name, value in positional[0].items()}
        if twice := named.keys() & keywords.keys():
            raise InvalidType(f"operand {min(twice)} is given twice")
        keywords = named | keywords
    if len(keywords) != len(expected) or not all(name in keywords for name in expected):
        keywords = {normal_name(name): value for name, value in keywords.items()}
        check_names(keywords, expected)
    return {name: keywords[name] for name in expected}


def admit_each(
    admit: Callable[[str, Any], Any], names: Iterable[str], given: Sequence[Any]
) -> list[Any]:
    """One object under several names passes once, and so stays one."""
    admitted: dict[int, Any] = {}
    for name, value in zip(names, given, strict=False):
        if id(value) not in admitted:
            admitted[id(value)] = admit(name, value)
    return [admitted[id(value)] for value in given]


def check_names(given: Collection[str], expected: Collection[str]) -> None:
    missing = [name for name in expected if name not in given]
    problems = [f"missing operand{'s' * (len(missing) > 1)} {', '.join(missing)}"] * bool(missing)
    for name in given:
        if name not in expected:
            close = difflib.get_close_matches(name, missing, 1)
            hint = f" (did you mean {close[0]}?)" if close else ""
            if name in _COMPILE_OPTIONS:
                hint = " (that is an option of tcompiler.compile)"
            problems.append(f"unknown operand {name}{hint}")
    if problems:
        raise InvalidType(
            f"{'; '.join(problems)}; the program reads {', '.join(expected) or 'none'}"
        )


def admit_tensor(name: str, value: Any) -> Array | Copies | SymmetricTensor:
    """An operand that has an element type of its own, which NumPy gives a Python number."""
    if type(value) is np.ndarray and value.dtype in _REAL_TYPES and value.flags.aligned:
        return value
    if isinstance(value, SparseTensor):
        return copies_of(value)
    if isinstance(value, Copies | SymmetricTensor):
        return value
    value = foreign.view(value, f"operand {name}")
    return Borrowed(value) if isinstance(value, Layout) else _as_array(name, value)


def _as_array(name: str, value: Any) -> Array:
    kind = type(value)
    if isinstance(value, class_if_imported("numpy.ma", "MaskedArray")):
        raise InvalidType(f"operand {name} is a masked array; say what its gaps are with .filled()")
    refuse_distributed({name: value})
    if isinstance(value, class_if_imported("tcompiler.kernel.spec", "Spec")):
        raise InvalidType(f"operand {name} is a Spec, which serves for plan() only")
    if hasattr(value, "nnz") or getattr(value, "is_sparse", False):
        raise InvalidType(
            f"operand {name} is a {foreign.type_name(kind)}; "
            "make a SparseTensor of it with tcompiler.sparse(coords, values, shape)"
        )
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidType(f"operand {name} is not an array: {error}") from None
    if array.dtype.kind in "OUS" and not isinstance(value, np.ndarray):
        advice = ""
        if isinstance(value, str | os.PathLike):
            advice = "; for a file, pass tcompiler.read(path)"
        elif hasattr(value, "columns"):
            advice = "; save a table of events as CSV, for tcompiler.read(path, columns=...)"
        raise InvalidType(
            f"operand {name} is a {kind.__name__}, not an array, SparseTensor or number{advice}"
        )
    dtype = element_type(array.dtype, f"operand {name}")
    usable = array.flags.aligned and not any(stride % array.itemsize for stride in array.strides)
    if not (usable and array.dtype.isnative):
        return np.array(array, dtype, order="C")
    return array if array.dtype is dtype else array.view(dtype)


def is_distributed(operand: Any) -> bool:
    return isinstance(
        operand, class_if_imported("tcompiler.backends.mpi.tensor", "DistributedTensor")
    )


def refuse_distributed(operands: Mapping[str, Any]) -> None:
    for name, operand in operands.items():
        if is_distributed(operand):
            raise InvalidType(
                f"operand {name} is distributed; pass its MPI target as target=, or gather() it"
            )
