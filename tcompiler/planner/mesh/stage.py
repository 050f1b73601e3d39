"""A stage: one elementwise expression, perhaps under one reduction, which the mesh runs whole."""

from collections.abc import Iterator, Mapping

from tcompiler.ir.expr import Access, Apply, Expr, Reduce, accesses
from tcompiler.ir.printing import show
from tcompiler.lazy import lazy
from tcompiler.planner.mesh.presence import ALWAYS, Presence, implies, presence_of
from tcompiler.planner.tensors import Tensor
from tcompiler.records import record


@record(eq=False)
class Stage:
    """`target = fold[summed](body)`.

    Its space is a list of entries, which are points of the `spine` indices, times the `dense`
    indices. A tensor that can be absent is a list of coordinates in its `varying_modes`, with a
    dense block over the other modes at each. A `sparse` result is listed even if never absent.
    """

    target: Access
    shape: tuple[int, ...]
    fold: str | None
    summed: tuple[str, ...]
    body: Expr
    extents: Mapping[str, int]
    tensors: Mapping[str, Tensor]
    sparse: bool = False
    # The result starts as zeros, so that none of it is absent.
    filled: bool = False

    def __str__(self) -> str:
        reduced = Reduce(self.fold, self.summed, self.body) if self.fold and self.summed else None
        return f"{show(self.target)} {'+=' if self.filled else '='} {show(reduced or self.body)}"

    def listed_modes(self, access: Access) -> tuple[int, ...] | None:
        if access == self.target:
            return self.result_modes
        return self.tensors[access.name].varying_modes

    def shape_of(self, access: Access) -> tuple[int, ...]:
        return self.shape if access == self.target else self.tensors[access.name].shape

    def can_be_absent(self, access: Access) -> bool:
        return self.listed_modes(access) is not None

    @lazy
    def accesses(self) -> tuple[Access, ...]:
        """Those of the body, but for the index operands within them."""
        return tuple(dict.fromkeys(_leaves(self.body, with_stored=True)))

    @lazy
    def reads(self) -> tuple[Access, ...]:
        """Those whose values are needed, and not their presence alone."""
        return tuple(dict.fromkeys(_leaves(self.body, with_stored=False)))

    @lazy
    def gathers(self) -> tuple[Access, ...]:
        found = (inner for a in (self.target, *self.accesses) for inner in accesses(a)[1:])
        return tuple(dict.fromkeys(found))

    @lazy
    def presence(self) -> Presence:
        return presence_of(self.body, self.can_be_absent)

    @lazy
    def spine(self) -> tuple[str, ...]:
        """The indices that the host resolves: of patterns, gathers and a result's diagonal."""
        found = {i for a in self.accesses for i in a.along(self.listed_modes(a) or ()).free}
        found.update(index for gather in self.gathers for index in gather.free)
        found.update(i for i in self.target.free if self.target.subscripts.count(i) > 1)
        return tuple(index for index in self.indices if index in found)

    @lazy
    def indices(self) -> tuple[str, ...]:
        named = (s for a in accesses(self.target) for s in a.subscripts if isinstance(s, str))
        return tuple(dict.fromkeys((*named, *self.summed)))

    @lazy
    def dense(self) -> tuple[str, ...]:
        return tuple(index for index in self.indices if index not in self.spine)

    @lazy
    def has_entries(self) -> bool:
        return not self.target.is_plain or any(map(self.is_keyed, self.accesses))

    @lazy
    def key_modes(self) -> tuple[int, ...]:
        """The modes of the result that an entry settles."""
        return tuple(m for m, s in enumerate(self.target.subscripts) if s not in self.dense)

    @lazy
    def result_modes(self) -> tuple[int, ...] | None:
        """The modes in which the result is listed; None if it is dense."""
        listed = self.presence != ALWAYS or (self.sparse and self.has_entries)
        return self.key_modes if listed and not self.filled else None

    def is_keyed(self, access: Access) -> bool:
        """Whether it takes an entry to find an element."""
        if access == self.target:
            return bool(self.key_modes)
        return (
            self.can_be_absent(access) or not access.free.issubset(self.dense) or access.depth > 1
        )

    def is_own(self, access: Access) -> bool:
        """Whether each entry has elements of its own, which then need no index."""
        return self.is_keyed(access) and set(self.spine).issubset(access.subscripts)

    @lazy
    def sees_absent(self) -> bool:
        """An absent term counts as zero in `max` and `min`, so one entry stands for a row's."""
        return self.fold in ("max", "min") and self.presence != ALWAYS

    @lazy
    def guards(self) -> dict[Expr, Presence]:
        """The parts that an entry's flag must keep at zero, lest they meet an infinity."""
        found: dict[Expr, Presence] = {}
        pending = [(self.body, [ALWAYS if self.sees_absent else self.presence])]
        while pending:
            node, known = pending.pop()
            if isinstance(node, Apply):
                presence = presence_of(node, self.can_be_absent)
                if node.op not in ("add", "sub") and not any(implies(k, presence) for k in known):
                    found[node], known = presence, [*known, presence]
                pending += [(arg, known) for arg in node.args if node.op != "stored"]
        return found

    @lazy
    def flags(self) -> tuple[Presence, ...]:
        return tuple(dict.fromkeys(self.guards.values()))


def _leaves(expr: Expr, *, with_stored: bool) -> Iterator[Access]:
    if isinstance(expr, Access):
        yield expr
    elif isinstance(expr, Apply) and (with_stored or expr.op != "stored"):
        for arg in expr.args:
            yield from _leaves(arg, with_stored=with_stored)
