"""From the subscripts of `numpy.einsum` to a `Program`."""

import functools
import operator
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

from tcompiler.errors import InvalidType, InvalidValue, counted
from tcompiler.ir.expr import Access, Apply, Cast, Expr, Program, Reduce, Statement
from tcompiler.ir.extents import Shape
from tcompiler.ir.limits import MAX_FACTORS, MAX_INDICES, MAX_SOURCE_CHARACTERS, stack_room
from tcompiler.ir.printing import point_at, show_statement
from tcompiler.native.memory import DType
from tcompiler.records import record
from tcompiler.storage.elements import MAX_MODES

RESULT = "result"

Label: TypeAlias = str | int
Term: TypeAlias = tuple[Label | EllipsisType, ...]


@record
class Subscripts:
    """The labels as they were written. `output` is None if it is implicit."""

    inputs: tuple[Term, ...]
    output: Term | None


@record
class Contraction:
    """Subscripts that have met their operands: every mode has an index, and that an extent."""

    inputs: tuple[tuple[str, ...], ...]
    shapes: tuple[Shape, ...]
    output: tuple[str, ...]
    extents: dict[str, int]

    @property
    def shape(self) -> Shape:
        return tuple(self.extents[index] for index in self.output)

    @property
    def summed(self) -> tuple[str, ...]:
        return tuple(index for index in self.extents if index not in self.output)

    def program(self, dtype: DType) -> Program:
        """The contraction computed wholly in `dtype`, so that small integers wrap."""
        factors: list[Expr] = []
        for number, (indices, shape) in enumerate(zip(self.inputs, self.shapes, strict=True)):
            # A mode that is broadcast is read at its only coordinate.
            cells = (i if n == self.extents[i] else 0 for i, n in zip(indices, shape, strict=True))
            factors.append(Access(operand_name(number), tuple(cells)))
        expr = functools.reduce(lambda left, right: Apply("mul", (left, right)), factors)
        if summed := self.summed:
            expr = Reduce("sum", summed, expr)
        statement = Statement(Access(RESULT, self.output), Cast(expr, dtype))
        with stack_room():
            return Program((statement,), show_statement(statement))


def operand_name(number: int) -> str:
    return f"op{number}"


def with_operand_numbers(message: str) -> str:
    """A kernel's refusal, with operands as the caller of `einsum` knows them."""
    return re.sub(r"\b(?:operand )?op([0-9]+)\b(?!\[)", r"operand \1", message)


def check_count(operands: int) -> None:
    if not operands:
        raise InvalidValue("einsum needs subscripts and at least one operand")
    if operands > MAX_FACTORS:
        raise InvalidValue(f"einsum has {operands:,} operands; the limit is {MAX_FACTORS}")


def parse_subscripts(text: str) -> Subscripts:
    """A label is an ASCII letter, or any character outside ASCII."""
    if len(text) > MAX_SOURCE_CHARACTERS:
        raise InvalidValue(
            f"the subscripts have {len(text):,} characters; the limit is {MAX_SOURCE_CHARACTERS:,}"
        )
    terms: list[list[Label | EllipsisType]] = [[]]
    explicit, at = False, 0
    while at < len(text):
        character, width = text[at], 1
        if text.startswith("...", at) and ... not in terms[-1]:
            terms[-1].append(...)
            width = 3
        elif text.startswith("->", at) and not explicit:
            terms.append([])
            explicit, width = True, 2
        elif character == "," and not explicit:
            terms.append([])
        elif character.isalpha() or not character.isascii():
            terms[-1].append(character)
        elif character != " ":
            hints = {
                ".": "a term may have one '...'",
                ",": "there is one output",
                **dict.fromkeys("->", "one '->' comes before the output"),
            }
            hint = hints.get(character, "a label is a letter")
            raise InvalidValue(point_at(text, at, f"unexpected {character!r}; {hint}"))
        at += width
    output = tuple(terms.pop()) if explicit else None
    return Subscripts(tuple(map(tuple, terms)), output)


def from_sublists(inputs: Sequence[Any], output: Sequence[Any]) -> Subscripts:
    """The interleaved form. `output` holds the output's list, if there is one."""
    return Subscripts(tuple(map(_sublist, inputs)), _sublist(output[0]) if output else None)


