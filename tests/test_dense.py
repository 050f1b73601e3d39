"""Dense contractions at sizes where they are mapped to BLAS or to register tiles."""

import contextlib
import itertools
import math
import re
import threading
import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import threadpoolctl
from checked_bounds import checked_bounds
from strategies import laid_out
from support import assert_matches_reference, random_dense, random_sparse, run_python

import tcompiler as tc
from tcompiler.kernel import on_cpu
from tcompiler.native import blas, script
from tcompiler.native.host import processor
from tcompiler.planner.dense import choice, tiles

# Of Shi, Niranjan, Anandkumar and Cecka, in column-major order.
SINGLE_INDEX = [
    (a, "".join(b))
    for a in ("mk", "km", "nk", "kn", "pk", "kp")
    for b in itertools.permutations(sorted(set("mnpk") - set(a) | {"k"}))
]


def mappings(plan):
    return [step.get("mapping", step["kind"]) for step in plan.to_dict()["steps"]]


def only(kind, copies=False, wanted=lambda method: True):
    """Leave the planner one kind of mapping, whatever a plain nest would cost."""
    candidates = choice.candidates

    def chosen(problem):
        found = (c for c in candidates(problem) if type(c.product.method).__name__ == kind)
        return [c for c in found if bool(c.copies) == copies and wanted(c.product.method)]

    return mock.patch.multiple(choice, candidates=chosen, _total=lambda c: c.nanoseconds * 1e-15)


@contextlib.contextmanager
def small_caches(wanted=lambda tiles: True):
    """Tiles, planned for a machine on which a small tensor is as awkward as a large one."""
    machine = replace(processor(), cache_bytes=(2048, 16384, 65536))
    with (
        mock.patch.object(on_cpu, "processor", return_value=machine),
        mock.patch.multiple(tiles, _REFINED=1000, _NEAR_BEST=1000),
        only("Tiles", wanted=wanted),
    ):
        yield


@pytest.mark.parametrize("n", [32, 128])
def test_no_single_index_case_copies_an_operand(n):
    assert len(SINGLE_INDEX) == 36
    for a, b in SINGLE_INDEX:
        # The paper's arrays are column-major.
        source = f"C[p,n,m] = A[{','.join(a[::-1])}] * B[{','.join(b[::-1])}]"
        plan = tc.compile(source).plan(A=tc.Spec((n, n)), B=tc.Spec((n, n, n)))
        (mapping,) = mappings(plan)
        assert mapping in ("register tiles", "flattened GEMM", "strided-batched GEMM")
        assert n < 128 or plan.temporary_bytes < 8 * n**3 / 4


def single_index_case(a, b):
    extents = {"m": 37, "n": 29, "p": 26, "k": 41}
    A, B = (np.asfortranarray(random_dense(*map(extents.get, labels))) for labels in (a, b))
    kernel = tc.compile(f"C[p,n,m] = A[{','.join(a)}] * B[{','.join(b)}]")
    return kernel, {"A": A, "B": B}, np.einsum(f"{a},{b}->pnm", A, B)


@pytest.mark.parametrize(("a", "b"), SINGLE_INDEX[::13])
def test_single_index_cases(a, b):
    kernel, operands, expected = single_index_case(a, b)
    np.testing.assert_allclose(kernel(operands), expected)


def test_blas_takes_all_but_the_eight_exceptional_cases():
    taken = 0
    with only("Blas"):
        for kernel, operands, expected in itertools.starmap(single_index_case, SINGLE_INDEX):
            if "GEMM" in mappings(kernel.plan(operands))[0]:
                np.testing.assert_allclose(kernel(operands), expected)
                taken += 1
    assert taken == 28


