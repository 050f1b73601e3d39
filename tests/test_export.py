"""Exported kernels: from C, on other processors, without numba, and what is refused."""

import copy
import gc
import json
import os
import pickle
import platform
import re
import shutil
import subprocess
import sys
import venv
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import c_programs
import numpy as np
import pytest
import scipy
from c_programs import needs
from support import MTTKRP, dense, mttkrp_by_entries, random_dense, random_sparse, run_python

import tcompiler as tc
from tcompiler.backends.cpu.export import interface, writing
from tcompiler.cli import main
from tcompiler.planner import cuts
from tcompiler.planner.dense import choice
from tcompiler.planner.loop import Loop, Split
from tcompiler.storage.tensor import copies_of

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="these export for x86 Linux"
)

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "tests" / "samples" / "kernel-1"
MATRIX, FACTOR = tc.Spec((None, None), format="csr"), tc.Spec((None, 4))
# Each one's program, Specs, processors and operands.
CASES = {
    "mttkrp": (
        MTTKRP,
        {"X": tc.Spec((None,) * 3, format="coo"), "B": FACTOR, "C": FACTOR},
        ["x86-64-v3", "aarch64"],
        {"X": random_sparse((9, 7, 8), 90), "B": random_dense(7, 4), "C": random_dense(8, 4)},
    ),
    "spgemm": (
        "C[i,j] = A[i,k] * B[k,j]",
        {"A": MATRIX, "B": MATRIX},
        ["x86-64-v3"],
        {"A": random_sparse((20, 30), 70), "B": random_sparse((30, 25), 80)},
    ),
    "contraction": (
        "C[a,b,c] = A[a,b,k] * B[k,c]",
        {"A": tc.Spec((None, 8, 1500)), "B": tc.Spec((1500, None))},
        ["x86-64-v3", "x86-64-v4", "aarch64"],
        {"A": random_dense(2, 8, 1500), "B": random_dense(1500, 11)},
    ),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    home = tmp_path_factory.mktemp("exports")

    def folder(case):
        source, specs, cpus, _ = CASES[case]
        if not (home / case).exists():
            # Whatever this machine's caches, a product is to have a plan with BLAS and one without.
            with mock.patch.object(choice, "_LEAD_OF_BLAS", 0.1):
                tc.compile(source).plan(specs).export(home / case, cpu=cpus)
        return home / case

    return folder


def expected(case):
    source, _, _, operands = CASES[case]
    result = tc.reference(source, operands)
    return operands, tc.asarray(result, "coo") if case == "spgemm" else result


def linked(folder, cpu, pattern="kernel{}.o"):
    path = folder / pattern.format(f".{cpu}")
    return path if path.exists() else folder / pattern.format("")


@pytest.mark.parametrize("case", CASES)
def test_a_c_program_gets_the_reference(case, exported, tmp_path):
    operands, want = expected(case)
    file = linked(
        exported(case), "x86-64-v3", "libkernel{}.so" if case == "spgemm" else "kernel{}.o"
    )
    setup = "if (kernel_prepare(0, operands, &options, &report)) return 99;" * (case == "spgemm")
    program = c_programs.build(tmp_path, file, operands, want, setup=setup)
    np.testing.assert_allclose(c_programs.printed(want, program), dense(want), rtol=1e-12)


@pytest.mark.parametrize("case", ["mttkrp", "contraction"])
def test_aarch64_under_emulation(case, exported, tmp_path):
    needs("qemu-aarch64")
    operands, want = expected(case)
    file = linked(exported(case), "aarch64")
    program = c_programs.build(tmp_path, file, operands, want, "aarch64-linux-gnu-gcc")
    got = c_programs.printed(want, "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program)
    np.testing.assert_allclose(got, want, rtol=1e-12)


def test_c_is_told_of_a_processor_that_is_too_old(exported, tmp_path):
    needs("qemu-x86_64")
    program = c_programs.build(
        tmp_path, linked(exported("mttkrp"), "x86-64-v3"), *expected("mttkrp")
    )
    done = c_programs.run("qemu-x86_64", "-cpu", "Nehalem", program)
    assert done.returncode == interface.WRONG_CPU
    assert "needs avx, which this processor lacks" in done.stderr


def test_c_can_hand_in_a_blas(exported, tmp_path):
    gemm = """
    static void doubled(int order, int flip_a, int flip_b, int m, int n, int k, double alpha,
            double *a, int lda, double *b, int ldb, double beta, double *c, int ldc) {
        for (int i = 0; i < m; i++) for (int j = 0; j < n; j++) {
            double sum = 0;
            for (int p = 0; p < k; p++) sum += a[i * lda + p] * b[p * ldb + j];
            c[i * ldc + j] = 2 * alpha * sum;
        }
    }"""
    (operands, want), setup = expected("contraction"), "options.dgemm = (void (*)(void))doubled;"
    file = linked(exported("contraction"), "x86-64-v3")
    program = c_programs.build(tmp_path, file, operands, want, declarations=gemm, setup=setup)
    np.testing.assert_allclose(c_programs.printed(want, program), 2 * want, rtol=1e-12)


@pytest.mark.parametrize(
    ("change", "code", "message"),
    [
        ("operands[1].type = TC_FLOAT32;", "BAD_ARGUMENT", "B has type 0x404, and must have 0x408"),
        ("((int64_t *)operands[2].shape)[0] = 5;", "BAD_SHAPE", "mode 0 of C has extent 5, and"),
        ("((int32_t *)operands[0].levels[1].coordinates)[3] = 7;", "BAD_STRUCTURE", "X has a coo"),
        ("result.values = operands[1].values;", "BAD_ARGUMENT", "M is a result, and overlaps"),
        ("result.values = operands[0].values;", "BAD_ARGUMENT", "M is a result, and overlaps"),
        ("options.workspace_bytes -= 1;", "SMALL_WORKSPACE", "the workspace has"),
    ],
)
def test_c_gets_error_codes(change, code, message, exported, tmp_path):
    file, change = linked(exported("mttkrp"), "x86-64-v3"), f"{change} (void)TC_{code};"
    done = c_programs.run(c_programs.build(tmp_path, file, *expected("mttkrp"), change=change))
    assert done.returncode == getattr(interface, code)
    assert message in done.stderr


def test_the_c_example_of_the_manual(exported, tmp_path):
    needs("gcc", "g++")
    (example,) = re.findall(r"```c\n(.*?)```", (ROOT / "docs" / "aot.md").read_text(), re.DOTALL)
    (tmp_path / "main.c").write_text(example.replace("mttkrp", "kernel"))
    folder = exported("mttkrp")
    command = ["gcc", "main.c", f"-I{folder}", linked(folder, "x86-64-v3"), "-lm", "-pthread"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert c_programs.run(tmp_path / "a.out").stdout == "2 3\n"
    subprocess.run(["g++", "-fsyntax-only", "-xc++", folder / "kernel.h"], check=True)


def test_only_the_fourth_level_has_avx_512(exported):
    needs("objdump")

    def has_avx_512(file):
        listing = c_programs.run("objdump", "-d", "--insn-width=16", file).stdout
        assert "vfmadd" in listing
        # An EVEX prefix, or a mask register.
        return bool(re.search(r":\t62 |%k[0-7]", listing))

    assert has_avx_512(linked(exported("contraction"), "x86-64-v4"))
    assert not any(has_avx_512(linked(exported(c), "x86-64-v3")) for c in ("contraction", "mttkrp"))


_ELSEWHERE = """
import importlib.util, sys
import numpy as np, scipy.sparse, tcompiler as tc
assert not any(map(importlib.util.find_spec, ["numba", "llvmlite", "lark"]))
rng = np.random.default_rng(0)
mttkrp, spgemm = map(tc.load, sys.argv[1:])
X = tc.sparse(rng.integers(30, size=(3, 999)), rng.random(999), (30, 30, 30))
B, C = rng.random((2, 30, 4))
assert np.allclose(mttkrp(X=X, B=B, C=C), np.einsum("ijk,jr,kr->ir", X.to_dense(), B, C))
assert np.allclose(mttkrp(X=X, B=B, C=C, out=np.empty((4, 30)).T), mttkrp(X=X, B=B, C=C))
A = scipy.sparse.coo_array((rng.random(99), rng.integers(30, size=(2, 99))), (30, 30))
assert np.allclose(spgemm(A=A.tocsc(), B=A).to_dense(), (A @ A).toarray())
assert np.allclose(tc.asarray(B.T @ B, "symmetric").to_dense(), B.T @ B)
(bad := A.tocsr()).indices[5] = 30
try:
    spgemm(A=bad, B=A)
except tc.Error as error:
    print(error)
"""


def test_in_an_environment_without_numba_or_a_linker(exported, tmp_path):
    venv.create(tmp_path, symlinks=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    for library in (np, scipy):
        for path in Path(library.__file__).parents[1].glob(f"{library.__name__}*"):
            (packages / path.name).symlink_to(path)
    (packages / "tcompiler").mkdir()
    for path in (*(ROOT / "tcompiler").iterdir(), ROOT / "frontends", ROOT / "backends"):
        (packages / "tcompiler" / path.name).symlink_to(path)
    command = [tmp_path / "bin" / "python", "-I", "-c", _ELSEWHERE]
    command += [exported("mttkrp"), exported("spgemm")]
    done = subprocess.run(command, env={"PATH": ""}, capture_output=True, text=True, timeout=300)
    assert "entry 5 has index 30, which is out of range" in done.stdout, done.stderr


def test_an_object_file_alone_loads_without_numba_or_lark(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "bare", ignore=shutil.ignore_patterns("*.so", "*.h"))
    code = """if True:
        import sys, numpy as np, tcompiler as tc
        A = tc.sparse(([1, 0], [0, 1]), [3.0, 2.0])
        print(tc.load(sys.argv[1])(A=A, x=np.ones(2), a=2), {"numba", "lark"} & {*sys.modules})
    """
    assert run_python(code, tmp_path / "bare", PATH="") == "[4. 6.] set()"


def test_the_kept_sample_of_version_1():
    kernel, A, x = tc.load(SAMPLE), random_sparse((30, 20), 99), random_dense(20)
    assert (kernel.source, kernel.cpu) == ("y[i] = a * A[i,j] * x[j]", "x86-64-v2")
    np.testing.assert_allclose(kernel(A=A, x=x, a=0.5), 0.5 * A.to_dense() @ x)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(kernel))(A=A, x=x, a=1), A.to_dense() @ x)


def test_the_kept_sample_of_sparse_and_symmetric_results(exported):
    A, X = random_sparse((3000, 3000), 100_000), random_dense(5, 3)
    # Kernels of different releases share threads and idle memory.
    for _ in range(2):
        C, K = tc.load(f"{SAMPLE}-layouts")(A=A, X=X)
        assert not (C.to_scipy() != A.to_scipy() + A.to_scipy().T).nnz
        np.testing.assert_allclose(K.to_dense(), np.einsum("na,nb,nc", X, X, X))
        column = tc.sparse(([0], [0]), 1.0, (3000, 1))
        assert tc.load(exported("spgemm"))(A=C, B=column).values.sum() == C.to_scipy()[:, [0]].sum()


def test_a_pickle_never_becomes_another_kernel(exported, tmp_path):
    kernel = tc.load(folder := shutil.copytree(SAMPLE, tmp_path / "kernel"))
    shutil.copytree(exported("spgemm"), folder, dirs_exist_ok=True)
    assert copy.deepcopy(kernel).source == copy.copy(kernel).source == kernel.source
    with pytest.raises(tc.Error, match="another kernel than the one that was pickled"):
        pickle.loads(pickle.dumps(kernel))


def test_a_library_asks_for_no_version_of_the_system(exported):
    content = linked(exported("spgemm"), "x86-64-v3", "libkernel{}.so").read_bytes()
    assert b"GLIBC_" not in content
    assert b"libpthread.so.0" in content


def test_two_kernels_of_one_name_do_not_compile_together(exported):
    needs("gcc")

    def errors(*cases):
        headers = (f"-include{exported(case) / 'kernel.h'}" for case in cases)
        return c_programs.run("gcc", "-fsyntax-only", "-xc", *headers, os.devnull).stderr

    assert not errors("mttkrp", "mttkrp")
    assert "two kernels are named kernel" in errors("mttkrp", "spgemm")


@pytest.mark.parametrize("format", ["coo", "csr", "csc"])
def test_an_iteration_keeps_no_history(format, tmp_path_factory):
    if not (folder := tmp_path_factory.getbasetemp() / "doubling").exists():
        with mock.patch.dict(os.environ, CC="gcc 'unclosed"):
            tc.compile("C[i,j] = 2 * A[i,j]").plan(A=tc.Spec((9, 9), format="csr")).export(folder)
    kernel, A = tc.load(folder), random_sparse((9, 9), 30).to_format(format)
    want, history = 16 * A.to_dense(), []
    for _ in range(4):
        A = kernel(A=A)
        history.append(weakref.ref(copies_of(A).primary.values))
    gc.collect(0)
    assert [values() is None for values in history] == [True, True, True, False]
    np.testing.assert_array_equal(A.to_dense(), want)


@pytest.mark.parametrize("vast", ["i", "j", "k", "ijk"])
def test_extents_far_beyond_the_entries(vast, exported):
    (operands, want), kernel = expected("spgemm"), tc.load(exported("spgemm"))

    def spread(tensor, indices):
        steps = [70_000_000 if index in vast else 1 for index in indices]
        coords = [c.astype(int) * step for c, step in zip(tensor.coords, steps, strict=True)]
        return tc.sparse(coords, tensor.values, np.multiply(tensor.shape, steps))

    got = kernel(A=spread(operands["A"], "ik"), B=spread(operands["B"], "kj"))
    assert got.format == "coo"
    np.testing.assert_array_equal(got.coords, spread(want, "ij").coords)
    np.testing.assert_allclose(got.values, want.values)


@pytest.mark.parametrize(("rows", "dense"), [(20_000, True), (None, False)])
def test_only_a_root_is_made_dense_over_an_open_extent(rows, dense):
    spec = tc.Spec((rows, 20, 20_000), format="coo", nnz=5_000_000)
    lead = tc.Spec((20_000, rows, 20), format="coo", nnz=10_000_000)
    plan = tc.compile("Y[l,k] = X[l,i,j] * T[i,j,k]").plan(X=lead, T=spec)
    assert ("dense,dense" in str(plan)) == dense


def test_one_shape_with_few_entries_and_then_many(exported):
    kernel, A = tc.load(exported("spgemm")), tc.sparse(([0], [0]), 2.0)
    for entries, format in ((9, "coo"), (70_000, "csr"), (9, "coo")):
        B = tc.sparse(([0] * entries, np.arange(entries)), 3.0, (1, 1_100_000))
        assert ((C := kernel(A=A, B=B)).values.sum(), C.format) == (6 * entries, format)


def test_any_size_follows_an_index_through_the_program(tmp_path):
    words = ["build", "y[i] = 2 * x[i]; z[k] = y[k] + w[k]", "x=random", "w=random"]
    assert main([*words, "--any-size", "i", "--size", "k=9", "-o", str(tmp_path)]) == 0
    assert tc.load(tmp_path)(x=np.ones(2), w=np.ones(2)).tolist() == [3, 3]


def test_text_files_as_windows_saves_them(tmp_path):
    for path in map(
        shutil.copytree(SAMPLE, tmp_path / "kernel").joinpath, ["spmv.h", "manifest.json"]
    ):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert tc.load(path.parent).cpu == "x86-64-v2"


def test_the_best_build_is_picked(exported, monkeypatch):
    folder, (operands, want) = exported("contraction"), expected("contraction")
    best = "x86-64-v4" if "avx512vl" in Path("/proc/cpuinfo").read_text() else "x86-64-v3"
    for level, picked in (("native", best), ("x86-64-v3", "x86-64-v3")):
        monkeypatch.setenv("TCOMPILER_CPU", level)
        kernel = tc.load(folder)
        assert kernel.cpu == picked
        np.testing.assert_allclose(kernel(operands), want)
    monkeypatch.setenv("TCOMPILER_CPU", "x86-64-v2")
    with pytest.raises(tc.Error, match=r"no kernel for this CPU.*needs avx.*Linux on aarch64"):
        tc.load(folder)


def edited(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("manifest.json", edited(version=2), "version 2 of the export format, which is newer"),
        ("manifest.json", edited(extents={}), "damaged, or was edited"),
        ("manifest.json", edited(format="tcompiler mesh"), "not a kernel for a CPU"),
        ("manifest.json", lambda content: content[:99], "not JSON"),
        ("manifest.json", None, "it has no manifest.json"),
        ("spmv.o", lambda content: content[:-1], "spmv.o is damaged"),
        ("spmv.h", lambda content: content[:-9], "spmv.h is damaged"),
        ("spmv.o", None, "cannot read .*spmv.o"),
        ("libspmv.so", lambda content: content[:999] + b"?" + content[1000:], "so is damaged"),
    ],
)
def test_folders_that_are_refused(file, change, message, tmp_path):
    path = shutil.copytree(SAMPLE, tmp_path / "kernel") / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(tc.Error, match=message):
        tc.load(path.parent)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"B": np.ones((6, 4))}, ValueError, r"j has extent 7 in X\[i,j,k\] and extent 6 in B"),
        ({"B": np.ones((7, 5))}, ValueError, r"shape \(7, 5\), and .* exported for \(j, 4\)"),
        ({"B": np.ones(7)}, ValueError, "has 2 indices, and B has 1 mode,"),
        ({"B": np.ones((7, 4), "float32")}, TypeError, "float32, and .* exported for float64"),
        ({"X": np.ones((9, 7, 8))}, TypeError, "X is dense, and .* for a sparse one"),
        ({"X": tc.sparse([[0]] * 3, 1.0, (1 << 31, 7, 8))}, ValueError, "from 0 to 2147483647"),
        ({"B": FACTOR}, TypeError, "B is a Spec"),
        ({"D": 1}, TypeError, "unknown operand D"),
        ({"out": np.ones((9, 3))}, ValueError, "out for M has shape"),
    ],
)
def test_operands_that_are_refused(changes, kind, message, exported):
    with pytest.raises(kind, match=message) as caught:
        tc.load(exported("mttkrp"))(**CASES["mttkrp"][3] | changes)
    assert isinstance(caught.value, tc.Error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "a b"}, "ASCII letters"),
        ({"cpu": "arm"}, "cpu is one of"),
        ({"cpu": []}, "cpu is"),
    ],
)
def test_exports_that_are_refused(options, message, tmp_path):
    with pytest.raises(tc.Error, match=message):
        tc.compile("y[i] = x[i]").plan(x=np.ones(2)).export(tmp_path / "new", **options)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("options", [{"memory_limit": 1 << 30}, {"target": tc.MPI(processes=2)}])
