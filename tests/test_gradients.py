"""`tc.grad`, against differences of the reference, PyTorch, and values worked by hand."""

import pickle

import numpy as np
import pytest
from differences import assert_gradients, write_loss
from hypothesis import assume, given, settings
from strategies import randoms
from support import assert_matches_reference, random_dense, random_sparse

import tcompiler as tc

MODEL = "M[i,j,k] = A[i,r] * B[j,r] * C[k,r]\n"
CP_LOSSES = [
    MODEL + "loss = sum[i,j,k](M[i,j,k] - X[i,j,k] * log(M[i,j,k] + 1e-10))",
    MODEL + "loss = sum[i,j,k]((X[i,j,k] - M[i,j,k])^2)",
    "loss = sum[i,j,k](abs(X[i,j,k] - sum[r](A[i,r] * B[j,r] * C[k,r]))^2) / 2",
]


def gradient(source, x, **constants):
    return tc.grad(source, "x")(x=np.array(x, float), **constants)["dx"]


@settings(max_examples=max(3, settings().max_examples // 40))
@given(randoms.map(write_loss))
def test_random_programs(program):
    source, operands = program
    try:
        assume(np.isfinite(tc.reference(source, operands)))
    except tc.Error:
        assume(False)
    wrt = [name for name, v in operands.items() if v.dtype.kind in "fc"][:3]
    assert_gradients(source, operands, wrt, at_a_kink=lambda: assume(False))


@pytest.mark.parametrize(
    "source",
    [
        "D[i,i] = x[i]^2; f = D[i,j] * A[i,j] + A[k,k] * A[0,1]",
        "t[i] = exp(x[i]); f = t[I[J[s]]] * A[I[s],J[s]] / size(s)",
        "t[i] = x[i]^2; x[I[s]] += t[J[s]] * A[s,s]; f = sum[i](tanh(x[i]) * t[i])",
        "y[i] = x[i] * sum[i](x[i]^2) + size(j); z[i] = w[i]^2; f = y[j] * A[j,j] + sum[i](z[i])",
        "n = w[k] * w[k]; y[n] = x[n] * A[n,n]; f = n * sum[i](y[i]) * sum[k](x[0])",
    ],
)
def test_subscripts_and_scopes(source):
    operands = {"x": random_dense(3), "A": random_dense(3, 3), "w": random_dense(2)}
    operands |= {"I": np.array([2, 0, 2]), "J": np.array([1, 1, 0])}
    assert_gradients(source, {name: v for name, v in operands.items() if f"{name}[" in source})


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("x[i]^2 + x[i]^0 + x[i]^1 + x[i]^3", [0, -2], [1, 9]),
        ("x[i]^p[i]", [0, 0], [0, 0]),
        ("p[i]^x[i]", [2, 0], [0, np.log(2)]),
        ("abs(x[i]) + sign(x[i]) + (x[i] > 0)", [0, -2], [0, -1]),
        ("max(x[i], 1) + 4 * min(x[i], x[i])", [1, 0], [4.5, 4]),
        ("max(sqrt(x[i]), 1)", [0, 4], [0, 0.25]),
        ("where(x[i] > 0, sqrt(x[i]), -x[i])", [-1, 4], [-1, 0.25]),
    ],
)
def test_awkward_points(body, x, expected):
    constants = {"p": np.array([0.0, 2.0])} if "p[" in body else {}
    np.testing.assert_allclose(gradient(f"f = sum[i]({body})", x, **constants), expected)


@pytest.mark.parametrize(
    ("reader", "expected"),
    [("sum[i](where(x[i] > 0, u[i], 0))", [0, 0.5]), ("u[1]", [0, 0.5])],
)
def test_what_is_not_read_may_be_nan(reader, expected):
    source = f"t[i] = sqrt(x[i]); u[i] = 2 * t[i]; f = {reader}"
    assert gradient(source, [-1, 4]).tolist() == expected


def test_ties_share_and_zeros_in_products():
    x = [[1, 3, 3], [0, 2, 5], [0, 0, 4]]
    assert gradient("f = sum[i](max[j](x[i,j]) + 4 * min[j](x[i,j]))", x).tolist() == [
        [4, 0.5, 0.5],
        [4, 0, 1],
        [2, 2, 1],
    ]
    assert gradient("f = sum[i](prod[j](x[i,j]))", x).tolist() == [[9, 3, 3], [10, 0, 0], [0, 0, 0]]


