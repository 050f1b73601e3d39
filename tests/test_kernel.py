"""The calls of the Python interface, and their refusals."""

import doctest
import gc
import json
import pickle
import weakref
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from support import MTTKRP, mttkrp_by_entries, random_dense, random_sparse, run_python

import tcompiler as tc
from tcompiler.kernel import on_cpu
from tcompiler.storage.tensor import copies_of

X = random_sparse((6, 5, 4), 30)
A, B, C = (random_dense(extent, 3) for extent in X.shape)
M = mttkrp_by_entries(X, [A, B, C], 0)


def test_the_package_is_lazy_and_its_example_runs():
    assert doctest.testmod(tc) == (0, 2)
    assert run_python("import sys, tcompiler; print('numpy' in sys.modules)") == "False"


def test_operands_by_keyword_or_mapping():
    kernel = tc.compile(MTTKRP)
    for result in (
        kernel(X=X, B=B, C=C),
        kernel({"X": X, "B": B.tolist()}, C=C.astype(">f8")),
        pickle.loads(pickle.dumps(kernel))(X=X.to_dense(), B=B, C=C),
        tc.evaluate(MTTKRP, {"X": X, "B": B, "C": C}),
    ):
        np.testing.assert_allclose(result, M)
        assert result.flags.c_contiguous
        assert result.flags.writeable


def test_fields_of_a_packed_record_array():
    records = np.zeros(5, [("flag", "i1"), ("x", "f8"), ("z", "c16")])
    records["x"], records["z"] = np.arange(5), 1j
    assert tc.evaluate("s = x[i] * z[i]", x=records["x"], z=records["z"]) == 10j


def test_a_result_is_never_an_operand_or_an_earlier_result():
    kernel, x = tc.compile("y[i] = x[i]"), np.zeros(50_000)
    first = kernel(x=x)
    second = kernel(x=x + 1)
    assert not first.any()
    assert second.all()
    assert not np.shares_memory(first, x)


def test_a_repeated_call_sees_changed_operands():
    kernel, big = tc.compile(MTTKRP), random_sparse((40, 30, 20), 20_000)
    factors = [random_dense(extent, 10) for extent in big.shape]
    for _ in range(3):
        factors[1] += 1
        got = kernel(X=big, B=factors[1], C=factors[2])
        np.testing.assert_allclose(got, mttkrp_by_entries(big, factors, 0))


def test_a_kernel_does_not_keep_its_operands_alive():
    kernel, tensor = tc.compile(MTTKRP), random_sparse(X.shape, 30)
    for _ in range(3):
        kernel(X=tensor, B=B, C=C)
    values = weakref.ref(copies_of(tensor).primary.values)
    del tensor
    gc.collect()
    assert values() is None


def test_similar_new_tensors_share_a_plan_and_get_their_own_results(monkeypatch):
    planner = mock.Mock(wraps=on_cpu.plan_program)
    monkeypatch.setattr(on_cpu, "plan_program", planner)
    kernel = tc.compile(MTTKRP, target=tc.CPU(2))
    factors = [random_dense(extent, 16) for extent in (90, 800, 700)]
    for seed in range(4):
        tensor = random_sparse((90, 800, 700), 70_000 + 9000 * seed, seed, format="csf")
        got = kernel(X=tensor, B=factors[1], C=factors[2])
        np.testing.assert_allclose(got, mttkrp_by_entries(tensor, factors, 0))
    assert planner.call_count == 1


@pytest.mark.parametrize("format", ["dense", "compressed,dense", "csc"])
def test_a_format_does_not_change_what_is_absent(format):
    kernel = tc.compile("y[i] = A[i,j] * x[j]", formats={"A": format})
    y = kernel(A=tc.sparse(([0], [0]), 1.0, (2, 2)), x=np.array([1, np.nan]))
    assert y.tolist() == [1, 0]


def test_operands_by_position_are_refused():
    with pytest.raises(tc.Error, match="given by name"):
        tc.evaluate(MTTKRP, X, B, C)


