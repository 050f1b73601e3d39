"""The part of a driver that runs one native step, as `launch.py` does."""

import math
from collections.abc import Mapping
from typing import NamedTuple, assert_never

from tcompiler.backends.checks import describe_result
from tcompiler.backends.cpu.export import levels
from tcompiler.backends.cpu.export.code import Scope, Word, format_words, message, stored_bytes
from tcompiler.backends.cpu.export.runtime.records import VAST
from tcompiler.backends.cpu.source import print_module
from tcompiler.ir.open_extents import Open, extent_of, symbols_of
from tcompiler.loops.addressing import element_strides
from tcompiler.loops.ir import Function, Parameter, Role
from tcompiler.loops.lower import lower
from tcompiler.native.memory import CACHE_LINE, whole_lines
from tcompiler.planner.loop import Write
from tcompiler.planner.plan import Native, Nest, nests_of, stored_nests
from tcompiler.planner.scratch import spare_bytes
from tcompiler.planner.tensors import row_major
from tcompiler.planner.threads import THREAD_START
from tcompiler.storage.elements import coordinate_type
from tcompiler.storage.formats import Format

_GEMMS = {"float32": "sgemm", "float64": "dgemm", "complex64": "cgemm", "complex128": "zgemm"}
_MOST_CELLS = (1 << 31) - 64


class _Copies(NamedTuple):
    """The private copies of one result. `corner` is where a task's belongs, in elements."""

    shape: list[int]
    strides: list[int]
    bytes_each: int
    corner: str
    room: str


