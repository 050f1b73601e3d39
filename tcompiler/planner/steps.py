"""Collecting a plan's steps: each chosen nest, after the conversions and copies that it needs."""

from collections.abc import Callable
from dataclasses import field

from tcompiler.ir import rewrites
from tcompiler.ir.expr import Access, Expr
from tcompiler.ir.symmetry import Groups
from tcompiler.planner import reasons, traffic
from tcompiler.planner.blocking import blocked_step
from tcompiler.planner.fusion import plan_nests
from tcompiler.planner.gathers import far_gathers, staged_gather
from tcompiler.planner.loop import Loop, Required
from tcompiler.planner.packing import packed
from tcompiler.planner.plan import Blocked, Convert, Cost, Mirror, Nest, Plan, Step
from tcompiler.planner.problem import Destination, Problem, Setting
from tcompiler.planner.search import Found, best_nest
from tcompiler.planner.slicing import sliced_step
from tcompiler.planner.tensors import Tensor, row_major
from tcompiler.records import record, replace
from tcompiler.storage.formats import Format, Level, coo
from tcompiler.storage.statistics import Projected, Statistics, count_cells


@record(frozen=False)
class Steps:
    setting: Setting
    steps: list[Step] = field(default_factory=list)
    _copies: dict[tuple[str, Format | tuple[int, ...] | None], str] = field(default_factory=dict)

    def compute(self, problem: Problem) -> None:
        budget = self.setting.budget
        too_large = budget is not None and _bytes_needed(problem) > budget
        if too_large and (sliced := sliced_step(problem, _alone_in_slices)):
            self.steps.append(sliced[0])
            self.setting.tensors[problem.destination.target.name] = sliced[1]
        elif blocked := blocked_step(problem, _alone):
            self._add_blocked(*blocked)
        else:
            self.compute_in_nests(problem)

    def compute_in_nests(self, problem: Problem) -> None:
        while staged := staged_gather(problem):
            self.compute_in_nests(staged[0])
            problem = staged[1]
        for found in plan_nests(problem):
            self._add(found)

    def _add_blocked(self, step: Blocked, matrix: Access, format: Format) -> None:
        copy = self.convert(matrix.name, format, "its blocks are full enough to pay")
        views = {
            name: replace(view, source=copy) if view.source == matrix.name else view
            for name, view in step.views.items()
        }
        self.steps.append(replace(step, views=views))
        self.setting.tensors[step.result.source] = step.plain.tensors[step.result.source]

    def _new_name(self, source: str) -> str:
        # A star cannot be in the name of a statement or of a temporary that is still to come.
        return rewrites.fresh_name(f"{source.partition('*')[0]}*", self.setting.tensors)

    def convert(self, name: str, format: Format | None, why: str) -> str:
        """The name of tensor `name` in `format`."""
        tensors = self.setting.tensors
        source = tensors[name]
        if source.packed:
            return self.convert(self._expanded(name), format, why)
        if format == source.format:
            return name
        if (name, format) in self._copies:
            return self._copies[name, format]
        copy = self._copies[name, format] = self._new_name(name)
        in_place = bool(source.format and format and traffic.keeps_leaves(source.format, format))
        scratch = 0.0
        if source.format and format:
            assert source.statistics is not None
            statistics = source.statistics
            if format.block and format.block != source.format.block:
                modes = [None if m in format.block else m for m in range(len(source.shape))]
                statistics = Projected(source.shape, statistics, modes)
            tensors[copy] = Tensor(source.shape, source.dtype, format=format, statistics=statistics)
            nanoseconds, size = traffic.conversion(source, format)
            scratch = traffic.conversion_scratch(source, format)
            notes = (why, reasons.for_conversion(source, format))
            if not format.block:
                tensors[name] = replace(source, copies=(*source.copies, format))
        else:
            cells = count_cells(source.shape)
            shape, dtype = source.shape, source.dtype
            if format:
                made = Tensor(shape, dtype, format=format, statistics=Statistics(shape, cells))
            else:
                made = Tensor(shape, dtype, row_major(shape), mask=tuple(range(len(shape))))
            tensors[copy] = made
            nanoseconds, size, notes = cells, traffic.tensor_bytes(tensors[copy]), (why, "")
        cost = Cost(nanoseconds * 1e-9, 0, scratch, size)
        self.steps.append(Convert(copy, name, cost, tuple(filter(None, notes)), in_place))
        return copy

    def _expanded(self, name: str) -> str:
        """The name of a copy of packed tensor `name` that has all its elements."""
        source, copy = self.setting.tensors[name], self._new_name(name)
        extents = {f"m{mode}": extent for mode, extent in enumerate(source.shape)}
        target, access = (Access(n, tuple(extents), source.dtype) for n in (copy, name))
        destination = Destination(target, source.shape, symmetry=source.symmetry)
        self._add(best_nest(Problem(self.setting, destination, access, extents)))
        return copy

    def _laid_out(self, name: str, strides: tuple[int, ...], why: str, row: str = "") -> str:
        """The name of a copy of dense tensor `name` with these strides; `row` names its lanes."""
        if (name, strides) not in self._copies:
            source, copy = self.setting.tensors[name], self._new_name(name)
            self._copies[name, strides] = copy
            last = strides.index(1)
            extents = {row if row and m == last else f"#{m}": n for m, n in enumerate(source.shape)}
            target, access = (Access(n, tuple(extents), source.dtype) for n in (copy, name))
            destination = Destination(target, source.shape, strides=strides)
            found = best_nest(Problem(self.setting, destination, access, extents), may_pack=False)
            self._add(found, packing=why)
        return self._copies[name, strides]

    def _add(self, found: Found, packing: str = "") -> None:
        draft = found.best.draft
        why = (packing,) if packing else reasons.for_nest(found)
        changes: dict[Expr, Expr] = {}
        for access in draft.problem.accesses:
            name = access.name
            if access in draft.formats:
                name = self.convert(name, draft.formats[access], "the loops below read it that way")
            elif name in found.best.packs:
                mode = found.best.packs[name]
                if (index := access.subscripts[mode]) in draft.choice.lanes:
                    source = self.setting.tensors[name]
                    why_packed = reasons.for_packing(name, source, mode)
                    name = self._laid_out(
                        name, packed(source, mode).strides, why_packed, str(index)
                    )
            elif access in found.best.copies:
                name = self._laid_out(name, found.best.copies[access], reasons.FOR_BLAS)
            if name != access.name:
                changes[access] = replace(access, name=name)
        size = 0 if draft.nest.continues else traffic.tensor_bytes(draft.result)
        if draft.problem.destination.strides and not packing:
            # The gaps between the rows of a caller's array are not ours.
            size = min(size, count_cells(draft.result.shape) * draft.result.dtype.itemsize)
        cost = replace(found.best.cost, result_bytes=size)
        nest = _reading(draft.nest, changes)
        nest = replace(nest, cost=cost, reasons=why, packs=bool(packing))
        destination, result = draft.problem.destination, draft.result
        self.setting.tensors[nest.target.name] = result
        nest = replace(nest, prefetched=nest.prefetched + far_gathers(nest, self.setting))
        if destination.sparse and destination.packed:
            result = self._add_mirrored(nest, result, destination.packed)
        else:
            self.steps.append(nest)
        self.setting.tensors[nest.target.name] = replace(result, symmetry=destination.symmetry)

    def _add_mirrored(self, nest: Nest, unique: Tensor, groups: Groups) -> Tensor:
        """A nest that lists the unique entries of a sparse result, and the step that lists all."""
        name, shape = nest.target.name, unique.shape
        self.setting.tensors[source := self._new_name(name)] = unique
        statistics = Statistics(shape, traffic.mirrored_entries(unique, groups))
        format = coo(range(len(shape)))
        if unique.format and unique.format.levels[0].dense:
            format = Format((Level((0,), dense=True), Level((1,))))
        whole = Tensor(shape, unique.dtype, format=format, statistics=statistics)
        nanoseconds, scratch = traffic.mirroring(unique, groups)
        cost = Cost(nanoseconds * 1e-9, 0, scratch, traffic.tensor_bytes(whole))
        self.steps.append(replace(nest, target=replace(nest.target, name=source)))
        self.steps.append(Mirror(name, source, groups, cost))
        return whole


