"""Small inputs of the kinds that break tensor libraries: a shared list, and one of each kind."""

import json

import numpy as np
import pytest
import scipy.sparse
from support import assert_matches_reference, dense, random_dense, random_sparse

import tcompiler as tc


def numbers(nested, dtype):
    """Complex and non-finite values are written as strings."""
    return np.array(nested, object).astype(dtype)


def laid_out(array, layout):
    match layout:
        case "C" | "F":
            return array.copy(layout)
        case "reversed":
            return np.flip(np.flip(array).copy())
        case "strided":
            return array.repeat(2, axis=-1)[..., ::2]
        case "readonly":
            return np.broadcast_to(array, array.shape)
    raise AssertionError(layout)


def tensor_of(given):
    shape, dtype = given["shape"], given["dtype"]
    if "coords" not in given:
        return laid_out(numbers(given["data"], dtype).reshape(shape), given.get("layout", "C"))
    coords = np.array(given["coords"], np.int64).reshape(-1, len(shape)).T
    return tc.sparse(coords, numbers(given["values"], dtype), shape, given.get("format"))


def result_of(case):
    source, operands = case["expression"], {o["name"]: tensor_of(o) for o in case["operands"]}
    out = operands.get(case.get("out"))
    if case["call"] == "einsum":
        result = tc.einsum(source, *operands.values(), out=out)
    elif format := case.get("output_format"):
        result = tc.compile(source, formats={source.partition("[")[0]: format})(operands, out=out)
        assert tc.asarray(result, format) is result
    else:
        result = tc.evaluate(source, operands, out=out)
    assert out is None or result is out
    return result


def check(case):
    expected = case["expected"]
    if expected.get("error"):
        with pytest.raises(tc.Error) as caught:
            result_of(case)
        assert all(word in str(caught.value) for word in expected["mentions"])
        return
    got, want = result_of(case), tensor_of(expected)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if isinstance(want, tc.SparseTensor):
        np.testing.assert_array_equal(got.coords, want.coords)
        got, want = got.values, want.values
    if want.dtype.kind in "fc":
        np.testing.assert_allclose(dense(got), want, rtol=1e-14)
    else:
        np.testing.assert_array_equal(dense(got), want)


def test_the_shared_cases(shared, subtests):
    cases = json.loads((shared / "cases.json").read_text())
    assert cases
    for case in cases:
        with subtests.test(case["id"]):
            check(case)


def S(*shape, entries=7, seed=0, **options):
    return random_sparse(shape, entries, seed, **options)


D = random_dense
GAPS = tc.sparse(([0, 0, 3], [1, 4, 2]), [2.0, -1.0, 3.0], (5, 5), "csr")
NOT_FINITE = np.array([np.nan, 1, np.inf, -np.inf, 2])

