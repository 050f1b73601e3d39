"""Distribution: sums and folds that would visit every absent entry, and need not."""

import contextlib
import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rewritten import rewritten_value
from strategies import EVERY_TYPE, Writer, randoms
from support import assert_matches_reference, dense, random_dense, random_sparse

import tcompiler as tc
from tcompiler.kernel.oracle import reference_values
from tcompiler.planner import distribution, program

EXTENT, RANK, ENTRIES = 10**5, 8, 10**6
CP = "M[i,j,k] = A[i,r] * B[j,r] * C[k,r]; "
SQUARES = CP + "s = sum[i,j,k]((X[i,j,k] - M[i,j,k])^2)"
POISSON = CP + "s = sum[i,j,k](M[i,j,k] - X[i,j,k] * log(M[i,j,k] + 1e-10))"
COVARIANCE = "Z[g,h] = (X[n,g] - u[g]) * (X[n,h] - u[h])"

# Each with the most flops for a stored entry.
PROGRAMS = [
    (POISSON, 6 * RANK),
    (SQUARES, 12 * RANK),
    (CP + "G[i,r] = 2 * (M[i,j,k] - X[i,j,k]) * B[j,r] * C[k,r]", 12 * RANK),
    (CP + "G[i,r] = (1 - X[i,j,k] / M[i,j,k]) * B[j,r] * C[k,r]", 10 * RANK),
    (CP + "s = sum[i,j,k](u[i] * (X[i,j,k] - M[i,j,k])^2) / size(i)", 14 * RANK),
    (CP + "s = (X[i,j,k] - M[i,j,k]) * (X[i,j,k] - M[i,j,k])", 12 * RANK),
    (CP + "E[i,j,k] = X[i,j,k] - M[i,j,k]; s = sqrt(sum[i,j,k](E[i,j,k]^2))", 12 * RANK),
    (CP + "s = sum[i,j,k]((X[i,j,k] + Y[i,j,k] - M[i,j,k])^2)", 25 * RANK),
    (CP + "s = sum[i,j,k]((X[i,j,k] - M[i,j,k])^3)", 2 * RANK**3),
    (CP + "s = sum[i,j,k]((1 + a * X[i,j,k]) * ((X[i,j,k] > 0) - M[i,j,k])^2)", 30 * RANK),
    (
        "M[i,j,k] = K[q,r,t] * A[i,q] * B[j,r] * C[k,t]; s = sum[i,j,k]((X[i,j,k] - M[i,j,k])^2)",
        3 * RANK**3,
    ),
    ("s = sum[i,j]((X[i,j] - a - u[i] - v[j] - sum[r](A[i,r] * B[j,r]))^2)", 15 * RANK),
    ("s = sum[i,j]((sum[k](X[i,j,k] * v[k]) - sum[r](A[i,r] * B[j,r]))^2)", 15 * RANK),
    ("y[i] = (a * X[i,j] + p) * v[j]", 5),
    ("d[n,r] = sum[j]((X[n,j] - A[j,r])^2)", 6 * RANK),
    ("s = sum[i,j,k](exp(X[i,j,k]))", 15),
    ("s = sum[i,j,k](X[i,j,k]^p)", 15),
    ("y[i] = sum[j](log(X[i,j] + u[i]))", 15),
    ("s = sum[i,j](where(X[i,j] > 1, X[i,j], u[i]))", 15),
    ("s = min[i,j](exp(X[i,j]))", 15),
    ("y[i] = max[j](-X[i,j] - u[i])", 15),
    ("s = prod[i,j](1 + X[i,j] / 64)", 15),
    ("y[i] = (X[i,j] + 1) * (Y[j,k] - a) * (X[k,l] + u[k]) * v[l]", 15),
    ("D[i,i] = u[i]; y[i] = (D[i,j] - X[i,j]) * v[j]", 10),
]
COMPLEX_PROGRAMS = [
    CP + "s = sum[i,j,k](abs(X[i,j,k] - M[i,j,k])^2)",
    CP + "s = (X[i,j,k] - M[i,j,k]) * conj(X[i,j,k] - M[i,j,k])",
    CP + "s = sum[i,j,k](real(conj(X[i,j,k] - M[i,j,k]) * (X[i,j,k] - M[i,j,k])))",
]


