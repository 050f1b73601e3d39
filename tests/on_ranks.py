"""What the ranks of the shared MPI job run for the tests of kernels."""

import contextlib
import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.backends.mpi import world
from tcompiler.kernel import blocks


def whole(result):
    return result.gather() if isinstance(result, tc.DistributedTensor) else result


def scattered(target, tensor, root=0):
    return target.scatter(tensor if target.rank == root else None, root)


def any_way(comm, source, operands, seed, options):
    """With some operands plain, the others scattered anyhow, and perhaps on a grid by chance."""
    rng = random.Random(seed)

    def parts(count):
        found = [1] * count
        for prime in {1: [], 2: [2], 3: [3], 4: [2, 2], 5: [5], 6: [2, 3]}[comm.size]:
            found[rng.randrange(count)] *= prime
        return found

    given, placed = {}, {}
    for name, value in operands.items():
        if id(value) not in placed:
            placed[id(value)] = value
            if getattr(value, "ndim", 0) and rng.random() < 0.7:
                target = tc.MPI(comm, grid=rng.choice([None, parts(value.ndim)]))
                placed[id(value)] = scattered(target, value, rng.randrange(comm.size))
        given[name] = placed[id(value)]
    grid = rng.choice([None, parts(rng.randint(1, 4))])
    kernel = tc.compile(source, target=tc.MPI(comm, grid=grid), **options)
    counts = []
    for _ in range(2):
        plan, profile = kernel.plan(given), kernel.profile(given)
        counts.append((plan.words, profile.words, plan.lower_bound, "estimates" in str(plan)))
    results = profile.result if isinstance(profile.result, tc.Results) else [profile.result]
    assert all(isinstance(r, tc.DistributedTensor) == (r.ndim > 0) for r in results)
    return [*map(whole, results)], counts


def calls(comm, source, operands, count=2):
    """The plan's words, the words counted and the bound, in calls on scattered operands."""
    target = tc.MPI(comm)
    given = {name: scattered(target, value) for name, value in operands.items()}
    kernel, counts = tc.compile(source, target=target), []
    for _ in range(count):
        plan, profile = kernel.plan(given), kernel.profile(given)
        counts.append((plan.words, profile.words, plan.lower_bound))
    return whole(profile.result), counts


def chained(comm, X, B):
    """A result feeds the next calls, of which the elementwise one moves nothing."""
    target = tc.MPI(comm)
    Y = tc.compile("Y[i,r] = X[i,j] * B[j,r]", target=target)(X=scattered(target, X), B=B)
    doubling = tc.compile("Z[i,r] = 2 * Y[i,r]", target=target).profile(Y=Y)
    out = np.empty((B.shape[1],) * 2)
    gram = tc.compile("G[r,s] = Z[i,r] * Z[i,s]", target=target)(Z=doubling.result, out=out)
    return gram is out and out, doubling.words, Y.slices, Y.local.copy()


def round_trips(comm, tensors, longest_piece):
    with mock.patch.object(world, "_LONGEST_PIECE", longest_piece):
        shared = [scattered(tc.MPI(comm), tensor, comm.size - 1) for tensor in tensors]
        return [(tensor.gather(), tensor.format, tensor.nnz_by_rank) for tensor in shared]


def gradient(comm, source, operands, wrt):
    target = tc.MPI(comm)
    given = {name: scattered(target, value) for name, value in operands.items()}
    return [*map(whole, tc.grad(source, wrt, target=target)(given))]


def peak_bytes(comm, source, operands):
    """Of the shares that a rank holds, and all that a call takes beside them."""
    target = tc.MPI(comm)
    kernel = tc.compile(source, target=target)
    given = {name: scattered(target, value) for name, value in operands.items()}
    kernel(given)
    tracemalloc.start()
    kernel(given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    held = sum(tensor.local.nbytes for tensor in given.values())
    return held + peak, kernel.plan(given).bytes_per_rank


def refusal(comm, case):
    """The error that this rank meets when the last does wrong; and then a call that succeeds."""
    target, odd = tc.MPI(comm), comm.rank == comm.size - 1
    x, rows = np.arange(12.0), np.arange(12)
    double = tc.compile("y[i] = 2 * x[i]", target=target)
    rows[-1] = 12
    crash = mock.patch.object(blocks.BlockKernel, "__call__", side_effect=ZeroDivisionError("odd"))

    def crashes():
        with crash if odd else contextlib.nullcontext():
            tc.compile("s = sum[i](x[i])", target=target)(x=target.scatter(x))

    cases = {
        "range": lambda: tc.compile("y[i] = x[I[i]]", target=target)(x=x, I=rows),
        "name": lambda: double(z=x) if odd else double(x=x),
        "shape": lambda: double(x=x[odd:]),
        "program": lambda: (tc.compile("y[i] = x[i]", target=target) if odd else double)(x=x),
        "root": lambda: target.scatter(None, comm.size - 1),
        "crash": crashes,
        "cpu": lambda: tc.evaluate("y[i] = 2 * x[i]", x=target.scatter(x)),
        "array": lambda: np.asarray(target.scatter(x)),
    }
    with pytest.raises(Exception) as caught:  # noqa: PT011
        cases[case]()
    np.testing.assert_array_equal(double(x=x).gather(), 2 * x)
    return caught.value


def threads(comm):
    return tc.MPI(comm).threads, tc.MPI(comm, threads=3).threads


def script(comm, code, folder):
    with contextlib.chdir(folder):
        exec(code, {})
