"""What the ranks of the shared MPI job run for the tests of the ready-made operations."""

import operator
import pickle
import tracemalloc
from typing import Any, NamedTuple

import numpy as np
from on_ranks import scattered, whole

import tcompiler as tc


class Scattered(NamedTuple):
    """An argument that is to be distributed first."""

    tensor: Any
    grid: Any = None


class ByRank(NamedTuple):
    """An argument that is wrong on the last rank."""

    usual: Any
    last: Any


def placed(comm, value):
    if isinstance(value, Scattered):
        return scattered(tc.MPI(comm, grid=value.grid), value.tensor)
    if isinstance(value, ByRank):
        return value[comm.rank == comm.size - 1]
    return [placed(comm, each) for each in value] if isinstance(value, list) else value


def call(comm, name, arguments, options=None):
    """Whether the result is distributed, and all of it; or the message of a refusal."""
    options = {key: placed(comm, value) for key, value in (options or {}).items()}
    options.setdefault("target", tc.MPI(comm, threads=1))
    try:
        result = operator.attrgetter(name)(tc)(*placed(comm, arguments), **options)
    except tc.Error as error:
        return str(error)
    if isinstance(result, tc.RobustParts):
        return repr(result), [part.gather() for part in result]
    return isinstance(result, tc.DistributedTensor), whole(result)


def accumulated(comm, batches):
    totals = tc.MomentAccumulator(3, target=tc.MPI(comm, threads=1))
    for batch in placed(comm, batches):
        totals.update(batch)
    return pickle.dumps(totals)


def torch_refusal(comm):
    try:
        return tc.torch_function(tc.compile("y[i] = 2 * x[i]", target=tc.MPI(comm)))
    except tc.Error as error:
        return str(error)


def tucker_peak(comm, X, ranks):
    """The fit, and the most bytes that the second of two runs holds at once."""
    options = {"max_iters": 1, "target": tc.MPI(comm, threads=1)}
    tc.tucker(X := placed(comm, X), ranks, **options)
    tracemalloc.start()
    try:
        return np.array([tc.tucker(X, ranks, **options).fit, tracemalloc.get_traced_memory()[1]])
    finally:
        tracemalloc.stop()
