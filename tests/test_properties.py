"""Random programs against the dense reference."""

import contextlib
import random

from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import (
    contractions,
    dense_contractions,
    formats,
    programs,
    sparse_algebra,
    symmetric_programs,
)
from support import arbitrary_planner, arbitrary_slices, assert_matches_reference, eager_symmetry

import tcompiler as tc

targets = st.sampled_from([1, 2, 3, 7]).map(tc.CPU)
seeds = st.integers(0, 2**16)
# Each example compiles a kernel, or several, and the whole suite has ten minutes.
one_kernel = settings(max_examples=settings.default.max_examples // 2)
several_kernels = settings(max_examples=settings.default.max_examples // 3)
vector_bytes = st.sampled_from([64, 32, 16])


@one_kernel
@given(contractions, targets)
def test_contractions(case, target):
    assert_matches_reference(*case, target=target)


@one_kernel
@given(contractions, targets, seeds, vector_bytes)
def test_every_plan_of_a_contraction(case, target, seed, vector_bytes):
    with arbitrary_planner(seed, vector_bytes):
        assert_matches_reference(*case, target=target, reproducible=seed % 2)


@settings(max_examples=settings.default.max_examples // 8)
@given(dense_contractions, targets, seeds, vector_bytes)
def test_every_mapping_of_a_dense_contraction(case, target, seed, vector_bytes):
    with arbitrary_planner(seed, vector_bytes):
        assert_matches_reference(*case, target=target)


@one_kernel
@given(programs, targets)
def test_programs(case, target):
    assert_matches_reference(*case, target=target)


@one_kernel
@given(programs, targets, seeds, vector_bytes)
def test_every_plan_of_a_program(case, target, seed, vector_bytes):
    with arbitrary_planner(seed, vector_bytes):
        assert_matches_reference(*case, target=target, reproducible=seed % 2)


@several_kernels
@given(sparse_algebra, targets, seeds, vector_bytes)
def test_every_plan_over_several_sparse_operands(case, target, seed, vector_bytes):
    with arbitrary_planner(seed, vector_bytes):
        assert_matches_reference(*case, target=target, reproducible=seed % 2)


@several_kernels
@given(programs | sparse_algebra | contractions, targets, seeds)
def test_every_slicing(case, target, seed):
    with arbitrary_slices(seed):
        assert_matches_reference(*case, target=target)


@settings(max_examples=settings.default.max_examples // 10)
@given(symmetric_programs, targets, seeds, st.sampled_from(["prices", "chance", "slices"]))
def test_symmetric_programs(case, target, seed, chooser):
    """Asking for a symmetric result is refused, or else gives the same numbers."""
    source, operands = case
    name = source.splitlines()[-1].partition("[")[0]
    asked = random.Random(seed).choice(
        [{}, {name: "symmetric"}, {source.partition("[")[0]: "symmetric"}]
    )
    planner = {"chance": arbitrary_planner, "slices": arbitrary_slices}.get(chooser)
    with eager_symmetry(seed), planner(seed) if planner else contextlib.nullcontext():
        try:
            tc.compile(source, formats=asked).plan(operands)
        except tc.Error as error:
            if "symmetric" not in str(error):
                raise
            asked = {}
        result = assert_matches_reference(source, operands, target=target, formats=asked)
    assert isinstance(result, tc.SymmetricTensor) == (name in asked)


@one_kernel
@given(contractions, targets, st.data())
def test_formats_that_the_user_fixes(case, target, data):
    source, operands = case
    ndim = tc.reference(source, operands).ndim
    chosen = {"A0": data.draw(formats(operands["A0"].ndim))}
    chosen["R"] = data.draw(st.just("dense") | formats(ndim)) if ndim else "dense"
    result = assert_matches_reference(source, operands, target=target, formats=chosen)
    if chosen["R"] == "dense":
        assert not isinstance(result, tc.SparseTensor)
    else:
        assert result.to_format(chosen["R"]) is result
