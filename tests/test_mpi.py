"""Kernels on the ranks of a real MPI job."""

import re
import shutil
import subprocess
import sys

import hypothesis
import numpy as np
import on_ranks
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi_job import MOST_RANKS, mpiexec
from strategies import contractions, formats, programs, sparse_algebra, symmetric_programs
from support import MTTKRP, assert_are_the_reference, dense, random_dense, random_sparse
from test_docs import PAGES, ROOT
from test_mpi_plans import MATMUL, fewest_words

import tcompiler as tc
from tcompiler.kernel.oracle import reference_values
from tcompiler.native.host import usable_cores


def assert_right_anyhow(ranks, count, source, operands, seed, **options):
    for results, counts in ranks(count, on_ranks.any_way, source, operands, seed, options):
        assert_are_the_reference(results, source, operands, patterns=not options)
        for planned, counted, bound, estimated in counts:
            assert counted >= bound
            assert counted == planned or estimated
    return results


@pytest.mark.parametrize("count", [1, 2, 3, 4, 6])
def test_programs(ranks, count):
    @settings(max_examples=settings.default.max_examples // 30)
    @given(programs | contractions | sparse_algebra | symmetric_programs, st.data())
    def check(case, data):
        name, result = [*reference_values(*case).items()][-1]
        options = {}
        if np.ndim(result.data) and data.draw(st.booleans()):
            options["formats"] = {name: data.draw(formats(np.ndim(result.data)))}
        assert_right_anyhow(ranks, count, *case, data.draw(st.integers(0, 999)), **options)

    # Each count gets programs of its own.
    (hypothesis.seed(count)(check) if settings.default.derandomize else check)()


@pytest.mark.parametrize(
    ("source", "formats"),
    [
        # Absence passes from one stage to the next, and annihilates NaN there.
        ("t[i] = X[i,j] * v[j]; y[i] = t[i] * bad[i] + t[i]", {}),
        ("s = X[0,j] * v[j]; y[i] = s * bad[i] + s", {}),
        ("y[j] = max[i](-X[i,j]) + min[i](A[i,j])", {}),
        ("y[i] = A[i,j] * v[j] + v[i] / sqrt(sum[j](v[j]^2)) + A[i,i] * size(i)", {}),
        ("A[I[s],j] += X[s,j]", {}),
        ("C[i,l] = X[i,j] * X[j,k] * A[k,l]", {"A": "csr", "C": "csc"}),
        ("K[a,b,c] = A[n,a] * A[n,b] * A[n,c] / size(n)", {"K": "symmetric"}),
    ],
)
def test_what_stages_must_carry(ranks, source, formats):
    operands = {
        "X": tc.sparse(([1, 1, 3, 4], [0, 4, 2, 2]), [1.0, 2, 3, 4], (5, 5)),
        "A": random_dense(5, 5),
        "v": random_dense(5),
        "bad": np.array([np.nan, 1, np.inf, 2, 3]),
        "I": np.array([4, 0, 0, 2, 0]),
    }
    operands = {name: value for name, value in operands.items() if f"{name}[" in source}
    (result,) = assert_right_anyhow(ranks, 3, source, operands, 1, formats=formats)
    assert getattr(result, "format", None) == formats.get(source[0])


@pytest.mark.parametrize(
    ("count", "source", "shapes"),
    [
        (6, MTTKRP, {"X": (12, 12, 12), "B": (12, 2), "C": (12, 2)}),
        (4, MTTKRP, {"X": (4, 4, 4), "B": (4, 96), "C": (4, 96)}),
        (5, MATMUL, {"A": (10, 10), "B": (10, 10)}),
    ],
)
def test_counted_words_are_the_planned_ones_and_near_the_fewest(ranks, count, source, shapes):
    operands = {name: random_dense(*shape) for name, shape in shapes.items()}
    result, (first, then) = ranks(count, on_ranks.calls, source, operands)[0]
    np.testing.assert_allclose(result, tc.reference(source, operands))
    assert first[0] == first[1] >= first[2]
    assert then[2] <= then[0] == then[1] <= 1.1 * fewest_words(source, shapes, count)


def test_only_the_rows_that_a_block_touches_are_sent(ranks):
    operands = {"X": random_sparse((3000,) * 3, 60), "B": random_dense(3000, 2)}
    operands["C"] = operands["B"] + 1
    result, counts = ranks(4, on_ranks.calls, MTTKRP, operands, 1)[0]
    np.testing.assert_allclose(result, tc.evaluate(MTTKRP, operands))
    assert 0 < counts[0][0] == counts[0][1] <= 60 * 3 * 2


@pytest.mark.parametrize(
    ("source", "formats"),
    [
        ("y[n] = X[n,a] * S[a,b] * v[b]", {}),
        ("K[a,b] = X[n,a] * X[n,b]", {"K": "symmetric"}),
        ("y[a] = max[n](A[n,a])", {"y": "coo"}),
    ],
)
def test_what_has_no_rows_to_pick_or_parts_to_add(ranks, source, formats):
    operands = {
        "X": tc.sparse(([0, 20, 39], [5, 4, 5]), [1.0, 2, 3], (40, 6)),
        "S": tc.asarray(np.add.outer(np.arange(6.0), np.arange(6.0)), "symmetric"),
        "A": random_dense(6000, 2),
        "v": random_dense(6),
    }
    operands = {name: value for name, value in operands.items() if f"{name}[" in source}
    result, counts = ranks(2, on_ranks.calls, source, operands, 1, formats)[0]
    np.testing.assert_allclose(dense(result), tc.reference(source, operands))
    assert counts[0][0] == counts[0][1]


def test_picking_rows_changes_no_bit_and_the_words_of_out_are_planned(ranks):
    X = random_sparse((10, 60), 200)
    X = tc.sparse(X.coords, X.values, (60, 60))
    outs, counts = ranks(3, on_ranks.repeated, X, v := random_dense(60))[0]
    np.testing.assert_allclose(outs[0], 2 * X.to_dense() @ v)
    assert (outs == outs[0]).all()
    assert counts[-1][0] == counts[-1][1] != counts[0][0] == counts[0][1]


def test_results_stay_distributed_and_feed_the_next_call(ranks):
    X, B = random_dense(9, 40), random_dense(40, 2)
    held = np.zeros((9, 2))
    for gram, words, slices, block in ranks(3, on_ranks.chained, X, B):
        np.testing.assert_allclose(gram, 4 * (X @ B).T @ (X @ B))
        held[slices] += block
        assert (words, block.size) == (0, 6)
    np.testing.assert_allclose(held, X @ B)


def test_every_kind_of_tensor_comes_back_whole_in_messages_cut_into_pieces(ranks):
    labels = {"row": list("abcdefg"), "column": range(9)}
    tensors = [
        random_dense(7, 1, 5, dtype="complex64").T,
        np.zeros((0, 3), bool),
        random_sparse((7, 9), 30, dtype="int8", format="bsr(2,2)").with_labels(labels),
        tc.asarray(np.ones((3, 3)) + np.eye(3), "symmetric"),
    ]
    for found in ranks(5, on_ranks.round_trips, [*tensors, random_sparse((2**62,) * 3, 50)], 7):
        for tensor, (got, _, _) in zip(tensors, found, strict=False):
            assert (type(got), got.dtype) == (type(tensor), tensor.dtype)
            np.testing.assert_array_equal(dense(got), dense(tensor))
        assert [format for _, format, _ in found] == ["dense"] * 2 + [
            "bsr(2,2)",
            "symmetric",
            "coo",
        ]
        assert found[2][0].labels["row"].tolist() == labels["row"]
        np.testing.assert_array_equal(found[4][0].coords, random_sparse((2**62,) * 3, 50).coords)
        assert found[4][2] == (10,) * 5


def test_gradients(ranks):
    source = "M[i,j] = A[i,r] * B[j,r]; loss = sum[i,j](M[i,j] - X[i,j] * log(M[i,j]))"
    operands = {"X": random_sparse((9, 8), 20), "A": random_dense(9, 2), "B": random_dense(8, 2)}
    expected = tc.reference(tc.grad(source, ["A"]).source, operands)
    for got, want in zip(
        ranks(2, on_ranks.gradient, source, operands, ["A"])[1], expected, strict=True
    ):
        np.testing.assert_allclose(got, want)


def test_memory_for_each_rank_falls_with_their_number(ranks):
    source, operands = "y[i] = A[i,j] * x[j]", {"A": random_dense(900, 900), "x": random_dense(900)}
    for count in (1, 2, 4):
        taken, planned = max(ranks(count, on_ranks.peak_bytes, source, operands))
        assert taken < 1.1 * operands["A"].nbytes / count
        assert planned == pytest.approx(taken, rel=0.1)


@pytest.mark.parametrize(
    ("case", "kind", "message"),
    [
        ("range", tc.Error, "holds 12, which is out of range"),
        ("name", tc.Error, "unknown operand z"),
        ("plan name", tc.Error, "unknown operand z"),
        ("plan shape", tc.Error, "and extent 11 in x[j]"),
        ("shape", tc.Error, "have not made the same call"),
        ("program", tc.Error, "have not made the same call"),
        ("root", tc.Error, "rank 2 is to pass the whole tensor"),
        ("crash", ZeroDivisionError, "odd"),
        ("cpu", tc.Error, "operand x is distributed"),
        ("array", tc.Error, "call gather()"),
        ("operator", tc.Error, "no operators; call gather()"),
        ("values", tc.Error, "operand x differs between ranks 0 and 2"),
        ("number", tc.Error, "operand a differs between ranks 0 and 1"),
        ("pattern", tc.Error, "have not made the same call"),
        ("samples", tc.Error, "X differs among the ranks"),
        ("tensor", tc.Error, "have not made the same call"),
        ("gather", tc.Error, "have not made the same call"),
        ("grid", tc.Error, "have not made the same call"),
        ("modes", tc.Error, "each of X's 2 modes"),
        ("reworded", KeyError, "lost"),
        ("two", MemoryError, "Unable to allocate"),
        ("reference", tc.Error, "operand x is distributed"),
    ],
)
def test_a_failure_on_one_rank_is_raised_on_all(ranks, case, kind, message):
    errors = ranks(3, on_ranks.refusal, case)
    assert all(issubclass(found, kind) and message in text for found, text in errors)


def test_a_call_that_failed_on_one_rank_can_be_made_again(ranks):
    X = random_dense(4, 4)
    np.testing.assert_allclose(ranks(4, on_ranks.retried, X)[0], np.stack([X, X], axis=2))


_LEAVING = """
import pathlib, tcompiler as tc
from mpi4py import MPI

comm = MPI.COMM_WORLD.Dup()
target, other, said = tc.MPI(), tc.MPI(comm), []
if target.rank == 0:
    raise ZeroDivisionError
comm.Free()
for each in (target, target, other):
    try:
        each.scatter(None)
    except tc.Error as error:
        said.append(str(error))
late = tc.MPI(MPI.COMM_SELF.Dup())
MPI.Finalize()
try:
    late.scatter([1])
except tc.Error as error:
    pathlib.Path("said").write_text("|".join([*said, str(error)]))
"""


def test_a_rank_whose_program_ends_leaves_none_waiting(tmp_path):
    job = subprocess.run(
        [*mpiexec(2), sys.executable, "-c", _LEAVING],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert job.returncode
    assert "ZeroDivisionError" in job.stderr
    said = (tmp_path / "said").read_text()
    assert re.fullmatch(r"(rank 0 has ended[^|]*\|){2}[^|]*freed\|MPI has been finalized", said)


@pytest.mark.parametrize("count", [1, 2, 6])
def test_ranks_share_the_cores(ranks, count):
    assert ranks(count, on_ranks.threads) == [(max(usable_cores() // count, 1), 3)] * count


def test_the_examples_of_the_manual(ranks, tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    blocks = re.findall(r"```python ranks\n(.*?)```", text, re.DOTALL)
    assert blocks
    for block in blocks:
        ranks(MOST_RANKS, on_ranks.script, block, tmp_path)
