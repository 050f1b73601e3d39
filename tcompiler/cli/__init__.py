"""The `tcompiler` command. Nothing heavy is imported until the arguments are known to be sound."""

import argparse
import contextlib
import io
import logging
import os
import sys
from collections.abc import Sequence

from tcompiler.cli.arguments import parse_arguments
from tcompiler.cli.launcher import check_lone_process, launched, silent_unless_first
from tcompiler.errors import Error

_REFUSED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    with silent_unless_first(launched()[0]):
        arguments = parse_arguments(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in (
        "strict",
        "surrogateescape",
    ):
        # Labels may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="tcompiler: %(message)s")
    with contextlib.ExitStack() as silence:
        return _status(arguments, silence)


def _run(arguments: argparse.Namespace, silence: contextlib.ExitStack) -> None:
    """On ranks, the first speaks for all, and a failure on one ends the command on all."""
    if arguments.command == "cache":
        from tcompiler.cli.cache import cache

        cache(arguments.action)
        sys.stdout.flush()
        return
    try:
        check_lone_process(arguments)
        from tcompiler.cli.targets import ranks_of, target_of

        arguments.on = target_of(arguments)
    except Error:
        silence.enter_context(silent_unless_first(launched()[0]))
        raise
    from tcompiler.algorithms.fitting.team import Team
    from tcompiler.cli import commands
    from tcompiler.native import cache_folder
    from tcompiler.native.host import processor

    if ranks := ranks_of(arguments.on):
        silence.enter_context(silent_unless_first(ranks.rank))
    elif getattr(arguments, "processes", None):
        silence.enter_context(silent_unless_first(launched()[0]))
    with Team(ranks).together(arguments.command):
        # A bad setting is reported as such, and not as a fault of the first file read.
        processor()
        cache_folder.cap()
        getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()


def _status(arguments: argparse.Namespace, silence: contextlib.ExitStack) -> int:
    try:
        if arguments.command == "emulate":
            from tcompiler.cli.emulate import emulate

            return emulate(arguments)
        _run(arguments, silence)
    except (Error, MemoryError) as error:
        print(f"tcompiler: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return _REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        # Python would report standard output again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return _PIPE_CLOSED
        print(f"tcompiler: error: {error}", file=sys.stderr)
        return _REFUSED
    return 0
