"""The native parser and printer against Python's own conversions."""

import math
from decimal import Context, Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tcompiler as tc
from tcompiler.io.printer import print_rows
from tcompiler.io.rows import RowParser


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("numbers") / "x.tns"


def assert_read_as_python_does(path, spellings):
    path.write_text("\n".join(["tensor", "1", str(len(spellings)), *spellings]))
    expected = np.array([float(spelling) for spelling in spellings])
    np.testing.assert_array_equal(tc.read(path).view(np.uint64), expected.view(np.uint64))


def random_floats(count, dtype=np.float64):
    values = np.frombuffer(np.random.default_rng(0).bytes(count * 8), dtype)
    return values[np.isfinite(values)]


@pytest.mark.parametrize("style", ["%r", "%.5e", "%.16e", "%.18e", "%.25e"])
def test_floats_of_every_size(path, style):
    assert_read_as_python_does(path, [style % value for value in random_floats(20_000).tolist()])


@pytest.mark.parametrize("digits", [17, 19, 20, 30, 800])
def test_floats_near_midpoints(path, digits):
    exact, rounded = Context(prec=1200), Context(prec=digits)
    values = [*random_floats(1000).tolist(), *(1.1**power for power in range(300, 700))]
    sums = (exact.add(Decimal(v), Decimal(math.nextafter(v, 0))) for v in values)
    assert_read_as_python_does(path, [str(rounded.divide(total, 2)) for total in sums])


def test_special_floats(path):
    spellings = (
        "0 -0 -0.0 0e999 nan -NaN inf -Inf +Infinity 1e999 1e-999 5e-324 2.2250738585072011e-308 "
        "1.7976931348623157e308 1.7976931348623159e308 9007199254740993 9007199254740995 1e23 "
        "18446744073709551615 18446744073709551616 4503599627370496.5 1e0000000000001 .5 5."
    )
    assert_read_as_python_does(path, [*spellings.split(), "1" + "0" * 300, f"0.{'0' * 300}1"])


def test_common_spellings_stay_on_the_native_path(path, monkeypatch):
    monkeypatch.delattr(RowParser, "_parse_line")
    values = np.random.default_rng(0).standard_normal(5000).tolist()
    assert_read_as_python_does(path, [*(f"{v:.16e}" for v in values), "nan", "-inf", "0.50"])


@settings(deadline=None)
@given(st.from_regex(r"[+-]?[0-9]{1,25}(\.[0-9]{0,25})?([eE][+-]?[0-9]{1,3})?", fullmatch=True))
def test_any_decimal(path, spelling):
    assert_read_as_python_does(path, [spelling])


@settings(deadline=None, max_examples=500)
@given(st.lists(st.sampled_from([*"0112 \n\n,;.-ed#/\r\0", "nan", "tensor\n", "sptensor\n"])))
def test_any_text_is_read_or_refused(path, pieces):
    path.write_text("".join(pieces))
    try:
        tc.read(path)
    except tc.Error as refusal:
        message = str(refusal)
    else:
        return
    assert path.name in message


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_printed_floats_read_back(dtype):
    limits = np.finfo(dtype)
    powers = np.ldexp(dtype(1), np.arange(limits.minexp - limits.nmant, limits.maxexp))
    values = np.concatenate([random_floats(50_000, dtype), powers, np.nextafter(powers, dtype(0))])
    printed = np.array([float(line) for line in print_rows([], values).split()])
    assert printed.astype(dtype).tobytes() == values.tobytes()


def test_short_values_are_printed_short():
    spellings = b"0.1 1 100 -123.456 0.0001 1e-5 2.5e20 0.0 -0.0 nan -inf".split()
    for dtype in (np.float64, np.float32):
        assert print_rows([], np.array([*map(float, spellings)], dtype)).split() == spellings
