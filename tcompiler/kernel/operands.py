"""The operands of a call, as they pass the door and as the planner sees them."""

import math
import sys
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.ir.numbers import is_number
from tcompiler.ir.promotion import Type
from tcompiler.kernel.door import admit_each, admit_tensor, by_name, is_distributed
from tcompiler.kernel.spec import Spec
from tcompiler.native.memory import Array
from tcompiler.planner.tensors import Tensor, row_major
from tcompiler.storage.copies import Borrowed, Copies
from tcompiler.storage.formats import is_symmetric, parse_format
from tcompiler.storage.statistics import Statistics
from tcompiler.storage.symmetric import SymmetricTensor, packed_of

# A tensor that a program has met before is expected back this many times.
_CALLS_IF_REPEATED = 500
_ENTRIES_WORTH_A_PLAN = 1 << 20
_DEFAULT_ENTRIES_A_SLICE = 10


def collect(
    positional: tuple[Any, ...], keywords: dict[str, Any], expected: Collection[str]
) -> dict[str, Any]:
    """The operands of a call in the program's order, as tensors, `Copies`, numbers and `Spec`s."""
    given = [*by_name(positional, keywords, expected).values()]
    return dict(zip(expected, admit_each(_admit, expected, given), strict=True))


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
    if None in operand.shape:
        raise InvalidType("a Spec with an extent of None serves for plan() only")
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
