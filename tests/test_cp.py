"""CP by alternating least squares. Most tests share one shape and rank, and so their kernels."""

import itertools
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tcompiler as tc
from tcompiler.algorithms.cp import partials, schedule
from tcompiler.algorithms.cp.occupied import occupied
from tcompiler.algorithms.fitting.data import checked_data

SHAPE, RANK = (12, 11, 10), 3
CLOSELY = {"tol": 1e-13, "max_iters": 400, "seed": 1}


def factors_of(shape=SHAPE, rank=RANK, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((extent, rank)) for extent in shape]


def full(factors):
    columns = factors[0]
    for factor in factors[1:]:
        columns = columns[..., None, :] * factor
    return columns.sum(-1)


def noisy(shape=SHAPE, density=0.4):
    rng = np.random.default_rng(5)
    return rng.integers(1, 9, shape) * (rng.random(shape) < density) * 1.0


def observed(share=0.6):
    return np.random.default_rng(6).random(SHAPE) < share


def coo(array):
    return tc.asarray(array, "coo")


def fits(model):
    return [record["fit"] for record in model.history]


def true_fit(model, X, mask=True):
    return 1 - np.linalg.norm((X - model.to_dense()) * mask) / np.linalg.norm(X * mask)


def plain_als(X, factors, iterations):
    factors, found = [*factors], []
    for _, mode in itertools.product(range(iterations), range(X.ndim)):
        others = factors[:mode] + factors[mode + 1 :]
        design = np.stack([full([f[:, [r]] for f in others]).ravel() for r in range(RANK)], 1)
        unfolded = np.moveaxis(X, mode, 0).reshape(X.shape[mode], -1)
        factors[mode] = np.linalg.lstsq(design, unfolded.T)[0].T
        found.append(1 - np.linalg.norm(X - full(factors)) / np.linalg.norm(X))
    return found[X.ndim - 1 :: X.ndim]


@pytest.mark.parametrize("kind", [np.asarray, coo])
def test_fits_follow_pyttb(kind):
    pyttb = pytest.importorskip("pyttb")
    X, start = noisy(), factors_of()
    theirs = coo(X).to_pyttb() if kind is coo else pyttb.tensor(X)
    ours = tc.cp(kind(X), RANK, init=pyttb.ktensor(start), max_iters=25, tol=0)
    for count in (1, 2, 7, 25):
        options = {"init": pyttb.ktensor(start), "maxiters": count, "stoptol": 0, "printitn": 0}
        model, _, record = pyttb.cp_als(theirs, RANK, **options)
        assert fits(ours)[count - 1] == pytest.approx(record["fit"], abs=1e-8)
    np.testing.assert_allclose(ours.weights, model.weights, rtol=1e-8)
    np.testing.assert_allclose(ours.to_dense(), model.full().data, atol=1e-8)


@pytest.mark.parametrize(
    ("shape", "kind"), [((12, 11), np.asarray), ((12, 11), coo), ((3, 2, 1, 3, 2, 2, 3, 2), coo)]
)
def test_other_orders(shape, kind):
    X, start = noisy(shape), factors_of(shape)
    model = tc.cp(kind(X), RANK, init=start, max_iters=4, tol=0)
    np.testing.assert_allclose(fits(model), plain_als(X, start, 4), atol=1e-10)


@pytest.mark.parametrize("kind", [np.asarray, coo])
def test_passes_that_straddle_iterations(kind, monkeypatch, tmp_path):
    monkeypatch.setattr(partials, "cheapest_runs", lambda *_: [(2, 0), (1, 2), (0, 1)])
    X, start = noisy(), factors_of()
    whole = tc.cp(kind(X), RANK, init=start, max_iters=5, tol=0)
    np.testing.assert_allclose(fits(whole), plain_als(X, start, 5), atol=1e-12)
    for count in range(1, 6):
        resumed = tc.cp(
            kind(X), RANK, init=start, max_iters=count, tol=0, checkpoint=tmp_path / "c"
        )
    assert fits(resumed) == fits(whole)
    assert all(map(np.array_equal, resumed.factors, whole.factors))


@given(st.lists(st.integers(1, 3000), min_size=2, max_size=7), st.integers(1, 64), st.randoms())
def test_runs_take_the_modes_in_turn(shape, rank, random):
    entries = random.randint(1, math.prod(shape))
    runs = schedule.cheapest_runs(shape, rank, entries, lambda run: random.random())
    updates = [*itertools.chain(*runs), runs[0][0]]
    assert all((a + 1) % len(shape) == b for a, b in itertools.pairwise(updates))
    for run in (run for run in runs if len(run) > 1):
        assert len(run) < len(shape)
        assert math.prod(shape[mode] for mode in run) * rank <= max(entries, 1 << 18)


