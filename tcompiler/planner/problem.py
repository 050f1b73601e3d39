"""One assignment to plan as a single nest, and the choices that make it one."""

import itertools
import operator
from collections.abc import Callable, Hashable, Mapping
from dataclasses import field, fields
from typing import Any

from tcompiler.ir.expr import Access, Expr, Reduce, accesses, type_of, walk
from tcompiler.ir.rewrites import as_product, is_product
from tcompiler.ir.symmetry import Groups
from tcompiler.lazy import lazy
from tcompiler.native.memory import DType
from tcompiler.planner.axes import dense_strides
from tcompiler.planner.plan import Machine, Plan
from tcompiler.planner.rows import is_streamed
from tcompiler.planner.tensors import Tensor, absence_of
from tcompiler.records import record
from tcompiler.storage.formats import Format

# Counted and not timed, so that plans do not depend on the clock.
_SECONDS_TO_PRICE = 3e-4
_PLANNING_SHARE = 0.3
_PATIENCE = 0.1

# The price of a byte, in seconds, at which no time is worth any memory.
ONLY_MEMORY_COUNTS = 1e3

# Indices that one loop binds together.
Unit = tuple[str, ...]


@record
class Setting:
    """What all the nests of a plan share. `tensors` grows as steps are planned."""

    machine: Machine
    tensors: dict[str, Tensor]
    # What a byte of scratch memory costs, in seconds; above zero only under a memory limit.
    byte_price: float = 0.0
    # How many calls are expected to share the cost of planning.
    calls: int = 1
    # The bytes that one assignment may take before it is cut into slices; None if none is cut.
    budget: float | None = None
    slicings: int = 0
    # The stored elements of the largest statement that `formats` asks to be symmetric.
    symmetric_cells: float = 0.0
    # The operands that were given packed.
    never_expanded: frozenset[str] = frozenset()
    # How many calls share the cost of compiling, if that is known.
    lifetime: int | None = None
    # The searches done so far for this program, in any of the ways that it is planned.
    searched: dict[Hashable, Any] = field(default_factory=dict)


@record
class Destination:
    """Where a nest's result goes. With `continues`, it is added to an existing dense tensor."""

    target: Access
    shape: tuple[int, ...]
    sparse: bool = False
    masked: bool = False
    continues: bool = False
    strides: tuple[int, ...] | None = None
    # The order of modes that a sparse result is going to be sorted into, if the user named one.
    order: tuple[int, ...] | None = None
    # The groups of modes that the result is symmetric in, whether or not the expression shows it.
    symmetry: Groups = ()
    # Those of which only sorted coordinates are computed, and stored as `Tensor.packed` says.
    packed: Groups = ()

    def dense(self, dtype: DType, mask: tuple[int, ...] | None = None) -> Tensor:
        strides = self.strides or dense_strides(self.shape, self.packed)
        return Tensor(
            self.shape, dtype, strides, mask=mask, symmetry=self.symmetry, packed=self.packed
        )


