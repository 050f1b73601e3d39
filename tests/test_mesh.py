"""Kernels on the emulated mesh, against the dense reference."""

import contextlib
import pickle
import random
import re
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import contractions, programs, sparse_algebra
from support import MTTKRP, dense, mttkrp_by_entries, random_dense, random_sparse

import tcompiler as tc
from tcompiler.backends.wse import runner
from tcompiler.backends.wse.emitter import program
from tcompiler.frontends.parser import parse
from tcompiler.ir.expr import accesses
from tcompiler.kernel.oracle import reference_values
from tcompiler.loops.ir import verify
from tcompiler.planner.mesh import plan as planning
from tcompiler.planner.mesh import search

TTV, GEMM = "Y[i,j] = X[i,j,k] * v[k]", "C[i,j] = A[i,k] * B[k,j]"
STRATEGIES = ["auto", "reduce", "segments", "fibres"]
MESHES = [(1, 1), (3, 1), (1, 2), (2, 2), (3, 2), (5, 4)]


@pytest.fixture(scope="module", autouse=True)
def _strictly():
    """Loops are verified, and the host does not wait for a PE that answers early."""

    def lower(layout, lower_layout=program.lower_layout):
        verify(function := lower_layout(layout))
        return function

    def build(*arguments, build=runner.build, **options):
        return build(*arguments, **options, turnaround_cycles=0)

    with (
        mock.patch.object(program, "lower_layout", lower),
        mock.patch.object(runner, "build", build),
    ):
        yield


def small_pes(words):
    return mock.patch.object(planning, "_data_words", return_value=words)


@contextlib.contextmanager
def arbitrary_layouts(seed):
    """Every layout that the model could pick must be right, also on PEs that need many rounds."""
    rng = random.Random(seed)

    def by_chance(*arguments, best_layout=planning.best_layout):
        return best_layout(*arguments[:-1], lambda layout: rng.random() * layout.grid.rounds**0.5)

    words = rng.choice([150, 400, 10_000])
    counters = mock.patch.object(search, "_MOST_COUNT", rng.choice([100, 32_767]))
    with mock.patch.object(planning, "best_layout", by_chance), small_pes(words), counters:
        yield


def checked(source, operands, target, kernel=None, **options):
    """The profile of a call whose values and patterns are the reference's."""
    kernel = kernel or tc.compile(source, target=target, **options)
    profile = kernel.profile(operands)
    results = profile.result if isinstance(profile.result, tc.Results) else [profile.result]
    for got, want in zip(results, reference_values(source, operands).values(), strict=True):
        data = np.asarray(want.data)
        assert (got.shape, got.dtype) == (data.shape, bool if data.dtype == bool else np.float32)
        scale = np.abs(data[np.isfinite(data)].astype(float)).max(initial=1)
        np.testing.assert_allclose(dense(got), data, rtol=2e-4, atol=2e-4 * scale)
        if isinstance(got, tc.SparseTensor) and "formats" not in options:
            stored = np.zeros(got.shape, bool)
            stored[got.coords] = True
            np.testing.assert_array_equal(stored, True if want.present is None else want.present)
    return profile


def converted(source, operands, convert):
    parts = (part for s in parse(source).statements for part in (s.target, s.expr))
    indexes = {i.name for part in parts for a in accesses(part) for i in accesses(a)[1:]}

    def of(value):
        if isinstance(value, tc.SparseTensor):
            return tc.sparse(value.coords, of(value.values), value.shape, value.format)
        return convert(value.real) if hasattr(value, "dtype") else value.real

    return {name: v if name in indexes else of(v) for name, v in operands.items()}


def is_real_array(value):
    return isinstance(value, np.ndarray) and value.dtype.kind == "f"


targets = st.builds(
    tc.WSE, st.sampled_from(MESHES), st.sampled_from(STRATEGIES), st.sampled_from(["wse2", "wse3"])
)


