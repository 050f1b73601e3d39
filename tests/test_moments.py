"""Moments, cumulants, their accumulator, kurtosis vectors and the `moment` command."""

import functools
import math
import pickle
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse

import tcompiler as tc
from tcompiler.algorithms.moments import samples, summaries
from tcompiler.cli import main

ORDERS = range(2, 7)
X = np.random.default_rng(0).gamma(2, size=(192, 3)) @ [[1, 0.5, 0], [0, 1, -1], [0.2, 0, 1]]
# Columns that are full, a tenth full and empty.
HOLES = X * (np.random.default_rng(1).random(X.shape) < [1, 0.1, 0])


def raw(X, order):
    operands = [item for mode in range(order) for item in (X, [order, mode])]
    return np.einsum(*operands, range(order), dtype=np.float64) / len(X)


def central(X, order):
    moved = X.astype(np.float64) - X[0]
    return raw(moved - moved.mean(0), order)


def set_partitions(items):
    if not items:
        yield []
        return
    for blocks in set_partitions(items[1:]):
        yield [items[:1], *blocks]
        for n, block in enumerate(blocks):
            yield [*blocks[:n], items[:1] + block, *blocks[n + 1 :]]


def by_partitions(X, order):
    """The definition, from raw moments and over all set partitions."""
    moments, total = {k: raw(X, k) for k in range(1, order + 1)}, 0
    for blocks in set_partitions([*range(order)]):
        operands = [item for block in blocks for item in (moments[len(block)], block)]
        weight = (-1) ** (len(blocks) - 1) * math.factorial(len(blocks) - 1)
        total = total + weight * np.einsum(*operands, range(order))
    return total


def assert_close(tensor, expected, tolerance=1e-12):
    assert isinstance(tensor, tc.SymmetricTensor)
    assert tensor.shape == expected.shape
    np.testing.assert_allclose(tensor, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.fixture
def small_batches(monkeypatch):
    """Several batches, of a length that lets most tests share their compiled kernels."""
    monkeypatch.setattr(samples, "_MOST_ROWS", 64)
    monkeypatch.setattr(samples, "_SPARSE_ENTRIES", 160)


@pytest.mark.parametrize("order", ORDERS)
def test_against_the_definitions(order, small_batches):
    assert_close(tc.moment(X, order), raw(X, order))
    assert_close(tc.moment(X, order, center=True), central(X, order))
    assert_close(tc.cumulant(X, order), by_partitions(X, order), 1e-10)


def test_the_norms_of_the_wine_data(shared):
    wine = np.load(next((shared / "data").rglob("winequality.npy")))[:, :12]
    Z = wine / wine.std(0)
    found = [*(tc.moment(Z, order, center=True) for order in (2, 3, 4)), tc.cumulant(Z, 4)]
    for columns, expected in [
        (12, [4.71044915063, 11.314396087, 109.374882946, 90.1169239338]),
        (11, [4.51023535515, 11.1064304885, 107.186371017, 89.1196240434]),
    ]:
        norms = [np.linalg.norm(tensor[(slice(columns),) * tensor.ndim]) for tensor in found]
        assert norms == pytest.approx(expected, 1e-10)


@pytest.mark.parametrize(
    "given",
    [np.asfortranarray(X)[130::-1], X.astype(">f8"), (X * 1e8).astype(np.int64), X[:, :1], X[:1]],
    ids=["strided", "big-endian", "integers that overflow", "one column", "one row"],
)
def test_kinds_of_arrays(given, small_batches):
    assert_close(tc.moment(given, 3), raw(given, 3))
    assert_close(tc.moment(given, 3, center=True, target=tc.CPU(1)), central(given, 3))


@pytest.mark.parametrize(
    "kind", [functools.partial(tc.asarray, format="csr"), scipy.sparse.csc_array]
)
def test_sparse_samples(kind, small_batches):
    assert_close(tc.moment(kind(HOLES), 4), raw(HOLES, 4))
    assert_close(tc.cumulant(kind(HOLES), 4), by_partitions(HOLES, 4))
    far = HOLES + np.array([1e9, 0, 0])
    assert_close(tc.moment(kind(far), 3, center=True), central(far, 3))


def test_sparse_samples_are_never_made_dense():
    rows = 10**15
    tall = tc.sparse(([0, 0, rows - 1], [0, 1, 1]), np.int8([100, -100, 50]), (rows, 2))
    expected = np.array([[100**2, -(100**2)], [-(100**2), 100**2 + 50**2]]) / rows
    assert_close(tc.moment(tall, 2), expected)
    assert_close(tc.cumulant(tall, 2), expected)


def test_a_large_mean(small_batches):
    far = X + np.array([1e9, -1e12, 0])
    assert_close(tc.moment(far, 3, center=True), central(far, 3))
    assert_close(tc.cumulant(far, 4), by_partitions(far - far[0], 4), 1e-11)


def test_float32_over_ten_million_rows_in_constant_memory(tmp_path):
    block = (1e4 + np.random.default_rng(0).exponential(size=(10**5, 2))).astype(np.float32)
    mapped = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.float32, (10**7, 2))
    mapped.reshape(100, -1, 2)[:] = block
    calls = [lambda X: tc.moment(X, 4), lambda X: tc.cumulant(X, 4)]
    for call, expected in zip(
        calls, [raw(block, 4), by_partitions(block - block[0], 4)], strict=True
    ):
        call(block)
        tracemalloc.start()
        found = call(mapped)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert found.dtype == np.float32
        assert_close(found, expected, 1e-7)
        assert peak < mapped.nbytes / 8


