"""What the ranks of the shared MPI job run for the tests of files."""

import contextlib
import io
import logging
import tracemalloc
from unittest import mock

import numpy as np

import tcompiler as tc
from tcompiler.io import source


@contextlib.contextmanager
def small_chunks():
    """So that every rank has a share of a file of some kilobytes."""
    with (
        mock.patch.multiple(source, CHUNK_BYTES=700, _COMPRESSED_CHUNK_BYTES=300),
        mock.patch("tcompiler.io.events.heading._SAMPLE_BYTES", 400),
    ):
        yield


def outcome(read):
    """All that a reader gives, says or refuses, as plain values."""
    handler, logger = logging.StreamHandler(said := io.StringIO()), logging.getLogger("tcompiler")
    logger.addHandler(handler)
    try:
        tensor = read()
    except tc.Error as error:
        return {"refused": (type(error).__name__, str(error))}
    finally:
        logger.removeHandler(handler)
    tensor = tensor.gather() if isinstance(tensor, tc.DistributedTensor) else tensor
    found = {"kind": (type(tensor).__name__, tensor.shape, str(tensor.dtype))}
    found["said"] = sorted(said.getvalue().splitlines())
    if not isinstance(tensor, tc.SparseTensor):
        return found | {"values": np.asarray(tensor).tobytes()}
    labels = tensor.labels and {name: each.tolist() for name, each in tensor.labels.items()}
    arrays = [array.tobytes() for array in (*tensor.coords, tensor.values)]
    return found | {"format": tensor.format, "labels": labels, "values": arrays}


def read_both_ways(comm, path, options):
    target = tc.MPI(comm)
    with small_chunks():
        alone = outcome(lambda: tc.read(path, **options))
        return outcome(lambda: target.read(path, **options)), alone


def write(comm, tensor, paths, grid=None):
    target = tc.MPI(comm, grid=grid)
    spread = target.scatter(tensor if target.rank == 0 else None)
    try:
        for path in paths:
            tc.write(path, spread)
    except tc.Error as error:
        return str(error)
    return None


def peak_bytes(comm, small, large, copy):
    """Of reading, and of writing beyond the tensor itself. The small file loads all the code."""
    target = tc.MPI(comm, threads=1)
    with (
        mock.patch.multiple(source, CHUNK_BYTES=1 << 15, _COMPRESSED_CHUNK_BYTES=1 << 14),
        mock.patch("tcompiler.io.sink._FIELDS_A_BLOCK", 1 << 14),
        mock.patch("tcompiler.native.recycling.SMALLEST", 1 << 40),
    ):
        tc.write(copy, target.read(small))
        tracemalloc.start()
        try:
            tensor = target.read(large)
            held, reading = tracemalloc.get_traced_memory()
            tracemalloc.reset_peak()
            tc.write(copy, tensor)
            return reading, tracemalloc.get_traced_memory()[1] - held
        finally:
            tracemalloc.stop()


def nnz_by_rank(comm, path, options):
    return tc.MPI(comm).read(path, **options).nnz_by_rank


def read_own(comm, paths):
    return outcome(lambda: tc.MPI(comm).read(paths[comm.rank]))


def read_without_room(comm, path):
    """The last rank has no memory for its block."""
    failure = tc.errors.OutOfMemory("no room") if comm.rank == comm.size - 1 else None
    with mock.patch("tcompiler.backends.mpi.sparse.require", side_effect=failure):
        return outcome(lambda: tc.MPI(comm).read(path))
