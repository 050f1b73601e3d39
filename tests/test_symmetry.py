"""Finding symmetry, and the work and memory that using it takes."""

import itertools
import math
import pickle
import re
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from support import assert_matches_reference, random_dense, random_sparse

import tcompiler as tc
from tcompiler.ir.expr import Orderings
from tcompiler.ir.symmetry import symmetric_indices

PACKED = {"K": "symmetric"}


def product(form, indices):
    return " * ".join(form.format(index) for index in indices)


def moment(indices, form="X[n,{0}]"):
    return f"K[{','.join(indices)}] = sum[n]({product(form, indices)})"


def random_symmetric(order, extent, seed=0):
    cells = np.sort(np.indices((extent,) * order), axis=0)
    return tc.asarray(random_dense(*cells.shape[1:], seed=seed)[tuple(cells)], "symmetric")


def symmetric_spec(order, extent):
    return tc.Spec((extent,) * order, format="symmetric")


def plan(source, operands, **options):
    read = {name: value for name, value in operands.items() if re.search(rf"\b{name}\[", source)}
    return tc.compile(source, target=tc.CPU(1), **options).plan(read)


def found(source, **operands):
    data = plan(source, operands).to_dict()
    return data["tensors"][data["results"]["R"]]["symmetric_modes"]


SPECS = {
    "X": tc.Spec((9, 5)),
    "Y": tc.Spec((9, 5)),
    "Z": tc.Spec((9, 5), "complex128"),
    "B": tc.Spec((9, 5), "uint8"),
    "E": tc.Spec((0, 5)),
    "A": tc.Spec((5, 5)),
    "C": symmetric_spec(2, 5),
    "K": symmetric_spec(4, 5),
    "w": tc.Spec((9,)),
    "m": tc.Spec((5,)),
    "I": tc.Spec((5,), "int64"),
}


@pytest.mark.parametrize(
    ("source", "groups"),
    [
        ("R[a,b] = X[n,a] * w[n] * X[n,b] / size(n)", [[0, 1]]),
        ("R[a,b,c] = X[n,a] * Y[n,b] * X[n,c]", [[0, 2]]),
        ("R[a,b,c,d] = X[n,a] * Y[n,b] * Y[n,c] * X[n,d]", [[0, 3], [1, 2]]),
        ("R[a,b] = sum[n]((X[n,a] - m[a]) * (X[n,b] - m[b]))", [[0, 1]]),
        ("R[a,b] = X[n,a] * Y[n,b] + Y[k,a] * X[k,b]", [[0, 1]]),
        ("R[a,b] = sum[n](X[n,a]) * sum[n](X[n,b])", [[0, 1]]),
        ("R[a,b] = A[a,i] * C[i,j] * A[b,j]", [[0, 1]]),
        ("R[a,b] = A[a,i] * A[j,i] * A[j,k] * A[b,k]", [[0, 1]]),
        ("R[a,b] = exp(-sum[n]((X[n,a] - X[n,b])^2))", [[0, 1]]),
        ("R[a,b] = max[n](min(X[n,a], X[n,b]))", [[0, 1]]),
        ("R[a,b] = C[I[a],I[b]]", [[0, 1]]),
        ("R[a,e] = K[a,b,c,d] * K[d,b,e,c]", [[0, 1]]),
        ("R[a,b,c,r] = K[a,d,c,b] * X[r,d]", [[0, 1, 2]]),
        ("W[n,a] = w[n] * X[n,a]; R[a,b] = W[n,a] * X[n,b]", [[0, 1]]),
        ("G[a,b] = X[n,a] * X[n,b]; R[a,b] = G[a,k] * G[k,b]", [[0, 1]]),
        ("R[a,b,c,d] = K[a,b,c,d] - C[a,b] * C[c,d] - C[a,c] * C[b,d]", [[0, 3], [1, 2]]),
        ("R[a,b] = X[n,a] * Y[n,b]", []),
        ("R[a,b] = Z[n,a] * conj(Z[n,b])", []),
        ("R[a,b] = X[n,a] / X[n,b]", []),
        ("R[a,b] = A[a,b] - A[b,a]", []),
        ("R[a,b] = A[a,i] * A[i,j] * A[b,j]", []),
        ("R[a,b] = A[a,k] * C[k,b] * m[a] * m[b]", []),
        ("R[a,b] = X[n,a] * X[n,b] + m[a]", []),
        ("R[a,b] = sum[n]((X[n,a] - m[b]) * (X[n,b] - m[b]))", []),
        ("R[a,b] = sum[n](abs(B[n,a] - B[n,b]))", []),
        ("R[a,b] = max[n](sum[k](X[n,a] * X[k,b]))", []),
        ("R[a,b] = sum[n](E[n,0] * m[a]) * m[b]", []),
        ("R[a,b] = C[I[a],b]", []),
        ("R[a,b] = m[a] < m[b]", []),
        ("C[0,b] += m[b]; R[a,b] = 2 * C[a,b]", []),
    ],
)
def test_what_is_found(source, groups):
    assert found(source, **SPECS) == groups