def test_nan_stays_in_its_column(small_batches):
    spoiled = X.copy()
    spoiled[5, 1] = np.nan
    found = tc.cumulant(spoiled, 4).to_dense()
    assert np.isnan(found[1]).all()
    np.testing.assert_allclose(found[::2, ::2, ::2, ::2], by_partitions(X[:, ::2], 4))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X, 1), "order must be from 2 to 6, not 1"),
        ((X, 7), "order must be from 2 to 6, not 7"),
        ((X, 2.0), "order is an integer"),
        ((X[:0], 2), "no rows"),
        ((X[:, :0], 2), "no columns"),
        ((X[0], 2), r"shape \(3,\).*X\[:, None\]"),
        ((X * 1j, 2), "complex"),
        ((np.array([["a"]]), 2), "element type"),
        ((np.ma.masked_less(X, 0), 2), "masked"),
        ((np.ones((1, 5000)), 6), "order 6 of 5,000 columns needs"),
    ],
)
@pytest.mark.parametrize("function", [tc.moment, tc.cumulant])
def test_refusals(function, arguments, message):
    with pytest.raises(tc.Error, match=message):
        function(*arguments)


def test_an_accumulator_gives_every_order(small_batches):
    totals = tc.MomentAccumulator(6)
    for part in np.split(X, [0, 1, 90]):
        totals = pickle.loads(pickle.dumps(totals.update(part)))
    assert repr(totals) == "MomentAccumulator(order=6, count=192)"
    np.testing.assert_allclose(totals.mean, X.mean(0))
    for order in ORDERS:
        assert_close(totals.moment(order), raw(X, order))
        assert_close(totals.moment(order, center=True), central(X, order))
        assert_close(totals.cumulant(order), by_partitions(X, order), 1e-10)


@pytest.mark.parametrize("format", ["dense", "csr"])
@pytest.mark.parametrize(
    "rows",
    [
        [[1e6, 0, 0], [0, 1e6, 0], [1, 1, 0]],
        [[1e8, 0, 1e-3], [0, 1, 1e-9], [1e8, 0, 3]],
        [[np.inf, 1, 2], [3, 4, 5], [6, 7, 8]],
    ],
    ids=["a small entry", "exact zeros", "infinity"],
)
def test_each_raw_entry_of_an_accumulator_is_accurate(rows, format):
    rows = np.array(rows)
    first, second = (tc.MomentAccumulator(4).update(tc.asarray(rows, format)) for _ in range(2))
    first.merge(second).update(rows[:1]).update(rows[1:])
    np.testing.assert_allclose(first.mean, rows.mean(0), rtol=1e-14)
    for order in (2, 3, 4):
        np.testing.assert_allclose(first.moment(order), raw(rows, order), rtol=1e-14)


