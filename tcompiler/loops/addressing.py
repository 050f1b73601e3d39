"""Where a nest's tensors keep their elements: parameters, offsets and sparse nodes."""

import string
from collections.abc import Mapping, Sequence

from tcompiler.ir.expr import Access, Subscript, accesses
from tcompiler.loops.builder import ONE, ZERO, Builder, all_of, cast, fold, number, op, test, where
from tcompiler.loops.ir import FLAG, INDEX, Assign, Load, Op, Role, Type, Value, Var
from tcompiler.loops.tuples import Tuples
from tcompiler.planner.plan import Nest
from tcompiler.planner.tensors import Tensor, row_major
from tcompiler.records import record
from tcompiler.storage.elements import POSITION, coordinate_type


@record
class Node:
    """A place in a sparse level or packed axis, valid only where `found` holds; None is always."""

    place: Value
    found: Value | None = None
    # The place is that of some node even where it is not found.
    readable: bool = False
    # Along a packed axis, the indices of its group. Only the smallest can run in lanes.
    indices: tuple[Subscript, ...] = ()


def element_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides of a tensor's elements: a sparse one has an axis of leaves, then its block."""
    if tensor.format is None:
        return tensor.stored_strides
    return row_major((1, *(tensor.shape[mode] for mode in tensor.format.block)))


