"""The programs over the data and its factors, written for any order.

Mode n has the index `in` and the factor `An`. A partial result keeps some modes, and the rank.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from tcompiler.kernel.drivers import USUAL_CALLS

Modes: TypeAlias = tuple[int, ...]

# The passes and products are compiled once for all tensors of an order and rank.
CALLS = 100 * USUAL_CALLS


def named(factors: Sequence[Any], modes: Iterable[int]) -> dict[str, Any]:
    return {f"A{mode}": factors[mode] for mode in modes}


def subscripts(modes: Iterable[int]) -> str:
    return ",".join(f"i{mode}" for mode in modes)


def rows(modes: Iterable[int], column: str = "r") -> str:
    return " * ".join(f"A{mode}[i{mode},{column}]" for mode in modes)


def without(modes: Iterable[int], dropped: Sequence[int]) -> Modes:
    return tuple(mode for mode in modes if mode not in dropped)


def model(order: int) -> str:
    return f"sum[s]({rows(range(order), 's')})"


def contraction(held: Modes, kept: Modes, *, has_rank: bool) -> str:
    """`X`, which is the data or a partial result, times the factors of the modes not `kept`."""
    source = f"X[{subscripts(held)}{',r' * has_rank}]"
    return f"K[{subscripts(kept)},r] = {source} * {rows(without(held, kept))}"