def partitions(indices):
    """Those with no block of one."""
    if not indices:
        yield []
    for size in range(1, len(indices)):
        for others in itertools.combinations(indices[1:], size):
            for rest in partitions([index for index in indices[1:] if index not in others]):
                yield [[indices[0], *others], *rest]


def test_the_terms_of_a_sixth_cumulant_permute_into_each_other():
    terms = [
        " * ".join(f"M{len(block)}[{','.join(block)}]" for block in blocks)
        for blocks in partitions("abcdef")
    ]
    moments = {f"M{order}": symmetric_spec(order, 3) for order in (2, 3, 4, 6)}
    assert len(terms) == 41
    assert found(f"R[a,b,c,d,e,f] = {' + '.join(terms)}", **moments) == [[0, 1, 2, 3, 4, 5]]
    assert found(f"R[a,b,c,d,e,f] = {' + '.join(terms[1:])}", **moments) == [[0, 1], [2, 3], [4, 5]]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("K[a,b,c] = X[n,a] * X[n,b] * Y[n,c]", "exchanging a and c .* only in a,b"),
        ("K[n,a] = X[n,a]", "n has extent 9 and a has extent 5"),
        ("K[I[a],b] += A[a,b]", "gather"),
        ("K = X[n,a]", "one or more modes"),
    ],
)
def test_a_result_that_is_not_symmetric_is_refused(source, words):
    operands = SPECS | {"K": symmetric_spec(2, 5)} if "+=" in source else {**SPECS, "K": None}
    with pytest.raises(tc.Error, match=words):
        plan(source, {name: v for name, v in operands.items() if v}, formats=PACKED)


def test_other_refusals():
    X = random_dense(4, 3)
    with pytest.raises(TypeError, match="K is symmetric, so it cannot go into out"):
        tc.compile(moment("ab"), formats=PACKED)(X=X, out=np.empty((3, 3)))
    with pytest.raises(TypeError, match="must be a SymmetricTensor"):
        tc.compile("s = K[a,a]", formats=PACKED)(K=X.T @ X)
    with pytest.raises(TypeError, match="must be a SymmetricTensor"):
        tc.compile("K[a,b] += X[n,a] * X[n,b]", formats=PACKED)(K=X.T @ X, X=X)
    with pytest.raises(TypeError, match="used as an index"):
        tc.evaluate("y[a] = X[a,I[b,c]]", X=X, I=tc.asarray(np.ones((2, 2), int), "symmetric"))
    with pytest.raises(ValueError, match="equal extent"):
        tc.Spec((3, 4), format="symmetric")


@pytest.mark.parametrize("order", [2, 3, 4, 6])
def test_a_moment_costs_its_unique_entries(order):
    rows, unique = 10_000, math.comb(24 + order - 1, order)
    flops = plan(moment("abcdef"[:order]), {"X": tc.Spec((rows, 24))}, formats=PACKED).flops
    assert 2 * rows * unique <= flops <= 3.5 * rows * unique


def test_a_sparse_row_costs_its_sorted_tuples():
    rows, length = 1000, 8
    columns = (np.arange(rows)[:, None] + 5 * np.arange(length)) % 40
    X = tc.sparse((np.arange(rows).repeat(length), columns.ravel()), np.ones(rows * length))
    terms = rows * math.comb(length + 3, 4)
    assert plan(moment("abcd"), {"X": X}, formats=PACKED).flops < 3 * terms
    assert plan(moment("abcd"), {"X": X}).flops < 3 * terms


CENTRED = "m[a] = sum[n](X[n,a]) / size(n); Y[n,a] = X[n,a] - m[a]"


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("formats", [PACKED, None])
@pytest.mark.parametrize(
    "source",
    [
        moment("abcd") + " / size(n)",
        f"{CENTRED}; {moment('abcd', 'Y[n,{0}]')}",
        f"{CENTRED}; s[a] = sum[n](Y[n,a]^2); Z[n,a] = Y[n,a] / s[a]; {moment('abc', 'Z[n,{0}]')}",
        "T[n,a,b] = X[n,a] * X[n,b]; K[a,b,c,d] = T[n,a,b] * T[n,c,d]",
    ],
)
def test_memory_does_not_grow_with_the_rows(source, formats, dtype):
    assert plan(source, {"X": tc.Spec((10**8, 20), dtype)}, formats=formats).temporary_bytes < 1e7