def test_passes_are_shared_only_where_that_pays():
    shape = (200, 200, 200)
    assert sorted(schedule.cheapest_runs(shape, 32, 200**3, lambda run: 0.1)) == [
        (0, 1),
        (1, 2),
        (2, 0),
    ]
    dear = schedule.cheapest_runs(shape, 32, 200**3, lambda run: len(run) ** 2)
    assert sorted(dear) == [(0,), (1,), (2,)]


@pytest.mark.parametrize("init", ["random", "svd"])
def test_amino_acids(shared, init):
    X = np.load(shared / "data" / "dense" / "aminoacids.npy")
    assert tc.cp(X, 3, init=init, **CLOSELY).fit == pytest.approx(0.97495148, abs=1e-8)


def test_random_starts_seldom_stall_on_amino_acids(shared):
    X = np.load(shared / "data" / "dense" / "aminoacids.npy")
    assert sum(tc.cp(X, 3, seed=seed).fit < 0.974 for seed in range(40)) <= 3


@pytest.mark.parametrize("kind", [np.asarray, coo])
@pytest.mark.parametrize("noise", [0, 1e-10, 1e-6, 1e-3])
def test_a_planted_model_and_its_fit_near_one(kind, noise):
    X = full(factors_of()) + noise * noisy()
    model = tc.cp(kind(X), RANK, **CLOSELY)
    assert model.score(factors_of()) > 0.999
    assert model.fit == pytest.approx(true_fit(model, X), abs=1e-12)
    assert model.stopped == "converged"
    assert list(model.weights) == sorted(model.weights, reverse=True)


def test_stopping_and_seeds():
    X = noisy()
    model = tc.cp(X, RANK, seed=3, tol=1e-3)
    changes = np.diff(fits(model))
    assert changes[-1] < 1e-3 <= changes[:-1].min()
    assert fits(tc.cp(X, RANK, seed=3, tol=0, max_iters=60))[: len(changes) + 1] == fits(model)
    assert len(tc.cp(full(factors_of()), RANK, init=factors_of(), tol=0).history) == 50
    assert fits(tc.cp(X, RANK, seed=4, tol=1e-3)) != fits(model)


def test_a_given_start_is_kept_and_can_be_continued():
    X, start = noisy(), factors_of()
    unmoved = tc.cp(X, RANK, init=start, max_iters=0)
    np.testing.assert_allclose(unmoved.to_dense(), full(start), atol=1e-12)
    assert unmoved.fit == pytest.approx(true_fit(unmoved, X))
    first = tc.cp(X, RANK, init=start, max_iters=3, tol=0)
    before = first.to_dense()
    second = tc.cp(X, RANK, init=first, max_iters=3, tol=0)
    np.testing.assert_allclose(fits(first) + fits(second), plain_als(X, start, 6))
    assert all(map(np.array_equal, start, factors_of()))
    assert np.array_equal(before, first.to_dense())


@pytest.mark.parametrize("kind", [np.asarray, coo])
def test_the_svd_start(kind):
    X = noisy()
    start = tc.cp(kind(X), RANK, init="svd", max_iters=0)
    for mode, factor in enumerate(start.factors):
        vectors = np.linalg.svd(np.moveaxis(X, mode, 0).reshape(SHAPE[mode], -1))[0][:, :RANK]
        np.testing.assert_allclose(factor @ factor.T, vectors @ vectors.T, atol=1e-6)


def test_an_svd_start_of_a_rank_above_an_extent():
    X = full(factors_of((12, 2, 10)))
    assert tc.cp(X, RANK, init="svd", **CLOSELY).fit > 0.999


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: X.astype(np.float32),
        lambda X: X.astype(np.int8),
        lambda X: coo(X.astype(np.uint16)),
        lambda X: np.asfortranarray(X[::-1])[::-1],
        lambda X: tc.asarray(X, "csf(2,0,1)"),
        lambda X: X.tolist(),
        lambda X: pytest.importorskip("pyttb").tensor(X),
    ],
)
def test_operands_of_every_kind(convert):
    model = tc.cp(convert(noisy()), RANK, init=factors_of(), max_iters=3, tol=0)
    np.testing.assert_allclose(fits(model), plain_als(noisy(), factors_of(), 3), atol=1e-12)


