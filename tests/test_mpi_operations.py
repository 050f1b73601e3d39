"""Moments, Tucker and the other ready-made operations on real ranks, against one process."""

import operator
import os
import pickle

import numpy as np
import pytest
from operations_on_ranks import ByRank, Scattered, accumulated, call, torch_refusal, tucker_peak

import tcompiler as tc

LONG = os.environ.get("HYPOTHESIS_PROFILE") == "long"
ONE = tc.CPU(1)
RNG = np.random.default_rng(0)
SAMPLES = RNG.exponential(size=(60, 3))
THIN = SAMPLES * (RNG.random((60, 3)) < [0.2, 0.9, 0.3])
X = RNG.random((6, 6, 6))
S = tc.asarray(X * (RNG.random(X.shape) < 0.4), "coo")
U = RNG.random((6, 2))


def plain(value):
    if isinstance(value, list):
        return [*map(plain, value)]
    return value.tensor if isinstance(value, Scattered) else value


def serial(name, arguments, options=None):
    return operator.attrgetter(name)(tc)(*plain(arguments), **options or {}, target=ONE)


def on_all(ranks, count, *what):
    """The result that every rank has."""
    outcomes = ranks(count, call, *what)
    assert not isinstance(outcomes[0], str), outcomes[0]
    return [result for _, result in outcomes]


def fits(model):
    return [record["fit"] for record in model.history]


@pytest.mark.parametrize(
    ("count", "samples"),
    [
        (3, SAMPLES),
        (3, Scattered(SAMPLES + 1e9)),
        (3, Scattered(SAMPLES, (1, 3))),
        (3, SAMPLES[:2]),
        (2, (SAMPLES * 50).astype(np.int64) + 2**60),
        (2, tc.asarray(THIN, "csc")),
        (2, Scattered(tc.asarray(THIN, "csr"), (2, 1))),
        (2, Scattered(tc.asarray(THIN, "coo"), (1, 2))),
        (3, tc.sparse(([4], [1]), [2.0], (5, 3))),
    ],
)
def test_moments_are_those_of_one_process_and_the_same_on_every_rank(ranks, count, samples):
    for name, rest in [("moment", [3]), ("moment", [3, True]), ("cumulant", [4])]:
        first, *others = on_all(ranks, count, name, [samples, *rest])
        assert isinstance(first, tc.SymmetricTensor)
        assert all(np.array_equal(first, other) for other in others)
        np.testing.assert_allclose(first, serial(name, [samples, *rest]), rtol=1e-11, atol=1e-13)


def test_an_accumulator_has_the_rows_of_all_ranks(ranks):
    for pickled in ranks(2, accumulated, [Scattered(SAMPLES[:59]), SAMPLES[:0], SAMPLES[59:]]):
        totals = pickle.loads(pickled)
        assert totals.count == len(SAMPLES)
        np.testing.assert_allclose(totals.moment(), tc.moment(SAMPLES, 3), rtol=1e-12)
        np.testing.assert_allclose(totals.cumulant(), tc.cumulant(SAMPLES, 3), rtol=1e-11)


def test_kurtosis_vectors_are_on_every_rank(ranks):
    K = tc.cumulant(SAMPLES, 4)
    for _, vectors in on_all(ranks, 2, "kurtosis_vectors", [K]):
        np.testing.assert_allclose(vectors, tc.kurtosis_vectors(K)[1], atol=1e-12)


@pytest.mark.parametrize(
    ("tensor", "options"),
    [
        (Scattered(X), {}),
        (X, {"modes": [2, 0], "init": "random", "seed": 1}),
        (Scattered(S), {}),
        (Scattered(U @ U.T), {"nonnegative": True}),
    ],
)
def test_tucker_follows_the_serial_fits(ranks, tensor, options):
    options = options | {"max_iters": 3, "tol": 0}
    expected = serial("tucker", [tensor, 2], options)
    for model in on_all(ranks, 2, "tucker", [tensor, 2], options):
        np.testing.assert_allclose(fits(model), fits(expected), atol=1e-8)
        np.testing.assert_allclose(model.to_dense(), expected.to_dense(), atol=1e-7)


def test_tucker_goes_on_from_a_checkpoint_of_another_target(ranks, tmp_path):
    options = {"tol": 0, "checkpoint": tmp_path / "run.npz"}
    on_all(ranks, 2, "tucker", [Scattered(X), 2], options | {"max_iters": 1})
    tc.tucker(X, 2, max_iters=2, target=ONE, **options)
    resumed, _ = on_all(ranks, 2, "tucker", [Scattered(X), 2], options | {"max_iters": 3})
    np.testing.assert_allclose(fits(resumed), fits(tc.tucker(X, 2, max_iters=3, tol=0, target=ONE)))


def test_a_random_start_without_a_seed_is_the_same_on_every_rank(ranks):
    first, second = on_all(ranks, 2, "tucker", [X, 2], {"init": "random", "max_iters": 0})
    assert np.array_equal(first.core, second.core)
    assert np.isclose(first.fit, 1 - np.linalg.norm(X - first.to_dense()) / np.linalg.norm(X))