def test_plans_that_need_every_extent(options):
    with pytest.raises(tc.Error, match="operand x has an extent of None"):
        tc.compile("y[i] = x[i]", **options).plan(x=tc.Spec([None]))


@pytest.mark.parametrize("shape", [(0, 3, 2), (3, 0, 2), (1, 1, 1), (3000, 200, 100)])
def test_any_size_format_and_strides(shape, exported):
    kernel, entries = tc.load(exported("mttkrp"), target=tc.CPU(3)), 300_000 * min(*shape, 1)
    coords = [np.random.default_rng(n).zipf(1.5, entries) % max(n, 1) for n in shape]
    X = tc.sparse(coords, np.ones(entries), shape)
    B, C = random_dense(4, shape[1]).T, random_dense(shape[2], 8)[::-1, ::2]
    want = mttkrp_by_entries(X, [None, B, C], 0)
    for format in ("coo", "csf(2,0,1)", "dense,compressed,compressed"):
        np.testing.assert_allclose(kernel(X=X.to_format(format), B=B, C=C), want)


def test_out_may_overlap_an_operand(exported):
    X, B, C = random_sparse((7, 7, 8), 90), random_dense(7, 4), random_dense(8, 4)
    want = mttkrp_by_entries(X, [None, B, C], 0)
    assert tc.load(exported("mttkrp"))(X=X, B=B, C=C, out=B) is B
    np.testing.assert_allclose(B, want)


