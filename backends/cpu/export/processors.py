"""The processors that a kernel can be exported for, and how it knows that it is on one."""

import platform
from collections.abc import Iterable
from typing import NamedTuple

from tcompiler.errors import InvalidType, InvalidValue
from tcompiler.native.host import Processor, describe, processor

_EAX, _EBX, _ECX, _EDX = range(4)
# The registers that the system must save: none beyond SSE's, AVX's, and AVX-512's.
_XMM, _YMM, _ZMM = 0, 0x6, 0xE6


class Probe(NamedTuple):
    """Where `cpuid` reports a feature."""

    leaf: int
    subleaf: int
    register: int
    bit: int
    state: int


def _probes(leaf: int, subleaf: int, register: int, state: int, text: str) -> dict[str, Probe]:
    pairs = (pair.split(":") for pair in text.split())
    return {name: Probe(leaf, subleaf, register, int(bit), state) for name, bit in pairs}


# By LLVM's names. Code is generated for no others.
_FEATURES = {
    **_probes(1, 0, _ECX, _XMM, "sse3:0 ssse3:9 cx16:13 sse4.1:19 sse4.2:20 movbe:22 popcnt:23"),
    **_probes(1, 0, _ECX, _YMM, "avx:28 fma:12 f16c:29"),
    **_probes(0x80000001, 0, _ECX, _XMM, "sahf:0 lzcnt:5 prfchw:8"),
    **_probes(7, 0, _EBX, _XMM, "bmi:3 bmi2:8"),
    **_probes(7, 0, _EBX, _YMM, "avx2:5"),
    **_probes(7, 0, _EBX, _ZMM, "avx512f:16 avx512dq:17 avx512cd:28 avx512bw:30 avx512vl:31"),
}
_BASELINE = {"64bit", "cmov", "crc32", "cx8", "evex512", "fxsr", "mmx", "sse", "sse2", "xsave"}
_V2 = ("sse3", "ssse3", "cx16", "sse4.1", "sse4.2", "popcnt", "sahf")
_V3 = (*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512dq", "avx512cd", "avx512bw", "avx512vl")
X86_LEVELS = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
_NAMES = ("native", *X86_LEVELS, "aarch64")


class Cpu(NamedTuple):
    name: str
    architecture: str
    processor: Processor
    features: tuple[str, ...] = ()

    @property
    def baseline(self) -> Processor:
        """What all but the kernels is compiled for, so that it can refuse any processor."""
        is_x86 = self.architecture == "x86_64"
        return describe(self.processor.triple, "x86-64", "+sse2") if is_x86 else self.processor


def chosen_cpus(cpu: str | Iterable[str]) -> list[Cpu]:
    """The best come first."""
    names = list(cpu) if isinstance(cpu, Iterable) and not isinstance(cpu, str) else [cpu]
    rule = f"cpu is one of {', '.join(_NAMES)}, or a list of them, not {cpu!r}"
    if not all(isinstance(name, str) for name in names):
        raise InvalidType(rule)
    if not names or not set(names).issubset(_NAMES):
        raise InvalidValue(rule)
    return sorted(map(_named, dict.fromkeys(names)), key=lambda cpu: -len(cpu.features))


def _named(name: str) -> Cpu:
    host = platform.machine()
    if name == "aarch64" or (name == "native" and host == "aarch64"):
        return Cpu(name, "aarch64", describe("aarch64-unknown-linux-gnu", "generic", "+neon"))
    if host != "x86_64":
        raise InvalidValue(f"a kernel for {name} cannot be exported on this {host} machine")
    model = processor().name if name == "native" else name
    if model in X86_LEVELS:
        features = X86_LEVELS[model]
        flags = [f"+{feature}" for feature in features]
    else:
        allowed = _FEATURES.keys() | _BASELINE
        flags = [f if f[1:] in allowed else f"-{f[1:]}" for f in processor().features.split(",")]
        features = tuple(feature for feature in _FEATURES if f"+{feature}" in flags)
    described = describe("x86_64-unknown-linux-gnu", model, ",".join(flags))
    return Cpu(name, "x86_64", described, features)


_PROBING = """
define i64 @tcompiler.cpuid(i64 %leaf, i64 %subleaf, i64 %register) {
  %all = alloca { i64, i64, i64, i64 }
  %found = call { i64, i64, i64, i64 } asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"
    (i64 %leaf, i64 %subleaf)
  store { i64, i64, i64, i64 } %found, ptr %all
  %at = getelementptr i64, ptr %all, i64 %register
  %word = load i64, ptr %at
  ret i64 %word
}
define i64 @tcompiler.saved_state() {
  %state = call i64 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i64 0)
  ret i64 %state
}
"""
_NO_PROBING = """
define i64 @tcompiler.cpuid(i64 %leaf, i64 %subleaf, i64 %register) { ret i64 0 }
define i64 @tcompiler.saved_state() { ret i64 0 }
"""


def probing_code(cpu: Cpu) -> str:
    """The LLVM IR of the runtime's `cpuid`, `saved_state` and `needed_features`."""
    lines, words = [_PROBING if cpu.features else _NO_PROBING], []
    # The newest is the likeliest to be known by name.
    for number, feature in enumerate(sorted(cpu.features, key=lambda f: -_FEATURES[f].state)):
        text = f'[{len(feature) + 1} x i8] c"{feature}\\00"'
        lines.append(f"@feature.{number} = private constant {text}")
        words += [f"ptrtoint (ptr @feature.{number} to i64)", *map(str, _FEATURES[feature])]
    table = ", ".join(f"i64 {word}" for word in [*words, 0])
    lines.append(f"@features = private constant [{len(words) + 1} x i64] [{table}]")
    lines.append("define i64 @tcompiler.needed_features() {")
    return "\n".join([*lines, "ret i64 ptrtoint (ptr @features to i64)", "}", ""])
