"""Extents that are known only when an exported kernel runs, and the sizes that follow from them.

To the planner's prices, each is a typical value. Sums, products and quotients also keep their
formula, from which the kernel computes them. What a plan's correctness rests on is therefore asked
with `==` and `bool`, which hold only if they do for every value, and never with `<`.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias


class Symbol(NamedTuple):
    name: str
    typical: int
    may_be_zero: bool = False


class Quotient(NamedTuple):
    dividend: "Open"
    divisor: int


# A polynomial: the coefficient of each product.
Terms: TypeAlias = Mapping[tuple[Symbol | Quotient, ...], int]


class Open(int):
    terms: Terms

    def __new__(cls, value: int, terms: Terms | None = None) -> Any:
        """A plain integer, if no symbol is left."""
        terms = {product: n for product, n in (terms or {}).items() if n}
        if not any(terms):
            return int(value)
        self = super().__new__(cls, value)
        self.terms = terms
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return int(self), self.terms

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return int(self) + other
        terms = Counter(self.terms)
        terms.update(_terms(other))
        return Open(int(self) + int(other), terms)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, int):
            return int(self) * other
        terms = Counter[tuple[Symbol | Quotient, ...]]()
        for ours, a in self.terms.items():
            for theirs, b in _terms(other).items():
                terms[tuple(sorted(ours + theirs, key=repr))] += a * b
        return Open(int(self) * int(other), terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        value = int(self) // other
        if type(other) is not int or other < 1:
            return value
        if all(n % other == 0 for n in self.terms.values()):
            return Open(value, {product: n // other for product, n in self.terms.items()})
        return Open(value, {(Quotient(self, other),): 1})

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other if type(other) is int else int(self) % other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Open) and self.terms == other.terms

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(int(self))

    def __bool__(self) -> bool:
        return int(self) != 0 and not any(symbol.may_be_zero for symbol in symbols_of(self))

    def __repr__(self) -> str:
        return formula(self, lambda symbol: symbol.name)

    __str__ = __repr__


def _terms(size: int) -> Terms:
    return size.terms if isinstance(size, Open) else {(): size}


def extent_of(symbol: Symbol) -> int:
    extent: int = Open(symbol.typical, {(symbol,): 1})
    return extent


def symbols_of(size: int) -> Iterator[Symbol]:
    for factor in (factor for product in _terms(size) for factor in product):
        yield from symbols_of(factor.dividend) if isinstance(factor, Quotient) else [factor]


def formula(size: int, spell: Callable[[Symbol], str]) -> str:
    """A size as a Python expression that can be a factor."""

    def factor(of: Symbol | Quotient) -> str:
        if isinstance(of, Symbol):
            return spell(of)
        return f"({formula(of.dividend, spell)} // {of.divisor})"

    products = [
        [*[str(n)] * (n != 1 or not product), *map(factor, product)]
        for product, n in _terms(size).items()
    ]
    text = " + ".join("*".join(factors) for factors in products)
    return f"({text})" if len(products) > 1 or len(products[0]) > 1 else text
