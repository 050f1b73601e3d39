"""The table of targets on the command line. A new one is one row."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tcompiler.cli import values
from tcompiler.planner.mesh import strategies


class TargetRow(NamedTuple):
    """`public_name` is a class of `tcompiler`, and each of `flags` is a keyword of that."""

    public_name: str
    # In a refusal, after "is for".
    called: str
    help: str
    flags: Mapping[str, dict[str, Any]]
    # It is a `Device`, and so is offered only to the commands that can use one.
    is_device: bool = False


def _flag(metavar: str, parse: Callable[[str], Any], help: str) -> dict[str, Any]:
    return {"metavar": metavar, "type": parse, "help": help}


_THREADS = _flag("N", values.count, "by default, all usable cores, which ranks share")
DEFAULT_TARGET = "cpu"
TARGETS = {
    "cpu": TargetRow("CPU", "the CPU", "cpu (the default)", {"threads": _THREADS}),
    "mpi": TargetRow(
        "MPI",
        "MPI",
        "mpi under mpiexec",
        {
            "threads": _THREADS,
            "grid": _flag("PxQ|i=P,j=Q", values.grid, "for mpi, the parts of each mode or index"),
            "processes": _flag("N", values.count, "plan for N ranks, which needs no MPI"),
        },
    ),
    "wse": TargetRow(
        "WSE",
        "the mesh",
        "wse, an emulated mesh",
        {
            "mesh": _flag("WxH", values.mesh, "for wse, the PEs (default 4x4)"),
            "strategy": {"choices": strategies.CHOICES, "help": "for wse; by default, auto"},
            "arch": {"choices": ("wse2", "wse3"), "help": "for wse, the chip (default wse2)"},
        },
        is_device=True,
    ),
}
# With one of these a target runs nothing.
_ONLY_TO_PLAN = ("processes",)


def add_target(add: Callable[..., object], *, devices: bool = False, plans: bool = False) -> None:
    rows = {name: row for name, row in TARGETS.items() if devices or not row.is_device}
    add("--target", choices=tuple(rows), help=", or ".join(row.help for row in rows.values()))
    for flag, settings in {f: s for row in rows.values() for f, s in row.flags.items()}.items():
        if plans or flag not in _ONLY_TO_PLAN:
            add(spelled(flag), **settings)


def spelled(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")
