"""What the processor offers: instruction set, vector registers, caches and cores."""

import functools
import itertools
import os
import platform
import sys
from pathlib import Path

from tcompiler.errors import InvalidValue
from tcompiler.forking import no_fork
from tcompiler.native import cache
from tcompiler.records import record

_X86_LEVELS = {"x86-64-v2": "+sse4.2", "x86-64-v3": "+avx2", "x86-64-v4": "+avx512f"}
_IDENTIFYING = ("vendor_id", "cpu family", "model", "stepping", "flags")
_HAS_AFFINITY = hasattr(os, "sched_getaffinity")
_CACHES_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")
_TYPICAL_CACHES = {1: 32 << 10, 2: 512 << 10, 3: 8 << 20}
# A larger last cache is a server's: dozens of cores share it, and it is little nearer than memory.
_MOST_OF_LAST_CACHE = 32 << 20


@record
class Processor:
    """A processor that code is generated for."""

    triple: str
    name: str
    features: str
    vectors: str
    vector_bytes: int
    vector_registers: int
    cache_bytes: tuple[int, ...]


def describe(triple: str, name: str, features: str) -> Processor:
    """The processor with these LLVM names, and this machine's caches."""
    enabled = features.split(",")
    if not triple.startswith("x86_64"):
        unit = ("NEON", 16, 32)
    elif "+avx512f" in enabled:
        unit = ("AVX-512", 64, 32)
    elif "+avx2" in enabled:
        unit = ("AVX2", 32, 16)
    else:
        unit = ("SSE", 16, 16)
    return Processor(triple, name, features, *unit, _cache_bytes())


@functools.cache
def processor() -> Processor:
    """This machine's processor, or the older x86 level that `TCOMPILER_CPU` names."""
    # llvmlite holds a lock of its own in every call.
    with no_fork():
        key = _fingerprint()
        triple, name, features = (cache.entry(key, _ask) if key else _ask()).decode().split("\n")
    level = os.environ.get("TCOMPILER_CPU") or "native"
    if level == "native":
        return describe(triple, name, features)
    runnable = [name for name, needed in _X86_LEVELS.items() if needed in features.split(",")]
    if level not in runnable:
        choices = ", ".join(["native", *runnable])
        raise InvalidValue(
            f"TCOMPILER_CPU is {level!r}; this {platform.machine()} machine runs: {choices}"
        )
    return describe(triple, level, _X86_LEVELS[level])


def _ask() -> bytes:
    with no_fork():
        import llvmlite.binding as llvm

    names = (llvm.get_process_triple(), llvm.get_host_cpu_name())
    return "\n".join([*names, llvm.get_host_cpu_features().flatten()]).encode()


def _fingerprint() -> str | None:
    """A key for what LLVM would say of an x86 processor, so that it need not be loaded to say it.

    NumPy has asked the processor itself, which under an emulator is not the one that Linux lists.
    """
    seen = getattr(sys.modules.get("numpy._core._multiarray_umath"), "__cpu_features__", None)
    try:
        with open("/proc/cpuinfo", encoding="ascii") as file:
            lines = [*itertools.takewhile(str.strip, file)]
    except (OSError, ValueError):
        return None
    listed = [line for line in lines if line.partition(":")[0].strip() in _IDENTIFYING]
    if not seen or len(listed) != len(_IDENTIFYING):
        return None
    return cache.key_of(f"{listed} {seen} {platform.machine()} {cache.version_of('llvmlite')}")


def _cache_bytes() -> tuple[int, ...]:
    sizes = dict(_TYPICAL_CACHES)
    for folder in _CACHES_FOLDER.glob("index*"):
        try:
            if (folder / "type").read_text().strip() != "Instruction":
                level = int((folder / "level").read_text())
                sizes[level] = int((folder / "size").read_text().strip().removesuffix("K")) << 10
        except (OSError, ValueError):
            continue
    return sizes[1], sizes[2], min(sizes[3], _MOST_OF_LAST_CACHE)


def usable_cores() -> int:
    """The cores that this process may use, within its affinity mask and container quota."""
    cores = len(os.sched_getaffinity(0)) if _HAS_AFFINITY else os.cpu_count() or 1
    quota = _quota_cores()
    return quota if quota and quota < cores else cores


@functools.cache
def _quota_cores() -> int | None:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return -(-int(quota) // int(period))
    except (OSError, ValueError):
        return None
