"""Random programs, exported and loaded, against the dense reference."""

import contextlib
import random
import tempfile
from dataclasses import replace
from unittest import mock

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from strategies import (
    contractions,
    dense_contractions,
    formats,
    programs,
    sparse_algebra,
    symmetric_programs,
    write_contraction,
)
from support import arbitrary_planner, arbitrary_slices, assert_are_the_reference, eager_symmetry

import tcompiler as tc
from tcompiler.backends.cpu.export import driver, launches, processors, writing
from tcompiler.kernel import exporting, on_cpu

seeds = st.integers(0, 2**16)
# An export takes a second.
few = settings(max_examples=max(settings.default.max_examples // 75, 2))
any_program = programs | contractions | sparse_algebra | dense_contractions


def spec_of(operand, rng):
    """Most extents are left open."""
    if not getattr(operand, "shape", ()):
        return operand
    shape = [None if rng.random() < 0.9 else n for n in operand.shape]
    return tc.Spec(shape, operand.dtype, getattr(operand, "format", "dense"))


@contextlib.contextmanager
def with_every_thread(linked, vast_from):
    """Small operands would get one, and never the plan for vast extents.

    The planner's processor may have been replaced.
    """

    def threads(self):
        count = f"min({self.split.threads}, run.threads)"
        return self.code.let("threads", count, count) if self.split.threads > 1 else "1"

    (cpu,), planned = processors.chosen_cpus("native"), on_cpu.processor()
    changed = replace(planned, triple=cpu.processor.triple, features=cpu.processor.features)
    unlinked = mock.patch.object(writing, "shared_library", return_value=None)
    with (
        mock.patch.multiple(driver, _VAST_EXTENT=vast_from, _VAST_RATIO=0),
        mock.patch.object(launches.Launching, "_threads", threads),
        mock.patch.object(exporting, "chosen_cpus", return_value=[cpu._replace(processor=changed)]),
        contextlib.nullcontext() if linked else unlinked,
    ):
        yield


def assert_export_matches(source, operands, seed, is_open=False, **options):
    rng = random.Random(seed)
    target = tc.CPU(rng.choice([1, 2, 3, 7]))
    specs = {name: spec_of(o, rng) for name, o in operands.items()} if is_open else operands
    # With no target, a kernel may hold a further plan for one thread.
    planned_for = None if target.threads == 1 and not is_open and seed % 3 else target
    vast_from = rng.choice([0, 1 << 20])
    with tempfile.TemporaryDirectory() as folder, with_every_thread(seed % 2, vast_from):
        tc.compile(source, target=planned_for, **options).plan(specs).export(folder)
        loaded = tc.load(folder, target=target)
    for _ in range(2):
        results = loaded(operands)
        listed = results if isinstance(results, tc.Results) else [results]
        assert_are_the_reference(listed, source, operands, patterns=not options.get("formats"))
    return results


def planner(seed):
    chance = arbitrary_planner(seed, [64, 32, 16][seed % 5 % 3])
    return chance if seed // 2 % 3 else contextlib.nullcontext()


@few
@given(any_program, seeds)
def test_plans_for_given_operands(case, seed):
    with planner(seed):
        assert_export_matches(*case, seed)


@few
@given(any_program, seeds)
# A vector is padded to whole blocks, and the padded copy is then wanted in aligned rows.
@example(write_contraction(random.Random(4535)), 256)
def test_plans_for_any_size(case, seed):
    with planner(seed):
        assert_export_matches(*case, seed, is_open=True)


@few
@given(programs | sparse_algebra | contractions, seeds)
def test_plans_in_slices(case, seed):
    with arbitrary_slices(seed):
        assert_export_matches(*case, seed)


@few
@given(symmetric_programs, seeds, st.booleans())
def test_symmetric_plans(case, seed, is_open):
    source, operands = case
    name = source.splitlines()[-1].partition("[")[0]
    with eager_symmetry(seed), planner(seed):
        try:
            result = assert_export_matches(*case, seed, is_open, formats={name: "symmetric"})
            assert isinstance(result, tc.SymmetricTensor)
        except tc.Error as error:
            if "symmetric" not in str(error):
                raise
            assert_export_matches(source, operands, seed, is_open)


@few
@given(contractions, seeds, st.booleans(), st.data())
def test_formats_that_the_user_fixes(case, seed, is_open, data):
    source, operands = case
    ndim = np.ndim(tc.reference(source, operands))
    chosen = {"A0": data.draw(st.just("dense") | formats(operands["A0"].ndim))}
    chosen["R"] = data.draw(st.just("dense") | formats(ndim)) if ndim else "dense"
    result = assert_export_matches(source, operands, seed, is_open, formats=chosen)
    if chosen["R"] == "dense":
        assert not isinstance(result, tc.SparseTensor)
    else:
        assert result.to_format(chosen["R"]) is result
