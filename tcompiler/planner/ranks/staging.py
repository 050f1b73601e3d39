"""One assignment as a stage: which indices can be cut, and what each rank then computes."""

import math
from collections.abc import Mapping, Sequence

from tcompiler.ir.expr import Access, Expr, Reduce, accesses, map_children, type_of
from tcompiler.ir.rewrites import as_product, fresh_name, is_product
from tcompiler.ir.symmetry import Groups, symmetric_modes
from tcompiler.planner.assignments import Assignment
from tcompiler.planner.axes import dense_strides
from tcompiler.planner.ranks.balance import tensor_grid
from tcompiler.planner.ranks.bounds import least_words
from tcompiler.planner.ranks.choice import Parts, Use, best_grid, blocks_of, selection
from tcompiler.planner.ranks.stages import Held, Read, Stage
from tcompiler.planner.tensors import Tensor, absence_of
from tcompiler.planner.workload import Workload, annihilators
from tcompiler.records import record, replace
from tcompiler.storage.formats import coo
from tcompiler.storage.statistics import Statistics


@record
class Staging:
    """`typed` has each tensor with the kind that the language gives it, and `held` as it lies.

    The result keeps its absence if `masked`, and is stored along one axis if `packed`.
    """

    step: Assignment
    typed: Mapping[str, Tensor]
    held: Mapping[str, Held]
    ranks: int
    given: Parts | None
    masked: bool = False
    packed: Groups = ()

    def stage(self) -> tuple[Stage, float]:
        """The stage, and its price in words."""
        step, (fold, cuttable) = self.step, self._cuttable()
        result = Use(step.target, Held(self._result()))
        chosen = best_grid(cuttable, step.extents, self._uses(), result, self.ranks, self.given)
        axes = [axis for axis, parts in enumerate(chosen.grid.parts) if parts > 1]
        indices, grid = tuple(chosen.indices[axis] for axis in axes), chosen.grid.along(axes)
        local, sources = self._on_blocks(indices)
        lead = self._lead(local, sources)
        reads, placed = {}, dict(self.held)
        for name, use in sources.items():
            source, blocks = use.access.name, blocks_of(use, grid, indices)
            if (held := placed[source]).yet:
                shape = held.tensor.stored_shape
                home = blocks.shares if blocks.tiles(shape) else tensor_grid(shape, self.ranks)
                held = placed[source] = replace(held, grid=home, yet=False)
            rows = None if held.tensor.packed else _rows(name, local.expr, lead)
            reads[name] = Read(source, held, blocks, rows)
        # Only a cut narrows the result: a literal or a gather may leave zeros, which count.
        modes = tuple(s if s in indices else "" for s in step.target.subscripts)
        blocks = blocks_of(Use(replace(step.target, subscripts=modes), result.held), grid, indices)
        shares = blocks.shares if step.shape else None
        folds = fold if indices and blocks.copies > 1 else None
        rows = _rows(step.target.name, local.target, lead) if folds == "sum" else None
        rows = None if self.packed else rows
        written = Read(step.target.name, replace(result.held, grid=shares), blocks, rows)
        stage = Stage(local, indices, grid, reads, written, folds, lead=lead.name if lead else None)
        bound = least_words(step, self.held, self.ranks) if not self.packed else 0.0
        return replace(
            stage, symmetry=() if indices else self.packed, lower_bound=bound
        ), chosen.cost

    def _accesses(self) -> list[Access]:
        found = accesses(self.step.expr) + accesses(self.step.target)[1:]
        return [access for access in dict.fromkeys(found) if access.name in self.held]

    def _uses(self) -> list[Use]:
        return [Use(access, self.held[access.name]) for access in self._accesses()]

    def _result(self) -> Tensor:
        step, dtype = self.step, type_of(self.step.expr)
        if step.sparse and not self.packed:
            entries = Workload(self.typed, step.extents).entries(step.expr)
            format, statistics = coo(range(len(step.shape))), Statistics(step.shape, entries)
            return Tensor(step.shape, dtype, format=format, statistics=statistics)
        absence = absence_of(step.expr, self.typed) if self.masked and not step.initial else None
        mask = absence.modes_of(step.target) if absence else None
        strides = dense_strides(step.shape, self.packed)
        return Tensor(
            step.shape, dtype, strides, False, mask, symmetry=self.packed, packed=self.packed
        )

    def _cuttable(self) -> tuple[str, list[str]]:
        """The reduction that joins the ranks' parts, and the indices that may be cut."""
        step, expr, fold = self.step, self.step.expr, "sum"
        if not all(step.extents.values()):
            return fold, []
        modes = step.target.subscripts
        owned = [s for s in modes if isinstance(s, str) and modes.count(s) == 1]
        summed = sorted(step.target.free.difference(modes))
        if is_product(expr):
            summed += as_product(expr).indices
        elif isinstance(expr, Reduce) and step.target.is_plain:
            # Sparse parts can only be added, and one absent term makes a whole product absent.
            whole = absence_of(expr, self.typed) is None
            if not step.sparse and (expr.op in ("max", "min") or (expr.op == "prod" and whole)):
                fold, summed = expr.op, [*expr.indices]
        in_groups = [use.access.free for use in self._uses() if use.held.tensor.packed]
        used = frozenset[str]().union(*(access.free for access in self._accesses()))
        if self.packed:
            longest = sorted(filter(self._keeps_symmetry, summed), key=step.extents.__getitem__)
            owned, summed = [], longest[-1:]
        cuttable = owned + [index for index in summed if index in used]
        return fold, [i for i in cuttable if not any(i in group for group in in_groups)]

    def _keeps_symmetry(self, index: str) -> bool:
        """Whether the sum over a part of this index is symmetric by itself."""
        local, sources = self._on_blocks((index,))

        def symmetry_of(name: str) -> Groups:
            return sources[name].held.tensor.packed if name in sources else ()

        return symmetric_modes(local.target, local.expr, local.extents, symmetry_of) == self.packed

    def _on_blocks(self, indices: Sequence[str]) -> tuple[Assignment, dict[str, Use]]:
        """The step with a name for each different block that it reads, and what those are."""
        names: dict[object, str] = {}
        sources: dict[str, Use] = {}

        def renamed(expr: Expr) -> Expr:
            inner = map_children(expr, renamed)
            if not isinstance(expr, Access) or expr.name not in self.held:
                return inner
            assert isinstance(inner, Access)
            use = Use(expr, self.held[expr.name])
            if (block := (expr.name, selection(use, indices))) not in names:
                taken = [*self.typed, *sources] if any(k == expr.name for k in sources) else []
                names[block] = fresh_name(expr.name, taken)
                sources[names[block]] = use
            packed = use.held.tensor.packed
            subscripts = (0 if isinstance(s, int) and not packed else s for s in inner.subscripts)
            return Access(names[block], tuple(subscripts), expr.dtype, expr.at)

        expr, target = renamed(self.step.expr), map_children(self.step.target, renamed)
        assert isinstance(target, Access)
        return replace(self.step, target=target, expr=expr), sources

    def _lead(self, local: Assignment, sources: Mapping[str, Use]) -> Access | None:
        """The largest sparse operand whose absence annihilates each term."""
        found, pending = [], [local.expr] if is_product(local.expr) else []
        while pending:
            if not isinstance(part := pending.pop(), Access):
                pending += (
                    annihilators(part) if not isinstance(part, Reduce) or is_product(part) else []
                )
            elif part.is_plain and part.name in sources and sources[part.name].held.tensor.format:
                found.append(part)
        return max(found, key=lambda access: sources[access.name].entries, default=None)


def _rows(name: str, expr: Expr, lead: Access | None) -> tuple[int, int] | None:
    """A mode that every use of `name` in `expr` has one index of `lead` in, and the lead's mode."""
    uses = [access.subscripts for access in accesses(expr) if access.name == name]
    for mode, subscripts in enumerate(zip(*uses, strict=True) if lead else ()):
        assert lead is not None
        if len(set(subscripts)) == 1 and subscripts[0] in lead.subscripts:
            return mode, lead.subscripts.index(subscripts[0])
    return None


def repeated_work(stage: Stage, step: Assignment, typed: Mapping[str, Tensor]) -> float:
    """The terms that one rank computes of a product, if it follows the best order."""
    if not is_product(step.expr):
        return 0.0
    parts = dict(zip(stage.indices, stage.grid.parts, strict=True))
    tree = Workload(typed, step.extents).order(as_product(step.expr).factors, step.expr.free)
    total = 0.0
    for node in tree.nodes():
        involved = node.free.union(*(child.free for child in node.children))
        own = node.work - sum(child.work for child in node.children)
        total += own / math.prod(parts.get(index, 1) for index in involved)
    return total