def test_one_thread_runs_a_plan_without_the_cuts_of_a_heavy_slice(tmp_path):
    X, v = random_sparse((60, 300, 300), 50_000), random_dense(300)
    X = tc.sparse([X.coords[0] * (X.coords[1] % 2), *X.coords[1:]], X.values, X.shape, "csf")
    with mock.patch.object(writing, "write_driver", wraps=writing.write_driver) as write:
        tc.compile("y[i] = X[i,j,k] * v[k]", formats={"X": "csf"}).plan(X=X, v=v).export(tmp_path)
    plans = write.call_args.args[1]
    assert [len(p.steps[-1].split.loops) > 1 for p in plans if p] == [True, False]
    want = np.bincount(X.coords[0], X.values * v[X.coords[2]], 60)
    for threads in (1, 2):
        np.testing.assert_allclose(tc.load(tmp_path, target=tc.CPU(threads))(X=X, v=v), want)


def test_threads_callers_and_forks(exported):
    A = random_sparse((20_000, 20_000), 200_000)
    kernel, want = tc.load(exported("spgemm"), target=tc.CPU(3)), A.to_scipy() @ A.to_scipy()

    def is_right(_=None):
        result = kernel(A=A, B=A)
        gc.collect(0)
        return result.nnz == want.nnz and not (result.to_scipy() != want).nnz

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(is_right, range(3)))
    code = """if True:
        import os, sys, numpy as np, tcompiler as tc
        def started():
            before, n = len(os.listdir("/proc/self/task")), 400_000
            A = tc.sparse([np.arange(n)] * 2, 2.0)
            assert tc.load(sys.argv[1], target=tc.CPU(3))(A=A, B=A).values.sum() == 4 * n
            print(len(os.listdir("/proc/self/task")) - before, flush=True)
        started()
        os.wait() if os.fork() else started()
    """
    assert run_python(code, exported("spgemm"), OPENBLAS_NUM_THREADS=1).split() == ["2", "2"]


