"""Loops that walk several sparse levels at once: their union, or their intersection."""

from collections.abc import Callable, Sequence

import numpy as np

from tcompiler.lazy import lazy
from tcompiler.loops.addressing import Addressing, Node
from tcompiler.loops.builder import (
    ONE,
    Builder,
    Scope,
    cast,
    element,
    fold,
    increased,
    number,
    op,
    test,
    where,
)
from tcompiler.loops.ir import (
    FLAG,
    INDEX,
    Assign,
    For,
    If,
    Literal,
    Statement,
    Store,
    Type,
    Value,
    Var,
    While,
)
from tcompiler.loops.keys import Cursor, Keys
from tcompiler.planner.loop import Find, Loop
from tcompiler.records import record
from tcompiler.storage.elements import MAX_EXTENT, POSITION

# One level must be this many times as long as another for galloping to beat a walk, or a map.
_SKEW = {Find.MERGE: 12, Find.MAP: 32}
# With more levels than this, one soon runs out, and a loop for when none has would seldom run.
_MOST_IN_STEP = 4
_UNSIGNED = Type(np.dtype(np.uint64))

# Writes one copy of a loop's body. Its argument numbers the copies of an interleaved loop.
Body = Callable[[int], None]


@record(frozen=False)
class Merge:
    code: Builder
    where: Addressing
    loop: Loop

    @lazy
    def keys(self) -> Keys:
        return Keys(self.where, self.loop.indices)

    def union(self, cursors: Sequence[Cursor], body: Body) -> None:
        places = [self.code.declare("p", cursor.start) for cursor in cursors]
        last = self._any_of(cursors, places, body, all_left=False)
        if len(cursors) <= _MOST_IN_STEP and not _has_loop(last.body):
            # Operands often have one pattern, and a branch that is predicted beats none at all.
            first, *others = map(self.keys.at, cursors, places)
            alike = fold(
                "and", [_all_left(cursors, places), *(test("eq", first, x) for x in others)]
            )
            self.code.emit(While(alike, tuple(self._in_step(cursors, places, body))))
            self.code.emit(self._any_of(cursors, places, body, all_left=True))
            if len(cursors) == 2:
                for order in (1, -1):
                    self.code.emit(self._rest(cursors[::order], places[::order], body))
                return
        self.code.emit(last)

    def _rest(self, cursors: Sequence[Cursor], places: list[Var], body: Body) -> For:
        """What is left of one level when the other has run out. No step waits for the last."""
        (own, other), place = cursors, self.code.variable("p", INDEX)
        with self.code.inside(self._trip()) as scope:
            self.keys.bind(self.keys.coordinates(own, place))
            scope.known[own.access, own.depth] = Node(place)
            scope.known[other.access, other.depth] = Node(places[1], Literal(False, FLAG))
            body(0)
        return For(place, places[0], own.stop, 1, tuple(scope.statements))

    def intersection(self, cursors: Sequence[Cursor], body: Body) -> None:
        code, find = self.code, self.loop.intersected[0].find
        if find is Find.MERGE and self.loop in self.where.nest.split.loops:
            cursors = self._beside_task(*cursors)
        lengths = [code.let("length", cursor.length) for cursor in cursors]
        longest = lengths[0] if find is Find.MAP else fold("max", lengths)
        limit = op("mul", fold("min", lengths), number(_SKEW[find]))
        skewed = code.let("skewed", test("gt", longest, limit))
        if find is Find.MERGE:
            self._all_of(cursors, body, skewed)
            return
        # One of the two loops is given nothing to do.
        walked, *others = cursors
        middle = code.let("p", op("select", skewed, walked.start, walked.stop))
        self._through_maps(walked._replace(stop=middle), others, body)
        self._all_of([walked._replace(start=middle), *others], body, skewed)

    def _beside_task(self, own: Cursor, *others: Cursor) -> list[Cursor]:
        """Of the other levels, only what lies between the first and last nodes of a task."""
        some = self.code.let("found", test("lt", own.start, own.stop))
        last = self.keys.at(own, op("sub", own.stop, ONE))
        ends = self.keys.at(own, own.start), op("add", last, ONE)
        low, high = (self.code.let("key", where(some, end)) for end in ends)
        return [own, *(self.keys.between(other, low, high) for other in others)]

    def _trip(self) -> Scope:
        return Scope(ascending=len(self.loop.indices) == 1)

    def _any_of(
        self, cursors: Sequence[Cursor], places: list[Var], body: Body, all_left: bool
    ) -> While:
        """While no level has run out, a step needs no branch, which would often be mispredicted."""
        code, pairs = self.code, list(zip(cursors, places, strict=True))
        left = [test("lt", place, cursor.stop) for cursor, place in pairs]
        with code.inside(self._trip()) as scope:
            heads = [self.keys.at(*pair) for pair in pairs]
            if not all_left:
                ended = number(MAX_EXTENT)
                heads = [op("select", *pair, ended) for pair in zip(left, heads, strict=True)]
            heads = [code.let("next", head) for head in heads]
            least = code.let("next", fold("min", heads))
            self.keys.bind(self.keys.parts(least))
            flags = [code.let("found", test("eq", head, least)) for head in heads]
            for (cursor, place), found in zip(pairs, flags, strict=True):
                scope.known[cursor.access, cursor.depth] = Node(place, found, readable=all_left)
            body(0)
            for place, found in zip(places, flags, strict=True):
                code.emit(increased(place, cast(found, INDEX)))
        return While(fold("and" if all_left else "or", left), tuple(scope.statements))

    def _in_step(self, cursors: Sequence[Cursor], places: list[Var], body: Body) -> list[Statement]:
        """The body at a coordinate that all the levels are at, and a step in each."""
        with self.code.inside(self._trip()) as scope:
            self.keys.bind(self.keys.coordinates(cursors[0], places[0]))
            for cursor, place in zip(cursors, places, strict=True):
                scope.known[cursor.access, cursor.depth] = Node(place)
            body(0)
        return [*scope.statements, *map(increased, places)]

    def _all_of(self, cursors: Sequence[Cursor], body: Body, skewed: Value) -> None:
        code = self.code
        places = [code.declare("p", cursor.start) for cursor in cursors]
        heads, left = [*map(self.keys.at, cursors, places)], _all_left(cursors, places)
        apart = test("and", left, fold("or", (test("ne", heads[0], head) for head in heads[1:])))
        most, least = code.variable("next", INDEX), code.variable("next", INDEX)
        leaps: list[Statement] = [Assign(most, fold("max", heads))]
        steps = [Assign(least, fold("min", heads))]
        for cursor, place, head in zip(cursors, places, heads, strict=True):
            leaps += self.keys.seeking("advance", cursor, place, most)
            steps.append(increased(place, cast(test("eq", head, least), INDEX)))
        seeking = If(skewed, (While(apart, tuple(leaps)),)), While(apart, tuple(steps))
        code.emit(While(left, (*seeking, If(left, tuple(self._in_step(cursors, places, body))))))

    def _through_maps(self, walked: Cursor, others: Sequence[Cursor], body: Body) -> None:
        code, place = self.code, self.code.variable("p", INDEX)
        maps = [self._map(cursor) for cursor in others]
        with code.inside(self._trip()) as scope:
            coordinate = self.where.bind(self.loop.indices[0], self.keys.at(walked, place))
            scope.known[walked.access, walked.depth] = Node(place)
            for cursor, places in zip(others, maps, strict=True):
                other = code.let("p", op("sub", cast(element(places, coordinate), INDEX), ONE))
                # What earlier parents left in the map lies outside this one's range.
                offset = cast(op("sub", other, cursor.start), _UNSIGNED)
                found = code.let("found", test("lt", offset, cast(cursor.length, _UNSIGNED)))
                scope.known[cursor.access, cursor.depth] = Node(other, found)
            body(0)
        code.emit(For(place, walked.start, walked.stop, 1, tuple(scope.statements)))

    def _map(self, cursor: Cursor) -> Var:
        """For each coordinate that the cursor's range holds, one more than its place."""
        code, key = self.code, ("map", cursor.access, cursor.depth)
        with code.at(self.where.home(cursor.access, cursor.depth - 1)) as scope:
            if key not in scope.known:
                extent = self.where.nest.extents[self.loop.indices[0]]
                places, place = code.scratch("places", POSITION, extent), code.variable("p", INDEX)
                entry = element(places, self.keys.at(cursor, place))
                store = Store(entry, cast(op("add", place, ONE), places.type))
                code.emit(For(place, cursor.start, cursor.stop, 1, (store,)))
                scope.known[key] = places
            found: Var = scope.known[key]
            return found


def _all_left(cursors: Sequence[Cursor], places: Sequence[Var]) -> Value:
    return fold("and", (test("lt", p, c.stop) for c, p in zip(cursors, places, strict=True)))


def _has_loop(statements: Sequence[Statement]) -> bool:
    return any(
        isinstance(statement, For | While)
        or (isinstance(statement, If) and _has_loop(statement.body))
        for statement in statements
    )
