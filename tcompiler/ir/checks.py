"""The checks that need only a program's text, and its operands and results."""

import unicodedata
from collections.abc import Iterable, Iterator

from tcompiler.errors import InvalidValue, counted
from tcompiler.ir.expr import (
    Access,
    Program,
    Reduce,
    Size,
    Statement,
    accesses,
    walk,
)
from tcompiler.ir.limits import MAX_INDICES, MAX_OPERANDS
from tcompiler.ir.printing import point_at, show


def normal_name(name: str) -> str:
    """Python normalises keyword arguments in this way, so the language must too."""
    return name if name.isascii() else unicodedata.normalize("NFKC", name)


def reads(statement: Statement) -> Iterator[Access]:
    """Every element that a statement reads, its own target too if it accumulates."""
    yield from accesses(statement.target)[not statement.accumulates :]
    yield from accesses(statement.expr)
    if statement.like:
        yield statement.like


def indices_of(statement: Statement) -> dict[str, int]:
    """A statement's indices, each with the position of a node that mentions it."""
    found: dict[str, int] = {}
    for node in (*walk(statement.target), *walk(statement.expr)):
        match node:
            case Access():
                names = [s for s in node.subscripts if isinstance(s, str)]
            case Reduce():
                names = list(node.indices)
            case Size():
                names = [node.index]
            case _:
                names = []
        for name in names:
            found.setdefault(name, node.at)
    return found


def operands_of(program: Program) -> dict[str, Access]:
    """The names that a caller must supply, each with its first use."""
    operands: dict[str, Access] = {}
    assigned = set()
    for statement in program.statements:
        for access in reads(statement):
            if access.name not in assigned:
                operands.setdefault(access.name, access)
        assigned.add(statement.target.name)
    return operands


def results_of(program: Program, outputs: Iterable[str] | None = None) -> tuple[str, ...]:
    """The names in `outputs`, checked, or else the statements that no later one reads."""
    assigned = [statement.target.name for statement in program.statements]
    if outputs is None:
        unread: dict[str, None] = {}
        for statement in program.statements:
            for access in reads(statement):
                unread.pop(access.name, None)
            unread[statement.target.name] = None
        return tuple(unread)
    names = tuple(map(normal_name, outputs))
    for name in names:
        if name not in assigned:
            raise InvalidValue(
                f"outputs names {name!r}, which the program does not assign; "
                f"it assigns {', '.join(assigned)}"
            )
    if not names or len(set(names)) < len(names):
        raise InvalidValue(f"outputs must name at least one statement, each once, not {names}")
    return names


def check(program: Program) -> None:
    """Refuse a program that no operands could make legal."""
    if (count := len(operands_of(program))) > MAX_OPERANDS:
        raise InvalidValue(f"the program has {count} operands; the limit is {MAX_OPERANDS}")
    first_use: dict[str, Access] = {}
    assigned: set[str] = set()
    for statement in program.statements:
        target = statement.target
        _check_statement(program.source, statement)
        for access in reads(statement):
            _check_arity(program.source, access, first_use.setdefault(access.name, access))
        if target.name in assigned:
            message = f"{target.name} is assigned twice; give this statement another name"
            raise InvalidValue(point_at(program.source, target.at, message))
        if target.name in first_use and not statement.accumulates:
            message = (
                f"{target.name} is read before it is assigned; "
                "give the result another name, or add to the operand with +="
            )
            raise InvalidValue(point_at(program.source, first_use[target.name].at, message))
        first_use.setdefault(target.name, target)
        assigned.add(target.name)


def _check_arity(source: str, access: Access, first: Access) -> None:
    if len(access.subscripts) != len(first.subscripts):
        message = (
            f"{access.name} has {counted(len(access.subscripts), 'index')} here, "
            f"and {len(first.subscripts)} in {show(first)}"
        )
        raise InvalidValue(point_at(source, access.at, message))


def _check_statement(source: str, statement: Statement) -> None:
    target, indices = statement.target, indices_of(statement)
    if len(indices) > MAX_INDICES:
        message = f"this statement has {len(indices)} indices; the limit is {MAX_INDICES}"
        raise InvalidValue(point_at(source, target.at, message))
    has_shape = statement.accumulates or statement.like
    if not has_shape and not all(isinstance(s, str) for s in target.subscripts):
        message = (
            f"{show(target)} does not say how large {target.name} is; "
            f"use += and pass {target.name} as an operand, "
            f"or name a tensor of its shape, as in {show(target)} like A = ..."
        )
        raise InvalidValue(point_at(source, target.at, message))
    for access in reads(statement):
        if not access.subscripts and access.name in indices and access is not target:
            message = (
                f"{access.name} is an index here, so it cannot be a scalar too; "
                f"its extent is size({access.name})"
            )
            raise InvalidValue(point_at(source, access.at, message))


def verify(program: Program) -> None:
    """Assert that every index is bound: on the left, or by a reduction."""
    for statement in program.statements:
        assert statement.expr.free <= statement.target.free, statement
