"""A stage's work on one PE, as a nest of loops.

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
    If,
    Literal,
    Load,
    Op,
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


class Placed(NamedTuple):
    """A value, and the number of loops that it needs around it."""

    value: Value
    depth: int = 0


def index_name(stage: Stage, index: str) -> str:
    """A neutral name. The likes of `i16` are types on the device."""
    return f"k{stage.dense.index(index)}"


def short(number: int) -> Literal:
    return Literal(number, SHORT)


@record(frozen=False)
class Nest:
    """`blocks[n]` has what goes before loop number `n`, within the loops around it."""

    layout: Layout
    pieces: dict[tuple[Kind, Subject], tuple[Piece, Var]]
    loops: list[tuple[Var, Value, Value]] = field(default_factory=list)
    blocks: list[list[Statement]] = field(default_factory=lambda: [[]])
    coordinates: dict[str, Placed] = field(default_factory=dict)
    counts: dict[str, Var] = field(default_factory=dict)
    known: dict[Expr, Placed] = field(default_factory=dict)
    stores: dict[Value, Value] = field(default_factory=dict)
    names: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        grid = self.layout.grid
        self.stage, self.lane = grid.stage, grid.choice.lane
        self.open_loops()

    def open_loops(self) -> None:
        grid = self.layout.grid
        self.lanes = Type(REAL.dtype, grid.tiles[self.lane] if self.lane else 0)
        for (kind, dim), (_, buffer) in self.pieces.items():
            if kind is Kind.COUNT:
                self.counts[str(dim)] = count = self._fresh("count", SHORT)
                self.blocks[0].append(Assign(count, Load(buffer, short(0), SHORT)))
        self.prologue, self.blocks[0] = self.blocks[0], []
        if grid.in_runs:
            starts = self.pieces[Kind.STARTS, ENTRIES][1]
            self._open(ROW, short(0), self.counts[ENTRIES])
            ends = (Load(starts, at, SHORT) for at in (ROW, Op("add", (ROW, short(1)), SHORT)))
            self.coordinates[ENTRIES] = self._open(ENTRY, *ends)
        elif self.stage.has_entries:
            self.coordinates[ENTRIES] = self._open(ENTRY, short(0), self.counts[ENTRIES])
        for index in grid.loops:
            if index != self.lane and grid.tiles[index] > 1:
                var = Var(index_name(self.stage, index), SHORT)
                stop = self.counts.get(index) or short(grid.tiles[index])
                self.coordinates[index] = self._open(var, short(0), stop)

    def body(self) -> tuple[Statement, ...]:
        fold, place = self.stage.fold, self._element(self.layout.result, RESULT)
        after: dict[int, list[Statement]] = {}
        if fold is None:
            value = self._at(self._value(self.stage.body), len(self.loops))
            self._store(place.value, value)
        else:
            self.prologue.append(self._cleared())
            if place.value.type.lanes:
                self._add_lanes(place)
            else:
                after[place.depth] = [self._fold(place, fold)]
        body = tuple(self.blocks[-1] + after.get(len(self.loops), []))
        for depth, (var, first, stop) in reversed([*enumerate(self.loops)]):
            body = (*self.blocks[depth], For(var, first, stop, 1, body), *after.get(depth, []))
        for count in self.counts.values():
            body = (If(Op("gt", (count, short(0)), FLAG), body),)
        return (*self.prologue, *body)

    def _start(self) -> Literal:
        return Literal(float(identity(self.stage.fold or "sum", REAL.dtype)), REAL)

    def _cleared(self) -> Statement:
        cells = Type(REAL.dtype, self.layout.result.words)
        return Store(Load(RESULT, short(0), cells), Op("splat", (self._start(),), cells))

    def _add_lanes(self, place: Placed) -> None:
        scalar, vector = self._product(self._factors())
        assert vector is not None
        innermost = len(self.loops)
        row, terms = self._at(place, innermost), self._stored(vector)
        if scalar is None:
            self._store(row, Op("add", (row, terms), self.lanes))
        else:
            self._store(row, Op("fma", (terms, self._at(scalar, innermost), row), self.lanes))

    def _fold(self, place: Placed, fold: str) -> Statement:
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
            whole = Placed(dot, vector.depth)
            scalar = self._apply("mul", REAL, scalar, whole) if scalar else whole
        if place.depth < innermost:
            total = self._fresh("total", REAL)
            term = self._at(scalar or Placed(_ONE), innermost)
            self.blocks[place.depth].append(Assign(total, self._start()))
            self.blocks[innermost].append(Assign(total, Op(op, (total, term), REAL)))
            scalar = Placed(total, place.depth)
        value = scalar and self._at(scalar, place.depth)
        for factor, divides in sorted(outside, key=lambda factor: factor[1]):
            other = self._at(factor, place.depth)
            if value or divides:
                other = Op("div" if divides else "mul", (value or _ONE, other), REAL)
            value = other
        assert isinstance(cell, Load)
        return Store(cell, Op(op, (cell, value or _ONE), REAL))

    def _factors(self) -> list[tuple[Placed, bool]]:
        found = [(self._value(f), divides) for f, divides in as_product(self.stage.body).factors]
        return [(factor, divides) for factor, divides in found if factor.value != _ONE]

    def _product(self, factors: list[tuple[Placed, bool]]) -> tuple[Placed | None, Placed | None]:
        """Of the scalars, and of the lanes. Outer factors go first, so that they can be hoisted."""
        found: list[Placed | None] = [None, None]
        for factor, divides in sorted(factors, key=lambda f: (f[1], f[0].depth)):
            type = factor.value.type
            if (before := found[bool(type.lanes)]) or divides:
                op = "div" if divides else "mul"
                factor = self._apply(op, type, before or Placed(_ONE), factor)
            found[bool(type.lanes)] = factor
        return found[0], found[1]

    def _value(self, expr: Expr) -> Placed:
        if expr in self.known:
            self.known[expr] = self._named(self.known[expr])
            return self.known[expr]
        match expr:
            case Const():
                found = Placed(Literal(float(np.float32(expr.value.real)), REAL))
            case Access():
                found = self._element(*self.pieces[Kind.VALUES, expr])
            case Apply(op="stored"):
                found = Placed(_ONE)
            case Apply():
                found = self._operator(expr.op, [self._value(arg) for arg in expr.args])
            case _:
                raise AssertionError(expr)
        if presence := self.stage.guards.get(expr):
            flag = Load(self.pieces[Kind.FLAGS, presence][1], ENTRY, SHORT)
            test = Placed(Op("ne", (flag, short(0)), FLAG), self.coordinates[ENTRIES].depth)
            found = self._apply("select", REAL, test, found, Placed(_ZERO))
        self.known[expr] = found
        return found

    def _operator(self, op: str, args: list[Placed]) -> Placed:
        type = max((arg.value.type for arg in args), key=lambda type: type.lanes)
        if op in _COMPARISONS:
            test = self._apply(op, FLAG, *args)
            return self._apply("select", REAL, test, Placed(_ONE), Placed(_ZERO))
        match op:
            case "where":
                return self._apply("select", REAL, self._test(args[0]), *args[1:])
            case "square":
                return self._apply("mul", type, *[self._named(args[0])] * 2)
            case "pow" if isinstance(n := args[1].value, Literal) and n.value in _WHOLE_POWERS:
                power = base = self._named(args[0])
                for _ in range(int(abs(n.value)) - 1):
                    power = self._apply("mul", type, power, base)
                return power if n.value.real > 0 else self._apply("div", type, Placed(_ONE), power)
            case "conj" | "real":
                return args[0]
            case "imag":
                return Placed(_ZERO)
        return self._apply(op, type, *args)

    def _test(self, number: Placed) -> Placed:
        match number.value:
            case Op("select", (test, one, zero)) if (one, zero) == (_ONE, _ZERO):
                return Placed(test, number.depth)
        return self._apply("ne", FLAG, number, Placed(_ZERO))

    def _apply(self, op: str, type: Type, *args: Placed) -> Placed:
        numbers = [np.float32(a.value.value.real) for a in args if isinstance(a.value, Literal)]
        if len(numbers) == len(args) and op in OPERATORS:
            return Placed(Literal(OPERATORS[op].numpy(*numbers).item(), type))
        depth = max(arg.depth for arg in args)
        values = (self._stored(a) if a.value.type.lanes else self._at(a, depth) for a in args)
        return Placed(Op(op, tuple(values), type), depth)

    def _at(self, placed: Placed, depth: int) -> Value:
        """The value for use within `depth` loops. What needs fewer is computed outside them."""
        return (self._named(placed) if placed.depth < depth else placed).value

    def _named(self, placed: Placed) -> Placed:
        value = placed.value
        if isinstance(value, Var | Literal):
            return placed
        if value.type.lanes:
            return Placed(self._stored(placed), placed.depth)
        var = self._fresh("at" if value.type == SHORT else "t", value.type)
        self.blocks[placed.depth].append(Assign(var, value))
        return Placed(var, placed.depth)

    def _stored(self, placed: Placed) -> Value:
        """Lanes as something that can be read, which takes scratch memory for an operation's."""
        value = placed.value
        if not isinstance(value, Op) or value.name == "first":
            return value
        if value not in self.stores:
            offset = short(len(self.stores) * self.lanes.lanes)
            self.stores[value] = self._lanes(SCRATCH, Placed(offset)).value
            self._store(self.stores[value], value, placed.depth)
        return self.stores[value]

    def _store(self, place: Value, value: Value, depth: int = -1) -> None:
        if isinstance(place, Var):
            place = Load(place, short(0), place.type)
        assert isinstance(place, Load)
        self.blocks[depth].append(Store(place, value))

    def _element(self, piece: Piece, buffer: Var) -> Placed:
        terms = []
        for axis, dim in enumerate(piece.dims):
            stride = math.prod(piece.shape[axis + 1 :])
            if places := self.pieces.get((Kind.PLACES, piece.of)) if dim == ENTRIES else None:
                terms.append(Placed(Load(places[1], ENTRY, SHORT), self.coordinates[dim].depth))
            elif at := self.coordinates.get(dim):
                if dim == ENTRIES and buffer == RESULT and self.layout.grid.in_runs:
                    at = Placed(ROW, 1)
                scaled = Op("mul", (at.value, short(stride)), SHORT)
                terms.append(at if stride == 1 else Placed(scaled, at.depth))
        offset = terms[0] if terms else Placed(short(0))
        for term in terms[1:]:
            offset = self._apply("add", SHORT, offset, term)
        if self.lane in piece.dims:
            return self._lanes(buffer, offset)
        if buffer == RESULT and self.stage.fold:
            offset = self._named(offset)
        return Placed(Load(buffer, offset.value, REAL), offset.depth)

    def _lanes(self, buffer: Var, offset: Placed) -> Placed:
        """Where lanes lie, which is itself computed as far out as it can be."""
        lanes: Value = Load(buffer, offset.value, self.lanes)
        if count := self.counts.get(self.lane or ""):
            lanes = Op("first", (lanes, count), self.lanes)
        elif isinstance(offset.value, Literal):
            return Placed(lanes)
        var = self._fresh("lanes", self.lanes)
        self.blocks[offset.depth].append(Assign(var, lanes))
        return Placed(var, offset.depth)

    def _open(self, var: Var, start: Value, stop: Value) -> Placed:
        self.loops.append((var, start, stop))
        self.blocks.append([])
        return Placed(var, len(self.loops))

    def _fresh(self, stem: str, type: Type) -> Var:
        self.names[stem] += 1
        return Var(f"{stem}{self.names[stem]}", type)
