"""The tensors of SciPy, pydata/sparse, PyTorch and pyttb, as operands and as conversions."""

import gc
from unittest import mock

import numpy as np
import pytest
import pyttb
import scipy.sparse
import sparse as pydata
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import dense, random_sparse, run_python

import tcompiler as tc
from tcompiler.kernel import on_cpu
from tcompiler.kernel.door import admit_tensor
from tcompiler.storage.elements import ELEMENT_TYPES

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .*(beta state|invariant checks)")

A = random_sparse((4, 6), 12).to_dense()
T = random_sparse((3, 4, 6), 30).to_dense()
STACK = np.stack([A, 2 * A[::-1, ::-1]])
x = np.arange(1.0, 7)
SPMV = "y[i] = A[i,j] * x[j]"


def scipy_class(name):
    return lambda a: getattr(scipy.sparse, name)(a)


def coo(a):
    return pydata.COO(np.array(np.nonzero(a)), a[a != 0], a.shape, False, sorted=True)


def gcxs(*axes):
    """Built from its arrays, since the library's own conversions take seconds to compile."""

    def make(a):
        moved = np.moveaxis(a, axes, range(len(axes)))
        rows = scipy.sparse.csr_array(moved.reshape(np.prod(moved.shape[: len(axes)]), -1))
        return pydata.GCXS((rows.data, rows.indices, rows.indptr), a.shape, axes)

    return make


def torch_sparse(layout, **options):
    return lambda a: torch.tensor(a).to_sparse(layout=getattr(torch, f"sparse_{layout}"), **options)


def sptensor(a):
    return pyttb.sptensor(np.argwhere(a), a[a != 0][:, None], a.shape)


def sptenmat(a):
    modes = np.array([0]), np.array([1])
    return pyttb.sptenmat(np.argwhere(a), a[a != 0][:, None], *modes, a.shape, copy=False)


SPARSE = {
    **{
        name: (scipy_class(name), A)
        for format in ("coo", "csr", "csc", "bsr", "dia", "dok", "lil")
        for name in (f"{format}_array", f"{format}_matrix")
    },
    **{f"{f} vector": (scipy_class(f"{f}_array"), A[0]) for f in ("coo", "csr", "dok")},
    "coo_array of 3": (scipy.sparse.coo_array, T),
    "bsr of blocks": (lambda a: scipy.sparse.bsr_array(a, blocksize=(2, 3)), A),
    "COO": (coo, T),
    "DOK": (lambda a: pydata.DOK.from_coo(coo(a)), T),
    "GCXS vector": (lambda a: pydata.GCXS(coo(a)), A[0]),
    "GCXS rows": (gcxs(0), A),
    "GCXS columns": (gcxs(1), A),
    "GCXS 1": (gcxs(1), T),
    "GCXS 0,2": (gcxs(0, 2), T),
    "torch coo": (torch_sparse("coo"), T),
    "torch hybrid": (torch_sparse("coo", dense_dim=1), T),
    **{f"torch {f}": (torch_sparse(f), A) for f in ("csr", "csc")},
    **{f"torch hybrid {f}": (torch_sparse(f, dense_dim=1), T) for f in ("csr", "csc")},
    **{f"torch batched {f}": (torch_sparse(f), STACK) for f in ("csr", "csc")},
    **{f"torch {f}": (torch_sparse(f, blocksize=(2, 3)), A) for f in ("bsr", "bsc")},
    "torch batched bsr": (torch_sparse("bsr", blocksize=(2, 3)), STACK),
    "torch hybrid bsc": (torch_sparse("bsc", blocksize=(3, 2), dense_dim=1), T),
    "sptensor": (sptensor, T),
    "sptenmat": (sptenmat, A),
}


@pytest.mark.parametrize("name", SPARSE)
def test_every_sparse_class(name):
    make, array = SPARSE[name]
    tensor = tc.asarray(foreign := make(array))
    assert isinstance(tensor, tc.SparseTensor)
    np.testing.assert_array_equal(tensor.to_dense(), array, strict=True)
    np.testing.assert_array_equal(tensor.values, array[tensor.coords])
    np.testing.assert_array_equal(dense(tc.einsum("...j,j", foreign, x)), array @ x)
    np.testing.assert_array_equal(tc.asarray(make(0 * array), "dense"), 0 * array, strict=True)