def operands_of(source, extent, rank, sparse, full):
    """X and Y are sparse, A, B and C are factors, K is a core, u and v are vectors."""
    found = {name: 1.5 for name in "ap" if re.search(rf"\b{name}\b", source)}
    for seed, (name, indices) in enumerate(re.findall(r"\b([XYABCKuv])\[(.*?)\]", source)):
        modes = indices.count(",") + 1
        shape = {"K": (rank,) * modes, **dict.fromkeys("ABC", (extent, rank))}
        make = sparse if name in "XY" else full
        found.setdefault(name, make(shape.get(name, (extent,) * modes), seed))
    return found


def huge_plan(source, dtype="float64"):
    operands = operands_of(
        source,
        EXTENT,
        RANK,
        lambda shape, _: tc.Spec(shape, dtype, "coo", ENTRIES),
        lambda shape, _: tc.Spec(shape, dtype),
    )
    return tc.compile(source, target=tc.CPU(1)).plan(operands)


def small_operands(source, dtype="float64"):
    def full(shape, seed):
        real, imaginary = (random_dense(*shape, seed=seed + n) for n in (0, 99))
        return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)

    return operands_of(source, 6, 3, lambda s, seed: random_sparse(s, 20, seed, dtype), full)


@contextlib.contextmanager
def forced(sums=12):
    """Distribute whatever can be, however small it is."""

    def is_dear(self, best, plain, mask, enough):
        return best is plain

    with (
        mock.patch.object(distribution, "pays", return_value=True),
        mock.patch.object(distribution.Distribution, "_is_dear", is_dear),
        mock.patch.object(distribution.Distribution, "_is_better", return_value=True),
        mock.patch.object(distribution, "_MOST_SUMS", sums),
        mock.patch.object(program, "_FEW_CELLS", 0),
    ):
        yield


@pytest.mark.parametrize(("source", "flops_an_entry"), PROGRAMS)
def test_work_grows_with_the_entries(source, flops_an_entry):
    plan = huge_plan(source)
    assert plan.flops <= flops_an_entry * ENTRIES
    assert plan.temporary_bytes < 200 * ENTRIES
    assert "double precision" in " ".join(str(plan).split())
    assert "multiplied out" in plan.to_dict()["notes"][0]


@pytest.mark.parametrize("source", [source for source, _ in PROGRAMS] + [COVARIANCE])
def test_values(source):
    operands = small_operands(source)
    with forced():
        assert tc.compile(source).plan(operands).to_dict()["notes"]
        assert_matches_reference(source, operands)


@pytest.mark.parametrize("source", COMPLEX_PROGRAMS)
def test_complex_squares(source):
    assert huge_plan(source, "complex64").flops <= 25 * RANK * ENTRIES
    with forced():
        assert_matches_reference(source, small_operands(source, "complex64"))


def test_losses_on_a_tensor_of_a_quadrillion_cells():
    X = random_sparse((EXTENT,) * 3, 5000)
    A, B, C = (random_dense(EXTENT, 3, seed=n) / 400 for n in range(3))
    i, j, k = X.coords
    model = (A[i] * B[j] * C[k]).sum(1)
    poisson = A.sum(0) * B.sum(0) @ C.sum(0) - X.values @ np.log(model + 1e-10)
    squares = (A.T @ A * (B.T @ B) * (C.T @ C)).sum() + X.values @ (X.values - 2 * model)
    for source, expected in (POISSON, poisson), (SQUARES, squares):
        assert tc.evaluate(source, X=X, A=A, B=B, C=C) == pytest.approx(expected, rel=1e-11)


def test_a_sweep_that_is_about_as_cheap_is_left_as_written():
    source = "s = sum[i,j]((X[i,j] - D[i,j])^2)"
    plan = tc.compile(source).plan(X=tc.Spec((3000, 3000), format="csr"), D=tc.Spec((3000, 3000)))
    assert not plan.to_dict()["notes"]
    assert not tc.compile(SQUARES).plan(small_operands(SQUARES)).to_dict()["notes"]


def test_a_sweep_serves_where_the_temporaries_would_not_fit():
    X = random_sparse((90,) * 3, 500, format="csf")
    operands = {"X": X, **dict.fromkeys("ABC", random_dense(90, 8))}
    assert tc.compile(SQUARES).plan(operands).to_dict()["notes"]
    assert_matches_reference(SQUARES, operands, memory_limit=0)


def test_dense_differences_are_never_multiplied_out():
    vector = tc.Spec((EXTENT,))
    plan = tc.compile("s = sum[i,j]((u[i] - v[j])^2)").plan(u=vector, v=vector)
    assert not plan.to_dict()["notes"]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("weight", ["", "u[i] * "])
