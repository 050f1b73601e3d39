"""Loops: a small imperative form with vector lanes. It holds no decision and no user's name.

Besides the operator table's, an `Op` may be:

    cast      its argument in another element type
    splat     a scalar in every lane
    total     the sum across lanes; likewise product, greatest and least
    fma       a * b + c
    select    b if a else c, evaluating only the branch that it takes
    keep      b if a else zero, evaluating b either way, and with no branch
    shifted   (buffer, offset): the buffer that starts so many elements later
    address   a buffer's, in bytes
    real_parts  a buffer of complex numbers as one of twice as many reals
    times_i   a complex number multiplied by i, exactly
    and, or   of flags, evaluating the second only if it matters
    floordiv, mod, bits (bitwise and), left and right (shifts), halved (of an even number)
    search    (coordinates, low, high, target): the first place whose coordinate is >= target
    advance   the same, expecting the place to be near `low`

A `Call` may be:

    sort_distinct   (cells, count, ordered, bits, size): put `count` different numbers below `size`
                    in order. `bits` is `size // 32 + 3` words of zeros, and is left so. `cells`
                    and `ordered` have `SORT_MARGIN` elements to spare
    gemm            (address, whether a and b are transposed, m, n, k, a, its pitch, b, its pitch,
                    whether to add to c, c, its pitch): BLAS's product of row-major matrices
"""

import enum
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from tcompiler.ir.expr import Number
from tcompiler.native.memory import DType
from tcompiler.records import record


@record
class Type:
    """A scalar if `lanes` is zero, or else a vector."""

    dtype: DType
    lanes: int = 0


SORT_MARGIN = 32
INDEX, FLAG = Type(np.dtype(np.int64)), Type(np.dtype(np.bool_))


@record
class Var:
    name: str
    type: Type


@record
class Literal:
    value: Number
    type: Type


@record
class Load:
    """An element of a buffer, or lanes of elements `step` apart; None is adjacent."""

    buffer: Var
    offset: "Value"
    type: Type
    step: "Value | None" = None


@record
class Op:
    name: str
    args: tuple["Value", ...]
    type: Type


Value: TypeAlias = Var | Literal | Load | Op


@record
class Assign:
    target: Var
    value: Value


@record
class Store:
    """One that `streams` goes past the caches, and its registers must be aligned in memory."""

    place: Load
    value: Value
    streams: bool = False


@record
class Prefetch:
    """A hint that this will be loaded soon. It may lie past the end of its buffer."""

    place: Load


@record
class Call:
    name: str
    args: tuple[Value, ...]


@record
class For:
    """Its body sets neither `var` nor a variable of `stop`."""

    var: Var
    start: Value
    stop: Value
    step: int
    body: tuple["Statement", ...]


@record
class While:
    condition: Value
    body: tuple["Statement", ...]


@record
class If:
    condition: Value
    body: tuple["Statement", ...]


Statement: TypeAlias = Assign | Store | Prefetch | Call | For | While | If


class Role(enum.Enum):
    """What a caller passes for a parameter. Its `of` and `at` say which one."""

    VALUES = "the elements of tensor `of`"
    MASK = "the presence flags of tensor `of`"
    STARTS = "the offsets of level `at[0]` of tensor `of`"
    COORDINATES = "the coordinates of level `at[0]` of tensor `of`, for its mode number `at[1]`"
    STRIDE = "the stride of axis `at[0]` of the elements of tensor `of`"
    SHAPE = "the extent of mode `at[0]` of tensor `of`"
    EXTENT = "the extent of index `of`, in nest number `at[0]` of the step"
    RANGE = "the task's start, or if `at[1]` its stop, for cut loop `at[0]`"
    VISITS = "the order in which the task visits its roots, window by window"
    OUT = "the elements of tensor `of` that the task writes"
    OUT_STRIDE = "the stride of their axis `at[0]`"
    OUT_COORDINATES = "the coordinates that the task lists, for mode `at[0]`"
    OUT_STARTS = "where each row of the listed entries starts"
    SCRATCH = "`at[0]` elements for each thread, named `of`; zeros, if `at[1]`"
    NUMBER = "the number `at[0]`"
    GEMM = "the address of BLAS's matrix product for the element type `of`"
    WORKER = "the number of the thread that runs the task"
    GIVEN = "the place of the first leaf that the task lists, or the most that its thread may count"


BUFFERS = {
    Role.VALUES,
    Role.MASK,
    Role.STARTS,
    Role.COORDINATES,
    Role.VISITS,
    Role.OUT,
    Role.OUT_COORDINATES,
    Role.OUT_STARTS,
    Role.SCRATCH,
}


@record
class Parameter:
    """An integer, or the address of a buffer whose elements have the variable's type."""

    var: Var
    role: Role
    of: str = ""
    at: tuple[int, ...] = ()


@record
class Function:
    summary: str
    parameters: tuple[Parameter, ...]
    body: tuple[Statement, ...]
    result: Value


def variables(value: Value | None) -> Iterator[Var]:
    match value:
        case Var():
            yield value
        case Load():
            yield value.buffer
            yield from variables(value.offset)
            yield from variables(value.step)
        case Op():
            for arg in value.args:
                yield from variables(arg)


def inputs(statement: Statement) -> list[Var]:
    """The variables that a statement reads, outside its body."""
    match statement:
        case Assign():
            values = [statement.value]
        case Store():
            values = [statement.place, statement.value]
        case Prefetch():
            values = [statement.place]
        case Call():
            values = list(statement.args)
        case For():
            values = [statement.start, statement.stop]
        case While() | If():
            values = [statement.condition]
    return [var for value in values for var in variables(value)]


def verify(function: Function) -> None:
    """Assert that each variable is set before it is read, and keeps one type."""

    def check(body: tuple[Statement, ...], known: set[Var], fixed: set[Var]) -> set[Var]:
        for statement in body:
            assert known.issuperset(inputs(statement)), statement
            match statement:
                case Assign():
                    assert statement.target.type == statement.value.type, statement
                    assert statement.target not in fixed, statement
                    known = known | {statement.target}
                case Store():
                    assert statement.place.type == statement.value.type, statement
                case For():
                    assert statement.var not in fixed, statement
                    assert statement.start.type == statement.stop.type == statement.var.type, (
                        statement
                    )
                    own = {statement.var, *variables(statement.stop)}
                    check(statement.body, known | {statement.var}, fixed | own)
                case While() | If():
                    assert statement.condition.type == FLAG, statement
                    check(statement.body, known, fixed)
        return known

    known = check(function.body, {parameter.var for parameter in function.parameters}, set())
    assert known.issuperset(variables(function.result))
