"""The extent of every index, from the operands' shapes."""

from collections.abc import Mapping

from tcompiler.errors import InvalidValue, counted
from tcompiler.ir.checks import indices_of, reads
from tcompiler.ir.expr import Access, Program, Reduce, Statement, walk
from tcompiler.ir.printing import point_at, show

Shape = tuple[int, ...]


def infer_extents(program: Program, operands: Mapping[str, Shape]) -> list[dict[str, int]]:
    """Each statement's extents.

    An index has one extent within a statement. One that subscripts nothing there, as in
    `size(n)`, takes the extent that the other statements agree on.
    """
    shapes = dict(operands)
    elsewhere: dict[str, set[int]] = {}
    for statement in program.statements:
        for index, extent in _from_shapes(program.source, statement, operands).items():
            elsewhere.setdefault(index, set()).add(extent)
    result = []
    for statement in program.statements:
        extents = _from_shapes(program.source, statement, shapes)
        for index, at in indices_of(statement).items():
            if index not in extents:
                candidates = elsewhere.get(index) or _known_so_far(program, index, shapes)
                extents[index] = _borrow(program.source, index, at, candidates)
            elsewhere.setdefault(index, set()).add(extents[index])
        _check_reductions(program.source, statement, extents)
        if statement.like:
            shapes[statement.target.name] = shapes[statement.like.name]
        elif not statement.accumulates:
            target = statement.target
            shapes[target.name] = tuple(extents[str(index)] for index in target.subscripts)
        result.append(extents)
    return result


def _known_so_far(program: Program, index: str, shapes: Mapping[str, Shape]) -> set[int]:
    found = (_from_shapes(program.source, statement, shapes) for statement in program.statements)
    return {extents[index] for extents in found if index in extents}


def _borrow(source: str, index: str, at: int, candidates: set[int]) -> int:
    if len(candidates) == 1:
        return min(candidates)
    reason = "no operand has that index"
    if candidates:
        reason = f"other statements give it {' and '.join(map(str, sorted(candidates)))}"
    raise InvalidValue(point_at(source, at, f"the extent of {index} is unknown: {reason}"))


def _from_shapes(source: str, statement: Statement, shapes: Mapping[str, Shape]) -> dict[str, int]:
    extents: dict[str, int] = {}
    witnesses: dict[str, Access] = {}
    for access in reads(statement):
        if (shape := shapes.get(access.name)) is None:
            continue
        if len(shape) != len(access.subscripts):
            message = (
                f"{show(access)} has {counted(len(access.subscripts), 'index')}, "
                f"and {access.name} has {counted(len(shape), 'mode')}, with shape {shape}"
            )
            raise InvalidValue(point_at(source, access.at, message))
        for mode, (subscript, extent) in enumerate(zip(access.subscripts, shape, strict=True)):
            if isinstance(subscript, int) and not 0 <= subscript < extent:
                message = (
                    f"coordinate {subscript} is out of range: "
                    f"mode {mode} of {access.name} has extent {extent}"
                )
                raise InvalidValue(point_at(source, access.at, message))
            if isinstance(subscript, str):
                witness = witnesses.setdefault(subscript, access)
                if extents.setdefault(subscript, extent) != extent:
                    message = (
                        f"index {subscript} has extent {extents[subscript]} in {show(witness)} "
                        f"and extent {extent} in {show(access)}"
                    )
                    raise InvalidValue(point_at(source, access.at, message))
    return extents


def _check_reductions(source: str, statement: Statement, extents: Mapping[str, int]) -> None:
    for node in walk(statement.expr):
        if isinstance(node, Reduce) and node.op in ("max", "min"):
            for index in node.indices:
                if extents[index] == 0:
                    message = f"{node.op} over {index} has no value: its extent is 0"
                    raise InvalidValue(point_at(source, node.at, message))
