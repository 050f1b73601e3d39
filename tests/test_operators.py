"""Each row of the operator table: its native form and derivative against its NumPy form."""

import itertools

import numpy as np
import pytest
from strategies import EVERY_TYPE
from support import assert_matches_reference

import tcompiler as tc
from tcompiler.ir.operators import OPERATORS, REDUCTIONS

SAMPLES = {
    "f": [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 3.0, 1e-9, 80.0, -800.0, np.inf, -np.inf, np.nan],
    "i": [0, 1, -1, 2, -3, 7, 127, -128],
    "u": [0, 1, 2, 3, 7, 255],
    "b": [False, True],
    "c": [0, 1, -1j, 2, -3, 0.3 - 2j, -1.5 + 0.5j, 4 + 1j],
}
DTYPES = list(dict.fromkeys(EVERY_TYPE))
WRITTEN = {name: operator for name, operator in OPERATORS.items() if not operator.internal}


def spelled(name):
    operator, args = OPERATORS[name], ["a[n]", "b[n]", "c[n]"][: OPERATORS[name].arity]
    if operator.symbol is None:
        return f"{name}({', '.join(args)})"
    return f" {operator.symbol} ".join(args) if len(args) == 2 else operator.symbol + args[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_native_forms(dtype):
    samples = SAMPLES[np.dtype(dtype).kind]
    columns = np.array(list(itertools.product(samples, repeat=3)), dtype).T.copy()
    for name, operator in WRITTEN.items():
        operands, source = (
            dict(zip("abc"[: operator.arity], columns, strict=False)),
            f"y[n] = {spelled(name)}",
        )
        try:
            expected = tc.reference(source, operands)
        except TypeError:
            with pytest.raises(TypeError, match="not defined"):
                tc.evaluate(source, operands)
            continue
        tolerance = 30 * np.finfo(expected.dtype).eps if expected.dtype.kind in "fc" else 0
        got = tc.evaluate(source, operands)
        if tolerance:
            np.testing.assert_allclose(
                got, expected, rtol=tolerance, atol=1e-37, strict=True, err_msg=name
            )
        else:
            np.testing.assert_array_equal(got, expected, strict=True, err_msg=name)


@pytest.mark.parametrize("dtype", ["float64", "int8", "uint64", "bool"])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name, dtype):
    a = np.array(list(itertools.product(SAMPLES[np.dtype(dtype).kind], repeat=2)), dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a, axis=1)
    np.testing.assert_array_equal(
        tc.evaluate(f"y[i] = {name}[j](a[i,j])", a=a), expected, strict=True
    )


def test_stable_functions_stay_finite():
    x = np.array([-800.0, 0.0, 800.0])
    sigmoid, softplus = tc.evaluate("a[i] = sigmoid(x[i]); b[i] = softplus(x[i])", x=x)
    assert (sigmoid.tolist(), softplus.tolist()) == ([0, 0.5, 1], [0, np.log(2), 800])


@pytest.mark.parametrize("name", WRITTEN)
def test_behaviour_at_zero(name):
    """Each argument present or absent, in every combination."""
    arity = OPERATORS[name].arity
    stored = np.array(list(itertools.product([0, 1], repeat=arity))).T
    operands = {
        a: tc.sparse(np.nonzero(s), 2.0, s.shape) for a, s in zip("abc", stored, strict=False)
    }
    assert_matches_reference(f"y[n] = ({spelled(name)}) * (0 / 0)", operands)


@pytest.mark.parametrize("name", WRITTEN)
def test_derivatives(name):
    operator, point, step = OPERATORS[name], {"a": 0.7, "b": 1.9, "c": -0.4}, 1e-6
    for argument, derivative in zip("abc", operator.derivatives, strict=False):
        values = [
            float(
                operator.numpy(
                    *list({**point, argument: point[argument] + shift}.values())[: operator.arity]
                )
            )
            for shift in (step, -step)
        ]
        claimed = tc.reference(f"y = ({derivative}) + 0 * a * b * c", point)
        assert claimed == pytest.approx((values[0] - values[1]) / (2 * step), abs=1e-7)
