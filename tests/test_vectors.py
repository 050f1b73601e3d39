"""Vector code at every rank, width and instruction set."""

import itertools
import re

import numpy as np
import pytest
from support import (
    MTTKRP,
    arbitrary_planner,
    assert_matches_reference,
    random_dense,
    random_sparse,
    run_python,
)

import tcompiler as tc
from tcompiler.backends.cpu.compile import translate
from tcompiler.kernel import on_cpu
from tcompiler.native import host, objects
from tcompiler.records import replace

GRADIENT = "G[i,r] = X[i,j,k] / sum[s](A[i,s]*B[j,s]*C[k,s]) * B[j,r] * C[k,r]"
X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
PROCESSORS = {
    "AVX-512": (X86, "x86-64-v4", "+avx512f"),
    "AVX2": (X86, "x86-64-v3", "+avx2"),
    "NEON": (ARM, "generic", "+neon"),
}


def last_step_in_assembly(plan, cpu):
    source = plan.source.split("\n# Step")[-1]
    module = objects.optimised(translate(source.partition("\n")[2], "kernel"), "kernel", cpu)
    assert all(f.name.startswith("llvm.") for f in module.functions if f.is_declaration)
    with objects.code_generator(cpu) as machine:
        return machine.emit_assembly(module)


@pytest.mark.parametrize("vectors", PROCESSORS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("rank", [1, 10, 17, 100, 256])
def test_each_rank_in_the_panels_of_each_processor(monkeypatch, vectors, dtype, rank):
    """The code is shaped for another processor's registers, and run on this one."""
    monkeypatch.setattr(on_cpu, "processor", lambda: host.describe(*PROCESSORS[vectors]))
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
    monkeypatch.setattr(on_cpu, "processor", lambda: cpu)
    X, B = tc.Spec((999, 999), format="csr", nnz=99_999), tc.Spec((999, 32))
    assembly = last_step_in_assembly(tc.compile("Y[i,r] = X[i,j] * B[j,r]").plan(X=X, B=B), cpu)
    assert len(re.findall(multiply_add, assembly)) == 32 * 8 // cpu.vector_bytes
    assert not re.search(absent, assembly)


@pytest.mark.parametrize("vectors", PROCESSORS)
def test_a_tile_whose_left_side_is_read_in_place_stays_in_vector_registers(monkeypatch, vectors):
    cpu = replace(host.describe(*PROCESSORS[vectors]), cache_bytes=(48 << 10, 2 << 20, 32 << 20))
    monkeypatch.setattr(on_cpu, "processor", lambda: cpu)
    kernel = tc.compile("M[i,r] = X[i,j,k,l] * B[j,r] * C[k,r] * D[l,r]", target=tc.CPU(1))
    plan = kernel.plan(X=tc.Spec((60,) * 4), **dict.fromkeys("BCD", tc.Spec((60, 64))))
    assert plan._plan.steps[-1].contraction.method.left is None
    blocks = re.split(r"\.LBB\w+", last_step_in_assembly(plan, cpu))
    multiplying = [block for block in blocks if len(re.findall("vfmadd|fmla", block)) >= 12]
    assert multiplying
    for block in multiplying:
        assert not re.search(r"[yz]mm.*\(%rsp\)|\(%rsp\).*[yz]mm|\bq\d.*\[sp", block)


def test_no_more_of_a_servers_last_cache_is_counted_on_than_of_a_desktops(monkeypatch, tmp_path):
    for level, size in ((1, 48), (2, 2048), (3, 307200)):
        (folder := tmp_path / f"index{level}").mkdir()
        for name, text in {"type": "Unified", "level": level, "size": f"{size}K"}.items():
            (folder / name).write_text(f"{text}\n")
    monkeypatch.setattr(host, "_CACHES_FOLDER", tmp_path)
    assert host.describe(*PROCESSORS["AVX2"]).cache_bytes == (48 << 10, 2 << 20, 32 << 20)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    ("vectors", "division", "scalar"),
    [
        ("AVX-512", r"vdivp[sd].*zmm", r"call|v(div|mul|fmadd\d+|ucomi)s[sd]"),
        ("AVX2", r"vdivp[sd].*ymm", r"call|v(div|mul|fmadd\d+|ucomi)s[sd]"),
        ("NEON", r"fdiv.*\.(2d|4s)", r"\bbl\b|f(div|mul|madd|cmp)\s+[sd]\d"),
    ],
)
def test_functions_and_choices_stay_in_vector_registers(
    monkeypatch, vectors, division, scalar, dtype
):
    cpu = host.describe(*PROCESSORS[vectors])
    monkeypatch.setattr(on_cpu, "processor", lambda: cpu)
    source = "y[j] = where(x[j] > 1, log(exp(x[j])), sign(x[j]) * softplus(tanh(x[j])))"
    plan = tc.compile(source).plan(x=tc.Spec((16,), dtype))
    assembly = last_step_in_assembly(plan, cpu)
    assert re.search(division, assembly)
    assert not re.search(scalar, assembly)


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


