"""The losses of generalized CP, and their derived gradients."""

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.algorithms.gcp import objective, programs
from tcompiler.algorithms.gcp.factors import Factors
from tcompiler.algorithms.gcp.losses import NAMED, checked_loss
from tcompiler.algorithms.gcp.observations import Observations
from tcompiler.algorithms.gcp.partition import Partition
from tcompiler.algorithms.gcp.sampling import SCHEMES, batch_of, sampler
from tcompiler.algorithms.gcp.steps import Adam, Gradient

# A datum, and the loss and its derivative where the model is 0.5.
VALUES = {
    "gaussian": (2, 2.25, -3),
    "bernoulli-odds": (1, 1.098612, -1.333333),
    "bernoulli-logit": (1, 0.474077, -0.377541),
    "poisson": (2, 1.886294, -3),
    "poisson-log": (2, 0.648721, -0.351279),
    "rayleigh": (2, 11.180076, -46.265482),
    "gamma": (2, 3.306853, -6),
    "huber(0.25)": (2, 0.6875, -0.5),
    "negative-binomial(3)": (2, 3.413620, -0.666667),
    "beta(0.5)": (2, 7.071068, -4.242641),
    "zero-truncated-poisson": (2, 0.953542, -1.458506),
}
ONE = tc.CPU(1)


def sampled(loss, factors, batch, corrected=False):
    """The loss and its gradients, by the reference evaluator."""
    loss, order = checked_loss(loss), len(factors)
    operands = batch | {f"A{n}": factor for n, factor in enumerate(factors)}
    zeros = {f"G{n}": np.zeros_like(factor) for n, factor in enumerate(factors)}
    value = tc.reference(programs.sampled_loss(loss, order, corrected), **operands)
    return value, tc.reference(
        programs.sampled_gradient(loss, order, corrected), **operands, **zeros
    )


def at_a_point(loss, x, m):
    batch = batch_of(np.zeros((2, 1), int), np.array([float(x)]), 1.0, 1.0)
    value, (slope, _) = sampled(loss, [np.full((1, 1), float(m)), np.ones((1, 1))], batch)
    return float(value), slope.item()


def test_every_loss_has_known_values():
    assert {name.partition("(")[0] for name in VALUES} == set(NAMED)
    for loss, (x, *expected) in VALUES.items():
        assert at_a_point(loss, x, 0.5) == pytest.approx(expected, abs=1e-6), loss


@pytest.mark.parametrize("loss", [*VALUES, "beta(-1.5)", "sqrt(1 + (m - x)^2) * tanh(m * m + x)"])
@pytest.mark.parametrize("corrected", [False, True])
def test_gradients_match_finite_differences(loss, corrected):
    rng, shape = np.random.default_rng(0), (4, 3, 5)
    factors = [0.3 + rng.random((extent, 2)) for extent in shape]
    coords = [rng.integers(extent, size=40) for extent in shape]
    batch = batch_of(coords, rng.integers(3, size=40).astype(float), 1.5, 7.0)
    _, gradients = sampled(loss, factors, batch, corrected)
    for mode, gradient in enumerate(gradients):
        step = 1e-6 * rng.normal(size=gradient.shape)
        moved = ([*factors[:mode], factors[mode] + d, *factors[mode + 1 :]] for d in (step, -step))
        ahead, behind = (sampled(loss, each, batch, corrected)[0] for each in moved)
        assert (ahead - behind) / 2 == pytest.approx((gradient * step).sum(), rel=1e-5)


def test_logits_do_not_overflow():
    assert at_a_point("bernoulli-logit", 0, 800) == (800, 1)
    assert at_a_point("bernoulli-logit", 1, -800) == (800, -1)


def test_a_zero_annihilates():
    assert at_a_point("x * log(x / m) - x + m", 0, 0.25) == (0.25, 1)
    assert at_a_point("m - x * log(m)", 0, 0) == (0, 1)
    assert at_a_point("exp(x) * (m - (x + 2))^2", 0, 5) == (9, 6)


def test_names_have_aliases_and_spellings():
    for given, name in {
        "normal": "gaussian",
        "binary": "bernoulli-odds",
        "count": "poisson",
        " Bernoulli_Logit ": "bernoulli-logit",
        "zero-truncated poisson": "zero-truncated-poisson",
        "huber ( 25e-2 )": "huber(0.25)",
    }.items():
        assert checked_loss(given) == checked_loss(name)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        ("poison", "did you mean 'poisson'"),
        ("huber", r"threshold above 0, as in 'huber\(0.25\)'"),
        ("huber(-1)", "threshold above 0"),
        ("huber(nan)", "threshold above 0"),
        ("beta(1)", "other than 0"),
        ("poisson(2)", "no parameter"),
        ("(m - y)^2", "made of x"),
        ("sum[i](m[i] - x[i])", "made of x"),
        ("m * 1j", "real numbers"),
        ("m - x; G0 = m", "one expression"),
        ("m) + (x", "unexpected"),
        ("x^2", "does not depend on m"),
        ("", "unexpected"),
        ("+".join(["m * x"] * 200), "at most"),
        (len, "as text"),
    ],
)
def test_a_bad_loss_is_refused(loss, message):
    with pytest.raises(tc.Error, match=message):
        tc.gcp(np.ones((2, 2)), 1, loss=loss)


def known_case():
    X = tc.sparse(([0, 0, 1], [0, 1, 2], [0, 1, 1]), [2.0, 3.0, 6.0], (2, 3, 2))
    columns = [np.array(column)[:, None] for column in ([1, 2], [1, 0.5, 2], [1, 3])]
    return X, Factors(X.shape, 1).like(columns), [9, 11, 10, 6, 9, 8.5, 7.5]


@pytest.mark.parametrize("dense", [False, True])
def test_the_full_gradient_of_a_known_case(dense):
    X, factors, expected = known_case()
    observed, gradient = Observations(X.to_dense() if dense else X), factors.like()
    exact = objective.exact(observed, checked_loss("poisson"), ONE, Partition(X.shape))
    assert exact.with_gradient(factors, gradient) == pytest.approx(25.874165)
    np.testing.assert_allclose(np.concatenate(gradient.matrices).ravel(), expected, rtol=1e-9)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_sampled_gradients_average_to_the_full_one(scheme):
    X, factors, expected = known_case()
    drawn = sampler(Observations(X), scheme, 1000, 0, 1)
    gradient = Gradient(checked_loss("poisson"), factors, drawn, ONE)
    for number in range(500):
        gradient.add(drawn.batch(number))
    mean = np.concatenate(gradient.total.matrices).ravel() / 500
    np.testing.assert_allclose(mean, expected, rtol=0.02)


def test_adam_follows_its_definition():
    rng = np.random.default_rng(0)
    A, G, S = (Factors([40], 1) for _ in range(3))
    values, gradient, scales = A.vector, G.vector, S.vector
    values[:], scales[:] = rng.normal(size=40), 1 + rng.random(40)
    adam, expected, mean, square = Adam(A, G, {"S": S}, None, ONE), values.copy(), 0, 0
    for step in range(1, 6):
        gradient[:] = rng.normal(size=40)
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        expected -= 0.01 * scales * mean / (1 - 0.9**step) / np.sqrt(square / (1 - 0.999**step))
        adam.apply(0.01)
        np.testing.assert_allclose(values, expected, rtol=1e-10)
        assert not gradient.any()
