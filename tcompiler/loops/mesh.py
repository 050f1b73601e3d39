"""A stage's work on one PE, as Loops.

The loops are the result's rows, the entries, the dense indices, and last the lanes. Each value is
computed in the outermost loop that knows it. Besides those of `ir`, an `Op` may be:

    first   (lanes, count): only so many of the lanes, which is at least one

Lanes lie in memory, so an operation on them is always stored, and its arguments are loads or
scalars. A variable of lanes names their place, and can stand as the buffer of a `Store`.
"""

import math
from collections import Counter
from dataclasses import field
from typing import NamedTuple

import numpy as np

from tcompiler.ir.expr import Access, Apply, Const, Expr
from tcompiler.ir.operators import OPERATORS, REDUCTIONS, identity
from tcompiler.ir.rewrites import as_product
from tcompiler.loops.ir import (
    FLAG,
    Assign,
    For,
    Function,
    If,
    Literal,
    Load,
    Op,
    Parameter,
    Role,
    Statement,
    Store,
    Type,
    Value,
    Var,
)
from tcompiler.planner.mesh.layout import ENTRIES, Kind, Layout, Piece, Subject
from tcompiler.planner.mesh.stage import Stage
from tcompiler.records import record

REAL, SHORT = Type(np.dtype(np.float32)), Type(np.dtype(np.int16))
RESULT, SCRATCH = Var("result", REAL), Var("scratch", REAL)
ROW, ENTRY = Var("row", SHORT), Var("entry", SHORT)

_ZERO, _ONE = Literal(0.0, REAL), Literal(1.0, REAL)
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
# These are products, as the device's `pow` is slow and promises nothing for a negative base.
_WHOLE_POWERS = (-2, -1, *range(1, 9))


class _Placed(NamedTuple):
    """A value, and the number of loops that it needs around it."""

    value: Value
    depth: int = 0


def index_name(stage: Stage, index: str) -> str:
    """A neutral name. The likes of `i16` are types on the device."""
    return f"k{stage.dense.index(index)}"


def buffers_of(layout: Layout) -> list[Var]:
    """A neutral name for each of the layout's pieces."""
    stage = layout.grid.stage
    names: dict[Subject, str] = {ENTRIES: "entry", stage.target: "result"}
    names |= {access: f"a{n}" for n, access in enumerate(stage.reads)}
    names |= {index: index_name(stage, index) for index in stage.dense}
    names |= {presence: f"part{n}" for n, presence in enumerate(stage.flags)}
    return [
        Var(names[piece.of], REAL)
        if piece.kind is Kind.VALUES
        else Var(f"{names[piece.of]}_{piece.kind.name.lower()}", SHORT)
        for piece in layout.pieces
    ]


def lower_layout(layout: Layout) -> Function:
    buffers = buffers_of(layout)
    parameters = (
        *(Parameter(var, Role.VALUES if var.type == REAL else Role.COORDINATES) for var in buffers),
        Parameter(RESULT, Role.OUT),
        Parameter(SCRATCH, Role.SCRATCH),
    )
    pieces = {(p.kind, p.of): (p, var) for p, var in zip(layout.pieces, buffers, strict=True)}
    with np.errstate(all="ignore"):
        body = _Nest(layout, pieces).body()
    return Function(str(layout.grid.stage), parameters, body, _ZERO)


def _short(number: int) -> Literal:
    return Literal(number, SHORT)


