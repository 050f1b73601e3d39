"""`SymmetricTensor`: its layout, indexing, expansion, construction and files."""

import copy
import itertools
import math
import operator
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.cli import main
from tcompiler.storage.symmetric import from_packed, packed_of


def numbered(order, extent, dtype=float):
    """A tensor whose entries are their positions, and its dense form by the definition."""
    unique = itertools.combinations_with_replacement(range(extent), order)
    places = {entry: n for n, entry in enumerate(sorted(unique, key=lambda entry: entry[::-1]))}
    dense = np.empty((extent,) * order, int)
    for entry in np.ndindex(dense.shape):
        dense[entry] = places[tuple(sorted(entry))]
    return from_packed(np.arange(len(places)).astype(dtype), order, extent), dense.astype(dtype)


@pytest.mark.parametrize("order", range(1, 7))
@pytest.mark.parametrize("extent", [0, 1, 2, 5])
def test_the_layout_is_colexicographic(order, extent):
    tensor, dense = numbered(order, extent)
    assert (tensor.shape, tensor.ndim, tensor.format) == (dense.shape, order, "symmetric")
    assert tensor.nbytes == 8 * math.comb(extent + order - 1, order)
    np.testing.assert_array_equal(tensor.to_dense(), dense, strict=True)
    np.testing.assert_array_equal(packed_of(tc.asarray(dense, "symmetric")), packed_of(tensor))


@pytest.mark.parametrize("dtype", ["bool", "int8", "float32", "complex64", "complex128"])
def test_element_types(dtype):
    _, dense = numbered(3, 4, dtype)
    tensor = tc.asarray(dense.T, format="symmetric")
    assert tensor.dtype == dtype
    np.testing.assert_array_equal(np.asarray(tensor), dense, strict=True)


def test_expansion_by_several_tasks():
    v = np.arange(1.0, 91.0)
    dense = v[:, None, None] * v[:, None] * v
    tensor = tc.asarray(dense, "symmetric")
    np.testing.assert_array_equal(tensor.to_dense(), dense)
    np.testing.assert_array_equal(tensor[::-1, 5:], dense[::-1, 5:])


@pytest.mark.parametrize(
    "key",
    [
        *[(3, 0, 2), (-1, np.int8(1), -5), 2, (1, 4), (), ..., (1, 2, 3, ...), True],
        *[np.s_[:, 1, ::-2], np.s_[..., None, 2], np.s_[3:3], np.s_[[0, 4], :, [[1], [-2]]]],
        *[np.eye(5, dtype=bool), (np.array(1), 2, 0), ([0, 1],) * 3],
    ],
    ids=repr,
)
def test_indexing_is_numpys(key):
    tensor, dense = numbered(3, 5)
    assert type(tensor[key]) is type(dense[key])
    np.testing.assert_array_equal(tensor[key], dense[key], strict=True)


@pytest.mark.parametrize("key", [(0, 0, 5), (-6, 0, 0), 5, (0, 0, 0, 0), [7], 1.5, "a", 1 << 70])
def test_bad_indices(key):
    with pytest.raises(IndexError) as refusal:
        numbered(3, 5)[0][key]
    assert isinstance(refusal.value, tc.Error)


def test_only_what_is_asked_for_is_expanded():
    tensor = from_packed(np.resize(np.arange(101, dtype=np.int8), math.comb(29, 10)), 10, 20)
    tracemalloc.start()
    part = tensor[3, :, 0, 0, 19, 2, :, 7, 7, 1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
    assert part[4, 11] == tensor[0, 0, 1, 2, 3, 4, 7, 7, 11, 19]
    for expand in (tensor.to_dense, lambda: tensor[...], lambda: np.asarray(tensor)):
        with pytest.raises(MemoryError, match="bytes") as refusal:
            expand()
        assert isinstance(refusal.value, tc.Error)


def test_it_is_immutable_and_can_be_copied():
    _, dense = numbered(2, 3)
    tensor = tc.asarray(source := dense.copy(), "symmetric")
    source[:] = tensor.to_dense()[:] = tensor[0][:] = -1
    with pytest.raises(tc.Error, match="immutable"):
        tensor[0, 0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        packed_of(tensor).flags.writeable = True
    for other in (tensor, pickle.loads(pickle.dumps(tensor)), copy.deepcopy(tensor)):
        assert repr(other) == "SymmetricTensor(shape=(3, 3), dtype=float64, nbytes=48)"
        np.testing.assert_array_equal(list(other), dense)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "eq", "ne"]
)
def test_operators_are_refused_with_advice(name):
    K = tc.asarray(np.eye(2), "symmetric")
    for other in (2, np.float64(2), np.eye(2), copy.deepcopy(K)):
        for pair in ((K, other), (other, K)):
            with pytest.raises(tc.Error, match=r"to_dense|array_equal"):
                getattr(operator, name)(*pair)