class Launching:
    def __init__(self, scope: Scope, step: Native) -> None:
        self.scope, self.code, self.step, self.split = scope, scope.code, step, step.split
        self.tensors, self.nests = scope.plan.tensors, nests_of(step)
        self.functions = lower(step, self.tensors)
        for name in step.reads:
            scope.value(name)
        access = self.split.access
        self.walked = scope.value(access.name) if access else ""
        self.format = self.tensors[access.name].format if access else None
        # For each result, where its elements go.
        self.out: dict[str, str] = {}
        self.copies: dict[str, _Copies] = {}

    def write(self) -> None:
        code, first = self.code, stored_nests(self.step)[0]
        self.threads = self._threads()
        size = code.call("tasks_bytes", self.threads, len(self.split.loops))
        self.tasks = code.take(size)
        self.step_bytes = 8 * (1 + max(len(function.parameters) for function in self.functions))
        self.frames = code.take(f"most_tasks({self.threads}) * {self.step_bytes}")
        if first.write.lists:
            self._cut(0)
            self._list_entries(first)
        elif self._only_aligns(first):
            self._align(first)
        else:
            self._enter_results()
            self._compute()
        code.give_back(self.frames, self.tasks)
        if self.split.by_length:
            code.do("discard", "run", self.tasks)

    def _threads(self) -> str:
        """As many as were planned, or more if the planner had no more, scaled to the operands."""
        code, threads = self.code, self.split.threads
        if threads == 1:
            return "1"
        repaid, copied = threads, 0
        if threads == self.scope.plan.machine.threads:
            shared = (self.tensors[n.target.name] for n in self.nests if not n.split.owned)
            copied = sum(stored_bytes(tensor) for tensor in shared if not tensor.format)
            work = self.step.cost.seconds * threads * 1e9
            repaid = round(min(math.sqrt(work / THREAD_START), 1 << 30))
        access, extents = self.split.access, self.nests[0].extents
        indices = (index for loop in self.nests[0].loops for index in loop.indices)
        others = [extents[i] for i in indices if not (access and i in access.free)]
        size = math.prod(extent_of(symbol) for n in others for symbol in symbols_of(n))
        statistics = self.tensors[access.name].statistics if access else None
        entries = max(round(statistics.entries), 1) if statistics else 1
        planned = min(int(size) * entries, VAST)

        def wanted(count: Word) -> str:
            actual = f"{code.spelled(size)} * {count}"
            return code.call("threads_for", "run", threads, repaid, actual, planned, copied)

        count = f"count_values({self.walked})" if access else 1
        return code.let("threads", wanted(count), measured=wanted(entries))

    def _only_aligns(self, nest: Nest) -> bool:
        source = self.step.reads[0] if nest.packs else ""
        alike = (
            nest.packs and self.tensors[source].strides == self.tensors[nest.target.name].strides
        )
        return alike and self.scope.outlasts_the_plan(source)

    def _align(self, nest: Nest) -> None:
        scope, name, source = self.scope, nest.target.name, self.scope.value(self.step.reads[0])
        self._enter_results()
        scope.values[name] = self.code.let("aligned", source)
        with self.code.block(f"if {source} & {CACHE_LINE - 1}"):
            self._compute()
            self.code.line(f"{scope.values[name]} = {self.out[name]}")

    def _enter_results(self) -> None:
        scope, code = self.scope, self.code
        for nest in stored_nests(self.step):
            name, zeroed = nest.target.name, not nest.fills_result
            result = self.tensors[name]
            if nest.pattern and result.format:
                made = scope.hold(name, code.new_sparse(result, result.format))
                shared = sum(len(level.modes) for level in result.format.spine)
                values = code.call(
                    "with_pattern", "run", made, scope.value(nest.pattern.name), shared
                )
                self.out[name] = code.let("values", values)
                if zeroed:
                    size = f"count_values({made}) * {result.dtype.itemsize}"
                    code.do("clear", "run", self.out[name], size)
            else:
                self.out[name] = (
                    scope.value(name) if nest.continues else scope.allocate(name, zeroed)
                )

    def _cut(self, tile: Word) -> None:
        code, split, nest = self.code, self.split, self.nests[0]
        shrinks = bool(split.owned) and not split.even
        code.do("begin_tasks", self.tasks, len(split.loops), self.threads, shrinks)
        if self.format and split.access:
            positions = [levels.position(self.format, depth) for depth in range(len(split.loops))]
            leaf = levels.position(self.format, len(self.format.spine) - 1)
            code.do("balanced_tasks", self.tasks, self.walked, tile, positions, split.owned, leaf)
            if split.by_length:
                operand = self.scope.origins.get(split.access.name, 0)
                starts = self._level(self.walked, self.format, 1) + ".starts"
                code.do("plan_visits", "run", self.tasks, starts, operand)
        elif split.loops:
            loop, product = split.loops[0], nest.contraction
            cells = math.prod(nest.extents[index] for index in loop.indices)
            cells = product.cells(loop.indices, nest.extents) if product else cells
            grain, power = loop.widths[0] if loop.widths else 1, round(256 * split.power)
            code.do("even_tasks", self.tasks, cells, grain, split.owned, power)
        else:
            code.do("add_task", self.tasks, 0, 0)

    def _compute(self) -> None:
        code, (function,) = self.code, self.functions
        scratch = self._scratch(function)
        tiles = f"count_tiles({self.walked})" if self.format and self.format.tiling else 1
        with code.each("tile", tiles) as tile:
            self._cut(tile)
            shares = self.threads != "1" and self.split.owned < len(self.split.loops)
            for nest in stored_nests(self.step) if shares else ():
                if nest is self.step or not nest.split.owned:
                    self.copies[nest.target.name] = self._private_copies(nest)
            self._call(function, scratch)
            for name, copies in self.copies.items():
                self._merge(name, copies)
        code.give_back(*scratch.values())

    def _private_copies(self, nest: Nest) -> _Copies:
        result, split = self.tensors[nest.target.name], nest.split
        shape, places = list(result.stored_shape), dict[int, str]()
        if result.format:
            shape, places = [1, *(result.shape[m] for m in result.format.block)], {0: "task.node"}
        elif split.owned and not result.packed:
            assert self.format is not None
            own, owned = levels.position(self.format, split.owned - 1), dict[object, str]()
            for depth, loop in enumerate(split.loops[: split.owned]):
                for column, index in enumerate(loop.indices):
                    wanted = levels.position(self.format, depth, column)
                    at = "coordinate_of", self.walked, "task.node", own, wanted
                    owned[index] = self.code.call(*at)
            places = {a: owned[s] for a, s in enumerate(nest.target.subscripts) if s in owned}
        steps = element_strides(result)
        corner = " + ".join(
            ["0", *(f"{at} * {self.code.spelled(steps[a])}" for a, at in places.items())]
        )
        shape = [1 if axis in places else extent for axis, extent in enumerate(shape)]
        strides = [0 if a in places else s for a, s in enumerate(row_major(tuple(shape)))]
        each = whole_lines(math.prod(shape) * result.dtype.itemsize)
        size = self.code.spelled(each)
        room = self.code.take(
            f"{self.tasks}.private * {size}", zeroed=True, measured=f"({self.threads} - 1) * {size}"
        )
        return _Copies(shape, strides, each, corner, room)

    def _copy_of_task(self, copies: _Copies) -> str:
        return f"{copies.room} + (task.copy - 1) * {self.code.spelled(copies.bytes_each)}"

    def _merge(self, name: str, copies: _Copies) -> None:
        code, result = self.code, self.tensors[name]
        with code.each("task", f"{self.tasks}.total") as number:
            code.line(f"task = task_at({self.tasks}, {number})")
            with code.block("if task.copy"):
                part = f"{self.out[name]} + ({copies.corner}) * {result.dtype.itemsize}"
                source = self._copy_of_task(copies), copies.strides
                code.transfer(result, copies.shape, (part, element_strides(result)), source, True)
        code.give_back(copies.room)

    def _scratch(self, function: Function) -> dict[str, str]:
        rooms = {}
        for parameter in (p for p in function.parameters if p.role is Role.SCRATCH):
            (length, zeroed), size = parameter.at, parameter.var.type.dtype.itemsize
            total = f"{self.threads} * {self.code.spelled(length * size)}"
            rooms[parameter.of] = self.code.take(total, bool(zeroed))
        return rooms

    def _call(self, function: Function, scratch: Mapping[str, str], given: Word = 0) -> None:
        code, tasks = self.code, self.tasks
        source = print_module(function, self.scope.plan.machine.processor.vector_bytes)
        kernel = code.kernels.setdefault(source, f"kernel{len(code.kernels)}")
        words = [self._argument(p, scratch, given) for p in function.parameters]
        with code.each("task", f"{tasks}.total") as number:
            code.line(f"task = task_at({tasks}, {number})")
            code.line(f"frame = {self.frames} + {number} * {self.step_bytes}")
            for place, word in enumerate(words, start=1):
                code.line(f"frame[{place}] = {code.spelled(word)}")
        roles = [parameter.role for parameter in function.parameters]
        worker = 1 + roles.index(Role.WORKER) if Role.WORKER in roles else 0
        frames = self.frames, self.step_bytes, f"{tasks}.total"
        code.do("run_frames", "run", kernel, *frames, self.threads, worker)

    def _level(self, record: str, format: Format | None, depth: int, column: int = 0) -> str:
        assert format is not None
        return self.code.call("level_at", record, levels.position(format, depth, column))

    def _argument(self, parameter: Parameter, scratch: Mapping[str, str], given: Word) -> Word:
        scope, of, at = self.scope, parameter.of, parameter.at
        copies, listed = self.copies.get(of), self.nests[0].target.name
        match parameter.role:
            case Role.VALUES:
                return scope.value(of) + ".values" * bool(self.tensors[of].format)
            case Role.MASK:
                return scope.masks[of]
            case Role.STARTS:
                level = self._level(scope.value(of), self.tensors[of].format, *at)
                return (
                    f"{level}.starts" if at[0] else self.code.let("root", f"[{level}.count << 32]")
                )
            case Role.COORDINATES:
                return self._level(scope.value(of), self.tensors[of].format, *at) + ".coordinates"
            case Role.OUT_COORDINATES | Role.OUT_STARTS:
                format = self.tensors[listed].format
                assert format is not None
                level = self._level(scope.value(listed), format, len(format.spine) - 1, *at)
                return level + (".coordinates" if at else ".starts")
            case Role.OUT if copies:
                return f"{self._copy_of_task(copies)} if task.copy else {self.out[of]}"
            case Role.OUT:
                return self.out.get(of, 0)
            case Role.STRIDE | Role.OUT_STRIDE:
                stride = self.code.spelled(element_strides(self.tensors[of])[at[0]])
                if copies and parameter.role is Role.OUT_STRIDE:
                    return f"{self.code.spelled(copies.strides[at[0]])} if task.copy else {stride}"
                return stride
            case Role.SHAPE:
                return self.tensors[of].shape[at[0]]
            case Role.EXTENT:
                return self.nests[at[0]].extents[of]
            case Role.RANGE:
                return f"task[TASK + {2 * at[0] + at[1]}]"
            case Role.VISITS:
                return "task.visits"
            case Role.SCRATCH:
                return scratch[of]
            case Role.NUMBER:
                return at[0]
            case Role.GEMM:
                return f"run.{gemm_option(of)}"
            case Role.GIVEN:
                return given
            case Role.WORKER:
                return 0
        assert_never(parameter.role)

    def _pass(self, function: Function, given: Word = 0) -> None:
        scratch = self._scratch(function)
        self._call(function, scratch, given)
        self.code.give_back(*scratch.values())

    def _list_entries(self, nest: Nest) -> None:
        scope, code, name, (bound, count, fill) = (
            self.scope,
            self.code,
            nest.target.name,
            self.functions,
        )
        result, what = self.tensors[name], describe_result(nest, scope.plan)
        assert result.format is not None
        cells = math.prod(nest.extents[index] for index in nest.collected)
        if nest.write is Write.COLLECT and isinstance(cells, Open):
            refusal = message(f"{what} has rows of \0 cells, too many for this kernel's workspace")
            code.do("check_open", "run", cells, 0, _MOST_CELLS, refusal)
        leaf = sum(coordinate_type(result.shape[m]).itemsize for m in result.format.spine[-1].modes)
        leaf += math.prod(result.shape[m] for m in result.format.block) * result.dtype.itemsize
        noted = code.call("note_room", self.tasks, self.frames, self.step_bytes)
        self._pass(bound)
        leaves = code.let("leaves", noted)
        with code.block(f"if {leaves} * {code.spelled(leaf)} > {spare_bytes(scope.plan.machine)}"):
            self._pass(count, code.let("most", code.call("most_leaves", leaf)))
            code.line(f"{leaves} = {noted}")
            refusal = message(f"{what} has more entries than the \0 that there is room for")
            code.do("check_leaves", "run", leaves, leaf, refusal)
        made = scope.hold(name, code.new_sparse(result, result.format))
        code.do("reserve_leaves", "run", made, leaves)
        self.out[name] = f"{made}.values"
        self._pass(fill, "task.first_leaf")
        code.do("close_gaps", "run", made, self.tasks, self.frames, self.step_bytes)
        if nest.write is Write.SORT:
            format = format_words(result.format)
            scope.hold(name, code.call("assemble", "run", made, result.shape, format))


def gemm_option(dtype: str) -> str:
    """The field of the options that has BLAS's product for this element type."""
    return _GEMMS[dtype]