def test_an_accumulator_of_one_kind(small_batches):
    both = tc.MomentAccumulator(4).update(X[64:])
    only_raw, only_central = (
        pickle.loads(pickle.dumps(tc.MomentAccumulator(3, keep=keep).update(X[:64]).merge(both)))
        for keep in ("raw", "central")
    )
    assert_close(only_raw.moment(), raw(X, 3))
    assert_close(only_central.cumulant(), central(X, 3))
    np.testing.assert_allclose([only_raw.mean, only_central.mean], [X.mean(0)] * 2)
    for call, message in [
        (only_raw.cumulant, "no central moments"),
        (only_central.moment, "no raw moments"),
        (lambda: only_raw.merge(only_central), "cannot take in one with keep='central'"),
        (lambda: tc.MomentAccumulator(3).merge(only_raw), "cannot take in one with keep='raw'"),
        (lambda: tc.MomentAccumulator(3, keep="all"), "keep is"),
    ]:
        with pytest.raises(tc.Error, match=message):
            call()


def test_a_stored_accumulator(small_batches):
    totals = pickle.loads((Path(__file__).parent / "samples" / "accumulator-1.pickle").read_bytes())
    rows = np.vstack([np.arange(12).reshape(4, 3) ** 2, X])
    assert_close(totals.update(X).moment(), raw(rows, 3))
    assert_close(totals.cumulant(), central(rows, 3))
    with pytest.raises(tc.Error, match=r"version 2 .* upgrade"):
        totals.__setstate__(totals.__getstate__() | {"version": 2})


@pytest.mark.parametrize(
    ("start", "format"),
    [
        (np.int64(17 * 10**17), "dense"),
        (np.int64(-(2**63)), "dense"),
        (np.uint64(2**64 - 1000), "dense"),
        (np.int64(-17 * 10**17), "csr"),
        (np.uint64(2**64 - 1000), "csr"),
    ],
    ids=str,
)
def test_integers_that_no_float_holds(start, format, small_batches):
    small = (np.abs(X) * [10, 10, 0.5]).astype(start.dtype)
    large = small + np.array([start, 10**15, 0], start.dtype)
    expected = central(small, 3)
    assert_close(tc.cumulant(tc.asarray(large, format), 3), expected)
    first, second = (
        tc.MomentAccumulator(3, keep="central").update(tc.asarray(part, format))
        for part in (large[:64], large[64:128])
    )
    assert_close(first.update(large[128:]).merge(second).cumulant(), expected)
    assert first.mean[0] == pytest.approx(float(start), rel=1e-15)


@pytest.mark.parametrize("format", ["dense", "csr"])
def test_integers_that_span_their_type(format, small_batches):
    ends = np.tile([[2**63 - 1, 2**62, 0], [-(2**63), 0, 2**62], [-(2**63), 2**62, 1]], (64, 1))
    assert_close(tc.cumulant(tc.asarray(ends, format), 3), central(ends, 3))


def test_batches_of_any_length_share_a_few_plans():
    assert len({summaries._padded(rows, 100) for rows in range(1, 4000)}) == 7
    assert all(0 <= summaries._padded(rows, 10**6) - rows < 128 for rows in range(1, 4000))


@pytest.mark.parametrize("means", [(0, 0), (1e9, 1e9), (1e9, 1e9 + 50), (-1e9, 1e6)])
def test_merging_whatever_the_means(means, small_batches):
    parts = X[:40] + means[0], X[40:] + means[1]
    first, second = tc.MomentAccumulator(4), tc.MomentAccumulator(5).update(parts[1])
    first.merge(tc.MomentAccumulator(4)).update(tc.asarray(parts[0], "csr")).merge(second)
    assert (first.count, second.count) == (192, 152)
    assert_close(first.moment(center=True), central(np.vstack(parts), 4))
    assert_close(second.moment(3, center=True), central(parts[1], 3))
    assert_close(first.merge(first).moment(3, center=True), central(np.vstack(parts), 3))


def test_an_accumulator_refuses_and_stays_as_it_was(small_batches):
    totals, narrow = tc.MomentAccumulator(3).update(X), tc.MomentAccumulator(3).update(X[:, :2])
    for call, message in [
        (tc.MomentAccumulator(3).cumulant, "no rows yet"),
        (lambda: totals.update(X[:, :2]), "X has 2 columns, and the rows so far have 3"),
        (lambda: totals.merge(narrow), "has 2 columns"),
        (lambda: totals.merge(tc.MomentAccumulator(2)), "order 3 cannot take in one of order 2"),
        (lambda: totals.merge(X), "takes a MomentAccumulator"),
        (lambda: totals.moment(4), "orders up to 3"),
        (lambda: totals.moment(center=X[0]), "True or False"),
    ]:
        with pytest.raises(tc.Error, match=message):
            call()
    assert_close(totals.cumulant(), central(X, 3))


