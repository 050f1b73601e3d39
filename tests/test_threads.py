"""Balance over threads, concurrent callers, `fork` and Ctrl-C."""

import ast
import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import MTTKRP, mttkrp_by_entries, random_dense, random_sparse, run_python

import tcompiler as tc
from tcompiler.forking import no_fork
from tcompiler.native import blas, pool
from tcompiler.native.functions import assembled
from tcompiler.native.memory import address
from tcompiler.planner.cuts import Cutter, cut_coordinates, cut_entries
from tcompiler.planner.loop import Loop, Split
from tcompiler.storage.tensor import copies_of


def lopsided():
    """Slice 50 holds half of the entries."""
    X = random_sparse((100, 900, 900), 200_000)
    rows = np.where(np.arange(X.nnz) % 2, X.coords[0], 50)
    return tc.sparse([rows, *X.coords[1:]], X.values, X.shape)


@pytest.mark.parametrize("threads", [2, 3, 8])
@pytest.mark.parametrize("format", ["csf", "dense,compressed,singleton"])
def test_a_slice_with_half_the_entries_is_shared(threads, format):
    X = lopsided().to_format(format)
    factors = [random_dense(extent, 32) for extent in X.shape]
    kernel = tc.compile(MTTKRP, target=tc.CPU(threads), formats={"X": format})
    operands = {"X": X, "B": factors[1], "C": factors[2]}
    split, layout = kernel.plan(operands)._plan.steps[-1].split, copies_of(X).primary
    assert split.threads == threads
    loads, depth = [0] * threads, len(split.loops) - 1
    cut_entries(cutter := Cutter(split, layout), *layout.tile_starts, len(layout.levels) - 1)
    for task in cutter.tasks:
        first, last = layout.descend(np.array(task.ranges[-1]), depth, len(layout.levels) - 1)
        loads[loads.index(min(loads))] += last - first
    assert sum(loads) == X.nnz
    assert max(loads) < 1.06 * X.nnz / threads
    results = [kernel(operands) for _ in range(6)]
    np.testing.assert_allclose(results[0], mttkrp_by_entries(X, factors, 0))
    assert len({result.tobytes() for result in results[1:]}) == 1


def all_modes_are_right(X, rank):
    factors = [random_dense(extent, rank) for extent in X.shape]
    for mode in range(X.ndim):
        expected = mttkrp_by_entries(X, factors, mode)
        for _ in range(10):
            np.testing.assert_allclose(tc.mttkrp(X, factors, mode, target=tc.CPU(3)), expected)
    return True


def test_many_callers_share_one_tensor_and_its_kernels():
    X = random_sparse((300, 400, 5000), 60_000)
    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(all_modes_are_right, [X] * 6, [8, 8, 8, 5, 5, 12]))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_other_threads_compile_and_run():
    X = random_sparse((300, 400, 500), 40_000)
    assert all_modes_are_right(X, 8)
    with ThreadPoolExecutor(2) as callers:
        busy = [callers.submit(all_modes_are_right, X, rank) for rank in (8, 23)]
        with multiprocessing.get_context("fork").Pool(2) as children:
            assert all(children.starmap_async(all_modes_are_right, [(X, 8), (X, 9)]).get(200))
        assert all(future.result() for future in busy)


FORKING = """
import faulthandler, os, signal, sys, threading, time, warnings
warnings.simplefilter("ignore")
faulthandler.dump_traceback_later(120, exit=True)

def fail(failure):
    print(repr(failure.exc_value), file=sys.stderr, flush=True)
    os._exit(1)

threading.excepthook = sys.unraisablehook = fail

def start(work):
    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread

def in_a_child(check):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(int(not check()))
    assert os.waitpid(child, 0)[1] == 0

# Registered after ours, so it tells a thread that a fork is about to wait for it.
import tcompiler as tc
from tcompiler.forking import no_fork
inside, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)

def until_a_fork_waits():
    inside.set()
    forking.wait()
    time.sleep(0.02)
"""


