"""Operands that are described and not given."""

import copy
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass  # noqa: TID251 - public
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.native.memory import DType
from tcompiler.storage.elements import MAX_ENTRIES, checked_shape, named_type
from tcompiler.storage.formats import is_symmetric, parse_format


@dataclass(frozen=True, init=False)
class Spec:
    """A stand-in for an operand in `Kernel.plan`.

    A dense one is taken to be C-ordered, and a "symmetric" one to be a `SymmetricTensor`. A sparse
    one has `nnz` entries spread evenly; without `nnz`, as many as its longest mode times ten.
    An extent of None is any size, for a plan that is to be exported.
    """

    shape: tuple[Any, ...]
    dtype: DType
    format: str
    nnz: int | None

    def __init__(
        self,
        shape: Iterable[int | None],
        dtype: DTypeLike = "float64",
        format: str = "dense",
        nnz: int | None = None,
    ) -> None:
        given: Any = [*shape] if isinstance(shape, Iterable) and np.iterable(shape) else shape
        extents: tuple[Any, ...]
        if isinstance(given, list) and any(n is None for n in given):
            known = iter(checked_shape([n for n in given if n is not None]))
            extents = tuple(n if n is None else next(known) for n in given)
        else:
            extents = checked_shape(tuple(given) if isinstance(given, list) else given)
        element = named_type(dtype, "a Spec")
        symmetric = is_symmetric(format, len(extents))
        if symmetric and len(set(extents) - {None}) > 1:
            raise InvalidValue(f"a symmetric tensor has modes of equal extent, not shape {extents}")
        sparse = not symmetric and parse_format(format, len(extents)) is not None
        if nnz is not None:
            if not hasattr(nnz, "__index__"):
                raise InvalidType(f"nnz is an integer or None, not {nnz!r}")
            nnz = operator.index(nnz)
            if not sparse:
                raise InvalidValue('nnz is for a sparse Spec; give a format too, such as "coo"')
            if not 0 <= nnz <= math.prod(MAX_ENTRIES if n is None else n for n in extents):
                raise InvalidValue(
                    f"a tensor of shape {extents} cannot have {counted(nnz, 'entry')}"
                )
        self.__dict__.update(shape=extents, dtype=element, format=format, nnz=nnz)


def with_shape(spec: Spec, shape: tuple[int, ...], nnz: int | None) -> Spec:
    """The extents are taken as they are, so that open ones stay open."""
    changed = copy.copy(spec)
    changed.__dict__.update(shape=shape, nnz=nnz)
    return changed