def test_several_results():
    source = "t[i] = 2 * x[i]; a = t[i]; b = max[i](t[i])"
    results = tc.evaluate(source, x=np.arange(3))
    assert isinstance(results, tuple)
    assert results == (6, 4) == (results["a"], results[-1]) == pickle.loads(pickle.dumps(results))
    with pytest.raises(KeyError, match="no result is named t"):
        results["t"]
    b, t = tc.compile(source, outputs=["b", "t"])(x=np.arange(3))
    assert (b, t.tolist()) == (4, [0, 2, 4])


@pytest.mark.parametrize(
    "make", [np.ones, lambda s: np.ones(s, complex), lambda s: np.ones(s[::-1]).T]
)
def test_out(make):
    out = make((6, 3))
    assert tc.compile(MTTKRP)(X=X, B=B, C=C, out=out) is out
    np.testing.assert_allclose(out, M)


def test_out_may_overlap_operands_that_later_statements_read():
    P, x = random_dense(4, 4), np.arange(4.0)
    expected = P @ x, x + 1
    results = tc.compile("y[i] = P[i,j] * x[j]; z[i] = x[i] + 1")(P=P, x=x, out={"y": x[::-1]})
    np.testing.assert_allclose(results, expected)
    np.testing.assert_allclose(x[::-1], expected[0])


def test_accumulating_writes_only_to_out():
    kernel, G = tc.compile("G[I[s]] += 1"), np.zeros(3)
    assert (kernel(G=G, I=[0, 2, 2]).tolist(), G.tolist()) == ([1, 0, 2], [0, 0, 0])
    kernel(G=G, I=[0, 2, 2], out=G)
    assert G.tolist() == [1, 0, 2]


def test_a_refused_call_leaves_out_as_it_was():
    out = {"a": np.zeros(2), "b": np.zeros(2)}
    with pytest.raises(ValueError, match="holds 5"):
        tc.compile("a[i] = x[i]; b[i] = x[I[i]]")(x=np.ones(2), I=[0, 5], out=out)
    assert not out["a"].any()


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"C": ...}, TypeError, ["missing operand C"]),
        ({"D": C}, TypeError, ["unknown operand D"]),
        ({"B": A}, ValueError, ["index j", "X[i,j,k]", "B[j,r]", "5", "6"]),
        ({"B": B[:1]}, ValueError, ["index j", "extent 1"]),
        ({"B": B[0]}, ValueError, ["2 indices", "1 mode,"]),
        ({"B": 2.0}, ValueError, ["0 modes"]),
        ({"B": None}, TypeError, ["operand B", "NoneType"]),
        ({"B": "B.npy"}, TypeError, ["operand B", "str", "tcompiler.read"]),
        ({"B": SimpleNamespace(columns=["day"])}, TypeError, ["table of events", "CSV"]),
        ({"target": tc.CPU()}, TypeError, ["unknown operand target", "tcompiler.compile"]),
        ({"B": [[1], [1, 2]]}, TypeError, ["operand B"]),
        ({"B": np.ma.array(B)}, TypeError, ["masked"]),
        ({"B": SimpleNamespace(nnz=3)}, TypeError, ["tcompiler.sparse"]),
        ({"B": tc.Spec(B.shape)}, TypeError, ["Spec"]),
        ({"out": np.ones((6, 4))}, ValueError, ["(6, 4)", "(6, 3)"]),
        ({"out": np.ones((6, 3), int)}, TypeError, ["int64", "float64"]),
        ({"out": np.broadcast_to(1.0, (6, 3))}, ValueError, ["read-only"]),
        ({"out": {"N": M}}, ValueError, ["N", "M"]),
    ],
)
def test_bad_operands(changes, kind, words):
    operands = {name: v for name, v in {"X": X, "B": B, "C": C, **changes}.items() if v is not ...}
    with pytest.raises(kind) as caught:
        tc.evaluate(MTTKRP, **operands)
    assert isinstance(caught.value, tc.Error)
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"formats": {"Z": "csf"}}, "formats names Z"),
        ({"formats": {"X": "csr"}}, "for X"),
        ({"formats": "csf"}, "maps names"),
        ({"outputs": ["B"]}, "does not assign"),
        ({"outputs": []}, "at least one"),
        ({"target": "cpu"}, "target"),
        ({"memory_limit": -1}, "bytes"),
    ],
)
def test_bad_options(options, cause):
    with pytest.raises(tc.Error, match=cause):
        tc.compile(MTTKRP, **options)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 10**6])
