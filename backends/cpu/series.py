"""Polynomials for the elementary functions: Taylor series, shortened in exact arithmetic.

Coefficients are listed from the constant up.
"""

import functools
import math
from fractions import Fraction

# Enough that what each series leaves out is far below a double's rounding.
_TERMS = 24

# Twice the inverse hyperbolic tangent of a third.
LN2 = sum((Fraction(2, n * 3**n) for n in range(1, 80, 2)), Fraction())
TANH_REACH = 0.625


@functools.cache
def for_exp(epsilon: float) -> list[float]:
    """P in `exp(r) = 1 + r + r^2 P(r)`, for `|r| <= log(2) / 2`."""
    series = [Fraction(1, math.factorial(n + 2)) for n in range(_TERMS)]
    return _economised(series, Fraction(-347, 1000), Fraction(347, 1000), 0.6 * epsilon)


@functools.cache
def for_log(epsilon: float) -> list[float]:
    """P in `log((1 + s) / (1 - s)) = 2 s + s^3 P(s^2)`, for a ratio within sqrt(2) of one."""
    series = [Fraction(2, 2 * n + 3) for n in range(_TERMS)]
    return _economised(series, Fraction(0), Fraction(59, 2000), 2 * epsilon)


@functools.cache
def for_tanh(epsilon: float) -> list[float]:
    """P in `tanh(x) = x + x^3 P(x^2)`, for `|x| <= TANH_REACH`."""
    odd = [Fraction(1)]
    for n in range(1, _TERMS + 1):
        # From tanh' = 1 - tanh^2.
        odd.append(-sum(a * b for a, b in zip(odd, odd[::-1], strict=True)) / Fraction(2 * n + 1))
    return _economised(odd[1:], Fraction(0), Fraction(TANH_REACH) ** 2, 0.2 * epsilon)


def _economised(series: list[Fraction], low: Fraction, high: Fraction, error: float) -> list[float]:
    """Cancel the last terms by Chebyshev polynomials, while that stays within `error`."""
    scale, shift = 2 / (high - low), (low + high) / (low - high)
    chebyshev, zero = [[Fraction(1)], [shift, scale]], Fraction()
    while len(chebyshev) < len(series):
        before, last = chebyshev[-2:]
        columns = zip([*last, zero], [zero, *last], [*before, zero, zero], strict=True)
        chebyshev.append([2 * (shift * a + scale * b) - c for a, b, c in columns])
    for polynomial in reversed(chebyshev):
        multiple = series[-1] / polynomial[-1]
        if (error := error - float(abs(multiple))) < 0:
            break
        series = [a - multiple * b for a, b in zip(series, polynomial, strict=True)][:-1]
    return [*map(float, series)]
