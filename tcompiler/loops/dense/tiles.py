"""A contraction in cache blocks, with a tile of its sums in registers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from tcompiler.ir.expr import accesses, type_of
from tcompiler.loops.builder import ONE, ZERO, constant, element, fold, increased, number, op, test
from tcompiler.loops.dense import flow
from tcompiler.loops.dense.packing import Panels
from tcompiler.loops.dense.tables import Tables
from tcompiler.loops.expressions import Expressions, Term, widened
from tcompiler.loops.ir import (
    FLAG,
    INDEX,
    Assign,
    If,
    Literal,
    Load,
    Op,
    Prefetch,
    Store,
    Type,
    Value,
    Var,
)
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.dense.mapping import Ahead, Axis

# The rows that are asked for ahead of a tile are taken in turn, a line of each.
_ROWS_AHEAD = 8
_FALSE = Literal(False, FLAG)


class Tiling:
    def __init__(self, expressions: Expressions, where: Tables) -> None:
        self.code, self.loops, self.expressions = expressions.code, expressions.loops, expressions
        self.where, self.nest = where, where.nest
        self.tiles, self.product = tiles, product = where.tiles, where.product
        code, dtype = self.code, type_of(product.left)
        self.height, self.width = tiles.rows.panel, tiles.columns.panel
        self.parts = 2 if dtype.kind == "c" else 1
        self.real = Type(np.finfo(dtype).dtype if dtype.kind == "c" else dtype)
        self.row = Type(self.real.dtype, self.width * self.parts)
        self.is_bare = self.nest.body == product.total

        self.left = tiles.left and Panels(expressions, where, product.left, tiles.rows, tiles.left)
        self.right = Panels(
            expressions, where, product.right, tiles.columns, tiles.right, self.parts
        )
        self.spilled = code.scratch("tile", dtype, self.height * self.width, zeroed=False)
        stored = [a for a in where.everything if a.free.isdisjoint(product.depth)]
        self.stores_evenly = where.evenness(tiles.columns, stored)
        adjacent = where.step(self.nest.target, product.columns[-1]) == ONE
        self.stores_directly = type_of(self.nest.body) == dtype and (adjacent or self.parts == 1)
        # For each axis: where its present block starts, its cells, and how many its tables hold.
        self.firsts: dict[Axis, Value] = {}
        self.counts: dict[Axis, Value] = {}
        self.listed: dict[Axis, Value] = {}
        if ahead := tiles.ahead:
            self.side = tiles.columns if ahead.access in accesses(product.right) else tiles.rows
            most = -(-self.side.block // ahead.across) * -(-tiles.depth.block // ahead.along)
            self.wishes = code.scratch("wishes", INDEX.dtype, most + 1, zeroed=False)
            self.asked, self.wished = code.declare("asked", ZERO), code.declare("wished", ZERO)

    def emit(self) -> None:
        self.loops.cells([self.product.batch] * bool(self.product.batch), self._member)

    @contextmanager
    def _blocks(self, axis: Axis) -> Iterator[Value]:
        start, stop = self.loops.span(axis.group)
        if self.product.chained(axis.group):
            tuples = self.code.number(self.product.cells(axis.group, self.nest.extents))
            stop = self.code.let("stop", op("min", stop, tuples))
        with flow.pieces(self.code, start, stop, axis.block) as (first, count):
            self.firsts[axis], self.counts[axis] = first, count
            self.listed[axis] = self.where.list_offsets(axis, first, count, stop)
            yield first

    def _member(self) -> None:
        code, tiles, counts = self.code, self.tiles, self.counts
        low, high = self.loops.span(self.product.depth)
        # Where the packed right block starts. If it is the only one, it is packed once.
        held = [code.declare("held", number(-1)) for _ in range(2)]
        with self._blocks(tiles.rows), self._blocks(tiles.depth) as start:
            depth = counts[tiles.depth]
            self.resumes = code.let("resumes", test("gt", start, low))
            self.finishes = code.let("finishes", test("eq", op("add", start, depth), high))
            if self.left:
                self._pack(self.left)
            elif tiles.ahead and self.side is tiles.rows:
                self._wish(tiles.ahead)
            with self._blocks(tiles.columns) as first:
                moved = test("or", test("ne", held[0], start), test("ne", held[1], first))
                if self.where.widths:
                    last = op("sub", counts[tiles.rows], ONE)
                    moved = test("and", moved, test("gt", self._columns(last), ZERO))
                with flow.only_if(code, moved):
                    self._pack(self.right)
                    code.emit(*map(Assign, held, (start, first)))
                with flow.each(code, ZERO, counts[tiles.rows], self.height, "row") as top:
                    self._tile_row(top)

    def _columns(self, row: Value) -> Value:
        """How many of the block's columns a row has, which in a staircase may be below zero."""
        columns, widths = self.tiles.columns, self.where.widths
        if widths is None:
            return self.counts[columns]
        return op(
            "min", op("sub", element(widths, row), self.firsts[columns]), self.counts[columns]
        )

    def _pack(self, panels: Panels) -> None:
        panels.pack(self.counts[panels.side], self.counts[self.tiles.depth])
        if self.tiles.ahead and panels.side is self.side:
            self._wish(self.tiles.ahead)

    def _wish(self, ahead: Ahead) -> None:
        """List an element in each line of the next block, in about the order of memory."""
        code = self.code
        axes = [(self.tiles.depth, ahead.along), (self.side, ahead.across)]

        def cells(axis: Axis) -> tuple[Value, Value]:
            count = self.counts[axis]
            return (count, self.listed[axis]) if axis.group == ahead.group else (ZERO, count)

        (outer, outer_step), (inner, inner_step) = sorted(axes, key=lambda axis: axis[1])
        code.emit(Assign(self.asked, ZERO), Assign(self.wished, ZERO))
        with flow.each(code, *cells(outer), outer_step) as slow:
            start = code.let("start", self.where.entry(ahead.access, outer, slow))
            with flow.each(code, *cells(inner), inner_step) as fast:
                offset = op("add", start, self.where.entry(ahead.access, inner, fast))
                code.emit(Store(element(self.wishes, self.wished), offset), increased(self.wished))

    def _tile_row(self, top: Value) -> None:
        code, tiles, depth = self.code, self.tiles, self.counts[self.tiles.depth]
        places = [op("add", top, number(n)) for n in range(self.height)]
        lefts = [self.left.panel(top)] if self.left else [*map(self._left_row, places)]
        results = [self._result_row(place) for place in places if self.stores_directly]
        asked = code.declare("asked", ZERO)
        last = op(
            "sub", op("min", op("add", top, number(self.height)), self.counts[tiles.rows]), ONE
        )
        with flow.each(code, ZERO, self._columns(last), self.width, "column") as panel:
            self._ask_for_result(places, results, panel)
            sums = [code.declare("total", constant(0, self.row)) for _ in places]
            right = self._reals(self.right.panel(panel))
            start: Value = ZERO
            for copies in dict.fromkeys((tiles.unroll, 1)):
                stop = code.let("stop", op("sub", depth, op("mod", depth, number(copies))))
                with flow.each(code, start, stop, copies) as step:
                    if start == ZERO:
                        self._ask_ahead(top, asked)
                    for copy in range(copies):
                        self._multiply(sums, lefts, right, op("add", step, number(copy)))
                start = stop
            self._store(sums, results, top, panel)

    def _left_row(self, place: Value) -> Var:
        (access,), where = accesses(self.product.left), self.where
        return self.code.shifted(where.origin(access), where.entry(access, self.tiles.rows, place))

    def _left_step(self, step: Value) -> Value:
        return self.where.entry(accesses(self.product.left)[0], self.tiles.depth, step)

    def _ask_ahead(self, top: Value, asked: Var) -> None:
        """Ask for one more of the lines that are needed soon, so that memory works while we do."""

        def ask(place: Load, counter: Var, last: Value) -> None:
            following = op("min", op("add", counter, ONE), last)
            self.code.emit(Prefetch(place), Assign(counter, following))

        if ahead := self.tiles.ahead:
            place = element(self.where.origin(ahead.access), element(self.wishes, self.asked))
            ask(place, self.asked, self.wished)
        if self.tiles.asks_for_rows:
            below = op("add", top, number(self.height))
            if self.left:
                place = element(self.left.panel(below), op("mul", asked, number(self.height)))
            else:
                row = self._left_row(op("add", below, op("bits", asked, number(_ROWS_AHEAD - 1))))
                place = element(row, self._left_step(asked))
            ask(place, asked, op("sub", self.counts[self.tiles.depth], ONE))

    def _ask_for_result(self, places: list[Value], rows: list[Var], panel: Value) -> None:
        if not (self.tiles.result_ahead and rows):
            return
        down, on = map(number, self.tiles.result_ahead)
        if down != ZERO:
            rows = [self._result_row(op("add", place, down)) for place in places]
        tile = self._result_tile(rows, op("add", panel, on))
        if step := (last := tile[-1]).step:
            # The tile's lines then lie along its columns.
            lanes = (op("add", last.offset, op("mul", step, number(n))) for n in range(self.width))
            tile = [element(last.buffer, lane) for lane in lanes]
        self.code.emit(*map(Prefetch, tile))

    def _multiply(self, sums: list[Var], lefts: list[Var], right: Var, step: Value) -> None:
        code, step = self.code, self.code.let("p", step)
        if self.left:
            first = code.shifted(lefts[0], op("mul", step, number(self.height)))
            scalars = [element(first, number(n)) for n in range(self.height)]
        else:
            along = code.let("offset", self._left_step(step))
            scalars = [element(left, along) for left in lefts]
        for part in range(self.parts):
            count = op("add", op("mul", step, number(self.parts)), number(part))
            row = code.let("v", Load(right, op("mul", count, number(self.row.lanes)), self.row))
            for total, left in zip(sums, scalars, strict=True):
                scalar = Op(("real", "imag")[part], (left,), self.real) if self.parts > 1 else left
                scale = widened(scalar, self.row.lanes)
                if self.real.dtype.kind == "f":
                    code.emit(Assign(total, op("fma", scale, row, total)))
                else:
                    code.emit(increased(total, op("mul", scale, row)))

    def _reals(self, buffer: Var) -> Var:
        if self.parts == 1:
            return buffer
        return self.code.declare("reals", Op("real_parts", (buffer,), self.real))

    def _result_row(self, place: Value) -> Var:
        target, where = self.nest.target, self.where
        offset = where.entry(target, self.tiles.rows, place)
        return self._reals(self.code.shifted(where.origin(target), offset))

    def _result_tile(self, rows: list[Var], panel: Value) -> list[Load]:
        """A tile of the result, as a vector of reals in each of its rows."""
        target, columns = self.nest.target, self.tiles.columns
        offset = op("mul", self.where.entry(target, columns, panel), number(self.parts))
        offset, step = self.code.let("offset", offset), self.where.step(target, columns.group[-1])
        return [Load(row, offset, self.row, None if step == ONE else step) for row in rows]

    def _is_aligned(self, tile: list[Load]) -> Value:
        """Whether a tile starts a cache line, and each of its rows a register."""
        size = self.real.dtype.itemsize
        register = math.gcd(self.row.lanes * size, CACHE_LINE)
        rows = [Op("address", (row.buffer,), INDEX) for row in tile]
        corner = op("add", rows[0], op("mul", tile[0].offset, number(size)))
        spare = [op("bits", row, number(register - 1)) for row in rows]
        return test("eq", fold("add", [*spare, op("bits", corner, number(CACHE_LINE - 1))]), ZERO)

    def _is_even(self, row: Value, panel: Value) -> Value:
        """Whether a row, and so any after it, can store all of a panel by equal steps."""
        even = element(self.stores_evenly, panel)
        whole = test("le", op("add", panel, number(self.width)), self._columns(row))
        return test("and", even, whole) if self.where.widths else even

    def _store(self, sums: list[Var], rows: list[Var], top: Value, panel: Value) -> None:
        code = self.code
        pending = code.declare("pending", Literal(True, FLAG))
        if self.stores_directly:
            direct = self._is_even(top, panel)
            if not self.is_bare:
                direct = test("and", direct, test("eq", self.finishes, _FALSE))
            with flow.only_if(code, direct):
                tile = self._result_tile(rows, panel)
                # Rows past the last are the last again, so all are loaded before any is stored.
                with flow.only_if(code, self.resumes):
                    code.emit(*map(increased, sums, tile))
                if self.tiles.streams:
                    with flow.only_if(code, self._is_aligned(tile)):
                        code.emit(*(Store(*pair, True) for pair in zip(tile, sums, strict=True)))
                        code.emit(Assign(pending, _FALSE))
                with flow.only_if(code, pending):
                    code.emit(*map(Store, tile, sums), Assign(pending, _FALSE))
        with flow.only_if(code, pending):
            self._finish(sums, top, panel)

    def _finish(self, sums: list[Var], top: Value, panel: Value) -> None:
        """Store a tile that is cut short or uneven, or that has work left to be done on it."""
        code, tiles, width = self.code, self.tiles, number(self.width)

        def finish(column: Value, lanes: int) -> None:
            with self.where.at_cell(tiles.columns, column, lanes) as scope:
                spilled = op("add", op("mul", row, width), op("sub", column, panel))
                kind = Type(self.spilled.type.dtype, lanes)
                total = code.declare("total", Load(self.spilled, spilled, kind))
                result = self.where.dense_element(self.nest.target)
                if total.type == result.type:
                    with flow.only_if(code, self.resumes):
                        code.emit(increased(total, result))
                    code.emit(Store(result, total))
                if not self.is_bare:
                    scope.known[self.product.total], first = Term(total), len(scope.statements)
                    code.emit(Store(result, self.expressions.term(self.nest.body).value))
                    scope.statements[first:] = [If(self.finishes, tuple(scope.statements[first:]))]

        reals = self._reals(self.spilled)
        for n, total in enumerate(sums):
            code.emit(Store(Load(reals, number(n * self.row.lanes), self.row), total))
        height = op("min", number(self.height), op("sub", self.counts[tiles.rows], top))
        in_lanes = tiles.finishes_in_lanes and not (self.is_bare and self.stores_directly)
        with (
            flow.each(code, ZERO, height) as row,
            self.where.at_cell(tiles.rows, place := code.let("row", op("add", top, row))),
        ):
            end = code.let("stop", op("min", op("add", panel, width), self._columns(place)))
            even = self._is_even(place, panel) if in_lanes else None
            flow.across(code, (panel, end), self.width, even, finish)