@pytest.mark.parametrize("make", [scipy.sparse.coo_array, coo, torch_sparse("coo"), sptensor])
def test_every_entry_point(make):
    X, U = make(T), torch.tensor(A)
    want = np.einsum("ijk,rk->ijr", T, A)
    for result in (
        tc.evaluate("Y[i,j,r] = X[i,j,k] * U[r,k]", X=X, U=U),
        tc.reference("Y[i,j,r] = X[i,j,k] * U[r,k]", X=X, U=U),
        tc.ttm(X, U, 2),
        tc.tensordot(X, U, (2, 1)),
    ):
        np.testing.assert_array_equal(dense(result), want)
    np.testing.assert_array_equal(tc.ttv(X, x, -1).to_dense(), T @ x)
    np.testing.assert_array_equal(tc.transpose(X).to_dense(), T.T)
    assert tc.asarray(X, "csf(2,0,1)").format == "csf(2,0,1)"


@pytest.mark.parametrize("mode", [0, 1])
def test_mttkrp_with_a_ktensor_is_pyttbs(mode):
    model = pyttb.ktensor([np.arange(2.0 * n).reshape(n, 2) for n in T.shape], np.array([2.0, -3]))
    np.testing.assert_allclose(tc.mttkrp(sptensor(T), model, mode), sptensor(T).mttkrp(model, mode))


def test_dense_tensors_are_shared():
    tensor, toolbox = torch.tensor(T).permute(2, 0, 1), pyttb.tensor(T)
    assert np.shares_memory(tc.asarray(tensor), tensor.numpy())
    assert np.shares_memory(tc.asarray(toolbox), toolbox.data)
    assert tc.asarray(T) is T
    np.testing.assert_array_equal(tc.asarray(tensor), T.transpose(2, 0, 1))
    np.testing.assert_array_equal(tc.asarray(toolbox, "csf").to_dense(), T)
    np.testing.assert_array_equal(tc.asarray(pyttb.tensor(A).to_tenmat(np.array([1]))), A.T)


def test_factored_tensors_are_multiplied_out():
    np.testing.assert_allclose(tc.asarray(pyttb.ktensor([A, A])), A @ A.T)
    np.testing.assert_allclose(tc.asarray(pyttb.ttensor(pyttb.tensor(A), [A.T, A])), A.T @ A @ A.T)


def test_what_torch_leaves_pending():
    z = torch.tensor(A + 1j * x)
    np.testing.assert_array_equal(tc.asarray(z.conj()), A - 1j * x)
    assert z.conj().imag.is_neg()
    np.testing.assert_array_equal(tc.asarray(z.conj().imag), 0 * A - x)
    for tensor in (torch.tensor(A), torch_sparse("coo")(A), torch_sparse("csr")(A)):
        np.testing.assert_array_equal(tc.evaluate(SPMV, A=tensor.requires_grad_(), x=x), A @ x)
        assert tensor.requires_grad


def test_sparse_tensors_of_no_modes_are_arrays():
    for scalar in (torch.tensor(3.0).to_sparse(), pydata.COO(np.empty((0, 1), int), [3.0], ())):
        assert tc.asarray(scalar) == 3


@pytest.mark.parametrize("dtype", ELEMENT_TYPES)
def test_every_element_type(dtype):
    array = A.astype(dtype)
    for X in (tc.asarray(array, "coo"), tc.asarray(array, "csc"), tc.asarray(array[:0], "csr")):
        for foreign in (X.to_scipy(), X.to_pydata(), X.to_torch(), X.to_pyttb()):
            np.testing.assert_array_equal(tc.asarray(foreign, "dense"), X.to_dense(), strict=True)
    got = tc.einsum("ij,ij->i", scipy.sparse.csr_array(array), torch.tensor(array))
    np.testing.assert_array_equal(got, np.einsum("ij,ij->i", array, array), strict=True)


@pytest.mark.parametrize("format", ["coo", "csr", "csc", "csf(1,0)"])
def test_conversions_back_have_buffers_of_their_own(format):
    tensor = tc.asarray(A, format)
    matrix = format if format in ("csr", "csc") else "coo"
    there = tensor.to_torch(), tensor.to_pydata(), tensor.to_pyttb()
    assert there[0].layout == getattr(torch, f"sparse_{matrix}")
    assert tc.asarray(there[1]).format == matrix
    for full in (there[0].to_dense(), tc.asarray(there[1], "dense"), there[2].full().data):
        np.testing.assert_array_equal(full, A)
    there[0].values()[:] = there[1].data[:] = there[2].vals[:] = there[2].subs[:] = 0
    np.testing.assert_array_equal(tensor.to_dense(), A)


