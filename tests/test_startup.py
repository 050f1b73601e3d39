"""What a new process imports, which is most of the time to its first result."""

import ctypes
import json
import platform
import sys
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from support import MTTKRP, random_dense, random_sparse, run_python

import tcompiler as tc
from tcompiler.backends.cpu.compile import translate
from tcompiler.native import elf, functions, host, objects
from tcompiler.native.host import processor
from tcompiler.planner import search

ON_X86_LINUX = (sys.platform, platform.machine()) == ("linux", "x86_64")
LIST_MODULES = "\nimport sys; print(*sys.modules)"
FIRST_RESULT = f"""
import numpy as np, tcompiler as tc
X = tc.sparse(([1, 0, 1], [0, 1, 1], [1, 1, 0]), [1.0, 2.0, 3.0])
assert tc.evaluate({MTTKRP!r}, X=X, B=np.ones((2, 1)), C=np.ones((2, 1))).tolist() == [[2], [4]]
"""


def imported_by(code, **environment):
    return set(run_python(code + LIST_MODULES, **environment).splitlines()[-1].split())


def among(modules, *unwanted):
    return {m for m in modules if f"{m}.".startswith(tuple(f"{name}." for name in unwanted))}


@pytest.mark.parametrize("command", [None, ["--help"], ["run", "--help"], ["cache"]], ids=str)
def test_the_package_and_its_help_import_nothing_heavy(command):
    code = f"""
import contextlib
from tcompiler.cli import main
with contextlib.suppress(SystemExit):
    main({command})
"""
    modules = imported_by(code if command else "import tcompiler")
    assert "tcompiler" in modules
    assert not among(modules, "numpy", "lark", "llvmlite", "tcompiler.kernel")


def test_a_first_result_from_an_empty_cache_and_from_a_filled_one(tmp_path):
    cold = imported_by(FIRST_RESULT, TCOMPILER_CACHE_DIR=tmp_path)
    assert "numba" in cold
    assert not among(cold, "scipy.linalg", "numba.np.linalg", "numba.np.arraymath")

    no_tables = "import lark; del lark.parsers.lalr_analysis.LALR_Analyzer.compute_lalr"
    cached = imported_by(no_tables + FIRST_RESULT, TCOMPILER_CACHE_DIR=tmp_path)
    assert "tcompiler.planner.search" in cached
    assert "llvmlite" not in cached or not ON_X86_LINUX
    assert not among(cached, "numba", "scipy", "numpy.ma", "opt_einsum", "fractions", "json")
    ours = ("algorithms", "io", "backends.mpi", "backends.wse", "planner.ranks", "planner.explain")
    assert not among(cached, *(f"tcompiler.{name}" for name in ours))


LEAN_COMPILER = """
import json, sys
from tcompiler.backends.cpu.compile import translate
from tcompiler.native import objects
from tcompiler.native.host import processor

for source in json.loads(sys.argv[1]):
    print(objects.emit(translate(source, "f"), "f", processor()).hex())
    print("numba.np.arraymath" in sys.modules)

import numba, numpy as np
assert numba.njit(lambda x: np.sinc(x))(0.0) == 1
"""


def test_code_is_the_same_however_much_of_numba_is_loaded():
    """The last program needs the rest, and so does the user's own function after it."""
    A, x = random_sparse((4, 4), 8), random_dense(4)
    programs = [
        ("y[i] = sum[j](abs(A[i,j]) / exp(x[j]))", {"A": A, "x": x.astype(np.float32)}),
        ("y[i] = A[i,j] * A[j,i]", {"A": A}),
        ("y = sum[i](where(n[i] > 1, -n[i], n[i] * n[i]))", {"n": np.arange(3, dtype=np.int8)}),
        ("y = sum[i](x[i]^x[i])", {"x": x}),
    ]
    sources = [tc.compile(text).plan(operands).source for text, operands in programs]
    sources = [source.rpartition("# Step")[2].partition("\n")[2] for source in sources]
    lines = run_python(LEAN_COMPILER, json.dumps(sources)).split()
    assert lines[1::2] == ["False", "False", "False", "True"]
    translate(sources[-1], "f")
    assert lines[::2] == [objects.emit(translate(s, "f"), "f", processor()).hex() for s in sources]


@pytest.mark.skipif(not ON_X86_LINUX, reason="LLVM links all code here")
@pytest.mark.parametrize(
    ("outside", "body", "expected", "without_llvm"),
    [
        ("", "%y = fmul double %x, 1.25", 10, True),
        ("declare double @cbrt(double)", "%y = call double @cbrt(double %x)", 2, True),
        (
            "define double @g(double %x) noinline { %y = fadd double %x, 0.5 ret double %y }",
            "%y = call double @g(double %x)",
            8.5,
            True,
        ),
        (
            "@kept = global double 3.0",
            "%y = load volatile double, ptr @kept store volatile double %x, ptr @kept",
            3,
            False,
        ),
        (
            "@far = constant double 7.0, align 8192",
            "%at = load volatile double, ptr @far %y = fadd double %x, %at",
            15,
            False,
        ),
    ],
    ids=["constant", "C library", "own function", "variable", "aligned past a page"],
)
def test_mapping_object_code(outside, body, expected, without_llvm):
    text = f"""{outside}
    define void @SYMBOL(ptr %p) {{
        %x = load double, ptr %p {body} store double %y, ptr %p ret void
    }}
    """
    code = objects.emit(llvm.parse_assembly(text), "SYMBOL", processor())
    assert bool(elf.mapped(code, "SYMBOL")) == without_llvm
    assert elf.mapped(code, "another") is None
    functions.assembled(text).call(ctypes.addressof(value := ctypes.c_double(8)))
    assert value.value == expected


