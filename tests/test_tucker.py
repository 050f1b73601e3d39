import itertools
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from support import random_dense

import tcompiler as tc
from tcompiler.algorithms.tucker import products, singular
from tcompiler.algorithms.tucker.programs import Programs
from tcompiler.native.lapack import largest_eigenpairs

SHAPE, RANKS = (12, 13, 14), (3, 3, 3)


def times(G, factors):
    for factor in factors:
        G = np.tensordot(G, factor, (0, 1))
    return G


def drawn(shape=SHAPE, ranks=RANKS, seed=1):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(each) for each in zip(shape, ranks, strict=True)]


def planted(shape=SHAPE, ranks=RANKS):
    return times(np.random.default_rng(5).standard_normal(ranks), drawn(shape, ranks, 6))


def thinned(*shape):
    rng = np.random.default_rng(2)
    return rng.random(shape) * (rng.random(shape) < 0.1)


def unfolded(X, mode):
    return np.moveaxis(X, mode, 0).reshape(X.shape[mode], -1)


def error(X, other):
    return np.linalg.norm(X - other) / np.linalg.norm(X)


def assert_orthonormal(*factors, atol=1e-12):
    for U in factors:
        np.testing.assert_allclose(U.T @ U, np.eye(U.shape[1]), atol=atol)


def fits(model):
    return [record["fit"] for record in model.history]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("shape", "format"), [(SHAPE, "dense"), (SHAPE, "coo"), ((6, 7, 5, 6), "dense")]
)
def test_hooi_follows_pyttb(shape, format):
    pyttb = pytest.importorskip("pyttb")
    X, ranks = tc.asarray(thinned(*shape), format), (3,) * len(shape)
    theirs, start = pyttb.tensor(X) if format == "dense" else X.to_pyttb(), drawn(shape, ranks)
    wanted = [pyttb.tucker_als(theirs, ranks, 0, n, None, start, 0)[2]["fit"] for n in (1, 2, 3, 4)]
    model = tc.tucker(X, ranks, init=start, max_iters=4, tol=0)
    np.testing.assert_allclose(fits(model), wanted, atol=1e-10, rtol=0)
    assert model.fit == pytest.approx(1 - error(tc.asarray(X, "dense"), model.to_dense()))
    assert_orthonormal(*model.factors)


def test_no_iterations_give_the_hosvd():
    X = thinned(*SHAPE)
    for mode, U in enumerate(tc.tucker(X, RANKS, max_iters=0).factors):
        wanted = np.linalg.svd(unfolded(X, mode))[0][:, :3]
        np.testing.assert_allclose(np.abs(U.T @ wanted), np.eye(3), atol=1e-10)


@pytest.mark.parametrize("scale", [1, 1e200, 1e-200])
@pytest.mark.parametrize("init", ["svd", "random"])
def test_a_planted_model_is_recovered(init, scale):
    model = tc.tucker(planted() * scale, RANKS, init=init, seed=0)
    assert error(planted(), times(model.core / scale, model.factors)) < 1e-13
    assert model.fit > 1 - 1e-13
    assert model.stopped == "converged"


@pytest.mark.parametrize("ranks", [(5, 5, 5), (12, 3, 3), SHAPE])
def test_factors_are_orthonormal_past_the_rank(ranks):
    single = np.zeros(SHAPE)
    single[1, 2, 3] = 4
    for X in (planted(), np.ones(SHAPE), single):
        model = tc.tucker(X, ranks)
        assert_orthonormal(*model.factors)
        assert error(X, times(model.core, model.factors)) < 1e-12


@pytest.mark.parametrize("format", ["dense", "coo"])
@pytest.mark.parametrize(
    "values",
    [[1, 1e-5, 1e-10, 1e-15], [1, 0, 0, 0], [1, 1, 1, 0.99], np.linspace(1, 0.8, 150)],
    ids=["decaying", "deficient", "repeated", "flat"],
)
def test_singular_vectors_of_hard_spectra(values, format):
    for shape in ((150, 160), (160, 150)):
        U, V = (np.linalg.qr(A)[0] for A in drawn(shape, (len(values),) * 2))
        X = (U * values) @ V.T
        found = singular.leading_vectors(tc.asarray(X, format), 0, 3)
        assert_orthonormal(found)
        left = np.linalg.norm(X - found @ (found.T @ X))
        assert left == pytest.approx(np.linalg.norm(values[3:]), abs=1e-13, rel=1e-12)


def test_some_eigenpairs_are_those_of_all():
    A = random_dense(60, 60)
    values, vectors = largest_eigenpairs(A := A + A.T, 4)
    np.testing.assert_allclose(values[:4], np.linalg.eigvalsh(A)[:-5:-1])
    np.testing.assert_allclose(A @ vectors, vectors * values, atol=1e-12)


