"""Several sparse operands at sizes where rows are long, threads share them and shapes are vast."""

import numpy as np
import pytest
import scipy.sparse
from support import assert_matches_reference, random_dense, random_sparse

import tcompiler as tc
from tcompiler.planner import scratch

SPGEMM = "C[i,j] = A[i,k] * B[k,j]"


def assert_same_entries(result, expected):
    expected = scipy.sparse.coo_array(expected)
    expected.sum_duplicates()
    np.testing.assert_array_equal(result.coords, expected.coords)
    np.testing.assert_array_equal(result.values, expected.data)


def writes(plan):
    return [step["write"] for step in plan.to_dict()["steps"] if "write" in step]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize(
    ("columns", "entries"), [(40, 3000), (900, 9000), (9000, 40_000), (600_000, 900_000)]
)
def test_a_product_lists_rows_of_any_length_in_order(
    columns, entries, counted, threads, monkeypatch
):
    if counted:
        monkeypatch.setattr(scratch, "_MOST_SPARE_BYTES", 0)
    A = random_sparse((700, 2000), 3000, 1, format="csr")
    B = random_sparse((2000, columns), entries, 2, format="csr")
    kernel = tc.compile(SPGEMM, formats={"A": "csr"}, target=tc.CPU(threads), reproducible=True)
    assert writes(kernel.plan(A=A, B=B)) == ["collect"]
    C = kernel(A=A, B=B)
    assert C.format == "csr"
    assert_same_entries(C, A.to_scipy() @ B.to_scipy())


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("format", ["csr", "csc", "coo", "dcsr"])
@pytest.mark.parametrize("operator", ["+", "*"])
def test_unions_and_intersections_shared_by_threads(operator, format, threads):
    A, B = (random_sparse((900, 500), 150_000, seed, format=format) for seed in (1, 2))
    C = tc.compile(f"C[i,j] = A[i,j] {operator} B[i,j]", target=tc.CPU(threads))(A=A, B=B)
    a, b = A.to_scipy(), B.to_scipy()
    assert_same_entries(C, a + b if operator == "+" else a * b)


@pytest.mark.parametrize("operator", ["+", "*"])
@pytest.mark.parametrize(
    ("shape", "entries", "merged"),
    [
        ((32, 32, 64), 30_000, True),
        ((2**20 - 1, 2**20, 2**21 - 1), 30_000, True),
        ((2**20 - 1, 2**20, 2**21 - 1), 300, True),
        ((2**20, 2**21, 2**21), 30_000, False),
    ],
)
def test_flat_levels_are_merged_while_a_word_holds_their_coordinates(
    shape, entries, merged, operator
):
    grid = (32, 32, 64)
    last = np.array(shape)[:, None] - 1
    gaps = (last + 1) // np.array(grid)[:, None]
    small = random_sparse(grid, 40_000, 1), random_sparse(grid, entries, 2)
    A, B = (tc.sparse(last - gaps * x.coords, x.values, shape) for x in small)
    source = f"C[i,j,k] = A[i,j,k] {operator} B[i,j,k]"
    kernel = tc.compile(source, formats={"A": "coo", "B": "coo"}, target=tc.CPU(3))
    assert ("Convert" not in str(kernel.plan(A=A, B=B))) == merged
    C = kernel(A=A, B=B)
    a, b = (tc.sparse(x.coords, 1.0, grid).to_dense() for x in small)
    present = np.nonzero(a + b if operator == "+" else a * b)
    expected = tc.reference(source, A=small[0], B=small[1])[present]
    np.testing.assert_array_equal(np.array(C.coords)[:, ::-1], last - gaps * present)
    np.testing.assert_array_equal(C.values[::-1], expected)


def test_values_that_cancel_stay_stored():
    A = tc.sparse([[0, 0], [0, 1]], [1.0, -1.0], (1, 2))
    C = tc.evaluate(SPGEMM, A=A, B=tc.sparse([[0, 1], [2, 2]], 5.0, (2, 3)))
    assert (C.nnz, C.values.tolist()) == (1, [0.0])


def test_triangles_are_counted_without_the_product():
    """A wheel, whose hub makes the product dense, and one of each two rows far the longer."""
    spokes = 200_000
    rim = np.arange(1, spokes + 1)
    ends = np.r_[np.zeros_like(rim), rim], np.r_[rim, np.roll(rim, 1)]
    A = tc.sparse([np.r_[ends], np.r_[ends[::-1]]], 1.0, format="csr")
    assert tc.evaluate("t = A[i,j] * A[j,k] * A[i,k] / 6", A=A) == spokes
    each = tc.evaluate("C[i,j] = A[i,k] * A[k,j] * A[i,j]", A=A)
    assert (each.nnz, each.values.sum()) == (A.nnz, 6 * spokes)


def test_a_factor_that_is_absent_silences_its_term_of_a_union():
    n = 400_000
    every = np.arange(n)
    A, v = tc.sparse([every, every], 1.0), tc.sparse([every], 2.0)
    C = tc.evaluate("C[i,j] = A[i,j] + u[i] * v[j]", A=A, u=tc.sparse([[7]], 3.0, (n,)), v=v)
    assert (C.nnz, C.values.sum()) == (2 * n - 1, 7 * n)