def test_more_cells_than_64_bits_can_number():
    shape, coords = (2**40, 2**40, 6), np.array([[2**40 - 1, 5, 5], [7, 2**39, 2**39], [0, 4, 2]])
    for X in (
        scipy.sparse.coo_array((np.ones(3), coords), shape),
        pydata.COO(coords[:, ::-1], np.ones(3), shape, has_duplicates=False, sorted=True),
        pyttb.sptensor(coords.T, np.ones((3, 1)), shape),
    ):
        Y = tc.ttv(X, x, 2)
        assert np.array_equal(Y.coords, [[5, 2**40 - 1], [2**39, 7]])
        assert Y.values.tolist() == [8, 1]
    for back in (Y.to_scipy(), Y.to_pydata(), Y.to_pyttb()):
        assert np.array_equal(tc.asarray(back).coords, Y.coords)
    with pytest.raises(tc.Error, match="PyTorch cannot hold"):
        Y.to_torch()


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5)), max_size=8),
    st.sampled_from(["int32", "int64"]),
    st.booleans(),
)
def test_unsorted_and_repeated_indices_are_summed_and_left_alone(cells, index_type, ordered):
    cells = sorted(cells, key=None if ordered else lambda cell: cell[0])
    coords = np.array(cells, index_type).reshape(-1, 2).T.copy()
    starts = np.searchsorted(coords[0], range(5)).astype(index_type)
    values, want = np.arange(1.0, 1 + len(cells)), np.zeros((4, 6))
    np.add.at(want, tuple(coords), values)
    before = [array.copy() for array in (coords, starts, values)]
    rows = scipy.sparse.csr_array((values, coords[1], starts), (4, 6))
    hybrid = torch.sparse_coo_tensor(coords, values[:, None] * x, (4, 6, 6))
    for foreign, full in (
        (rows, want),
        (rows.T, want.T),
        (scipy.sparse.coo_array((values, coords[::-1]), (6, 4)), want.T),
        (scipy.sparse.bsr_array((values[:, None, None], coords[1], starts), (4, 6)), want),
        (torch.sparse_coo_tensor(coords, values, (4, 6)), want),
        (hybrid, want[:, :, None] * x),
    ):
        tensor = tc.asarray(foreign)
        assert tensor.nnz == np.count_nonzero(full)
        np.testing.assert_array_equal(tensor.values, full[full != 0])
    np.testing.assert_array_equal(tc.einsum("ij,ij->i", rows, rows), (want**2).sum(1))
    assert all(map(np.array_equal, before, (coords, starts, values)))


def test_a_layout_that_fits_is_not_copied():
    for matrix in (scipy.sparse.csr_array(A), scipy.sparse.csc_matrix(A)):
        arrays = admit_tensor("A", matrix).primary.arrays()
        assert all(map(np.shares_memory, arrays, (matrix.data, matrix.indptr, matrix.indices)))
    hybrid = torch_sparse("coo", dense_dim=1)(T)
    assert np.shares_memory(admit_tensor("X", hybrid).primary.values, hybrid.values().numpy())


def test_arrays_of_any_stride_type_and_spare_room():
    matrix = scipy.sparse.csr_array(A)
    matrix.data = np.append(matrix.data, 9).repeat(2).astype(">f8")[::2]
    matrix.indices = np.append(matrix.indices, 99).astype("uint8")
    matrix.indptr = matrix.indptr.repeat(2)[::2]
    np.testing.assert_array_equal(tc.evaluate(SPMV, A=matrix, x=x), A @ x)


@pytest.mark.parametrize("options", [{}, {"formats": {"A": "csc"}}, {"reproducible": True}])
def test_a_change_between_calls_is_seen_without_a_new_plan(options):
    matrix, spmv = scipy.sparse.csr_array(A), tc.compile(SPMV, **options)
    spmv(A=matrix, x=x)
    with mock.patch.object(on_cpu, "plan_program", side_effect=AssertionError):
        for _ in range(3):
            matrix.data += 1
            matrix.indices[:] = (matrix.indices + 1) % 6
            matrix.indptr[1] = max(matrix.indptr[1] - 1, 0)
            np.testing.assert_array_equal(spmv(A=matrix, x=x), matrix.toarray() @ x)
        matrix.indices[0] = 6
        with pytest.raises(tc.Error, match="out of range"):
            spmv(A=matrix, x=x)


def test_sparse_tensors_never_share_the_callers_arrays():
    matrix = scipy.sparse.csr_array(A)
    tensors = [
        tc.asarray(matrix),
        tc.asarray(matrix, "dcsr"),
        tc.transpose(matrix, (0, 1)),
        tc.evaluate("B[i,j] = A[i,j]", A=matrix),
        tc.einsum("ij->ij", matrix, dtype=int, casting="unsafe"),
    ]
    matrix.data[:] = matrix.indices[:] = matrix.indptr[:] = 0
    for tensor in tensors:
        np.testing.assert_array_equal(tensor.to_dense(), A)


def test_out_may_be_a_sparse_operands_values():
    matrix = scipy.sparse.csr_array(np.diag(x)[::-1])
    tc.evaluate("y[j] = A[i,j] * x[i]", A=matrix, x=x, out=matrix.data)
    np.testing.assert_array_equal(matrix.data, x * x[::-1])


