"""`tc.gcp` on the ranks of a real MPI job. They run the functions that take `comm`."""

import itertools
import re
import subprocess
import sys
import time
from unittest import mock

import numpy as np
import pytest
from mpi_job import mpiexec
from on_ranks import scattered
from test_docs import ROOT
from test_gcp import RANK, SHAPE, as_sparse, assert_same, planted, poisson_loss

import tcompiler as tc
from tcompiler.algorithms.fitting.data import checked_data
from tcompiler.algorithms.gcp import centre
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.grids import divided
from tcompiler.algorithms.gcp.losses import checked_loss
from tcompiler.algorithms.gcp.partition import MPIPartition
from tcompiler.algorithms.gcp.replicas import Replicas
from tcompiler.algorithms.gcp.sampling import SCHEMES, sampler
from tcompiler.algorithms.gcp.stepper import PHASES
from tcompiler.algorithms.gcp.steps import Gradient
from tcompiler.planner.ranks.balance import tensor_grid

METHODS = ["adam", "local-sgd", "elastic"]
BRIEF = {"batch_size": 2000, "epoch_iters": 10, "max_epochs": 2, "seed": 1}
TRUTH = planted(0.5)[0]
COUNTS = np.random.default_rng(1).poisson(TRUTH.to_dense()).astype(float)
MASK = np.random.default_rng(2).random(SHAPE) < 0.6
# One slice has all the nonzeros, so no cuts of the first mode can balance them.
LOPSIDED = COUNTS * (np.arange(SHAPE[0]) == 7)[:, None, None]


def fit(comm, X, options, grid=None, scatter=False):
    target = tc.MPI(comm, grid=grid, threads=1)
    if scatter:
        X = scattered(tc.MPI(comm, grid=(1, 1, comm.size)), X)
    return tc.gcp(X, RANK, target=target, **options)


def agreed(models):
    for other in models[1:]:
        assert_same(models[0], other)
    return models[0]


@pytest.mark.parametrize(("method", "count"), [("adam", 2), ("local-sgd", 4), ("elastic", 3)])
def test_each_method_ends_near_the_serial_loss(ranks, method, count):
    X, options = (
        as_sparse(COUNTS),
        {"seed": 0, "epoch_iters": 60, "max_epochs": 12, "polish": False},
    )
    model = agreed(ranks(count, fit, X, options | {"method": method}))
    assert model.score(TRUTH) > 0.9
    assert model.loss == pytest.approx(tc.gcp(X, RANK, **options).loss, rel=0.01)
    assert model.loss == pytest.approx(poisson_loss(COUNTS, model), rel=1e-10)
    assert model.history[0]["samples"] == 60 * 2000
    assert all(model.history[0][phase] > 0 for phase in PHASES)


@pytest.mark.parametrize(
    ("count", "dense", "form", "options", "grid", "scatter"),
    [
        (1, COUNTS, as_sparse, {"method": "elastic"}, None, False),
        (2, COUNTS, np.asarray, {"method": "sgd"}, None, True),
        (2, COUNTS, as_sparse, {"tune_grid": True, "starts": 2, "seed": None}, None, True),
        (2, COUNTS, np.asarray, {"method": "local-sgd", "mask": MASK, "period": 99}, None, False),
        (2, COUNTS, as_sparse, {"method": "elastic", "mask": as_sparse(MASK)}, (1, 2, 1), True),
        *((3, LOPSIDED, as_sparse, {"method": m}, (3, 1, 1), False) for m in METHODS),
        *((3, COUNTS[:, :2] + 1, np.asarray, {"method": m}, (1, 3, 1), False) for m in METHODS),
        (2, LOPSIDED, np.asarray, {"mask": LOPSIDED > 0}, (2, 1, 1), False),
    ],
)
def test_any_data_on_any_grid(ranks, count, dense, form, options, grid, scatter):
    model = agreed(ranks(count, fit, form(dense), BRIEF | {"rate": 0.02} | options, grid, scatter))
    mask = options.get("mask", True)
    mask = mask.to_dense() if isinstance(mask, tc.SparseTensor) else mask
    assert model.history[0]["accepted"]
    assert model.loss_is_exact
    assert model.loss == pytest.approx(poisson_loss(dense, model, mask), rel=1e-10)
    error = np.linalg.norm((dense - model.to_dense()) * mask) / np.linalg.norm(dense * mask)
    assert model.fit == pytest.approx(1 - error)