def test_a_gradient_with_numbers_and_an_index_operand(tmp_path):
    source = "e[s] = w[I[s]] * a - y[s]; loss = sum[s](e[s]^2) / size(s) + sum[s](N[s] + (b + 1))"
    kernel, vector = tc.grad(source, wrt=["w", "a"]), tc.Spec([None])
    specs = {"w": vector, "y": vector, "I": tc.Spec([None], "int32"), "N": tc.Spec([None], "int8")}
    kernel.plan(specs, a=1.0, b=1).export(tmp_path)
    w, y, at = random_dense(4), random_dense(6), np.array([0, 3, 3, 1, 0, 0], "int32")
    operands = {"w": w, "y": y, "I": at, "N": np.ones(6, "int8"), "a": 3, "b": 4}
    loss, dw, da = results = tc.load(tmp_path)(operands)
    e = 3 * w[at] - y
    assert results.names == ("loss", "dw", "da")
    np.testing.assert_allclose([loss, da], [np.mean(e**2) + 36, 2 * np.mean(e * w[at])])
    np.testing.assert_allclose(dw, np.bincount(at, e, 4))
    with pytest.raises(tc.Error, match=r"I\[s\] holds -3, .* mode 0 of w has extent 4"):
        tc.load(tmp_path)(operands | {"I": -at})
    with pytest.raises(tc.Error, match=r"b \+ 1 does not fit in int8"):
        tc.load(tmp_path)(operands | {"b": 127})


