"""What program text means, and what is refused before any operand is seen."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import programs

import tcompiler as tc
from tcompiler.frontends.parser import parse
from tcompiler.ir.printing import show_statement


def explicit(source):
    return "; ".join(map(show_statement, parse(source).statements))


@pytest.mark.parametrize(
    ("source", "meaning"),
    [
        ("y[i] = A[i,j]*x[j] + b[i]", "y[i] = sum[j](A[i,j] * x[j]) + b[i]"),
        ("s = a[i] - b[i]", "s = sum[i](a[i]) - sum[i](b[i])"),
        ("s = 2 * (a[i] - b[i])", "s = 2 * sum[i](a[i] - b[i])"),
        ("y[i] = (A[i,j] + b[i]) * x[j]", "y[i] = sum[j]((A[i,j] + b[i]) * x[j])"),
        ("s = x[i] * log(y[i])", "s = sum[i](x[i] * log(y[i]))"),
        ("s = x[i] / y[i]", "s = sum[i](x[i] / y[i])"),
        ("s = max(a[i], b[i])", "s = sum[i](max(a[i], b[i]))"),
        ("m[a] = X[n,a] / size(n)", "m[a] = sum[n](X[n,a]) / size(n)"),
        ("t = A[i,i]", "t = sum[i](A[i,i])"),
        ("y[r] = A[I[s],r]", "y[r] = sum[s](A[I[s],r])"),
        ("s = sum[i](A[i,j])", "s = sum[i,j](A[i,j])"),
        ("p[i] = x[i] / sum[i](x[i])", "p[i] = x[i] / sum[i](x[i])"),
        ("G[I[s],r] += V[s,r,k]", "G[I[s],r] += sum[k](V[s,r,k])"),
        ("y = -a**b^c", "y = -a^b^c"),
        ("y = (-a)^b * (a^b)^-c", "y = (-a)^b * (a^b)^-c"),
        ("y = a - (b - c) / d / e < f", "y = a - (b - c) / d / e < f"),
        ("y = a * 2^-1 + +.5e1", "y = a * 0.5 + 5.0"),
        ("\ufeff# note\r\n\r\na = x ;; b = (a +\r\n  1)  # end;\n", "a = x; b = a + 1"),
        ("größe[ñ] = 数据[ñ,κ] * v_1[κ]", "größe[ñ] = sum[κ](数据[ñ,κ] * v_1[κ])"),
        ("sum[i] = max[i] + exp", "sum[i] = max[i] + exp"),
    ],
)
def test_meaning(source, meaning):
    assert explicit(source) == meaning


@given(programs)
def test_printing_and_parsing_are_inverse(case):
    assert parse(explicit(case[0])) == parse(case[0])


@pytest.mark.parametrize(
    ("source", "inner", "outer"),
    [
        ("y[i] = exp(A[i,j] * x[j])", "exp(sum[j](A[i,j] * x[j]))", "sum[j](exp(A[i,j] * x[j]))"),
        ("s = x[i]^2", "sum[i](x[i])^2", "sum[i](x[i]^2)"),
        ("s = x[i] > 0", "sum[i](x[i]) > 0", "sum[i](x[i] > 0)"),
        ("s = 1 / x[i]", "1 / sum[i](x[i])", "sum[i](1 / x[i])"),
        ("s = max[i](A[i,j])", "max[i](sum[j](A[i,j]))", "sum[j](max[i](A[i,j]))"),
        (
            "m[a] = (X[n,a] - mu[a]) / size(n)",
            "(sum[n](X[n,a]) - mu[a]) / size(n)",
            "sum[n]((X[n,a] - mu[a]) / size(n))",
        ),
        (
            "s = 2 * (a[i] + c + b[i])",
            "2 * (sum[i](a[i]) + c + sum[i](b[i]))",
            "sum[i](2 * (a[i] + c + b[i]))",
        ),
    ],
)
def test_an_ambiguous_sum_is_refused_with_both_spellings(source, inner, outer):
    with pytest.raises(tc.Error) as caught:
        tc.compile(source)
    left = source.partition("=")[0]
    spellings = [line.strip() for line in str(caught.value).splitlines()[-2:]]
    assert spellings == [f"{left}= {inner}", f"{left}= {outer}"]
    assert [explicit(text) for text in spellings] == spellings


# The @ is removed from the source, and marks where the caret must be.
@pytest.mark.parametrize(
    ("marked", "cause"),
    [
        ("y[i] = A[i,j] @x[j]", "expected an operator"),
        ("y[i] = A[i,j@* x[j]", "expected ',' or ']'"),
        ("y[i] =@", "unexpected end of text"),
        ("y[i] @x[i]", "expected '=' or '+='"),
        ("y = @(a + b", "never closed"),
        ("y = a @$ b", "unexpected '$'"),
        ("y@(i) = x(i)", "square brackets"),
        ("y[i] = A[i]@[j] * x[j]", "one pair of brackets"),
        ("y[i] = A[i,@:]", "no slices"),
        ("y[i] = np@.exp(x[i])", "no prefix"),
        ("ij@,j->i", "tcompiler.einsum"),
        ("y = x@²", "unexpected '²'"),
        ("y = a < b @< c", "do not chain"),
        ("y = @epx(a)", "did you mean exp"),
        ("y = @exp(a, b)", "takes 1 argument"),
        ("y = @sum(x[i])", "names its indices"),
        ("y = @mean[i](x[i])", "no reduction"),
        ("y = @sum[i,i](x[i])", "different indices"),
        ("y = @size(x[i])", "takes one index"),
        ("y = x[@-1]", "counts from 0"),
        ("y = x[@1.5]", "whole number"),
        ("@out[i] = x[i]", "reserved"),
        ("y[i] = x[i] * @i", "size(i)"),
        ("y = a; @y = b", "assigned twice"),
        ("y[i] = 2 * @y[i]", "read before it is assigned"),
        ("y[i] = A[i,j] * @A[j]", "1 index here"),
        ("@G[I[s]] = v[s]", "use +="),
    ],
)
def test_a_mistake_gets_a_caret(marked, cause):
    with pytest.raises(tc.Error) as caught:
        tc.compile(marked.replace("@", ""))
    message, text, caret = str(caught.value).splitlines()
    assert isinstance(caught.value, ValueError)
    assert cause in message
    assert text.strip() == marked.replace("@", "")
    assert caret.index("^") - 4 == marked.index("@")


def test_a_matrix_product_is_shown_with_indices():
    with pytest.raises(ValueError, match=r"unexpected '@'; .*A\[i,j\] \* B\[j,k\]"):
        tc.compile("y = A @ x")


def test_a_mistake_in_a_later_line_names_the_line():
    with pytest.raises(ValueError, match=r"line 3: unexpected '\*'.*\n    c = \* b\n"):
        tc.compile("a = 1\nb = a\nc = * b")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("# nothing", "no statement"),
        ("y = " + "(" * 5000 + "a" + ")" * 5000, "nested more than"),
        ("y = " + "-" * 5000 + "a", "operations deep"),
        ("y = " + "+".join("a" * 5000), "operations deep"),
        ("y = a # " + "x" * 100_000, "characters"),
        (f"y = a[{','.join(f'i{n}' for n in range(65))}]", "at most 64 modes"),
        ("y = " + "*".join(f"a[i{n},j{n},k{n},l{n},m{n}]" for n in range(205)), "1025 indices"),
        ("\n".join(f"y{n} = a{n}" for n in range(1025)), "1025 operands"),
    ],
    ids=range(8),
)
def test_limits(source, cause):
    with pytest.raises(tc.Error, match=cause):
        tc.compile(source)


def test_a_statement_may_have_a_thousand_indices():
    source = "y = " + "*".join(f"a[i{n},j{n},k{n},l{n}]" for n in range(256))
    assert parse(source).statements[0].expr.free == set()
    with pytest.raises(tc.Error, match=r"reference .* 64; that of y has 1024"):
        tc.reference(source, a=np.ones((1, 1, 1, 1)))


def test_the_deepest_program_runs():
    source = "y[i] = " + " + ".join(f"{n} * x[i]" for n in range(295))
    x = np.arange(3.0)
    for evaluate in (tc.evaluate, tc.reference):
        np.testing.assert_array_equal(evaluate(source, x=x), sum(range(295)) * x)


@given(st.text("ab1.ej[](),+-*/^<>=;\n #_é²sumax", max_size=30))
def test_any_text_is_parsed_or_refused(text):
    try:
        program = parse(f"y[a] = {text}")
    except tc.Error as error:
        assert "^" in str(error)  # noqa: PT017
    else:
        assert program.statements[0].target.name == "y"


def test_names_stay_out_of_generated_code():
    source = "kernel[range,é] = import[range,low0] * __builtins__[low0,é] * µ * self * source"
    operands = {
        "import": np.eye(2),
        "__builtins__": np.ones((2, 3)),
        "µ": 2,
        "self": 1,
        "source": 1,
    }
    np.testing.assert_array_equal(tc.evaluate(source, **operands), np.full((2, 3), 2))
    code = tc.compile(source).plan(operands).source
    assert "def kernel(" in code
    assert not any(name in code for name in ("__builtins__", "é", "\u03bc", "self"))
