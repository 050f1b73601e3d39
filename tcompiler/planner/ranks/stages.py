"""A distributed plan: stages, each a local plan between an all-gather and a reduce-scatter."""

from collections.abc import Mapping
from dataclasses import field

from tcompiler.ir.symmetry import Groups
from tcompiler.native.memory import Array
from tcompiler.planner.assignments import Assignment
from tcompiler.planner.plan import Scalar
from tcompiler.planner.ranks.grid import Grid
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record
from tcompiler.storage.formats import Format


@record
class Held:
    """A tensor, and where it lies. Without a `grid`, every rank has all of it.

    A packed tensor lies along its one axis. One that is only described has no place `yet`.
    """

    tensor: Tensor
    grid: Grid | None = None
    yet: bool = False
    # It is expected in many calls, which share the cost of moving it.
    lasting: bool = False
    # The coordinates of some of a sparse tensor's entries, an array for each mode.
    sample: tuple[Array, ...] = field(default=(), repr=False)


@record
class Read:
    """The `blocks` of tensor `source` that the ranks need, and how it is `held` until then.

    Mode `rows[0]` matters only where the stage's sparse lead has entries, in its mode `rows[1]`.
    """

    source: str
    held: Held
    blocks: Grid
    rows: tuple[int, int] | None = None


@record
class Stage:
    """Each rank computes `step` for its box of `grid`, whose axes are `indices`.

    `step` reads blocks, under the names of `reads`. Ranks with the same block of the result fold
    theirs together by the reduction `fold`, or with none, have computed the same.
    """

    step: Assignment
    indices: tuple[str, ...]
    grid: Grid
    reads: Mapping[str, Read]
    result: Read
    fold: str | None
    # The arithmetic on Python numbers that it needs, and the numbers among the operands.
    scalars: tuple[Scalar, ...] = ()
    numbers: tuple[str, ...] = ()
    # The sparse operand, among `reads`, outside whose entries every term is absent.
    lead: str | None = None
    formats: Mapping[str, Format | None] = field(default_factory=dict)
    # Of a result that is packed, if only the whole program shows it.
    symmetry: Groups = ()
    lower_bound: float = 0.0


@record
class Schedule:
    """`results` gives the stage's result that holds each of the program's."""

    ranks: int
    operands: Mapping[str, Held | None]
    stages: tuple[Stage, ...]
    results: Mapping[str, str]