def _alone(
    problem: Problem, compute: Callable[[Steps, Problem], None] = Steps.compute_in_nests
) -> Plan:
    """The plan of one problem, whose operands are the tensors that it reads."""
    name, destination = problem.destination.target.name, problem.destination
    read = {access.name: problem.tensor(access) for access in problem.accesses}
    if destination.continues:
        read[name] = problem.setting.tensors[name]
    steps = Steps(replace(problem.setting, tensors=dict(read)))
    compute(steps, replace(problem, setting=steps.setting))
    setting = steps.setting
    return Plan(setting.machine, setting.tensors, tuple(read), tuple(steps.steps), {name: name})


def _bytes_needed(problem: Problem) -> float:
    """With the result too, if it is only a step towards one in another order."""
    plan, order = _alone(problem), problem.destination.order
    result = plan.tensors[problem.destination.target.name]
    resorted = bool(order and result.format and result.format.order != order)
    return plan.temporary_bytes + resorted * traffic.tensor_bytes(result)


def _alone_in_slices(problem: Problem) -> Plan:
    return _alone(problem, Steps.compute)


def _reading(nest: Nest, changes: dict[Expr, Expr]) -> Nest:
    """`nest` with some accesses exchanged for others."""

    def access(old: Access) -> Access:
        new = changes.get(old, old)
        assert isinstance(new, Access)
        return new

    def levels(old: tuple[Required, ...]) -> tuple[Required, ...]:
        return tuple(replace(level, access=access(level.access)) for level in old)

    def loop(old: Loop) -> Loop:
        drivers, fellows = tuple(map(access, old.drivers)), tuple(map(levels, old.fellows))
        required, fetches = levels(old.required), levels(old.fetches)
        return replace(old, drivers=drivers, required=required, fellows=fellows, fetches=fetches)

    split, product = nest.split, nest.contraction
    if product:
        left, right = (rewrites.replace(side, changes) for side in (product.left, product.right))
        product = replace(product, left=left, right=right)
    return replace(
        nest,
        body=rewrites.replace(nest.body, changes),
        outer=tuple(map(loop, nest.outer)),
        inner={unit: loop(old) for unit, old in nest.inner.items()},
        split=replace(
            split, loops=tuple(map(loop, split.loops)), access=split.access and access(split.access)
        ),
        prefetched=tuple(map(access, nest.prefetched)),
        contraction=product,
        pattern=nest.pattern and access(nest.pattern),
    )