@pytest.mark.skipif(not LONG, reason="compiles many kernels; set HYPOTHESIS_PROFILE=long")
def test_sparse_tucker_on_ranks_holds_no_matrix_of_two_modes(ranks):
    extent, rng = 3000, np.random.default_rng(1)
    coords = (extent * rng.random((3, 4000)) ** 8).astype(int)
    tensor = tc.sparse(coords, rng.random(4000), (extent,) * 3)
    for fit, peak in ranks(2, tucker_peak, Scattered(tensor), 2):
        assert np.isclose(fit, tc.tucker(tensor, 2, max_iters=1, target=ONE).fit, atol=1e-8)
        assert peak < 8 * extent**2 / 10


def test_robust_pca_gives_distributed_parts(ranks):
    options = {"max_iters": 4, "mask": X[0] > 0.1}
    for text, parts in ranks(2, call, "robust_pca", [Scattered(X[1])], options):
        assert text == "RobustParts(shape=(6, 6), stopped='limit')"
        np.testing.assert_allclose(parts, [*serial("robust_pca", [X[1]], options)], atol=1e-12)


def test_the_power_method_finds_the_serial_terms(ranks):
    options = {"seed": 0, "starts": 2, "max_iters": 5}
    expected = serial("power_method", [X, 2], options)
    for model in on_all(ranks, 2, "power_method", [Scattered(X), 2], options):
        np.testing.assert_allclose(model.to_dense(), expected.to_dense(), atol=1e-10)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("mttkrp", [Scattered(S), [None, Scattered(U), U], 0], {}),
        ("ttv", [Scattered(S), Scattered(U[:, 0]), 1], {}),
        ("ttm", [Scattered(X), U.T, -1], {}),
        ("einsum", ["ij,jk", Scattered(X[0]), U], {}),
        ("einsum", ["ij,jk", X[0], U], {"order": "F"}),
        ("einsum", ["ij->ji", U], {}),
        ("tensordot", [Scattered(X[0]), U, 1], {}),
        ("multi_mode_dot", [Scattered(X), [Scattered(U.T), U.T]], {}),
        ("hadamard", [[Scattered(S), X]], {}),
        ("tenalg.outer", [[Scattered(U[:, 0]), U[0]]], {}),
        ("soft_thresholding", [Scattered(S), 0.5], {}),
        ("svd_thresholding", [Scattered(X[0]), 0.5], {}),
        ("procrustes", [Scattered(X[0])], {}),
    ],
)
def test_programs_give_distributed_results(ranks, name, arguments, options):
    expected = serial(name, arguments, options)
    for is_distributed, result in ranks(2, call, name, arguments, options):
        assert is_distributed
        assert type(result) is type(expected)
        np.testing.assert_allclose(
            *(tc.asarray(x, "dense") for x in (result, expected)), atol=1e-12
        )


def test_scalars_are_plain_and_out_is_filled_on_every_rank(ranks):
    assert np.allclose(on_all(ranks, 2, "tenalg.inner", [Scattered(U), U]), np.sum(U * U))
    options = {"out": np.zeros((6, 2), np.float32), "casting": "same_kind"}
    filled = on_all(ranks, 2, "einsum", ["ij,jk", Scattered(X[0]), U], options)
    np.testing.assert_allclose(filled, [X[0] @ U] * 2, rtol=1e-6)


def test_procrustes_completes_a_deficient_matrix(ranks):
    for Q in on_all(ranks, 2, "procrustes", [Scattered(U @ U.T)]):
        np.testing.assert_allclose(Q @ Q.T, np.eye(6), atol=1e-12)
        np.testing.assert_allclose(Q @ U, U, atol=1e-7)


@pytest.mark.parametrize(
    ("name", "arguments", "options", "words"),
    [
        ("moment", [ByRank(SAMPLES, SAMPLES + 1), 2], {}, "X differs among the ranks"),
        ("moment", [SAMPLES, ByRank(2, 3)], {}, "not made the same call"),
        ("cumulant", [SAMPLES, ByRank(2, 9)], {}, "order must be from 2 to 6"),
        ("moment", [Scattered(X), 2], {}, "must be a matrix"),
        ("moment", [Scattered(U), 2], {"target": None}, "X is distributed"),
        ("kurtosis_vectors", [Scattered(X)], {}, "K is distributed"),
        ("tucker", [X, ByRank(2, 7)], {}, "above its extent"),
        ("robust_pca", [X], {"checkpoint": "run.npz"}, "robust_pca with a checkpoint does not"),
        ("ttm", [X, U.T, ByRank(0, 3)], {}, "out of range"),
        ("ttm", [Scattered(X), U.T, 0], {"target": None}, "X is distributed"),
        ("einsum", [ByRank("ij->i", "ijk->i"), U], {}, "operand"),
        ("einsum", ["ij", Scattered(U)], {"dtype": int, "casting": "unsafe"}, "cannot truncate"),
        ("kronecker", [[U, U]], {}, "kronecker does not run on an MPI target"),
        ("khatri_rao", [[U, U]], {}, "khatri_rao does not run"),
        ("unfold", [Scattered(X), 0], {}, "unfold does not run"),
        ("fold", [U, 0, (6, 2)], {}, "fold does not run"),
        ("tenalg.vectorize", [U], {}, "vectorize does not run"),
        ("use_in_tensorly", [], {}, "use_in_tensorly does not run"),
    ],
)
def test_refusals_reach_every_rank(ranks, name, arguments, options, words):
    for message in ranks(2, call, name, arguments, options):
        assert words in message


def test_torch_function_refuses_a_kernel_on_ranks(ranks):
    assert "torch_function does not run on an MPI target" in ranks(1, torch_refusal)[0]