def test_bool_and_symmetric_operands():
    factor = factors_of()[0]
    symmetric = full([factor] * 3)
    for X, dense in (
        (noisy() > 0, (noisy() > 0) * 1.0),
        (tc.asarray(symmetric, "symmetric"), symmetric),
    ):
        model = tc.cp(X, RANK, max_iters=3, seed=0)
        assert model.fit == pytest.approx(true_fit(model, dense))


@pytest.fixture
def dense_masks(monkeypatch):
    """As for large tensors. A list of cells is planned for anew in every call."""
    monkeypatch.setattr("tcompiler.algorithms.cp.decompose._FEW_CELLS", 0)


OPTIONS = [
    {},
    {"nonnegative": True},
    {"mask": observed()},
    {"mask": observed(), "nonnegative": True},
]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.usefixtures("dense_masks")
def test_scale_changes_nothing(options):
    for init in ("random", [*map(np.abs, factors_of())]):
        usual = tc.cp(noisy(), RANK, init=init, max_iters=4, seed=0, **options)
        for scale in (1e-300, 1e-150, 1e150, 1e300):
            scaled = tc.cp(noisy() * scale, RANK, init=init, max_iters=4, seed=0, **options)
            np.testing.assert_allclose(fits(scaled), fits(usual), rtol=1e-8)
            np.testing.assert_allclose(scaled.weights / scale, usual.weights, rtol=1e-7)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("init", ["random", "svd", [np.ones((n, RANK)) for n in SHAPE]])
@pytest.mark.usefixtures("dense_masks")
def test_less_rank_than_is_asked_for(options, init):
    lone = np.zeros(SHAPE)
    lone[tuple(np.argwhere(observed())[0])] = 7
    gapped = full([np.maximum(factor, 0) for factor in factors_of(rank=1)])
    for X in (np.ones(SHAPE), lone, gapped):
        model = tc.cp(X, RANK, init=init, max_iters=40, tol=0, seed=0, **options)
        assert model.fit == pytest.approx(true_fit(model, X, options.get("mask", True)), abs=1e-9)
        assert model.fit > (0.99 if options else 1 - 1e-8)
        assert model.weights.max() < 1e4 * np.linalg.norm(X)


@pytest.mark.parametrize("kind", [np.asarray, coo])
def test_a_planted_nonnegative_model(kind):
    planted = [np.maximum(factor, 0) for factor in factors_of()]
    model = tc.cp(kind(full(planted)), RANK, nonnegative=True, **CLOSELY)
    assert model.score(planted) > 1 - 1e-8
    assert min(factor.min() for factor in model.factors) == 0


def gradients(model, X, mask):
    residual = (model.to_dense() - X) * mask
    return [tc.mttkrp(residual, model.factors, mode) for mode in range(X.ndim)]


@pytest.mark.parametrize(
    ("rank", "options"), [*((RANK, each) for each in OPTIONS), (6, OPTIONS[1])]
)
def test_the_end_is_a_constrained_minimum(rank, options):
    X = full([np.maximum(factor, 0) for factor in factors_of(rank=rank)]) + 0.02 * (noisy() - 2)
    model = tc.cp(X, rank, **CLOSELY | {"max_iters": 2000}, **options)
    mask = options.get("mask", True)
    assert model.fit == pytest.approx(true_fit(model, X, mask), abs=1e-11)
    assert np.diff(fits(model)).min() > -1e-12
    for factor, gradient in zip(model.factors, gradients(model, X, mask), strict=True):
        assert factor.min() >= 0 or "nonnegative" not in options
        slack = np.minimum(factor, gradient) if "nonnegative" in options else gradient
        assert np.abs(slack).max() < 1e-4


@pytest.mark.parametrize("mask", [None, observed()])
def test_negative_data_has_a_zero_nonnegative_model(mask):
    model = tc.cp(-noisy(), RANK, nonnegative=True, mask=mask, seed=0)
    assert model.fit == pytest.approx(0, abs=1e-9)
    np.testing.assert_allclose(model.to_dense(), 0, atol=1e-8)


@pytest.mark.parametrize("data_kind", [np.asarray, coo])
@pytest.mark.parametrize("mask_kind", [np.asarray, coo])
@pytest.mark.parametrize("listed", [True, False])
def test_missing_cells_are_filled_in(data_kind, mask_kind, listed, monkeypatch):
    if not listed:
        monkeypatch.setattr("tcompiler.algorithms.cp.decompose._FEW_CELLS", 0)
    planted, mask = factors_of(), observed()
    planted[0][:2] = 0
    X = full(planted)
    model = tc.cp(data_kind(np.where(mask, X, np.nan)), RANK, mask=mask_kind(mask), **CLOSELY)
    np.testing.assert_allclose(model.to_dense(), X, atol=1e-9)