def test_a_plan_outlives_its_view():
    plan = tc.compile("C[i,k] = A[i,j] * A[k,j]").plan(A=scipy.sparse.csr_array(A))
    gc.collect()
    assert "csr" in str(plan)
    assert plan.to_dict()["temporary_bytes"] == plan.temporary_bytes
    compile(plan.source, "generated", "exec")


def damaged(format, **arrays):
    matrix = scipy.sparse.coo_array(([1.0, 2, 3], ([0, 0, 3], [1, 4, 2])), (4, 6)).asformat(format)
    for name, array in arrays.items():
        setattr(matrix, name, np.array(array))
    return matrix


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: damaged("csr", indices=[1, 6, 2]), ValueError, "entry 1 has index 6.*extent 6"),
        (lambda: damaged("csr", indices=[9, 4, 2]), ValueError, "entry 0 has index 9"),
        (lambda: damaged("csr", indices=[1, -4, 2]), ValueError, "index -4"),
        (lambda: damaged("csr", indices=[1, 4, -1]), ValueError, "index -1"),
        (lambda: damaged("csr", indices=[1, 4, 2**32 + 1]), ValueError, "out of range"),
        (lambda: damaged("csr", indices=[1.0, 4, 2]), TypeError, "integers"),
        (lambda: damaged("csr", indices=[1, 4]), ValueError, "3 values, and 2 indices"),
        (lambda: damaged("csr", indptr=[0, 2, 1, 2, 3]), ValueError, "fall from 2 to 1"),
        (lambda: damaged("csr", indptr=[0, 10**9, 2, 2, 3]), ValueError, "fall from"),
        (lambda: damaged("csr", indptr=[0, -5, 2, 2, 3]), ValueError, "fall from"),
        (lambda: damaged("csr", indptr=[0, 2, 2, 2, 4]), ValueError, "at most its 3"),
        (lambda: damaged("csr", indptr=[1, 2, 2, 2, 3]), ValueError, "from 0"),
        (lambda: damaged("csr", indptr=[0, 2, 3]), ValueError, "needs 5"),
        (lambda: damaged("csr", data=np.ones((3, 2))), ValueError, "values have shape"),
        (lambda: damaged("csc", indices=[0, 4, 0]), ValueError, "extent 4"),
        (lambda: damaged("bsr", indices=[1, 4, 6]), ValueError, "out of range"),
        (lambda: damaged("bsr", data=np.ones((3, 3, 1))), ValueError, "do not tile"),
        (lambda: damaged("coo", coords=[[0, 0, 4], [1, 4, 2]]), ValueError, "extent 4"),
        (lambda: damaged("coo", coords=[[0, 0, 3]]), ValueError, "for 1 mode$"),
        (lambda: damaged("coo", data=[1.0]), ValueError, "1 value,"),
        (lambda: scipy.sparse.csr_array(A, dtype=np.clongdouble), TypeError, "element type"),
        (lambda: pydata.full((4, 6), 2.0), ValueError, "fill value is 2.0"),
        (lambda: pydata.DOK((4, 6), fill_value=np.nan), ValueError, "fill value is nan"),
        (lambda: torch.sparse_coo_tensor([[0], [6]], [1.0], (4, 6)), ValueError, "out of range"),
        (lambda: torch.empty(4, 6, device="meta"), ValueError, "device meta"),
        (lambda: torch.ones(4, 6, dtype=torch.bfloat16), TypeError, "bfloat16"),
        (lambda: torch.ones(4, 6, dtype=torch.float16), TypeError, "float16"),
        (lambda: pyttb.sptensor(np.array([[-1, 0]]), x[:1], (4, 6)), ValueError, "index -1"),
        (lambda: pyttb.sumtensor([sptensor(A)]), TypeError, "parts"),
        (lambda: pyttb.ktensor([np.ones((10**5, 1))] * 3), MemoryError, "factors"),
    ],
)
def test_refusals(make, kind, words):
    with pytest.raises(kind, match=f"operand A.*{words}") as caught:
        tc.evaluate(SPMV, A=make(), x=x)
    assert isinstance(caught.value, tc.Error)


def test_no_library_is_imported_unasked(tmp_path):
    code = """
import sys, tcompiler as tc
tc.einsum("ij,j", tc.asarray([[1.0, 0.0]], "csr"), [1.0, 2.0])
print(sorted({"scipy.sparse", "sparse", "torch", "pyttb", "opt_einsum"} & sys.modules.keys()))
"""
    assert run_python(code, TCOMPILER_CACHE_DIR=tmp_path) == "[]"