def test_numpy_expands_it_only_on_request():
    K = tc.asarray(np.eye(2), "symmetric")
    for function in (operator.neg, abs, np.sqrt, np.sum):
        with pytest.raises(tc.Error, match="to_dense"):
            function(K)
    assert np.array_equal(K, copy.deepcopy(K))
    assert np.allclose(K, np.eye(2))
    assert K in {K}
    assert K in [None, "K", K]


def test_conversions():
    tensor, dense = numbered(2, 3)
    assert tc.asarray(tensor) is tc.asarray(tensor, "symmetric") is tensor
    np.testing.assert_array_equal(tc.asarray(tensor, "dense"), dense)
    np.testing.assert_array_equal(tc.asarray(tensor, "csr").to_dense(), dense)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_rounding_is_not_asymmetry(dtype):
    X = (np.random.default_rng(0).normal(size=(500, 4)) * [1e-3, 1, 1, 1e3]).astype(dtype)
    dense = np.einsum("na,nb,nc->abc", X, X, X)
    assert (dense != dense.T).any()
    assert tc.asarray(dense, "symmetric")[2, 1, 0] == dense[0, 1, 2]
    special = np.array([[1, np.nan, np.inf], [np.nan, 2, 0], [np.inf, 0, 3]], dtype)
    np.testing.assert_array_equal(tc.asarray(special, "symmetric"), special)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[1, 2], [3, 4]], r"entry \[0, 1\] is 2, and entry \[1, 0\] is 3"),
        ([[1e30, 1.0], [1.001, 4]], "not symmetric"),
        ([[1, np.nan], [0, 1]], "not symmetric"),
        ([[1, np.inf], [0, 1]], "not symmetric"),
        ([[1, 1j], [-1j, 1]], "not symmetric"),
        (np.ones((2, 3)), r"equal extent, not shape \(2, 3\)"),
        (1.0, "one or more modes"),
        (tc.sparse(([0], [0]), 1.0), "to_dense"),
    ],
)
def test_what_is_not_symmetric_is_refused(x, message):
    with pytest.raises(tc.Error, match=message):
        tc.asarray(x, "symmetric")


@pytest.mark.parametrize("dtype", ["float32", "int16", "complex128"])
def test_an_archive_holds_the_unique_entries(tmp_path, dtype):
    tensor, dense = numbered(4, 3, dtype)
    tc.write(path := tmp_path / "K.npz", tensor)
    with np.load(path) as arrays:
        assert arrays["unique"].shape == (15,)
    assert repr(tc.read(path)) == repr(tensor)
    np.testing.assert_array_equal(tc.read(path), dense)
    np.testing.assert_array_equal(tc.read(path, format="dense"), dense, strict=True)


def test_the_version_2_sample():
    tensor = tc.read(Path(__file__).parent / "samples" / "version-2.npz")
    assert (tensor.format, tensor.dtype) == ("symmetric", "float32")
    assert tensor.to_dense().tolist() == [[[1.5, -2], [-2, 3]], [[-2, 3], [3, 4]]]


@pytest.mark.parametrize("shape", [[2, 2], [2, 2, 3], [], [2.0] * 3, [[2] * 3], [1 << 62] * 64])
def test_an_archive_with_the_wrong_shape(tmp_path, shape):
    with np.load(Path(__file__).parent / "samples" / "version-2.npz") as arrays:
        np.savez(tmp_path / "K.npz", **{**arrays, "shape": shape})
    with pytest.raises(tc.Error, match=r"K\.npz: .*symmetric tensor"):
        tc.read(tmp_path / "K.npz")


@pytest.mark.parametrize("suffix", ["npy", "tns.gz", "mtx", "mat"])
def test_other_formats_hold_every_entry(tmp_path, suffix):
    tensor, dense = numbered(3, 3)
    tc.write(path := tmp_path / f"K.{suffix}", tensor)
    np.testing.assert_array_equal(tc.read(path), dense, strict=True)
    np.testing.assert_array_equal(packed_of(tc.read(path, format="symmetric")), packed_of(tensor))


def test_a_tensor_too_large_to_expand_is_not_written(tmp_path):
    tensor = from_packed(np.zeros(math.comb(33, 30)), 30, 4)
    with pytest.raises(MemoryError, match="npz holds only the unique entries"):
        tc.write(tmp_path / "K.npy", tensor)
    assert not [*tmp_path.iterdir()]


def test_info_and_convert(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    _, dense = numbered(4, 3)
    np.save("K.npy", dense)
    assert main(["convert", "K.npy", "K.npz", "--format", "symmetric"]) == 0
    assert main(["convert", "K.npz", "small.npz", "--dtype", "int8"]) == 0
    assert main(["info", "small.npz"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "small.npz: symmetric 3 x 3 x 3 x 3 int8, 15 unique entries",
        "  15 bytes in memory, and 81 bytes if expanded",
        f"  sum {dense.sum():.12g}, norm {np.linalg.norm(dense):.12g}, min 0, max 14",
    ]
