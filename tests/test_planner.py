"""What the planner chooses, on a fixed machine so that the choices are the same everywhere."""

from dataclasses import replace

import numpy as np
import pytest
from support import MTTKRP, mttkrp_by_entries, random_dense, random_sparse

import tcompiler as tc
from tcompiler.kernel import on_cpu
from tcompiler.native.memory import physical_bytes

LAST_MODE = "M[k,r] = X[i,j,k] * A[i,r] * B[j,r]"


pytestmark = pytest.mark.usefixtures("fixed_machine")


def settled(source, **operands):
    return tc.compile(source, target=tc.CPU(1), reproducible=True).plan(operands)


def loops(plan):
    nest = plan.to_dict()["steps"][-1]
    return ["".join(loop["indices"]) for loop in nest["outer_loops"] + nest["inner_loops"]]


def sorts(plan):
    return "this sorts the entries" in str(plan)


def test_short_fibres_get_a_flat_loop_and_long_ones_their_own():
    B = C = random_dense(500, 16)
    short = random_sparse((50, 500, 500), 50_000)
    long = tc.sparse([*(c // 25 for c in short.coords[:2]), short.coords[2]], 1.0, short.shape)
    flat, nested = (settled(MTTKRP, X=X, B=B, C=C) for X in (short, long))
    assert "jk" in loops(flat)
    assert "flat loop" in str(flat)
    assert loops(nested)[-1] == "k"
    assert nested.flops < 0.7 * 3 * 16 * long.nnz


def test_only_a_repeated_call_sorts_and_it_keeps_the_copy():
    X = random_sparse((3000, 3000, 30_000), 300_000)
    factors = [random_dense(extent, 32) for extent in X.shape]
    operands = {"X": X, "A": factors[0], "B": factors[1]}
    kernel, steady = (
        tc.compile(LAST_MODE, target=tc.CPU(2), reproducible=flag) for flag in (False, True)
    )
    before = str(steady.plan(operands))
    for expected in (False, True):
        assert sorts(kernel.plan(operands)) == expected
        np.testing.assert_allclose(kernel(operands), mttkrp_by_entries(X, factors, 2))
    assert "exists already" in str(tc.compile(LAST_MODE, target=tc.CPU(2)).plan(operands))
    assert str(tc.compile(LAST_MODE, target=tc.CPU(2), reproducible=True).plan(operands)) == before
    assert steady(operands).tobytes() == steady(operands).tobytes()


def test_a_mode_is_tiled_when_its_operand_outgrows_the_cache():
    def plan(columns):
        X = tc.Spec((60_000, columns), format="coo", nnz=columns * 2000)
        return str(settled("Y[i,r] = X[i,j] * B[j,r]", X=X, B=tc.Spec((columns, 32))))

    assert "is cut into tiles" in plan(60_000)
    assert "is cut into tiles" not in plan(600)


def test_a_tiled_plan_is_right(monkeypatch):
    small = replace(on_cpu.processor(), cache_bytes=(8 << 10, 64 << 10, 128 << 10))
    monkeypatch.setattr(on_cpu, "processor", lambda: small)
    X, B = random_sparse((3000, 3000), 1_000_000), random_dense(3000, 32)
    kernel = tc.compile("Y[i,r] = X[i,j] * B[j,r]", target=tc.CPU(2), reproducible=True)
    assert "is cut into tiles" in str(kernel.plan(X=X, B=B))
    np.testing.assert_allclose(kernel(X=X, B=B), X.to_scipy() @ B)


@pytest.mark.parametrize(
    "source", ["Y[i,j,r] = X[i,j,k] * B[k,r]", "Y[i,r] = X[i,j,k] * B[j,r] * B[k,r]"]
)
def test_a_result_is_prefetched_only_if_it_outgrows_the_cache(source):
    def text(rows):
        X = tc.Spec((rows, 100, 100), format="csf", nnz=5 * rows)
        return settled(source, X=X, B=tc.Spec((100, 32))).source

    assert "prefetch(out," in text(10**6)
    assert "prefetch(out," not in text(1000)


def test_rows_are_copied_only_if_they_are_read_often():
    def plan(entries):
        X = tc.Spec((1000, 1000), format="csr", nnz=entries)
        return settled("Y[i,r] = X[i,j] * B[j,r]", X=X, B=tc.Spec((1000, 15)))

    assert "Copy B into aligned rows" in str(plan(200_000))
    assert plan(200_000).temporary_bytes == pytest.approx(1000 * 16 * 8, rel=0.05)
    assert "Copy" not in str(plan(500))


def test_formats_overrules_the_planner():
    operands = {
        "X": random_sparse((30, 30, 30), 3000),
        "B": random_dense(30, 8),
        "C": random_dense(30, 8),
    }
    plan = tc.compile(MTTKRP, formats={"X": "csf(2,0,1)"}).plan(operands)
    assert "Convert X to csf(2,0,1)" in str(plan)
    assert loops(plan) == ["r", "k", "i", "j"]


def test_memory_limit():
    X = random_sparse((3000, 3000, 30_000), 300_000)
    factors = [random_dense(extent, 32) for extent in X.shape]
    operands = {"X": X, "A": factors[0], "B": factors[1]}
    free, tight = (
        tc.compile(LAST_MODE, memory_limit=limit, reproducible=True) for limit in (None, 0)
    )
    assert free.plan(operands).temporary_bytes > 10**6
    assert tight.plan(operands).temporary_bytes == 0
    np.testing.assert_allclose(tight(operands), mttkrp_by_entries(X, factors, 2))
    with pytest.raises(MemoryError, match=r"needs .* allows 1,000 bytes"):
        tc.compile(LAST_MODE, formats={"X": "csf(2,1,0)"}, memory_limit=1000)(operands)


ENTRIES, RANK, EXTENT = 10**6, 16, 10**5


@pytest.mark.parametrize(
    ("source", "flops_an_entry"),
    [
        ("G[i,r] = X[i,j,k] / sum[s](A[i,s]*B[j,s]*C[k,s]) * B[j,r] * C[k,r]", 7 * RANK),
        ("s = X[i,j,k] * A[i,r] * B[j,r] * C[k,r]", 4 * RANK),
        ("M[i,j,k] = A[i,r]*B[j,r]*C[k,r]; Y[i,j,k] = X[i,j,k] * M[i,j,k]", 4 * RANK),
        (
            "M[i,j,k] = A[i,r]*B[j,r]*C[k,r]; s = sum[i,j,k](M[i,j,k] - X[i,j,k] * log(M[i,j,k]))",
            4 * RANK,
        ),
        ("Y[i,r,s] = X[i,j,k] * B[j,r] * C[k,s]", 3 * RANK**2),
        ("G[q,r,s] = X[i,j,k] * A[i,q] * B[j,r] * C[k,s]", 7 * RANK**2),
        ("y[i] = A[i,r] * B[j,r] * C[j,s] * C[k,s]", RANK),
    ],
)
def test_work_grows_with_the_entries_and_not_the_shape(source, flops_an_entry):
    operands = {name: tc.Spec((EXTENT, RANK)) for name in "ABC" if f"{name}[" in source}
    if "X[" in source:
        operands["X"] = tc.Spec((EXTENT,) * 3, format="coo", nnz=ENTRIES)
    plan = settled(source, **operands)
    assert plan.flops <= flops_an_entry * ENTRIES
    assert plan.temporary_bytes < 300 * ENTRIES


@pytest.mark.parametrize(
    "source",
    [
        "G[i,r] = 2 * (M[i,j,k] - X[i,j,k]) * B[j,r] * C[k,r]",
        "s = sum[i,j,k]((M[i,j,k] - X[i,j,k])^2)",
    ],
)
def test_a_hopeless_program_still_gets_a_plan_that_fits_in_memory(source):
    factors = dict.fromkeys("ABC", tc.Spec((20_000, 256)))
    X = tc.Spec((20_000,) * 3, format="coo", nnz=1000)
    plan = settled(f"M[i,j,k] = A[i,r] * B[j,r] * C[k,r]; {source}", X=X, **factors)
    assert plan.temporary_bytes < physical_bytes()


def test_long_chains_are_contracted_in_pairs():
    matrices = " * ".join(f"A[i{n},i{n + 1}]" for n in range(30))
    layers = "x[j0]"
    for n in range(20):
        layers = f"tanh(sum[j{n}](A[j{n + 1},j{n}] * {layers}))"
    A, x = random_dense(20, 20) / 20, random_dense(20)
    y, z = tc.evaluate(f"y[i0] = {matrices} * x[i30]; z[j20] = {layers}", A=A, x=x)
    np.testing.assert_allclose(y, np.linalg.matrix_power(A, 30) @ x)
    for _ in range(20):
        x = np.tanh(A @ x)
    np.testing.assert_allclose(z, x)