@settings(max_examples=settings.default.max_examples // 4)
@given(programs | contractions | sparse_algebra, targets, st.integers(0, 2**16))
def test_every_layout_of_a_program(case, target, seed):
    source, operands = case[0], converted(*case, lambda array: array.astype(np.float32))
    with arbitrary_layouts(seed):
        kernel = tc.compile(source, target=target)
        kernel({name: np.ones_like(v) if is_real_array(v) else v for name, v in operands.items()})
        # This call finds what the first left on the mesh.
        found = checked(source, operands, target, kernel).result
    kernel = tc.compile(source)
    kinds, results = kernel.plan(operands), found if isinstance(found, tc.Results) else [found]
    for name, result in zip(kernel._request.results, results, strict=True):
        assert isinstance(result, tc.SparseTensor) == kinds._is_sparse(name)


@settings(max_examples=settings.default.max_examples // 12)
@given(programs | contractions, st.sampled_from([("i8", 1), ("i8", 201), ("i1", 5), ("u1", 1)]))
def test_integers_are_exact_or_refused(case, kind):
    source, (dtype, scale) = case[0], kind
    operands = converted(*case, lambda a: (np.nan_to_num(a).astype(int) * scale).astype(dtype))
    try:
        found = tc.compile(source, target=tc.WSE((1, 1)))(operands)
    except tc.Error as error:
        refusal = str(error)
    else:
        results = found if isinstance(found, tc.Results) else [found]
        for got, want in zip(results, reference_values(source, operands).values(), strict=True):
            if (data := np.asarray(want.data)).dtype.kind != "f":
                np.testing.assert_array_equal(dense(got).astype(float), data)
        return
    assert "could" in refusal or "does not fit" in refusal


COUNTS = tc.sparse(([0, 5, 99_999], [7, 7, 3]), [2**23, 2**23 - 1, 1], (10**5, 10**5))


@pytest.mark.parametrize(
    ("source", "operands", "right"),
    [
        ("s = A[i,j]", {"A": COUNTS}, 2**24),
        ("s = sum[i,j](A[i,j] > 1)", {"A": COUNTS}, 2),
        ("s = sum[i](x[i]) / size(i)", {"x": np.array([2**40, 2**41])}, 3 * 2**39),
        ("s = 1 / (a * b)", {"a": np.array(0), "b": np.array(-1)}, np.inf),
    ],
)
def test_integers_that_float32_gets_right(source, operands, right):
    assert tc.compile(source, target=tc.WSE((1, 1)))(operands) == right


X, V = random_sparse((9, 8, 7), 120), random_dense(7)
FACTORS = {"B": random_dense(8, 5), "C": random_dense(7, 5)}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    ("source", "operands", "is_sparse"),
    [
        (TTV, {"X": X, "v": V}, True),
        ("Y[i,r,k] = X[i,j,k] * B[j,r]", {"X": X, "B": FACTORS["B"]}, True),
        (MTTKRP, {"X": X, **FACTORS}, False),
        (GEMM, {"A": random_dense(11, 13), "B": random_dense(13, 7)}, False),
    ],
    ids=["ttv", "ttm", "mttkrp", "gemm"],
)
def test_products_take_the_predicted_cycles(source, operands, is_sparse, strategy):
    target = tc.WSE((3, 2), strategy)
    profile = checked(source, operands, target)
    assert isinstance(profile.result, tc.SparseTensor) == is_sparse
    total, *phases = profile.cycles.values()
    assert list(profile.cycles) == ["total", "copy_in", "compute", "communicate", "copy_out"]
    assert total == sum(phases)
    plan = tc.compile(source, target=target).plan(operands)
    assert plan.cycles["total"] == pytest.approx(total, rel=0.15)


@pytest.mark.parametrize(
    ("source", "target", "words"),
    [
        ("Y[k,i] = X[i,j,k] * u[j]", tc.WSE((3, 1), "fibres"), 10_000),
        ("y[j] = c * X[i,j,k] * abs(w[i] - v[k]) * v[k] / 3", tc.WSE((2, 2), "segments"), 10_000),
        ("y[i] = sum[j,k](X[i,j,k])", tc.WSE((1, 2), "segments", "wse3"), 10_000),
        (TTV, tc.WSE((2, 1), "fibres"), 60),
    ],
)
def test_entries_as_lanes(source, target, words):
    def diagonals_first(*arguments, best_layout=planning.best_layout):
        *rest, price = arguments
        return best_layout(*rest, lambda layout: price(layout) / (1 + 9 * layout.grid.in_diagonals))

    given = {"X": X, "u": random_dense(8), "w": random_dense(9), "c": 2.0}
    given["v"] = np.where(np.arange(7), V, np.inf)
    operands = {name: value for name, value in given.items() if re.search(rf"\b{name}\b", source)}
    with mock.patch.object(planning, "best_layout", diagonals_first), small_pes(words):
        plan = tc.compile(source, target=target).plan(operands)
        cycles = checked(source, operands, target).cycles
    assert "jagged diagonals" in str(plan)
    assert plan.cycles["total"] == pytest.approx(cycles["total"], rel=0.15)


NASTY = np.array([np.inf, np.nan, 2.0, -3.0])
HOLES = tc.sparse(([0, 0, 2, 3], [2, 3, 2, 0]), [1.0, -2.0, -4.0, 0.0], (5, 4))


@pytest.mark.parametrize(
    "source",
    [
        "y[i] = A[i,j] * x[j]",
        "Y[i,j] = A[i,j] * x[j] + 1",
        "y[i] = max[j](A[i,j] * x[j]); z[j] = min[i](A[i,j]); p[j] = prod[i](A[i,j] + x[j])",
        "t[i] = A[i,j] * x[j]; Y[i,j] = t[i] * x[j]",
        "Y[i,j] = 1 / -A[i,j] + x[j]^3 + x[j]^-1",
        "s = sum[i,j](A[i,j] * tanh(sum[k](A[i,k] * x[k]) + 2)); d[j] = A[0,j] * x[j]",
        "y[j] = softplus(x[j]) + sigmoid(x[j]) + log1p(x[j] / 9) + sign(x[j]) + max(x[j], 0)\n"
        "B[i,j] = A[i,j] < 0",
    ],
)
def test_absence_annihilates_what_is_not_finite(source):
    checked(source, {"A": HOLES, "x": NASTY}, tc.WSE((2, 2), "segments"))


def test_padding_of_a_dense_sum_stays_absent():
    operands = {"A": random_dense(3, 7), "c": np.array(np.inf)}
    for source in "y[i] = sum[j](exp(A[i,j])) + 1 / c", "y = sum[i,j](A[i,j] * c)":
        checked(source, operands, tc.WSE((4, 2), "reduce"))


def test_an_empty_inner_sum_is_a_present_zero():
    operands = {"A": HOLES, "E": np.ones((5, 4, 0))}
    checked("Y[i,j] = A[i,j] * where(sum[k](E[i,j,k]), 2, 0)", operands, tc.WSE((2, 1)))


def test_arithmetic_on_sums_that_can_be_absent():
    checked("s = sum[i,j](A[i,j]) - sum[i,j](A[i,j]^2)", {"A": HOLES}, tc.WSE((2, 1)))


def test_more_indices_than_a_pe_has_loops_for():
    indices = [f"i{n}" for n in range(18)]
    source = f"y = max[{','.join(indices)}]({' + '.join(f'a[{index}]' for index in indices)})"
    assert tc.compile(source, target=tc.WSE((1, 1)))(a=np.array([-1.0, 2])) == 36


def test_auto_sums_long_fibres_first():
    operands = {"X": random_sparse((2, 3, 200), 900), "B": random_dense(3, 8)}
    operands["C"] = random_dense(200, 8)
    auto, whole = (checked(MTTKRP, operands, tc.WSE((2, 2), s)) for s in ("auto", "segments"))
    assert auto.cycles["compute"] < 0.8 * whole.cycles["compute"]


def test_gathers_and_scatters():
    rows = np.array([4, 0, 4, 2, 4, 1])
    operands = {"G": random_dense(5, 3), "I": rows, "w": random_dense(6)}
    kernel = tc.compile(source := "G[I[s],r] += w[s] * G[I[s],r]", target=tc.WSE((2, 1)))
    for _ in range(2):
        np.testing.assert_allclose(kernel(operands), tc.reference(source, operands), rtol=1e-6)
        rows[0] = 3
    with pytest.raises(tc.Error, match="holds 5, which is out of range"):
        kernel(operands | {"I": rows + 1})


@pytest.mark.parametrize("entries", [0, 1, 3])
def test_more_pes_than_entries(entries):
    operands = {"X": random_sparse((4, 5, 7), entries), "v": V}
    assert checked(TTV, operands, tc.WSE((4, 3), "reduce")).result.nnz == entries


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_extents_past_sixteen_bits(strategy):
    tensor = random_sparse((10**12, 70_000, 200_000), 50)
    v = random_dense(200_000)
    result = tc.ttv(tensor, v, 2, target=tc.WSE((2, 2), strategy))
    np.testing.assert_array_equal(result.coords, tensor.coords[:2])
    np.testing.assert_allclose(result.values, tensor.values * v[tensor.coords[2]], rtol=1e-6)


@pytest.mark.parametrize(
    ("source", "operands", "right"),
    [
        ("H[I[s]] += 1", {"H": np.zeros(2), "I": np.arange(40_000) % 2}, [20_000, 20_000]),
        ("y = sum[j](x[j]) / sum[j](1)", {"x": np.full(40_000, 3.0)}, 3),
    ],
)
def test_loops_past_sixteen_bits_that_take_no_memory(source, operands, right):
    assert tc.compile(source, target=tc.WSE((1, 1)))(operands).tolist() == right


def test_no_pe_adds_more_terms_than_float32_can():
    kernel = tc.compile("s = sum[i,j](abs(a[i] - a[j]))", target=tc.WSE((1, 1)))
    assert kernel.plan(a=tc.Spec((5000,))).to_dict()["stages"][0]["rounds"] >= 5000**2 / 2**15


def test_one_fibre_and_its_vector_outgrow_a_pe():
    length = 12_000
    fibre = tc.sparse((np.zeros(length, int), np.arange(length)), 2.0, (3, length))
    x, target = random_dense(length), tc.WSE((1, 1), "fibres")
    kernel = tc.compile("y[i] = A[i,j] * x[j]", target=target)
    assert kernel.plan(A=fibre, x=x).to_dict()["stages"][0]["rounds"] > 1
    np.testing.assert_allclose(kernel(A=fibre, x=x), [2 * x.sum(), 0, 0], rtol=1e-5)


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_rounds(strategy):
    wide = {"X": X, "B": random_dense(8, 70), "C": random_dense(7, 70)}
    with small_pes(100):
        for source, operands in (MTTKRP, wide), (GEMM, {"A": wide["B"], "B": wide["C"].T}):
            target = tc.WSE((2, 1), strategy)
            plan = tc.compile(source, target=target).plan(operands)
            assert plan.bytes_per_pe <= 400
            cycles = checked(source, operands, target).cycles
            assert plan.cycles["copy_in"] == cycles["copy_in"]


@pytest.mark.parametrize("mesh", [(37, 1), (1, 43), (2, 40)])
@pytest.mark.parametrize("arch", ["wse2", "wse3"])
def test_long_sums_take_two_phases(mesh, arch):
    source, target = "s = X[i,j,k] * v[k]", tc.WSE(mesh, "reduce", arch)
    assert "two phases" in str(plan := tc.compile(source, target=target).plan(X=X, v=V))
    cycles = checked(source, {"X": X, "v": V}, target).cycles
    assert plan.cycles["total"] == pytest.approx(cycles["total"], rel=0.15)


def test_stages_share_the_routes_of_two_phases():
    source = "s = a[i] * a[i]; t = b[j] * b[j]; u = c[k] * c[k]"
    operands = {"a": random_dense(64), "b": random_dense(9), "c": random_dense(5)}
    checked(source, operands, target := tc.WSE((1, 64), "reduce"))
    plan = tc.compile(source, target=target).plan(operands)
    assert str(plan).count("two phases") == 2


def test_a_sparse_tensor_stays_on_the_mesh():
    kernel = tc.compile(TTV, target=tc.WSE((2, 2), "fibres"))
    first, again = kernel.profile(X=X, v=V), kernel.profile(X=X, v=2 * V)
    assert again.cycles["copy_in"] < first.cycles["copy_in"] / 2
    assert again.cycles["copy_in"] == kernel.plan(X=X, v=V).repeated_cycles["copy_in"]
    np.testing.assert_array_equal(again.result.values, 2 * first.result.values)


def test_another_librarys_tensor_may_change_between_calls():
    A, x = scipy.sparse.csr_array(np.array([[1.0, 0], [0, 2]])), np.array([10.0, 100])
    kernel = tc.compile("y[i] = A[i,j] * x[j]", target=tc.WSE((1, 1)))
    assert kernel(A=A, x=x).tolist() == [10, 200]
    A.data[0] = 3
    assert kernel(A=A, x=x).tolist() == [30, 200]
    A.indices[0] = 1
    assert kernel(A=A, x=x).tolist() == [300, 200]


def test_the_emitted_text_is_what_runs():
    def changed(plan, files=runner.program_files):
        texts = files(plan)
        return texts | {"pe.csl": texts["pe.csl"].replace("a0[0] * a1[0]", "a0[0] + a1[0]")}

    operands = {"a": np.float32(3), "b": np.float32(4)}
    assert tc.compile("c = a * b", target=tc.WSE())(operands) == 12
    with mock.patch.object(runner, "program_files", changed):
        assert tc.compile("c = a * b", target=tc.WSE())(operands) == 7


def test_formats_out_and_pickling():
    target, A = tc.WSE((2, 1)), random_dense(4, 3)
    kernel = pickle.loads(pickle.dumps(tc.compile(TTV, target=target, formats={"Y": "dense"})))
    out = np.empty((9, 8))
    assert kernel(X=X, v=V, out=out) is out
    np.testing.assert_allclose(out, X.to_dense() @ V, rtol=1e-6)
    gram = tc.compile("G[a,b] = A[n,a] * A[n,b]", target=target, formats={"G": "symmetric"})(A=A)
    np.testing.assert_allclose(gram.to_dense(), A.T @ A, rtol=1e-6)
    assert checked("y[a] = G[a,b]", {"G": gram}, target).result.shape == (3,)
    assert checked(TTV, {"X": X, "v": V}, target, formats={"Y": "csc"}).result.format == "csc"


def test_a_gradient():
    source = """M[i,j,k] = A[i,r] * B[j,r] * C[k,r]
        loss = sum[i,j,k](M[i,j,k] - X[i,j,k] * log(M[i,j,k]))"""
    operands = {"X": X, "A": random_dense(9, 5), **FACTORS}
    got = tc.grad(source, ["A"], target=tc.WSE((2, 2)))(operands)
    tensor, model = X.to_dense(), np.einsum("ir,jr,kr->ijk", *[operands[n] for n in "ABC"])
    assert got[0] == pytest.approx((model - tensor * np.log(model)).sum(), rel=1e-5)
    slope = np.einsum("ijk,jr,kr->ir", 1 - tensor / model, *FACTORS.values())
    np.testing.assert_allclose(got[1], slope, rtol=1e-4)


def test_ready_made_products():
    target, factors = tc.WSE((2, 2)), [random_dense(9, 5), *FACTORS.values()]
    got = tc.mttkrp(X, factors, 1, target=target)
    np.testing.assert_allclose(got, mttkrp_by_entries(X, factors, 1), rtol=1e-5)
    got = tc.ttm(X, factors[0].T, 0, target=target).to_dense()
    np.testing.assert_allclose(got, np.einsum("ijk,ir->rjk", X.to_dense(), factors[0]), rtol=1e-5)
    got = tc.einsum("jr,kr->jk", *factors[1:], target=target)
    np.testing.assert_allclose(got, factors[1] @ factors[2].T, rtol=1e-5)


@pytest.fixture
def calls():
    """Counts the calls on the mesh."""
    with mock.patch.object(
        runner.Runner, "run", autospec=True, side_effect=runner.Runner.run
    ) as run:
        yield run


def stayed(calls):
    """For each mesh that was used, whether the data stayed on it."""
    runners = {call.args[0] for call in calls.call_args_list}
    pieces = ([p for s in r._stages for c in s.inputs for p in c.pieces] for r in runners)
    return [all(p.level == -2 for p in some if p.tensor == "X") for some in pieces]


@pytest.mark.parametrize("data", [X, X.to_dense()], ids=["sparse", "dense"])
def test_cp(calls, data):
    start = [random_dense(extent, 2) for extent in X.shape]
    model = tc.cp(data, 2, init=start, max_iters=3, tol=0, target=tc.WSE((2, 1)))
    assert (calls.call_count, stayed(calls)) == (9, [True] * 3)
    tensor, factors = X.to_dense(), start
    for mode in [0, 1, 2] * 3:
        others = [factor.T @ factor for n, factor in enumerate(factors) if n != mode]
        factors[mode] = mttkrp_by_entries(X, factors, mode) @ np.linalg.inv(others[0] * others[1])
    error = tensor - np.einsum("ir,jr,kr->ijk", *factors)
    assert model.fit == pytest.approx(1 - np.linalg.norm(error) / np.linalg.norm(tensor), abs=1e-5)


@pytest.mark.parametrize(("scale", "format"), [(1, "symmetric"), (1e200, "coo")])
def test_power_method(calls, scale, format):
    vector = np.array([3.0, 0, 4]) / 5
    tensor = tc.asarray(7 * scale * np.einsum("i,j,k->ijk", vector, vector, vector), format)
    model = tc.power_method(tensor, starts=2, seed=0, target=tc.WSE((2, 1)))
    assert calls.call_count > len(stayed(calls))
    assert all(stayed(calls))
    assert model.weights == pytest.approx([7 * scale], rel=1e-5)
    np.testing.assert_allclose(model.factors[0][:, 0], vector, atol=1e-5)
