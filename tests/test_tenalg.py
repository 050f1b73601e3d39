"""The operations with TensorLy's names, against TensorLy's own."""

import numpy as np
import pytest
import scipy.sparse
import tensorly as tl
from support import dense, random_dense
from tensorly.tenalg import core_tenalg as core

import tcompiler as tc

SHAPE = (3, 4, 5)


def operands(dtype="float64"):
    """A tensor with many zeros, and a matrix of two columns for each mode."""
    X = random_dense(*SHAPE, dtype=dtype) * (np.arange(60).reshape(SHAPE) % 3 == 1)
    return X, [random_dense(n, 2, seed=n, dtype=dtype) for n in SHAPE]


def assert_same(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    tolerance = 1000 * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(dense(result), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("format", ["dense", "coo", "csf(2,0,1)", "compressed,compressed,dense"])
@pytest.mark.parametrize("mode", [0, 1, -1])
def test_unfold_fold_and_vectorize(format, mode):
    X, _ = operands()
    given = tc.asarray(X, format)
    M, vector = tc.unfold(given, mode), tc.tenalg.vectorize(given)
    folded = tc.fold(M, mode, SHAPE)
    assert type(M) is type(vector) is type(folded) is type(given)
    assert_same(M, tl.unfold(X, mode))
    assert_same(vector, tl.tensor_to_vec(X))
    assert_same(folded, X)


def test_reshaping_gives_views_and_takes_any_layout():
    X, _ = operands()
    assert all(np.shares_memory(X, tc.unfold(X, mode)) for mode in (0, 2))
    assert_same(tc.tenalg.vectorize(X.T), X.T.ravel())
    assert_same(tc.unfold(X[0, 0], 0), X[0, 0, :, None])
    assert tc.unfold(X[:, :0], 1).shape == (0, 15)
    assert tc.tenalg.vectorize(2.0).tolist() == [2]
    assert_same(tc.tenalg.vectorize(tc.asarray(X[0], "bsr(2,2)")), X[0].ravel())
    assert_same(tc.tenalg.vectorize(tc.asarray(np.eye(3), "symmetric")), np.eye(3).ravel())


def test_extents_up_to_the_largest_and_no_further():
    n = 3 * 10**9
    X = tc.sparse(([n - 1], [n - 2], [n - 3]), [7.0], (n, n, n))
    M = tc.unfold(X, 1)
    assert [int(column[0]) for column in M.coords] == [n - 2, (n - 1) * n + n - 3]
    assert [int(column[0]) for column in tc.fold(M, 1, X.shape).coords] == [n - 1, n - 2, n - 3]
    A = tc.sparse(([n - 1], [1]), [2.0], (n, 2))
    for product, column in ((tc.kronecker, 3), (tc.khatri_rao, 1)):
        result = product([A, A])
        assert ([int(c[0]) for c in result.coords], [*result.values]) == ([n * n - 1, column], [4])
        with pytest.raises(tc.Error, match="largest extent"):
            product([A, A, A])
    with pytest.raises(tc.Error, match="largest extent"):
        tc.tenalg.vectorize(X)


CALLS = {
    "kronecker": lambda on, X, U: on.kronecker(U, skip_matrix=1, reverse=True),
    "khatri_rao": lambda on, X, U: on.khatri_rao(U, weights=U[0][0], mask=X),
    "mode_dot": lambda on, X, U: on.mode_dot(X, U[1], 1, transpose=True),
    "multi_mode_dot": lambda on, X, U: on.multi_mode_dot(X, U, skip=0, transpose=True),
    "inner": lambda on, X, U: on.inner(X, U[2], n_modes=1),
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
@pytest.mark.parametrize("name", CALLS)
def test_element_types(name, dtype):
    assert_same(CALLS[name](tc.tenalg, *operands(dtype)), CALLS[name](core, *operands(dtype)))


@pytest.mark.parametrize("name", CALLS)
def test_a_sparse_tensor(name):
    X, U = operands()
    assert_same(CALLS[name](tc.tenalg, tc.asarray(X, "coo"), U), CALLS[name](core, X, U))


@pytest.mark.parametrize(
    "call",
    [
        lambda on, X, U: on.kronecker([U[0][0], X, U[1]]),
        lambda on, X, U: on.kronecker([U[0][:2]] * 10),
        lambda on, X, U: on.kronecker(U[:1]),
        lambda on, X, U: on.khatri_rao(X[:2]),
        lambda on, X, U: on.khatri_rao(U, skip_matrix=0),
        lambda on, X, U: on.mode_dot(X, X[0, 1], -1),
        lambda on, X, U: on.multi_mode_dot(X, [X[0, 1], U[0].T], modes=[2, 0]),
        lambda on, X, U: on.multi_mode_dot(X, [U[2].T, U[0].T], modes=[2, 0], skip=1),
        lambda on, X, U: on.multi_mode_dot(X, [U[1].T, U[2]], modes=[1, 1]),
        lambda on, X, U: on.multi_mode_dot(X, [each[:, 0] for each in U]),
        lambda on, X, U: on.inner(X, X),
        lambda on, X, U: on.outer([U[0], X[0, 1]]),
    ],
)
def test_conventions(call):
    assert_same(call(tc.tenalg, *operands()), call(core, *operands()))


def test_what_tensorly_lacks():
    _, U = operands()
    assert_same(tc.hadamard([U[0], None, U[0], U[0]], 1), U[0] ** 3)
    assert_same(tc.khatri_rao(U, reverse=True), core.khatri_rao(U[::-1]))
    assert_same(tc.khatri_rao(U[:1], weights=U[1][0]), U[0] * U[1][0])
    assert_same(tc.khatri_rao([U[0][0], U[1][0]]), np.kron(U[0][0], U[1][0])[:, None])
    assert_same(tc.tenalg.inner(U[0], U[1][0], 0), np.multiply.outer(U[0], U[1][0]))


def test_products_of_sparse_factors_are_sparse():
    X, _ = operands()
    A, B = X[0], random_dense(4, 5)
    for product, expected in (
        (tc.kronecker, np.kron(A, B)),
        (tc.khatri_rao, core.khatri_rao([A, B])),
        (tc.hadamard, A * B),
    ):
        result = product([scipy.sparse.csr_array(A), B], target=tc.CPU(1))
        assert result.nnz == np.count_nonzero(expected)
        assert_same(result, expected)
    vector = tc.kronecker([tc.sparse([[10**12]], [2.0]), [1.0, 3.0]])
    assert (vector.shape, vector.values.tolist()) == ((2 * 10**12 + 2,), [2, 6])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, U: tc.unfold(X, 3), "mode 3 is out of range"),
        (lambda X, U: tc.unfold(X, 1.0), "mode is an integer"),
        (lambda X, U: tc.unfold(X, 0, target="gpu"), "target"),
        (lambda X, U: tc.fold(X[0], 0, SHAPE), r"to \(3, 20\)"),
        (lambda X, U: tc.kronecker(U[0], U[1]), "matrices is a list"),
        (lambda X, U: tc.kronecker([]), "nothing to multiply"),
        (lambda X, U: tc.kronecker(U, -1), "no position"),
        (lambda X, U: tc.khatri_rao([U[0], X[0]]), "matrix0 has 2 columns, and matrix1 has 5"),
        (lambda X, U: tc.khatri_rao([U[0], X]), "matrix1 must be a matrix"),
        (lambda X, U: tc.khatri_rao(U, 1), "weights has shape"),
        (lambda X, U: tc.khatri_rao(U, mask=X[0]), "there are 60 rows"),
        (lambda X, U: tc.hadamard(U), r"matrix1 has shape \(4, 2\)"),
        (lambda X, U: tc.mode_dot(X, U[0], 0), "extent 3, and matrix_or_vector has 2 columns"),
        (lambda X, U: tc.mode_dot(X, X, 0), "a matrix or a vector"),
        (lambda X, U: tc.multi_mode_dot(X, U, modes=[0]), "3 factors"),
        (lambda X, U: tc.multi_mode_dot(X, [X[0, 0]] * 2, modes=[2, 2]), "already removed"),
        (lambda X, U: tc.tenalg.inner(X, X[0]), "must be equal"),
        (lambda X, U: tc.tenalg.inner(X, X, 1), "do not meet"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tc.Error, match=message):
        call(*operands())
