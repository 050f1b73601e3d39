"""The files of an exported kernel."""

import re
from collections.abc import Mapping

from tcompiler.backends.cpu.export.driver import Plans, gemms_of, write_driver
from tcompiler.backends.cpu.export.header import header
from tcompiler.backends.cpu.export.interface import KIND, VERSION
from tcompiler.backends.cpu.export.linking import object_code, shared_library
from tcompiler.backends.cpu.export.processors import Cpu
from tcompiler.backends.cpu.export.signature import Signature
from tcompiler.backends.folders import FolderName, write_folder
from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.planner.plan import CheckRange, Costed, Plan, Scalar, written_by


def check_name(name: object) -> None:
    rule = "name starts the C functions' names, so it is 1 to 100 ASCII letters, digits and _"
    if not isinstance(name, str):
        raise InvalidType(f"{rule}, not {name!r}")
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
        raise InvalidValue(f"{rule}, with no digit first, not {name!r}")


def _checks_first(plan: Plan) -> bool:
    """Whether nothing but a lack of memory can refuse a call once a result is written."""
    checks = [n for n, step in enumerate(plan.steps) if isinstance(step, CheckRange | Scalar)]
    early = (s for s in plan.steps[: max(checks, default=0)] if isinstance(s, Costed))
    return set(plan.results.values()).isdisjoint(name for s in early for name in written_by(s))


def write_kernel(
    folder: FolderName, name: str, signature: Signature, plans: Mapping[Cpu, Plans]
) -> None:
    files, builds, called = {}, [], set[str]()
    for cpu, own in plans.items():
        stem = name if len(plans) == 1 else f"{name}.{cpu.name}"
        code = files[f"{stem}.o"] = object_code(write_driver(signature, own), name, cpu)
        if library := shared_library(code, f"lib{stem}.so", cpu):
            files[f"lib{stem}.so"] = library
        called |= (gemms := {gemm for plan in own if plan for gemm in gemms_of(plan)})
        builds.append(
            {
                "cpu": cpu.name,
                "architecture": cpu.architecture,
                "features": cpu.features,
                "object": f"{stem}.o",
                "library": f"lib{stem}.so" if library else None,
                "gemms": sorted(gemms),
                "checks_first": all(_checks_first(plan) for plan in own if plan),
            }
        )
    files[f"{name}.h"] = header(name, signature, sorted(called))
    write_folder(folder, KIND, VERSION, files, name=name, **signature.as_data(), builds=builds)
