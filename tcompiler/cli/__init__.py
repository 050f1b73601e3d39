"""The `tcompiler` command. Nothing heavy is imported until the arguments are known to be sound."""

import logging
import os
import sys
from collections.abc import Sequence

from tcompiler.cli.arguments import parse_arguments
from tcompiler.errors import Error

_REFUSED, _INTERRUPTED, _PIPE_CLOSED = 2, 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its exit status."""
    arguments = parse_arguments(argv)
    logging.basicConfig(format="tcompiler: %(message)s")
    try:
        from tcompiler.cli import commands

        getattr(commands, arguments.command)(arguments)
        sys.stdout.flush()
    except (Error, MemoryError) as error:
        print(f"tcompiler: error: {str(error) or 'out of memory'}", file=sys.stderr)
        return _REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Python would report the pipe again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    return 0