def test_fork_again_and_again_while_another_thread_plans():
    code = """
import numpy as np

def work():
    X = tc.sparse(np.random.default_rng().integers(30, size=(2, 3000)), 1.0, (30, 30))
    return tc.compile("y[i] = X[i,j] * x[j]", reproducible=True)(X=X, x=np.ones(30)).sum() == 3000

work()
thread = start(lambda: all(iter(work, None)))
for _ in range(40):
    in_a_child(work)
assert thread.is_alive()
"""
    run_python(FORKING + code)


def test_a_compilation_that_a_fork_waits_for_may_take_the_locks_of_other_hooks(tmp_path):
    code = """
from tcompiler.native import functions
import concurrent.futures.thread, logging
from tcompiler.ir.limits import stack_room

def translate(symbol):
    import llvmlite.binding as llvm
    until_a_fork_waits()
    with stack_room(), concurrent.futures.ThreadPoolExecutor(1) as other:
        other.submit(logging.getLogger, "new").result()
    return llvm.parse_assembly(f"define void @{symbol}(ptr %frame) {{ ret void }}")

thread = start(lambda: functions.obtain("nothing", translate))
inside.wait()
in_a_child(lambda: functions.obtain("nothing", None))
thread.join()
"""
    run_python(FORKING + code, TCOMPILER_CACHE_DIR=tmp_path)


def test_a_fork_waits_for_an_import_that_waits_for_another(tmp_path):
    """The inner module's thread holds its import lock, and the fork is keeping that thread out."""
    (tmp_path / "inner.py").write_text(
        "from __main__ import *\nbegun.set()\nuntil_a_fork_waits()\nwith no_fork(): done = True"
    )
    code = """
def outer():
    with no_fork():
        entered.set()
        import inner

begun, entered = threading.Event(), threading.Event()
start(lambda: __import__("inner"))
begun.wait()
start(outer)
entered.wait()
in_a_child(lambda: __import__("inner").done)
"""
    run_python(FORKING + code, PYTHONPATH=tmp_path)


def test_a_fork_cannot_split_any_import_of_a_first_call(tmp_path):
    code = """
import os, sys, numpy as np, tcompiler as tc
from tcompiler.forking import no_fork

class Watch:
    def find_spec(name, *_):
        if not no_fork()._is_owned():
            print(name)

os.chdir(sys.argv[1])
sys.meta_path.insert(0, Watch)
X, letters = tc.sparse(([1, 0, 1], [0, 1, 1]), [1.0, 2.0, 3.0]), "abcdefghijklm"
for name in ("x.tns.gz", "x.mtx", "x.npz", "x.csv"):
    tc.write(name, X)
    tc.read(name)
tc.read("utf-16.csv"), tc.read("utf-8-sig.csv"), tc.read("cp1250.csv", encoding="cp1250")
tc.evaluate("y[i] = X[i,j] * x[j]", X=X, x=[1.0, 2.0])
chain = " * ".join(f"M[{a},{b}]" for a, b in zip(letters, letters[1:]))
str(tc.compile(f"R[a,m] = {chain}").plan(M=np.ones((9, 9))))
assert "opt_einsum" in sys.modules
"""
    for encoding in ("utf-16", "utf-8-sig", "cp1250"):
        (tmp_path / f"{encoding}.csv").write_text("a,b,value\nx,y,2\n", encoding)
    assert run_python(code, tmp_path) == ""


def late_imports(node, late=False):
    """The imports within functions that are not within `with no_fork()`."""
    if isinstance(node, ast.With) and "no_fork()" in map(ast.unparse, node.items):
        return
    if isinstance(node, ast.FunctionDef):
        # These two run within `obtain`.
        late = node.name not in ("translate", "_with_compiled_callees")
    if late and isinstance(node, ast.Import | ast.ImportFrom):
        yield ast.unparse(node)
    for child in ast.iter_child_nodes(node):
        yield from late_imports(child, late)


def test_every_import_that_is_put_off_makes_a_fork_wait():
    root = Path(__file__).parents[1]
    files = [
        f for top in ("tcompiler", "backends", "frontends") for f in (root / top).rglob("*.py")
    ]
    texts = {
        file: file.read_text("utf-8")
        for file in files
        if "cli" not in file.parts[len(root.parts) :]
    }
    assert [(f, line) for f in texts for line in late_imports(ast.parse(texts[f]))] == []


