"""`memory_limit`: kept by fusing or by slicing, and refused only where nothing fits."""

import tracemalloc

import numpy as np
import pytest
from support import arbitrary_slices, assert_matches_reference, dense, random_dense, random_sparse

import tcompiler as tc
from tcompiler.backends.cpu import assembly
from tcompiler.native import recycling

N = 3000


def operands_of(source):
    made = {
        "A": lambda: random_sparse((N, N), 400_000, 1, format="csr"),
        "B": lambda: random_sparse((N, N), 400_000, 2, format="csc"),
        "S": lambda: random_sparse((N, N), 20_000, 3),
        "X": lambda: random_sparse((300, 300, 300), 400_000, 4),
        "U": lambda: random_dense(700, 700) / 700,
        "V": lambda: random_dense(700, 700, seed=1),
    }
    return {name: make() for name, make in made.items() if f"{name}[" in source}


def traced(kernel, operands, monkeypatch):
    """The result of a call, and the most memory that it took."""
    monkeypatch.setattr(recycling, "SMALLEST", 1 << 62)
    kernel.plan(operands)
    tracemalloc.start()
    try:
        return kernel(operands), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def result_bytes(result):
    return result.nnz * (8 + 4 * result.ndim) if hasattr(result, "nnz") else result.nbytes


@pytest.mark.parametrize(
    "source",
    [
        "t = A[i,j] * B[i,j]",
        "C[i,j] = A[i,j] + B[i,j]",
        "C[i,j] = A[i,j] * A[j,i]",
        "C[i,j] = S[i,k] * B[k,j]",
        "y[k] = max[i,j](X[i,j,k])",
        "Y[j,k] = X[i,j,k] * X[k,j,i]",
        "P[i,j] = U[i,k] * V[k,j]; y[i] = sum[j](exp(P[i,j]) * P[i,j])",
        "P[i,j] = S[i,k] * A[k,j]; t = sum[i,j](abs(P[i,j]))",
        "W[i,m] = U[i,j] * V[j,k] * U[k,l] * V[l,m]",
    ],
)
def test_the_limit_is_kept(source, monkeypatch):
    limit, operands = 2 << 20, operands_of(source)
    free = tc.compile(source)
    expected = free(operands_of(source))
    kernel = tc.compile(source, memory_limit=limit, reproducible=True)
    plan = kernel.plan(operands)
    assert plan.temporary_bytes <= limit
    assert plan.flops <= 3 * free.plan(operands).flops + 1e6
    kernel(operands_of(source))

    result, peak = traced(kernel, operands, monkeypatch)
    assert peak - result_bytes(result) <= 1.25 * limit
    np.testing.assert_allclose(dense(result), dense(expected), rtol=1e-10)


@pytest.mark.parametrize(
    "source",
    [
        "G[i,I[j,k]] += X[j,i,k]",
        "G[I[j,0],k] += 2 * X[j,i,k] * S[j,i]",
        "G[I[j,k],I[j,i]] += S[j,i] * X[j,i,k]",
    ],
)
def test_slices_of_a_scatter_add_up_its_repeats(source):
    operands = {
        "G": random_dense(4, 4),
        "I": np.random.default_rng(0).integers(2, size=(7, 4)),
        "X": random_dense(7, 4, 4),
        "S": random_sparse((7, 4), 20),
    }
    operands = {name: value for name, value in operands.items() if f"{name}[" in source}
    for seed in range(3):
        with arbitrary_slices(seed):
            assert_matches_reference(source, operands)


def test_the_plan_shows_its_slices():
    source = "C[i,j] = A[i,j] + B[i,j]"
    plan = tc.compile(source, memory_limit=2 << 20).plan(operands_of(source))
    assert "slices of" in str(plan)
    assert [step["kind"] for step in plan.to_dict()["steps"]][-1] == "sliced"
    assert "def kernel" in plan.source


