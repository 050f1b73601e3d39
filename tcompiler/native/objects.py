"""From LLVM IR to object code, and from object code to an address in this process."""

import contextlib
import functools
import threading
from collections.abc import Collection, Iterator
from typing import Any

import llvmlite.binding as llvm

from tcompiler.native.host import Processor, processor

_option_lock = threading.Lock()


@functools.cache
def _target_machine(cpu: Processor) -> Any:
    """LLVM's code generator for `cpu`."""
    return _new_target_machine(cpu)


def _new_target_machine(cpu: Processor) -> Any:
    if cpu.triple == llvm.get_process_triple():
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(cpu.triple).create_target_machine(
        cpu=cpu.name, features=cpu.features, opt=3, reloc="pic", codemodel="small"
    )


def optimised(module: Any, symbol: str, cpu: Processor) -> Any:
    """`module`, optimised for `cpu`, with everything but `symbol` private."""
    return optimised_around(module, [symbol], cpu, 3)


def optimised_around(module: Any, public: Collection[str], cpu: Processor, level: int) -> Any:
    machine = _target_machine(cpu)
    module.triple, module.data_layout = cpu.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in public:
            value.linkage = llvm.Linkage.internal
    tuning = llvm.create_pipeline_tuning_options(speed_level=level)
    # The planner has chosen the vectors. LLVM's own would add prologues to loops of three trips.
    tuning.loop_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    tuning.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    module.verify()
    return module


def emit(module: Any, symbol: str, cpu: Processor) -> bytes:
    """Object code that defines `symbol`."""
    return object_code(optimised(module, symbol, cpu), cpu)


def object_code(module: Any, cpu: Processor) -> bytes:
    with code_generator(cpu) as machine:
        return bytes(machine.emit_object(module))


@contextlib.contextmanager
def code_generator(cpu: Processor) -> Iterator[Any]:
    """The target machine, with the options that LLVM only takes for the whole process."""
    with _option_lock:
        # With AVX-512, the scheduler hoists the loads of a register tile until its sums spill.
        # With AVX2, they spill without it.
        _use_scheduler(cpu.vectors != "AVX-512")
        try:
            yield _target_machine(cpu)
        finally:
            _use_scheduler(True)


def _use_scheduler(wanted: bool) -> None:
    llvm.set_option("tcompiler", f"-enable-misched={wanted:d}")


def new_engine() -> Any:
    # The engine takes ownership of its target machine, so it gets one of its own.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_target_machine(processor()))
    # Pool threads may still be in its code when the interpreter exits: never unmap it.
    engine._dispose = lambda: None
    return engine


_engine = functools.cache(new_engine)


def link(code: bytes, symbol: str, engine: Any = None) -> int:
    """Map object code into this process, and give the address of `symbol`."""
    engine = engine or _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))
