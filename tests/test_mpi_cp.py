"""CP on the ranks of a real MPI job."""

import cp_on_ranks
import numpy as np
import pytest
from test_cp import RANK, coo, factors_of, fits, noisy, observed

import tcompiler as tc

FEW = {"max_iters": 3, "tol": 0, "seed": 0}


def assert_follow(models, serial):
    for model in models:
        np.testing.assert_allclose(fits(model), fits(serial), atol=1e-9)
        np.testing.assert_allclose(model.to_dense(), serial.to_dense(), rtol=1e-6, atol=1e-6)
        assert model.history == models[0].history
        assert all(map(np.array_equal, model.factors, models[0].factors))


def gapped():
    """With empty slices, and a first slice that holds most of the entries."""
    X = noisy()
    X[3:] = X[1:, 3:] = X[:, :, 4:6] = 0
    return coo(X)


@pytest.mark.parametrize(
    ("count", "X", "options", "distributed"),
    [
        (1, noisy(), {}, True),
        (2, noisy(), {"init": factors_of()}, True),
        (2, noisy(), {"init": "svd"}, False),
        (2, noisy(), {"nonnegative": True}, True),
        (2, coo(noisy()), {}, False),
        (3, gapped(), {}, True),
        (2, np.where(observed(), noisy(), np.nan), {"mask": observed()}, True),
        (2, coo(noisy()), {"mask": coo(observed()), "nonnegative": True}, True),
        (3, noisy((2, 2), 1), {}, True),
    ],
)
def test_ranks_follow_the_serial_fits(ranks, count, X, options, distributed):
    models = ranks(count, cp_on_ranks.fit, X, RANK, FEW | options, distributed)
    assert_follow(models, tc.cp(X, RANK, **FEW | options))


def test_ranks_agree_on_a_fresh_seed_and_keep_labels(ranks):
    X = coo(noisy())
    X = X.with_labels({name: np.arange(n) + 7 for name, n in zip("abc", X.shape, strict=True)})
    first, second = ranks(2, cp_on_ranks.fit, X, RANK, {"max_iters": 0})
    assert all(map(np.array_equal, first.factors, second.factors))
    assert list(second.labels) == ["a", "b", "c"]


@pytest.mark.parametrize(("X", "last"), [(noisy(), 1), (gapped(), 3)])
def test_a_checkpoint_resumes_at_any_rank_count(ranks, X, last, tmp_path):
    options = FEW | {"checkpoint": tmp_path / "run"}
    begun = tc.cp(X, RANK, **options | {"max_iters": 1})
    ranks(last, cp_on_ranks.fit, X, RANK, options | {"max_iters": 2})
    resumed = tc.cp(X, RANK, **options)
    assert resumed.history[0] == begun.history[0]
    assert_follow([resumed], tc.cp(X, RANK, **FEW))


def test_ctrl_c_on_one_rank_stops_all_after_the_iteration(ranks, tmp_path):
    options = FEW | {"checkpoint": tmp_path / "run"}
    models = ranks(2, cp_on_ranks.interrupted, noisy(), RANK, options)
    assert [(model.interrupted, len(model.history)) for model in models] == [(True, 2)] * 2
    resumed = ranks(1, cp_on_ranks.fit, noisy(), RANK, options)
    assert resumed[0].history[:2] == models[0].history
    assert_follow(resumed, tc.cp(noisy(), RANK, **FEW))


def test_a_refusal_on_one_rank_is_raised_on_all(ranks, tmp_path):
    spoilt, start = noisy(), factors_of()
    spoilt[11, 10, 9] = np.inf
    (tmp_path / "notes").write_text("mine")
    for common, changes, words in [
        ({}, {"rank": 0}, "rank must be at least 1"),
        ({}, {"rank": 2}, "not made the same call"),
        ({}, {"max_iters": 2}, "not made the same call"),
        ({}, {"mask": observed()}, "not made the same call"),
        ({"init": start}, {"init": factors_of(seed=1)}, "not made the same call"),
        ({}, {"X": noisy() + 1}, "X differs among the ranks"),
        ({"X": spoilt}, {}, "inf at (11, 10, 9)"),
        ({"X": 0 * noisy()}, {}, "no nonzero entry"),
        ({"checkpoint": tmp_path / "notes"}, {}, "not a checkpoint"),
    ]:
        arguments = {"X": noisy(), "rank": RANK} | common
        for message in ranks(2, cp_on_ranks.refusal, arguments, changes):
            assert words in message
    assert all("pass the target" in text for text in ranks(2, cp_on_ranks.on_the_cpu, noisy()))
