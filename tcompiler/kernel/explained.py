"""A plan as users see it."""

from collections.abc import Callable, Iterable
from typing import Any

from tcompiler import display
from tcompiler.backends.cpu.execute import generated_source
from tcompiler.backends.folders import FolderName
from tcompiler.errors import InvalidValue, counted
from tcompiler.native.sizes import format_bytes
from tcompiler.planner import explain, plan
from tcompiler.planner.ranks import explain as explain_ranks
from tcompiler.planner.ranks.explain import Figures


class Plan:
    """What a call would do, and why. Print it, or get one from `Kernel.plan`."""

    _export: Callable[..., None] | None = None

    def __init__(
        self, decisions: plan.Plan, program: str, export: Callable[..., None] | None = None
    ) -> None:
        self._plan, self._program, self._export = decisions, program, export

    @property
    def program(self) -> str:
        """The program that was planned, in the tensor language."""
        return self._program

    @property
    def source(self) -> str:
        """The generated code."""
        return generated_source(self._plan)

    @property
    def flops(self) -> int:
        """The estimated number of arithmetic operations."""
        return explain.total_flops(self._plan)

    @property
    def temporary_bytes(self) -> int:
        """The most memory that temporaries and new converted copies are estimated to take."""
        return self._plan.temporary_bytes

    @property
    def _seconds(self) -> float:
        return self._plan.seconds

    def _is_sparse(self, result: str) -> bool:
        data = self.to_dict()
        return data["tensors"][data["results"][result]]["format"] not in ("dense", "symmetric")

    def to_dict(self) -> dict[str, Any]:
        """The plan as data that `json.dumps` accepts."""
        return explain.as_data(self._plan)

    def export(
        self, folder: FolderName, name: str = "kernel", cpu: str | Iterable[str] = "native"
    ) -> None:
        """Compile ahead of time, into a folder for `tcompiler.load` and for C.

        `name` is that of the files and the C functions. `cpu` is "native", "x86-64-v2",
        "x86-64-v3", "x86-64-v4" or "aarch64", or a list, of which loading picks the best.
        """
        if self._export is None:
            raise InvalidValue("a plan for MPI cannot be exported; export one for the CPU")
        self._export(folder, name, cpu)

    def __str__(self) -> str:
        return explain.as_text(self._plan)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        facts = (
            f"about {counted(self.flops, 'flop')}",
            f"{format_bytes(self.temporary_bytes)} of temporaries",
        )
        texts = map(display.preformatted, (self.program.strip(), str(self)))
        return display.line("Plan", facts) + "<hr>".join(texts)


class DistributedPlan(Plan):
    """A plan for MPI. Its code and temporaries are those of one rank."""

    def __init__(self, figures: Figures, program: str) -> None:
        self._figures, self._program = figures, program

    @property
    def words(self) -> int:
        """The most elements that one rank sends."""
        return self._figures.words

    @property
    def lower_bound(self) -> float:
        """What no grid can bring `words` below; zero unless the program has dense products."""
        return self._figures.lower_bound

    @property
    def grid(self) -> dict[str, int]:
        """The parts that each index is cut into, in the statement with the most work."""
        return self._figures.grid

    @property
    def bytes_per_rank(self) -> int:
        """The estimated memory of a rank: its shares, the blocks that it gathers, temporaries."""
        return self._figures.bytes_per_rank

    @property
    def source(self) -> str:
        stages = enumerate(self._figures.plans, start=1)
        return "\n\n".join(generated_source(local, f"{number}.") for number, local in stages)

    @property
    def flops(self) -> int:
        return self._figures.flops

    @property
    def temporary_bytes(self) -> int:
        return self._figures.temporary_bytes

    @property
    def _seconds(self) -> float:
        return self._figures.seconds

    def _is_sparse(self, result: str) -> bool:
        schedule = self._figures.schedule
        written = {stage.result.source: stage.result.held for stage in schedule.stages}
        return bool(written[schedule.results[result]].tensor.format)

    def to_dict(self) -> dict[str, Any]:
        return explain_ranks.as_data(self._figures)

    def __str__(self) -> str:
        return explain_ranks.as_text(self._figures)
