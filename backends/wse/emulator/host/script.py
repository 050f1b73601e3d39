"""Running a host script that was written for the SDK."""

import contextlib
import logging
import os
import runpy
import sys
import traceback
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tcompiler.backends.wse.emulator.faults import Fault
from tcompiler.backends.wse.emulator.host.sdk import Sdk
from tcompiler.errors import Error


def run_script(script: Path, arguments: Sequence[str], sdk: Sdk) -> int:
    """Give the exit status. A refusal or a fault is raised, with the script's line."""
    path = script.absolute()
    try:
        with _surroundings(path, arguments, sdk.modules), _fresh_logging():
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as exit:
        if exit.code is None or isinstance(exit.code, int):
            return exit.code or 0
        print(exit.code, file=sys.stderr)
        return 1
    except Exception as error:
        if refusal := str(error) if isinstance(error, Error) else sdk.refusal(error):
            frames = traceback.walk_tb(error.__traceback__)
            lines = [n for frame, n in frames if frame.f_code.co_filename == str(path)]
            called = f"\n  (the host was at {path.name}:{lines[-1]})" if lines else ""
            raise Fault(refusal + called) from None
        trace = error.__traceback__
        while trace is not None and trace.tb_frame.f_code.co_filename != str(path):
            trace = trace.tb_next
        traceback.print_exception(type(error), error, trace)
        return 1
    return 0


@contextlib.contextmanager
def _fresh_logging() -> Iterator[None]:
    """A script's `basicConfig` needs a root logger without handlers. Ours go on as they were."""
    root, ours = logging.root, [logging.getLogger(name) for name in ("tcompiler", "numba")]
    before = [(each, each.handlers, each.level, each.propagate) for each in (root, *ours)]
    for each in ours:
        each.handlers = each.handlers + root.handlers * each.propagate
        each.propagate = False
        each.setLevel(each.getEffectiveLevel())
    root.handlers = []
    try:
        yield
    finally:
        for each, handlers, level, propagate in before:
            each.handlers, each.propagate = handlers, propagate
            each.setLevel(level)


@contextlib.contextmanager
def _surroundings(
    script: Path, arguments: Sequence[str], modules: Mapping[str, types.ModuleType]
) -> Iterator[None]:
    """What Python gives a script of its own, and these modules."""
    folder, argv, path, before = script.parent, sys.argv, sys.path[:], dict(sys.modules)
    try:
        sys.argv = [script.name, *arguments]
        sys.path.insert(0, str(folder))
        sys.modules.update(modules)
        with contextlib.chdir(folder):
            yield
    finally:
        sys.argv, sys.path[:] = argv, path
        for name, module in list(sys.modules.items()):
            top = Path(folder, name.partition(".")[0])
            file = str(vars(module).get("__file__")) if hasattr(module, "__dict__") else ""
            is_own = file.startswith((f"{top}.", f"{top}{os.sep}")) and top.name != "tcompiler"
            if name in modules or (is_own and name not in before):
                del sys.modules[name]
        sys.modules.update({name: before[name] for name in modules if name in before})
