"""`tc.gcp`, as a user calls it."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.algorithms.gcp import steps

SHAPE, RANK = (40, 32, 24), 3
BRIEF = {"batch_size": 2000, "epoch_iters": 30, "max_epochs": 3, "seed": 1}


def planted(mean, shape=SHAPE):
    """A model with this mean, and a generator for its noise."""
    rng = np.random.default_rng(0)
    factors = [rng.gamma(0.6, size=(extent, RANK)) for extent in shape]
    scale = mean / np.einsum("ir,jr,kr->ijk", *factors).mean()
    return tc.CPModel(np.full(RANK, scale), factors), rng


def as_sparse(dense):
    return tc.sparse(dense.nonzero(), dense[dense != 0], dense.shape)


def poisson_loss(X, model, mask=True):
    M = model.to_dense()
    return (M - X * np.log(M + 1e-10)).sum(where=mask)


@pytest.fixture(scope="module")
def truth():
    return planted(0.5)[0]


@pytest.fixture(scope="module")
def counts(truth):
    return np.random.default_rng(1).poisson(truth.to_dense()).astype(float)


def assert_same(one, other):
    np.testing.assert_equal([one.weights, *one.factors], [other.weights, *other.factors])
    assert [h["loss"] for h in one.history] == [h["loss"] for h in other.history]


def test_a_planted_poisson_model_is_recovered(truth, counts):
    model = tc.gcp(as_sparse(counts), RANK, seed=0)
    assert model.score(truth) > 0.9
    assert model.stopped == "converged"
    assert model.loss < poisson_loss(counts, truth)
    assert model.loss_is_exact
    assert model.loss == pytest.approx(poisson_loss(counts, model), rel=1e-10)
    error = np.linalg.norm(counts - model.to_dense()) / np.linalg.norm(counts)
    assert model.fit == pytest.approx(1 - error)
    assert all((factor >= 0).all() for factor in model.factors)
    losses = [record["loss"] for record in model.history]
    assert losses == sorted(losses, reverse=True)
    assert {"gradient_seconds", "update_seconds", "sampling_seconds"} < model.history[0].keys()


def test_the_polish_reaches_the_minimum_and_resumes(counts, tmp_path):
    X, options = as_sparse(counts), {"seed": 0, "epoch_iters": 60}
    rough, model = tc.gcp(X, RANK, polish=False, **options), tc.gcp(X, RANK, **options)
    best = tc.gcp(X, RANK, init=model, method="L-BFGS-B")
    assert model.loss - best.loss < (rough.loss - best.loss) / 10
    assert model.history[-1]["loss"] == pytest.approx(model.loss, rel=1e-10)
    for limit in (len(rough.history), len(rough.history) + 1, 100):
        resumed = tc.gcp(X, RANK, max_epochs=limit, checkpoint=tmp_path / "run.npz", **options)
    assert_same(resumed, model)


def test_a_planted_bernoulli_model_is_recovered():
    truth, rng = planted(0.3, (60, 50, 40))
    odds = truth.to_dense()
    X = rng.random(odds.shape) < odds / (1 + odds)
    assert tc.gcp(as_sparse(X), RANK, loss="bernoulli-odds", seed=0).score(truth) > 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"method": "sgd", "starts": 1},
        {"method": "lbfgsb"},
        {"sampling": "uniform", "starts": 1},
        {"sampling": "semi-stratified", "starts": 1},
        {"sampling": "nonzeros", "starts": 1},
    ],
)
def test_every_method_and_sampling_recovers_it(truth, counts, options):
    model = tc.gcp(as_sparse(counts), RANK, seed=0, polish=False, **options)
    assert model.score(truth) > 0.9
    assert model.loss == pytest.approx(poisson_loss(counts, model), rel=1e-10)


@pytest.mark.parametrize("method", ["adam", "lbfgsb"])
def test_what_is_not_observed_has_no_effect(truth, counts, method):
    mask = np.random.default_rng(2).random(SHAPE) < 0.6
    options = {"method": method, "seed": 0, "starts": 1}
    model = tc.gcp(np.where(mask, counts, np.nan), RANK, mask=mask, **options)
    assert model.score(truth) > 0.9
    assert model.loss == pytest.approx(poisson_loss(counts, model, mask), rel=1e-10)
    other = tc.gcp(as_sparse(np.where(mask, counts, -0.5)), RANK, mask=as_sparse(mask), **options)
    assert other.loss == pytest.approx(model.loss, rel=1e-3)


@pytest.mark.parametrize("unit", [1e-12, 1e9])
def test_the_units_of_the_data_do_not_matter(unit):
    rng = np.random.default_rng(0)
    truth = tc.CPModel(np.full(RANK, unit), [rng.normal(size=(n, RANK)) for n in SHAPE])
    X = truth.to_dense() + 0.01 * unit * rng.normal(size=SHAPE)
    model = tc.gcp(X, RANK, loss="gaussian", seed=0)
    assert model.fit > 0.99
    assert model.loss == pytest.approx(((X - model.to_dense()) ** 2).sum(), abs=0, rel=1e-9)


def test_a_loss_that_guards_against_zero_fits_data_in_small_units(truth):
    X = 1e-12 * truth.to_dense()
    assert tc.gcp(X, RANK, loss="gamma", seed=0, starts=1, polish=False).fit > 0.9


@pytest.mark.parametrize("method", ["local-sgd", "elastic"])
def test_one_process_has_no_copies_to_average(counts, method):
    X = as_sparse(counts)
    assert_same(tc.gcp(X, RANK, method=method, period=3, **BRIEF), tc.gcp(X, RANK, **BRIEF))


def test_an_expression_fits_as_its_name_does(counts):
    X = as_sparse(counts)
    own = tc.gcp(X, RANK, loss="m - x * log(m + 1e-10)  # counts", **BRIEF)
    assert_same(own, tc.gcp(X, RANK, **BRIEF))


def test_factors_are_free_unless_the_loss_or_the_caller_bounds_them(counts):
    def least(**options):
        return tc.gcp(counts - 2, RANK, loss="(m - x)^2", **BRIEF, **options).to_dense().min()

    assert least() < -1
    assert least(bound=0) >= 0


def test_a_seed_fixes_the_run(counts):
    X = as_sparse(counts)
    first = tc.gcp(X, RANK, **BRIEF)
    assert_same(first, tc.gcp(X, RANK, **BRIEF))
    assert first.loss != tc.gcp(X, RANK, **BRIEF | {"seed": 2}).loss
    assert [record["samples"] for record in first.history] == [60_000] * 3


@pytest.mark.parametrize(
    "options", [{"starts": 3}, {"method": "sgd"}, {"method": "lbfgsb", "epoch_iters": 3}]
)
def test_a_resumed_run_ends_as_an_unbroken_one(counts, tmp_path, options):
    X, options = as_sparse(counts), {"epoch_iters": 20, "seed": 3} | options
    for limit in (2, 4, 7):
        resumed = tc.gcp(X, RANK, max_epochs=limit, checkpoint=tmp_path / "run.npz", **options)
    assert_same(resumed, tc.gcp(X, RANK, max_epochs=7, **options))


def test_the_version_1_checkpoint(tmp_path):
    """Two ranks wrote it, after two epochs."""
    path = shutil.copy(Path(__file__).parent / "samples" / "checkpoint-1-gcp.npz", tmp_path)
    X = (np.arange(120) % 7).reshape(6, 5, 4)
    options = BRIEF | {"method": "local-sgd", "epoch_iters": 5, "checkpoint": path}
    kept = tc.gcp(X, RANK, **options | {"max_epochs": 2})
    assert kept.history[1]["communication_seconds"] > 0
    assert poisson_loss(X, kept) == pytest.approx(kept.history[1]["loss"], rel=1e-10)
    assert tc.gcp(X, RANK, **options).loss < kept.loss


def test_an_epoch_that_ends_in_nan_is_undone(counts, monkeypatch):
    X, add, calls = as_sparse(counts), steps.Gradient.add, []
    before = tc.gcp(X, RANK, **BRIEF | {"max_epochs": 1})

    def spoiled(self, batch):
        add(self, batch)
        calls.append(batch)
        if len(calls) == 40:
            self.total.matrices[1][5, 0] = math.nan

    monkeypatch.setattr(steps.Gradient, "add", spoiled)
    after = tc.gcp(X, RANK, **BRIEF | {"max_epochs": 2})
    np.testing.assert_equal(after.factors, before.factors)
    calls.clear()
    history = tc.gcp(X, RANK, **BRIEF).history
    assert [record["accepted"] for record in history] == [True, False, True]
    assert [record["rate"] for record in history] == pytest.approx([0.1, 0.1, 0.03])


def test_a_run_ends_after_its_failures(truth, counts):
    options = BRIEF | {"init": truth, "max_epochs": 9, "rate": 1e4, "max_fails": 1}
    model = tc.gcp(as_sparse(counts), RANK, **options)
    assert (len(model.history), model.stopped) == (2, "stalled")
    np.testing.assert_allclose(model.to_dense(), truth.to_dense())


def test_a_tensor_of_more_cells_than_an_int64_counts():
    shape, rng = (60_000,) * 4, np.random.default_rng(0)
    X = tc.sparse([rng.integers(4, size=600) for _ in shape], 1, shape)
    model = tc.gcp(X, 1, **BRIEF)
    total = model.weights[0] * math.prod(factor.sum() for factor in model.factors)
    logs = X.values * np.log(model.predict(X.coords) + 1e-10)
    assert model.loss == pytest.approx(total - logs.sum())
    assert model.loss_is_exact
    with pytest.raises(tc.Error, match=r"visits all 1.3e\+19 cells.*method='adam'"):
        tc.gcp(X, 1, loss="log1p(m) - x * m", method="lbfgsb")


def test_a_loss_over_too_many_cells_is_estimated():
    shape, rng = (700, 600, 500), np.random.default_rng(0)
    X = tc.sparse([rng.integers(n, size=5000) for n in shape], True, shape)
    model = tc.gcp(X, RANK, loss="bernoulli-odds", **BRIEF)
    assert not model.loss_is_exact
    # The odds are so small that log1p(m) is m.
    total = model.weights @ np.prod([factor.sum(0) for factor in model.factors], 0)
    expected = total - np.log(model.predict(X.coords) + 1e-10).sum()
    assert model.loss == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("form", [np.asarray, as_sparse])
@pytest.mark.parametrize(
    ("loss", "value"),
    [
        ("poisson", -1.0),
        ("poisson-log", 0.5),
        ("bernoulli-odds", 2.0),
        ("bernoulli-logit", -1.0),
        ("gamma", 0.0),
        ("rayleigh", -2.0),
        ("negative-binomial(2)", 1.5),
        ("beta(0.5)", -0.25),
        ("zero-truncated-poisson", 0.0),
    ],
)
def test_data_outside_the_domain_is_named(form, loss, value):
    X = np.ones(SHAPE)
    X[3, 1, 2] = value
    with pytest.raises(tc.Error, match=rf"loss takes .* holds {value} at \(3, 1, 2\)"):
        tc.gcp(form(X), RANK, loss=loss)


def skewed_events():
    """Two groups of events that share no coordinates, each by Zipf's law in every mode."""
    rng, weights = np.random.default_rng(0), 1 / np.arange(1, 1001) ** 1.5
    ranks = rng.choice(1000, (3, 20_000), p=weights / weights.sum())
    X = tc.sparse(2 * ranks + np.arange(20_000) % 2, 1.0, (2000,) * 3)
    shares = [np.bincount(c, X.values, 2000)[:, None] / 10_000 for c in X.coords]
    best = tc.CPModel(np.full(2, 10_000.0), [s * np.tile(np.eye(2), (1000, 1)) for s in shares])
    return X, 20_000 - X.values @ np.log(best.predict(X.coords))