def test_the_largest_of_rounded_sums_is_found_again():
    A, B = random_dense(40, 9), random_dense(50, 9) - 1
    _, dA = tc.grad("f = sum[i](max[j](sum[k](A[i,k] * B[j,k])))", ["A"])(A=A, B=B)
    np.testing.assert_array_equal(dA, B[(A @ B.T).argmax(1)])


def test_constants_of_narrow_types_neither_wrap_nor_stop_wrapping():
    u, b = np.array([200, 100], np.uint8), np.array([True, True])
    source = "f = x[i] * b[i] + x[i] * c[i] - x[i] * u[i] * u[i] + x[i] * (u[i] + u[i])"
    assert gradient(source, [1, 1], u=u, b=b, c=b).tolist() == [2 - 40000 + 144, 2 - 10000 + 200]


def test_scalars_and_single_precision():
    x = np.array([1, 2], np.float32)
    value, da, dx = tc.grad("c = a^2; f = c * x[i] * y[i]", ["a", "x"])(a=3.0, x=x, y=x)
    assert (value, da, dx.tolist()) == (45, 30, [9, 18])
    assert (value.dtype, da.dtype, dx.dtype) == ("float32", "float64", "float32")


def test_one_array_under_two_names():
    X, W = random_dense(70, 20), random_dense(20, 20)
    _, dX, dY = tc.grad("G[a,b] = X[n,a] * Y[n,b]; f = G[a,b] * W[a,b]", ["X", "Y"])(X=X, Y=X, W=W)
    np.testing.assert_allclose(dX, X @ W.T)
    np.testing.assert_allclose(dY, X @ W)


def test_complex_operands_follow_pytorch():
    torch = pytest.importorskip("torch")
    z, x = random_dense(3) + 1j * random_dense(3, seed=1), random_dense(3)
    kernel = tc.grad(
        "f = sum[i](abs(exp(z[i] * x[i]) - conj(z[i]))^2 + imag(sign(z[i])))", ["z", "x"]
    )
    a, b = (torch.tensor(v, requires_grad=True) for v in (z, x))
    ((torch.exp(a * b) - a.conj()).abs() ** 2 + a.sgn().imag).sum().backward()
    _, dz, dx = kernel(z=z, x=x)
    np.testing.assert_allclose(dz, a.grad)
    np.testing.assert_allclose(dx, b.grad)
    np.testing.assert_allclose(tc.reference(kernel.plan(z=z, x=x).program, z=z, x=x)["dz"], dz)


@pytest.mark.parametrize("format", ["coo", "csc", "bsr(2,2)", "compressed,dense"])
def test_a_sparse_gradient_has_the_pattern_of_its_operand(format):
    X = tc.sparse(([0, 0, 2], [0, 2, 1]), [1.0, 0.0, 3.0], (3, 3), format)
    Y = tc.sparse(([0, 1], [0, 1]), [2.0, 5.0], (3, 3))
    assert_gradients("f = X[i,j] * Y[i,j] + X[2,1]^2", {"X": X, "Y": Y}, ["X"])


@pytest.mark.parametrize(
    "source",
    [
        "h[i] = log(x[i]); l = sum[i](max(h[i], -100))",
        "h[i] = sqrt(x[i]); g[i] = -h[i]; l = -sum[i](min(g[i], -1))",
        "l = max[i](log(x[i]))",
    ],
)
def test_an_infinite_slope_that_max_does_not_take_counts_for_nothing(source):
    assert tc.grad(source, "x")(x=np.array([0.0, 4.0]))["dx"].tolist() == [0, 0.25]


def test_absence_annihilates_in_a_gradient():
    A = tc.sparse(([0], [0]), [4.0], (2, 2))
    kernel = tc.grad("y[i] = A[i,j] * x[j]; f = sum[i](sqrt(y[i]))", ["A", "x"])
    value, dA, dx = kernel(A=A, x=np.array([1.0, np.nan]))
    assert (value, dA.values.tolist(), dx.tolist()) == (2, [0.25], [1, 0])


@pytest.mark.parametrize(
    ("source", "dtype"), list(zip(CP_LOSSES, ["float32", "float64", "float64"], strict=True))
)
def test_a_sparse_loss_costs_its_entries_and_factors(source, dtype):
    X, factor = tc.Spec((10**5,) * 3, format="coo", nnz=10**6), tc.Spec((10**5, 16), dtype)
    plan = tc.grad(source, ["A", "B", "C", "X"]).plan(X=X, A=factor, B=factor, C=factor)
    assert plan.flops < 2e9
    assert plan.temporary_bytes < 3e8


