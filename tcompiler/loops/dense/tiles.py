"""A contraction in cache blocks, with a tile of its sums in registers.

Complex products use real lanes: each row of the right factor is packed twice, once multiplied by i,
and the two are scaled by the real and the imaginary part of the left factor.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from tcompiler.ir.expr import Access, accesses, type_of
from tcompiler.loops.builder import (
    ONE,
    ZERO,
    Scope,
    constant,
    element,
    fold,
    increased,
    number,
    op,
    test,
)
from tcompiler.loops.dense.tables import Tables
from tcompiler.loops.expressions import Expressions, Term, widened
from tcompiler.loops.ir import (
    FLAG,
    INDEX,
    Assign,
    For,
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
from tcompiler.planner.dense.mapping import Group, Tiles

# The rows that are asked for ahead of a tile are taken in turn, a line of each.
_ROWS_AHEAD = 8


class Tiling:
    def __init__(self, expressions: Expressions, where: Tables, tiles: Tiles) -> None:
        self.code, self.loops, self.expressions = expressions.code, expressions.loops, expressions
        self.where, self.tiles, self.nest, self.product = where, tiles, where.nest, where.product
        code, dtype = self.code, type_of(self.product.left)
        self.parts = 2 if dtype.kind == "c" else 1
        self.real = Type(np.finfo(dtype).dtype if dtype.kind == "c" else dtype)
        self.row = Type(self.real.dtype, tiles.width * self.parts)
        self.width = number(tiles.width)
        self.is_bare = self.nest.body == self.product.total

        def scratch(stem: str, length: int) -> Var:
            return code.scratch(stem, dtype, length, zeroed=False)

        self.right = scratch("right", tiles.depth_block * tiles.column_block * self.parts)
        self.spilled = scratch("tile", tiles.height * tiles.width)
        if tiles.packs_left:
            # An odd number of lines, so that the rows of a tile fall in different sets.
            line = CACHE_LINE // dtype.itemsize
            pitch = (-(-tiles.depth_block // line) | 1) * line
            self.left = scratch("left", tiles.row_block * pitch)
            self.pitch = code.number(pitch)
        # For each panel, whether the result, and the right factor, move by equal steps across it.
        self.stores_evenly, self.loads_evenly = (
            code.scratch("even", FLAG.dtype, tiles.column_block, zeroed=False) for _ in range(2)
        )
        adjacent = where.step(self.nest.target, self.product.columns[-1]) == ONE
        self.stores_directly = type_of(self.nest.body) == dtype and (adjacent or self.parts == 1)

    def emit(self) -> None:
        self.loops.cells([self.product.batch] * bool(self.product.batch), self._member)

    @contextmanager
    def _each(self, start: Value, stop: Value, step: int = 1, stem: str = "p") -> Iterator[Var]:
        counter = self.code.variable(stem, INDEX)
        with self.code.inside(Scope()) as scope:
            yield counter
        self.code.emit(For(counter, start, stop, step, tuple(scope.statements)))

    @contextmanager
    def _only_if(self, flag: Value) -> Iterator[None]:
        with self.code.inside(Scope()) as scope:
            yield
        self.code.emit(If(flag, tuple(scope.statements)))

    @contextmanager
    def _at(self, group: Group, place: Value, width: int = 0) -> Iterator[Scope]:
        with self.where.at_cell(group, place, width) as scope:
            yield scope
        self.code.emit(*scope.statements)

    @contextmanager
    def _pieces(self, start: Value, stop: Value, size: int) -> Iterator[tuple[Value, Value]]:
        """A loop over pieces of a range: where each starts, and how long it is."""
        code, most = self.code, self.code.number(size)
        count = op("floordiv", op("add", op("sub", stop, start), op("sub", most, ONE)), most)
        with self._each(ZERO, count, stem="block") as piece:
            first = code.let("first", op("add", start, op("mul", piece, most)))
            yield first, code.let("count", op("min", most, op("sub", stop, first)))

    @contextmanager
    def _blocks(self, group: Group) -> Iterator[tuple[Value, Value]]:
        with self._pieces(*self.loops.span(group), self.where.blocks[group]) as (first, count):
            self.where.list_offsets(group, first, count)
            yield first, count

    def _member(self) -> None:
        code, product = self.code, self.product
        low, high = self.loops.span(product.depth)
        with self._blocks(product.rows) as (_, rows), self._blocks(product.depth) as (start, depth):
            self.resumes = code.let("resumes", test("gt", start, low))
            self.finishes = code.let("finishes", test("eq", op("add", start, depth), high))
            if self.tiles.packs_left:
                self._pack_left(rows, depth)
            with self._blocks(product.columns) as (first, columns):
                self._pack_right(first, columns, depth)
                with self._each(ZERO, rows, self.tiles.height, "row") as top:
                    self._tile_row(top, rows, columns, depth)

    def _pack_left(self, rows: Value, depth: Value) -> None:
        product = self.product
        with (
            self._pieces(ZERO, depth, self.tiles.left_chunk) as (start, count),
            self._each(
                ZERO, op("add", rows, op("mod", op("neg", rows), number(self.tiles.height)))
            ) as row,
            self._at(product.rows, row),
            self._each(start, op("add", start, count)) as step,
            self._at(product.depth, step),
        ):
            place = element(self.left, op("add", op("mul", row, self.pitch), step))
            self.code.emit(Store(place, self.expressions.term(product.left).value))

    def _is_even(self, among: list[Access], first: Value, panel: Value, columns: Value) -> Value:
        """Whether a panel is whole, and lies within one run of these accesses."""
        run = self.where.run_length(self.product.columns, among)
        end = op("add", op("mod", op("add", first, panel), run), self.width)
        return test("and", test("le", end, run), test("le", op("add", panel, self.width), columns))

    def _pack_right(self, first: Value, columns: Value, depth: Value) -> None:
        code, product, tiles = self.code, self.product, self.tiles
        stored = [a for a in self.where.everything if a.free.isdisjoint(product.depth)]
        with self._each(ZERO, columns, tiles.width, "column") as panel:
            for flags, among in (
                (self.stores_evenly, stored),
                (self.loads_evenly, accesses(product.right)),
            ):
                code.emit(Store(element(flags, panel), self._is_even(among, first, panel, columns)))

        def pack(column: Value, width: int) -> None:
            # A panel that reaches past the last column repeats it, and those sums are not stored.
            read = code.let("column", op("min", column, op("sub", columns, ONE)))
            with (
                self._at(product.columns, read, width),
                self._each(start, op("add", start, count)) as step,
                self._at(product.depth, step),
            ):
                place = op("add", self._packed_row(panel, depth, step), op("sub", column, panel))
                packed = self.expressions.term(product.right).value
                code.emit(Store(Load(self.right, place, packed.type), packed))
                if self.parts == 2:
                    turned = Op("times_i", (packed,), packed.type)
                    code.emit(Store(element(self.right, op("add", place, self.width)), turned))

        with (
            self._pieces(ZERO, depth, tiles.right_chunk) as (start, count),
            self._each(ZERO, columns, tiles.width, "column") as panel,
        ):
            end = op("add", panel, self.width)
            self._across(panel, end, self.loads_evenly if tiles.packs_in_lanes else None, pack)

    def _across(
        self, panel: Value, end: Value, flags: Var | None, body: Callable[[Value, int], None]
    ) -> None:
        """A panel in lanes if its flag allows, and otherwise column by column."""
        start = panel
        if flags:
            even = self.code.let("even", element(flags, panel))
            with self._only_if(even):
                body(panel, self.tiles.width)
            start = self.code.let("start", op("select", even, end, panel))
        with self._each(start, end, stem="column") as column:
            body(column, 0)

    def _packed_row(self, panel: Value, depth: Value, step: Value) -> Value:
        row = op("add", op("mul", panel, depth), op("mul", step, self.width))
        return op("mul", row, number(self.parts))

    def _tile_row(self, top: Value, rows: Value, columns: Value, depth: Value) -> None:
        code, tiles = self.code, self.tiles
        places = [code.let("row", op("add", top, number(n))) for n in range(tiles.height)]
        lefts, asked = [*map(self._left_row, places)], code.declare("p", ZERO)
        result_rows = [self._result_row(place) for place in places if self.stores_directly]
        with self._each(ZERO, columns, tiles.width, "column") as panel:
            results = self._results(result_rows, panel)
            code.emit(*(Prefetch(row) for row in results if row.step is None))
            sums = [code.declare("total", constant(0, self.row)) for _ in places]
            first = code.shifted(self.right, self._packed_row(panel, depth, ZERO))
            start: Value = ZERO
            for copies in dict.fromkeys((tiles.unroll, 1)):
                stop = code.let("stop", op("sub", depth, op("mod", depth, number(copies))))
                with self._each(start, stop, copies) as step:
                    if start == ZERO:
                        self._ask_ahead(top, asked, depth)
                    for copy in range(copies):
                        self._multiply(sums, lefts, first, op("add", step, number(copy)))
                start = stop
            self._store(sums, results, places[0], rows, panel, columns)

    def _left_row(self, place: Value) -> Var:
        if self.tiles.packs_left:
            return self.code.shifted(self.left, op("mul", place, self.pitch))
        (access,) = accesses(self.product.left)
        with self._at(self.product.rows, place):
            offset = self.where.offset(access, self.product.rows)
            return self.code.shifted(self.where.origin(access), offset)

    def _left_step(self, step: Value) -> Value:
        if self.tiles.packs_left:
            return step
        with self._at(self.product.depth, step):
            return self.where.offset(accesses(self.product.left)[0], self.product.depth)

    def _ask_ahead(self, top: Value, asked: Var, depth: Value) -> None:
        """Ask for one more line of the next tile's rows, so that memory works while we do."""
        turn = op("bits", asked, number(_ROWS_AHEAD - 1))
        row = self._left_row(fold("add", [top, number(self.tiles.height), turn]))
        self.code.emit(Prefetch(element(row, self._left_step(asked))))
        self.code.emit(Assign(asked, op("min", op("add", asked, ONE), op("sub", depth, ONE))))

    def _multiply(self, sums: list[Var], lefts: list[Var], panel: Var, step: Value) -> None:
        code, step = self.code, self.code.let("p", step)
        along, reals = self._left_step(step), self._reals(panel)
        for part in range(self.parts):
            place = op(
                "mul",
                op("add", op("mul", step, number(self.parts)), number(part)),
                number(self.row.lanes),
            )
            right = code.let("v", Load(reals, place, self.row))
            for total, left in zip(sums, lefts, strict=True):
                scalar: Value = element(left, along)
                if self.parts == 2:
                    scalar = Op(("real", "imag")[part], (scalar,), self.real)
                scale = widened(scalar, self.row.lanes)
                if self.real.dtype.kind == "f":
                    code.emit(Assign(total, op("fma", scale, right, total)))
                else:
                    code.emit(increased(total, op("mul", scale, right)))

    def _reals(self, buffer: Var) -> Var:
        if self.parts == 1:
            return buffer
        return self.code.declare("reals", Op("real_parts", (buffer,), self.real))

    def _result_row(self, place: Value) -> Var:
        target, rows = self.nest.target, self.product.rows
        with self._at(rows, place):
            return self._reals(
                self.code.shifted(self.where.origin(target), self.where.offset(target, rows))
            )

    def _results(self, rows: list[Var], panel: Value) -> list[Load]:
        """The result's tile, as a vector of reals in each of its rows."""
        target, columns = self.nest.target, self.product.columns
        with self._at(columns, panel):
            offset = op("mul", self.where.offset(target, columns), number(self.parts))
        step = self.where.step(target, columns[-1])
        return [Load(row, offset, self.row, None if step == ONE else step) for row in rows]

    def _store(
        self,
        sums: list[Var],
        results: list[Load],
        top: Value,
        rows: Value,
        panel: Value,
        columns: Value,
    ) -> None:
        code, product, tiles = self.code, self.product, self.tiles
        direct: Value = Literal(False, FLAG)
        if self.stores_directly:
            direct = element(self.stores_evenly, panel)
            if not self.is_bare:
                direct = test("and", direct, test("eq", self.finishes, Literal(False, FLAG)))
            with self._only_if(direct := code.let("direct", direct)):
                # Rows past the last are the last again, so all are loaded before any is stored.
                with self._only_if(self.resumes):
                    code.emit(*map(increased, sums, results))
                code.emit(*map(Store, results, sums))

        def finish(column: Value, width: int) -> None:
            with self._at(product.columns, column, width) as scope:
                spilled = op("add", op("mul", row, self.width), op("sub", column, panel))
                total = code.declare(
                    "total", Load(self.spilled, spilled, Type(self.spilled.type.dtype, width))
                )
                result = self.where.dense_element(self.nest.target)
                if total.type == result.type:
                    with self._only_if(self.resumes):
                        code.emit(increased(total, result))
                    code.emit(Store(result, total))
                if not self.is_bare:
                    scope.known[product.total], first = Term(total), len(scope.statements)
                    code.emit(Store(result, self.expressions.term(self.nest.body).value))
                    scope.statements[first:] = [If(self.finishes, tuple(scope.statements[first:]))]

        with self._only_if(test("eq", direct, Literal(False, FLAG))):
            reals = self._reals(self.spilled)
            for n, total in enumerate(sums):
                code.emit(Store(Load(reals, number(n * self.row.lanes), self.row), total))
            end = code.let("stop", op("min", op("add", panel, self.width), columns))
            height = op("min", number(tiles.height), op("sub", rows, top))
            in_lanes = tiles.finishes_in_lanes and not (self.is_bare and self.stores_directly)
            with (
                self._each(ZERO, height) as row,
                self._at(product.rows, code.let("row", op("add", top, row))),
            ):
                self._across(panel, end, self.stores_evenly if in_lanes else None, finish)
