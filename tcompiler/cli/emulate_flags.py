"""The flags of `emulate`."""

import argparse
from typing import Any

from tcompiler.backends.wse.emulator.flags import FLAGS_FILE, SWITCHES, VALUED
from tcompiler.cli import values

USAGE = "%(prog)s FOLDER [FILE.csl] [FLAGS] [-- ARGUMENTS OF run.py]"
_SHOWN = {
    "--arch": ("wse2|wse3", "the chip (default wse2)"),
    "--params": ("P:4,N:8", "values for the layout's parameters; may be repeated"),
    "--colors": ("c:1,d:2", "the same, for parameters that are colours"),
    "--import-path": ("DIR", "from FOLDER, where <name> is name.csl; may be repeated"),
    "--fabric-dims": ("W,H", "by default, the whole chip"),
    "--fabric-offsets": ("X,Y", "where the program's rectangle lies (default 4,1)"),
    "--channels": ("N", "between the host and the chip, from 1 to 16 (default 1)"),
    "-o": ("NAME", "the folder for out.json, within FOLDER (default out)"),
}


class _PassOn(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        namespace.flags = [*namespace.flags, flag if self.nargs == 0 else f"{flag}={value}"]


def add_emulation(parser: argparse.ArgumentParser) -> None:
    parser.usage = USAGE
    parser.set_defaults(flags=[])
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="holds layout.csl and run.py")
    add("layout", metavar="FILE.csl", nargs="?", help="the top file in FOLDER, if not layout.csl")
    add("--report", metavar="FILE", help="write cycles, and each PE's work and traffic, as JSON")
    add("--heat-map", metavar="FILE", help="draw the mesh, as .png, .svg or .pdf")
    add("--timeline", metavar="FILE", help="write a JSON trace that Perfetto opens")
    add("-q", "--quiet", action="store_true", help="print no summary of the run")
    add("--max-cycles", metavar="N", type=values.count, help="the limit for one host command")
    add(
        "--set",
        metavar="NAME=VALUE",
        type=values.pair,
        action="append",
        default=[],
        help="change a setting of the chip, such as hop_cycles=2",
    )
    note = f"These overrule those in FOLDER/{FLAGS_FILE}. --memcpy and the like are accepted too."
    add = parser.add_argument_group("flags of the vendor's compiler", note).add_argument
    for flag in VALUED:
        metavar, purpose = _SHOWN.get(flag, ("N", argparse.SUPPRESS))
        add(flag, metavar=metavar, help=purpose, action=_PassOn, dest=argparse.SUPPRESS)
    for flag in SWITCHES:
        add(flag, nargs=0, help=argparse.SUPPRESS, action=_PassOn, dest=argparse.SUPPRESS)