def test_a_new_pattern_keeps_its_dense_modes_in_blocks():
    operands = {name: random_sparse((9, 8), 30, seed) for seed, name in enumerate("AB")}
    operands["U"] = random_dense(8, 24)
    Y = assert_matches_reference("Y[i,j,r] = (A[i,j] + B[i,j]) * U[j,r]", operands)
    assert Y.format.endswith("dense")


@pytest.mark.parametrize(
    "source", ["y[i] = A[i,j] * A[j,k] * x[k]", "y = A[i,j] * A[j,k] * A[k,l] * x[l]"]
)
def test_the_row_of_a_hub_is_not_summed_once_for_each_neighbour(source):
    n = 1_000_000
    others = np.arange(1, n)
    A = tc.sparse([np.r_[0 * others, others], np.r_[others, 0 * others]], 1.0, format="csr")
    assert tc.compile(source).plan(A=A.to_scipy(), x=np.ones(n)).flops < 20 * A.nnz
    assert np.min(tc.evaluate(source, A=A, x=np.ones(n))) in (n - 1, 2 * (n - 1) ** 2)


def test_a_product_of_skewed_matrices_is_neither_sorted_nor_formed_under_a_mask():
    coords = (np.random.default_rng(0).random((2, 200_000)) ** 3 * 50_000).astype(int)
    A = tc.sparse(coords, 1.0, (50_000, 50_000), "csr")
    assert writes(tc.compile(SPGEMM, reproducible=True).plan(A=A, B=A)) == ["collect"]
    for reproducible in (False, True):
        triangles = tc.compile("t = A[i,k] * A[k,j] * A[i,j]", reproducible=reproducible)
        assert writes(triangles.plan(A=A)) == ["store"]


def test_a_subgraph_costs_its_edges():
    A, chosen = random_sparse((400_000,) * 2, 500_000), np.arange(399_999, 0, -2)
    C = tc.evaluate("C[s,t] = A[I[s],I[t]]", A=A, I=chosen)
    assert_same_entries(C, A.to_scipy().tocsr()[chosen][:, chosen])


@pytest.mark.parametrize(
    "source",
    ["C[s,t,u] = X[I[s],I[t],I[u]]", "y[k] = X[I[s],k,I[t]] + 1", "C[s,t] = X[I[t],I[s],I[t]]"],
)
def test_gathers_in_several_modes(source):
    operands = {"X": random_sparse((5, 5, 5), 14), "I": np.array([4, 0, 0, 2, 3, 1, 4, 4, 2])}
    assert_matches_reference(source, operands)


VAST = [
    SPGEMM,
    "C[i,j] = A[k,i] * B[j,k]",
    "C[i,j] = A[i,k] * B[k,j] - 2 * B[i,k] * A[k,j]",
    "C[i,j] = A[i,k] * B[k,j] * A[j,i] + B[i,j]",
    "C[i,j] = max(A[i,j], -A[j,i])",
    "C[i,j] = where(A[i,j] > 2, B[i,j], B[j,i])",
    "C[i,j] = max[k](A[i,k] * B[k,j])",
    "C[i,j] = A[i,j] * exp(-sum[k](B[i,k] * A[k,j]))",
    "C[i,j] = A[i,j] / sum[k](A[k,j])",
    "C[i,l] = X[i,j,k] * X[k,j,l]",
    "C[i,j,k] = X[i,j,k] + X[k,i,j] * A[i,k]",
    "C[i,i,j] = X[i,j,j] + A[i,i] * B[i,j]",
    "C = A[i,j] * B[j,k] * X[k,l,i]",
    "C = max[i](sum[j](A[j,i]))",
]


@pytest.mark.parametrize("source", VAST)
def test_work_follows_the_entries_and_not_the_shape(source):
    """The same entries on few coordinates, and on as many spread over 10^18 for each mode."""
    shapes = {name: (12,) * (3 if name == "X" else 2) for name in "ABX" if f"{name}[" in source}

    def spread(tensor):
        coords = [column.astype(np.int64) * 8 * 10**16 for column in tensor.coords]
        return tc.sparse(coords, tensor.values, (10**18,) * tensor.ndim)

    small = {name: random_sparse(s, 40, seed) for seed, (name, s) in enumerate(shapes.items())}
    expected = assert_matches_reference(source, small)
    result = tc.evaluate(source, {name: spread(tensor) for name, tensor in small.items()})
    if isinstance(result, tc.SparseTensor):
        np.testing.assert_array_equal(result.coords, spread(expected).coords)
        result, expected = result.values, expected.values
    np.testing.assert_allclose(result, expected, rtol=1e-12)

    # Nor may it follow the product of the numbers of rows and columns that hold entries.
    rng, used = np.random.default_rng(0), np.arange(20_000) * 10**13
    wide = {
        n: tc.sparse(rng.choice(used, (len(s), 50_000)), 1.0, (10**18,) * len(s))
        for n, s in shapes.items()
    }
    assert tc.compile(source).plan(wide).flops < 5e6
