"""Vector code at every rank, width and instruction set."""

import re

import numpy as np
import pytest
from support import MTTKRP, assert_matches_reference, random_dense, random_sparse, run_python

import tcompiler as tc
from tcompiler.backends.cpu.compile import translate
from tcompiler.kernel import kernel
from tcompiler.native import host, objects

GRADIENT = "G[i,r] = X[i,j,k] / sum[s](A[i,s]*B[j,s]*C[k,s]) * B[j,r] * C[k,r]"
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PROCESSORS = {
    "AVX-512": (X86, "x86-64-v4", "+avx512f"),
    "AVX2": (X86, "x86-64-v3", "+avx2"),
    "NEON": (ARM, "generic", "+neon"),
}


@pytest.mark.parametrize("vectors", PROCESSORS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("rank", [1, 10, 17, 100, 256])
def test_each_rank_in_the_panels_of_each_processor(monkeypatch, vectors, dtype, rank):
    """The code is shaped for another processor's registers, and run on this one."""
    monkeypatch.setattr(kernel, "processor", lambda: host.describe(*PROCESSORS[vectors]))
    X = random_sparse((6, 7, 5), 90, dtype=dtype)
    A, B, C = (random_dense(extent, rank, dtype=dtype) for extent in X.shape)
    assert_matches_reference(MTTKRP, {"X": X, "B": B, "C": C})
    assert_matches_reference(GRADIENT, {"X": X, "A": A, "B": B, "C": C})


@pytest.mark.parametrize(
    ("vectors", "multiply_add", "absent"),
    [
        ("AVX-512", r"vfmadd\d+pd.*zmm", "call"),
        ("AVX2", r"vfmadd\d+pd.*ymm", "zmm"),
        ("NEON", r"fmla.*\.2d", r"\bbl\b"),
    ],
)
def test_a_row_stays_in_vector_registers(monkeypatch, vectors, multiply_add, absent):
    cpu = host.describe(*PROCESSORS[vectors])
    monkeypatch.setattr(kernel, "processor", lambda: cpu)
    X, B = tc.Spec((999, 999), format="csr", nnz=99_999), tc.Spec((999, 32))
    source = tc.compile("Y[i,r] = X[i,j] * B[j,r]").plan(X=X, B=B).source.split("\n# Step")[-1]
    module = objects.optimised(translate(source.partition("\n")[2], "kernel"), "kernel", cpu)
    assembly = objects.target_machine(cpu).emit_assembly(module)
    assert len(re.findall(multiply_add, assembly)) == 32 * 8 // cpu.vector_bytes
    assert not re.search(absent, assembly)
    assert all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration)


GUARDED = """
import ctypes, mmap, numpy as np, tcompiler as tc
from tcompiler.native.host import processor

def before_a_guard_page(*shape):
    memory = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    page = np.frombuffer(memory, float, mmap.PAGESIZE // 8)
    guard = ctypes.c_void_p(page.ctypes.data + mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    page[:] = 1
    return page[-np.prod(shape):].reshape(shape)

X = tc.sparse(([0, 2, 2], [3, 0, 3]), 2.0)
for rank in (3, 7, 13):
    out = before_a_guard_page(3, rank)
    tc.evaluate("Y[i,r] = X[i,j] * B[j,r]", X=X, B=before_a_guard_page(4, rank), out=out)
    assert (out.T == [2, 0, 4]).all()
print(processor().name)
"""


@pytest.mark.parametrize("level", ["native", "x86-64-v3", "x86-64-v2"])
def test_a_masked_tail_touches_nothing_past_the_row(level):
    if level != "native" and "+avx2" not in host.processor().features:
        pytest.skip("this machine does not run AVX2")
    name = run_python(GUARDED, TCOMPILER_CPU=level)
    assert name == (host.processor().name if level == "native" else level)


def test_padding_lanes_do_not_reach_a_sum():
    x = np.arange(1.0, 8.0)
    assert tc.evaluate("s = x[i] / x[i] + sum[i](x[i] + 1)", x=x) == 7 + 35