def test_a_perfect_fit_is_tiny_and_never_negative(dtype, weight):
    kernel = tc.compile(SQUARES.replace("]((X", f"]({weight}(X"))
    for seed in range(12):
        factors = [np.zeros((2000, 2), dtype) for _ in range(3)]
        for n, factor in enumerate(factors):
            factor[:4] = random_dense(4, 2, seed=3 * seed + n)
        block = np.einsum("ir,jr,kr->ijk", *(factor[:4] for factor in factors))
        X = tc.sparse(np.nonzero(block), block.ravel(), (2000,) * 3)
        weights = {"u": np.ones(2000, dtype)} if weight else {}
        loss = kernel(X=X, **dict(zip("ABC", factors, strict=True)), **weights)
        assert loss.dtype == dtype
        assert 0 <= loss < 1e-13 * np.sum(block**2)


def test_negative_weights_give_a_negative_sum():
    X, u, v = random_sparse((3000, 3000), 500), -np.ones(3000), random_dense(3000)
    got = tc.evaluate("s = sum[i,j](u[i] * (X[i,j] - v[j])^2)", X=X, u=u, v=v)
    assert got == pytest.approx(-np.sum((X.to_dense() - v) ** 2))


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_a_stored_infinity_is_not_taken_from_itself(value):
    X = tc.sparse(([0, 5], [1, 5], [2, 5]), [value, 1.0], (2000,) * 3)
    factors = dict.fromkeys("ABC", random_dense(2000, 2))
    np.testing.assert_equal(tc.evaluate(SQUARES, X=X, **factors), value * value)


def test_the_value_at_zero_does_not_matter_where_nothing_is_absent():
    columns = 400_000
    X = tc.sparse((np.zeros(columns, int), np.arange(columns)), 2.0, (50, columns))
    v = np.ones(columns)
    v[7] = 0
    y, z = tc.evaluate("y[i] = sum[j](log(X[i,j])); z[i] = sum[j](1 / (X[i,j] + v[j]))", X=X, v=v)
    assert y[0] == pytest.approx(columns * np.log(2))
    assert z[0] == pytest.approx((columns - 1) / 3 + 1 / 2)
    assert (y[1:] == -np.inf).all()
    assert not np.isfinite(z[1:]).any()


def test_a_large_value_under_a_mask_does_not_cancel():
    Q, v = tc.sparse((np.arange(2000), np.full(2000, 7)), 1.0, (2000, 2000)), np.ones(2000)
    v[7] = 1e20
    assert (tc.evaluate("y[i] = sum[j](where(Q[i,j] > 0, 0, v[j]))", Q=Q, v=v) == 1999).all()
    for source in "sum[j](where(X[i,j] > 0, 0, v[j]))", "exp(X[i,j]) * v[j]":
        assert not huge_plan(f"y[i] = {source}").to_dict()["notes"]


def test_a_product_of_more_cells_than_a_double_can_count():
    X = tc.sparse(([0, 5], [1, 5], [2, 5]), [2.0, -3.0], (10**6,) * 3)
    assert tc.evaluate("s = prod[i,j,k](X[i,j,k] + 1)", X=X) == -6


def test_a_covariance_keeps_its_digits_beside_a_huge_mean():
    rows, columns = 3000, 300
    table = random_sparse((rows, columns), 6000).to_dense()
    table[:, 0] = 1.7e9 + random_dense(rows)
    X, u = tc.asarray(table, "csr"), table.mean(0)
    kernel = tc.compile(COVARIANCE)
    assert kernel.plan(X=X, u=u).flops < rows * columns**2 / 100
    np.testing.assert_allclose(kernel(X=X, u=u), (table - u).T @ (table - u), atol=1e-8)


def test_integers_wrap_as_they_would_in_a_sweep():
    X = tc.sparse(([0, 1], [1, 2]), np.array([2**62, 3]), (1500, 1500))
    u, v = (np.random.default_rng(n).integers(2**40, size=1500) for n in range(2))
    source, operands = "s = sum[i,j]((X[i,j] - u[i] * v[j])^2)", {"X": X, "u": u, "v": v}
    assert tc.compile(source).plan(operands).to_dict()["notes"]
    assert_matches_reference(source, operands)


