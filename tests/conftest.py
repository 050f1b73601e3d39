import contextlib
import ctypes.util
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from checked_bounds import checked_bounds
from hypothesis import HealthCheck, settings
from mpi_job import Job

import tcompiler as tc
from tcompiler.backends.cpu import needs, recording
from tcompiler.collecting import without_collecting
from tcompiler.io import source
from tcompiler.ir import checks
from tcompiler.kernel import kernel, on_cpu
from tcompiler.loops import ir as loops
from tcompiler.native import host, memory, objects, script
from tcompiler.planner.verify import verify as verify_plan
from tcompiler.records import replace

common = {"deadline": None, "suppress_health_check": list(HealthCheck), "print_blob": True}
settings.register_profile("quick", max_examples=150, derandomize=True, database=None, **common)
settings.register_profile("long", max_examples=3000, **common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_addoption(parser):
    parser.addoption(
        "--check-bounds", action="store_true", help="check each access of the generated kernels"
    )


def pytest_configure(config):
    """Keep the kernels of random programs out of the user's cache."""
    if "TCOMPILER_CACHE_DIR" not in os.environ:
        folder = os.environ["TCOMPILER_CACHE_DIR"] = tempfile.mkdtemp(prefix="tcompiler-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Modules and tests last to the end, and each full search of them takes half a second."""
    with without_collecting():
        collected = yield
    gc.freeze()
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    return collected


@pytest.fixture(scope="session", autouse=True)
def _verify_each_form():
    """Run the verifier of Expr, Plan and Loops after the pass that makes each."""

    def verified(make, verify):
        def wrapper(*args):
            verify(made := make(*args))
            return made

        return wrapper

    def poisoned(size, what, zeroed, buffer=memory._buffer):
        """Fresh memory is often zero, which would hide an element that no kernel writes."""
        found = buffer(size, what, zeroed)
        if not zeroed:
            found.fill(0xFF)
        return found

    def poisoned_allocator(*args):
        def allocate(make=memory.allocator(*args)):  # noqa: B008
            (array := make()).reshape(-1).view("u1").fill(0xFF)
            return array

        return allocate

    def in_a_poisoned_arena(self, arena, objects, run=script.Script._run_legs):
        arena[: self._size].fill(0xFF)
        run(self, arena, objects)

    def needs_only_the_c_library(module):
        for symbol in (*module.functions, *module.global_variables):
            if symbol.is_declaration and not symbol.name.startswith("llvm."):
                assert hasattr(ctypes.CDLL(ctypes.util.find_library("m")), symbol.name)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "_buffer", poisoned)
        patch.setattr(recording, "allocator", poisoned_allocator)
        patch.setattr(script.Script, "_run_legs", in_a_poisoned_arena)
        patch.setattr(objects, "optimised", verified(objects.optimised, needs_only_the_c_library))
        patch.setattr(kernel, "parse", verified(kernel.parse, checks.verify))
        patch.setattr(on_cpu, "plan_program", verified(on_cpu.plan_program, verify_plan))
        patch.setattr(needs, "lower", verified(needs.lower, lambda fs: [*map(loops.verify, fs)]))
        yield


@pytest.fixture(scope="session", autouse=True)
def _check_bounds(pytestconfig):
    with checked_bounds() if pytestconfig.option.check_bounds else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session")
def shared():
    """The reference data that may lie beside a checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no shared data beside this checkout")
    return folder


@pytest.fixture(scope="session")
def ranks():
    """`ranks(count, function, *arguments)` runs a function on so many ranks of a real MPI job."""
    job = Job()
    yield job
    job.close()


@pytest.fixture
def fixed_machine(monkeypatch):
    """For tests of what the planner chooses, which follows the registers and the caches."""
    caches = (48 << 10, 1 << 20, 32 << 20)
    machine = replace(host.processor(), vector_bytes=64, vector_registers=32, cache_bytes=caches)
    monkeypatch.setattr(on_cpu, "processor", lambda: machine)


@pytest.fixture
def read(tmp_path):
    def read_content(content, name="x.tns", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tc.read(tmp_path / name, **options)

    return read_content


@pytest.fixture(params=[None, 7], ids=["one chunk", "tiny chunks"])
def chunking(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(source, "CHUNK_BYTES", request.param)
        monkeypatch.setattr(source, "_COMPRESSED_CHUNK_BYTES", request.param)