@record
class Problem:
    """`destination` receives `expr`, whose bound indices all have different names."""

    setting: Setting
    destination: Destination
    expr: Expr
    extents: Mapping[str, int]
    # Names of results that are still to be planned, which a temporary must not take.
    reserved: frozenset[str] = frozenset()
    # Groups of summed indices that take only their sorted tuples, and the indices of `Nest.flat`.
    folds: tuple[Unit, ...] = ()
    flat: frozenset[str] = frozenset()

    def tensor(self, access: Access) -> Tensor:
        return self.setting.tensors[access.name]

    def identity(self) -> Hashable:
        """All that the search for its nest depends on."""
        setting, target = self.setting, self.destination.target
        read = (*map(self.tensor, self.accesses), setting.tensors.get(target.name))
        return _OF_PROBLEM(self), _OF_SETTING(setting), read, *self.extents.items()

    def symmetry_of(self, name: str) -> Groups:
        return self.setting.tensors[name].symmetry

    def is_idle(self, index: str) -> bool:
        """Whether another index of its flat group runs in its place."""
        return index in self.flat and self.extents[index] == 1

    def grows_with_rows(self, expr: Expr) -> bool:
        """Whether `expr` is not to be stored for each of the rows that a symmetric result sums."""
        if not self.destination.symmetry or expr.free <= self.destination.target.free:
            return False
        return is_streamed(expr, self.setting.tensors, self.extents)

    def repays(self, seconds: float, nests_priced: int) -> bool:
        """Whether pricing so many nests is little beside running a plan of `seconds`."""
        allowed = min(_PLANNING_SHARE * seconds * self.setting.calls, _PATIENCE + 3 * seconds)
        return nests_priced * _SECONDS_TO_PRICE < allowed

    @lazy
    def accesses(self) -> tuple[Access, ...]:
        return tuple(dict.fromkeys(accesses(self.expr) + accesses(self.destination.target)[1:]))

    @lazy
    def sparse(self) -> tuple[Access, ...]:
        return tuple(access for access in self.accesses if self.tensor(access).format)

    @lazy
    def packed(self) -> tuple[Access, ...]:
        return tuple(access for access in self.accesses if self.tensor(access).packed)

    @lazy
    def chains(self) -> tuple[Unit, ...]:
        """The groups of indices whose loops nest over sorted tuples."""
        subscripts = self.destination.target.subscripts
        results = (tuple(str(subscripts[m]) for m in group) for group in self.destination.packed)
        return tuple(chain for chain in (*results, *self.folds) if chain[0] not in self.flat)

    @lazy
    def sorts(self) -> bool:
        """Whether some element is not found by multiplying its coordinates by strides."""
        groups = (a.along(group) for a in self.packed for group in self.tensor(a).packed)
        return bool(self.chains) or any(group.subscripts[0] not in self.flat for group in groups)

    @lazy
    def mask(self) -> tuple[int, ...] | None:
        """The modes that a dense result has flags for, which never part a packed group."""
        if not self.destination.masked or (modes := self.varying_modes) is None:
            return None
        groups = (group for group in self.destination.packed if set(group) & set(modes))
        return tuple(sorted(set(modes).union(*groups)))

    @lazy
    def dense_result(self) -> Tensor:
        return self.destination.dense(type_of(self.expr), self.mask)

    @lazy
    def can_be_absent(self) -> tuple[Access, ...]:
        return tuple(a for a in self.accesses if self.tensor(a).varying_modes is not None)

    @lazy
    def varying_modes(self) -> tuple[int, ...] | None:
        """The modes along which the result's absence varies; None if it has none."""
        found = absence_of(self.expr, self.setting.tensors)
        return found.modes_of(self.destination.target) if found else None

    @lazy
    def may_factor(self) -> bool:
        """An empty sum is zero whatever its terms are, so none may be moved out of it."""
        bound = (node.indices for node in walk(self.expr) if isinstance(node, Reduce))
        return all(self.extents[index] for indices in bound for index in indices)

    @lazy
    def scaled(self) -> bool:
        """Whether the outermost sum has a factor that none of its indices reaches.

        Such a factor is applied once, to the whole sum, so that a mean of ones is one.
        """
        product = as_product(self.expr)
        outside = (factor.expr.free.isdisjoint(product.indices) for factor in product.factors)
        return bool(product.indices) and any(outside)

    @lazy
    def owners(self) -> dict[str, int]:
        """A number for each index, shared by those whose loops may nest in any order.

        Zero is for the result's indices and the outermost sums.
        """
        subscripts = (s for access in accesses(self.destination.target) for s in access.subscripts)
        owners = {s: 0 for s in subscripts if isinstance(s, str)}
        pending, numbers = [(self.expr, 0)], itertools.count(1)
        while pending:
            node, owner = pending.pop()
            children = node.children
            if is_product(node) and self.may_factor:
                owners.update(dict.fromkeys(as_product(node).indices, owner))
                children = tuple(factor.expr for factor in as_product(node).factors)
            elif isinstance(node, Reduce):
                owners.update(dict.fromkeys(node.indices, next(numbers)))
            pending += [(child, next(numbers)) for child in reversed(children)]
        return owners


def _all_fields(kind: Any, *, but: set[str]) -> Callable[[Any], Hashable]:
    return operator.attrgetter(*(f.name for f in fields(kind) if f.name not in but))


# A new field is part of a problem's identity unless it is named here. A search makes no names.
_OF_PROBLEM = _all_fields(Problem, but={"setting", "extents", "reserved"})
_OF_SETTING = _all_fields(Setting, but={"tensors", "searched", "slicings"})

# Plans a problem apart from its program, with the tensors that it reads as operands.
PlanAlone = Callable[[Problem], Plan]


@record
class Choice:
    """A point in the search: the order of loops, the lanes, and the format of one operand."""

    units: tuple[Unit, ...]
    lanes: frozenset[str] = frozenset()
    lead: Access | None = None
    format: Format | None = None
    # Other operands list a unit of several indices in one level too, and are walked beside it.
    merges: bool = False
