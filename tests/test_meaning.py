"""Values worked out by hand or by NumPy, which the compiler and the reference must both give."""

import json

import numpy as np
import pytest
from strategies import laid_out
from support import assert_matches_reference, dense, random_dense, random_sparse

import tcompiler as tc

NAN, INF = np.nan, np.inf
both = pytest.mark.parametrize(
    "evaluate", [tc.evaluate, tc.reference], ids=["compiled", "reference"]
)

# Row 1 is empty, and [2,0] is a stored zero.
S = tc.sparse(([0, 0, 2, 2], [0, 2, 0, 1]), [2.0, -1.0, 0.0, -3.0], (3, 3))
GIVEN = {
    "S": S,
    "u": tc.sparse([[1]], [4.0], (3,)),
    "none": tc.sparse([[]], [], (3,)),
    "x": np.array([1.0, 2.0, 3.0]),
    "bad": np.array([1.0, NAN, INF]),
    "I": np.array([2, 0, 2, 2]),
    "G": np.ones((3, 2)),
    "V": np.arange(8.0).reshape(4, 2),
    "E": np.ones((3, 0)),
    "nan": NAN,
}


def run(evaluate, source):
    names = {
        name for name in GIVEN if name in "".join(c if c.isalpha() else " " for c in source).split()
    }
    return evaluate(source, {name: GIVEN[name] for name in names})


@both
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("y[i] = S[i,j] * x[j] + x[i]", [0, 2, -3]),
        ("y[i] = S[i,j] * bad[j]", [-INF, 0, NAN]),
        ("y[i] = S[i,j] * x[j] * bad[i]", [-1, 0, -INF]),
        ("T[i] = S[i,j] * x[j]; y[i] = T[i] * bad[i]", [-1, 0, -INF]),
        ("T[i] = S[i,j] * x[j]; y[i] = T[i] * T[i] / 0", [INF, 0, INF]),
        ("y[j] = S[2,j] * bad[2]", [NAN, -INF, 0]),
        ("y[i] = tanh(u[i] * 99) * nan", [0, NAN, 0]),
        ("y[i] = (u[i] + u[i]) * nan", [0, NAN, 0]),
        ("y[i] = (u[i] + 0) * nan", [NAN, NAN, NAN]),
        ("y[i] = max(u[i], 0) * nan", [0, NAN, 0]),
        ("y[i] = x[i] / -u[i]", [INF, -0.5, INF]),
        ("y[i] = where(u[i], x[i], bad[i])", [1, 2, INF]),
        ("y[i] = exp(0 * u[i]) + u[i]^0", [2, 2, 2]),
        ("y = sum[i](none[i]) * nan", 0),
        ("y[i] = max[j](S[i,j])", [2, 0, 0]),
        ("y[i] = min[j](S[i,j] * bad[j])", [-INF, 0, NAN]),
        ("y[j] = prod[i](S[i,j] * nan)", [0, 0, 0]),
        ("y[i] = prod[k](E[i,k]) + sum[k](E[i,k] * nan)", [1, 1, 1]),
        ("y[i] = sum[j](x[i]) + x[j] / size(j)", [5, 8, 11]),
        ("y[i] = S[i,i]", [2, 0, 0]),
        ("D[i,i] = x[i]", np.diag([1, 2, 3])),
        ("y[s] = x[I[s]] + S[I[s],1]", [0, 1, 0, 0]),
        ("y[i] = x[I[I[0]]] * x[i]", [3, 6, 9]),
        ("J[s] = 2 - I[s]; y[s] = x[J[s]]", [1, 3, 1, 1]),
        ("G[I[s],r] += V[s,r]", [[3, 4], [1, 1], [11, 14]]),
        ("x[I[s]] += 1", [2, 2, 6]),
        ("S[1,j] += x[j]", [[2, 0, -1], [1, 2, 3], [0, -3, 0]]),
        ("x[i] += x[i]; y = x[i]", 12),
        ("m = x[n] / size(n); y = m * size(n)", 6),
        ("y[i,j] = x[i] + 0 * size(j); z = y[i,j] * x[j]", 36),
    ],
)
def test_values(evaluate, source, expected):
    np.testing.assert_array_equal(dense(run(evaluate, source)), expected)


