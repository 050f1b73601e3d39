"""From a driver, its kernels and the runtime to one object file, and to a shared library."""

import ast
import contextlib
import functools
import importlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from tcompiler.backends.cpu.compile import translate
from tcompiler.backends.cpu.export import interface, words
from tcompiler.backends.cpu.export.driver import Driver
from tcompiler.backends.cpu.export.processors import Cpu, probing_code
from tcompiler.backends.cpu.export.runtime import primitives, records
from tcompiler.backends.cpu.export.signature import ENTRY_POINTS
from tcompiler.native import objects, pool
from tcompiler.planner import cuts

_RUNTIME = (
    *("arrays", "building", "calls", "checks", "entries", "listing"),
    *("memory", "sorting", "tasks", "threads", "trees", "visits"),
)
_CALLS: dict[type[ast.operator], str] = {ast.FloorDiv: "floor_divide", ast.Mod: "remainder"}
_ARITIES = dict(zip(ENTRY_POINTS, (4, 3, 4, 1, 0), strict=True))
_LINKING_SECONDS = 120
_SYSTEM_LIBRARIES = ("libm.so.6", "libpthread.so.0", "libc.so.6")


@functools.cache
def _runtime() -> tuple[words.Module, dict[str, Any]]:
    """The translated runtime, and the names that a driver may use."""
    homes = [importlib.import_module(f"{__package__}.runtime.{name}") for name in _RUNTIME]
    module, names = words.Module(records.FIELDS, _CALLS), vars(interface) | vars(records)
    for home in (cuts, *homes):
        module.add(Path(str(home.__file__)).read_text("utf-8"), vars(home))
        names |= vars(home)
    return module, names


def _driver_code(driver: Driver, name: str, cpu: Cpu) -> str:
    runtime, names = _runtime()
    # A driver multiplies extents, and its products must not wrap.
    calls = _CALLS | {ast.Mult: "times"}
    module = words.Module(
        records.FIELDS, calls, [*runtime.lines], dict(runtime.arities), set(runtime.defined)
    )
    module.add(driver.source, names | dict.fromkeys(driver.kernels.values(), lambda frame: None))
    parts = [
        Path(primitives.__file__).with_suffix(".ll").read_text("utf-8"),
        probing_code(cpu),
        pool.serving_code(cpu.processor.triple).replace("SYMBOL", words.symbol_of("pool")),
    ]
    module.defined.update(re.findall(r"define i64 @tcompiler\.(\w+)", "".join(parts)))
    for entry, arity in _ARITIES.items():
        given = ", ".join(f"i64 %word{n}" for n in range(arity))
        called = f"%status = call i64 @{words.symbol_of(f'{entry}_entry')}({given})"
        parts.append(f"define i64 @{name}_{entry}({given}) {{\n{called}\nret i64 %status\n}}")
    baseline = f'"target-cpu"="{cpu.baseline.name}" "target-features"="{cpu.baseline.features}"'
    text = "\n".join([module.text(), *parts])
    return re.sub(r"(?m)^(define [^{]*)\{", rf"\1 nounwind {baseline} {{", text)


def object_code(driver: Driver, name: str, cpu: Cpu) -> bytes:
    """Each kernel is optimised on its own, to the code that a call in Python would run."""
    llvm.initialize_native_asmparser()
    public = [f"{name}_{entry}" for entry in ENTRY_POINTS]
    module = llvm.parse_assembly(_driver_code(driver, name, cpu))
    objects.optimised_around(module, public, cpu.baseline, 1)
    for source, kernel in driver.kernels.items():
        symbol = words.symbol_of(kernel)
        module.link_in(objects.optimised(translate(source, symbol), symbol, cpu.processor))
    for function in module.functions:
        if not function.is_declaration and function.name not in public:
            function.linkage = llvm.Linkage.internal
    return objects.object_code(module, cpu.processor)


def _linkers(cpu: Cpu) -> list[list[str]]:
    linkers = [[f"{cpu.architecture}-linux-gnu-gcc"]]
    if cpu.architecture == platform.machine():
        linkers[:0] = ["cc"], ["gcc"], ["clang"]
        with contextlib.suppress(ValueError):
            linkers.insert(0, shlex.split(os.environ.get("CC", "")))
    return [linker for linker in linkers if linker and shutil.which(linker[0])]


def _linked(linker: list[str], folder: str, *arguments: str) -> bytes:
    command = [*linker, "-shared", "-nostdlib", "-o", "linked.so", *arguments]
    subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=_LINKING_SECONDS)
    return Path(folder, "linked.so").read_bytes()


def shared_library(code: bytes, file: str, cpu: Cpu) -> bytes | None:
    """None, if no linker for this architecture is found, or it fails.

    It is linked against empty stand-ins for the system's libraries. The real ones would make it
    ask for their versions of each function, which an older system lacks.
    """
    # Helper threads outlive the calls, so the code must outlive `dlclose`.
    flags = [f"-Wl,-soname,{file},-z,nodelete,--no-as-needed", *_SYSTEM_LIBRARIES, "-lgcc"]
    empty = objects.object_code(llvm.parse_assembly(""), cpu.processor)
    with tempfile.TemporaryDirectory(prefix="tcompiler-") as folder:
        Path(folder, "kernel.o").write_bytes(code)
        Path(folder, "empty.o").write_bytes(empty)
        for linker in _linkers(cpu):
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                stand_in = _linked(linker, folder, "empty.o")
                for library in _SYSTEM_LIBRARIES:
                    Path(folder, library).write_bytes(stand_in)
                return _linked(linker, folder, "kernel.o", *flags)
    return None
