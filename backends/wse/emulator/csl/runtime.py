"""What generated code runs with."""

import functools
from types import CodeType
from typing import Any

from tcompiler.backends.wse.emulator.csl import memory, numerics
from tcompiler.backends.wse.emulator.csl.instruments import Counter, Dice, Printer
from tcompiler.backends.wse.emulator.csl.types import Type
from tcompiler.backends.wse.emulator.faults import Fault, Site
from tcompiler.backends.wse.emulator.image import Core, Instance


def fault(core: Core, check: tuple[str, Site, int], *values: Any) -> Fault:
    cause, site, cycles_owed = check
    core.now += cycles_owed
    return core.fault(cause.format(*values), site)


def from_host(type: Type, number: float) -> Any:
    """An argument of a launch, in its parameter's type."""
    if type.kind == "float":
        return (numerics.round_f32 if type.size == 4 else numerics.round_f16)(float(number))
    if type.kind == "bool":
        return bool(number)
    low = type.element.low if type.kind == "enum" else type.low
    return (int(number) - low) % (1 << 8 * type.size) + low


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> CodeType:
    return compile(source, "<translated CSL>", "exec")


def load(source: str, constants: dict[str, Any]) -> Any:
    """The function `bind` that `source` defines."""
    ours = (Counter, Dice, Printer, Instance, fault, from_host, memory.read, memory.write)
    namespace = {**numerics.FUNCTIONS, **{each.__name__: each for each in ours}, **constants}
    exec(_compiled(source), namespace)
    return namespace["bind"]
