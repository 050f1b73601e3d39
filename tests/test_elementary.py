"""The elementary functions, against extended precision."""

import functools

import numpy as np
import pytest
from support import run_python

import tcompiler as tc
from tcompiler.native import host

pytestmark = pytest.mark.skipif(
    np.finfo(np.longdouble).nmant < 63, reason="longdouble is no wider than double here"
)

# Each function, and the most units in the last place that docs/language.md allows it.
FUNCTIONS = {
    "exp": (np.exp, 1.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 1.5),
    "tanh": (np.tanh, 1.5),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 2.5),
    "softplus": (lambda x: np.maximum(x, 0) + np.log1p(np.exp(-abs(x))), 2.5),
}
EVERY_FUNCTION = "; ".join(f"y_{name}[i] = {name}(x[i])" for name in FUNCTIONS)


@functools.cache
def arguments(dtype, count=20_000):
    """Any bits; each range that has a method of its own; and the numbers around each seam."""
    rng, format = np.random.default_rng(0), np.finfo(dtype)
    words = np.dtype(f"i{format.bits // 8}")
    tiny, normal, huge = map(float, (format.smallest_subnormal, format.tiny, format.max))
    seams = [0, tiny, normal, huge, np.inf, format.eps, 0.5, 1, 2, 0.625, 2 / format.eps]
    seams += [*np.log([tiny, normal, huge, 2]), np.log(tiny) - np.log(2), np.log(2) / 2]
    seams += [2**0.5, 0.5**0.5, 2**0.5 - 1, 1 - 0.5**0.5, format.nmant / 2]
    around = np.abs(np.array(seams, dtype)).view(words)[:, None] + np.arange(-40, 41, dtype=words)
    spread = [rng.uniform(0, reach, count) for reach in (1, 3, 40, -1.05 * np.log(tiny))]
    spread += [normal * rng.random(count) ** 8, 2 ** rng.uniform(-70, 70, count)]
    parts = [around.ravel().view(dtype), np.frombuffer(rng.bytes(count * 8), dtype)]
    x = np.concatenate(parts + [part.astype(dtype) for part in spread])
    return np.concatenate([x, -x])


def worst_error(name, x, got):
    """In units in the last place, once NaNs, infinities and signs are found to agree."""
    format = np.finfo(x.dtype)
    with np.errstate(all="ignore"):
        exact = FUNCTIONS[name][0](x.astype(np.longdouble))
        rounded = exact.astype(x.dtype)
    finite, numbers = np.isfinite(rounded), ~np.isnan(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite], strict=True, err_msg=name)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(rounded[numbers]), name)
    exponents = np.frexp(np.maximum(abs(exact[finite]), format.tiny))[1]
    return np.ldexp(abs(got[finite] - exact[finite]), format.nmant + 1 - exponents).max()


def assert_accurate(x, results):
    for (name, (_, allowed)), got in zip(FUNCTIONS.items(), results, strict=True):
        assert worst_error(name, x, got) <= allowed, name


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_accuracy(dtype):
    x = arguments(dtype)
    assert_accurate(x, tc.evaluate(EVERY_FUNCTION, x=x))


WITHOUT_FMA = """
import sys, numpy as np, tcompiler as tc
for path in sys.argv[2:]:
    np.save(path, list(tc.evaluate(sys.argv[1], x=np.load(path))))
"""


@pytest.mark.skipif("+sse4.2" not in host.processor().features, reason="this is no x86 machine")
def test_accuracy_without_fused_multiply_adds(tmp_path):
    paths = {dtype: tmp_path / f"{dtype}.npy" for dtype in ("float64", "float32")}
    for dtype, path in paths.items():
        np.save(path, arguments(dtype))
    run_python(WITHOUT_FMA, EVERY_FUNCTION, *paths.values(), TCOMPILER_CPU="x86-64-v2")
    for dtype, path in paths.items():
        assert_accurate(arguments(dtype), np.load(path))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_scalar_code_gives_the_same_bits(dtype):
    """A gathered index cannot run in lanes."""
    x = arguments(dtype)
    gathered = tc.evaluate(EVERY_FUNCTION.replace("x[i]", "x[I[i]]"), x=x, I=np.arange(len(x)))
    for scalar, vector in zip(gathered, tc.evaluate(EVERY_FUNCTION, x=x), strict=True):
        np.testing.assert_array_equal(scalar, vector, strict=True)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_values_that_are_exact(dtype):
    x = np.resize(np.array([0, 1], dtype), 1001)
    y = tc.evaluate(EVERY_FUNCTION, x=x)
    assert [y[f"y_{name}"][0] for name in FUNCTIONS] == [1, -np.inf, 0, 0, 0.5, np.log(x[1] * 2)]
    assert y["y_log"][1] == 0