@pytest.mark.parametrize(
    "source",
    [
        "C[i,j] = A[i,k] * B[k,j]",
        "C[i,j] = A[i,k] * A[j,k]",
        "C[i,j] = A[i,0] + B[1,j]",
        "C[i,i] = A[i,0]",
        "C[i,j] = S[i,k] * B[k,j]",
    ],
)
def test_out_is_written_as_it_lies(source):
    A, B, S = random_dense(600, 8), random_dense(8, 600), random_sparse((600, 8), 500)
    operands = {name: x for name, x in {"A": A, "B": B, "S": S}.items() if f"{name}[" in source}
    kernel = tc.compile(source, formats={"C": "dense"}, target=tc.CPU(2))
    for view in (lambda room: room[:600].T[:600], lambda room: room[1:601, 3:603]):
        out = view(room := np.full((602, 610), 7.0))
        view(expected := room.copy())[...] = tc.reference(source, operands)
        for _ in range(2):
            kernel(operands, out=out)
        tracemalloc.start()
        assert kernel(operands, out=out) is out
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_allclose(room, expected)
        assert peak < out.nbytes * 0.6
        assert kernel.plan(operands, out=out)._plan.tensors["C"].strides != (600, 1)


def test_a_strided_out_is_not_charged_for_its_gaps():
    x = np.ones(400)
    out = np.zeros((400, 4000))[:, :400]
    plan = tc.compile("C[i,j] = x[i] + x[j] / 2").plan(x=x, out=out)._plan
    assert plan.tensors["C"].strides == (4000, 1)
    assert plan.steps[-1].cost.result_bytes == out.nbytes


@pytest.mark.parametrize(
    ("source", "joins"),
    [
        ("C[i,j,k] = A[i,j,k] * B[i,j,k]", True),
        ("C[i] = sum[j,k](A[i,j,k] * B[i,j,k])", True),
        ("C[i,j,k] = A[i,j,k] - max[l,m](B[i,l,m])", True),
        ("C[i,j,k] = A[i,j,k] * B[0,0,k]", False),
        ("C[j,i] = sum[k](A[i,j,k] * B[i,j,k])", False),
    ],
)
def test_a_short_last_mode_runs_on_into_the_next(source, joins):
    operands = {"A": random_dense(300, 7, 3), "B": random_dense(300, 7, 3, seed=1)}
    assert_matches_reference(source, operands, target=tc.CPU(2))
    assert ("run as one" in str(tc.compile(source).plan(operands))) == joins


def test_no_small_task_reads_a_large_operand_again():
    kernel = tc.compile("C[j,i] = A[d,i,c] * B[j,c,d]", target=tc.CPU(2))
    plan = kernel.plan(A=tc.Spec((180, 176, 176)), B=tc.Spec((176, 176, 180)))
    split = plan._plan.steps[-1].split
    assert split.threads == 2
    assert split.even or not split.owned


def test_only_a_written_reciprocal_is_packed():
    A, B = random_dense(60, 50), random_dense(50, 70) + 9
    assert mappings(tc.compile("C[i,j] = A[i,k] / B[k,j]").plan(A=A, B=B)) == ["nest"]
    kernel = tc.compile("C[i,j] = A[i,k] * (1 / B[k,j])")
    assert mappings(kernel.plan(A=A, B=B)) == ["register tiles"]
    np.testing.assert_allclose(kernel(A=A, B=B), A @ (1 / B))


def test_an_out_that_overlaps_itself_is_refused():
    out = np.lib.stride_tricks.as_strided(np.zeros(9), (5, 5), (8, 8))
    with pytest.raises(tc.Error, match="overlaps itself"):
        tc.compile("C[i,j] = x[i] * x[j]")(x=np.ones(5), out=out)