def test_bad_thread_counts(threads):
    with pytest.raises(tc.Error, match="threads"):
        tc.CPU(threads)


@pytest.mark.parametrize(
    ("source", "kind", "cause"),
    [
        ("Y[i,j,k] = exp(X[i,j,k])", MemoryError, "8,000,000,000,000,000,000 bytes"),
        (
            "Y[i,j,k] = sum[l](X[i,j,l]) + sum[l](X[l,j,k]) + sum[l,m](X[l,m,k]) + v[i]",
            MemoryError,
            "bytes",
        ),
        ("Y[i,j,a,b] = X[i,j,k] * v[a] * v[b]", MemoryError, "bytes"),
        ("s = sum[i,j,k](exp(X[i,j,k] + v[i] * v[j] * v[k]))", ValueError, "days"),
    ],
)
def test_work_that_cannot_be_done_is_refused_at_once(source, kind, cause):
    operands = {"X": random_sparse((10**6,) * 3, 100), "v": np.ones(10**6)}
    with pytest.raises(kind, match=cause) as caught:
        tc.evaluate(source, {name: v for name, v in operands.items() if f"{name}[" in source})
    assert isinstance(caught.value, tc.Error)


def test_a_plan_from_specs():
    spec = tc.Spec((10**6, 10**6, 10**5), format="coo", nnz=10**9)
    plan = tc.compile(MTTKRP).plan(X=spec, B=tc.Spec((10**6, 16)), C=tc.Spec((10**5, 16)))
    data = json.loads(json.dumps(plan.to_dict(), allow_nan=False))
    assert data["tensors"]["M"]["shape"] == [10**6, 16]
    assert 2 * 16 * 10**9 <= plan.flops == data["flops"] <= 4 * 16 * 10**9
    assert "1,000,000,000 entries" in str(plan)
    compile(plan.source, "generated", "exec")


def test_profile():
    profile = tc.compile(MTTKRP).profile(X=X, B=B, C=C)
    np.testing.assert_allclose(profile.result, M)
    assert list(profile.seconds) == ["plan", "compile", "1. Compute M"]


@pytest.mark.parametrize("tensor", [X, X.to_dense()], ids=["sparse", "dense"])
@pytest.mark.parametrize("mode", [0, 1, 2, -1])
def test_ready_made_operations(tensor, mode):
    factors, U, full = [A, B, C], [A, B, C][mode].T, X.to_dense()
    expected = mttkrp_by_entries(X, factors, mode % 3)
    factors[mode] = None
    np.testing.assert_allclose(tc.mttkrp(tensor, factors, mode, target=tc.CPU(2)), expected)
    products = tc.ttv(tensor, U[0], mode), tc.ttm(tensor, U, mode)
    assert all(type(product) is type(tensor) for product in products)
    ttv, ttm = (p.to_dense() if tensor is X else p for p in products)
    np.testing.assert_allclose(ttv, np.tensordot(full, U[0], (mode, 0)))
    np.testing.assert_allclose(ttm, np.moveaxis(np.tensordot(U, full, (1, mode)), 0, mode))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tc.mttkrp(X, [B, C], 0), "2 factors"),
        (lambda: tc.mttkrp(X, [A, B, C], 3), "mode 3"),
        (lambda: tc.ttv(X, np.ones(9), 1), "extent 9"),
        (lambda: tc.ttm(X, B, 1), "extent 3"),
        (lambda: tc.ttv(X, B, 1.0), "integer"),
    ],
)
def test_ready_made_refusals(call, cause):
    with pytest.raises(tc.Error, match=cause):
        call()
