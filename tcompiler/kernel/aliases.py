"""One tensor under several names, where that could make a result symmetric."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

from numpy import ndarray

from tcompiler.ir.promotion import Type
from tcompiler.native.memory import address
from tcompiler.planner.assignments import Assignment, Typing
from tcompiler.planner.program import Request
from tcompiler.planner.symmetries import statement_symmetries
from tcompiler.planner.tensors import Tensor
from tcompiler.storage.statistics import count_cells

# Operands by their places in the program's order: sets that look alike, and each later one of a
# set with the first that it is the same as.
Lookalikes: TypeAlias = tuple[tuple[int, ...], ...]
Aliases: TypeAlias = tuple[tuple[int, int], ...]

# With no more terms than this, comparing the operands of each call costs more than symmetry saves.
_FEWEST_CELLS = 4096


def alike(request: Request, signatures: Mapping[str, Hashable]) -> Lookalikes:
    """The operands that a plan cannot tell apart, and that `formats` does not."""
    found: dict[Hashable, list[int]] = {}
    for place, (name, signature) in enumerate(signatures.items()):
        # Only a tensor's is a tuple.
        if name not in request.formats and isinstance(signature, tuple):
            found.setdefault(signature, []).append(place)
    return tuple(tuple(places) for places in found.values() if len(places) > 1)


def could_gain(request: Request, operands: Mapping[str, Tensor | Type], sets: Lookalikes) -> bool:
    """Whether some statement would be more symmetric if the operands of each set were one."""
    names = list(operands)

    def assignments(aliases: dict[str, str]) -> list[Assignment]:
        steps = Typing(request.program, operands, request.results, aliases).assignments()
        return [step for step in steps if isinstance(step, Assignment)]

    merged = assignments({names[place]: names[own[0]] for own in sets for place in own[1:]})
    cells = max((count_cells(step.extents.values()) for step in merged), default=0)
    if cells <= _FEWEST_CELLS and not request.symmetric:
        return False
    most = statement_symmetries(merged, operands, ())
    if not any(most.values()):
        return False
    return most != statement_symmetries(assignments({}), operands, request.formats)


def aliases_among(sets: Lookalikes, operands: Sequence[Any]) -> Aliases:
    """Arrays of a set have one type, shape and strides, so the address tells them apart."""
    found: Aliases = ()
    for places in sets:
        if len(places) == 2 and operands[places[0]] is operands[places[1]]:
            found += ((places[1], places[0]),)
            continue
        firsts: dict[int, int] = {}
        for place in places:
            operand = operands[place]
            identity = address(operand) if type(operand) is ndarray else id(operand)
            if (first := firsts.setdefault(identity, place)) != place:
                found += ((place, first),)
    return found