def test_short_runs_of_columns_and_a_streamed_result():
    A, B = random_dense(9, 19), random_dense(96, 9, 23)
    expected = np.einsum("kn,mkp->pnm", A, B)
    with small_caches(lambda tiles: tiles.columns.run and tiles.streams and tiles.ahead):
        kernel = tc.compile("C[p,n,m] = A[k,n] * B[m,k,p]", target=tc.CPU(3))
        assert "past the caches" in str(kernel.plan(A=A, B=B))
        np.testing.assert_allclose(kernel(A=A, B=B), expected)
        # An array that starts anywhere in a cache line.
        for start in range(8):
            room = np.zeros(expected.size + 8)
            kernel(A=A, B=B, out=room[start:][: expected.size].reshape(expected.shape))
            np.testing.assert_allclose(room, np.pad(expected.ravel(), (start, 8 - start)))


def test_a_factor_in_place_is_asked_for_ahead():
    X, A, B = random_dense(13, 31, 23), random_dense(13, 5), random_dense(31, 5)
    with small_caches(lambda tiles: not tiles.left and tiles.ahead), checked_bounds():
        kernel = tc.compile("M[k,r] = X[i,j,k] * A[i,r] * B[j,r]", target=tc.CPU(3))
        assert "wishes" in kernel.plan(X=X, A=A, B=B).source
        np.testing.assert_allclose(kernel(X=X, A=A, B=B), np.einsum("ijk,ir,jr->kr", X, A, B))


def test_short_runs_of_the_depth_and_both_factors_packed():
    A, B = random_dense(21, 43, 24), random_dense(50, 24, 21)
    with small_caches(lambda tiles: tiles.depth.run and tiles.left and tiles.ahead):
        kernel = tc.compile("C[i,j] = A[d,i,c] * B[j,c,d]", target=tc.CPU(3))
        assert "at a time" in str(kernel.plan(A=A, B=B))
        np.testing.assert_allclose(kernel(A=A, B=B), np.einsum("dic,jcd->ij", A, B))


@pytest.mark.parametrize(
    ("source", "subscripts"),
    [
        ("K[a,b] = X[n,a] * X[n,b] * w[n] / size(n)", "na,nb,n->ab"),
        (
            "K[a,b,c,d,e] = X[n,a] * X[n,b] * X[n,c] * X[n,d] * X[n,e] * w[n]",
            "na,nb,nc,nd,ne,n->abcde",
        ),
    ],
)
def test_tiles_over_the_unique_entries(source, subscripts):
    order = len(subscripts.partition(">")[2])
    operands = {"X": random_dense(70, 61 if order == 2 else 13), "w": random_dense(70)}
    arrays = [operands[name] for name in re.findall(r"([Xw])\[", source)]
    expected = np.einsum(subscripts, *arrays) / (70 if "size" in source else 1)
    with small_caches():
        kernel = tc.compile(source, formats={"K": "symmetric"}, target=tc.CPU(3))
        assert "staircase" in str(kernel.plan(operands))
        np.testing.assert_allclose(np.asarray(kernel(operands)), expected, atol=1e-9)


def test_tiles_over_two_groups_of_unique_entries():
    X, Y = random_dense(900, 13), random_dense(900, 19, seed=1)
    kernel = tc.compile("K[a,r,b,s] = X[n,a] * X[n,b] * Y[n,r] * Y[n,s]")
    assert str(kernel.plan(X=X, Y=Y)).count("is computed") == 2
    expected = np.einsum("na,nb,nr,ns->arbs", X, X, Y, Y)
    np.testing.assert_allclose(kernel(X=X, Y=Y), expected, atol=1e-9)


def test_a_fourth_moment_takes_its_unique_work_and_no_memory_for_rows():
    source = "K[a,b,c,d] = X[n,a] * X[n,b] * X[n,c] * X[n,d]"
    kernel = tc.compile(source, formats={"K": "symmetric"}, target=tc.CPU(2))
    plan = kernel.plan(X=tc.Spec((10**7, 60)))
    assert mappings(plan) == ["register tiles"]
    assert plan.flops == 2 * 10**7 * math.comb(63, 4)
    assert plan.temporary_bytes < 30e6


