"""`tcompiler build`: a plan, exported to a folder."""

import argparse
import sys
from typing import Any

from tcompiler.backends.folders import check_destination
from tcompiler.cli.operands import load_operands
from tcompiler.errors import InvalidValue
from tcompiler.frontends.parser import parse
from tcompiler.ir.checks import normal_name, operands_of, reads
from tcompiler.ir.expr import Program
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.spec import Spec

# The extent of an open index while operands are loaded, unless something else gives one.
_STAND_IN = 64


def build_folder(kernel: Kernel, arguments: argparse.Namespace) -> None:
    check_destination(arguments.output)
    planned = kernel.plan(_operands(arguments, parse(arguments.source)))
    # Only what was asked for is passed on, so that each target keeps its own defaults.
    options = {o: value for o in ("name", "cpu") if (value := getattr(arguments, o)) is not None}
    planned.export(arguments.output, **options)
    print(f"wrote {arguments.output}", file=sys.stderr)


def _operands(arguments: argparse.Namespace, program: Program) -> dict[str, Any]:
    names, modes = operands_of(program), dict[str, set[tuple[str, int]]]()
    for access in (a for s in program.statements for a in reads(s) if a.name in names):
        for mode, index in enumerate(access.subscripts):
            if isinstance(index, str):
                modes.setdefault(index, set()).add((access.name, mode))
    shaped = {name for name, text in arguments.operands if text != "random"}
    shaped = set(map(normal_name, shaped | dict(arguments.shape).keys()))
    sized, opened = {normal_name(index) for index, _ in arguments.size}, set[tuple[str, int]]()
    for index in map(normal_name, arguments.any_size):
        if index not in modes:
            raise InvalidValue(f"--any-size names {index}; the operands have {', '.join(modes)}")
        opened |= modes[index]
        if index not in sized and shaped.isdisjoint(name for name, _ in modes[index]):
            arguments.size = [*arguments.size, (index, _STAND_IN)]
    operands = load_operands(arguments, program, {}, draw=False)[0]
    for name in {name for name, _ in opened}:
        example = operands[name]
        extents = enumerate(getattr(example, "shape", ()))
        if shape := [None if (name, mode) in opened else extent for mode, extent in extents]:
            operands[name] = Spec(shape, example.dtype, getattr(example, "format", "dense"))
    return operands
