"""`TuckerModel`: a core, multiplied by a matrix along some or all of its modes."""

from dataclasses import dataclass

from tcompiler.algorithms.fitting.values import local
from tcompiler.algorithms.models.model import Model
from tcompiler.algorithms.operations import ttm
from tcompiler.backends.cpu.target import CPU
from tcompiler.native.memory import Array


@dataclass(frozen=True, eq=False, repr=False)
class TuckerModel(Model):
    """`factors` has an (extent, rank) matrix for each of `modes`, which by default are all."""

    core: Array
    factors: list[Array]
    modes: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "core", local(self.core))
        object.__setattr__(self, "factors", [local(factor) for factor in self.factors])
        object.__setattr__(self, "modes", tuple(self.modes or range(self.core.ndim)))

    def to_dense(self, *, target: CPU | None = None) -> Array:
        dense = self.core
        for mode, factor in zip(self.modes, self.factors, strict=True):
            dense = ttm(dense, factor, mode, target=target)
        return local(dense)