@pytest.mark.parametrize(
    ("source", "mapping", "notation"),
    [
        ("C[p,m,n] = A[m,k] * B[p,k,n]", "strided-batched GEMM", "C[[p],m,n] = A[m,k] B[[p],k,n]"),
        ("C[m,n,p] = A[m,k] * B[k,n,p]", "flattened GEMM", "C[m,(n,p)] = A[m,k] B[k,(n,p)]"),
    ],
)
def test_the_plan_shows_the_mapping(source, mapping, notation):
    with only("Blas"):
        plan = tc.compile(source).plan(A=tc.Spec((64, 64)), B=tc.Spec((64, 64, 64)))
    assert mappings(plan) == [mapping]
    assert notation in str(plan)


@pytest.mark.parametrize(
    ("kind", "copies", "dtype"),
    [
        ("Tiles", False, "float32"),
        ("Tiles", False, "complex128"),
        ("Blas", True, "float64"),
        *(("Blas", False, dtype) for dtype in ("float64", "float32", "complex128", "complex64")),
    ],
)
def test_every_mapping_over_several_blocks_and_threads(kind, copies, dtype):
    A, B = random_dense(3, 150, 2, 310, dtype=dtype), random_dense(2, 3, 170, 310, dtype=dtype)
    if A.dtype.kind == "c":
        A, B = A * (1 + 2j), B.conj() * (3 - 1j)
    with only(kind, copies):
        kernel = tc.compile("C[b,i,j] = A[b,i,l,k] * B[l,b,j,k]", target=tc.CPU(3))
        *before, last = mappings(kernel.plan(A=A, B=B))
        assert (bool(before), last.split()[-1]) == (copies, "GEMM" if kind == "Blas" else "tiles")
        C = kernel(A=A, B=B)
    expected = np.einsum("bilk,lbjk->bij", A, B, optimize=True)
    np.testing.assert_allclose(C, expected, rtol=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("layout", ["reversed", "broadcast"])
def test_integers_with_any_strides(layout):
    A, B = (laid_out(np.arange(90 * 600).reshape(90, 600) % n, layout) for n in (7, 11))
    kernel = tc.compile("C[i,j] = A[i,k] * B[j,k]")
    assert mappings(kernel.plan(A=A, B=B)) == ["register tiles"]
    np.testing.assert_array_equal(kernel(A=A, B=B), A @ B.T, strict=True)


def test_elementwise_work_is_fused_into_packing_and_the_store():
    X, W, b, mu = random_dense(300, 700), random_dense(700, 90), random_dense(90), random_dense(700)
    kernel = tc.compile("Y[n,o] = max(sum[i]((X[n,i] - mu[i]) * W[i,o]) + b[o], 0)")
    operands = {"X": X, "W": W, "b": b, "mu": mu}
    assert mappings(kernel.plan(operands)) == ["register tiles"]
    np.testing.assert_allclose(kernel(operands), np.maximum((X - mu) @ W + b, 0), atol=1e-11)


@pytest.mark.parametrize(("shape", "rank"), [((200,) * 3, 16), ((200,) * 3, 64), ((60,) * 4, 32)])
@pytest.mark.parametrize("kibibytes", [(32, 512, 32768), (48, 1024, 32768), (48, 2048, 32768)])
def test_mttkrp_forms_no_khatri_rao_product(monkeypatch, kibibytes, shape, rank):
    machine = replace(processor(), cache_bytes=tuple(size << 10 for size in kibibytes))
    monkeypatch.setattr(on_cpu, "processor", lambda: machine)
    indices = "ijkl"[: len(shape)]
    for kept in indices:
        factors = " * ".join(f"U{index}[{index},r]" for index in indices if index != kept)
        operands = {f"U{i}": tc.Spec((shape[0], rank)) for i in indices if i != kept}
        kernel = tc.compile(f"M[{kept},r] = X[{','.join(indices)}] * {factors}", target=tc.CPU(2))
        plan = kernel.plan(X=tc.Spec(shape), **operands)
        assert "register tiles" in mappings(plan)
        assert plan.temporary_bytes < 0.05 * 8 * np.prod(shape)


@pytest.mark.parametrize("mode", [0, 2])
def test_dense_mttkrp(mode):
    X = random_dense(50, 61, 47)
    factors = [random_dense(extent, 19) for extent in X.shape]
    others = [factor for other, factor in enumerate(factors) if other != mode]
    expected = np.einsum("ijk,jr,kr->ir", np.moveaxis(X, mode, 0), *others, optimize=True)
    np.testing.assert_allclose(tc.mttkrp(X, factors, mode), expected)


def test_blas_starts_no_threads_while_ours_call_it_and_gets_them_back():
    def threads():
        pools = threadpoolctl.ThreadpoolController().lib_controllers
        return [pool.get_num_threads() for pool in pools if "numpy" in pool.filepath]

    A, during = random_dense(4, 120, 120), []
    with only("Blas"), threadpoolctl.threadpool_limits(2, "blas"):
        kernel = tc.compile("C[b,i,j] = A[b,i,k] * A[b,k,j]", target=tc.CPU(2))
        np.testing.assert_allclose(kernel(A=A), A @ A)
        with mock.patch.object(script.Script, "_run_legs") as legs:
            legs.side_effect = lambda *_: during.append(threads())
            kernel(A=A)
        assert during == [[1]]
        callers = [
            threading.Thread(target=lambda: [kernel(A=A) for _ in range(20)]) for _ in range(3)
        ]
        for step in (threading.Thread.start, threading.Thread.join):
            [*map(step, callers)]
        assert threads() == [2]


def test_a_fork_waits_for_our_calls_of_blas():
    code = """
import os, signal, threading, warnings, numpy as np, threadpoolctl, tcompiler as tc
from tcompiler.planner.dense import choice
warnings.simplefilter("ignore")
choice.tilings = lambda form: ()
kernel, A = tc.compile("C[b,i,j] = A[b,i,k] * A[b,k,j]"), np.ones((8, 100, 100))
assert "GEMM" in kernel.plan(A=A).to_dict()["steps"][0]["mapping"]
threadpoolctl.threadpool_limits(2)
kernel(A=A)
busy = threading.Thread(target=lambda: all(iter(lambda: kernel(A=A).sum(), 0)), daemon=True)
busy.start()
for _ in range(20):
    if not (child := os.fork()):
        signal.alarm(60)
        threads = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
        os._exit(int(threads != {2} or kernel(A=A).sum() != 8e6))
    assert os.waitpid(child, 0)[1] == 0
os._exit(not busy.is_alive())
"""
    run_python(code)


def test_a_product_is_refused_if_a_memory_cap_leaves_blas_no_room(monkeypatch):
    monkeypatch.setattr(choice, "_LEAD_OF_BLAS", 0.01)
    monkeypatch.setattr(blas, "require_room", mock.Mock(side_effect=MemoryError("capped")))
    kernel, A = tc.compile("C[i,j] = A[i,k] * A[k,j]"), random_dense(200, 200, dtype="complex128")
    for call in (kernel, kernel.profile):
        with pytest.raises(tc.Error, match="capped"):
            call(A=A)


def test_without_a_usable_blas_tiles_do_the_work(monkeypatch):
    monkeypatch.setattr(choice, "_LEAD_OF_BLAS", 0.01)
    source, A = "C[i,j] = A[i,k] * A[k,j]", random_dense(200, 200, dtype="complex128")
    assert mappings(tc.compile(source).plan(A=A)) == ["flattened GEMM"]
    monkeypatch.setattr(blas, "library", lambda: None)
    kernel = tc.compile(source)
    assert mappings(kernel.plan(A=A)) == ["register tiles"]
    np.testing.assert_allclose(kernel(A=A), A @ A)
