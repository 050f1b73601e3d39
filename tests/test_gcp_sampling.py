"""Samplers: every estimate is unbiased, and a batch depends only on its seed and number."""

import math

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.algorithms.fitting.data import checked_data
from tcompiler.algorithms.gcp.observations import Observations
from tcompiler.algorithms.gcp.sampling import SCHEMES, sampler

SHAPE = (5, 4, 3)


def counts(density, seed=0):
    rng = np.random.default_rng(seed)
    return np.where(rng.random(SHAPE) < density, rng.integers(1, 9, SHAPE), 0).astype(float)


def as_sparse(dense, stored=None):
    stored = dense != 0 if stored is None else stored
    return tc.sparse(stored.nonzero(), dense[stored], dense.shape)


def cells_of(batch, order=3):
    return tuple(batch[f"I{mode}"] for mode in range(order))


def assert_unbiased(observed, scheme, dense, mask=None, size=7, batches=1500):
    """Each observed cell's own term has weight 1 on average, and all other terms cancel."""
    drawn = sampler(observed, scheme, size, seed=5, threads=1)
    # For each batch and cell, the weights of its term as a zero, and with its value.
    weights = np.zeros((batches, 2, *dense.shape))
    for number, weight in enumerate(weights):
        batch = drawn.batch(number)
        cells, nonzero = cells_of(batch), batch["x"] != 0
        assert len(nonzero) == (min(size, np.count_nonzero(dense)) if drawn.omits_zeros else size)
        weight[0] = drawn.omits_zeros
        assert (batch["x"] == dense[cells])[nonzero | (not drawn.corrected)].all()
        as_zero = np.where(
            nonzero,
            -batch["nonzero_weight"] * drawn.corrected,
            batch["zero_weight"] * batch.get("w", 1),
        )
        np.add.at(weight[0], cells, as_zero)
        np.add.at(weight[1], cells, nonzero * batch["nonzero_weight"])
    expected = np.array([dense == 0, dense != 0]) & (True if mask is None else mask)
    error = weights.std(0) / math.sqrt(batches)
    assert (abs(weights.mean(0) - expected) <= 4.5 * error + 1e-12).all()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("density", [0, 0.03, 0.4, 0.97, 1])
@pytest.mark.parametrize("form", [as_sparse, np.asfortranarray])
def test_samplers_are_unbiased(scheme, density, form):
    dense = counts(density)
    assert_unbiased(Observations(form(dense)), scheme, dense)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stored_zeros_are_zeros(scheme):
    dense = counts(0.3)
    stored = (dense != 0) | (counts(0.5, seed=1) != 0)
    assert_unbiased(Observations(as_sparse(dense, stored)), scheme, dense)


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if scheme != "nonzeros"])
@pytest.mark.parametrize("data_form", [as_sparse, np.asarray])
@pytest.mark.parametrize("mask_form", [as_sparse, np.asarray])
def test_only_observed_cells_are_drawn(scheme, data_form, mask_form):
    dense, mask = counts(0.3), counts(0.6, seed=1) != 0
    data = checked_data(data_form(np.where(mask, dense, np.nan)), mask_form(mask))
    assert_unbiased(Observations(data.tensor, data.mask), scheme, dense, mask)


def test_zeros_of_a_crowded_slice_are_drawn_no_more_than_others():
    dense = np.zeros(SHAPE)
    dense[0].flat[1:] = dense[3].flat[2:] = 2
    assert_unbiased(Observations(as_sparse(dense)), "stratified", dense, size=10, batches=4000)


def test_values_keep_all_their_bits():
    dense = counts(0.3) * math.pi
    assert_unbiased(Observations(as_sparse(dense)), "stratified", dense)


@pytest.mark.parametrize("scheme", ["uniform", "stratified"])
def test_nonzeros_are_found_through_the_hashed_filter(scheme):
    shape, rng = (150, 120, 100), np.random.default_rng(0)
    X = tc.sparse([rng.integers(n, size=12_000) for n in shape], 1 + rng.random(12_000), shape)
    batch = sampler(Observations(X), scheme, 400_000, 0, 2).batch(3)
    assert (batch["x"] == X.to_dense()[cells_of(batch)]).all()
    total = np.where(batch["x"] != 0, batch["nonzero_weight"], 0).sum()
    assert total == pytest.approx(X.nnz, rel=0.08)


@pytest.mark.parametrize("scheme", ["uniform", "stratified", "semi-stratified"])
def test_more_cells_than_an_int64_counts(scheme):
    shape, rng = (2**31 - 1, 10**6, 2**20, 3, 10**9), np.random.default_rng(0)
    X = tc.sparse([rng.integers(n, size=50) for n in shape], 2.0, shape)
    batch = sampler(Observations(X), scheme, 20_000, 0, 1).batch(0)
    zero = batch["x"] == 0
    assert zero.sum() * batch["zero_weight"] == pytest.approx(math.prod(shape))
    assert (~zero).sum() * batch["nonzero_weight"] == (0 if scheme == "uniform" else 50)
    for column, extent in zip(cells_of(batch, 5), shape, strict=True):
        assert 0 <= column.min() <= column.max() < extent
        thirds = np.bincount(column[zero].astype(int) * 3 // extent) / zero.sum()
        np.testing.assert_allclose(thirds, 1 / 3, atol=0.015)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("size", [1001, 50_001])
def test_a_batch_depends_only_on_its_seed_and_number(scheme, size):
    observed = Observations(as_sparse(counts(0.3)))
    if scheme == "nonzeros":
        observed = Observations(tc.sparse(np.indices((50, 40, 60)).reshape(3, -1), 1.0))
    one, two = (sampler(observed, scheme, size, 9, threads) for threads in (1, 2))
    for number in range(40):
        earlier = one.batch(number)["I1"].copy()
    np.testing.assert_equal(one.batch(40), two.batch(40))
    assert not np.array_equal(earlier, one.batch(40)["I1"])
    two.reseed(10)
    assert not np.array_equal(one.batch(40)["I1"], two.batch(40)["I1"])
