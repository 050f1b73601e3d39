"""Models and checkpoints as files hold them. What their parts mean is known to `algorithms`."""

import abc
from typing import Any, NamedTuple

from tcompiler.native.memory import Array

CP, TUCKER, CHECKPOINT = "cp", "tucker", "checkpoint"
# Each kind counts its own versions.
VERSIONS = {CP: 1, TUCKER: 1, CHECKPOINT: 1}


class Saved(NamedTuple):
    """`facts` is what JSON can hold. A model's arrays are `weights` or `core`, and its factors."""

    kind: str
    facts: dict[str, Any]
    arrays: dict[str, Array]
    labels: dict[str, Array] | None = None

    @property
    def factors(self) -> list[Array]:
        count = sum(name.startswith("factor_") for name in self.arrays)
        return [self.arrays[f"factor_{n}"] for n in range(count)]


def named_factors(factors: list[Array]) -> dict[str, Array]:
    return {f"factor_{n}": factor for n, factor in enumerate(factors)}


class Saveable(abc.ABC):
    """What `write` takes besides tensors."""

    @abc.abstractmethod
    def _saved(self) -> Saved: ...
