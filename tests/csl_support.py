"""Compiling and running a few lines of CSL."""

import pytest
from emulator_support import DONE, Machine, sources

from tcompiler.backends.wse.emulator.csl import compile_layout
from tcompiler.emulator import CompileError

SHOWING = """
    var out: [32]f32; var shown: [1]u16;
    fn show(x: f32) void { out[shown[0]] = x; shown[0] += 1; }
    fn count(n: i16) void { show(@as(f32, n)); }
"""


def compiled(files, **options):
    return compile_layout("layout.csl", **{"fabric": (757, 996), **options}, sources=files)


def refusal(files, **options):
    """The message for a mapping of files, or for the text of one PE."""
    with pytest.raises(CompileError) as caught:
        compiled(sources(files) if isinstance(files, str) else files, **options)
    return str(caught.value)


def showing(top, body):
    return f"{top}\nfn go() void {{ {body}\n{DONE} }}{SHOWING}"


def shown_by(machine, x=0):
    return machine.get("out", 32, x)[: machine.get("shown", 1, x)[0]].tolist()


def shown(top, body, **options):
    """The numbers that `body` passes to `show` and `count`."""
    machine = Machine(showing(top, body), **options)
    machine.launch("go")
    return shown_by(machine)
