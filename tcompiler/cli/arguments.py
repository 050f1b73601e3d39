"""The commands and their flags."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tcompiler import __version__
from tcompiler.cli import values
from tcompiler.cli.decomposition_flags import PURPOSES, add_decomposition
from tcompiler.cli.emulate_flags import add_emulation
from tcompiler.cli.slips import Parser
from tcompiler.cli.target_flags import add_target

_EXAMPLE = """examples:
  tcompiler run "M[i,r] = X[i,j,k] * B[j,r] * C[k,r]" X=counts.tns.gz B=random C=random --size r=32
  tcompiler convert sales.csv sales.npz --columns shop,item,day --value amount
  tcompiler gcp flights.tns.gz --rank 16 --loss poisson -o model.npz
  mpiexec -n 4 tcompiler cp flights.tns.gz --rank 16 --target mpi -o model.npz
  tcompiler moment samples.csv --order 4 --cumulant --standardize -o K.npz
  tcompiler emulate examples/csl/gemv --params=W:8,H:8 --heat-map mesh.png
"""
_SUFFIXES = ".npz, .npy, .mat, .tns, .mtx, .ttx, .csv or .tsv; text may add .gz, .bz2 or .xz"


class _FileFlag(NamedTuple):
    metavar: str
    help: str
    parse: Callable[[str], Any] = str


# The options of `read` that can differ from file to file.
FILE_FLAGS = {
    "index_base": _FileFlag("0|1", "the first coordinate; or one a mode, as 1,1,0", values.bases),
    "order": _FileFlag("C|F", "the order of a matrix file with one value a line"),
    "variable": _FileFlag("ARRAY", "the array to take from a .npz or .mat file"),
    "encoding": _FileFlag("CODEC", "of text that is not UTF-8, such as cp1252"),
    "labels": _FileFlag("FILE", "the labels of the modes, from a JSON or .npz file"),
    "columns": _FileFlag(
        "A,B", "the columns of a table that become modes (default all)", values.names
    ),
    "value": _FileFlag("COLUMN", "the column of a table to sum; without it, rows are counted"),
    "names": _FileFlag("A,B", "names for a table that has no row of them", values.names),
    "same_labels": _FileFlag("A,B", "columns that share one list of labels", values.names),
    "separator": _FileFlag(
        "CHARACTER",
        "between the cells of a table, or 'tab'",
        lambda text: "\t" if text in ("tab", r"\t") else text,
    ),
    "decimal": _FileFlag(".|,", "the decimal mark in a table"),
    "missing": _FileFlag("refuse|drop", "what to do about a row with a missing cell"),
}
# Those of them that `moment` takes as they are.
SAMPLE_FLAGS = ("separator", "decimal", "missing", "encoding", "variable", "index_base")


def _add_reading(parser: argparse.ArgumentParser, note: str | None = None) -> None:
    add = parser.add_argument_group("reading files", note).add_argument
    if note is None:
        add("--shape", metavar="IxJxK", type=values.extents, help="if the file does not state it")
    for option, flag in FILE_FLAGS.items():
        spelled = "--" + option.replace("_", "-")
        add(spelled, metavar=flag.metavar, help=flag.help, action="append", default=[])
    add("--ignore-extra", action="store_true", help="drop dense values past the declared sizes")
    _add_progress(add)


def _add_progress(add: Callable[..., object]) -> None:
    add(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show a bar during long work; by default, on a terminal",
    )


def _add_conversion(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="a tensor file or a table of events")
    add("output", metavar="OUTPUT", nargs="?", help=f"ending in {_SUFFIXES}")
    add("-o", "--output", dest="named_output", metavar="OUTPUT", help="the same, as a flag")
    add("--format", help="the storage format, such as dense, coo, csf or symmetric")
    add("--dtype", help="the element type, such as float32 or int64")
    add("--layout", help="of a .tns file for another tool: frostt, b-csf, mlir or toolbox")
    add("--save-labels", metavar="FILE", help="write the labels to a JSON file")
    _add_reading(parser)


def _order(text: str) -> int:
    if text in ("C", "F"):
        raise argparse.ArgumentTypeError("for the order of a matrix file, write --matrix-order")
    return values.count(text)


def _add_moment(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", help="a table of numbers or a matrix, with a row for each sample")
    add("--order", metavar="N", type=_order, default=4, help="from 2 to 6 (default 4)")
    add("--center", "--centre", action="store_true", help="take off each column's mean first")
    add(
        "--standardize",
        "--standardise",
        action="store_true",
        help="centre, and divide each column by its standard deviation",
    )
    add("--cumulant", action="store_true", help="the cumulant in place of the moment")
    add(
        "--columns",
        metavar="A,B",
        type=values.names,
        help="names, numbers from 0, or ranges such as 0:11, which ends at 10",
    )
    add(
        "-o",
        "--output",
        metavar="FILE",
        help=".npz keeps the unique entries; .npy and the other formats get all",
    )
    add_target(add)
    add = parser.add_argument_group("reading files").add_argument
    add(
        "--header",
        action=argparse.BooleanOptionalAction,
        help="whether a table begins with names; by default, as it looks",
    )
    for option in SAMPLE_FLAGS:
        flag = FILE_FLAGS[option]
        add("--" + option.replace("_", "-"), metavar=flag.metavar, help=flag.help, type=flag.parse)
    add("--matrix-order", choices=("C", "F"), help=FILE_FLAGS["order"].help)
    add(
        "--shape",
        metavar="IxJ",
        type=values.extents,
        help="of a list of entries that does not state it",
    )
    _add_progress(add)


def _add_program(parser: argparse.ArgumentParser, plans: bool = False) -> None:
    add = parser.add_argument
    add("source", metavar="PROGRAM", help="statements in quotes, as in 'y[i] = A[i,j] * x[j]'")
    add(
        "operands",
        metavar="NAME=VALUE",
        nargs="*",
        type=values.pair,
        help="a file, a number or 'random'",
    )
    add(
        "--size",
        metavar="INDEX=N",
        type=values.sizes,
        action="extend",
        default=[],
        help="an extent that no file gives; or several, as i=3,j=4",
    )
    add(
        "--shape",
        metavar="NAME=IxJxK",
        type=values.named_extents,
        action="append",
        default=[],
        help="of a random operand, or a file that does not state it",
    )
    add(
        "--format",
        metavar="NAME=FORMAT",
        type=values.pair,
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
    add_target(add, devices=True, plans=plans)
    add(
        "--memory-limit", metavar="BYTES", type=values.byte_count, help="for temporaries and copies"
    )
    add("--seed", metavar="N", type=values.count, default=0, help="for random operands (default 0)")
    _add_reading(parser, "A value may start with NAME=, to apply to one operand.")


def _add_build(parser: argparse.ArgumentParser) -> None:
    _add_program(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="FOLDER", required=True, help="new, empty or an earlier export")
    add("--name", help="of the files and the C functions (default kernel)")
    add(
        "--cpu",
        metavar="A,B",
        type=values.names,
        action="extend",
        help="native (the default), x86-64-v2, x86-64-v3, x86-64-v4 or aarch64",
    )
    add(
        "--any-size",
        metavar="I,J",
        type=values.names,
        action="extend",
        default=[],
        help="indices that may have any extent when the kernel runs",
    )


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(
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
        help=f"write a result to {_SUFFIXES}",
    )
    run.add_argument(
        "--repeat",
        metavar="N",
        type=values.count,
        default=1,
        help="call N times, and report the first call and the fastest",
    )

    plan = command("plan", "show how a program would run, and why")
    _add_program(plan, plans=True)
    plan.add_argument("--repeated", action="store_true", help="plan for a call that is repeated")
    shown = plan.add_mutually_exclusive_group()
    shown.add_argument("--json", action="store_true", help="print the plan as JSON")
    shown.add_argument(
        "--source", dest="code", action="store_true", help="print the generated code"
    )

    _add_build(command("build", "compile a program ahead of time, into a folder"))

    for name, purpose in PURPOSES.items():
        add_decomposition(fit := command(name, purpose), name)
        add_target(fit.add_argument, devices=name == "cp")
        _add_reading(fit)

    _add_moment(command("moment", "compute a moment or cumulant tensor of samples"))

    info = command("info", "describe tensor and model files, or with none, this machine")
    info.add_argument("files", metavar="FILE", nargs="*")
    _add_reading(info)

    _add_conversion(
        command("convert", "write a tensor file or a table of events in another format")
    )

    cache = command("cache", "show or clear the disk cache of compiled kernels")
    cache.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache.epilog = "TCOMPILER_CACHE_DIR sets its folder, and TCOMPILER_CACHE_SIZE its size cap."

    emulate = command("emulate", "run a CSL program and its host script on the emulator")
    add_emulation(emulate)

    if argv[:1] == ["help"]:
        argv = [*argv[1:2], "--help"]
    if argv[:1] == ["emulate"]:
        own = argv.index("--") if "--" in argv else len(argv)
        passed = argparse.Namespace(script_arguments=argv[own + 1 :])
        parsed, unknown = emulate.parse_known_intermixed_args(argv[1:own], passed)
        if unknown:
            emulate.error(f"unrecognized arguments: {' '.join(unknown)}; run.py's come after --")
        return parsed
    if argv and argv[0] in commands.choices:
        # Operands may come before, between and after the flags.
        chosen: Parser = commands.choices[argv[0]]
        chosen.check_flags(argv[1:])
        if argv[0] in ("run", "plan", "build") and argv[2:3] in (["="], ["+="]):
            chosen.error('put the program in quotes, as in "y[i] = A[i,j] * x[j]"')
        return chosen.parse_intermixed_args(argv[1:])
    parser.check_command(argv, commands.choices)
    return parser.parse_args(argv)