def test_a_limit_that_no_plan_fits_is_refused():
    source = "C[i,j] = S[i,j] + S[j,i]"
    with pytest.raises(MemoryError, match="memory_limit allows 10 bytes"):
        tc.compile(source, memory_limit=10)(operands_of(source))


def test_with_no_room_for_a_copy_an_operand_is_searched():
    A = random_sparse((90, 90), 2000, format="csr")
    for source in ("t = A[i,j] * A[j,i]", "C[i,j] = A[i,j] + A[j,i]"):
        assert_matches_reference(source, {"A": A}, memory_limit=0)


@pytest.mark.parametrize("format", ["coo", "csc", "dcsr"])
@pytest.mark.parametrize("source", ["C[i,k] = A[i,j] * A[j,k]", "C[i,j] = A[i,j] + A[j,i]"])
def test_a_result_in_any_format_is_not_counted(source, format):
    A = random_sparse((20_000, 20_000), 200_000, format="csr")
    kernel = tc.compile(source, formats={"C": format}, memory_limit=1_500_000)
    C, expected = kernel(A=A), tc.evaluate(source, A=A)
    assert C.format == format
    np.testing.assert_array_equal((*C.coords, C.values), (*expected.coords, expected.values))


def skewed(entries, n, seed=0):
    coords = (np.random.default_rng(seed).random((2, entries)) ** 3 * n).astype(int)
    return tc.sparse(coords, 1.0, (n, n), "csr")


@pytest.mark.parametrize("kind", ["own", "scipy", "bsr(2,2)"])
def test_each_pattern_gets_its_own_slices(kind, monkeypatch):
    def given(tensor):
        return {"own": tensor, "scipy": tensor.to_scipy()}.get(kind, tensor.to_format("bsr(2,2)"))

    kernel = tc.compile("t = A[i,j] * A[j,i]", memory_limit=1 << 20, reproducible=kind != "own")
    kernel(A=given(random_sparse((N, N), 160_000, format="csr")))
    A = skewed(200_000, N)
    kernel(A=given(A))
    result, peak = traced(kernel, {"A": given(A)}, monkeypatch)
    assert peak <= 1.5 * (1 << 20)
    assert result == (A.to_scipy() * A.to_scipy().T).sum()


def test_a_temporary_that_outgrows_its_estimate_is_planned_again(monkeypatch):
    A, limit = skewed(16_000, 8000), 2 << 20
    kernel = tc.compile("P[i,k] = A[i,j] * A[j,k]; t = sum[i,k](abs(P[i,k]))", memory_limit=limit)
    product = A.to_scipy() @ A.to_scipy()
    assert 12 * product.nnz > 3 * limit
    kernel(A=A), kernel(A=A)
    result, peak = traced(kernel, {"A": A}, monkeypatch)
    assert peak <= 1.25 * limit
    assert result == product.sum()


def test_counting_stops_at_what_memory_could_hold(monkeypatch):
    monkeypatch.setattr(assembly, "available_bytes", lambda: 100 << 20)
    every = np.arange(1_000_000)
    A, B = (
        tc.sparse(c, 1.0, (10**6,) * 2, "csr") for c in ([every, 0 * every], [0 * every, every])
    )
    with pytest.raises(MemoryError, match="C, of shape"):
        tc.evaluate("C[i,j] = A[i,k] * B[k,j]", A=A, B=B)


def test_a_refusal_is_not_kept_for_other_operands():
    kernel, n = tc.compile("Y[i,j,r] = X[i,j,k] * u[k] * v[r]"), 100_000
    every, dense_ones = np.arange(n), {"u": np.ones(n), "v": np.ones(3_000_000)}
    with pytest.raises(MemoryError):
        kernel(X=tc.sparse([every, every, every], 1.0), **dense_ones)
    assert (
        kernel(X=tc.sparse([0 * every, 0 * every, every], 1.0, (n,) * 3), **dense_ones).nnz == 3e6
    )
