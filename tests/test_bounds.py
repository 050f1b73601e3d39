"""Communication lower bounds against their closed forms, and the model of a plan's traffic."""

import itertools
import json
import math
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import tcompiler as tc
from tcompiler.native.host import processor
from tcompiler.planner import bounds, search
from tcompiler.planner.exponents import least_exponents

MATMUL = "C[i,j] = A[i,k] * B[k,j]"
CACHE = processor().cache_bytes[1] // 8


def planned(source, options=None, **operands):
    specs = {name: tc.Spec(x) if isinstance(x, tuple) else x for name, x in operands.items()}
    return tc.compile(source, target=tc.CPU(1), **options or {}).plan(specs)


def bound_of(source, options=None, **operands):
    (found,) = planned(source, options, **operands).to_dict()["bounds"]
    return found


def exponents(bound):
    return [Fraction(entry["fraction"]) for entry in bound["exponents"]]


@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.frozensets(st.sampled_from("abcdefghi"), max_size=4), min_size=1, max_size=12))
def test_exponents_cover_every_index_with_the_least_sum(projections):
    found = least_exponents(projections)
    has = np.array([[i in p for p in projections] for i in set().union(*projections)], int)
    assert all(0 <= s <= 1 for s in found)
    assert all(sum(itertools.compress(found, row)) >= 1 for row in has)
    least = linprog(np.ones(len(found)), -has, -np.ones(len(has))).fun if has.size else 0
    assert float(sum(found)) == pytest.approx(least)


@pytest.mark.parametrize(("dtype", "cache"), [("float64", CACHE), ("float32", 2 * CACHE)])
def test_matrix_multiplication(dtype, cache):
    m, n, k = 9000, 8000, 7000
    bound = bound_of(MATMUL, A=tc.Spec((m, k), dtype), B=tc.Spec((k, n), dtype))
    assert exponents(bound) == [Fraction(1, 2)] * 3
    assert bound["cache_elements"] == cache
    assert bound["lower_bound"] == pytest.approx(2 * m * n * k / math.sqrt(cache) - 2 * cache)
    assert bound["compulsory"] == m * k + k * n + m * n
    assert 1 <= bound["modelled_traffic"] / bound["lower_bound"] < 8


@pytest.mark.parametrize(("d", "mode"), [(3, 0), (3, 2), (4, 1), (5, 4)])
def test_mttkrp(d, mode):
    n, rank = 300, 50_000
    indices = [f"i{m}" for m in range(d)]
    factors = " * ".join(f"U{m}[i{m},r]" for m in range(d) if m != mode)
    operands = {f"U{m}": (n, rank) for m in range(d) if m != mode}
    bound = bound_of(f"M[i{mode},r] = X[{','.join(indices)}] * {factors}", X=(n,) * d, **operands)
    assert exponents(bound) == [Fraction(1, d), 1 - Fraction(1, d), *[Fraction(1, d)] * (d - 1)]
    products, power = n**d * rank, 2 - 1 / d
    span = CACHE / (1 - 1 / d)
    served = ((CACHE + span) / power) ** power * (1 - 1 / d) ** (1 - 1 / d) / d
    assert bound["from_exponents"] == pytest.approx((products / served - 1) * span)
    # The usual statement takes spans of one cache and rounds its constant down.
    usual = d * products / (3**power * CACHE ** (1 - 1 / d)) - CACHE
    blocked = n**d + (d + 1) * products / CACHE ** (1 - 1 / d)
    assert usual <= bound["from_exponents"] <= blocked


def test_a_small_product_moves_each_element_once():
    bound = bound_of(MATMUL, A=(8, 16), B=(16, 8))
    assert bound["from_exponents"] == 0
    assert bound["lower_bound"] == bound["modelled_traffic"] == 2 * 8 * 16 + 8 * 8


def test_a_tensor_that_is_read_twice_is_fetched_once():
    n = 20_000
    bound = bound_of("G[i,j] = A[i,k] * A[k,j]", A=(n, n))
    assert bound["compulsory"] == 2 * n * n
    assert bound["from_exponents"] == pytest.approx(n**3 / math.sqrt(CACHE) - 2 * CACHE)


@pytest.mark.parametrize("format", ["dense", "symmetric"])
def test_a_symmetric_result_counts_only_its_unique_products(format):
    n, unique = 20_000, math.comb(20_001, 2)
    bound = bound_of("G[i,j] = A[k,i] * A[k,j]", {"formats": {"G": format}}, A=(n, n))
    assert bound["compulsory"] == n * n + (n * n if format == "dense" else unique)
    assert bound["from_exponents"] == pytest.approx(n * unique / math.sqrt(CACHE) - 2 * CACHE)
    assert bound["modelled_traffic"] >= bound["lower_bound"]


def test_a_broadcast_operand_counts_only_its_own_elements():
    A = np.broadcast_to(np.ones(500), (400, 500))
    assert bound_of(MATMUL, A=A, B=(500, 300))["compulsory"] == 500 + 500 * 300 + 400 * 300


