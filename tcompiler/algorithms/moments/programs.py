"""The programs behind moments and cumulants, written out for any order."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from tcompiler.backends.cpu.target import CPU
from tcompiler.kernel.kernel import Kernel, compile
from tcompiler.storage.symmetric import SymmetricTensor

_INDICES = "abcdef"
MAX_ORDER = len(_INDICES)


def symmetric_result(
    order: int, expression: str, operands: Mapping[str, Any], target: CPU
) -> SymmetricTensor:
    kernel = _kernel(f"{_tensor('K', _INDICES[:order])} = {expression}", target)
    result: SymmetricTensor = kernel(operands)
    return result


@functools.lru_cache(maxsize=64)
def _kernel(source: str, target: CPU) -> Kernel:
    return compile(source, formats={"K": "symmetric"}, target=target, reproducible=True)


def power_sum(order: int) -> str:
    """The sum of the outer powers of the rows of `X`."""
    return " * ".join(f"X[n,{index}]" for index in _INDICES[:order])


@functools.cache
def shifted_moment(order: int) -> str:
    """A moment of `x + s`, by the binomial theorem, from the moments `M2`, `M3`... of `x`.

    The mean of `x` must be `m * s` for a number `m`. Its terms join the last: `w = 1 + order * m`.
    """
    indices = _INDICES[:order]
    terms = [
        [_tensor(f"M{size}", "".join(kept)), *(f"s[{i}]" for i in indices if i not in kept)]
        for size in range(order, 1, -1)
        for kept in itertools.combinations(indices, size)
    ]
    terms.append(["w", *(f"s[{index}]" for index in indices)])
    return " + ".join(map(" * ".join, terms))


@functools.cache
def cumulant_of_moments(order: int) -> str:
    """A cumulant from the central moments `M2`, `M3`...: a term for each set partition."""
    # With k blocks, the coefficient is (-1)^(k-1) (k-1)!. Six indices make at most three.
    signs = {1: " + ", 2: " - ", 3: " + 2 * "}
    partitions = sorted(_partitions(_INDICES[:order]), key=len)
    return "".join(
        signs[len(blocks)] + " * ".join(_tensor(f"M{len(block)}", block) for block in blocks)
        for blocks in partitions
    ).removeprefix(" + ")


def scaled(order: int) -> str:
    """`T` with each mode multiplied by `s`."""
    indices = _INDICES[:order]
    return " * ".join([_tensor("T", indices), *(f"s[{index}]" for index in indices)])


def _partitions(indices: str) -> Iterator[list[str]]:
    """Those without a block of one index, whose central moment is zero."""
    if not indices:
        yield []
    for size in range(1, len(indices)):
        for partners in itertools.combinations(indices[1:], size):
            rest = "".join(index for index in indices[1:] if index not in partners)
            yield from ([indices[0] + "".join(partners), *more] for more in _partitions(rest))


def _tensor(name: str, indices: str) -> str:
    return f"{name}[{','.join(indices)}]"