def test_a_symmetric_result_from_the_command(tmp_path, capsys):
    source = "K[a,b,c] = X[n,a] * X[n,b] * X[n,c] / size(n)  # */ \\"
    words = ["build", source, "X=random", "--format", "K=symmetric", "--any-size", "n,a"]
    assert main([*words, "-o", str(tmp_path), "--name", "skew"]) == 0
    assert {*os.listdir(tmp_path)} >= {"manifest.json", "skew.h", "skew.o"}
    for shape in ((300, 21), (1, 1), (5, 0)):
        result = tc.load(tmp_path)(X=(X := random_dense(*shape)))
        assert isinstance(result, tc.SymmetricTensor)
        np.testing.assert_allclose(result.to_dense(), np.einsum("na,nb,nc", X, X, X) / len(X))
    assert main([*words[:-1], "z", "-o", str(tmp_path)]) == 2
    assert "--any-size names z" in capsys.readouterr().err
    needs("gcc")
    subprocess.run(["gcc", "-Wall", "-Werror", "-fsyntax-only", tmp_path / "skew.h"], check=True)


def test_padding_of_blocks_stays_absent(tmp_path):
    kernel = tc.compile("Y[i,r] = A[i,j] * B[j,r]", formats={"A": "bsr(4,4)"})
    plan = kernel.plan(A=tc.Spec((None, None), format="bsr(4,4)"), B=FACTOR)
    assert "padding stays absent" in str(plan)
    plan.export(tmp_path)
    A, B = random_sparse((10, 13), 30), random_dense(13, 4)
    for B[2, 1] in (1, np.inf):
        want = tc.reference(kernel.source, A=A, B=B)
        np.testing.assert_allclose(tc.load(tmp_path)(A=A, B=B), want)