def interrupted_everywhere(call):
    """Raise at each point in turn where Python could run a signal's handler, or near it."""
    for point in itertools.count():
        events = itertools.count()

        def strike(frame, event, _, point=point, events=events):
            if event != "c_call" and "native" in frame.f_code.co_filename and next(events) == point:
                raise KeyboardInterrupt

        try:
            sys.setprofile(strike)
            call()
        except KeyboardInterrupt:
            yield
        else:
            assert point > 5
            return
        finally:
            sys.setprofile(None)


@pytest.mark.xfail(
    sys.version_info >= (3, 14), reason="a signal can strike between `__enter__` and the block"
)
def test_ctrl_c_gives_blas_its_threads_back_and_lets_a_fork_through():
    limits = [4]
    # In Python, so that the profiler sees them. It is told of the files under `native` alone.
    controls = eval(
        compile("lambda: limits[-1], lambda n: limits.append(n)", "native", "eval"), locals()
    )
    library = blas.Library({}, *controls)
    for _ in interrupted_everywhere(lambda: library.serially(controls[0])):
        assert (limits[-1], library._callers) == (4, set())
        assert not no_fork()._is_owned()
    assert library.serially(library.serially, controls[0]) == 1
    assert limits[-1] == 4


# Counts the tasks that each thread ran. The frame holds the thread's number, and the counts.
TALLY = """
define void @SYMBOL(ptr %frame) nounwind {
  %words = load { i64, i64, ptr }, ptr %frame
  %number = extractvalue { i64, i64, ptr } %words, 1
  %counts = extractvalue { i64, i64, ptr } %words, 2
  %count = getelementptr i64, ptr %counts, i64 %number
  %before = atomicrmw add ptr %count, i64 1 monotonic
  ret void
}
"""


def tally(threads, tasks=8):
    counts = np.zeros(8, np.int64)
    pool.run(assembled(TALLY), np.array([[0, 0, address(counts)]] * tasks), threads, 1)
    return counts


@pytest.fixture
def own_pool(monkeypatch):
    monkeypatch.setattr(pool, "_pool", pool.Pool())


def test_ctrl_c_leaves_the_pool_free(own_pool):
    tally(3)
    for _ in interrupted_everywhere(lambda: tally(3)):
        offer, unfinished, *_, taken = pool.current().board
        assert (offer & 0xFFFFFFFF, unfinished, taken) == (0, 0, 0)
        assert tally(3).sum() == 8


def test_of_two_helpers_started_under_one_number_the_later_ends(own_pool):
    pool.current().wake(1)
    before = {*threading.enumerate()}
    bell = pool.current()._start(1)
    (second,) = {*threading.enumerate()} - before
    bell.release()
    second.join(60)
    assert not second.is_alive()


def test_a_slow_helper_takes_no_task_of_a_later_job_for_fewer_threads(own_pool, monkeypatch):
    # Helpers sleep between looking and claiming, the higher numbers for longer.
    claim = "  %exchange = cmpxchg"
    nap = """
  %long = trunc i64 %number to i32
  %nap = mul i32 %long, 150
  %woken = call i32 @usleep(i32 %nap)
"""
    assert claim in pool.serving_code()
    slow = assembled(pool.serving_code().replace(claim, nap + claim) + "declare i32 @usleep(i32)")
    monkeypatch.setattr(pool, "_serve", lambda: slow)
    for threads in [4, 2] * 300:
        counts = tally(threads, tasks=4)
        assert counts[:threads].sum() == counts.sum() == 4


def test_helpers_start_and_do_not_hold_up_the_exit():
    code = """
import threading, numpy as np, tcompiler as tc
x = np.ones(4_000_000)
print(tc.compile("s = x[i] * x[i]", target=tc.CPU(3))(x=x), threading.active_count())
"""
    assert run_python(code) == "4000000.0 3"


def test_the_most_cells_of_a_merge_are_cut_without_overflowing_a_word():
    cells, cutter = 2**62 - 1, Cutter(Split(5, (Loop(("i", "j")),)))
    with np.errstate(over="raise"):
        cut_coordinates(cutter, np.int64(cells), 1)
    fifths = [(cells * part // 5, cells * (part + 1) // 5) for part in range(5)]
    assert [task.ranges[0] for task in cutter.tasks] == fifths
