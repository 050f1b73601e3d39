"""`SparseTensor`, its formats and its statistics."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import formats
from support import random_sparse

import tcompiler as tc
from tcompiler.native import recycling
from tcompiler.native.memory import address, allocate
from tcompiler.storage.tensor import copies_of


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.integers(0, 40), st.data())
def test_every_format_holds_the_sum_of_the_entries(shape, count, data):
    rng, count = np.random.default_rng(count), count * all(shape)
    coords = [rng.integers(max(extent, 1), size=count) for extent in shape]
    values = rng.integers(-3, 4, count).astype(data.draw(st.sampled_from(["f8", "i1", "c16"])))
    expected = np.zeros(shape, values.dtype)
    np.add.at(expected, tuple(coords), values)
    X = tc.sparse(coords, values, shape, data.draw(formats(len(shape))))
    for tensor in (X, X.to_format(data.draw(formats(len(shape)))), pickle.loads(pickle.dumps(X))):
        np.testing.assert_array_equal(tensor.to_dense(), expected, strict=True)
        np.testing.assert_array_equal(tensor.values, expected[tensor.coords])
        listed = list(zip(*tensor.coords, strict=True))
        assert listed == sorted(set(listed))
        assert tensor.nnz == len(listed)
        assert set(listed) >= set(zip(*coords, strict=True))
        assert tensor.to_format(tensor.format) is tensor


@pytest.mark.parametrize("shape", [(70_000, 3, 200), (2**62, 2**33, 5)])
def test_sorting_many_entries_with_wide_coordinates(shape):
    X = random_sparse(shape, 150_000)
    assert (np.lexsort(X.coords[::-1]) == np.arange(X.nnz)).all()
    for format in ("csf(2,0,1)", "coo(1,2,0)"):
        back = X.to_format(format).to_format("csf")
        np.testing.assert_array_equal(back.coords, X.coords)
        np.testing.assert_array_equal(back.values, X.values)


def test_a_tensor_is_immutable_and_owns_its_arrays():
    rows, values = np.array([0, 1], np.int32), np.array([1.0, 0.0])
    X = tc.sparse((rows, rows), values)
    rows[1], values[0] = 99, 5
    assert (X.shape, X.ndim, X.nnz, X.format, X.dtype) == ((2, 2), 2, 2, "coo", np.float64)
    assert X.to_dense().tolist() == [[1, 0], [0, 0]]
    for array in (X.values, *X.coords):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 7
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
    with pytest.raises(AttributeError):
        X.shape = (1, 1)
    with pytest.raises(tc.Error, match=r"to_dense\(\)"):
        np.asarray(X)


@pytest.mark.parametrize("format", ["coo", "csr", "csc", "dcsr"])
def test_to_scipy(format):
    X = random_sparse((5, 4), 9, format=format)
    assert (X.format, X.to_scipy().format) == (format, format.replace("dcsr", "coo"))
    np.testing.assert_array_equal(X.to_scipy().toarray(), X.to_format("dense"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([[0, 3]], [1, 2], (3,)), "entry 1 has coordinate 3 in mode 0"),
        (([[0], [-1]], [1]), "coordinate -1 in mode 1"),
        (([np.uint64([2**63])], [1], (5,)), "out of range"),
        (([[0.5]], [1]), "integer array"),
        (([[0, 1], [0]], [1, 2]), r"coords\[1\] has 1"),
        (([[0, 1]], [1, 2, 3]), "values has shape"),
        (([0, 1], [1, 2]), "one integer array a mode"),
        (([[0]], [1], (2, 2)), "2 modes"),
        (([[0]], ["x"]), "element type"),
        (([[]], []), "needs a shape"),
        (([[0]], [1], (-1,)), "extent outside"),
        (([[0]], [1], (2.5,)), "sequence of integers"),
        (([[0]], [1], None, "csr"), "has 2 modes"),
        (([[0], [0]], [1], None, "csf(0,0)"), "each of the modes"),
        (([[0]], [1], None, "ell"), "unknown format"),
        (([[0], [0]], [1], (10**15, 2), "csr"), "bytes"),
    ],
)
def test_refusals(arguments, cause):
    with pytest.raises(tc.Error, match=cause):
        tc.sparse(*arguments)


def test_a_dense_copy_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match="8,000,000,000,000,000 bytes") as caught:
        random_sparse((10**5,) * 3, 5).to_dense()
    assert isinstance(caught.value, tc.Error)


@pytest.mark.parametrize("format", ["coo", "csf(1,2,0)"])
def test_statistics_are_close(format):
    rng = np.random.default_rng(0)
    X = tc.sparse([rng.zipf(1.3, 400_000) % 30_000 for _ in range(3)], 1.0, format=format)
    statistics = copies_of(X).statistics
    for a, b in ((0, 1), (0, 2), (1, 2)):
        exact = len(np.unique(X.coords[a].astype(int) * 30_000 + X.coords[b]))
        assert statistics.distinct((a, b)) == pytest.approx(exact, rel=0.1)
    busiest = np.sort(np.bincount(X.coords[0]))[-10:].sum() / X.nnz
    assert statistics.share_of_busiest(0, 10) == pytest.approx(busiest, rel=0.15)


def test_a_buffer_is_reused_only_when_no_view_of_it_is_left():
    shape, dtype = (recycling.SMALLEST * 3 + 17,), np.dtype(np.int8)
    first = allocate(shape, dtype, "a test")
    place, view = address(first), first[5:].reshape(1, -1)[0]
    assert (place, place % 64) == (first.ctypes.data, 0)
    view[:] = 1
    del first
    second = allocate(shape, dtype, "a test", zeroed=True)
    assert view.all()
    del view
    third = allocate(shape, dtype, "a test", zeroed=True)
    assert address(third) == place != address(second)
    assert not third.any()


def test_labels_follow_a_tensor_through_formats_and_pickling():
    plain = tc.sparse([[0, 1], [2, 0]], [1.0, 2.0])
    labelled = plain.with_labels({"city": ["Oslo", "Lima"], "hour": [7, 8, 9]})
    for tensor in (labelled.to_format("csc"), pickle.loads(pickle.dumps(labelled))):
        found = {name: labels.tolist() for name, labels in tensor.labels.items()}
        assert found == {"city": ["Oslo", "Lima"], "hour": [7, 8, 9]}
    assert plain.labels is None
    with pytest.raises(ValueError, match="'hour' has extent 3"):
        plain.with_labels({"city": ["Oslo", "Lima"], "hour": [7]})
