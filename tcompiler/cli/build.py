"""`tcompiler build`: a plan, exported to a folder."""

import argparse
import sys
from collections.abc import Hashable
from typing import Any

from tcompiler.backends.folders import check_destination
from tcompiler.cli.operands import load_operands
from tcompiler.errors import InvalidValue
from tcompiler.ir.checks import normal_name, operands_of, reads
from tcompiler.ir.expr import Program
from tcompiler.kernel.kernel import Kernel
from tcompiler.kernel.opening import extent_classes
from tcompiler.kernel.spec import Spec

# The extent of an open index while operands are loaded, unless something else gives one.
_STAND_IN = 64


def build_folder(kernel: Kernel, arguments: argparse.Namespace) -> None:
    check_destination(arguments.output)
    planned = kernel.plan(_operands(arguments, kernel._request.program))
    # Only what was asked for is passed on, so that each target keeps its own defaults.
    options = {o: value for o in ("name", "cpu") if (value := getattr(arguments, o)) is not None}
    planned.export(arguments.output, **options)
    print(f"wrote {arguments.output}", file=sys.stderr)


def _operands(arguments: argparse.Namespace, program: Program) -> dict[str, Any]:
    names, class_of = operands_of(program), extent_classes(program)
    # For each index, the extents that it stands for. Statements may spell one differently.
    classes: dict[str, set[Hashable]] = {}
    for access in (a for s in program.statements for a in (*reads(s), s.target)):
        for mode, index in enumerate(access.subscripts):
            if isinstance(index, str):
                classes.setdefault(index, set()).add(class_of((access.name, mode)))
    shaped = {name for name, text in arguments.operands if text != "random"}
    shaped = set(map(normal_name, shaped | dict(arguments.shape).keys())) & names.keys()
    known = {class_of((n, mode)) for n in shaped for mode in range(len(names[n].subscripts))}
    known.update(*(classes.get(normal_name(index), ()) for index, _ in arguments.size))
    opened = set[Hashable]()
    for index in map(normal_name, arguments.any_size):
        if index not in classes:
            raise InvalidValue(f"--any-size names {index}; the program has {', '.join(classes)}")
        opened |= classes[index]
        if known.isdisjoint(classes[index]):
            arguments.size = [*arguments.size, (index, _STAND_IN)]
    operands = load_operands(arguments, program, {}, draw=False)[0]
    for name, example in operands.items():
        extents = enumerate(getattr(example, "shape", ()))
        shape = [None if class_of((name, mode)) in opened else n for mode, n in extents]
        if None in shape:
            operands[name] = Spec(shape, example.dtype, getattr(example, "format", "dense"))
    return operands
