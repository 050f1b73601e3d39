"""The part of a driver that runs one native step, as `launch.py` does."""

import math
from collections.abc import Mapping

from tcompiler.backends.cpu.compile import Compiled
from tcompiler.backends.cpu.export import levels
from tcompiler.backends.cpu.export.code import Scope, Word, format_words, message
from tcompiler.backends.cpu.export.runtime.records import VAST
from tcompiler.backends.cpu.export.runtime.tasks import POWER_PARTS
from tcompiler.backends.cpu.needs import Needs, Output, stored_bytes
from tcompiler.backends.cpu.source import print_module
from tcompiler.ir.open_extents import Open, extent_of, symbols_of
from tcompiler.loops.addressing import element_strides
from tcompiler.loops.ir import Parameter, Role
from tcompiler.native.memory import CACHE_LINE
from tcompiler.planner.loop import Write
from tcompiler.planner.plan import Native
from tcompiler.planner.scratch import leaf_bytes, spare_bytes
from tcompiler.planner.threads import THREAD_START
from tcompiler.storage.formats import Format

_GEMMS = {"float32": "sgemm", "float64": "dgemm", "complex64": "cgemm", "complex128": "zgemm"}
_MOST_CELLS = (1 << 31) - 64


class Launching:
    def __init__(self, scope: Scope, step: Native) -> None:
        self.scope, self.code, self.step, self.split = scope, scope.code, step, step.split
        self.needs = Needs(step, scope.plan)
        self.tensors, self.nests = scope.plan.tensors, self.needs.nests
        for name in step.reads:
            scope.value(name)
        access = self.split.access
        self.walked = scope.value(access.name) if access else ""
        self.format = self.tensors[access.name].format if access else None
        # For each result, where its elements go, and where its private copies are.
        self.out: dict[str, str] = {}
        self.copies: dict[str, str] = {}

    def write(self) -> None:
        code, first = self.code, self.needs.outputs[0]
        self.threads = self._threads()
        size = code.call("tasks_bytes", self.threads, len(self.split.loops))
        self.tasks = code.take(size)
        self.step_bytes = 8 * (1 + max(len(f.loops.parameters) for f in self.needs.functions))
        self.frames = code.take(f"most_tasks({self.threads}) * {self.step_bytes}")
        if first.nest.write.lists:
            self._cut(0)
            self._list_entries(first)
        elif self.needs.only_aligned:
            self._align(first.name, self.scope.value(self.needs.only_aligned))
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

    def _align(self, name: str, source: str) -> None:
        scope = self.scope
        self._enter_results()
        scope.values[name] = self.code.let("aligned", source)
        with self.code.block(f"if {source} & {CACHE_LINE - 1}"):
            self._compute()
            self.code.line(f"{scope.values[name]} = {self.out[name]}")

    def _enter_results(self) -> None:
        scope, code = self.scope, self.code
        for output in self.needs.outputs:
            nest, name, result, zeroed = output.nest, output.name, output.tensor, output.zeroed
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
        code, split = self.code, self.split
        rules = len(split.loops), split.owned, split.even, round(POWER_PARTS * split.power)
        code.do("begin_tasks", self.tasks, self.threads, *rules)
        if self.format and split.access:
            depths = range(len(self.format.spine))
            positions = [levels.position(self.format, depth) for depth in depths]
            code.do("cut_tile", self.tasks, self.walked, tile, positions, depths[-1])
            if split.by_length:
                operand = self.scope.origins.get(split.access.name, 0)
                starts = self._level(self.walked, self.format, 1) + ".starts"
                code.do("plan_visits", "run", self.tasks, starts, operand)
        elif split.loops:
            code.do("cut_coordinates", self.tasks, *self.needs.coordinates())
        else:
            code.do("add_task", self.tasks, 0, 0)

    def _compute(self) -> None:
        code, (function,) = self.code, self.needs.functions
        scratch = self._scratch(function)
        tiles = f"count_tiles({self.walked})" if self.format and self.format.tiling else 1
        with code.each("tile", tiles) as tile:
            self._cut(tile)
            for name, copy in self.needs.copies.items():
                size = code.spelled(copy.bytes_each)
                sizes = f"{self.tasks}.private * {size}", f"({self.threads} - 1) * {size}"
                self.copies[name] = code.take(sizes[0], zeroed=True, measured=sizes[1])
            self._call(function, scratch)
            for name in self.copies:
                self._merge(name)
        code.give_back(*scratch.values())

    def _copy_of_task(self, name: str) -> str:
        size = self.code.spelled(self.needs.copies[name].bytes_each)
        return f"{self.copies[name]} + (task.copy - 1) * {size}"

    def _coordinate(self, depth: int, column: int) -> str:
        """On the way to the node that a task shares."""
        assert self.format is not None
        own = levels.position(self.format, self.split.owned - 1)
        wanted = levels.position(self.format, depth, column)
        return self.code.call("coordinate_of", self.walked, "task.node", own, wanted)

    def _merge(self, name: str) -> None:
        code, result, copy = self.code, self.tensors[name], self.needs.copies[name]
        strides, part = element_strides(result), self.out[name]
        for axis, place in copy.fixed.items():
            at = self._coordinate(*place) if place else "task.node"
            part += f" + {at} * {code.spelled(strides[axis] * result.dtype.itemsize)}"
        with code.each("task", f"{self.tasks}.total") as number:
            code.line(f"task = task_at({self.tasks}, {number})")
            with code.block("if task.copy"):
                source = self._copy_of_task(name), copy.strides
                code.transfer(result, copy.shape, (part, strides), source, True)
        code.give_back(self.copies[name])

    def _scratch(self, function: Compiled) -> dict[str, str]:
        rooms = {}
        for parameter, dtype, length, zeroed in function.scratch:
            size = self.code.spelled(length * dtype.itemsize)
            rooms[parameter.of] = self.code.take(f"{self.threads} * {size}", zeroed)
        return rooms

    def _call(self, function: Compiled, scratch: Mapping[str, str], given: Word = 0) -> None:
        code, tasks = self.code, self.tasks
        source = print_module(function.loops, self.scope.plan.machine.processor.vector_bytes)
        kernel = code.kernels.setdefault(source, f"kernel{len(code.kernels)}")
        words = [self._argument(p, scratch, given) for p in function.loops.parameters]
        with code.each("task", f"{tasks}.total") as number:
            code.line(f"task = task_at({tasks}, {number})")
            code.line(f"frame = {self.frames} + {number} * {self.step_bytes}")
            for place, word in enumerate(words, start=1):
                code.line(f"frame[{place}] = {code.spelled(word)}")
        frames = self.frames, self.step_bytes, f"{tasks}.total"
        code.do("run_frames", "run", kernel, *frames, self.threads, function.worker_word)

    def _level(self, record: str, format: Format | None, depth: int, column: int = 0) -> str:
        assert format is not None
        return self.code.call("level_at", record, levels.position(format, depth, column))

    def _argument(self, parameter: Parameter, scratch: Mapping[str, str], given: Word) -> Word:
        scope, of, at = self.scope, parameter.of, parameter.at
        if constant := self.needs.constant(parameter):
            word, private = map(self.code.spelled, constant)
            return word if word == private else f"{private} if task.copy else {word}"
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
                format = self.tensors[listed := self.nests[0].target.name].format
                assert format is not None
                level = self._level(scope.value(listed), format, len(format.spine) - 1, *at)
                return level + (".coordinates" if at else ".starts")
            case Role.OUT if of in self.copies:
                return f"{self._copy_of_task(of)} if task.copy else {self.out[of]}"
            case Role.OUT:
                return self.out[of]
            case Role.RANGE:
                return f"task[TASK + {2 * at[0] + at[1]}]"
            case Role.VISITS:
                return "task.visits"
            case Role.SCRATCH:
                return scratch[of]
            case Role.GEMM:
                return f"run.{gemm_option(of)}"
            case Role.GIVEN:
                return given
        raise NotImplementedError(parameter.role)

    def _pass(self, function: Compiled, given: Word = 0) -> None:
        scratch = self._scratch(function)
        self._call(function, scratch, given)
        self.code.give_back(*scratch.values())

    def _list_entries(self, output: Output) -> None:
        scope, code, (bound, count, fill) = self.scope, self.code, self.needs.functions
        nest, name, result, what = output.nest, output.name, output.tensor, output.what
        assert result.format is not None
        cells = math.prod(nest.extents[index] for index in nest.collected)
        if nest.write is Write.COLLECT and isinstance(cells, Open):
            refusal = message(f"{what} has rows of \0 cells, too many for this kernel's workspace")
            code.do("check_open", "run", cells, 0, _MOST_CELLS, refusal)
        leaf = leaf_bytes(result)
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