@pytest.mark.parametrize("scale", [1, 1e50])
def test_kurtosis_vectors_are_singular_vectors(scale, small_batches):
    values, vectors = tc.kurtosis_vectors(tc.cumulant(X * scale, 4))
    left, expected, _ = np.linalg.svd(by_partitions(X, 4).reshape(3, -1))
    np.testing.assert_allclose(values, expected * scale**4)
    np.testing.assert_allclose(np.abs(vectors.T @ left), np.eye(3), atol=1e-9)
    assert (vectors.max(0) == np.abs(vectors).max(0)).all()


def test_kurtosis_vectors_need_a_finite_fourth_cumulant(small_batches):
    for K in (X, tc.cumulant(X, 3), tc.asarray(np.full((2,) * 4, np.nan), "symmetric")):
        with pytest.raises(tc.Error, match=r"^K "):
            tc.kurtosis_vectors(K)


def test_the_example_finds_what_pca_misses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Batches as long as the wine data's share its kernels, which are slow to compile.
    monkeypatch.setattr(samples, "_MOST_ROWS", 8192)
    found = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "anomalies.py"))["found"]
    assert found["Principal kurtosis vectors"] >= 36
    assert found["PCA"] <= 2
    assert Path("anomalies.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def files(tmp_path, monkeypatch, small_batches):
    monkeypatch.chdir(tmp_path)
    np.savetxt("X.csv", X, delimiter=";", header="u;v;w", comments="")
    np.save("X.npy", X)
    tc.write("holes.mtx", tc.asarray(HOLES, "coo"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("X.csv", raw(X, 4)),
        ("X.csv --order 3 --center --columns w,u", central(X[:, ::-2], 3)),
        ("X.npy --cumulant --standardize", by_partitions(X / X.std(0), 4)),
        ("X.npy --order 2 --columns 1:3 --threads 1", raw(X[:, 1:], 2)),
        ("holes.mtx --cumulant --columns 0,1", by_partitions(HOLES[:, :2], 4)),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_the_command(files, capsys, monkeypatch, line, expected):
    monkeypatch.setattr("tcompiler.io.samples._PART_BYTES", 1024)
    assert main(["moment", *line.split(), "-o", "K.npz"]) == 0
    assert_close(tc.read("K.npz"), expected, 1e-11)
    assert "192 rows of" in capsys.readouterr().err


def test_the_command_prints_a_small_result(files, capsys):
    Path("small.csv").write_text("x,y\n1,2\n3,6\n")
    assert main(["moment", "small.csv", "--order", "2"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "M2: symmetric 2 x 2 float64, 3 unique entries; sum 45, norm 25, min 5, max 20",
        *["  M2[0,0] = 5.0", "  M2[0,1] = 10.0", "  M2[1,1] = 20.0"],
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("holes.mtx --standardize", "holes.mtx: column 2 is constant"),
        ("names.csv", "names.csv: there are no rows"),
        ("X.csv --order 9", "from 2 to 6"),
        ("X.npy --header", "no row of names"),
    ],
)
def test_the_command_refuses(files, capsys, line, message):
    Path("names.csv").write_text("x,y\n")
    assert main(["moment", *line.split(), "-o", "K.npz"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("K.npz").exists()


def test_run_takes_and_gives_symmetric_tensors(files, capsys):
    program = "K[a,b,c] = X[n,a] * X[n,b] * X[n,c] / size(n)"
    assert main(["run", program, "X=X.npy", "--format", "K=symmetric", "-o", "K.npz"]) == 0
    assert_close(tc.read("K.npz"), raw(X, 3))
    assert main(["run", "y[a] = K[a,b,b]", "K=K.npz", "-o", "y.npy"]) == 0
    np.testing.assert_allclose(np.load("y.npy"), np.einsum("abb->a", raw(X, 3)))