def neutral_names(nests: Sequence[Nest]) -> dict[str, str]:
    """Generated code knows operands as a, b, c, and results as out, out1, out2."""
    written = {nest.target.name: f"out{n or ''}" for n, nest in enumerate(nests)}
    found = (a.name for nest in nests for a in accesses(nest.body) + accesses(nest.target)[1:])
    read, letters = dict.fromkeys(n for n in found if n not in written), string.ascii_lowercase[:8]
    return {name: letters[n % 8] * (1 + n // 8) for n, name in enumerate(read)} | written


def _indices(nest: Nest) -> list[str]:
    return [index for loop in nest.loops for index in loop.indices]


@record
class Strip:
    """The part of their cut loops that fused `nests` are at, and the buffers that hold it alone."""

    nests: Sequence[Nest]
    span: tuple[Value, Value]
    buffers: Mapping[str, Var]


class Addressing:
    """Generated code knows indices as i0, i1, i2."""

    def __init__(
        self,
        nest: Nest,
        tensors: Mapping[str, Tensor],
        builder: Builder,
        strip: Strip | None = None,
    ) -> None:
        self.nest, self.tensors, self.code, self.strip = nest, tensors, builder, strip
        nests = strip.nests if strip else [nest]
        self.names, self._place = neutral_names(nests), nests.index(nest)
        self._written = {other.target.name for other in nests}
        first = sum(len(_indices(earlier)) for earlier in nests[: self._place])
        self.index_names = {index: f"i{n}" for n, index in enumerate(_indices(nest), first)}
        self.tuples = Tuples(nest, builder, self.subscript)

    def extent(self, index: str) -> Value:
        name = f"n{self.index_names[index][1:]}"
        return self.code.parameter(name, INDEX, Role.EXTENT, index, self._place)

    def bind(self, index: str, value: Value, suffix: str = "") -> Var:
        """Give an index its value in the innermost scope."""
        var = self.code.scopes[-1].indices[index] = Var(self.index_names[index] + suffix, INDEX)
        self.code.emit(Assign(var, value))
        return var

    def mode_extent(self, name: str, mode: int) -> Value:
        return self.code.parameter(f"{self.names[name]}_n{mode}", INDEX, Role.SHAPE, name, mode)

    def subscript(self, subscript: Subscript) -> Value:
        if isinstance(subscript, Access):
            with self.code.at(self.code.depth_of(subscript.free)) as scope:
                if ("index", subscript) not in scope.known:
                    entry = cast(self.dense_element(subscript), INDEX)
                    scope.known["index", subscript] = self.code.let("row", entry)
                value: Value = scope.known["index", subscript]
                return value
        return self.code.index(subscript) if isinstance(subscript, str) else number(subscript)

    def element(
        self,
        buffer: Var,
        subscripts: Sequence[Subscript | Node],
        strides: Sequence[Value],
    ) -> Load:
        """An element, or a vector of them if one subscript runs in lanes."""
        moving = [s.indices if isinstance(s, Node) else (s,) for s in subscripts]
        named = frozenset(s for along in moving for s in along if isinstance(s, str))
        index, width = self.code.lanes(named)
        terms, steps = list[Value]([ZERO]), list[Value]()
        for subscript, stride, along in zip(subscripts, strides, moving, strict=True):
            value = subscript.place if isinstance(subscript, Node) else self.subscript(subscript)
            terms.append(op("mul", value, stride))
            steps += [stride] * (index in along)
        step = fold("add", steps) if steps and steps != [ONE] else None
        return Load(buffer, fold("add", terms), Type(buffer.type.dtype, width), step)

    def bind_cell(self, indices: Sequence[str], cell: Value) -> None:
        """Bind indices to the coordinates of a cell, counted in row-major order."""
        for index in indices[:0:-1]:
            extent = self.extent(index)
            self.bind(index, op("mod", cell, extent))
            cell = self.code.let("cell", op("floordiv", cell, extent))
        self.bind(indices[0], cell)

    def buffer(self, name: str) -> Var:
        if self.strip and name in self.strip.buffers:
            return self.strip.buffers[name]
        role = Role.OUT if name in self._written else Role.VALUES
        return self.code.parameter(self.names[name], Type(self.tensors[name].dtype), role, name)

    def strides(self, name: str) -> list[Value]:
        role = Role.OUT_STRIDE if name in self._written else Role.STRIDE
        short = self.names[name]
        return [
            ONE if stride == 1 else self.code.parameter(f"{short}_s{axis}", INDEX, role, name, axis)
            for axis, stride in enumerate(element_strides(self.tensors[name]))
        ]

    def step(self, access: Access, index: str) -> Value:
        """How far an index moves a dense access."""
        axes = zip(access.subscripts, self.mode_strides(access.name), strict=True)
        return fold("add", [ZERO, *(stride for subscript, stride in axes if subscript == index)])

    def mode_strides(self, name: str) -> list[Value]:
        """For each mode of a dense tensor, the stride of its axis."""
        axes = zip(self.tensors[name].axes, self.strides(name), strict=True)
        strides = {mode: stride for axis, stride in axes for mode in axis}
        return [strides[mode] for mode in sorted(strides)]

    def along_axes(self, access: Access) -> list[Subscript | Node]:
        """A subscript or a place for each axis of a dense tensor."""
        tensor, found = self.tensors[access.name], list[Subscript | Node]()
        for axis in tensor.axes:
            group = access.along(axis).subscripts
            if len(axis) == 1:
                found.append(group[0])
            else:
                found.append(Node(self.tuples.place(group, tensor.shape[axis[0]]), indices=group))
        return found

    def _values(self, name: str, subscripts: Sequence[Subscript | Node]) -> Load:
        return self.element(self.buffer(name), subscripts, self.strides(name))

    def dense_element(self, access: Access) -> Load:
        return self._values(access.name, self.along_axes(access))

    def sparse_element(self, access: Access) -> tuple[Value, Value | None]:
        """The element, or zero; and whether it is there."""
        format = self.tensors[access.name].format
        assert format is not None
        leaf = self.node(access, len(format.spine) - 1)
        block = [access.subscripts[mode] for mode in format.block]
        value = self._values(access.name, [leaf, *block])
        if leaf.found and leaf.readable and not block and value.type.dtype.kind in "fiu":
            return op("keep", leaf.found, value), leaf.found
        return where(leaf.found, value), leaf.found

    def leaf_arrays(self, access: Access, place: Value) -> list[Load]:
        """The value and the coordinates of one leaf."""
        format = self.tensors[access.name].format
        assert format is not None
        buffers = [
            self.coordinates(access, len(format.spine) - 1, column)
            for column in range(len(format.spine[-1].modes))
        ]
        value = self._values(access.name, [Node(place), *[0] * len(format.block)])
        return [value, *(Load(buffer, place, buffer.type) for buffer in buffers)]

    def start_buffer(self, access: Access, depth: int) -> Var:
        name = f"{self.names[access.name]}_starts{depth}"
        return self.code.parameter(name, Type(POSITION), Role.STARTS, access.name, depth)

    def starts(self, access: Access, depth: int, parent: Value) -> Value:
        buffer = self.start_buffer(access, depth)
        return cast(Load(buffer, parent, buffer.type), INDEX)

    def last_node(self, access: Access, depth: int) -> Value:
        """The place of the last node of a level."""
        format = self.tensors[access.name].format
        assert format is not None
        count: Value = ONE
        for above, level in enumerate(format.spine[: depth + 1]):
            if level.dense:
                count = op("mul", count, self.mode_extent(access.name, level.modes[0]))
            else:
                count = self.starts(access, above, count)
        with self.code.at(0):
            return self.code.let("last", op("sub", count, ONE))

    def mask_element(self, access: Access) -> Load | None:
        tensor = self.tensors[access.name]
        if tensor.mask is None:
            return None
        place: Value = ZERO
        axes = zip(tensor.axes, tensor.stored_shape, self.along_axes(access), strict=True)
        for axis, extent, at in (found for found in axes if found[0][0] in tensor.mask):
            size: Value
            if isinstance(at, Node):
                size, value = self.code.number(extent), at.place
            else:
                size, value = self.mode_extent(access.name, axis[0]), self.subscript(at)
            place = op("add", op("mul", place, size), value)
        name = f"{self.names[access.name]}_mask"
        return Load(self.code.parameter(name, FLAG, Role.MASK, access.name), place, FLAG)

    def level_subscripts(self, access: Access) -> list[tuple[Subscript, ...]]:
        format = self.tensors[access.name].format
        assert format is not None
        return [tuple(access.subscripts[mode] for mode in level.modes) for level in format.spine]

    def coordinates(self, access: Access, depth: int, column: int = 0) -> Var:
        tensor = self.tensors[access.name]
        assert tensor.format is not None
        mode = tensor.format.levels[depth].modes[column]
        kind = Type(coordinate_type(tensor.shape[mode]))
        name = f"{self.names[access.name]}_coords{mode}"
        return self.code.parameter(name, kind, Role.COORDINATES, access.name, depth, column)

    def coordinate(self, access: Access, depth: int, place: Value, column: int = 0) -> Value:
        buffer = self.coordinates(access, depth, column)
        return cast(Load(buffer, place, buffer.type), INDEX)

    def home(self, access: Access, depth: int) -> int:
        """The outermost open scope in which the node of a level is known."""
        levels = self.level_subscripts(access)[: depth + 1]
        return self.code.depth_of(Access("", tuple(s for level in levels for s in level)).free)

    def children(self, access: Access, depth: int) -> tuple[Value, Value]:
        """The range of a compressed level's nodes under the current parent, if it is found."""
        parent = self.node(access, depth - 1)
        with self.code.at(self.home(access, depth - 1)):
            low, high = (
                self.code.let(stem, where(parent.found, self.starts(access, depth, place)))
                for stem, place in (("start", parent.place), ("stop", op("add", parent.place, ONE)))
            )
        return low, high

    def node(self, access: Access, depth: int) -> Node:
        """The node that the subscripts select: a loop's own, or else found by looking it up."""
        if depth < 0:
            return Node(ZERO)
        with self.code.at(self.home(access, depth)) as scope:
            if (access, depth) not in scope.known:
                scope.known[access, depth] = self._look_up(access, depth)
            found: Node = scope.known[access, depth]
            return found

    def _look_up(self, access: Access, depth: int) -> Node:
        code, format = self.code, self.tensors[access.name].format
        assert format is not None
        (mode,) = format.levels[depth].modes
        subscript = access.subscripts[mode]
        wanted = self.subscript(subscript)
        if format.levels[depth].dense:
            parent = self.node(access, depth - 1)
            rows = op("mul", parent.place, self.mode_extent(access.name, mode))
            return Node(code.let("p", op("add", rows, wanted)), parent.found)
        low, high = self.children(access, depth)
        column, here = self.coordinates(access, depth), len(code.scopes) - 1
        scope = code.scopes[here]
        if scope.ascending and subscript in scope.indices and self.home(access, depth - 1) < here:
            with code.at(here - 1):
                place = code.declare("p", low)
            code.emit(Assign(place, Op("advance", (column, place, high, wanted), INDEX)))
        else:
            place = code.declare("p", Op("search", (column, low, high, wanted), INDEX))
        matches = test("eq", self.coordinate(access, depth, place), wanted)
        found = all_of([test("lt", place, high), matches])
        assert found is not None
        return Node(place, code.let("found", found))
