"""The tensors of pyttb, the Python Tensor Toolbox."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from tcompiler.errors import InvalidType
from tcompiler.forking import no_fork
from tcompiler.native.memory import Array, require
from tcompiler.storage.foreign import layouts
from tcompiler.storage.layout import Layout


def _dense(tensor: Any) -> Array:
    return np.asarray(tensor.data)


def _sparse(tensor: Any) -> Layout | Array:
    subs = np.asarray(tensor.subs)
    # Without entries, the arrays have shape (1, 0) whatever the number of modes.
    coords = subs.T if subs.size else np.empty((len(tensor.shape), 0), np.int64)
    return layouts.listed(tensor.shape, coords, np.ravel(tensor.vals))


def _factored(tensor: Any) -> Array:
    require(8 * math.prod(map(int, tensor.shape)), "multiplying out its factors")
    return _dense(tensor.full())


def _sum(tensor: Any) -> NoReturn:
    raise InvalidType("its parts may be sparse; pass them one by one, or pass its .full()")


READERS: dict[str, Callable[[Any], Layout | Array]] = {
    "tensor": _dense,
    "tenmat": _dense,
    "sptensor": _sparse,
    "sptenmat": _sparse,
    "ktensor": _factored,
    "ttensor": _factored,
    "sumtensor": _sum,
}


def make(layout: Layout) -> Any:
    with no_fork():
        import pyttb

    values, _, *coords = layouts.copied_arrays(layout)
    return pyttb.sptensor(np.array(coords).T, values[:, None], layout.shape, copy=False)