# Each kind of fault: a program, its operands, and the format of its result R.
KINDS = {
    "an addend counts once, in empty rows too": (
        "R[i] = b[i] + A[i,j] * x[j]",
        {"A": GAPS, "x": D(5), "b": D(5, seed=1)},
        None,
    ),
    "a sum along different indices fills rows and columns": (
        "R[i,j] = u[j] - v[i]",
        {"u": S(6, entries=2), "v": S(5, entries=2, seed=1)},
        "csr",
    ),
    "diagonals of sparse slices": ("R[i,b] = X[i,b,i]", {"X": S(3, 4, 3, entries=20)}, None),
    "one operand read in several ways": (
        "R[i,j] = A[j,i] * A[i,j] - A[i,j]",
        {"A": S(4, 4, entries=10, format="csc")},
        "csc",
    ),
    "three sparse factors, the last transposed": (
        "R[i,j] = A[i,k] * W[k,l] * A[j,l]",
        {"A": GAPS, "W": S(5, 5, entries=15, format="csr")},
        "csr",
    ),
    "the outermost stored mode is summed": (
        "R[a,b,c] = X[i,a] * Y[i,b,c]",
        {"X": S(4, 2, format="csf"), "Y": S(4, 2, 2, entries=12, format="csf")},
        "csf",
    ),
    "patterns that never meet": (
        "R[i,k] = A[i,j] * B[j,k]",
        {"A": GAPS, "B": tc.sparse(([0, 3], [1, 0]), 1.0, (5, 2))},
        "dcsr",
    ),
    "the innermost stored mode is kept": (
        "R[k,r] = B[j,r] * X[i,j,k] * A[i,r]",
        {"X": S(3, 4, 5, entries=20, format="csf"), "A": D(3, 2), "B": D(4, 2).copy("F")},
        None,
    ),
    "storage orders that conflict": (
        "R[i,j] = A[j,i] + B[i,j]",
        {"A": S(3, 6, format="csr"), "B": S(6, 3, format="csr")},
        "csr",
    ),
    "entries of a subtrahend alone": (
        "R[i] = u[i] - v[i]",
        {"u": tc.sparse([[0, 1]], 5.0, [6]), "v": tc.sparse([[1, 4, 5]], 2.0, [6])},
        None,
    ),
    "absence annihilates what is not finite": (
        "R[i] = A[i,j] * x[j]",
        {"A": GAPS, "x": NOT_FINITE},
        None,
    ),
    "unsorted and repeated coordinates under a product": (
        "R[i,j] = A[i,j] * A[i,j]",
        {"A": scipy.sparse.coo_array(([1.0, 2, 3, -5], ([1, 0, 1, 0], [2, 1, 2, 1])))},
        None,
    ),
    "negative strides": ("R[j] = A[i,j] * x[i]", {"A": D(3, 9)[::-1, ::-2], "x": D(3)[::-1]}, None),
    "a function that does not keep zero": ("R[i,j] = sigmoid(A[i,j])", {"A": GAPS}, None),
    "the branch of where that is not taken": (
        "R[i,j] = where(A[i,j] > 0, A[i,j], x[j])",
        {"A": GAPS, "x": NOT_FINITE},
        None,
    ),
    "a middle mode of five, in mixed layouts": (
        "R[j,r] = X[i,j,k,l,m] * A[i,r] * B[k,r] * C[l,r] * E[m,r]",
        {
            "X": D(3, 2, 4, 2, 3).transpose(1, 2, 0, 4, 3),
            "A": laid_out(D(2, 3), "readonly"),
            "B": laid_out(D(3, 3), "strided"),
            "C": laid_out(D(3, 3, seed=1), "F"),
            "E": laid_out(D(2, 3, seed=1), "reversed"),
        },
        None,
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_programs(kind):
    source, operands, format = KINDS[kind]
    result = assert_matches_reference(source, operands, formats=format and {"R": format})
    assert format is None or result.format == format


EINSUM_KINDS = {
    "a label of extent one beside an ellipsis": ("b...i,bi->...b", D(1, 2, 3), S(4, 3)),
    "a scalar intermediate stays an integer": (
        "i,j,j->i",
        np.array([3, -1], "int8"),
        *[np.array([2**30 + 1, 5])] * 2,
    ),
    "a masked sum wraps": ("ij,j->i", np.full((2, 3), 200, "uint8"), np.array([True, False, True])),
    "a product of bools": ("ij,jk", S(3, 3, dtype="bool"), np.ones((3, 2), bool)),
    "modes of extent zero": ("ij,jk", S(2, 0, entries=0), S(0, 3, entries=0)),
    "complex types of two widths": (
        "ij,kj",
        tc.sparse(([0, 1], [1, 1]), np.array([1 + 2j, -3j], "complex64")),
        tc.sparse(([0, 1], [1, 0]), [2 - 1j, 4j]),
    ),
}


@pytest.mark.parametrize("kind", EINSUM_KINDS)
def test_contractions(kind):
    string, *operands = EINSUM_KINDS[kind]
    want, got = np.einsum(string, *map(dense, operands)), dense(tc.einsum(string, *operands))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    if want.dtype.kind == "f":
        np.testing.assert_allclose(got, want, rtol=1e-14)
    else:
        np.testing.assert_array_equal(got, want)


def test_conflicting_extents_are_named():
    with pytest.raises(ValueError, match=r"index k has extent 5 .* extent 8"):
        tc.evaluate("R[i,j] = A[i,k] * B[k,j]", A=GAPS, B=S(8, 2))


def test_out_is_an_operand():
    square, scale = np.arange(9.0).reshape(3, 3), np.array(2.0)
    want = square @ square
    assert tc.einsum("ij,jk", square, square, out=square) is square
    np.testing.assert_array_equal(square, want)
    assert tc.einsum(",ii", scale, square, out=scale) is scale
    assert scale == 2 * np.trace(want)


def test_coordinates_beyond_32_bits_and_cells_beyond_64():
    far = 2**32 + 3
    X = tc.sparse(
        ([1, 0, 1], [far, 3, far], [3, far, 3 + 2**32 * 2]), [1.0, 2, 4], (2, 2**40, 2**40)
    )
    Y = tc.einsum("ijk,i->kj", X, [10.0, 100.0])
    assert np.array_equal(Y.coords, [[3, far, 3 + 2**33], [far, 3, far]])
    assert Y.values.tolist() == [100, 20, 400]
