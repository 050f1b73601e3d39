"""`MPI.read` gives, says and refuses what `read` does, and `write` takes a distributed tensor."""

import bz2
import gzip
import io
import os

import files_on_ranks as job
import numpy as np
import pytest
import scipy.sparse
import sparse as pydata

import tcompiler as tc
from tcompiler.backends.mpi.sparse import entries_for
from tcompiler.planner.ranks.balance import sample_of, sample_stride, tensor_grid
from tcompiler.storage.tensor import copies_of

rng = np.random.default_rng(0)
CELLS, VALUES = rng.integers(1, 13, (900, 3)), rng.standard_normal(900).round(5)
LINES = [f"{i} {j} {k} {v}" for (i, j, k), v in zip(CELLS, VALUES, strict=True)]
EVENTS = [f"u{i},{j},{k},{v}" for (i, j, k), v in zip(CELLS, VALUES, strict=True)]
QUOTED = [f'"u\n{i}\n,""x",{j},{k},{v}' for (i, j, k), v in zip(CELLS, VALUES, strict=True)]
LOWER = [f"{i} {j} {i - j}" for i in range(1, 41) for j in range(1, i)]
NUMBERS = [*map(str, VALUES)]
DENSE = rng.standard_normal((7, 5, 11))
MATRIX = scipy.sparse.random(40, 30, 0.3, random_state=0)
X = tc.sparse((CELLS - 1).T, VALUES, (12, 13, 14))
LABELS = {
    name: [f"{name}{n}" for n in range(size)] for name, size in zip("abc", X.shape, strict=True)
}
SYMMETRIC = tc.asarray(np.add.outer(*[np.arange(20.0)] * 2), format="symmetric")
TABLE = {"columns": ["a", "b", "c"], "value": "v"}


def text(*lines, end="\n"):
    return (end.join(lines) + end).encode()


def changed(lines, **changes):
    return [changes.get(f"at{n}", line) for n, line in enumerate(lines)]


def saved(save, *arguments, **keywords):
    save(file := io.BytesIO(), *arguments, **keywords)
    return file.getvalue()


def market(banner, *lines):
    return text(f"%%MatrixMarket matrix {banner}", *lines)


def scipy_file(format):
    return saved(scipy.sparse.save_npz, MATRIX.asformat(format))


