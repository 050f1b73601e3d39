"""The `cerebras` package that a host script imports."""

import types
from pathlib import Path
from typing import Any

from tcompiler.backends.wse.emulator.build import Build
from tcompiler.backends.wse.emulator.faults import Fault
from tcompiler.backends.wse.emulator.host import arguments, sdk_utils
from tcompiler.backends.wse.emulator.host.commands import Command
from tcompiler.backends.wse.emulator.host.debugger import Debugger
from tcompiler.backends.wse.emulator.host.runtime import MemcpyDataType, MemcpyOrder, SdkRuntime
from tcompiler.errors import InvalidValue

# These only steer the vendor's simulator.
_IGNORED_OPTIONS = ("suppress_simfab_trace", "simfab_numthreads", "msg_level", "memcpy_required")


class Sdk:
    """`runtime` is the last that the script loaded. `output` is the folder that it must name."""

    def __init__(self, program: Build, output: Path, timeline: bool) -> None:
        self._program, self._output, self._timeline = program, output.resolve(), timeline
        self.runtime: SdkRuntime | None = None
        self._contents: dict[str, dict[str, Any]] = {
            "cerebras.sdk.runtime.sdkruntimepybind": {
                "SdkRuntime": self._runtime_class(),
                "MemcpyDataType": MemcpyDataType,
                "MemcpyOrder": MemcpyOrder,
                "Task": Command,
            },
            "cerebras.sdk.sdk_utils": {n: getattr(sdk_utils, n) for n in sdk_utils.__all__},
            "cerebras.sdk.debug.debug_util": {"debug_util": self._debugger},
        }
        self.modules: dict[str, types.ModuleType] = {}
        for name, content in self._contents.items():
            vars(self._module(name)).update(content)

    def refusal(self, error: Exception) -> str | None:
        """What to say if the script has asked for a part of the SDK that is not here."""
        if isinstance(error, ImportError) and (error.name or "").split(".")[0] == "cerebras":
            missing = str(error).removesuffix(" (unknown location)")
        elif isinstance(error, AttributeError) and any(
            error.obj is module for module in self.modules.values()
        ):
            missing = str(error)
        elif isinstance(error, AttributeError) and isinstance(error.obj, SdkRuntime | Debugger):
            has = ", ".join(name for name in dir(error.obj) if not name.startswith("_"))
            return f"{error.name} is not emulated; this object has {has}"
        else:
            return None
        has = "".join(f"\n  {name}: {', '.join(names)}" for name, names in self._contents.items())
        return f"{missing}; of the SDK, the emulator has{has}"

    def _module(self, name: str) -> types.ModuleType:
        if name not in self.modules:
            self.modules[name] = types.ModuleType(name)
            parent, _, child = name.rpartition(".")
            if parent:
                vars(self._module(parent)).update({"__path__": [], child: self.modules[name]})
        return self.modules[name]

    def _check(self, caller: str, folder: Any, cmaddr: str | None) -> None:
        if cmaddr:
            raise InvalidValue(f"cmaddr={cmaddr!r} names a real system; leave it out")
        if Path(str(folder)).resolve() != self._output:
            raise InvalidValue(
                f"{caller} is given the folder {folder!r}, and the program was compiled into "
                f"{self._output.name!r}; name another with -o"
            )

    def _debugger(self, dirname: Any, cmaddr: str | None = None) -> Debugger:
        self._check("debug_util", dirname, cmaddr)
        if self.runtime is None:
            raise Fault("debug_util() comes before load()")
        return Debugger(self.runtime._loaded("debug_util").mesh, self._program._flags.offsets)

    def _runtime_class(sdk) -> type[SdkRuntime]:
        class Runtime(SdkRuntime):
            def __init__(self, bindir: Any, cmaddr: str | None = None, **options: Any) -> None:
                sdk._check("SdkRuntime", bindir, cmaddr)
                if unknown := [name for name in options if name not in _IGNORED_OPTIONS]:
                    raise InvalidValue(f"SdkRuntime has no option {unknown[0]}")
                super().__init__(sdk._program, timeline=sdk._timeline)

            def load(self) -> None:
                super().load()
                sdk.runtime = self

            def call(self, name: str, words: Any, *, nonblock: bool = False) -> Command:
                """The older form of `launch`."""
                values = arguments.from_words(self._image.exports[self.get_id(name)], words)
                return self.launch(name, *values, nonblock=nonblock)

        return Runtime
