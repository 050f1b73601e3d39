"""Running a host script that was written for the SDK."""

import contextlib
import os
import runpy
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tcompiler.backends.wse.emulator.build import Build
from tcompiler.backends.wse.emulator.faults import Fault
from tcompiler.backends.wse.emulator.host import sdk_utils
from tcompiler.backends.wse.emulator.host.commands import Command
from tcompiler.backends.wse.emulator.host.runtime import MemcpyDataType, MemcpyOrder, SdkRuntime
from tcompiler.errors import Error, InvalidValue

# These only steer the vendor's simulator.
_IGNORED_OPTIONS = ("suppress_simfab_trace", "simfab_numthreads", "msg_level", "memcpy_required")


class Script:
    """`runtime` is the last that it has loaded. `output` is the folder that it must name."""

    def __init__(self, path: Path, program: Build, output: Path, timeline: bool) -> None:
        self._path, self._program, self._timeline = path.absolute(), program, timeline
        self._output = output.resolve()
        self.runtime: SdkRuntime | None = None

    def run(self, arguments: Sequence[str]) -> int:
        """Give the exit status. A refusal or a fault is raised, with the script's line."""
        try:
            with self._surroundings(arguments):
                runpy.run_path(str(self._path), run_name="__main__")
        except SystemExit as exit:
            if exit.code is None or isinstance(exit.code, int):
                return exit.code or 0
            print(exit.code, file=sys.stderr)
            return 1
        except Error as error:
            frames = traceback.walk_tb(error.__traceback__)
            lines = [n for frame, n in frames if frame.f_code.co_filename == str(self._path)]
            called = f"\n  (the host was at {self._path.name}:{lines[-1]})" if lines else ""
            raise Fault(f"{error}{called}") from None
        except Exception as error:
            trace = error.__traceback__
            while trace is not None and trace.tb_frame.f_code.co_filename != str(self._path):
                trace = trace.tb_next
            traceback.print_exception(type(error), error, trace)
            return 1
        return 0

    @contextlib.contextmanager
    def _surroundings(self, arguments: Sequence[str]) -> Iterator[None]:
        """What Python gives a script of its own, and the `cerebras` package."""
        folder, argv, path, before = self._path.parent, sys.argv, sys.path[:], dict(sys.modules)
        modules = self._modules()
        try:
            sys.argv = [self._path.name, *arguments]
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

    def _modules(self) -> dict[str, types.ModuleType]:
        contents: dict[str, dict[str, Any]] = {
            "cerebras": {"__path__": []},
            "cerebras.sdk": {"__path__": []},
            "cerebras.sdk.sdk_utils": {n: getattr(sdk_utils, n) for n in sdk_utils.__all__},
            "cerebras.sdk.runtime": {"__path__": []},
            "cerebras.sdk.runtime.sdkruntimepybind": {
                "SdkRuntime": self._runtime_class(),
                "MemcpyDataType": MemcpyDataType,
                "MemcpyOrder": MemcpyOrder,
                "Task": Command,
            },
        }
        modules = {name: types.ModuleType(name) for name in contents}
        for name, module in modules.items():
            vars(module).update(contents[name])
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(modules[parent], child, module)
        return modules

    def _runtime_class(script) -> type[SdkRuntime]:
        class Runtime(SdkRuntime):
            def __init__(self, bindir: Any, cmaddr: str | None = None, **options: Any) -> None:
                if cmaddr:
                    raise InvalidValue(f"cmaddr={cmaddr!r} names a real system; leave it out")
                if unknown := [name for name in options if name not in _IGNORED_OPTIONS]:
                    raise InvalidValue(f"SdkRuntime has no option {unknown[0]}")
                if Path(str(bindir)).resolve() != script._output:
                    raise InvalidValue(
                        f"SdkRuntime is given the folder {bindir!r}, and the program was compiled "
                        f"into {script._output.name!r}; name another with -o"
                    )
                super().__init__(script._program, timeline=script._timeline)

            def load(self) -> None:
                super().load()
                script.runtime = self

        return Runtime