def test_a_distributed_gradient():
    X = random_sparse((60, 70, 80), 300)
    factors = {name: random_dense(n, 4) for name, n in zip("ABC", X.shape, strict=True)}
    kernel = tc.grad(CP_LOSSES[0], "A", outputs="dA")
    assert "distributed" in str(kernel.plan(factors, X=X))
    np.testing.assert_allclose(
        kernel(factors, X=X), tc.reference(kernel.source, factors, X=X)["dA"]
    )


def test_the_source_is_simple():
    source = "m[s] = A[I[s],r] * B[J[s],r]; F = sum[s](exp(m[s]) - x[s] * m[s])"
    assert tc.grad(source, ["A"]).source.splitlines()[2:] == [
        "dm[s] like m = exp(m[s]) - x[s]",
        "dA[I[s],r] like A = dm[s] * B[J[s],r]",
    ]


@pytest.mark.parametrize(
    "write",
    [
        lambda n: "t0 = x\n" + "\n".join(f"t{k + 1} = t{k} * tanh(t{k})" for k in range(n)),
        lambda n: "f = " + "tanh(x * " * n + "x" + ")" * n,
        lambda n: "f = " + " * ".join(f"(x + {k})" for k in range(n)),
        lambda n: "f = " + " + ".join(f"tanh(x + {k}) * exp(x / {k + 1}) * x" for k in range(n)),
    ],
)
def test_size_grows_linearly(write):
    small, large = (tc.grad(write(n), "x").source for n in (60, 120))
    assert len(large) < 2.4 * len(small)
    up, down = (tc.reference(write(120), x=0.9 + h) for h in (1e-7, -1e-7))
    assert tc.reference(large, x=0.9)["dx"] == pytest.approx((up - down) / 2e-7, rel=1e-5)


def test_names_and_options():
    source = "dx = x[i] * x[i]; f = dx * 3; g = dx * 5"
    kernel = tc.grad(source, ["x"], outputs=["g"], reproducible=True, memory_limit=1e6)
    x, out = np.array([1.0, 2.0]), np.empty(2)
    results = pickle.loads(pickle.dumps(kernel))(x=x, out={"dx_1": out})
    assert results.names == ("g", "dx_1")
    assert results[1] is out
    assert out.tolist() == kernel.profile(x=x).result[1].tolist() == [10, 20]


@pytest.mark.parametrize(
    ("source", "wrt", "x", "words"),
    [
        ("y[i] = x[i]", "x", None, "scalar result"),
        ("a = x; b = x", "x", None, "outputs="),
        ("t = x; f = t", "t", None, "not an operand"),
        ("f = x", [], None, "at least one"),
        ("f = x", ["x", "x"], None, "each once"),
        ("f = x", 0, None, "list of operand names"),
        ("f = x", "x", 2, "pass a float"),
        ("f = x[i]", "x", np.arange(3), "int64, which has no gradient"),
        ("f = x * 1j", "x", 1.0, "real result"),
        ("f = x[i,j]", "x", tc.asarray(np.eye(2), "symmetric"), "to_dense"),
        ("f=x[i,i]", "x", np.ones((2, 3)), r"f=x\[i,i\]"),
    ],
)
def test_refusals(source, wrt, x, words):
    with pytest.raises(tc.Error, match=words):
        tc.grad(source, wrt)(x=x)


@pytest.mark.parametrize(
    "source",
    [
        "G[I[s],r] like A = u[s] * u[s] - u[r]",
        "G[I[s],0] like X = A[s,s]",
        "G[i,j] like X = A[i,j] * 1j + u[j]",
        "t[i] = A[i,i]; d[I[s]] like t = u[s]; y[i] = d[i] / A[i,1]",
    ],
)
def test_like(source):
    operands = {"A": np.eye(3, dtype=np.float32), "X": random_sparse((3, 3), 5)}
    operands |= {"I": np.array([2, 0, 2]), "u": np.array([200, 1, 100], np.uint8)}
    assert_matches_reference(source, {name: v for name, v in operands.items() if name in source})


def test_like_is_refused_where_it_cannot_hold_the_terms():
    for run in (tc.evaluate, tc.reference):
        with pytest.raises(tc.Error, match="cannot be added up in a tensor of int64"):
            run("y[i] like n = 0.5", n=np.arange(3))
    with pytest.raises(tc.Error, match="unexpected 'as'"):
        tc.compile("y[i] as n = 1")