@pytest.mark.parametrize("order", [3, 4])
def test_each_schedule_gives_the_same_products(order):
    shape, modes = (4, 5, 6, 5)[:order], tuple(range(order))
    X, trees = random_dense(*shape), [products._tree(modes, cut) for cut in modes[1:]]
    for schedule in (*trees, products._rolling(modes)):
        shared = products.Products(Programs(None), X, dict.fromkeys(modes, 2))
        shared.schedule, factors = tuple(schedule), dict(enumerate(drawn(shape, (2,) * order)))
        for sweep, mode in itertools.product(range(order), modes):
            others = [np.eye(shape[n]) if n == mode else factors[n].T for n in modes]
            found = shared.without(mode, sweep, factors).tensor
            np.testing.assert_allclose(found, times(X, others), atol=1e-10)
            factors[mode] = random_dense(shape[mode], 2, seed=sweep)


def test_the_planner_prices_sharing_above_a_pass_a_mode():
    ranked, dtype = tuple((mode, 20) for mode in range(3)), np.dtype(float)
    schedule = products._schedule(Programs(tc.CPU(1)), (400, 400, 400), dtype, ranked)
    assert len({path[0] for path in schedule}) < len(schedule)


@pytest.mark.parametrize("modes", [[1], [2, 0]])
def test_partial_tucker_of_a_sparse_tensor_is_that_of_the_dense_one(modes, monkeypatch):
    X = thinned(*SHAPE)
    monkeypatch.setattr(products, "_CELLS_AN_ENTRY", 0)
    dense, sparse = (tc.tucker(Y, 3, modes=modes) for Y in (X, tc.asarray(X, "coo")))
    assert dense.core.shape == tuple(3 if n in modes else SHAPE[n] for n in range(3))
    assert dense.fit == pytest.approx(1 - error(X, dense.to_dense()))
    np.testing.assert_allclose(fits(sparse), fits(dense), atol=1e-10)


def test_other_operands():
    X = np.round(planted() * 10)
    wanted = tc.tucker(X, RANKS).fit
    for other in (X.astype(np.int16), X[::-1].copy()[::-1], X.tolist()):
        assert tc.tucker(other, RANKS).fit == pytest.approx(wanted)
    model = tc.tucker(X.astype(np.float32), RANKS)
    assert {array.dtype for array in (model.core, *model.factors)} == {np.dtype(np.float32)}
    assert model.fit == pytest.approx(wanted, abs=1e-4)
    assert_orthonormal(*model.factors, atol=1e-5)


@pytest.mark.parametrize("format", ["dense", "coo"])
def test_nonnegative_tucker_recovers_a_planted_model(format):
    factors = [np.maximum(U, 0) for U in drawn()]
    # With a faint component, the fit has local optima that hold most starts.
    core = np.random.default_rng(0).random(RANKS) ** 3 + np.einsum("ij,jk->ijk", *[np.eye(3)] * 2)
    X = times(core, factors)
    model = tc.tucker(tc.asarray(X, format), RANKS, nonnegative=True, max_iters=100, tol=0)
    assert min(array.min() for array in (model.core, *model.factors)) >= 0
    assert np.diff(fits(model)).min() > -1e-7
    assert model.fit == pytest.approx(1 - error(X, times(model.core, model.factors)), abs=1e-7)
    assert model.fit > 0.995


@pytest.mark.parametrize("nonnegative", [False, True])
def test_a_resumed_run_ends_as_an_unbroken_one(nonnegative, tmp_path):
    X, options = (
        thinned(*SHAPE),
        {"init": "random", "seed": 3, "nonnegative": nonnegative, "tol": 0},
    )
    for limit in (0, 3, 6):
        resumed = tc.tucker(X, RANKS, max_iters=limit, checkpoint=tmp_path / "run.npz", **options)
    unbroken = tc.tucker(X, RANKS, max_iters=6, **options)
    assert fits(resumed) == fits(unbroken)
    assert np.array_equal(resumed.core, unbroken.core)


@pytest.mark.parametrize("name", ["tucker", "nonnegative-tucker"])
def test_a_kept_checkpoint_goes_on(name, tmp_path):
    X = np.arange(np.prod(SHAPE)).reshape(SHAPE) ** 2 % 101 / 4
    options = {"nonnegative": name != "tucker", "tol": 0, "max_iters": 4}
    path = shutil.copy(Path(__file__).parent / "samples" / f"checkpoint-1-{name}.npz", tmp_path)
    kept = tc.tucker(X, RANKS, checkpoint=path, **options | {"max_iters": 2})
    resumed = tc.tucker(X, RANKS, checkpoint=path, **options)
    assert resumed.history[:2] == kept.history
    assert np.isclose(kept.fit, 1 - error(X, kept.to_dense()))
    np.testing.assert_allclose(fits(resumed), fits(tc.tucker(X, RANKS, **options)))