def test_absence_passes_through_a_statement_that_is_also_a_result():
    kernel = tc.compile("T[i] = S[i,j] * x[j]; y[i] = T[i] * bad[i]", outputs=["T", "y"])
    T, y = kernel(S=S, x=GIVEN["x"], bad=GIVEN["bad"])
    assert (T.tolist(), y.tolist()) == ([-1, 0, -6], [-1, 0, -INF])


@pytest.mark.parametrize(
    ("source", "entries"),
    [
        ("Y[i,j] = S[i,j] * x[j]", 4),
        ("Y[i,j] = S[i,j] - S[i,j]", 4),
        ("Y[i,j] = S[i,j] + S[j,i]", 5),
        ("Y[i,j] = S[i,k] * S[k,j]", 5),
        ("Y[i,j] = S[i,j] > 0", 4),
        ("Y[i,j] = u[i] + u[j]", 5),
        ("Y[i,i] = u[i]", 1),
        ("Y[i,j,r] = S[i,j] * G[j,r]", 8),
        ("y[i] = u[i] * x[i]", 1),
        ("y[i] = S[i,i]", 1),
        ("y[i] = S[i,j] * x[j]", None),
        ("T[i] = S[i,j]; y[i] = 2 * T[i]", None),
        ("Y[i,r] = S[i,j] * G[j,r]", None),
        ("Y[i,r] = u[i] * G[i,r]", None),
        ("Y[i,j] = S[i,j] + 1", None),
        ("Y[i,j] = S[i,j] >= 0", None),
        ("Y[i,i] = x[i]", None),
        ("y = S[i,j]", None),
    ],
)
def test_the_kind_of_a_result(source, entries):
    result = run(tc.evaluate, source)
    assert isinstance(result, np.ndarray) if entries is None else result.nnz == entries


@both
@pytest.mark.parametrize(
    ("source", "a", "b", "expected"),
    [
        ("y = a[i] * b[i]", np.int8([100, 100]), np.int8([100, 1]), np.int64(10100)),
        ("y = a[i] * b[i]", np.bool_([1, 1, 0]), np.bool_([1, 1, 1]), np.int64(2)),
        ("y = a[i] + b[i]", np.uint8([200, 200]), np.uint8([1, 1]), np.uint64(402)),
        ("y[i] = a[i] * b[i]", np.int8([100]), np.int8([2]), np.int8([-56])),
        ("y[i] = a[i] * a[i] * b[i]", np.int8([100]), np.float32([1]), np.float32([10000])),
        ("y[i] = a[i] * b", np.float32([3]), 0.5, np.float32([1.5])),
        ("y[i] = a[i] * b", np.float32([3]), np.float64(0.5), np.float64([1.5])),
        ("h = b / size(i); y[i] = a[i] * h", np.float32([3]), 2, np.float32([6])),
        ("y[i] = a[i] + b", np.int8([3]), 4, np.int8([7])),
        ("y[i] = a[i] / b", np.int8([3]), 2, np.float64([1.5])),
        ("y[i] = a[i] * b", np.float32([3]), 1j, np.complex64([3j])),
        ("y[i] = a[i] < b", np.int8([3]), 1000, np.bool_([True])),
        ("y[i] = a[i] < b[i]", np.int64([2**63 - 1, -1]), np.uint64([2**63, 0]), np.bool_([1, 1])),
        (
            "y = a[i] * b[i]",
            np.int64([2**31 + 1]),
            np.int64([2**31 + 1]),
            np.int64((2**31 + 1) ** 2),
        ),
        ("y[i] = a[i] / b^3", np.float64([1e21]), 10**7, np.float64([1])),
        ("y = a * b", 3, 4, np.int64(12)),
        ("a[i] += b[i]", np.int32([1]), np.float32([0.5]), np.float64([1.5])),
    ],
)
def test_element_types(evaluate, source, a, b, expected):
    np.testing.assert_array_equal(evaluate(source, a=a, b=b), np.asarray(expected), strict=True)


