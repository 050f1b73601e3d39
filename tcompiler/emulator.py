"""The Wafer-Scale Engine emulator on its own: `build` compiles CSL, and `SdkRuntime` runs it."""

from tcompiler.backends.wse.emulator.build import Build, build
from tcompiler.backends.wse.emulator.faults import CompileError, Fault
from tcompiler.backends.wse.emulator.host.runtime import MemcpyDataType, MemcpyOrder, SdkRuntime
from tcompiler.backends.wse.emulator.pictures import heat_map
from tcompiler.backends.wse.emulator.report import Report

__all__ = [
    "Build",
    "CompileError",
    "Fault",
    "MemcpyDataType",
    "MemcpyOrder",
    "Report",
    "SdkRuntime",
    "build",
    "heat_map",
]
