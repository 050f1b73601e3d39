"""Plans for a cluster, made in one process."""

import json
import math
import re

import numpy as np
import pytest
from support import MTTKRP, run_python

import tcompiler as tc

MATMUL = "C[i,j] = A[i,k] * B[k,j]"


def fewest_words(source, shapes, ranks):
    """Over all grids: a block that q ranks share costs each of them 1 - 1/q of it."""
    tensors = dict(re.findall(r"(\w)\[([\w,]+)\]", source))
    extents = {i: n for t in shapes for i, n in zip(tensors[t].split(","), shapes[t], strict=True)}

    def grids(indices, left):
        if len(indices) == 1:
            yield {indices[0]: left}
        for parts in (p for p in range(1, left + 1) if indices[1:] and left % p == 0):
            yield from ({indices[0]: parts} | rest for rest in grids(indices[1:], left // parts))

    def words(grid, indices):
        block = math.prod(extents[i] / grid[i] for i in indices)
        return block * (1 - math.prod(grid[i] for i in indices) / ranks)

    return min(
        sum(words(grid, indices.split(",")) for indices in tensors.values())
        for grid in grids([*extents], ranks)
        if all(grid[index] <= extents[index] for index in grid)
    )


def planned(source, shapes, processes, **options):
    kernel = tc.compile(source, target=tc.MPI(processes=processes, **options))
    return kernel.plan({name: tc.Spec(shape) for name, shape in shapes.items()})


def mttkrp_shapes(extent, rank):
    return {"X": (extent,) * 3, "B": (extent, rank), "C": (extent, rank)}


@pytest.mark.parametrize("processes", [7, 60, 65536])
@pytest.mark.parametrize(
    ("source", "shapes"),
    [
        (MTTKRP, mttkrp_shapes(1000, 30)),
        (MTTKRP, mttkrp_shapes(256, 4096)),
        (MATMUL, {"A": (100_000, 5000), "B": (5000, 64)}),
    ],
)
def test_words_lie_between_the_bound_and_the_best_grid(source, shapes, processes):
    plan = planned(source, shapes, processes)
    assert plan.lower_bound <= plan.words <= 1.1 * fewest_words(source, shapes, processes)
    assert math.prod(plan.grid.values()) == processes


def test_a_large_rank_is_cut_too_and_attains_the_bound():
    plan = planned(MTTKRP, mttkrp_shapes(256, 4096), 4096)
    touched = 5 / 3 * (256**3 / ((2 / 3) ** (2 / 3) / 3)) ** (3 / 5)
    assert plan.grid == dict.fromkeys("ijkr", 8)
    assert plan.lower_bound == pytest.approx(touched - (256**3 + 3 * 256 * 4096) / 4096, abs=1)
    assert plan.lower_bound <= plan.words == 77056
    assert all(word in str(plan) for word in ("All-gather X", "Reduce-scatter M", "done whole"))
    assert json.loads(json.dumps(plan.to_dict()))["words"] == plan.words


def test_a_grid_overrules_the_planner():
    shapes = mttkrp_shapes(64, 8)
    assert planned(MTTKRP, shapes, 6, grid={"r": 2, "k": 3}).grid == {
        "i": 1,
        "j": 1,
        "k": 3,
        "r": 2,
    }
    assert planned(MTTKRP, shapes, 6, grid=(1, 6, 1)).grid["j"] == 6


@pytest.mark.parametrize(
    "source",
    [
        "s = sqrt(sum[i,j](A[i,j]^2)) + max[i,j](A[i,j]) + A[i,i]",
        "y[i] = A[i,j] * A[j,k] * x[k] + x[i]",
        "C[i,l] = A[i,j] * A[j,k] * A[k,l] / sum[m](x[m])",
    ],
)
def test_no_rank_needs_a_whole_matrix_or_repeats_much_work(source):
    shapes = {
        n: s for n, s in {"A": (8192, 8192), "x": (8192,)}.items() if re.search(rf"\b{n}\[", source)
    }
    alone, shared = (planned(source, shapes, processes) for processes in (1, 512))
    assert shared.bytes_per_rank < 8192**2 * 8 / 8
    assert shared.flops < 1.5 * alone.flops


def test_planning_needs_no_mpi():
    code = """
import sys; sys.modules["mpi4py"] = None
import tcompiler as tc
kernel = tc.compile("s = x[i] * x[i]", target=tc.MPI(processes=9))
print(kernel.plan(x=tc.Spec((99,))).words)
try: tc.MPI()
except tc.Error as error: print(error)
"""
    words, refusal = run_python(code).splitlines()
    assert words == "8"
    assert "tcompiler[mpich]" in refusal


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processes": 0}, "processes must be from 1"),
        ({"processes": 2.0}, "processes is an integer"),
        ({"processes": 4, "comm": object()}, "not both"),
        ({"processes": 4, "grid": (3, 2)}, "has 6 places, and the target has 4 ranks"),
        ({"processes": 4, "grid": "2x2"}, "grid is parts by index"),
        ({"processes": 4, "grid": {"q": 4}}, "grid names q"),
        ({"processes": 4}, "only plans"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(tc.Error, match=message):
        tc.compile("y[i] = x[i]", target=tc.MPI(**options))(x=np.ones(3))