def test_sparse_tucker_holds_no_matrix_of_two_modes(shared):
    X = tc.read(shared / "data/sparse/sotu-trigrams.tns.gz")
    with pytest.raises(MemoryError, match="reduce more of them"):
        tc.tucker(X, 3, modes=[0])
    tc.tucker(X, RANKS, max_iters=1)
    tracemalloc.start()
    try:
        model = tc.tucker(X, RANKS, max_iters=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * X.shape[0] ** 2 / 30
    assert X.values @ model.predict(X) == pytest.approx(np.square(model.core).sum())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "at least 1"),
        ({"ranks": 2.5}, "is an integer"),
        ({"ranks": (3, 14, 3)}, "above its extent 13"),
        ({"ranks": (3, 3)}, "2 entries"),
        ({"modes": [0, -3]}, "mode 0 twice"),
        ({"modes": []}, "empty"),
        ({"modes": [3]}, "out of range"),
        ({"init": "nvecs"}, "one of"),
        ({"init": drawn()[:2]}, "2 factors"),
        ({"init": drawn(), "nonnegative": True}, "negative entries"),
        ({"X": np.full(SHAPE, np.nan)}, "nan"),
        ({"X": np.zeros(SHAPE)}, "empty"),
        ({"X": np.ones(SHAPE, complex)}, "real"),
        ({"X": tc.sparse([[0]] * 3, 1.0, (10**13,) * 3)}, "needs"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(tc.Error, match=message):
        tc.tucker(**{"X": np.ones(SHAPE), "ranks": 3} | options)


@pytest.mark.parametrize("shape", [(20, 20, 20), (150, 40)])
def test_robust_pca_recovers_both_parts(shape, tmp_path):
    rng, L = np.random.default_rng(0), planted(shape, (2,) * len(shape))
    S, mask = (rng.random(shape) < 0.03) * rng.choice([-9, 9], shape), rng.random(shape) < 0.9
    X = np.where(mask, L + S, np.nan)
    low_rank, outliers = parts = tc.robust_pca(X, mask=mask)
    assert parts.stopped == "converged"
    assert parts[0] is low_rank
    assert parts[len(parts) - 1] is outliers
    assert error(L, low_rank) < 1e-4
    assert error(S * mask, outliers) < 1e-4
    for limit in (5, 500):
        resumed = tc.robust_pca(X, mask=mask, max_iters=limit, checkpoint=tmp_path / "run.npz")
    assert np.array_equal(resumed.low_rank, low_rank)


def test_robust_pca_recovers_a_tensor_of_four_modes():
    rng, shape = np.random.default_rng(1), (12,) * 4
    L = np.einsum("ir,jr,kr,lr->ijkl", *(rng.standard_normal((n, 2)) for n in shape))
    S, mask = (rng.random(shape) < 0.05) * rng.choice([-10, 10], shape), rng.random(shape) < 0.85
    assert error(L, tc.robust_pca(L + S, mask=mask, tol=1e-4).low_rank) < 1e-3


@pytest.mark.parametrize(
    ("format", "order", "symmetric"),
    [("dense", 3, None), ("dense", 3, False), ("symmetric", 3, None), ("dense", 4, True)],
)
def test_the_power_method_recovers_orthogonal_terms(format, order, symmetric):
    Q, weights = np.linalg.qr(drawn()[0])[0], np.array([5.0, -4, 3])
    X = tc.CPModel(weights, [Q] * order).to_dense()
    model = tc.power_method(tc.asarray(X, format), 3, symmetric=symmetric, seed=0)
    np.testing.assert_allclose(model.weights, weights if order == 4 else np.abs(weights))
    assert error(X, model.to_dense()) < 1e-7
    assert symmetric is False or all(np.array_equal(U, model.factors[0]) for U in model.factors)


def test_the_power_method_leaves_a_sparse_tensor_sparse():
    X = tc.sparse([[5, 70], [6, 80], [7, 9000]], [-3.0, 2.0], (10**4, 2 * 10**4, 10**4))
    model = tc.power_method(X, 2, seed=0)
    np.testing.assert_allclose(model.predict(X), X.values)


def test_refusals_of_robust_pca_and_the_power_method():
    with pytest.raises(tc.Error, match="to_dense"):
        tc.robust_pca(tc.asarray(thinned(*SHAPE), "coo"))
    with pytest.raises(tc.Error, match="penalty"):
        tc.robust_pca(planted(), penalty=0)
    for X in (planted(), random_dense(12, 12, 12)):
        with pytest.raises(tc.Error, match="not symmetric"):
            tc.power_method(X, symmetric=True)
