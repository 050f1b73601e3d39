"""What users hold survives `pickle`, and so can go to other processes."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import random_sparse

import tcompiler as tc
from tcompiler import errors
from tcompiler.storage.elements import ELEMENT_TYPES

PROGRAM = "B[i,j] = A[i,j] * x[j]; y[i] = B[i,j]"
A, x = random_sparse((4, 6), 10), np.arange(6.0)


def again(value):
    return pickle.loads(pickle.dumps(value))


def assert_equal_tensors(got, want):
    assert (got.shape, got.format) == (want.shape, want.format)
    np.testing.assert_array_equal(got.coords, want.coords, strict=True)
    np.testing.assert_array_equal(got.values, want.values, strict=True)


@pytest.mark.parametrize(
    "format", ["coo", "coo(1,0)", "csr", "csc", "dcsr", "dcsc", "compressed,dense(1,0)", "bsr(3,4)"]
)
def test_tensors_of_every_format_and_type(format):
    for dtype in ELEMENT_TYPES:
        for entries in (0, 9):
            tensor = random_sparse((4, 6), entries, dtype=dtype, format=format)
            assert_equal_tensors(again(tensor), tensor)
    assert_equal_tensors(again(tc.transpose(tensor)), tc.transpose(tensor))
    assert_equal_tensors(copy.deepcopy(tensor), tensor)


def test_a_vast_shape_and_stored_zeros():
    tensor = tc.sparse(([2**62, 0], [1, 2**40]), [0.0, np.nan], (2**63 - 1, 2**41), "csf(1,0)")
    assert_equal_tensors(again(tensor), tensor)


def test_buffers_that_travel_out_of_band_are_not_shared():
    buffers = []
    data = pickle.dumps(A, protocol=5, buffer_callback=buffers.append)
    received = [bytearray(buffer) for buffer in buffers]
    tensor = pickle.loads(data, buffers=received)
    for buffer in received:
        buffer[:] = bytes(len(buffer))
    assert_equal_tensors(tensor, A)


def test_a_kernel_keeps_its_options():
    options = {"formats": {"B": "csc"}, "outputs": ["y", "B"], "target": tc.CPU(1)}
    kernel = tc.compile(PROGRAM, reproducible=True, **options)
    want, got = kernel(A=A, x=x), again(again(kernel)(A=A, x=x))
    assert got.names == ("y", "B")
    assert_equal_tensors(got["B"], want["B"])
    np.testing.assert_array_equal(got["y"], want["y"])
    assert str(again(kernel).plan(A=A, x=x)) == str(kernel.plan(A=A, x=x))
    with pytest.raises(MemoryError, match="memory_limit"):
        again(tc.compile(PROGRAM, formats={"A": "csc"}, memory_limit=0))(A=A, x=x)


def test_specs_and_targets():
    for value in (tc.Spec((2**40, 2**40), "int8", "csf", nnz=5), tc.Spec(()), tc.CPU(3)):
        assert again(value) == value
        assert hash(again(value)) == hash(value)


@pytest.mark.parametrize("kind", [k for k in vars(errors).values() if isinstance(k, type)])
def test_errors(kind):
    error = again(kind("the cause"))
    assert (type(error), error.args) == (kind, ("the cause",))


def test_another_process_runs_a_kernel_and_reports_a_refusal():
    kernel = tc.compile(PROGRAM, outputs=["B", "y"])
    want = kernel(A=A, x=x)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        got = pool.submit(kernel, A=A, x=x).result()
        refusal = pool.submit(tc.einsum, "ij,i", A, x).exception()
    assert_equal_tensors(got["B"], want["B"])
    np.testing.assert_array_equal(got["y"], A.to_dense() @ x)
    assert isinstance(refusal, tc.Error)
    assert isinstance(refusal, ValueError)


def test_kernels_and_targets_that_an_earlier_version_pickled():
    """A pickle names the modules of these, so they must stay where they are."""
    with (Path(__file__).parent / "samples" / "kernels-1.pickle").open("rb") as file:
        kernel, gradient, *others = (pickle.load(file) for _ in range(6))
    assert kernel.source == "C[i,j]=A[i,j]*B[j,i]"
    assert gradient.source == tc.grad("y=x[i]*x[i]", ["x"]).source
    assert others == [tc.CPU(2), tc.MPI(processes=2), tc.WSE(), tc.Spec((2,))]