def test_slices_with_no_or_too_few_observations():
    X, mask = full(factors_of()), observed()
    mask[:2] = False
    mask[1, 0, 0] = True
    model = tc.cp(X, RANK, mask=mask, **CLOSELY | {"tol": 0, "max_iters": 100})
    np.testing.assert_allclose(model.to_dense()[2:], X[2:], atol=1e-9)
    assert not model.factors[0][0].any()
    assert np.abs(model.to_dense()[1]).max() < 10 * np.abs(X).max()


def test_empty_slices_are_left_out_and_change_nothing(tmp_path):
    X, start = noisy(), factors_of()
    X[[0, 1, 5, 6, 7, 8, 11]] = X[:, 3:] = X[:, :, 4:6] = 0
    assert occupied(checked_data(coo(X)), start).data.shape == (8, 6, 10)
    for count in (0, 1, 4):
        options = {"init": start, "max_iters": count, "tol": 0}
        model = tc.cp(coo(X), RANK, checkpoint=tmp_path / "c", **options)
        np.testing.assert_allclose(fits(model), plain_als(X, start, count), atol=1e-12)
        assert model.fit == pytest.approx(true_fit(model, X), abs=1e-12)
        assert model.factors[0][0].any() == (not count)


def test_a_sparse_mask_costs_only_its_entries():
    X, mask = full(factors_of()), observed()
    cells, shape = [1000 * column for column in np.nonzero(mask)], (20_000,) * 3
    data = tc.sparse(cells, X[mask], shape)
    model = tc.cp(data, RANK, mask=tc.sparse(cells, True, shape), tol=1e-7, seed=1)
    rows = [factor[: 1000 * n : 1000] for factor, n in zip(model.factors, SHAPE, strict=True)]
    np.testing.assert_allclose(full([rows[0] * model.weights, *rows[1:]]), X, atol=1e-4)


@pytest.mark.parametrize("options", OPTIONS)
def test_a_resumed_run_has_the_same_bits(options, tmp_path):
    whole = tc.cp(noisy(), RANK, max_iters=6, tol=0, seed=2, **options)
    for count in (1, 3, 6):
        resumed = tc.cp(
            noisy(), RANK, max_iters=count, tol=0, seed=2, checkpoint=tmp_path / "c", **options
        )
    assert fits(resumed) == fits(whole)
    assert all(map(np.array_equal, resumed.factors, whole.factors))


def test_the_version_1_checkpoint(tmp_path):
    path = shutil.copy(Path(__file__).parent / "samples" / "checkpoint-1-cp.npz", tmp_path)
    X, start = noisy(), factors_of()
    with pytest.raises(tc.Error, match="has run 2 iterations"):
        tc.cp(X, RANK, init=start, max_iters=1, tol=0, checkpoint=path)
    resumed = tc.cp(X, RANK, init=start, max_iters=5, tol=0, checkpoint=path)
    np.testing.assert_allclose(fits(resumed), plain_als(X, start, 5), atol=1e-12)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"X": np.ones(5)}, "at least 2 modes"),
        ({"X": np.ones((0, 3, 3))}, "empty"),
        ({"X": tc.sparse([[], [], []], [], SHAPE)}, "empty"),
        ({"X": np.full(SHAPE, np.nan)}, "nan"),
        ({"X": np.ones(SHAPE, complex)}, "complex"),
        ({"rank": 0}, "rank"),
        ({"rank": 2.5}, "rank"),
        ({"rank": 10**9}, "rank"),
        ({"rank": 60_000}, "rank"),
        ({"init": "nvecs"}, "init"),
        ({"init": factors_of()[:2]}, "2 factors"),
        ({"init": factors_of(rank=2)}, "shape"),
        ({"init": factors_of(), "nonnegative": True}, "negative"),
        ({"init": [np.zeros((n, RANK)) for n in SHAPE]}, "zero"),
        ({"mask": np.ones((2, 2), bool)}, "mask has shape"),
        ({"mask": np.zeros(SHAPE, bool)}, "observed"),
        ({"max_iters": -1}, "max_iters"),
        ({"tol": math.nan}, "tol"),
        ({"seed": "x"}, "seed"),
        ({"target": "cpu"}, "target"),
    ],
)
def test_refusals(change, words, monkeypatch):
    monkeypatch.setattr("tcompiler.native.memory.available_bytes", lambda: 1 << 33)
    with pytest.raises(tc.Error, match=words):
        tc.cp(**{"X": noisy(), "rank": RANK} | change)