def write_mixed_sum(random):
    """A reduction of sparse and dense terms. Gives it and whether it may hold infinities."""
    dtypes = random.sample(EVERY_TYPE, random.randint(1, 2))
    writer = Writer(random, dtypes, 0, with_nan=random.randint(0, 1))
    indices = [index for index, extent in writer.extents.items()][:3]
    writer.extents = {index: random.randint(1, 4) for index in (*indices, "r")}
    made = []

    def leaf():
        kind = random.randint(0, 9)
        if kind == 0:
            return random.choice(["1", "2", "0"])
        if kind == 1:
            factors = (writer.spelled([i, "r"], False) for i in writer.some(indices, 1))
            return f"sum[r]({' * '.join(factors)})"
        if kind == 2:
            return f"sum[r]({writer.spelled([*writer.some(indices, 1), 'r'], True)})"
        if kind < 5 and made:
            return random.choice(made)
        made.append(writer.spelled(writer.some(indices, 1), sparse=kind > 7))
        return made[-1]

    def expr(depth):
        if not depth:
            return leaf()
        templates = ["({}) * 1 - ({})", "({}) + ({})", "({}) * ({})"] * 3
        templates += ["({})^2", "({})^2", "({})^3", "({0}) * conj({0})", "abs({})^2", "({}) / 4"]
        templates += ["where({}, {}, {})", "where({}, {}, 0)", "({}) == ({})", "real({})"]
        if writer.is_real:
            templates += ["max({}, {})", "min({}, 1)", "({}) > 0"]
        template = random.choice(templates)
        parts = [expr(random.randint(0, depth - 1)) for _ in range(3)]
        return template.format(*parts)

    made.append(writer.spelled(random.sample(indices, len(indices)), sparse=True))
    mixed = f"({made[0]} * 1 {random.choice('+-')} ({expr(random.randint(0, 1))}))"
    shapes = ["{0}", "{0}^2", "{0} * ({1})", "{0}^2 * ({1})", "{0} * {0}", "{0} * ({1}) + ({2})"]
    shapes += ["abs({0})", "where({0}, {1}, {2})", "({1}) / (4^({0} == 1))"]
    body = random.choice(shapes).format(mixed, expr(random.randint(0, 2)), expr(1))
    fold = random.choice(["sum"] * 6 + ["max", "min", "prod"] * writer.is_real)
    body = f"sign(1 * ({body}))" if fold == "prod" else body
    bound = writer.some(indices, 1)
    kept = ",".join(index for index in indices if index not in bound)
    source, operands = writer.finish(
        f"R{f'[{kept}]' * bool(kept)} = {fold}[{','.join(bound)}]({body})"
    )
    infinite = not random.randint(0, 3) and writer.is_real
    for name, operand in operands.items() if infinite else ():
        if operand.dtype.kind == "f":
            values = np.array(getattr(operand, "values", operand))
            values[writer.rng.random(values.shape) < 0.1] = random.choice([np.inf, -np.inf])
            sparse = isinstance(operand, tc.SparseTensor)
            operands[name] = tc.sparse(operand.coords, values, operand.shape) if sparse else values
    try:
        tc.reference(source, operands)
    except tc.Error:
        # A negative literal met an unsigned operand.
        return write_mixed_sum(random)
    return source, operands, infinite


def assert_agrees(got, expected, infinite):
    """Where infinite terms meet, a rewritten sum may be NaN for an infinity, or the reverse."""
    expected = np.asarray(expected)
    assert got.dtype == expected.dtype
    if expected.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, expected)
        return
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.isfinite(got), finite)
    np.testing.assert_array_equal(np.isnan(got) | infinite, np.isnan(expected) | infinite)
    scale = np.abs(expected[finite]).max(initial=1)
    np.testing.assert_allclose(got[finite], expected[finite], rtol=2e-5, atol=2e-5 * scale)


@settings(max_examples=settings().max_examples * 2)
@given(randoms.map(write_mixed_sum))
def test_every_rewrite_keeps_values_and_presence(case):
    source, operands, infinite = case
    expected = reference_values(source, operands)["R"]
    with forced(sums=40):
        got, present = rewritten_value(source, operands)
    assert_agrees(got, expected.data, infinite)
    np.testing.assert_array_equal(present, True if expected.present is None else expected.present)


@settings(max_examples=settings().max_examples // 30)
@given(randoms.map(write_mixed_sum), st.sampled_from([1, 3]))
def test_every_rewrite_compiles(case, threads):
    source, operands, infinite = case
    with forced(sums=4):
        got = tc.compile(source, target=tc.CPU(threads))(operands)
    assert_agrees(dense(got), tc.reference(source, operands), infinite)