@pytest.mark.parametrize(
    ("source", "shapes"),
    [
        (MATMUL, {"A": (3000, 2000), "B": (2000, 5000)}),
        (MATMUL, {"A": (10**6, 3), "B": (3, 5)}),
        ("C[b,i,j] = A[b,k,i] * B[j,k,b]", {"A": (9, 700, 800), "B": (600, 700, 9)}),
        ("C[i,j] += 2 * exp(A[i,k]) * B[j,k]", dict.fromkeys("ABC", (2000, 2000))),
        ("y[j] = A[i,j] * x[i]", {"A": (50, 10**6), "x": (50,)}),
        ("C[i,j] = x[i] * y[j]", {"x": (50,), "y": (10**6,)}),
        ("s = A[i,j] * B[j,i]", {"A": (30_000, 30_000), "B": (30_000, 30_000)}),
        ("y[i] = A[i,i,0,j] * x[j]", {"A": (90, 90, 2, 1000), "x": (1000,)}),
    ],
)
def test_no_plan_of_two_factors_is_modelled_below_its_bound(source, shapes):
    mapped = bound_of(source, **shapes)
    with mock.patch.object(search, "best_mapping", return_value=None):
        plain = bound_of(source, **shapes)
    assert mapped["lower_bound"] == plain["lower_bound"]
    assert min(mapped["modelled_traffic"], plain["modelled_traffic"]) >= plain["lower_bound"]


def test_a_plain_nest_fetches_again_what_outgrows_the_cache():
    rows = 200

    def passes_over_x(columns):
        with mock.patch.object(search, "lane_widths", return_value={}):
            bound = bound_of("y[i] = A[i,j] * x[j]", A=(rows, columns), x=(columns,))
        return (bound["modelled_traffic"] - rows * columns) / columns

    assert passes_over_x(CACHE // 4) == pytest.approx(1, abs=0.1)
    assert passes_over_x(CACHE * 4) == pytest.approx(rows, abs=0.1)


def test_the_slices_under_a_memory_limit_are_all_counted():
    source, shapes = "D[i,l] = A[i,j] * B[j,k] * C[k,l]", dict.fromkeys("ABC", (2000, 2000))
    plan = planned(source, {"memory_limit": 16 << 20}, **shapes).to_dict()
    assert plan["steps"][0]["kind"] == "sliced"
    assert plan["bounds"][0]["modelled_traffic"] > 4 * 2000**3 / math.sqrt(CACHE)


def test_a_factored_chain_moves_less_and_the_plan_says_why():
    chain = " * ".join(f"A{n}[i{n},i{n + 1}]" for n in range(14))
    plan = planned(f"P[i0,i14] = {chain}", **{f"A{n}": (900, 900) for n in range(14)})
    (bound,) = json.loads(json.dumps(plan.to_dict(), allow_nan=False))["bounds"]
    assert sum(exponents(bound)) == Fraction(15, 2)
    assert bound["modelled_traffic"] < bound["lower_bound"]
    assert "each innermost product is done whole, on dense tensors" in str(plan)


def test_an_astronomical_bound_stays_finite():
    assert bounds.least_traffic(5000.0, [Fraction(1, 2)] * 3, CACHE) == pytest.approx(1e300)


def test_each_dense_product_of_a_program_has_its_own():
    source = "P[i,j] = A[i,k] * A[k,j]; y[i] = S[i,j] * P[j,0]; z[i] = P[i,j] * y[j]"
    plan = planned(source, A=(500, 500), S=tc.Spec((500, 500), format="csr", nnz=900))
    found = {bound["statement"]: bound for bound in plan.to_dict()["bounds"]}
    assert "y" not in found
    alone = bound_of("P[i,j] = A[i,k] * A[k,j]", A=(500, 500))
    assert found["P"] == alone
    assert "exponents: P[i,j] 1/2, A[i,k] 1/2, A[k,j] 1/2; in all 3/2" in str(plan)


@pytest.mark.parametrize(
    ("source", "A"),
    [
        (MATMUL, tc.Spec((9, 9), format="csr", nnz=20)),
        (MATMUL, (0, 9)),
        (MATMUL, np.lib.stride_tricks.sliding_window_view(np.ones(17), 9)),
        ("C[i,j] = A[i,j] + B[i,j]", (9, 9)),
        ("C[i,j] = max[k](A[i,k] * B[k,j])", (9, 9)),
        ("y[i] = B[i,j] * exp(sum[k](A[j,k]))", (9, 9)),
        ("y[i] = B[A[i],j] * B[i,j]", np.arange(9)),
    ],
)
def test_what_is_no_dense_product_has_none(source, A):
    plan = planned(source, A=A, B=(9, 9))
    assert plan.to_dict()["bounds"] == []
    assert "bound" not in str(plan)


def test_a_call_solves_no_program():
    A = np.ones((2, 2))
    with mock.patch.object(bounds, "least_exponents", side_effect=AssertionError):
        assert tc.compile(MATMUL).profile(A=A, B=A).result.tolist() == [[2, 2], [2, 2]]
