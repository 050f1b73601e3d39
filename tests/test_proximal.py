"""The proximal operators, against their definitions by NumPy's SVD."""

import numpy as np
import pytest

import tcompiler as tc

SHAPE = (6, 20)


def with_singular_values(values, dtype=float, shape=SHAPE):
    rng = np.random.default_rng(1)
    parts = [1, 1j] if np.dtype(dtype).kind == "c" else [1]
    U, V = (np.linalg.qr(rng.standard_normal((n, 6, len(parts))) @ parts)[0] for n in shape)
    return ((U * values) @ V.conj().T).astype(dtype)


def thresholded(M, threshold):
    U, s, Vh = np.linalg.svd(M, full_matrices=False)
    return (U * np.maximum(s - threshold, 0)) @ Vh


SPECTRA = {
    "even": [6, 5, 4, 3, 2, 1],
    "graded": [1, 1e-3, 1e-6, 1e-9, 1e-12, 1e-15],
    "deficient": [3, 2, 0, 0, 0, 0],
    "zero": [0] * 6,
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "complex128"])
def test_soft_thresholding(dtype):
    X = with_singular_values(SPECTRA["even"], dtype)
    result = tc.soft_thresholding(X, np.float64(0.3))
    assert result.dtype == dtype
    np.testing.assert_allclose(result, np.sign(X) * np.maximum(abs(X) - 0.3, 0), atol=1e-6)


def test_soft_thresholding_broadcasts_and_keeps_a_pattern():
    X = tc.sparse(([0, 1, 1], [0, 0, 2]), [3.0, -4.0, 0.5], (2, 10**12))
    result = tc.soft_thresholding(X, [[1], [2]])
    assert (result.shape, result.values.tolist()) == (X.shape, [2, -2, 0])
    assert tc.soft_thresholding(np.array([1, 5], np.uint8), 2).tolist() == [0, 3]
    assert tc.soft_thresholding(-3.0, 1) == -2


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize("threshold", [0, 1e-10, 1e-4, 2.5, np.inf, np.arange(6) / 8])
def test_svd_thresholding_is_as_accurate_as_an_svd(spectrum, threshold):
    M = with_singular_values(SPECTRA[spectrum])
    result = tc.svd_thresholding(M, threshold)
    np.testing.assert_allclose(result, thresholded(M, threshold), rtol=0, atol=1e-13)


@pytest.mark.parametrize("spectrum", SPECTRA)
@pytest.mark.parametrize(("dtype", "shape"), [(float, SHAPE), (float, (6, 6)), (complex, (20, 6))])
def test_procrustes_is_orthonormal_and_nearest(spectrum, dtype, shape):
    M = with_singular_values(SPECTRA[spectrum], dtype, shape)
    P = tc.procrustes(M)
    np.testing.assert_allclose(np.linalg.svd(P, compute_uv=False), 1, rtol=1e-13)
    U, s, Vh = np.linalg.svd(M, full_matrices=False)
    np.testing.assert_allclose(
        P @ (Vh.conj().T * s) @ Vh if len(M) > 6 else (U * s) @ U.T @ P, M, atol=1e-13
    )


@pytest.mark.parametrize("scale", [1e-300, 1e300])
def test_entries_whose_squares_are_out_of_range(scale):
    M = with_singular_values(SPECTRA["even"])
    np.testing.assert_allclose(tc.procrustes(M * scale), tc.procrustes(M), atol=1e-13)
    result = tc.svd_thresholding(M * scale, 2.5 * scale) / scale
    np.testing.assert_allclose(result, thresholded(M, 2.5), atol=1e-13)


def test_sparse_single_and_empty_matrices():
    M = with_singular_values(SPECTRA["even"], "float32")
    result = tc.svd_thresholding(tc.asarray(M, "csr"), 2.5)
    assert result.dtype == "float32"
    np.testing.assert_allclose(result, thresholded(M, 2.5), atol=1e-5)
    empty = np.ones((0, 3))
    assert tc.procrustes(empty).shape == tc.svd_thresholding(empty, 1).shape == (0, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda M: tc.soft_thresholding(M, -1), "zero or more, not -1"),
        (lambda M: tc.soft_thresholding(M, np.full(20, np.nan)), "zero or more, not nan"),
        (lambda M: tc.soft_thresholding(M, 1j), "must be real"),
        (lambda M: tc.soft_thresholding(M, np.ones(6)), "does not broadcast"),
        (lambda M: tc.soft_thresholding(M, None), "threshold"),
        (lambda M: tc.svd_thresholding(M, np.ones(20)), "6 singular values"),
        (lambda M: tc.svd_thresholding(M * np.nan, 1), "NaN or infinity"),
        (lambda M: tc.procrustes(M * np.inf), "NaN or infinity"),
        (lambda M: tc.procrustes(M[0]), "two modes"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tc.Error, match=message):
        call(np.ones(SHAPE))
