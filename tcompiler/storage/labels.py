"""The names of a tensor's modes, and of the coordinates in each."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.native.memory import Array


def checked_labels(labels: Mapping[str, ArrayLike], shape: tuple[int, ...]) -> dict[str, Array]:
    """A copy of `labels`, which must give each mode a name and each coordinate a label."""
    if not isinstance(labels, Mapping) or not all(isinstance(name, str) for name in labels):
        raise InvalidType("labels maps each mode's name, in order, to an array of its labels")
    if len(labels) != len(shape):
        raise InvalidValue(
            f"labels names {counted(len(labels), 'mode')}, and the tensor has {len(shape)}"
        )
    arrays = {name: np.array(given) for name, given in labels.items()}
    for (name, array), extent in zip(arrays.items(), shape, strict=True):
        if array.shape != (extent,):
            raise InvalidValue(
                f"mode {name!r} has extent {extent}, and its labels have shape {array.shape}"
            )
    return arrays
