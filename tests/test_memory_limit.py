"""`memory_limit`: kept by fusing or by slicing, and refused only where nothing fits."""

import tracemalloc

import numpy as np
import pytest
from support import dense, random_dense, random_sparse

import tcompiler as tc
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

    monkeypatch.setattr(recycling, "SMALLEST", 1 << 62)
    kernel.plan(operands)
    tracemalloc.start()
    try:
        result = kernel(operands)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak - result_bytes(result) <= 1.25 * limit
    np.testing.assert_allclose(dense(result), dense(expected), rtol=1e-10)


def test_the_plan_shows_its_slices():
    source = "t = A[i,j] * B[i,j]"
    plan = tc.compile(source, memory_limit=1 << 20).plan(operands_of(source))
    assert "slices of" in str(plan)
    assert [step["kind"] for step in plan.to_dict()["steps"]][-1] == "sliced"
    assert "def kernel" in plan.source


def test_a_limit_that_no_plan_fits_is_refused():
    source = "C[i,j] = A[i,j] + B[i,j]"
    with pytest.raises(MemoryError, match="memory_limit allows 10 bytes"):
        tc.compile(source, memory_limit=10)(operands_of(source))
