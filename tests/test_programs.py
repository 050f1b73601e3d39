"""Programs and long products: the order of contraction, shared parts, and intermediates."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from strategies import Writer, programs, randoms
from support import assert_matches_reference, mttkrp_by_entries, random_dense, random_sparse

import tcompiler as tc
from tcompiler.frontends.parser import parse
from tcompiler.ir.canonical import canonical
from tcompiler.ir.promotion import Promotion
from tcompiler.planner import fusion, problem, program, sharing

EXTENT, ENTRIES = 10**5, 10**6
MATRIX = tc.Spec((EXTENT, EXTENT), format="csr", nnz=ENTRIES)
VECTOR, FACTOR = tc.Spec((EXTENT,)), tc.Spec((EXTENT, 16))


def planned(source, **operands):
    return tc.compile(source, target=tc.CPU(1)).plan(operands)


@pytest.mark.parametrize(
    ("source", "flops_an_entry"),
    [
        ("y[i] = S[i,j] * S[j,k] * S[k,l] * x[l]", 8),
        ("y[l] = x[i] * S[i,j] * U[j,r] * U[k,r] * S[k,l]", 15),
        ("Y[i,r] = S[i,j] * S[j,k] * S[k,l] * S[l,m] * S[m,n] * S[n,o] * U[o,r]", 250),
        ("s = U[i,r] * S[i,j] * U[j,t] * U[k,t] * S[k,l] * U[l,r]", 250),
        ("P[i,j] = S[i,k] * S[k,j]; t = P[i,j] * S[i,j]", 60),
        ("P[i,j] = U[i,r] * U[j,r]; t = sum[i,j](S[i,j] * log(P[i,j]))", 50),
        ("d[i] = S[i,j]; D[i,i] = d[i]; y[i] = (D[i,j] - S[i,j]) * x[j]", 10),
        ("D[i,i] = x[i]; Y[i,r] = D[i,j] * S[j,k] * U[k,r]", 80),
        ("D[i,i] = x[i]; y[i] = D[i,j] * S[j,k] * D[k,l] * x[l]", 5),
        ("s = sum[i,j](x[i] / x[j])", 1),
        ("P[i,j] = U[i,r] * U[j,r]; s = sum[i,j](P[i,j]^2)", 120),
    ],
)
def test_work_and_memory_grow_with_the_entries(source, flops_an_entry):
    given = {"S": MATRIX, "x": VECTOR, "U": FACTOR}
    plan = planned(source, **{name: spec for name, spec in given.items() if f"{name}[" in source})
    assert plan.flops <= flops_an_entry * ENTRIES
    assert plan.temporary_bytes < 100 * ENTRIES


@pytest.mark.parametrize(
    "source",
    [
        "C[i,j] = S[i,k] * R[k,j] - R[i,k] * S[k,j]",
        "P[i,j] = S[i,k] * R[k,j]; C[i,j] = P[i,j] + P[j,i]",
        "C[i,j] = max[k](S[i,k] * R[k,j])",
        "C[i,j] = sum[k](tanh(S[i,k] * R[k,j]))",
    ],
)
def test_products_of_sparse_matrices_are_formed_before_they_are_combined(source):
    assert planned(source, S=MATRIX, R=MATRIX).to_dict()["seconds"] < 1e-5 * ENTRIES


def test_the_zeros_off_a_dense_diagonal_are_not_absent():
    x, v = random_dense(600), random_dense(600, seed=1)
    source = "D[i,i] = x[i]; y[i] = D[i,j] * v[j]"
    assert planned(source, x=x, v=v).temporary_bytes < 100 * 600
    np.testing.assert_allclose(tc.evaluate(source, x=x, v=v), x * v)
    v[3] = np.nan
    assert np.isnan(tc.evaluate(source, x=x, v=v)).all()


def test_a_tensor_train_is_read_only_at_the_entries():
    order, extent, rank = 6, 50, 6
    modes = [f"i{n}" for n in range(order)]
    train = " * ".join(f"G[r{n},{mode},r{n + 1}]" for n, mode in enumerate(modes))
    ranks, at = ",".join(f"r{n}" for n in range(order + 1)), ",".join(modes)
    source = f"s = sum[{at}](X[{at}] * log(sum[{ranks}]({train})))"
    X, G = random_sparse((extent,) * order, 500), random_dense(rank, extent, rank)
    assert planned(source, X=X, G=G).flops < 10 * order * rank**2 * X.nnz
    rows = np.ones((X.nnz, rank))
    for coordinates in X.coords:
        rows = np.einsum("nr,rns->ns", rows, G[:, coordinates])
    assert tc.evaluate(source, X=X, G=G) == pytest.approx(X.values @ np.log(rows.sum(1)))


def test_a_hundred_tensors():
    cores = (f"A[a{n},i{n},a{n + 1}] * A[b{n},i{n},b{n + 1}]" for n in range(50))
    plan = planned(f"s = {' * '.join(cores)}", A=tc.Spec((20, 30, 20)))
    assert plan.flops < 100 * 3 * 20**3 * 30


def test_a_chain_of_sparse_matrices_has_no_limit_on_loops():
    S, x = random_sparse((40, 40), 120), random_dense(40)
    chain = " * ".join(f"S[i{n},i{n + 1}]" for n in range(25))
    expected = np.linalg.matrix_power(S.to_dense(), 25) @ x
    np.testing.assert_allclose(tc.evaluate(f"y[i0] = {chain} * x[i25]", S=S, x=x), expected)


def spelling(text):
    extents, types = dict.fromkeys("ijkrst", 3), dict.fromkeys("ABC", np.dtype("float64"))
    return canonical(Promotion(text, types, extents).typed(parse(text).statements[0].expr), extents)


def test_spellings_ignore_names_and_order_and_nothing_else():
    first = spelling("Y[i,j] = A[i,k] * B[k,j] / C[i,j]")
    second = spelling("Y[t,s] = B[r,t] * A[s,r] / C[s,t]")
    assert first.key == second.key
    assert [{"i": "s", "j": "t"}[index] for index in first.indices] == list(second.indices)
    for other in "A[k,i] * B[k,j] / C[i,j]", "A[i,k] * B[k,j] * C[i,j]", "A[i,0] * B[0,j] / C[i,j]":
        assert spelling(f"Y[i,j] = {other}").key != first.key


def test_a_gram_matrix_is_computed_once():
    source = "P[r,s] = U[i,r] * U[i,s] * K[r,s]; y[s] = U[j,t] * z[t] * U[j,s] * K[t,s]"
    operands = {"U": random_dense(20_000, 16), "K": random_dense(16, 16), "z": random_dense(16)}
    assert planned(source, **operands).flops < 1.2 * 2 * 20_000 * 16**2
    P, y = tc.evaluate(source, operands)
    np.testing.assert_allclose(P, operands["U"].T @ operands["U"] * operands["K"])
    np.testing.assert_allclose(y, operands["z"] @ P)


def test_two_mttkrps_share_their_partial_product():
    source = "G[i,r] = X[i,j,k] * B[j,r] * C[k,r]; H[j,r] = X[i,j,k] * A[i,r] * C[k,r]"
    X = random_sparse((30, 30, 2000), 200_000)
    factors = dict(zip("ABC", (random_dense(n, 16, seed=n) for n in X.shape), strict=True))
    kernel = tc.compile(source, target=tc.CPU(1), reproducible=True)
    assert kernel.plan(X=X, **factors).flops < 1.2 * 2 * 16 * X.nnz
    for mode, got in enumerate(kernel(X=X, **factors)):
        np.testing.assert_allclose(got, mttkrp_by_entries(X, factors.values(), mode))


@pytest.mark.usefixtures("fixed_machine")
def test_a_loss_and_its_gradient_share_the_model():
    source = """
        M[i,j] = U[i,r] * V[j,r]
        loss = sum[i,j](M[i,j] - S[i,j] * log(M[i,j]))
        G[i,r] = (1 - S[i,j] / M[i,j]) * V[j,r]
        H[j,r] = (1 - S[i,j] / M[i,j]) * U[i,r]
    """
    wide = tc.Spec((EXTENT, 128))
    assert planned(source, S=MATRIX, U=wide, V=wide).flops < 7.5 * 128 * ENTRIES


def write_repetitive_program(random):
    """Statements that have one product in common, spelled in different ways."""
    writer = Writer(random, [random.choice(["float64", "int64"])], 2, random.randint(0, 1))
    writer.extents = dict.fromkeys("ijkl", random.randint(2, 3))
    common = [writer.spelled(writer.some(list("ijk"), 1)) for _ in range(random.randint(2, 3))]
    lines = []
    for name in "PQ":
        renaming = str.maketrans("ijkl", "".join(random.sample("ijkl", 4)))
        factors = [factor.translate(renaming) for factor in random.sample(common, len(common))]
        product = " * ".join(factors)
        used = sorted(set(product) & set("ijkl"))
        bound, other = writer.some(used, 1, 2), writer.spelled(used)
        inside = f"sum[{','.join(bound)}]({product})"
        body = random.choice([f"{product} * {other}", f"abs({inside} + 1) * {other}"])
        kept = [index for index in writer.some(used, 1, 2) if index not in bound] or used
        lines.append(f"{name}[{','.join(kept)}] = {body}")
    return writer.finish("\n".join(lines))


@settings(max_examples=settings().max_examples // 25)
@given(randoms.map(write_repetitive_program))
def test_every_part_can_be_shared(case):
    with (
        mock.patch.object(problem, "_SECONDS_TO_PRICE", 0),
        mock.patch.object(sharing, "_LEAST_SHARE", 0),
        mock.patch.object(program, "_SHARING_MARGIN", np.inf),
        mock.patch.object(program, "_MOST_TRIALS", 2),
    ):
        assert_matches_reference(*case)


@settings(max_examples=settings().max_examples // 25)
@given(programs)
def test_every_cut_is_right(case):
    with mock.patch.multiple(fusion, _PRICED_NODES=0, _TINY_CELLS=0):
        assert_matches_reference(*case)