GOOD = {
    "bare.tns": (text(*LINES), {}),
    "crlf.tns": (b"\xef\xbb\xbf" + text("# note", *LINES, end="\r\n")[:-2], {"format": "csf"}),
    "cr.tns": (text(*LINES, end="\r"), {"shape": (20, 20, 20), "index_base": 0}),
    "utf16.tns": (text(*LINES).decode().encode("utf-16"), {"format": "dense"}),
    "packed.tns.gz": (gzip.compress(text(*LINES)), {"labels": LABELS}),
    "packed.tns.bz2": (bz2.compress(text(*LINES)), {}),
    "late-zero.tns": (text("sptensor", "3", "13 13 13", "901", *LINES, "0 1 1 1"), {}),
    "short.tns": (text("2 1 3.5"), {}),
    "none.tns": (text("sptensor", "2", "3 4", "0"), {}),
    "dense.tns": (text("tensor", "3", "9 10 10", *NUMBERS), {}),
    "extra.tns": (text("tensor", "2", "9 30", *NUMBERS), {"ignore_extra": True, "format": "csr"}),
    "matrix.tns": (text("matrix", "2", "900 4", *LINES), {}),
    "scalar.tns": (text("tensor", "0", "2.5"), {}),
    "ktensor.tns": (
        text(
            "ktensor",
            "2",
            "900 1",
            "1",
            "2",
            "matrix",
            "2",
            "900 1",
            *NUMBERS,
            "matrix",
            "2",
            "1 1",
            "4",
        ),
        {},
    ),
    "skew.mtx": (market("coordinate integer skew-symmetric", "40 40 780", *LOWER), {}),
    "array.mtx": (market("array real general", "30 30", *NUMBERS), {}),
    "triangle.mtx": (market("array real symmetric", "40 40", *NUMBERS[:820]), {}),
    "skew-array.mtx": (market("array real skew-symmetric", "40 40", *NUMBERS[:780]), {}),
    "c.npy": (saved(np.save, DENSE), {}),
    "f.npy": (saved(np.save, np.asfortranarray(DENSE).astype(">f4")), {}),
    "packed.npy.gz": (gzip.compress(saved(np.save, DENSE)), {}),
    "pair.npy": (saved(np.save, np.array([True, False])), {}),
    "empty.npy": (saved(np.save, np.zeros((0, 3))), {}),
    "square.npy": (saved(np.save, SYMMETRIC.to_dense()), {"format": "symmetric"}),
    "two.npz": (saved(np.savez_compressed, a=DENSE.T, b=VALUES), {"variable": "a"}),
    **{f"{format}.npz": (scipy_file(format), {}) for format in ("coo", "csr", "csc", "dia")},
    "bsr.npz": (saved(scipy.sparse.save_npz, MATRIX.tobsr((2, 3))), {}),
    "repeats.npz": (
        saved(np.savez, coords=CELLS.T, data=np.ones(900), shape=[13] * 3, fill_value=0),
        {},
    ),
    "gcxs.npz": (saved(pydata.save_npz, pydata.GCXS.from_numpy(X.to_dense())), {}),
    "ours.npz": (X.with_labels(LABELS).to_format("csf(2,0,1)"), {}),
    "symmetric.npz": (SYMMETRIC, {}),
    "expanded.npz": (SYMMETRIC, {"format": "dense"}),
    "sparse.mat": (X, {}),
    "events.csv": (text("a,b,c,v", *EVENTS), TABLE),
    "guessed.csv.gz": (gzip.compress(text("a,b,c,value", *EVENTS)), {}),
    "quoted.csv": (text("a,b,c,v", *QUOTED), TABLE),
    "shared.csv": (
        text("a,b,c,v", *EVENTS, "u1,NA,7,1", "x,1,,1"),
        TABLE | {"missing": "drop", "same_labels": ["b", "c"]},
    ),
    "known.csv": (
        text("a,b,c,v", *EVENTS, "x,99,1,1"),
        TABLE | {"missing": "drop", "labels": {"a": ["u2", "u1"]}},
    ),
    "places.csv": (text("i|j|k|value", *(line.replace(" ", "|") for line in LINES)), {}),
}
BAD = {
    "word.tns": (text(*changed(LINES, at500="1 x 1 1", at880="1 1")), {}),
    "crlf.tns": (text(*changed(LINES, at700="1 1 0 1"), end="\r\n"), {}),
    "word.tns.gz": (gzip.compress(text(*changed(LINES, at800="1 x 1 1"))), {}),
    "cut.tns.gz": (gzip.compress(text(*LINES))[:-900], {}),
    "count.tns": (text("3 901", "12 12 12", *LINES)[:-1], {}),
    "bases.tns": (text("sptensor", "3", "12 12 12", "901", *LINES, "0 1 1 1"), {}),
    "few.tns": (text("tensor", "1", "901", *NUMBERS), {}),
    "both.mtx": (market("coordinate real symmetric", "40 40 781", *LOWER, "1 2 1"), {}),
    "overflow.mtx": (
        market("coordinate integer general", "40 40 782", f"1 1 {2**62}", *LOWER, f"1 1 {2**62}"),
        {},
    ),
    "cut.npy": (saved(np.save, DENSE)[:-1], {}),
    "long.npy": (saved(np.save, DENSE) + b"0", {}),
    "shape.npy": (saved(np.save, DENSE), {"shape": (2, 2)}),
    "outside.npz": (
        saved(np.savez, coords=[[*range(9)]], data=[1] * 9, shape=[8], fill_value=0),
        {},
    ),
    "cut.mat": (b"MATLAB 5.0" + bytes(200), {}),
    "ragged.csv": (text("a,b,c,v", *changed(QUOTED, at600="u1,2")), TABLE),
    "open.csv": (text("a,b,c,v", *changed(EVENTS, at300='"u1,2,3,4')), TABLE),
    "gap.csv": (text("a,b,c,v", *changed(EVENTS, at450="u1,NA,1,1", at850="u1,NA,1,1")), TABLE),
    "format.tns": (text(*LINES), {"format": "csr"}),
    "symmetric.tns": (text(*LINES), {"format": "symmetric"}),
    "missing.tns": (None, {}),
}


def both_ways(ranks, count, path, content, options):
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        tc.write(path, content)
    (first, alone), *others = ranks(count, job.read_both_ways, path, options)
    assert first == alone
    quiet = alone if "refused" in alone else alone | {"said": []}
    assert [found for found, _ in others] == [quiet] * (count - 1)
    return alone


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("name", GOOD)
def test_ranks_read_what_one_process_reads(ranks, tmp_path, name, count):
    assert "refused" not in both_ways(ranks, count, tmp_path / name, *GOOD[name])


