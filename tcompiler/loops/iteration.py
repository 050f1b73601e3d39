"""The loops of a nest: over every coordinate, in lanes, or along one or more sparse levels."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tcompiler.ir.expr import Access, Orderings, walk
from tcompiler.loops.addressing import Addressing, Node
from tcompiler.loops.builder import (
    ONE,
    ZERO,
    Builder,
    Scope,
    all_of,
    cast,
    element,
    fold,
    guarded,
    number,
    op,
)
from tcompiler.loops.ir import (
    INDEX,
    For,
    Load,
    Op,
    Prefetch,
    Role,
    Statement,
    Type,
    Value,
    Var,
)
from tcompiler.loops.keys import Cursor, Keys
from tcompiler.loops.merges import Body, Merge
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.cuts import WINDOW
from tcompiler.planner.loop import Loop
from tcompiler.records import record, replace

# Entries between asking for a row and using it: about the latency of memory.
_LOOK_AHEAD = 24
# The same for a sparse row, which takes longer to use; the processor follows a long one itself.
_ROWS_AHEAD, _MOST_LINES = 8, 2


@record(frozen=False)
class Iteration:
    code: Builder
    where: Addressing
    # False in a function that only asks how long the innermost loops would be.
    reads_rows: bool = True

    def loop(self, loop: Loop, body: Body) -> None:
        body = self._only_where_found(loop, body)
        if loop.whole:
            body(0)
        elif loop.widths:
            self._panels(loop, body)
        elif self.where.nest.split.by_length and loop == self.where.nest.split.loops[0]:
            self._roots_by_length(loop, body)
        elif loop.unrolled and not self._task_range(loop):
            self._written_out(loop, body)
        elif not loop.drivers:
            self._every_coordinate(loop, body)
        elif len(loop.drivers) > 1:
            Merge(self.code, self.where, loop).union(self._cursors(loop), body)
        elif loop.intersected:
            Merge(self.code, self.where, loop).intersection(self._cursors(loop), body)
        else:
            self._one_level(loop, body)

    def nested(self, loops: Sequence[Loop], innermost: Callable[[], None]) -> None:
        if loops:
            self.loop(loops[0], lambda _: self.nested(loops[1:], innermost))
        else:
            innermost()

    def most_trips(self, loop: Loop) -> Value:
        """A bound on the trips that a scalar loop would take from here."""
        if not loop.drivers:
            start, stop = self.span(loop.indices)
            return op("sub", stop, start)
        lengths = [cursor.length for cursor in self._cursors(loop)]
        return op("max", ZERO, fold("min" if loop.intersected else "add", lengths))

    def _only_where_found(self, loop: Loop, body: Body) -> Body:
        def guarded_body(copy: int) -> None:
            scope = self.code.scopes[-1]
            nodes = {(x.access, x.depth): self.where.node(x.access, x.depth) for x in loop.required}
            scope.known.update({level: Node(node.place) for level, node in nodes.items()})
            first, found = len(scope.statements), all_of(node.found for node in nodes.values())
            body(copy)
            scope.statements[first:] = guarded(found, *scope.statements[first:])

        return guarded_body if loop.required else body

    def _cursors(self, loop: Loop) -> list[Cursor]:
        """The task's part of each level that a loop walks: its drivers', then the others."""
        task, cursors = self._task_range(loop), []
        for n, access in enumerate(loop.drivers):
            depth = self.level_of(access, loop)
            cuts_roots = not depth and len(loop.drivers) == 1
            start, stop = task if task and cuts_roots else self.where.children(access, depth)
            if task and len(loop.drivers) > 1:
                # The tasks of a union are ranges of coordinates, and not of one driver's nodes.
                keys, whole = Keys(self.where, loop.indices), Cursor(access, depth, start, stop)
                _, _, start, stop = keys.between(whole, *map(keys.of_cell, task))
            elif task and depth:
                start, stop = op("max", start, task[0]), op("min", stop, task[1])
            start = self.code.let("start", start)
            if loop.at_most:
                stop = op("max", start, op("min", stop, self._end_in_level(loop, access, depth)))
            fellows = loop.fellows[n] if loop.fellows else ()
            if alive := all_of(self.where.node(x.access, x.depth).found for x in fellows):
                stop = op("select", alive, stop, start)
            cursors.append(Cursor(access, depth, start, self.code.let("stop", stop)))
        for level in loop.intersected:
            span = self.where.children(level.access, level.depth)
            cursors.append(Cursor(level.access, level.depth, *span))
        return cursors

    def _end_in_level(self, loop: Loop, access: Access, depth: int) -> Value:
        """The first node of a driver whose coordinate is past the loop's bound."""
        bound = loop.at_most[-1]
        above = self.where.level_subscripts(access)[:depth]
        for other in self.where.nest.loops:
            for twin in other.drivers if other.indices == (bound,) else ():
                # The outer loop walks the very same nodes.
                levels = self.where.level_subscripts(twin)[: depth + 1]
                if (
                    twin.name == access.name
                    and levels == [*above, (bound,)]
                    and len(other.drivers) == 1
                ):
                    return op("add", self.where.node(twin, depth).place, ONE)
        span, column = self.where.children(access, depth), self.where.coordinates(access, depth)
        return Op("search", (column, *span, op("add", self.code.index(bound), ONE)), INDEX)

    def _within_bound(self, loop: Loop, start: Value, stop: Value) -> Value:
        """Where a loop over coordinates stops."""
        if not loop.at_most:
            return stop
        end = op("add", self.code.index(loop.at_most[-1]), ONE)
        cut = loop in self.where.nest.split.loops
        return self.code.let("stop", op("max", start, op("min", stop, end)) if cut else end)

    def level_of(self, access: Access, loop: Loop) -> int:
        return self.where.level_subscripts(access).index(loop.indices)

    def never_empty(self, loop: Loop) -> bool:
        """Whether a loop walks the children of a compressed node that is known to be there."""
        if len(loop.drivers) != 1 or loop.required or loop.at_most:
            return False
        if not (depth := self.level_of(loop.drivers[0], loop)):
            return False
        format = self.where.tensors[loop.drivers[0].name].format
        assert format is not None
        certain = self.where.node(loop.drivers[0], depth - 1).found is None
        return certain and not format.levels[depth - 1].dense

    def _task_range(self, loop: Loop) -> tuple[Value, Value] | None:
        cut = self.where.nest.split.loops
        if loop not in cut:
            return None
        return self.where.strip.span if self.where.strip else self.code.task_range(cut.index(loop))

    def _index(self, index: str) -> Var:
        return Var(self.where.index_names[index], INDEX)

    def span(self, indices: tuple[str, ...]) -> tuple[Value, Value]:
        """The task's range of the cells of some indices that no sparse level drives."""
        cut = (loop for loop in self.where.nest.split.loops if loop.indices == indices)
        whole = ZERO, fold("mul", map(self.where.extent, indices))
        return next(filter(None, map(self._task_range, cut)), whole)

    def cells(self, groups: Sequence[tuple[str, ...]], innermost: Callable[[], None]) -> None:
        self.nested([Loop(group) for group in groups], innermost)

    def _every_coordinate(self, loop: Loop, body: Body) -> None:
        start, stop = self.span(loop.indices)
        stop, single = self._within_bound(loop, start, stop), len(loop.indices) == 1
        counter = self._index(loop.indices[0]) if single else self.code.variable("cell", INDEX)
        with self.code.inside(Scope(ascending=single)) as scope:
            if single:
                self._prefetch_gathers(loop.indices[0], counter)
                scope.indices[loop.indices[0]] = counter
            else:
                self.where.bind_cell(loop.indices, counter)
            body(0)
        self.code.emit(For(counter, start, stop, 1, tuple(scope.statements)))

    def _written_out(self, loop: Loop, body: Body) -> None:
        for coordinate in range(self.where.nest.extents[loop.indices[0]]):
            with self.code.inside(Scope({loop.indices[0]: number(coordinate)})) as scope:
                body(0)
            self.code.emit(*scope.statements)

    def _whole_steps(self, start: Value, stop: Value, step: int) -> Value:
        """Where a loop from `start` ends if it takes only whole steps."""
        if step == 1:
            return stop
        length = stop if start == ZERO else op("sub", stop, start)
        return self.code.let("stop", op("sub", stop, op("mod", length, number(step))))

    def _panels(self, loop: Loop, body: Body) -> None:
        (index,) = loop.indices
        start, stop = self._task_range(loop) or (ZERO, self.where.extent(index))
        stop = self._within_bound(loop, start, stop)
        # A tuple whose last coordinate repeats has fewer orderings, so no panel may take it.
        counted = (node for node in walk(self.where.nest.body) if isinstance(node, Orderings))
        short = stop
        if any(index in node.free for node in counted):
            short = self.code.let("stop", op("max", start, op("sub", stop, ONE)))
        for width in loop.widths:
            end = self._whole_steps(start, short if width > 1 else stop, width)
            with self.code.inside(Scope({index: self._index(index)}, {index: width})) as scope:
                body(0)
            self.code.emit(For(self._index(index), start, end, width, tuple(scope.statements)))
            start = end

    def _one_level(self, loop: Loop, body: Body) -> None:
        ((access, depth, start, stop),) = self._cursors(loop)
        format = self.where.tensors[access.name].format
        assert format is not None
        ascending = len(loop.indices) == 1 and not (format.tiling and depth == 0)
        for copies in dict.fromkeys((loop.interleave, 1)):
            end, first = self._whole_steps(start, stop, copies), self.code.variable("p", INDEX)
            statements: list[Statement] = []
            for copy in range(copies):
                with self.code.inside(Scope(ascending=ascending)) as scope:
                    place = self.code.let("p", op("add", first, number(copy)))
                    if copy == 0 and depth == len(format.spine) - 1:
                        self._prefetch_rows(loop, place)
                    if loop.fetches and self.reads_rows:
                        self._prefetch_sparse_rows(loop, place)
                    if copy == 1 and access == self.where.nest.split.access:
                        self._prefetch_leaves(op("add", first, number(WINDOW)))
                    self._enter_node(scope, loop, place, f"_{copy}" * bool(copy))
                    body(copy)
                statements += scope.statements
            self.code.emit(For(first, start, end, copies, tuple(statements)))
            start = end

    def _enter_node(self, scope: Scope, loop: Loop, place: Value, suffix: str = "") -> None:
        (access,) = loop.drivers
        depth = self.level_of(access, loop)
        scope.known[access, depth] = Node(place)
        for column, index in enumerate(loop.indices):
            self.where.bind(index, self.where.coordinate(access, depth, place, column), suffix)

    def _ahead(self, loop: Loop, place: Value, distance: int) -> Value:
        last = self.where.last_node(loop.drivers[0], self.level_of(loop.drivers[0], loop))
        return self.code.let("p", op("min", op("add", place, number(distance)), last))

    def _prefetch_sparse_rows(self, loop: Loop, place: Value) -> None:
        """Ask for the start of a row that is far ahead, and for the entries of a nearer one."""
        code, where, (driver,) = self.code, self.where, loop.drivers
        depth, column = self.level_of(driver, loop), len(loop.indices) - 1
        far, near = (
            where.coordinate(driver, depth, self._ahead(loop, place, distance), column)
            for distance in (2 * _ROWS_AHEAD, _ROWS_AHEAD)
        )
        for level in loop.fetches:
            code.emit(Prefetch(element(where.start_buffer(level.access, 1), far)))
            first = code.let("start", where.starts(level.access, 1, near))
            if len(where.level_subscripts(level.access)) == 2:
                arrays = where.leaf_arrays(level.access, first)
            else:
                arrays = [element(where.coordinates(level.access, 1), first)]
            for array in arrays:
                lines = min(level.length * array.type.dtype.itemsize / CACHE_LINE, _MOST_LINES)
                lanes = math.ceil(lines + 0.5) * CACHE_LINE // array.type.dtype.itemsize
                code.emit(Prefetch(replace(array, type=Type(array.type.dtype, lanes))))

    def _prefetch_rows(self, loop: Loop, place: Value) -> None:
        nest, code = self.where.nest, self.code
        walked = [access for access in nest.prefetched if not access.children]
        if not walked or loop.drivers != (nest.split.access,):
            return
        bound = {index for scope in code.scopes for index in scope.indices}.union(loop.indices)
        with code.inside(Scope()) as scope:
            self._enter_node(scope, loop, self._ahead(loop, place, _LOOK_AHEAD), "_soon")
            rows = [self.where.dense_element(a) for a in walked if a.free <= bound]
            scope.statements += [Prefetch(row) for row in rows if row.step is None]
        code.emit(*scope.statements)

    def _prefetch_gathers(self, index: str, counter: Value) -> None:
        """Ask for the start of each row that an index operand selects some trips later."""
        code, nest = self.code, self.where.nest
        bound = {name for scope in code.scopes for name in scope.indices} | {index}
        for access in nest.prefetched:
            selecting = frozenset[str]().union(*(gather.free for gather in access.children))
            later = access.free - bound
            if index not in selecting or later & selecting or not all(map(nest.extents.get, later)):
                continue
            if "soon" not in (known := code.scopes[-1].known):
                last = op("sub", self.where.extent(index), ONE)
                known["soon"] = code.let(
                    "soon", op("min", op("add", counter, number(_LOOK_AHEAD)), last)
                )
            with code.inside(Scope({index: known["soon"]} | dict.fromkeys(later, ZERO))) as scope:
                for inner in (x for x in nest.loops if x.widths and x.indices[0] in later):
                    scope.widths[inner.indices[0]] = inner.widths[0]
                if (row := self.where.dense_element(access)).step is None:
                    code.emit(Prefetch(row))
            code.emit(*scope.statements)

    def _prefetch_leaves(self, place: Value) -> None:
        nest = self.where.nest
        if nest.prefetches_leaves and nest.split.access:
            arrays = self.where.leaf_arrays(nest.split.access, self.code.let("p", place))
            self.code.emit(*map(Prefetch, arrays))

    def _roots_by_length(self, loop: Loop, body: Body) -> None:
        code, task, step = self.code, self._task_range(loop), self.code.variable("step", INDEX)
        access = self.where.nest.split.access
        assert task is not None
        assert access is not None
        visits = code.parameter("visits", Type(np.dtype(np.uint8)), Role.VISITS)
        with code.inside(Scope()) as scope:
            next_window = op("min", fold("add", [task[0], step, number(WINDOW)]), task[1])
            self._prefetch_leaves(self.where.starts(access, 1, next_window))
            window = op("add", task[0], op("bits", step, number(-WINDOW)))
            place = op("add", window, cast(Load(visits, step, visits.type), INDEX))
            if loop.drivers:
                self._enter_node(scope, loop, code.let("p", place))
            else:
                self.where.bind(loop.indices[0], place)
            body(0)
        code.emit(For(step, ZERO, op("sub", task[1], task[0]), 1, tuple(scope.statements)))
