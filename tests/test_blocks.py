"""Matrices in blocks: as a format that users ask for, and as one that the planner picks."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from support import assert_matches_reference, random_dense, random_sparse

import tcompiler as tc
from tcompiler.cli import main

SPMV = "y[i] = A[i,j] * x[j]"


def nearly_full_blocks(size=4, missing=0.1):
    """Its last blocks reach past its edges."""
    rng = np.random.default_rng(0)
    pattern = np.kron(rng.random((150, 130)) < 0.15, np.ones((size, size), bool))[:-1, :-2]
    where = np.nonzero(pattern & (rng.random(pattern.shape) >= missing))
    return tc.sparse(where, 1 + rng.random(len(where[0])), pattern.shape, "csr")


def kinds(plan):
    return [step["kind"] for step in plan.to_dict()["steps"]]


@pytest.mark.parametrize("format", ["bsr(4,4)", "bsr(2,3)", "bsc(5,1)", "bsr(1,1)", "bsr(64,64)"])
def test_padding_is_no_entry(format):
    plain = tc.sparse([[0, 0, 5, 6], [1, 8, 3, 3]], [1.0, 0.0, 2.0, 3.0], (7, 9))
    blocked = plain.to_format(format)
    for tensor in (blocked, pickle.loads(pickle.dumps(blocked))):
        assert (tensor.format, tensor.nnz) == (format, 4)
        np.testing.assert_array_equal(tensor.coords, plain.coords)
        np.testing.assert_array_equal(tensor.values, plain.values)
        np.testing.assert_array_equal(tensor.to_dense(), plain.to_dense())
    np.testing.assert_array_equal(tc.transpose(blocked).to_dense(), plain.to_dense().T)


@pytest.mark.parametrize("format", ["bsr", "bsr(4)", "bsr(0,4)", "bsr(4,4,4)", "bsr(4,99999)"])
def test_a_block_needs_two_sizes(format):
    with pytest.raises(ValueError, match="rows and columns of a block"):
        random_sparse((8, 8), 5).to_format(format)


@pytest.mark.parametrize("source", [SPMV, "y[j] = A[i,j] * x[i]"])
def test_the_planner_picks_blocks_that_are_full_enough(source):
    kernel = tc.compile(source, reproducible=True)
    for A, picked in (
        (nearly_full_blocks(), True),
        (nearly_full_blocks(missing=0.6), False),
        (random_sparse((599, 518), 40_000, format="csr"), False),
    ):
        operands = {"A": A, "x": random_dense(A.shape["x[j]" in source])}
        assert ("bsr(4,4)" in str(kernel.plan(operands))) == picked
        assert_matches_reference(source, operands, reproducible=True)


@pytest.mark.parametrize("options", [{"reproducible": True}, {"formats": {"A": "bsr(4,4)"}}])
@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_padding_stays_absent_against_nan_and_infinity(special, options):
    A = nearly_full_blocks()
    x = random_dense(A.shape[1])
    x[::97] = special
    assert "blocked" in kinds(tc.compile(SPMV, **options).plan(A=A, x=x))
    y = tc.compile(SPMV, **options)(A=A, x=x)
    assert 0 < np.isfinite(y).sum() < len(y)
    np.testing.assert_allclose(y, A.to_scipy() @ x)


@pytest.mark.parametrize(
    "source",
    [
        "Y[i,r] = A[i,j] * B[j,r]",
        "Y[j,i] = sum[r](A[i,j] / B[j,r])",
        "y = A[i,j] * B[j,0]",
        "Y[i,k] = A[i,j] * A[k,j] + sum[j,r](B[j,r])",
        "y[j] = max[i](-A[i,j]) * B[j,1]",
    ],
)
def test_any_expression_reads_blocks(source):
    operands = {"A": random_sparse((11, 7), 40, format="bsr(4,3)"), "B": random_dense(7, 5)}
    assert_matches_reference(source, operands)


def test_a_result_in_blocks():
    A = random_sparse((10, 10), 25)
    C = assert_matches_reference("C[i,j] = A[i,k] * A[k,j]", {"A": A}, formats={"C": "bsr(3,3)"})
    assert (C.format, C.nnz) == ("bsr(3,3)", (A.to_scipy() @ A.to_scipy()).nnz)
    assert scipy.sparse.issparse(C.to_scipy())


@pytest.mark.parametrize("suffix", ["npz", "mtx", "tns"])
def test_files_hold_entries_and_not_padding(suffix, tmp_path):
    A = random_sparse((7, 9), 12, format="bsr(2,4)")
    tc.write(path := tmp_path / f"A.{suffix}", A)
    back = tc.read(path)
    np.testing.assert_array_equal((*back.coords, back.values), (*A.coords, A.values))
    assert (back.format == A.format) == (suffix == "npz")


def test_the_command_shows_entries_and_not_padding(tmp_path, capsys):
    tc.write(path := tmp_path / "A.tns", tc.sparse([[1, 5], [2, 0]], [3.0, 4.0]))
    assert main(["run", "C[i,j] = 2 * A[i,j]", f"A={path}", "--format", "C=bsr(4,2)"]) == 0
    shown = capsys.readouterr().out
    assert all(part in shown for part in ("min 6", "C[1,2] = 6", "C[5,0] = 8"))


def test_scipy_blocks_are_read_where_they_lie():
    A = scipy.sparse.bsr_array(random_sparse((12, 9), 30).to_scipy(), blocksize=(4, 3))
    operands = {"A": A, "x": random_dense(9)}
    assert tc.asarray(A).format == "bsr(4,3)"
    assert kinds(tc.compile(SPMV).plan(operands)) == ["blocked"]
    np.testing.assert_allclose(tc.evaluate(SPMV, operands), A @ operands["x"])
