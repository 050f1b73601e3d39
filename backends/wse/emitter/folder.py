"""The files of an exported program, which runs with the vendor's SDK or `tcompiler emulate`."""

import dataclasses
import io
import json
from collections.abc import Mapping
from importlib import resources
from typing import Any

import numpy as np

from tcompiler.backends.wse.emitter.program import compiler_flags, program_files
from tcompiler.backends.wse.emitter.results import coordinates_of
from tcompiler.backends.wse.emitter.tables import host_stages
from tcompiler.native.memory import Array
from tcompiler.planner.mesh.plan import MeshPlan

KIND, VERSION = "mesh program", 1

_LAST_IMPORT = "import numpy as np\n"
_SCRIPT_IMPORTS = """import argparse
import json
import sys
import zipfile
from pathlib import Path

from cerebras.sdk.runtime.sdkruntimepybind import MemcpyDataType, MemcpyOrder, SdkRuntime
"""
_COMMANDS = """#!/bin/sh
# Compiles and runs with the vendor's SDK. Without it: tcompiler emulate FOLDER
set -e
cd "$(dirname "$0")"
cslc layout.csl $(cat cslc.flags)
cs_python run.py --name out "$@"
"""


def folder_files(
    plan: MeshPlan,
    tensors: Mapping[str, Array],
    shapes: Mapping[str, tuple[int, ...]],
    expected: Mapping[str, Array],
    explanation: str,
) -> dict[str, bytes]:
    """`tensors` has the operands' values, and `shapes` those operands that the script may replace.

    `expected` has each result's values, in the order of the mesh's.
    """
    arrays: dict[str, Any] = {}

    def stored(array: Array) -> str:
        arrays[key := f"array{len(arrays)}"] = array
        return key

    results = []
    for name, result in plan.staged.results.items():
        coordinates = coordinates_of(plan, result)
        results.append(
            {
                "name": name,
                "tensor": result.name,
                "shape": result.shape,
                "sparse": result.sparse,
                "dtype": "bool" if result.is_flag else "float32",
                "coords": None if coordinates is None else stored(coordinates),
                "expected": stored(expected[name]),
            }
        )
    schedule = {
        "version": VERSION,
        "tensors": dict(tensors),
        "shapes": dict(shapes),
        # JSON has no infinity.
        "stages": [dataclasses.asdict(s) | {"start": repr(s.start)} for s in host_stages(plan)],
        "results": results,
    }
    texts = program_files(plan) | {
        "cslc.flags": " ".join((*compiler_flags(plan), "-o", "out")) + "\n",
        "commands.sh": _COMMANDS,
        "run.py": _script(),
        "schedule.json": json.dumps(schedule, indent=1, default=stored) + "\n",
        "plan.txt": explanation + "\n",
    }
    np.savez_compressed(data := io.BytesIO(), **arrays)
    return {name: text.encode() for name, text in texts.items()} | {"data.npz": data.getvalue()}


def _script() -> str:
    """The module by which kernels run, with a command line."""
    host, main = (
        resources.files(__package__).joinpath(name).read_text("utf-8")
        for name in ("host.py", "script.txt")
    )
    return host.replace(_LAST_IMPORT, f"{_LAST_IMPORT}\n{_SCRIPT_IMPORTS}") + main
