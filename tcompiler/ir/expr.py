"""Expressions and programs. Every sum is explicit.

A parsed expression has no `dtype`. `promotion.typed` fills them all in, makes conversions explicit
and removes `Size`. `at` is a position in the source text, for messages only.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field
from typing import Any, TypeAlias

from tcompiler.lazy import remembered
from tcompiler.native.memory import DType
from tcompiler.records import record

Number: TypeAlias = bool | int | float | complex


class _Node:
    """Facts about a whole subtree, derived once from the children's, so that none recurses."""

    children: tuple["Expr", ...]
    free: frozenset[str]
    depth: int
    weight: int
    _key: tuple[Any, ...]
    _hash: int

    def _derive(
        self,
        key: tuple[Any, ...],
        children: Sequence["Expr"] = (),
        uses: Sequence[str] = (),
        binds: Sequence[str] = (),
    ) -> None:
        free, depth, weight = set(uses), 0, 1
        for child in children:
            free |= child.free
            depth, weight = max(depth, child.depth), weight + child.weight
        self.__dict__.update(
            children=tuple(children),
            free=frozenset(free.difference(binds)),
            depth=depth + 1,
            weight=weight,
            _key=key,
            _hash=hash(key),
        )

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Node) and self._hash == other._hash and self._key == other._key


def _tag(dtype: DType | None) -> str:
    # NumPy holds that a dtype equals None if it is float64.
    return "" if dtype is None else dtype.str


@record(eq=False)
class Const(_Node):
    value: Number
    dtype: DType | None = None
    at: int = 0

    def __post_init__(self) -> None:
        self._derive(("const", repr(self.value), _tag(self.dtype)))


@record(eq=False)
class Size(_Node):
    index: str
    dtype: None = None
    at: int = 0

    def __post_init__(self) -> None:
        self._derive(("size", self.index))


@record(eq=False)
class Access(_Node):
    """An element of a tensor. A subscript is an index, a literal, or another element."""

    name: str
    subscripts: tuple["Subscript", ...]
    dtype: DType | None = None
    at: int = 0

    def __post_init__(self) -> None:
        self._derive(
            ("access", self.name, self.subscripts, _tag(self.dtype)),
            [s for s in self.subscripts if isinstance(s, Access)],
            [s for s in self.subscripts if isinstance(s, str)],
        )

    def along(self, modes: Iterable[int]) -> "Access":
        """This access with the subscripts of `modes` alone."""
        return self._along(*modes)

    @remembered
    def _along(self, *modes: int) -> "Access":
        return Access(self.name, tuple(self.subscripts[mode] for mode in modes))

    @property
    def is_plain(self) -> bool:
        """Whether the subscripts are all indices, and all different."""
        return not self.children and len(self.free) == len(self.subscripts)


@record(eq=False)
class Apply(_Node):
    op: str
    args: tuple["Expr", ...]
    dtype: DType | None = None
    at: int = 0

    def __post_init__(self) -> None:
        self._derive(("apply", self.op, self.args, _tag(self.dtype)), self.args)


@record(eq=False)
class Reduce(_Node):
    op: str
    indices: tuple[str, ...]
    body: "Expr"
    at: int = 0

    def __post_init__(self) -> None:
        self._derive(("reduce", self.op, self.indices, self.body), [self.body], (), self.indices)

    @property
    def dtype(self) -> DType | None:
        return self.body.dtype


@record(eq=False)
class Cast(_Node):
    arg: "Expr"
    dtype: DType
    at: int = 0

    def __post_init__(self) -> None:
        self._derive(("cast", self.arg, self.dtype.str), [self.arg])


@record(eq=False)
class Orderings(_Node):
    """In how many ways the coordinates of `indices` can be ordered. Only the planner writes it."""

    indices: tuple[str, ...]
    dtype: DType
    at: int = 0

    def __post_init__(self) -> None:
        self._derive(("orderings", self.indices, self.dtype.str), uses=self.indices)


Expr: TypeAlias = Const | Size | Access | Apply | Reduce | Cast | Orderings
Subscript: TypeAlias = str | int | Access


@record
class Statement:
    """`target = expr`, or with `accumulates`, the operand named like the target plus `expr`.

    `like` is the tensor that gives the target its shape and type, with the target's subscripts.
    """

    target: Access
    expr: Expr
    accumulates: bool = False
    like: Access | None = None


@record
class Program:
    statements: tuple[Statement, ...]
    source: str = field(compare=False)


def walk(expr: Expr) -> Iterator[Expr]:
    """Every node, parents first, from left to right."""
    pending = [expr]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node.children)


def accesses(expr: Expr) -> list[Access]:
    return [node for node in walk(expr) if isinstance(node, Access)]


def map_children(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`expr` with `change` applied to each child."""
    new = [change(child) for child in expr.children]
    if all(after is before for after, before in zip(new, expr.children, strict=True)):
        return expr
    match expr:
        case Apply():
            return Apply(expr.op, tuple(new), expr.dtype, expr.at)
        case Reduce():
            return Reduce(expr.op, expr.indices, new[0], expr.at)
        case Cast():
            return Cast(new[0], expr.dtype, expr.at)
    assert isinstance(expr, Access)
    gathers = iter(node for node in new if isinstance(node, Access))
    subscripts = tuple(next(gathers) if isinstance(s, Access) else s for s in expr.subscripts)
    return Access(expr.name, subscripts, expr.dtype, expr.at)


def type_of(expr: Expr) -> DType:
    """The element type of a typed expression."""
    assert expr.dtype is not None
    return expr.dtype
