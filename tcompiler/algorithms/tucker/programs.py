"""Runs the programs that the decompositions are written in."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.fitting.values import gathered
from tcompiler.kernel.devices import Device
from tcompiler.kernel.drivers import USUAL_CALLS, driver_kernel
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.ranks import MPI, Target
from tcompiler.records import record

# Widens a product to double precision.
ONE = np.ones(())

T = TypeVar("T")
Modes: TypeAlias = tuple[int, ...]


@record
class Programs:
    """Calls a program of one result, which is dense and is named Y."""

    target: Target | None
    calls: int = USUAL_CALLS
    device: Device | None = None
    _kernels: dict[str, Kernel] = field(default_factory=dict, compare=False, repr=False)

    @property
    def once(self) -> "Programs":
        """For work that a run does once, and not in each iteration."""
        return Programs(self.target, USUAL_CALLS // 50, self.device)

    def agreed(self, value: T) -> T:
        """The first rank's. LAPACK need not choose the same eigenvectors on every machine."""
        return Team(self.target).agreed(value) if isinstance(self.target, MPI) else value

    def kernel(self, source: str) -> Kernel:
        self._kernels[source] = kernel = driver_kernel(source, self.target, "Y", calls=self.calls)
        return kernel

    def __call__(self, source: str, /, **operands: Any) -> Any:
        return (self._kernels.get(source) or self.kernel(source))(**operands)

    def over_data(self, source: str, /, **operands: Any) -> Any:
        """A pass over the data, which is for the device if there is one."""
        kernel = driver_kernel(source, self.device, "Y") if self.device else None
        return kernel(**operands) if kernel else self(source, **operands)

    def seconds(self, source: str, /, **operands: Any) -> float:
        """The planner's price of a call."""
        return self.kernel(source).plan(**operands)._seconds

    def cellwise(self, expression: str, /, **operands: Any) -> Any:
        """In `expression`, `X[]` is a cell of X. The first operand has the shape of the result."""
        return self(_with_subscripts(f"Y[] = {expression}", _order(operands)), **operands)

    def fused(self, program: str, results: tuple[str, ...], /, **operands: Any) -> Any:
        """The `results` of several `cellwise` statements, which share their passes."""
        source = _with_subscripts(program, _order(operands))
        return driver_kernel(source, self.target, *results, calls=self.calls)(**operands)

    def total(self, expression: str, /, **operands: Any) -> float:
        """The sum of a `cellwise` expression, in double precision."""
        source = _with_subscripts(f"Y = sum[](one * ({expression}))", _order(operands))
        return float(gathered(self(source, one=ONE, **operands)))

    def squared_norm(self, X: Any) -> float:
        return self.total("(X[] * one)^2", X=X)

    def contracted(self, X: Any, factors: Mapping[int, Any]) -> Any:
        """`X` times the transpose of each factor, along its mode."""
        if not factors:
            return X
        return self(contraction(len(X.shape), tuple(factors)), X=X, **named(factors))

    def expanded(self, G: Any, factors: Mapping[int, Any]) -> Any:
        """`G` times each factor, along its mode."""
        order = len(G.shape)
        source = f"Y[{subscripts(order)}] = {expansion('G', order, factors)}"
        return self(source, G=G, **named(factors))


def _order(operands: Mapping[str, Any]) -> int:
    return len(next(iter(operands.values())).shape)


@functools.lru_cache(maxsize=256)
def _with_subscripts(source: str, order: int) -> str:
    return source.replace("[]", f"[{subscripts(order)}]")


def subscripts(order: int, ranked: Iterable[int] = ()) -> str:
    """Mode n has the index i<n>, or r<n> once it is reduced to its rank."""
    reduced = set(ranked)
    return ",".join(f"{'r' if mode in reduced else 'i'}{mode}" for mode in range(order))


def times_factors(modes: Iterable[int]) -> str:
    return "".join(f" * U{mode}[i{mode},r{mode}]" for mode in modes)


def named(factors: Mapping[int, Any]) -> dict[str, Any]:
    return {f"U{mode}": factor for mode, factor in factors.items()}


@functools.lru_cache(maxsize=256)
def contraction(order: int, modes: tuple[int, ...]) -> str:
    return f"Y[{subscripts(order, modes)}] = X[{subscripts(order)}]{times_factors(modes)}"


def expansion(core: str, order: int, modes: Iterable[int]) -> str:
    return f"{core}[{subscripts(order, modes)}]{times_factors(modes)}"
