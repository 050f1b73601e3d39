"""The door: every operand is checked and described here, as generated code checks nothing."""

import difflib
import math
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.ir.checks import normal_name
from tcompiler.ir.numbers import is_number
from tcompiler.ir.promotion import Type
from tcompiler.kernel.spec import Spec
from tcompiler.lazy import imported
from tcompiler.native.memory import Array
from tcompiler.planner.plan import Tensor, row_major
from tcompiler.storage import foreign
from tcompiler.storage.copies import Borrowed, Copies
from tcompiler.storage.elements import ELEMENT_TYPES, element_type
from tcompiler.storage.formats import is_symmetric, parse_format
from tcompiler.storage.layout import Layout
from tcompiler.storage.statistics import Statistics
from tcompiler.storage.symmetric import SymmetricTensor, packed_of
from tcompiler.storage.tensor import SparseTensor, copies_of

# A tensor that a program has met before is expected back this many times.
_CALLS_IF_REPEATED = 500
_ENTRIES_WORTH_A_PLAN = 1 << 20
_DEFAULT_ENTRIES_A_SLICE = 10
# NumPy calls a complex array aligned even if its strides are not whole elements.
_REAL_TYPES = {dtype for dtype in ELEMENT_TYPES.values() if dtype.kind != "c"}


def collect(
    positional: tuple[Any, ...], keywords: dict[str, Any], expected: Collection[str]
) -> dict[str, Any]:
    """The operands of a call in the program's order, as tensors, `Copies`, numbers and `Spec`s."""
    given = [*by_name(positional, keywords, expected).values()]
    return dict(zip(expected, admit_each(_admit, expected, given), strict=True))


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


def _admit(name: str, value: Any) -> Any:
    if type(value) is np.ndarray:
        return admit_tensor(name, value)
    if isinstance(value, Spec) or is_distributed(value):
        return value
    if is_number(value) and not isinstance(value, bool):
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise InvalidValue(f"operand {name} is too large for any element type")
        return value
    return admit_tensor(name, value)


def _as_array(name: str, value: Any) -> Array:
    kind = type(value)
    if isinstance(value, imported("numpy.ma", "MaskedArray")):
        raise InvalidType(f"operand {name} is a masked array; say what its gaps are with .filled()")
    refuse_distributed({name: value})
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
        raise InvalidType(
            f"operand {name} is a {kind.__name__}, not an array, SparseTensor or number"
        )
    dtype = element_type(array.dtype, f"operand {name}")
    usable = array.flags.aligned and not any(stride % array.itemsize for stride in array.strides)
    if not (usable and array.dtype.isnative):
        return np.array(array, dtype, order="C")
    return array if array.dtype is dtype else array.view(dtype)


def borrowed_arrays(operands: Iterable[Any]) -> list[Array]:
    """The arrays of sparse operands that the caller can still write to."""
    return [a for view in operands if isinstance(view, Borrowed) for a in view.primary.arrays()]


def unwrapped(operand: Any) -> Any:
    """What kernels read of an operand: of a symmetric one, its unique entries."""
    return packed_of(operand) if isinstance(operand, SymmetricTensor) else operand


def refuse_specs(operands: Mapping[str, Any]) -> None:
    for name, operand in operands.items():
        if isinstance(operand, Spec):
            raise InvalidType(f"operand {name} is a Spec, which serves for plan() only")


def is_distributed(operand: Any) -> bool:
    return isinstance(operand, imported("tcompiler.backends.mpi.tensor", "DistributedTensor"))


def refuse_distributed(operands: Mapping[str, Any]) -> None:
    for name, operand in operands.items():
        if is_distributed(operand):
            raise InvalidType(
                f"operand {name} is distributed; pass its MPI target as target=, or gather() it"
            )


def is_repeated(operand: Copies, program: int | None) -> bool:
    """Whether a converted copy would serve many calls."""
    return not isinstance(operand, Borrowed) and (program is None or program in operand.users)


def signature(operand: Any, program: int | None, exact: bool) -> Hashable:
    """What operands that share a plan have in common. With no `program`, history is ignored.

    With `exact`, a plan rests on the very pattern of a sparse operand, and serves no other.
    """
    if isinstance(operand, np.ndarray):
        return operand.dtype, operand.shape, operand.strides
    if isinstance(operand, SymmetricTensor):
        return operand.dtype, operand.shape
    if not isinstance(operand, Copies):
        return operand if isinstance(operand, Spec) else type(operand).__qualname__
    repeated, primary = is_repeated(operand, program), operand.primary
    large = primary.values.size > _ENTRIES_WORTH_A_PLAN and not isinstance(operand, Borrowed)
    if exact or repeated or large or len(operand.layouts()) > 1:
        return operand.serial, repeated
    # Statistics then only guide a plan, so a stream of similar tensors can share one.
    return primary.values.dtype, primary.shape, primary.format, primary.values.size.bit_length()


def describe(operand: Any, program: int | None, exact: bool) -> Tensor | Type:
    """An operand as the planner sees it."""
    if isinstance(operand, np.ndarray):
        natural = row_major(operand.shape)
        strides = [stride // operand.itemsize for stride in operand.strides]
        strides = [
            s if n > 1 else c for s, n, c in zip(strides, operand.shape, natural, strict=True)
        ]
        return Tensor(operand.shape, operand.dtype, tuple(strides), aligned=False)
    if isinstance(operand, Copies):
        primary, *kept = operand.layouts()
        copies = () if program is None else tuple(k.format for k in kept if not k.format.block)
        statistics: Statistics = operand.statistics
        if program is None and isinstance(operand, Borrowed) and not exact:
            # Similar views share a plan, which must not depend on which of them came first.
            statistics = Statistics(primary.shape, (1 << primary.values.size.bit_length()) // 2)
        return Tensor(
            primary.shape,
            primary.values.dtype,
            format=primary.format,
            statistics=statistics,
            copies=copies,
            calls=_CALLS_IF_REPEATED if is_repeated(operand, program) else 1,
        )
    if not isinstance(operand, Spec | SymmetricTensor):
        return next(kind(1) for kind in (int, float, complex) if isinstance(operand, kind))
    if isinstance(operand, SymmetricTensor) or is_symmetric(operand.format):
        shape = operand.shape
        groups = (tuple(range(len(shape))),) * (len(shape) > 1)
        strides = [1] * len(shape)
        return Tensor(shape, operand.dtype, (*strides,), False, symmetry=groups, packed=groups)
    shape, format = operand.shape, parse_format(operand.format, len(operand.shape))
    if format is None:
        return Tensor(shape, operand.dtype, row_major(shape), aligned=False)
    guess = min(math.prod(shape), _DEFAULT_ENTRIES_A_SLICE * max(shape))
    statistics = Statistics(shape, guess if operand.nnz is None else operand.nnz)
    return Tensor(
        shape, operand.dtype, format=format, statistics=statistics, calls=_CALLS_IF_REPEATED
    )