def test_one_tensor_under_two_names(tmp_path):
    X, source = random_dense(50, 12), "S[a,b] = X[n,a] * Y[n,b]"
    tc.compile(source, formats={"S": "symmetric"}).plan(X=X, Y=X).export(tmp_path)
    np.testing.assert_allclose(tc.load(tmp_path)(X=(Z := X + 1), Y=Z).to_dense(), Z.T @ Z)
    with pytest.raises(tc.Error, match="Y must be the same tensor as X"):
        tc.load(tmp_path)(X=X, Y=X.copy())


def test_a_plan_in_slices(tmp_path):
    A = random_sparse((2000, 2000), 30_000)
    kernel = tc.compile("C[i,j] = A[i,k] * A[k,j]; t = sum[i,j](C[i,j]^2)", memory_limit=1 << 20)
    plan = kernel.plan(A=A)
    assert "slices" in str(plan)
    plan.export(tmp_path)
    assert tc.load(tmp_path)(A=A) == ((A.to_scipy() @ A.to_scipy()).data ** 2).sum()


def test_an_open_plan_explains_itself_and_does_not_run():
    kernel, specs = tc.compile(MTTKRP), CASES["mttkrp"][1]
    plan = kernel.plan(specs)
    assert "any size once exported. The costs are for i = " in " ".join(str(plan).split())
    assert json.dumps(plan.to_dict())
    with pytest.raises(tc.Error, match=r"serves for plan\(\) only"):
        kernel(specs)


@pytest.mark.parametrize("owned", [0, 1])
def test_the_largest_extent_is_cut_without_overflowing_a_word(owned):
    cutter, extent = cuts.Cutter(Split(7, (Loop(("i",)),), owned=owned)), np.int64(2**63 - 1)
    with np.errstate(over="raise"):
        cuts.cut_coordinates(cutter, extent, 1)
    lows, highs = zip(*(task.ranges[0] for task in cutter.tasks), strict=True)
    assert (*lows, extent) == (0, *highs)
    assert 7 <= len(lows) <= cuts.most_tasks(7)


def test_coordinates_may_fill_a_word(tmp_path):
    a, b = (tc.sparse([[5, last]], 1.0, (2**63 - 1,)) for last in (2**62 + 1, 2**63 - 2))
    tc.compile("c[i] = a[i] + b[i]").plan(a=a, b=b).export(tmp_path / "sum")
    c = tc.load(tmp_path / "sum")(a=a, b=b)
    assert (c.coords[0].tolist(), c.values.tolist()) == ([5, 2**62 + 1, 2**63 - 2], [2, 1, 1])
