"""Balance over threads, concurrent callers and `fork`."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MTTKRP, mttkrp_by_entries, random_dense, random_sparse, run_python

import tcompiler as tc
from tcompiler.planner.cuts import balanced_tasks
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
    for task in balanced_tasks(split, layout, layout.tile_starts):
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


def test_fork_again_and_again_while_another_thread_plans():
    code = """
import os, signal, threading, warnings, numpy as np, tcompiler as tc
warnings.simplefilter("ignore")

def work():
    X = tc.sparse(np.random.default_rng().integers(30, size=(2, 3000)), 1.0, (30, 30))
    return tc.compile("y[i] = X[i,j] * x[j]", reproducible=True)(X=X, x=np.ones(30)).sum()

work()
threading.Thread(target=lambda: all(iter(work, 0)), daemon=True).start()
for _ in range(40):
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(int(work() != 3000))
    assert os.waitpid(child, 0)[1] == 0
"""
    run_python(code)


def test_helpers_start_and_do_not_hold_up_the_exit():
    code = """
import threading, numpy as np, tcompiler as tc
x = np.ones(4_000_000)
print(tc.compile("s = x[i] * x[i]", target=tc.CPU(3))(x=x), threading.active_count())
"""
    assert run_python(code) == "4000000.0 3"