@pytest.mark.parametrize("name", BAD)
def test_every_rank_refuses_as_one_process_does(ranks, tmp_path, name):
    assert name in both_ways(ranks, 3, tmp_path / name, *BAD[name])["refused"][1]


def test_a_failure_of_one_rank_amid_the_exchange_is_raised_on_all(ranks, tmp_path):
    tc.write(path := tmp_path / "x.tns", X)
    refusal = {"refused": ("OutOfMemory", f"{path}: no room")}
    assert ranks(3, job.read_without_room, path) == [refusal] * 3


def test_ranks_must_read_one_regular_file(ranks, tmp_path):
    tc.write(one := tmp_path / "one.tns", X)
    tc.write(other := tmp_path / "other.tns", DENSE)
    os.mkfifo(pipe := tmp_path / "pipe")
    for paths, cause in [
        ([one, other], "different files"),
        ([one, tmp_path / "absent"], "no such file"),
        ([pipe, pipe], "pipe"),
    ]:
        first, second = ranks(2, job.read_own, paths)
        assert first == second
        assert cause in first["refused"][1]


@pytest.mark.parametrize(
    ("tensor", "grid", "suffixes"),
    [
        (X.with_labels(LABELS).to_format("csf"), (1, 1, 3), [".npz", ".tns.gz", ".csv", ".mat"]),
        (tc.sparse([[], []], [], (2, 3)), None, [".npz", ".mtx"]),
        (DENSE, (1, 3, 1), [".npy", ".npz", ".tns"]),
        (SYMMETRIC, None, [".npz", ".npy"]),
    ],
)
def test_a_distributed_tensor_is_written_as_the_whole(ranks, tmp_path, tensor, grid, suffixes):
    paths = [tmp_path / f"ranks{suffix}" for suffix in suffixes]
    assert ranks(3, job.write, tensor, paths, grid) == [None] * 3
    assert sorted(tmp_path.iterdir()) == sorted(paths)
    for path in paths:
        found = job.outcome(lambda path=path: tc.read(path))
        tc.write(path, tensor)
        assert found == job.outcome(lambda path=path: tc.read(path))


@pytest.mark.parametrize("name", ["x.npy", "x.csv", "absent/x.npz"])
def test_a_refused_write_ends_on_every_rank_and_leaves_nothing(ranks, tmp_path, name):
    first, second = ranks(2, job.write, tc.sparse([[0, 5]], 1j), [tmp_path / name])
    assert first == second
    assert name in first
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("suffix", [".tns", ".tns.gz", ".npz", ".csv", ".npy"])
def test_the_peak_memory_of_a_rank_falls_with_the_rank_count(ranks, tmp_path, suffix):
    paths = [tmp_path / f"{name}{suffix}" for name in ("small", "large", "copy")]
    for path, count in zip(paths, (40_000, 400_000), strict=False):
        tensor = tc.sparse(np.random.default_rng(1).integers(100, size=(3, count)), 1.0)
        if suffix == ".csv":
            tensor = tensor.with_labels(dict.fromkeys("abc", np.arange(100)))
        tc.write(path, np.ones((count // 100, 10, 10)) if suffix == ".npy" else tensor)
    two, six = (np.max(ranks(count, job.peak_bytes, *paths), axis=0) for count in (2, 6))
    assert (six < 0.6 * two).all()


def test_blocks_are_balanced_after_repeats_are_summed(ranks, tmp_path):
    (path := tmp_path / "x.tns").write_bytes(text(*["1 1 1 1"] * 3000, *LINES))
    counts = ranks(3, job.nnz_by_rank, path, {})[0]
    assert max(counts) < 1.2 * np.mean(counts)


def test_real_tensors_are_balanced(ranks, shared):
    paths = sorted((shared / "data" / "sparse").glob("*.tns.gz"))
    assert paths
    smallest = min(paths, key=lambda path: path.stat().st_size)
    counts = ranks(6, job.nnz_by_rank, smallest, {})[0]
    assert max(counts) < 1.2 * np.mean(counts)
    for path in paths:
        tensor = tc.read(path)
        for count in range(2, 9) if tensor.nnz < 1_000_000 else (8,):
            sample = sample_of(copies_of(tensor).primary, sample_stride(tensor.nnz, count))
            counts = entries_for(tensor.coords, tensor_grid(tensor.shape, count, sample))
            assert counts.max() < 1.2 * counts.mean(), (path.name, count)