def test_full_gradients_follow_those_of_one_process(ranks):
    options = {"method": "lbfgsb", "epoch_iters": 4, "max_epochs": 2, "init": TRUTH}
    model = agreed(ranks(2, fit, as_sparse(COUNTS), options))
    expected = tc.gcp(as_sparse(COUNTS), RANK, **options)
    np.testing.assert_allclose(model.to_dense(), expected.to_dense(), rtol=1e-6, atol=1e-9)


def test_a_polish_ends_where_that_of_one_process_does(ranks):
    options = BRIEF | {"method": "elastic", "init": TRUTH, "max_fails": 0, "tol": 0.99}
    options |= {"rate": 0.01, "max_epochs": 9}
    model = agreed(ranks(2, fit, as_sparse(COUNTS), options))
    assert model.history[-1]["evaluations"]
    assert model.loss == pytest.approx(tc.gcp(as_sparse(COUNTS), RANK, **options).loss, rel=1e-5)


def mean_gradient(comm, X, matrices, scheme):
    target = tc.MPI(comm, grid=(comm.size, 1, 1), threads=1)
    team, observed = divided(checked_data(X, target=target), RANK, target, False)
    block = team.block_of(Factors(X.shape, RANK).like(matrices))
    drawn = sampler(observed, scheme, team.part_of(6000), team.rank, 1)
    gradient = Gradient(checked_loss("poisson"), block, drawn, tc.CPU(1))
    for number in range(200):
        gradient.add(drawn.batch(number))
    return [team.summed(mode, rows) / 200 for mode, rows in enumerate(gradient.total.matrices)]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_gradient_of_uneven_blocks_is_unbiased(ranks, scheme):
    A = [0.3 + np.random.default_rng(0).random((extent, RANK)) / 4 for extent in SHAPE]
    X = 1.0 * (LOPSIDED > 0) + (COUNTS > 3)
    Y = 1 - X / np.einsum("ir,jr,kr->ijk", *A)
    for mode, found in enumerate(ranks(3, mean_gradient, as_sparse(X), A, scheme)[0]):
        expected = np.einsum("ijk,jr,kr->ir", np.moveaxis(Y, mode, 0), *A[:mode], *A[mode + 1 :])
        assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected)


def exchanged_once(comm):
    """Each rank's copies are its number. Of the centre, which starts at 0, only the last pulls."""
    team = MPIPartition(tensor_grid((6, 5, 4), 4, parts=(2, 2, 1)), tc.MPI(comm))
    averaged, pulled = (Factors(team.block_shape, RANK) for _ in range(2))
    averaged.vector[...] = team.rank
    Replicas(team, averaged).average()
    with centre.window(team, RANK, 1) as window:
        shared = centre.Centre(team, window, 0, pulled, None)
        shared.start()
        pulled.vector[...] = team.rank
        if team.rank == 3:
            shared.pull()
        before = pulled.like(pulled.matrices)
        shared.finish()
    return [[np.unique(m).item() for m in block.matrices] for block in (averaged, before, pulled)]


def test_means_and_pulls_are_among_the_ranks_that_have_a_row(ranks):
    averaged, pulled, centres = np.transpose(ranks(4, exchanged_once), (1, 0, 2))
    np.testing.assert_allclose(
        averaged, [[0.5, 1, 1.5], [0.5, 2, 1.5], [2.5, 1, 1.5], [2.5, 2, 1.5]]
    )
    steps = 3 * 0.9 / np.array([2, 2, 4])
    np.testing.assert_allclose(pulled[3], 3 - steps)
    np.testing.assert_allclose(centres, steps * [[0, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 1]])