@pytest.mark.skipif(not ON_X86_LINUX, reason="the kept export is for x86 Linux")
def test_a_system_that_forbids_executable_memory(tmp_path):
    """As systemd's MemoryDenyWriteExecute does. The first kernel is cached, and the second not."""
    code = """if True:
        import ctypes, sys, numpy as np, tcompiler as tc
        PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
        if ctypes.CDLL(None).prctl(PR_SET_MDWE, REFUSE_EXEC_GAIN, 0, 0, 0):
            sys.exit()
        for source in ("y[i] = 2 * x[i]", "y[i] = x[i] * x[i]"):
            try:
                tc.evaluate(source, x=np.ones(1))
            except tc.Error as error:
                print(isinstance(error, PermissionError) and "tcompiler.load" in str(error))
        print(tc.load(sys.argv[1])(A=tc.sparse(([0], [0]), [2.0]), x=np.ones(1), a=3))
    """
    run_python(
        "import numpy as np, tcompiler as tc; tc.evaluate('y[i] = 2 * x[i]', x=np.ones(1))",
        TCOMPILER_CACHE_DIR=tmp_path,
    )
    sample = Path(__file__).with_name("samples") / "kernel-1"
    if not (printed := run_python(code, sample, TCOMPILER_CACHE_DIR=tmp_path)):
        pytest.skip("this needs Linux 6.3")
    assert printed.split() == ["True", "True", "[6.]"]


@pytest.mark.skipif(not ON_X86_LINUX, reason="LLVM is asked each time here")
def test_a_shared_cache_keeps_processors_apart(monkeypatch):
    own = host._fingerprint()
    assert own == host._fingerprint() is not None
    features = np._core._multiarray_umath.__cpu_features__
    monkeypatch.setitem(features, "AVX2", not features["AVX2"])
    assert host._fingerprint() != own


def test_a_program_searches_each_nest_once_and_gets_the_same_plan(monkeypatch):
    source = "M[i,j] = G[p,q] * A[i,p] * B[j,q]; loss = sum[i,j]((X[i,j] - M[i,j])^2)"
    shapes = {"G": (16, 16), "A": (900, 16), "B": (700, 16), "X": (900, 700)}
    operands, runs = {name: tc.Spec(shape) for name, shape in shapes.items()}, []
    run = search._Search.run
    monkeypatch.setattr(search._Search, "run", lambda self: runs.append(self) or run(self))

    def planned():
        runs.clear()
        return str(tc.grad(source, ["A", "B"]).plan(operands)), len(runs)

    plan, searches = planned()
    monkeypatch.setattr(search, "_searched", lambda *args, **kw: search._Search(*args, **kw).run())
    monkeypatch.setattr(search, "_NEAR_FLOOR", 0)
    thorough, all_searches = planned()
    assert plan == thorough
    assert searches < all_searches


SPARSE, FACTOR = tc.Spec((500, 500), format="csr", nnz=9000), tc.Spec((500, 16))


@pytest.mark.parametrize(
    ("kernel", "operands"),
    [
        (
            tc.grad("l = sum[i,j]((X[i,j] * sum[r](A[i,r] * B[j,r]))^2)", ["A", "B"]),
            {"X": SPARSE, "A": FACTOR, "B": FACTOR},
        ),
        (
            tc.compile("C[i,j] = A[i,k] * A[k,j]; t = sum[i,j](C[i,j]^2)", memory_limit=1 << 19),
            {"A": SPARSE},
        ),
        (
            tc.compile("Y[i,r] = A[i,j] * A[j,k] * B[k,r]; Z[i,r] = A[j,i] * A[j,k] * B[k,r]"),
            {"A": SPARSE, "B": FACTOR},
        ),
    ],
    ids=["gradient", "memory limit", "copies"],
)
def test_a_kept_search_is_what_a_new_one_would_find(kernel, operands, monkeypatch):
    searched, pairs = search._searched, []

    def both(problem, may_pack):
        is_kept = (problem.identity(), may_pack) in problem.setting.searched
        found = searched(problem, may_pack)
        if is_kept:
            pair = found.best, search._Search(problem, may_pack).run().best
            pairs.append([(repr(p.draft.nest), p.draft.formats, p.packs, p.total) for p in pair])
        return found

    monkeypatch.setattr(search, "_searched", both)
    kernel.plan(operands)
    assert pairs
    assert all(kept == new for kept, new in pairs)


def test_garbage_collection_is_left_as_it_was():
    code = """
import gc, os, tcompiler as tc
from tcompiler.collecting import without_collecting
with without_collecting():
    assert not gc.isenabled()
    if not os.fork():
        os._exit(gc.isenabled())
assert os.waitstatus_to_exitcode(os.wait()[1]) == gc.isenabled() == True
gc.disable()
tc.Error
assert not gc.isenabled()
"""
    run_python(code)
