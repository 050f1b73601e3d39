"""What the ranks of the shared MPI job run for the tests of kernels."""

import contextlib
import random
import tracemalloc
from unittest import mock

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.backends.mpi import world
from tcompiler.kernel.ranks import blocks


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


def calls(comm, source, operands, count=2, formats=None):
    """The plan's words, the words counted and the bound, in calls on scattered operands."""
    target = tc.MPI(comm)
    given = {name: scattered(target, value) for name, value in operands.items()}
    kernel, counts = tc.compile(source, target=target, formats=formats), []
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

    def two_failures():
        with world.world_of(comm).together("call"):
            if comm.rank:
                raise KeyError("later") if odd else np.empty(1 << 55)

    def reworded():
        with world.world_of(comm).together("call"):
            if odd:
                raise KeyError("lost")
            try:
                double(x=x)
            except KeyError as error:
                raise KeyError(f"{error}, in other words") from None

    def other_tensor():
        return [target.scatter(x), target.scatter(-x)][odd]

    ones = tc.sparse(([0, 3 + odd], [1, 1]), 1.0, (5, 2))

    def plan(**operands):
        X = tc.MPI(comm, grid=(3, 1)).scatter(tc.asarray(np.eye(12), "coo"))
        product = tc.compile("y[i] = X[i,j] * x[j]", target=tc.MPI(comm, grid=(1, 3)))
        return product.plan({"X": X}, **operands)

    cases = {
        "plan shape": lambda: plan(x=x[odd:]),
        "plan name": lambda: plan(z=x) if odd else plan(x=x),
        "values": lambda: double(x=x + odd),
        "number": lambda: tc.compile("y[i] = a * x[i]", target=target)(x=x, a=comm.rank),
        "pattern": lambda: tc.compile("Y[i,j] = X[i,j]", target=target)(X=ones),
        "samples": lambda: tc.moment(ones, 2, target=target),
        "tensor": lambda: double(x=other_tensor()),
        "gather": lambda: other_tensor().gather(),
        "grid": lambda: tc.MPI(comm, grid=(1, 3) if odd else (3, 1)).scatter(np.eye(3)),
        "modes": lambda: tc.cp(np.eye(3), 1, target=tc.MPI(comm, grid=(3,))),
        "two": two_failures,
        "reworded": reworded,
        "reference": lambda: tc.reference("y[i] = x[i]", x=target.scatter(x, np.int64(1))),
        "range": lambda: tc.compile("y[i] = x[I[i]]", target=target)(x=x, I=rows),
        "name": lambda: double(z=x) if odd else double(x=x),
        "shape": lambda: double(x=x[odd:]),
        "program": lambda: (tc.compile("y[i] = x[i]", target=target) if odd else double)(x=x),
        "root": lambda: target.scatter(None, comm.size - 1),
        "crash": crashes,
        "cpu": lambda: tc.evaluate("y[i] = 2 * x[i]", x=target.scatter(x)),
        "array": lambda: np.asarray(target.scatter(x)),
        "operator": lambda: x - target.scatter(x),
    }
    with pytest.raises(Exception) as caught:  # noqa: PT011
        cases[case]()
    np.testing.assert_array_equal(double(x=x).gather(), 2 * x)
    return type(caught.value), str(caught.value)


def retried(comm, X):
    """The call that fails on the last rank has moved X, and the others have finished it."""
    spread = scattered(tc.MPI(comm, grid=(1, 4)), X)
    target = tc.MPI(comm, grid={"i": 2, "r": 2})
    kernel = tc.compile("Y[i,j,r] = X[i,j] * w[I[i],r]", target=target)
    with pytest.raises(tc.Error, match="out of range"):
        kernel(X=spread, w=np.ones((4, 2)), I=np.array([0, 1, 2, 9]))
    # Rounding that differs among the ranks is no reason to refuse.
    return kernel(X=spread, w=np.ones((4, 2)) + comm.rank * 1e-15, I=np.arange(4)).gather()


def repeated(comm, X, v):
    """Products with a sparse result, of which the later send only the rows that it touches."""
    target = tc.MPI(comm, grid=(1, comm.size))
    Y = tc.compile("Y[i,j] = 2 * X[i,j]", target=target)(X=scattered(target, X))
    kernel = tc.compile("y[i] = Y[i,j] * v[j]", target=target, reproducible=True)
    outs, counts = np.empty((5, X.shape[0])), []
    for out in outs:
        counts.append(
            (kernel.plan(Y=Y, v=v, out=out).words, kernel.profile(Y=Y, v=v, out=out).words)
        )
    return outs, counts


def threads(comm):
    return tc.MPI(comm).threads, tc.MPI(comm, threads=3).threads


def script(comm, code, folder):
    with contextlib.chdir(folder):
        exec(code, {})
