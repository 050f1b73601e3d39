"""The exponents of the Hölder-Brascamp-Lieb inequality, as exact fractions.

If the exponents of the projections that keep an index add up to one or more, for every index, then
any set of points has at most as many as the product of its projections' sizes to those powers.
"""

from collections.abc import Sequence
from fractions import Fraction

# A linear form over the variables, without its zeros. The constant has a key of its own.
_Row = dict[int, Fraction]
_CONSTANT = -1


def least_exponents(projections: Sequence[frozenset[str]]) -> tuple[Fraction, ...]:
    """An exponent for each projection, with the least sum that covers all their indices.

    The simplex method solves the dual program, which can start from zero: the most weight that the
    indices can have, with at most one in each projection. The exponents are its shadow prices.
    """
    indices = {index: n for n, index in enumerate(sorted(frozenset().union(*projections)))}
    slacks = range(len(indices), len(indices) + len(projections))
    rows = [
        dict.fromkeys([*map(indices.__getitem__, kept), slack, _CONSTANT], Fraction(1))
        for kept, slack in zip(projections, slacks, strict=True)
    ]
    basis, prices = list(slacks), dict.fromkeys(indices.values(), Fraction(-1))
    # The lowest variable enters and the lowest leaves, which is Bland's rule against cycling.
    while gaining := [variable for variable, price in prices.items() if price < 0]:
        entering = min(gaining)
        *_, leaving = min(
            (row.get(_CONSTANT, 0) / row[entering], basis[n], n)
            for n, row in enumerate(rows)
            if row.get(entering, 0) > 0
        )
        scale = rows[leaving][entering]
        pivot = rows[leaving] = {key: value / scale for key, value in rows[leaving].items()}
        basis[leaving] = entering
        for row in (*rows, prices):
            if row is not pivot and entering in row:
                _subtract(row, row[entering], pivot)
    return tuple(prices.get(slack, Fraction(0)) for slack in slacks)


def _subtract(row: _Row, times: Fraction, other: _Row) -> None:
    for key, value in other.items():
        if left := row.get(key, 0) - times * value:
            row[key] = left
        else:
            del row[key]
