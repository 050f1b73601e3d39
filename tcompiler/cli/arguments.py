"""The commands and their flags."""

import argparse
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from tcompiler import __version__

_EXAMPLE = """example:
  tcompiler run "M[i,r] = X[i,j,k] * B[j,r] * C[k,r]" X=counts.tns.gz B=random C=random --size r=32
"""
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"tcompiler: error: {message} (see {self.prog} --help)\n")


def _pair(text: str) -> tuple[str, str]:
    name, sign, value = text.partition("=")
    if not (sign and name.strip() and value):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name.strip(), value


def _count(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,19}\s*", text):
        raise argparse.ArgumentTypeError(f"expected a whole number, not {text!r}")
    return int(text)


def _sizes(text: str) -> list[tuple[str, int]]:
    return [(name, _count(value)) for name, value in map(_pair, text.split(","))]


def _extents(text: str) -> tuple[int, ...]:
    return tuple(map(_count, re.split("[,x]", text)))


def _named_extents(text: str) -> tuple[str, tuple[int, ...]]:
    name, extents = _pair(text)
    return name, _extents(extents)


def _byte_count(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]+)?) ?([kmgt]?)b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 500MB, not {text!r}")
    return int(float(match[1]) * _UNITS[match[2]])


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--index-base", type=int, choices=(0, 1), help="the first coordinate in .tns files")
    add("--order", choices=("C", "F"), help="the order of a matrix file with one value a line")


def _add_program(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="PROGRAM", help="statements in the tensor language")
    add(
        "operands", metavar="NAME=VALUE", nargs="*", type=_pair, help="a file, a number or 'random'"
    )
    add(
        "--size",
        metavar="INDEX=N",
        type=_sizes,
        action="extend",
        default=[],
        help="an extent that no file gives",
    )
    add(
        "--shape",
        metavar="NAME=IxJxK",
        type=_named_extents,
        action="append",
        default=[],
        help="the shape of a file that does not state it",
    )
    add(
        "--format",
        metavar="NAME=FORMAT",
        type=_pair,
        action="append",
        default=[],
        help="overrule the planner, as in X=csf",
    )
    add(
        "--result",
        metavar="NAME",
        action="append",
        help="a statement to return; by default, those that no later one reads",
    )
    add(
        "--dtype",
        choices=("float64", "float32"),
        help="the type of random operands and of real files",
    )
    add("--target", choices=("cpu",), default="cpu", help="where to run")
    add("--threads", metavar="N", type=_count, help="by default, all usable cores")
    add("--memory-limit", metavar="BYTES", type=_byte_count, help="for temporaries and copies")
    add("--seed", metavar="N", type=_count, default=0, help="for random operands (default 0)")
    _add_reading(parser)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(
        "tcompiler",
        description="Compile and run tensor algebra on sparse and dense tensors.",
        epilog=_EXAMPLE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"tcompiler {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        added.set_defaults(command=name)
        return added

    run = command("run", "run a program, and report the result and the time")
    _add_program(run)
    run.add_argument(
        "-o",
        "--output",
        metavar="[NAME=]FILE",
        action="append",
        default=[],
        help="write a result to .npy, .tns or .tns.gz",
    )
    run.add_argument(
        "--repeat",
        metavar="N",
        type=_count,
        default=1,
        help="call N times, and report the first call and the fastest",
    )

    plan = command("plan", "show how a program would run, and why")
    _add_program(plan)
    plan.add_argument("--repeated", action="store_true", help="plan for a call that is repeated")
    shown = plan.add_mutually_exclusive_group()
    shown.add_argument("--json", action="store_true", help="print the plan as JSON")
    shown.add_argument(
        "--source", dest="code", action="store_true", help="print the generated code"
    )

    info = command("info", "describe tensor files, or with none, this machine")
    info.add_argument("files", metavar="FILE", nargs="*")
    info.add_argument(
        "--shape", metavar="IxJxK", type=_extents, help="if the file does not state it"
    )
    _add_reading(info)

    if argv and argv[0] in commands.choices:
        # Operands may come before, between and after the flags.
        chosen: argparse.ArgumentParser = commands.choices[argv[0]]
        return chosen.parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)
