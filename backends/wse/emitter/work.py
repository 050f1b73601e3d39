"""The cycles that a PE spends in a stage's loops, counted from the loops themselves."""

import math
from dataclasses import field

from tcompiler.backends.wse.emitter.functions import called
from tcompiler.loops.ir import Assign, For, If, Literal, Load, Op, Statement, Store, Value, Var
from tcompiler.loops.mesh import buffers_of, lower_layout
from tcompiler.loops.mesh_diagonals import DIAGONAL
from tcompiler.loops.mesh_nest import ENTRY, ROW, index_name
from tcompiler.planner.mesh.chips import OPERATION, Chip
from tcompiler.planner.mesh.cycles import Work
from tcompiler.planner.mesh.layout import Layout
from tcompiler.records import record

_SCALAR, _ITERATION, _BRANCH = 2, 9, 6
# For each element of the operations that have no SIMD mode.
_SERIAL = 2
# Giving the host its turn.
_UNBLOCK = 6
_UNITS = {ROW: (1, 1), ENTRY: (2, 1)}


def count_work(layout: Layout, chip: Chip) -> Work:
    tiles = {index_name(layout.grid.stage, index): n for index, n in layout.grid.tiles.items()}
    listing, pieces = layout.grid.entries.listing, layout.pieces
    shares = {
        buffer: float(listing.flags[piece.of].mean())
        for piece, buffer in zip(pieces, buffers_of(layout), strict=True)
        if listing and isinstance(piece.of, frozenset)
    }
    counter = _Counter(chip, tiles, shares)
    counter.count(lower_layout(layout).body, 0, 1)
    return Work(*counter.cycles)


@record(frozen=False)
class _Counter:
    """`cycles` has those of a round, of a row and of an entry. `shares` of the flags are set."""

    chip: Chip
    trips: dict[str, int]
    shares: dict[Var, float]
    cycles: list[float] = field(default_factory=lambda: [_UNBLOCK, 0, 0])
    _is_jagged: bool = False

    def count(self, statements: tuple[Statement, ...], unit: int, times: int) -> None:
        for statement in statements:
            match statement:
                case Assign(_, value):
                    own = self._value(value)
                case Store(place, Op() as value):
                    own = self._value(place) + self._value(value)
                case Store(place, value):
                    own = self._value(place) + self._value(value) + self._lanes("mov", place)
                case If(condition, body):
                    own = self._value(condition) + _BRANCH
                    self.count(body, unit, times)
                case For(var, start, stop, step, body):
                    own = self._value(start) + self._value(stop)
                    if isinstance(stop, Literal):
                        inner = unit, times * int(stop.value.real) // step
                    else:
                        inner = _UNITS.get(var) or (unit, times * self.trips[var.name])
                    self.cycles[inner[0]] += _ITERATION * inner[1]
                    self._is_jagged = var == DIAGONAL
                    self.count(body, *inner)
            self.cycles[unit] += own * times

    def _value(self, value: Value) -> float:
        if isinstance(value, Load):
            is_constant = value.type.lanes and isinstance(value.offset, Literal)
            return 0 if is_constant else _SCALAR + self._value(value.offset)
        if not isinstance(value, Op):
            return 0
        args = [self._value(arg) for arg in value.args]
        if value.name == "select":
            share = self._share(value.args[0])
            return _BRANCH + args[0] + share * args[1] + (1 - share) * args[2]
        if value.name != "first" and (value.type.lanes or value.name == "total"):
            return sum(args) + self._lanes(value.name, value if value.type.lanes else value.args[0])
        function = called(value.name)
        return sum(args) + (function.cycles if function else _SCALAR)

    def _share(self, test: Value) -> float:
        """How often a test holds."""
        match test:
            case Op("ne", (Load(buffer), _)) if buffer in self.shares:
                return self.shares[buffer]
        return 0.5

    def _lanes(self, op: str, value: Value) -> float:
        if not (lanes := value.type.lanes):
            return 0
        is_serial = op in ("fma", "mul", "total")
        if self._is_jagged:
            # Between them, the diagonals have each entry once.
            self.cycles[2] += _SERIAL if is_serial else 1 / self.chip.peak
            return OPERATION
        return OPERATION + (_SERIAL * lanes if is_serial else math.ceil(lanes / self.chip.peak))