def before_gradient(action):
    """Calls `action` with the number of each gradient. The first is not part of an epoch."""
    add, numbers = Gradient.add, itertools.count()
    return mock.patch.object(Gradient, "add", lambda *a: (action(next(numbers)), add(*a)))


def with_a_straggler(comm, at_the_last_step):
    """It waits outside MPI, so the other rank's one-sided calls get no help from it."""

    def wait(number):
        if (comm.rank, number) == (0, BRIEF["epoch_iters"]):
            at_the_last_step.touch()
        elif (comm.rank, number) == (1, 1):
            give_up = time.monotonic() + 60
            while not at_the_last_step.exists():
                assert time.monotonic() < give_up, "the other rank waits for this one"
                time.sleep(0.01)

    with before_gradient(wait):
        return fit(comm, as_sparse(COUNTS), BRIEF | {"method": "elastic", "period": 1})


def test_an_elastic_rank_does_not_wait_within_an_epoch(ranks, tmp_path):
    assert len(agreed(ranks(2, with_a_straggler, tmp_path / "flag")).history) == 2


def failing(comm, method):
    def fail(number):
        if (comm.rank, number) == (1, 6):
            raise MemoryError("on one rank")

    with before_gradient(fail), pytest.raises(MemoryError, match="on one rank"):
        fit(comm, as_sparse(COUNTS), BRIEF | {"method": method})
    return fit(comm, as_sparse(COUNTS), BRIEF | {"method": method})


@pytest.mark.parametrize("method", METHODS)
def test_a_failure_on_one_rank_ends_the_call_on_all(ranks, method):
    assert len(agreed(ranks(2, failing, method)).history) == 2


def refusals(comm):
    X = COUNTS.copy()
    X[38, 1, 2] = 0.5
    for arguments, message in [
        ((X, BRIEF), r"holds 0.5 at \(38, 1, 2\)"),
        ((COUNTS, BRIEF | {"period": comm.rank}), "period must be at least 1"),
        ((COUNTS, BRIEF | {"period": 1 + comm.rank}), "not made the same call"),
        ((COUNTS, BRIEF, (1, 2)), "each of X's 3 modes"),
    ]:
        with pytest.raises(tc.Error, match=message):
            fit(comm, *arguments)


def test_a_refusal_reaches_every_rank(ranks):
    ranks(2, refusals)


@pytest.mark.parametrize("method", METHODS)
def test_a_checkpoint_resumes_at_any_rank_count(ranks, tmp_path, method):
    X, options = as_sparse(COUNTS), BRIEF | {"method": method, "checkpoint": tmp_path / "run.npz"}
    ranks(2, fit, X, options)
    before = agreed(ranks(2, fit, X, options := options | {"max_epochs": 3}))
    if method != "elastic":
        assert_same(before, ranks(2, fit, X, options | {"checkpoint": None})[0])
    np.testing.assert_allclose(tc.gcp(X, RANK, **options).to_dense(), before.to_dense())
    after = agreed(ranks(3, fit, X, options | {"max_epochs": 4}))
    assert after.history[:3] == before.history
    assert after.loss < before.loss
    assert tc.gcp(X, RANK, **options | {"max_epochs": 5}).loss < after.loss


def test_the_methods_of_the_example_end_at_one_loss():
    command = [*mpiexec(2), sys.executable, ROOT / "examples" / "distributed_gcp.py"]
    out = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, timeout=240)
    losses = {method: float(loss) for method, loss in re.findall(r"(\S+): loss (\S+);", out)}
    assert losses == pytest.approx(dict.fromkeys(METHODS, losses["adam"]), rel=0.02)