@pytest.mark.parametrize("rows", [2000, 10**6])
@pytest.mark.parametrize("work", ["exp(S[n,a])", "X[n,a]^1.5", "X[n,a] + S[n,a]", "X[I[n],a]"])
def test_dear_work_on_the_rows_is_done_once(work, rows):
    operands = {"X": tc.Spec((rows, 40)), "S": tc.Spec((rows, 40), format="csr", nnz=rows)}
    source = f"Y[n,a] = {work}; {moment('abc', 'Y[n,{0}]')}"
    steps = plan(source, operands | {"I": tc.Spec((rows,), "int64")}).to_dict()["steps"]
    (body,) = (step["body"] for step in steps if "sum[n]" in step.get("body", ""))
    assert not re.search(r"\b[XS]\**\[", body)


def test_a_mapped_file_is_read_in_place(tmp_path):
    np.save(tmp_path / "X.npy", random_dense(2_200_000, 2))
    X, kernel = np.load(tmp_path / "X.npy", "r"), tc.compile(moment("abc"), formats=PACKED)
    kernel(X=X)
    tracemalloc.start()
    K = kernel(X=X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4
    assert K[1, 0, 1] == pytest.approx(X[:, 0] @ X[:, 1] ** 2)


@pytest.mark.parametrize(
    ("source", "flops_an_entry"),
    [
        ("s = K[a,b,c,d] * L[d,c,a,b]", 4),
        ("s = K[a,b,c,d] * v[a] * v[b] * v[c] * v[d]", 5),
        ("s = max[a,b,c,d](abs(K[a,b,c,d]))", 4),
        ("R[a,b,c] = K[a,b,c,d] * v[d]", 9),
        ("R[a] = K[a,b,c,d] * v[b] * v[c] * v[d]", 9),
        ("R[a] = K[a,b,c,d] * u[b] * v[c] * w[d]", 9),
        ("R[r,a,b,c] = K[a,b,c,d] * U[r,d]", 9 * 10),
        ("R[a,e] = K[a,b,c,d] * K[e,b,c,d]", 9 * 60),
    ],
)
def test_a_symmetric_operand_is_never_expanded(source, flops_an_entry):
    operands = dict.fromkeys("KL", symmetric_spec(4, 60)) | dict.fromkeys("uvw", tc.Spec((60,)))
    planned, unique = plan(source, operands | {"U": tc.Spec((10, 60))}), math.comb(63, 4)
    assert planned.flops <= flops_an_entry * unique
    assert planned.temporary_bytes <= 4.5 * 8 * unique


@pytest.mark.parametrize(
    "source", ["R[a,b,z] = K[a,b,c,d] * W[c,d,z]", "R[a,b,y,z] = K[a,b,c,d] * K[y,z,c,d]"]
)
def test_no_copy_sets_two_modes_apart(source):
    planned = plan(source, {"K": symmetric_spec(4, 50), "W": tc.Spec((50, 50, 64))})
    assert "Unfold" not in str(planned)


def test_an_unknown_node_proves_nothing():
    extents, dtype = {"a": 3, "b": 3, "c": 3}, np.dtype(float)
    assert symmetric_indices(Orderings(("a", "c"), dtype), "ab", extents, lambda _: ()) == []


def test_a_memory_limit_rules_out_copies_and_private_results():
    source, K = "G[a,e] = K[a,b,c,d] * K[e,b,c,d]", random_symmetric(4, 14)
    assert "Unfold K" in str(plan(source, {"K": K}))
    for limit in (None, 0):
        assert_matches_reference(source, {"K": K}, memory_limit=limit)
    assert plan(source, {"K": K}, memory_limit=0).temporary_bytes == 0


def test_one_array_under_several_names_in_calls_of_any_order():
    X, Y = (random_dense(60, 5, seed=seed) for seed in range(2))
    kernel = tc.compile("K[a,b,c] = A[n,a] * B[n,b] * C[n,c]", reproducible=True)
    assert "B is the same tensor as A" in str(kernel.plan(A=X, B=X[:], C=Y))
    assert "symmetric" not in str(kernel.plan(A=X, B=X.copy(), C=Y))
    for A, B, C in [(X, X, X), (X, X[:], X), (X, Y, X), (Y, Y, Y), (X, Y, X.copy())] * 2:
        expected = np.einsum("na,nb,nc->abc", A, B, C)
        np.testing.assert_allclose(kernel(A=A, B=B, C=C), expected)
        np.testing.assert_allclose(tc.einsum("na,nb,nc->abc", A, B, C), expected)


def test_distinct_arrays_do_not_reuse_a_symmetric_plan():
    X, kernel = random_dense(4, 3), tc.compile("K[a,b] = A[n,a] * B[n,b]", formats=PACKED)
    for _ in range(3):
        np.testing.assert_allclose(kernel(A=X, B=X), X.T @ X)
    with pytest.raises(ValueError, match=r"a and b .* A and B are different tensors"):
        kernel(A=X, B=X.copy())


def test_one_foreign_matrix_under_several_names():
    X = scipy.sparse.random_array((50, 7), density=0.3, format="csr", rng=0)
    kernel = pickle.loads(pickle.dumps(tc.compile("K[a,b] = A[n,a] * B[n,b]", formats=PACKED)))
    np.testing.assert_allclose(kernel(A=X, B=X).to_dense(), (X.T @ X).toarray())


@pytest.mark.parametrize(("shape", "step"), [((3000, 12), "Expand K"), ((300, 30_000), "unique")])
def test_a_sparse_result_is_expanded_to_its_whole_pattern(shape, step):
    X = random_sparse((shape[0], min(shape[1], 12)), 9000, format="csr")
    spread = shape[1] // X.shape[1]
    wide = tc.sparse((X.coords[0], X.coords[1] * spread), X.values, shape, "csr")
    kernel = tc.compile(moment("abc"))
    assert step in str(kernel.plan(X=wide))
    K, expected = kernel(X=wide), tc.reference(moment("abc"), X=X)
    assert K.nnz == np.count_nonzero(expected)
    np.testing.assert_array_equal(K.values, expected[tuple(c // spread for c in K.coords)])


def test_a_central_moment_of_a_sparse_matrix():
    """A full column may have any mean. A nearly full one costs the digits of the row count."""
    dense = random_sparse((2000, 9), 1500).to_dense()
    dense[:, 3] = 1e7 + random_dense(2000)
    operands = {"X": tc.asarray(dense, "csr"), "m": dense.mean(0)}
    source = moment("abcd", "(X[n,{0}] - m[{0}])")
    planned = plan(source, operands, formats=PACKED)
    assert len(planned.to_dict()["steps"]) <= 12
    assert planned.flops < 2000 * math.comb(12, 4) / 2
    centred = dense - operands["m"]
    expected = np.einsum("na,nb,nc,nd->abcd", *[centred] * 4)
    np.testing.assert_allclose(tc.compile(source, formats=PACKED)(operands), expected, atol=1e-9)
    dense[0, 3] = 0
    operands = {"X": tc.asarray(dense, "csr"), "m": dense.mean(0)}
    expected = np.einsum("na,nb,nc,nd->abcd", *[dense - operands["m"]] * 4)
    K = tc.compile(source, formats=PACKED)(operands)
    np.testing.assert_allclose(K, expected, atol=2000 * 1e-14 * expected.max())


def test_a_weighted_central_moment_keeps_its_digits():
    """The absent rows have no weight, so no term is as large as the mean."""
    dense, w = np.zeros((4000, 8)), np.zeros(4000)
    dense[:500], w[:500] = 1e6 + random_dense(500, 8), random_dense(500)
    m, source = (
        dense[:500].mean(0),
        moment("abcd", "(X[n,{0}] - m[{0}])").replace("]((", "](w[n] * ("),
    )
    K = tc.compile(source, formats=PACKED)(X=tc.asarray(dense, "csr"), m=m, w=w)
    np.testing.assert_allclose(K, np.einsum("n,na,nb,nc,nd->abcd", w, *[dense - m] * 4), atol=1e-10)


def test_the_ready_made_operations():
    K, v, U = random_symmetric(3, 6), random_dense(6), random_dense(4, 6)
    dense, out = K.to_dense(), np.empty((6, 6))
    for _ in range(3):
        np.testing.assert_allclose(tc.ttv(K, v, 1), dense @ v)
        assert tc.einsum("abc,c->ab", K, v, out=out) is out
    np.testing.assert_allclose(out, dense @ v)
    np.testing.assert_allclose(tc.ttm(K, U, 0), np.tensordot(U, dense, 1))
    np.testing.assert_allclose(tc.tensordot(K, K, 3), (dense**2).sum())
    assert tc.transpose(K) is K


@pytest.mark.parametrize("format", ["dense", "coo"])
def test_formats_can_expand_an_operand(format):
    operands = {"K": random_symmetric(3, 4), "v": random_dense(4)}
    assert_matches_reference("y[a] = K[a,b,b] * v[b]", operands, formats={"K": format})