@record(frozen=False)
class _Nest:
    """`blocks[n]` has what goes before loop number `n`, within the loops around it."""

    layout: Layout
    pieces: dict[tuple[Kind, Subject], tuple[Piece, Var]]
    loops: list[tuple[Var, Value, Value]] = field(default_factory=list)
    blocks: list[list[Statement]] = field(default_factory=lambda: [[]])
    coordinates: dict[str, _Placed] = field(default_factory=dict)
    counts: dict[str, Var] = field(default_factory=dict)
    known: dict[Expr, _Placed] = field(default_factory=dict)
    stores: dict[Value, Value] = field(default_factory=dict)
    names: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        grid = self.layout.grid
        self.stage, self.lane = grid.stage, grid.choice.lane
        self.lanes = Type(REAL.dtype, grid.tiles[self.lane] if self.lane else 0)
        for (kind, dim), (_, buffer) in self.pieces.items():
            if kind is Kind.COUNT:
                self.counts[str(dim)] = count = self._fresh("count", SHORT)
                self.blocks[0].append(Assign(count, Load(buffer, _short(0), SHORT)))
        self.prologue, self.blocks[0] = self.blocks[0], []
        if grid.in_runs:
            starts = self.pieces[Kind.STARTS, ENTRIES][1]
            self._open(ROW, _short(0), self.counts[ENTRIES])
            ends = (Load(starts, at, SHORT) for at in (ROW, Op("add", (ROW, _short(1)), SHORT)))
            self.coordinates[ENTRIES] = self._open(ENTRY, *ends)
        elif self.stage.has_entries:
            self.coordinates[ENTRIES] = self._open(ENTRY, _short(0), self.counts[ENTRIES])
        for index in grid.loops:
            if index != self.lane and grid.tiles[index] > 1:
                var = Var(index_name(self.stage, index), SHORT)
                stop = self.counts.get(index) or _short(grid.tiles[index])
                self.coordinates[index] = self._open(var, _short(0), stop)

    def body(self) -> tuple[Statement, ...]:
        fold, place = self.stage.fold, self._element(self.layout.result, RESULT)
        after: dict[int, list[Statement]] = {}
        if fold is None:
            value = self._at(self._value(self.stage.body), len(self.loops))
            self._store(place.value, value)
        else:
            cells = Type(REAL.dtype, self.layout.result.words)
            start = Literal(float(identity(fold, REAL.dtype)), REAL)
            self.prologue.append(
                Store(Load(RESULT, _short(0), cells), Op("splat", (start,), cells))
            )
            if place.value.type.lanes:
                self._add_lanes(place)
            else:
                after[place.depth] = [self._fold(place, fold, start)]
        body = tuple(self.blocks[-1] + after.get(len(self.loops), []))
        for depth, (var, first, stop) in reversed([*enumerate(self.loops)]):
            body = (*self.blocks[depth], For(var, first, stop, 1, body), *after.get(depth, []))
        for count in self.counts.values():
            body = (If(Op("gt", (count, _short(0)), FLAG), body),)
        return (*self.prologue, *body)

    def _add_lanes(self, place: _Placed) -> None:
        scalar, vector = self._product(self._factors())
        assert vector is not None
        innermost = len(self.loops)
        row, terms = self._at(place, innermost), self._stored(vector)
        if scalar is None:
            self._store(row, Op("add", (row, terms), self.lanes))
        else:
            self._store(row, Op("fma", (terms, self._at(scalar, innermost), row), self.lanes))

    def _fold(self, place: _Placed, fold: str, start: Value) -> Statement:
        """The statement that takes a scalar into the result, after the loops that only reduce."""
        op, innermost, cell = REDUCTIONS[fold], len(self.loops), place.value
        factors = self._factors() if fold == "sum" else [(self._value(self.stage.body), False)]
        outside = [
            (factor, divides)
            for factor, divides in factors
            if fold == "sum" and factor.depth <= place.depth and not factor.value.type.lanes
        ]
        scalar, vector = self._product([factor for factor in factors if factor not in outside])
        if vector:
            dot = self._fresh("dot", REAL)
            self.blocks[vector.depth].append(
                Assign(dot, Op("total", (self._stored(vector),), REAL))
            )
            whole = _Placed(dot, vector.depth)
            scalar = self._apply("mul", REAL, scalar, whole) if scalar else whole
        if place.depth < innermost:
            total = self._fresh("total", REAL)
            term = self._at(scalar or _Placed(_ONE), innermost)
            self.blocks[place.depth].append(Assign(total, start))
            self.blocks[innermost].append(Assign(total, Op(op, (total, term), REAL)))
            scalar = _Placed(total, place.depth)
        value = scalar and self._at(scalar, place.depth)
        for factor, divides in sorted(outside, key=lambda factor: factor[1]):
            other = self._at(factor, place.depth)
            if value or divides:
                other = Op("div" if divides else "mul", (value or _ONE, other), REAL)
            value = other
        assert isinstance(cell, Load)
        return Store(cell, Op(op, (cell, value or _ONE), REAL))

    def _factors(self) -> list[tuple[_Placed, bool]]:
        found = [(self._value(f), divides) for f, divides in as_product(self.stage.body).factors]
        return [(factor, divides) for factor, divides in found if factor.value != _ONE]

    def _product(
        self, factors: list[tuple[_Placed, bool]]
    ) -> tuple[_Placed | None, _Placed | None]:
        """Of the scalars, and of the lanes. Outer factors go first, so that they can be hoisted."""
        found: list[_Placed | None] = [None, None]
        for factor, divides in sorted(factors, key=lambda f: (f[1], f[0].depth)):
            type = factor.value.type
            if (before := found[bool(type.lanes)]) or divides:
                op = "div" if divides else "mul"
                factor = self._apply(op, type, before or _Placed(_ONE), factor)
            found[bool(type.lanes)] = factor
        return found[0], found[1]

    def _value(self, expr: Expr) -> _Placed:
        if expr in self.known:
            self.known[expr] = self._named(self.known[expr])
            return self.known[expr]
        match expr:
            case Const():
                found = _Placed(Literal(float(np.float32(expr.value.real)), REAL))
            case Access():
                found = self._element(*self.pieces[Kind.VALUES, expr])
            case Apply(op="stored"):
                found = _Placed(_ONE)
            case Apply():
                found = self._operator(expr.op, [self._value(arg) for arg in expr.args])
            case _:
                raise AssertionError(expr)
        if presence := self.stage.guards.get(expr):
            flag = Load(self.pieces[Kind.FLAGS, presence][1], ENTRY, SHORT)
            test = _Placed(Op("ne", (flag, _short(0)), FLAG), self.coordinates[ENTRIES].depth)
            found = self._apply("select", REAL, test, found, _Placed(_ZERO))
        self.known[expr] = found
        return found

    def _operator(self, op: str, args: list[_Placed]) -> _Placed:
        type = max((arg.value.type for arg in args), key=lambda type: type.lanes)
        if op in _COMPARISONS:
            test = self._apply(op, FLAG, *args)
            return self._apply("select", REAL, test, _Placed(_ONE), _Placed(_ZERO))
        match op:
            case "where":
                return self._apply("select", REAL, self._test(args[0]), *args[1:])
            case "square":
                return self._apply("mul", type, *[self._named(args[0])] * 2)
            case "pow" if isinstance(n := args[1].value, Literal) and n.value in _WHOLE_POWERS:
                power = base = self._named(args[0])
                for _ in range(int(abs(n.value)) - 1):
                    power = self._apply("mul", type, power, base)
                return power if n.value.real > 0 else self._apply("div", type, _Placed(_ONE), power)
            case "conj" | "real":
                return args[0]
            case "imag":
                return _Placed(_ZERO)
        return self._apply(op, type, *args)

    def _test(self, number: _Placed) -> _Placed:
        match number.value:
            case Op("select", (test, one, zero)) if (one, zero) == (_ONE, _ZERO):
                return _Placed(test, number.depth)
        return self._apply("ne", FLAG, number, _Placed(_ZERO))

    def _apply(self, op: str, type: Type, *args: _Placed) -> _Placed:
        numbers = [np.float32(a.value.value.real) for a in args if isinstance(a.value, Literal)]
        if len(numbers) == len(args) and op in OPERATORS:
            return _Placed(Literal(OPERATORS[op].numpy(*numbers).item(), type))
        depth = max(arg.depth for arg in args)
        values = (self._stored(a) if a.value.type.lanes else self._at(a, depth) for a in args)
        return _Placed(Op(op, tuple(values), type), depth)

    def _at(self, placed: _Placed, depth: int) -> Value:
        """The value for use within `depth` loops. What needs fewer is computed outside them."""
        return (self._named(placed) if placed.depth < depth else placed).value

    def _named(self, placed: _Placed) -> _Placed:
        value = placed.value
        if isinstance(value, Var | Literal):
            return placed
        if value.type.lanes:
            return _Placed(self._stored(placed), placed.depth)
        var = self._fresh("at" if value.type == SHORT else "t", value.type)
        self.blocks[placed.depth].append(Assign(var, value))
        return _Placed(var, placed.depth)

    def _stored(self, placed: _Placed) -> Value:
        """Lanes as something that can be read, which takes scratch memory for an operation's."""
        value = placed.value
        if not isinstance(value, Op) or value.name == "first":
            return value
        if value not in self.stores:
            offset = _short(len(self.stores) * self.lanes.lanes)
            self.stores[value] = self._lanes(SCRATCH, _Placed(offset)).value
            self._store(self.stores[value], value, placed.depth)
        return self.stores[value]

    def _store(self, place: Value, value: Value, depth: int = -1) -> None:
        if isinstance(place, Var):
            place = Load(place, _short(0), place.type)
        assert isinstance(place, Load)
        self.blocks[depth].append(Store(place, value))

    def _element(self, piece: Piece, buffer: Var) -> _Placed:
        terms = []
        for axis, dim in enumerate(piece.dims):
            stride = math.prod(piece.shape[axis + 1 :])
            if places := self.pieces.get((Kind.PLACES, piece.of)) if dim == ENTRIES else None:
                terms.append(_Placed(Load(places[1], ENTRY, SHORT), self.coordinates[dim].depth))
            elif at := self.coordinates.get(dim):
                if dim == ENTRIES and buffer == RESULT and self.layout.grid.in_runs:
                    at = _Placed(ROW, 1)
                scaled = Op("mul", (at.value, _short(stride)), SHORT)
                terms.append(at if stride == 1 else _Placed(scaled, at.depth))
        offset = terms[0] if terms else _Placed(_short(0))
        for term in terms[1:]:
            offset = self._apply("add", SHORT, offset, term)
        if self.lane in piece.dims:
            return self._lanes(buffer, offset)
        if buffer == RESULT and self.stage.fold:
            offset = self._named(offset)
        return _Placed(Load(buffer, offset.value, REAL), offset.depth)

    def _lanes(self, buffer: Var, offset: _Placed) -> _Placed:
        """Where lanes lie, which is itself computed as far out as it can be."""
        lanes: Value = Load(buffer, offset.value, self.lanes)
        if count := self.counts.get(self.lane or ""):
            lanes = Op("first", (lanes, count), self.lanes)
        elif isinstance(offset.value, Literal):
            return _Placed(lanes)
        var = self._fresh("lanes", self.lanes)
        self.blocks[offset.depth].append(Assign(var, lanes))
        return _Placed(var, offset.depth)

    def _open(self, var: Var, start: Value, stop: Value) -> _Placed:
        self.loops.append((var, start, stop))
        self.blocks.append([])
        return _Placed(var, len(self.loops))

    def _fresh(self, stem: str, type: Type) -> Var:
        self.names[stem] += 1
        return Var(f"{stem}{self.names[stem]}", type)