FUSED = {
    "softmax": "m[i] = max[j](X[i,j]); E[i,j] = exp(X[i,j] - m[i]);"
    "Y[i,j] = E[i,j] / sum[k](E[i,k])",
    "log-sum-exp": "m[i] = max[j](X[i,j]); y[i] = m[i] + log(sum[j](exp(X[i,j] - m[i])))",
    "Poisson loss": "loss = sum[i,j](M[i,j] - X[i,j] * log(M[i,j] + 1e-10))",
    "leaky rectifier": "Y[i,j] = where(X[i,j] > 0, X[i,j], 0.1 * X[i,j])",
    "masked minimum": "y[i] = min[j](where(K[i,j], tanh(X[i,j]), 9))",
    "product of signs": "y[i] = prod[j](sign(X[i,j]))",
}


def fused_operands(source, shape, dtype):
    M = random_dense(*shape, dtype=dtype)
    operands = {"M": M, "X": 4 * (random_dense(*shape, seed=1, dtype=dtype) - 1), "K": M > 1}
    return {name: value for name, value in operands.items() if f"{name}[" in source}


@pytest.mark.parametrize("vectors", PROCESSORS)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("name", FUSED)
def test_every_loop_along_a_row_is_planned_in_lanes(monkeypatch, name, dtype, vectors):
    monkeypatch.setattr(on_cpu, "processor", lambda: host.describe(*PROCESSORS[vectors]))
    small = fused_operands(FUSED[name], (1, 1), dtype)
    specs = {tensor: tc.Spec((3000, 2000), value.dtype) for tensor, value in small.items()}
    loops = re.findall(r"(?:for|over) [jk]: .*", str(tc.compile(FUSED[name]).plan(specs)))
    assert loops
    assert all("in vector lanes" in loop for loop in loops)


@pytest.mark.parametrize(
    ("vectors", "dtype", "length"),
    [("AVX-512", "float32", 83), ("AVX2", "float64", 203), ("NEON", "float32", 70)],
)
@pytest.mark.parametrize("name", FUSED)
def test_fused_rows(monkeypatch, name, vectors, dtype, length):
    monkeypatch.setattr(on_cpu, "processor", lambda: host.describe(*PROCESSORS[vectors]))
    assert_matches_reference(FUSED[name], fused_operands(FUSED[name], (3, length), dtype))


@pytest.mark.parametrize("length", [7, 45, 203])
def test_a_fold_sees_every_lane_and_no_padding(length):
    """Each place in turn holds the one value that decides the result."""
    folds = tc.compile("a[i] = max[j](X[i,j]); b[i] = min[j](-X[i,j]); c[i] = prod[j](-X[i,j])")
    for odd in (-0.5, np.nan):
        X = np.where(np.eye(length), odd, -1.0)
        assert all(
            f"{name}(" in folds.plan(X=X).source for name in ("greatest", "least", "product")
        )
        np.testing.assert_array_equal(list(folds(X=X)), np.outer([odd, -odd, -odd], [1] * length))


@pytest.mark.parametrize("length", [3, 37])
@pytest.mark.parametrize("fold", ["max", "min", "prod"])
def test_a_fold_along_lanes_and_a_sparse_level(fold, length):
    """One row is full, one is partly absent, and one is empty."""
    X = tc.sparse(([0, 0, 0, 1], [0, 1, 2, 1]), [1.0, -1.0, 1.0, -1.0], (3, 3))
    operands = {"X": X, "B": random_dense(3, length)}
    for seed in range(2):
        with arbitrary_planner(seed, 16):
            assert_matches_reference(f"y[i] = {fold}[j,r](X[i,j] * B[j,r])", operands)


@pytest.mark.parametrize(
    ("compared", "chosen"), list(itertools.permutations(["float64", "float32", "int8"], 2))
)
def test_flags_pass_between_element_types(compared, chosen):
    x, y = ((9 * random_dense(27, seed=n) - 9).astype(t) for n, t in enumerate((compared, chosen)))
    source = "z[i] = where((x[i] > 0) * (y[i] != 1), y[i], -y[i]) + (x[i] < -2)"
    assert "blend(" in tc.compile(source).plan(x=x, y=y).source
    assert_matches_reference(source, {"x": x, "y": y})


def test_many_functions_make_narrow_rows():
    """Or the code, and the time to compile it, would grow with both."""
    plan = tc.compile(f"y[i] = {'tanh(' * 60}x[i]{')' * 60}").plan(x=tc.Spec((10**6,)))
    widths = map(int, re.findall(r"Lanes\(float64, (\d+)", plan.source))
    assert max(widths) == host.processor().vector_bytes // 8
