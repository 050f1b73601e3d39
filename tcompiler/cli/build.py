"""`tcompiler build`: a plan, exported to a folder."""

import argparse
import sys

from tcompiler.backends.folders import check_destination
from tcompiler.cli.operands import load_operands
from tcompiler.frontends.parser import parse
from tcompiler.kernel.kernel import Kernel


def build_folder(kernel: Kernel, arguments: argparse.Namespace) -> None:
    check_destination(arguments.output)
    planned = kernel.plan(load_operands(arguments, parse(arguments.source), {}, draw=False)[0])
    # Only what was asked for is passed on, so that each target keeps its own defaults.
    options = {o: value for o in ("name", "cpu") if (value := getattr(arguments, o)) is not None}
    planned.export(arguments.output, **options)
    print(f"wrote {arguments.output}", file=sys.stderr)