@pytest.mark.parametrize("sampling", [None, "weighted"])
def test_skewed_counts_are_fitted_by_sampling_alone(sampling):
    X, least = skewed_events()
    options = {"epoch_iters": 100, "max_epochs": 6, "polish": False, "seed": 0}
    model = tc.gcp(X, 2, sampling=sampling, **options)
    # One component alone would lose log(4) for each event.
    assert model.loss < least + 0.1 * 20_000 * math.log(4)


def test_an_array_of_few_nonzeros_is_judged_by_them():
    X = np.zeros((100, 100, 100))
    X[3, 4, 5] = 7
    model = tc.gcp(X, 2, epoch_iters=20, max_epochs=8, polish=False, seed=0)
    assert model.loss == pytest.approx(7 - 7 * math.log(7), abs=0.1)
    assert model.history[-1]["loss"] == pytest.approx(model.loss)


def test_exact_zeros_need_a_polynomial():
    with pytest.raises(tc.Error, match=r"would visit all 8\.0e\+09 cells"):
        tc.gcp(skewed_events()[0], 2, loss="poisson-log", sampling="nonzeros")


def test_an_expression_that_is_not_finite_is_refused(counts):
    with pytest.raises(tc.Error, match="not finite on X at the start"):
        tc.gcp(as_sparse(counts), RANK, loss="m - log(x)", **BRIEF)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank must be at least 1"),
        ({"method": "newton"}, "method is one of"),
        ({"sampling": "semistratified"}, "did you mean 'semi-stratified'"),
        ({"sampling": "nonzeros", "mask": np.arange(30720).reshape(SHAPE) > 9}, "with a mask"),
        ({"method": "lbfgsb", "batch_size": 10}, "batch_size is for"),
        ({"method": "lbfgsb", "decay": 0.5}, "decay is for"),
        ({"method": "elastic", "period": 0}, "period must be at least 1"),
        ({"loss": "-m"}, "does not depend on x"),
        ({"loss": "huber(t=-1)"}, "a threshold above 0"),
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 10**14}, "samples needs"),
        ({"epoch_iters": 2.5}, "epoch_iters is an integer"),
        ({"rate": 0}, "rate must be finite and above 0"),
        ({"decay": 2}, "decay must be at most 1"),
        ({"bound": -1}, "bound of at least 0"),
        ({"bound": math.nan}, "bound must be finite"),
        ({"init": "svd"}, "init is one of"),
        ({"init": [np.ones((n, RANK)) for n in SHAPE], "starts": 2}, "init gives one start"),
    ],
)
def test_a_bad_option_is_refused(counts, options, message):
    with pytest.raises(tc.Error, match=message):
        tc.gcp(as_sparse(counts), **{"rank": RANK} | options)
