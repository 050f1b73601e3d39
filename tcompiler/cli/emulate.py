"""The `emulate` command."""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from tcompiler.algorithms.models.plotting import check_plottable
from tcompiler.backends.wse.emulator.build import build
from tcompiler.backends.wse.emulator.host.runtime import SdkRuntime
from tcompiler.backends.wse.emulator.host.script import run_script
from tcompiler.backends.wse.emulator.host.sdk import Sdk
from tcompiler.backends.wse.emulator.pictures import heat_map
from tcompiler.backends.wse.emulator.settings import check_setting_name
from tcompiler.cli.launcher import check_lone_process
from tcompiler.errors import MissingFile
from tcompiler.io.problems import naming
from tcompiler.io.replacing import replacing, try_folder


def emulate(arguments: argparse.Namespace) -> int:
    """Give the host script's exit status. The files are written after a fault too."""
    check_lone_process(arguments)
    folder, path = Path(arguments.folder), Path(arguments.folder, "run.py")
    for name in filter(None, (arguments.report, arguments.timeline)):
        try_folder(name)
    if arguments.heat_map:
        check_plottable(arguments.heat_map)
    settings = dict(arguments.set)
    if arguments.max_cycles is not None:
        settings["max_cycles"] = arguments.max_cycles
    # Checked first, since `build` would mistake the name of one of its own arguments.
    for name in settings:
        check_setting_name(name)
    program = build(folder, [*arguments.flags, *filter(None, [arguments.layout])], **settings)
    if not os.path.isfile(path):
        raise MissingFile(f"{path}: no such file; the program compiles, and has no host script")
    words, named = arguments.script_arguments, _name_in(arguments.script_arguments)
    output = program._flags.output or named or "out"
    with naming(str(path), "read"):
        if named is None and re.search(rb"""["']--name["']""", path.read_bytes()):
            words = [f"--name={output}", *words]
    with naming(str(folder / output), "write"):
        (folder / output).mkdir(parents=True, exist_ok=True)
    given = {"params": program.params, "colors": program._flags.colours}
    _write_json(str(folder / output / "out.json"), given)
    sdk = Sdk(program, folder / output, timeline=bool(arguments.timeline))
    try:
        status = run_script(path, words, sdk)
        sys.stdout.flush()
    except KeyboardInterrupt:
        sdk.runtime = None
        raise
    finally:
        if sdk.runtime is not None:
            _write_files(arguments, sdk.runtime)
    if status == 0 and sdk.runtime is not None and sdk.runtime._state == "running":
        unchecked = "so commands and wavelets may be left"
        print(f"tcompiler: warning: run.py never called stop(), {unchecked}", file=sys.stderr)
    if sdk.runtime is not None and not arguments.quiet:
        print(sdk.runtime.report(), file=sys.stderr)
    elif sdk.runtime is None and (arguments.report or arguments.timeline or arguments.heat_map):
        print("tcompiler: run.py loaded no program, so there is nothing to report", file=sys.stderr)
    return status


def _name_in(words: list[str]) -> str | None:
    """The value of the script's `--name`, which by custom is the compiler's output."""
    for word, following in zip(words, [*words[1:], ""], strict=False):
        flag, sign, value = word.partition("=")
        if flag == "--name":
            return value if sign else following
    return None


def _write_files(arguments: argparse.Namespace, runtime: SdkRuntime) -> None:
    if arguments.report:
        _write_json(arguments.report, runtime.report().to_dict())
    if arguments.timeline:
        _write_json(arguments.timeline, runtime.timeline())
    if name := arguments.heat_map:
        with naming(name, "write"), replacing(name) as file:
            heat_map(runtime.report()).savefig(file, format=name.rpartition(".")[2].lower())


def _write_json(name: str, content: dict[str, Any]) -> None:
    with naming(name, "write"), replacing(name) as file:
        file.write(json.dumps(content).encode() + b"\n")