def _sublist(labels: Iterable[Any]) -> Term:
    try:
        term = tuple(label if label is ... else operator.index(label) for label in labels)
    except TypeError:
        raise InvalidType(
            "einsum takes a string and then operands, or each operand and then a list of "
            f"integers and Ellipsis; this {type(labels).__name__} is no such list"
        ) from None
    if term.count(...) > 1:
        raise InvalidValue(f"a list of labels may have one Ellipsis, not {term.count(...)}")
    return term


def bind(subscripts: Subscripts, shapes: Sequence[Shape], sums_ellipsis: bool) -> Contraction:
    """Match labels with modes. With `sums_ellipsis`, the output may leave out the `...` modes."""
    if len(subscripts.inputs) != len(shapes):
        raise InvalidValue(
            f"the subscripts are for {counted(len(subscripts.inputs), 'operand')}, "
            f"and the call has {len(shapes)}"
        )
    uses = Counter(label for term in subscripts.inputs for label in term if label is not ...)
    if len(uses) > MAX_INDICES:
        raise InvalidValue(f"einsum has {len(uses):,} labels; the limit is {MAX_INDICES:,}")
    names = {
        label: label if isinstance(label, str) and label.isascii() else f"i{number}"
        for number, label in enumerate(uses)
    }
    spans = [*map(_ellipsis_modes, range(len(shapes)), subscripts.inputs, shapes)]
    broadcast = [f"e{mode}" for mode in range(max(spans))]

    def indices(term: Term, span: int) -> tuple[str, ...]:
        last = broadcast[len(broadcast) - span :]
        return tuple(i for label in term for i in (last if label is ... else [names[label]]))

    output = subscripts.output
    if output is None:
        output = (..., *sorted(label for label, count in uses.items() if count == 1))
    _check_output(output, uses, 0 if sums_ellipsis else len(broadcast))
    inputs = tuple(map(indices, subscripts.inputs, spans))
    called = {name: f"label {label!r}" for label, name in names.items()}
    extents = _extents(inputs, shapes, called | dict.fromkeys(broadcast, "a mode under '...'"))
    kept = indices(output, len(broadcast))
    if len(kept) > MAX_MODES:
        raise InvalidValue(f"the output has {len(kept)} modes; the limit is {MAX_MODES}")
    return Contraction(inputs, tuple(shapes), kept, extents)


def _ellipsis_modes(number: int, term: Term, shape: Shape) -> int:
    labels = len(term) - (... in term)
    if labels > len(shape) or (labels < len(shape) and ... not in term):
        raise InvalidValue(
            f"operand {number} has {counted(len(shape), 'mode')}, with shape {shape}, "
            f"and {counted(labels, 'label')}"
            + "; write '...' for the other modes"
            * (labels < len(shape))
        )
    return len(shape) - labels


def _check_output(output: Term, uses: Counter[Label], broadcast: int) -> None:
    for label, count in Counter(output).items():
        if label is not ... and label not in uses:
            raise InvalidValue(f"the output has label {label!r}, which no operand has")
        if count > 1:
            raise InvalidValue(f"the output has label {label!r} more than once")
    if broadcast and ... not in output:
        raise InvalidValue(
            f"'...' stands for {counted(broadcast, 'mode')}, so the output needs it too"
        )


def _extents(
    inputs: Sequence[Sequence[str]], shapes: Sequence[Shape], called: dict[str, str]
) -> dict[str, int]:
    extents: dict[str, int] = {}
    witnesses: dict[str, int] = {}
    for number, (indices, shape) in enumerate(zip(inputs, shapes, strict=True)):
        own: dict[str, int] = {}
        for index, extent in zip(indices, shape, strict=True):
            if own.setdefault(index, extent) != extent:
                raise InvalidValue(
                    f"{called[index]} is repeated in operand {number}, "
                    f"with extents {own[index]} and {extent}"
                )
            if extents.get(index, 1) == 1:
                extents[index], witnesses[index] = extent, number
            elif extent not in (1, extents[index]):
                raise InvalidValue(
                    f"{called[index]} has extent {extents[index]} in operand {witnesses[index]} "
                    f"and extent {extent} in operand {number}"
                )
    return extents
