"""Tensor networks: the order of contraction against opt_einsum's, and the cost of a first call."""

import itertools
import math
import random
from unittest import mock

import numpy as np
import opt_einsum
import pytest
from opt_einsum.testing import rand_equation

import tcompiler as tc
from tcompiler.planner import compiling
from tcompiler.planner.density import FULL, Densities
from tcompiler.planner.ordering import best_order


def scattered(count, chance):
    equation, _ = rand_equation(count, 3, n_out=chance.randrange(3), seed=chance.randrange(999))
    terms, result = equation.split("->")
    return [*map(list, terms.split(","))], list(result)


def lattice(count, chance):
    side = math.isqrt(count)
    terms = {site: [] for site in itertools.product(range(side), range(count // side))}
    for (x, y), (right, down) in itertools.product(terms, [(0, 1), (1, 0)]):
        if (other := (x + right, y + down)) in terms:
            for site in ((x, y), other):
                terms[site].append((x, y, right))
    return list(terms.values()), []


def trains(count, chance):
    """The inner product of two."""
    cores = itertools.product("ab", range(count // 2))
    return [[(train, n), n, (train, n + 1)] for train, n in cores], []


def ring(count, chance):
    opened = chance.sample(range(count), 3)
    terms = [[n, (n + 1) % count] + [("open", n)] * (n in opened) for n in range(count)]
    return terms, [("open", n) for n in opened]


def hyper_edges(count, chance):
    """An index is in any number of tensors, and the network may be in pieces."""
    terms = [chance.sample(range(count), chance.randint(1, 3)) for _ in range(count)]
    return terms, [terms[0][0]][: chance.randrange(2)]


KINDS = [scattered, lattice, trains, ring, hyper_edges]


def network(kind, count, extents, seed):
    chance = random.Random(seed)
    terms, result = kind(count, chance)
    labels = dict.fromkeys(itertools.chain(*terms))
    names = {label: opt_einsum.get_symbol(n) for n, label in enumerate(labels)}
    *terms, result = ("".join(names[label] for label in term) for term in (*terms, result))
    return terms, result, {name: chance.choice(extents) for name in names.values()}


def their_count(terms, result, extents, path="auto"):
    shapes = [tuple(extents[index] for index in term) for term in terms]
    equation = f"{','.join(terms)}->{result}"
    return int(opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=path)[1].opt_cost)


def as_path(tree, count):
    held, path = [1 << n for n in range(count)], []
    for node in tree.nodes():
        if len(node.children) == 2:
            path.append(tuple(held.index(child.members) for child in node.children))
            held = [members for members in held if not members & node.members] + [node.members]
    return path


def planned(terms, result, extents):
    names = {index: f"i{n}" for n, index in enumerate(extents)}
    target, *subscripts = (",".join(map(names.get, term)) for term in (result, *terms))
    product = " * ".join(f"A{n}[{indices}]" for n, indices in enumerate(subscripts))
    specs = {f"A{n}": tc.Spec(tuple(map(extents.get, term))) for n, term in enumerate(terms)}
    source = f"R[{target}] = {product}" if result else f"R = {product}"
    return tc.compile(source, target=tc.CPU(1)).plan(specs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("extents", [[2], [1, 2, 3], range(2, 10), [2, 3, 30, 1000]], ids=str)
def test_no_order_is_worse_than_opt_einsums(kind, extents):
    for count in (4, 5, 6, 8, 9, 12, 16, 100 if max(extents) < 4 else 24):
        terms, result, sizes = network(kind, count, extents, seed=count)
        operands = [(frozenset(term), FULL) for term in terms]
        tree = best_order(operands, frozenset(result), Densities({}, sizes))
        assert tree.flops <= their_count(terms, result, sizes) * (1 + 1e-12)
        if min(extents) > 1 and all(len(node.children) != 1 for node in tree.nodes()):
            same = their_count(terms, result, sizes, as_path(tree, len(terms)))
            assert tree.flops == pytest.approx(same, rel=1e-12)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("extents", [[8, 16, 40], [2, 3, 30, 200]], ids=str)
def test_a_plan_adds_only_partial_sums_and_the_fusing_of_small_steps(kind, extents):
    for count in (4, 8):
        case = network(kind, count, extents, seed=count)
        assert planned(*case).flops <= 1.25 * their_count(*case) + 100_000


def test_small_steps_of_a_large_network_have_few_loops():
    terms, result, extents = network(scattered, 30, [2], seed=1)
    steps = planned(terms, result, extents).to_dict()["steps"]
    small = [step for step in steps if step["flops"] < 10_000]
    assert len(steps) < 20
    assert len(small) > len(steps) / 2
    assert all(len(step["outer_loops"]) + len(step["inner_loops"]) <= 4 for step in small)


def test_large_steps_of_a_large_network_are_still_mapped():
    steps = planned(*network(lattice, 16, [20], seed=1)).to_dict()["steps"]
    assert "mapping" in max(steps, key=lambda step: step["flops"])


@pytest.mark.parametrize(("kind", "dtype"), [(scattered, "complex128"), (hyper_edges, "int64")])
def test_joined_loops_are_right(kind, dtype):
    terms, result, extents = network(kind, 5, [2, 3, 4], seed=3)
    chance = np.random.default_rng(0)
    shapes = [tuple(map(extents.get, term)) for term in terms]
    operands = [chance.integers(1, 9, shape[::-1]).astype(dtype).T for shape in shapes]
    equation = f"{','.join(terms)}->{result}"
    with mock.patch.multiple(compiling, _MANY_INDICES=0, _FEW_INDICES=0):
        got = tc.einsum(equation, *operands)
    np.testing.assert_array_equal(got, opt_einsum.contract(equation, *operands))