@both
@pytest.mark.parametrize(
    ("source", "a", "kind", "cause"),
    [
        ("y[i] = a[i] + 300", np.int8([1]), ValueError, "300"),
        ("y[i] = a[i] - a[i]", np.bool_([1]), TypeError, "not defined"),
        ("y[i] = a[i] < 0", np.complex64([1]), TypeError, "not defined"),
        ("y = max[i](a[i])", np.complex64([1]), TypeError, "not defined"),
        ("y = max[i](a[i])", np.ones(0), ValueError, "extent is 0"),
        ("y[i] = a[a[i]]", np.ones(3), TypeError, "used as an index"),
        ("y[i] = a[a[i]]", np.array([0, 2]), ValueError, "out of range"),
        ("y[i] = a[a[i]]", np.array([0, -1]), ValueError, "out of range"),
        ("a[a[i]] += 1", np.uint64([2**63]), ValueError, "out of range"),
        ("y[i] = a[a[i]] * a[a[a[i]]]", np.array([5]), ValueError, "out of range"),
        ("y = a[3]", np.ones(3), ValueError, "out of range"),
        ("y[i,j] = a[i]", np.ones(3), ValueError, "extent of j is unknown"),
        ("y[i] = a[i]", np.ones(3, np.float16), TypeError, "float16"),
    ],
)
def test_refusals(evaluate, source, a, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        evaluate(source, a=a)
    assert isinstance(caught.value, tc.Error)


@both
@pytest.mark.parametrize(
    "subscripts",
    [
        "ijk,jr,kr->ir",
        "ijk,ir,jr->kr",
        "ijk,k->ij",
        "ijk,i->kj",
        "ijk,rj->irk",
        "ijk,jr,ks->irs",
        "ijk,ip,jr,ks->prs",
        "ijk,ir,jr,kr->",
        "ij,j->i",
        "ij,ir->jr",
        "ij,ir,jr->ij",
        "ijklm,ir,jr,lr,mr->kr",
        "ijkl,jp,kr,ls->iprs",
    ],
)
def test_contractions_agree_with_einsum(evaluate, subscripts):
    extents = {"i": 9, "j": 7, "k": 8, "l": 3, "m": 2, "p": 3, "r": 10, "s": 4}
    inputs, output = subscripts.split("->")
    first, *rest = shapes = [[extents[index] for index in term] for term in inputs.split(",")]
    tensors = [random_sparse(first, 60), *(random_dense(*shape) for shape in rest)]
    terms = [f"T{n}[{','.join(term)}]" for n, term in enumerate(inputs.split(","))]
    operands = {f"T{n}": tensors[n] for n in range(len(shapes))}
    result = evaluate(f"Y[{','.join(output)}] = {' * '.join(terms)}", operands)
    np.testing.assert_allclose(
        dense(result), np.einsum(subscripts, *map(dense, tensors)), rtol=1e-12
    )


def test_what_reads_an_overflowed_integer_sees_it_wrapped():
    x = tc.asarray(np.array([2**62 + 1, 3, -(2**63), 2**63 - 1, 3_037_000_500]), "coo")
    source = """
        a[i] = x[i] * x[i] < 0; b[i] = x[i] + 1 > x[i]; c[i] = x[i] * 4 == 0
        d[i] = x[i] - 1 < x[i]; e[i] = x[i]^2 < 0; f = sum[i](max(x[i], 0)) < 0
    """
    assert_matches_reference(source, {"x": x})


def test_a_long_single_precision_sum_does_not_stall():
    x = np.broadcast_to(np.float32(1), 3 << 23)
    X = tc.sparse([np.zeros(1 << 20, int), np.arange(1 << 20)], np.float32(0.1))
    total, rows = tc.evaluate("s = x[n]; y[i] = X[i,j]", x=x, X=X)
    assert (total.dtype, total) == (np.float32, 3 << 23)
    np.testing.assert_allclose(rows, [0.1 * (1 << 20)], rtol=1e-6)


@pytest.mark.parametrize("term", ["abs(x[n] + z[n])", "z[I[n]]"])
def test_a_sparse_operand_of_few_entries_need_not_make_a_sum_short(term):
    length, tenth = 1 << 20, np.float32([0.1])
    operands = {
        "x": np.broadcast_to(tenth, length),
        "I": np.broadcast_to(0, length),
        "z": tc.sparse([[0]], tenth, (length,)),
    }
    given = {name: operand for name, operand in operands.items() if name in term}
    np.testing.assert_allclose(tc.evaluate(f"s = sum[n]({term})", given), length / 10, rtol=1e-5)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_factor_outside_a_sum_is_applied_after_it(threads):
    X = tc.sparse(np.divmod(np.arange(7 * 100_003), 7), 1.0)
    kernel = tc.compile("m[a] = X[n,a] / size(n); s = x[n] / size(n)", target=tc.CPU(threads))
    for _ in range(2):
        means, mean = kernel(X=X, x=np.ones(1_000_003))
        assert (means.tolist(), mean) == ([1] * 7, 1)


def test_a_shape_of_more_cells_than_an_integer_holds():
    X = tc.sparse([[7, 2**33, 2**33], [2**40, 5, 5], [0, 1, 2]], [1, 2, 3.0], (2**34, 2**41, 3))
    Y = tc.ttv(X, np.array([1.0, 10, 100]), 2)
    assert [c.tolist() for c in (*Y.coords, Y.values)] == [[7, 2**33], [2**40, 5], [1, 320]]
    assert tc.evaluate("s = min[i,j,k](X[i,j,k])", X=X) == 0


@pytest.mark.parametrize("sparse", [True, False])
def test_more_modes_than_python_can_nest_loops(sparse):
    X = random_sparse((2,) * 21, 50, format="csf")
    modes = ",".join(f"i{n}" for n in range(21))
    y = tc.evaluate(
        f"y[i20] = X[{modes}] * v[i3]", X=X if sparse else X.to_dense(), v=np.array([1, 2.0])
    )
    np.testing.assert_allclose(y, np.bincount(X.coords[20], X.values * (1 + X.coords[3])))


def built(spec):
    def elements(values):
        return np.vectorize(lambda v: complex(v) if "j" in str(v) else float(v), "O")(
            np.array(values, object)
        ).astype(spec["dtype"])

    if "coords" in spec:
        coords = np.array(spec["coords"], int).reshape(-1, len(spec["shape"])).T
        return tc.sparse(coords, elements(spec["values"]), spec["shape"], spec.get("format"))
    return laid_out(elements(spec["data"]).reshape(spec["shape"]), spec.get("layout"))


def test_cases_that_break_other_libraries(shared):
    cases = [c for c in json.loads((shared / "cases.json").read_text()) if c["call"] == "evaluate"]
    assert len(cases) > 10
    for case in cases:
        source, expected = case["expression"], case["expected"]
        formats = (
            {source.partition("[")[0]: case["output_format"]} if "output_format" in case else None
        )
        kernel, operands = (
            tc.compile(source, formats=formats),
            {o["name"]: built(o) for o in case["operands"]},
        )
        if expected.get("error"):
            with pytest.raises(tc.Error) as caught:
                kernel(operands)
            assert all(word in str(caught.value) for word in expected["mentions"])
        elif "coords" in expected:
            got, want = kernel(operands), built(expected)
            np.testing.assert_array_equal([*got.coords, got.values], [*want.coords, want.values])
        else:
            np.testing.assert_allclose(
                dense(kernel(operands)), built(expected), err_msg=case["id"], strict=True
            )
