"""Statements that share one pass, and results that are computed over their operands."""

import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import shared_rows, write_shared_rows
from support import arbitrary_planner, random_dense

import tcompiler as tc

GRADIENT = """
    m[s] = A[I[s],r] * B[J[s],r]
    y[s] = 1 - x[s] / m[s]
    loss = sum[s](m[s] - x[s] * log(m[s]))
    G[I[s],r] += y[s] * B[J[s],r]
    H[J[s],r] += y[s] * A[I[s],r]
"""
MOMENTUM = "V1[e] = 0.9 * V[e] + G[e]; A1[e] = A[e] - rate * V1[e]"


def samples(count):
    rng = np.random.default_rng(0)
    rows = {name: rng.integers(extent, size=count) for name, extent in (("I", 30), ("J", 20))}
    factors = {"A": random_dense(30, 8), "B": random_dense(20, 8), "x": random_dense(count)}
    return rows | factors | {"G": np.ones((30, 8)), "H": np.ones((20, 8))}


def passes(plan):
    return [step for step in plan.to_dict()["steps"] if step["kind"] == "fused"]


def values_of(source, operands, names):
    """Each named statement by the reference, whether or not a later one reads it."""
    expected = {}
    for count, line in enumerate(lines := source.splitlines(), start=1):
        if (name := line.partition("[")[0]) in names:
            text = "\n".join(lines[:count])
            found = tc.reference(text, {n: v for n, v in operands.items() if f"{n}[" in text})
            expected[name] = found[name] if isinstance(found, tc.Results) else found
    return expected


@settings(max_examples=settings.default.max_examples // 5)
@given(shared_rows, st.sampled_from([1, 2, 3]), st.integers(0, 2**16))
def test_any_statements_along_one_index_with_results_over_any_operands(case, threads, seed):
    (source, operands, outputs), rng = case, random.Random(seed)
    expected = values_of(source, operands, outputs)
    free, over = [name for name, array in operands.items() if array.flags.owndata], {}
    for name, want in expected.items():
        fitting = [n for n in free if operands[n].shape == want.shape and n[0] == "A"]
        if fitting := [n for n in fitting if operands[n].dtype == want.dtype]:
            over[name] = name if name in fitting else rng.choice(fitting)
            free.remove(over[name])
    with arbitrary_planner(seed, 32):
        kernel = tc.compile(source, outputs=outputs, target=tc.CPU(threads))
        # Step by step, recorded, and by the shortcut.
        for call in (lambda *args, **named: kernel.profile(*args, **named).result, kernel, kernel):
            given = operands | {name: operands[name].copy("K") for name in over.values()}
            results = call(given, out={name: given[operand] for name, operand in over.items()})
            for name, want in expected.items():
                got, scale = results[name] if len(outputs) > 1 else results, np.abs(want).max()
                np.testing.assert_allclose(got, want, atol=scale * 1e-5 * (want.itemsize == 4))
                assert name not in over or got is given[over[name]]


def test_many_of_those_programs_are_fused():
    cases = (write_shared_rows(random.Random(seed)) for seed in range(20))
    with arbitrary_planner(1, 32):
        plans = [tc.compile(source, outputs=names).plan(given) for source, given, names in cases]
    assert sum(bool(passes(plan)) for plan in plans) >= 4


@pytest.mark.parametrize("threads", [1, 2])
def test_a_sampled_gradient_is_one_pass_that_stores_nothing_for_each_sample(threads):
    operands, kernel = samples(100_003), tc.compile(GRADIENT, target=tc.CPU(threads))
    (fused,) = passes(plan := kernel.plan(operands))
    assert (len(fused["steps"]), fused["unstored"], fused["threads"]) == (5, ["m", "y"], threads)
    assert plan.temporary_bytes < 20_000
    assert "in one pass" in str(plan)
    expected = tc.reference(GRADIENT, operands)
    for _ in range(3):
        for got, want in zip(kernel(operands), expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-10)


@pytest.mark.parametrize(
    "second",
    ["z[i] = y[I[i]] * x[i]", "z[i] = y[0] * x[i]", "z[i] = x[i] * y[i] / sum[j](y[j])"],
)
def test_a_statement_that_needs_all_of_another_waits_for_it(second):
    source, count = f"y[i] = A[i,r] * x[i]; {second}", 5000
    operands = {"A": random_dense(count, 4), "x": random_dense(count)}
    operands |= {"I": np.arange(count)[::-1]} if "I" in second else {}
    result = tc.compile(source, outputs=["y", "z"])(operands)
    np.testing.assert_allclose(result["z"], tc.reference(source, operands))


def test_updates_in_place_take_no_memory():
    kernel, count = tc.compile(MOMENTUM, outputs=["V1", "A1"]), 300_000
    A, V, G = np.ones(count), np.zeros(count), np.full(count, 2.0)
    scatter, rows = tc.compile("G[I[s]] += v[s]"), np.array([7, 7, 9])
    for calls in range(3):
        if calls == 1:
            tracemalloc.start()
        kernel(A=A, V=V, G=G, rate=0.5, out={"A1": A, "V1": V})
        scatter(G=G, I=rows, v=np.ones(3), out=G)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(passes(kernel.plan(A=A, V=V, G=G, rate=0.5))) == 1
    assert peak < A.nbytes / 4
    np.testing.assert_allclose([V[0], A[0], G[7], G[9]], [5.42, 1 - (2 + 3.8 + 5.42) / 2, 8, 5])


def test_a_repeated_call_looks_at_each_overlap_anew():
    kernel, count = tc.compile(MOMENTUM, outputs=["V1", "A1"]), 1000
    for first, second in [(0, 1000), (0, 1000), (1000, 0), (1, 1001), (2000, 999), (0, 1000)]:
        memory = random_dense(3 * count)
        V, A, G = memory.reshape(3, -1)
        expected = 0.9 * V + G, A - 0.5 * (0.9 * V + G)
        out = {"V1": memory[first:][:count], "A1": memory[second:][:count]}
        np.testing.assert_allclose(kernel(A=A, V=V, G=G, rate=0.5, out=out), expected)
    with pytest.raises(tc.Error, match="out for V1 and out for A1 overlap"):
        kernel(A=A, V=V, G=G, rate=0.5, out={"V1": V, "A1": memory[999:1999]})


@pytest.mark.parametrize(("dtype", "row"), [("int64", 200), ("int64", -1), ("int8", -100)])
def test_a_refused_call_leaves_every_operand_as_it_was(dtype, row):
    kernel = tc.compile("A1[e] = 2 * A[e]; G[I[s]] += A1[s]", outputs=["A1", "G"])
    A, G, rows = np.ones(3), np.zeros(200), np.array([0, 1, 2], dtype)
    for _ in range(2):
        kernel(A=A, G=G, I=rows, out={"A1": A, "G": G})
    rows[1] = row
    with pytest.raises(tc.Error, match=f"holds {row}, which is out of range"):
        kernel(A=A, G=G, I=rows, out={"A1": A, "G": G})
    assert (A.tolist(), G.sum()) == ([4, 4, 4], 18)
