"""Operands and comparisons that many tests use."""

import contextlib
import os
import random
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np

import tcompiler as tc
from tcompiler.kernel import aliases, on_cpu
from tcompiler.kernel.oracle import reference_values
from tcompiler.loops import merges
from tcompiler.native.host import processor
from tcompiler.planner import (
    blocking,
    centring,
    cost,
    intersections,
    joining,
    nest,
    packing,
    partition,
    parts,
    problem,
    program,
    results,
    routes,
    rows,
    scratch,
    search,
    slicing,
    strips,
)
from tcompiler.planner.dense import candidate as candidates
from tcompiler.planner.dense import choice

MTTKRP = "M[i,r] = X[i,j,k] * B[j,r] * C[k,r]"


def random_sparse(shape, entries, seed=0, dtype="float64", format=None):
    rng = np.random.default_rng(seed)
    coords = [rng.integers(extent, size=entries) for extent in shape]
    return tc.sparse(coords, rng.integers(1, 5, entries).astype(dtype), shape, format)


def random_dense(*shape, seed=0, dtype="float64"):
    return (0.5 + np.random.default_rng([seed, *shape]).random(shape)).astype(dtype)


def mttkrp_by_entries(X, factors, mode):
    """The definition, for tensors too large for the reference."""
    rows = X.values[:, None].astype(np.float64)
    for other, (index, factor) in enumerate(zip(X.coords, factors, strict=True)):
        rows = rows if other == mode else rows * factor[index]
    result = np.zeros((X.shape[mode], rows.shape[1]))
    np.add.at(result, X.coords[mode], rows)
    return result


def dense(result):
    return result.to_dense() if isinstance(result, tc.SparseTensor | tc.SymmetricTensor) else result


def assert_matches_reference(source, operands, **options):
    """Values, element type and, for a sparse result, the pattern. Gives the results."""
    results = tc.compile(source, **options)(operands)
    listed = results if isinstance(results, tc.Results) else [results]
    assert_are_the_reference(listed, source, operands, patterns=not options.get("formats"))
    return results


def assert_are_the_reference(results, source, operands, patterns=True):
    for got, want in zip(results, reference_values(source, operands).values(), strict=True):
        data = np.asarray(want.data)
        assert (got.shape, got.dtype) == (data.shape, data.dtype)
        if data.dtype.kind in "fc":
            single = any(
                getattr(v, "dtype", None) in ("float32", "complex64")
                for v in (*operands.values(), data)
            )
            tolerance = 2e-4 if single else 1e-10
            scale = np.abs(data[np.isfinite(data)]).max(initial=1)
            np.testing.assert_allclose(dense(got), data, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(dense(got), data)
        if isinstance(got, tc.SparseTensor) and patterns:
            stored = np.zeros(got.shape, bool)
            stored[got.coords] = True
            np.testing.assert_array_equal(stored, True if want.present is None else want.present)


@contextlib.contextmanager
def arbitrary_planner(seed, vector_bytes=64):
    """Replace the cost model by chance, since every plan that it could pick must be right."""
    rng = random.Random(seed)

    def price(draft, *, may_pack=True):
        priced = cost.price(draft, may_pack=may_pack)
        packs = {
            access.name: access.subscripts.index(index)
            for access in draft.problem.accesses
            for index in sorted(access.free & draft.choice.lanes)
            if may_pack and packing.can_pack(draft.problem, access, index) and rng.random() < 0.5
        }
        nest = replace(
            priced.draft.nest,
            split=draft.nest.split,
            prefetches_leaves=(hints := rng.random() < 0.5),
            prefetches_result=hints,
        )
        return replace(
            priced, draft=replace(draft, nest=nest), packs=packs, total=rng.random() ** 3
        )

    def mapping_price(candidate):
        """Each kind of mapping has an even chance, though there are many more tilings."""
        kind = type(candidate.product.method).__name__, len(candidate.copies)
        return (random.Random(f"{seed} {kind}").random() + rng.random() / 4) ** 3 / 50

    def shared_out(candidate):
        return candidates.shared_out(
            replace(candidate, nanoseconds=1e9, cuts=(rng.choice(candidate.cuts),))
        )

    def any_threads(setting, work, most, copy_bytes):
        return most if seed % 3 else 1, 0.0

    caches = rng.choice([(8, 32, 128), (8, 32, 128), (600, 3000, 9000)])
    machine = replace(processor(), vector_bytes=vector_bytes, vector_registers=rng.choice([4, 32]))
    with (
        mock.patch.object(search, "price", price),
        mock.patch.multiple(choice, _FEWEST_CELLS=0, _total=mapping_price, shared_out=shared_out),
        mock.patch.multiple(strips, _FEWEST_TRIPS=2, share_among_threads=any_threads),
        mock.patch.object(joining, "_FEW_CELLS", rng.choice([0, 4096])),
        mock.patch.object(problem, "_SECONDS_TO_PRICE", 0),
        mock.patch.object(partition, "_EXITS_REMEMBERED", 0),
        mock.patch.object(intersections, "_READS_TO_MAP", rng.choice([0, 0, 100])),
        mock.patch.dict(merges._SKEW, dict.fromkeys(merges._SKEW, rng.choice([0, 1, 12]))),
        mock.patch.object(results, "_MOST_CELLS", rng.choice([0, 4096, 4096])),
        mock.patch.object(scratch, "_MOST_SPARE_BYTES", rng.choice([0, 1 << 20])),
        mock.patch.multiple(blocking, _LEAST_FILL=0, _LEAST_ENTRIES=0, _MARGIN=rng.random() * 3),
        mock.patch.object(nest, "_TRIPS_TO_INTERLEAVE", rng.choice([0, 100])),
        mock.patch.object(on_cpu, "processor", return_value=replace(machine, cache_bytes=caches)),
    ):
        yield


@contextlib.contextmanager
def eager_symmetry(seed):
    """Let small tensors take the ways that only large ones would."""
    rng = random.Random(seed)
    with (
        mock.patch.object(aliases, "_FEWEST_CELLS", 0),
        # Each route is a search of its own.
        mock.patch.object(search, "_MOST_NESTS", 20),
        mock.patch.object(centring, "pays", return_value=True),
        mock.patch.object(parts, "_FEW_CELLS", rng.choice([0, 1 << 16])),
        mock.patch.multiple(
            routes,
            _FEWEST_STEPS=0,
            _MARGIN=rng.choice([1, 1e3]),
            _COPYING_MARGIN=rng.choice([0, 1e3]),
        ),
        mock.patch.object(rows, "_MOST_BYTES", rng.choice([0, 1 << 16])),
    ):
        yield


@contextlib.contextmanager
def arbitrary_slices(seed):
    """Cut every assignment that can be cut, whatever memory it needs."""
    rng = random.Random(seed)

    def fitting(problem, index, budget, plan_alone, nested):
        width = rng.randint(1, problem.extents[index] - 1)
        step, result = slicing._step(
            problem, index, width, plan_alone, rng.choice([None, None, -1])
        )
        return replace(step, cost=replace(step.cost, seconds=rng.random())), result

    def plan_within(setting, make, statements):
        return make(
            replace(setting, budget=-1, byte_price=rng.choice([0, problem.ONLY_MEMORY_COUNTS]))
        )

    with (
        mock.patch.object(slicing, "_fitting", fitting),
        mock.patch.object(program, "plan_within", plan_within),
    ):
        yield


def run_python(code, *arguments, **environment):
    """The output of a script in a process of its own."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
