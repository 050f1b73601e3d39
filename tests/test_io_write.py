"""Writing files, reading them back, and the `.npy` format."""

import errno
import gzip
import io
import os

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.io import check_writable, sink

TYPES = "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8 c8 c16".split()  # noqa: SIM905
VERSION_1 = (
    "# tcompiler version=1 shape=(2,5) dtype=int64 entries=2\n1 1 -7\n2 3 9007199254740993\n"
)


def extreme_values(code):
    dtype = np.dtype(code)
    if dtype.kind == "b":
        return np.array([True, False] * 3)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.max, limits.max - 1, 0, 1, 100], dtype)
    limits = np.finfo(dtype)
    reals = np.array([limits.max, limits.smallest_subnormal, -0.0, 0.1, np.nan, -np.inf])
    parts = np.stack([reals, reals[::-1]], axis=1) if dtype.kind == "c" else reals
    return parts.astype(limits.dtype).view(dtype).ravel()


def round_trip(path, tensor):
    tc.write(path, tensor)
    back = tc.read(str(path))
    assert (type(back), back.shape, back.dtype) == (type(tensor), tensor.shape, tensor.dtype)
    if isinstance(tensor, np.ndarray):
        assert back.tobytes() == tensor.tobytes()
    else:
        assert np.array_equal(back.coords, tensor.coords)
        assert back.values.tobytes() == tensor.values.tobytes()


def npy_bytes(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


def npy_header(shape):
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    return buffer.getvalue()


@pytest.mark.parametrize("code", TYPES)
@pytest.mark.parametrize(
    "name", ["x.tns", "x.tns.gz", "x.npy", "x.npz", "x.mat", "x.mtx", "x.ttx.xz", "x.MTX.bz2"]
)
def test_every_type_round_trips(tmp_path, name, code):
    values = extreme_values(code)
    dense = values.reshape(2, 3)
    for array in (
        dense,
        dense.T,
        dense[:, ::2],
        dense[:0],
        dense[0, 0, ...],
        values,
        dense[..., None],
    ):
        round_trip(tmp_path / name, array)
    if name != "x.npy":
        round_trip(tmp_path / name, tc.sparse(np.nonzero(np.ones((2, 3))), values))
        round_trip(tmp_path / name, tc.sparse([[], []], values[:0], shape=(4, 0)))
        round_trip(tmp_path / name, tc.sparse([range(6)], values, shape=(9,)))
        round_trip(tmp_path / name, tc.sparse([range(6)] * 3, values, shape=(6, 7, 8)))


@pytest.mark.parametrize(
    ("coords", "values", "options"),
    [
        ([[0], [1]], [1.0], {"shape": (3, 9), "format": "csc"}),
        ([[1, 2]], [0.0, 4.0], {}),
        ([[1, 2]], [5.0, 4.0], {}),
        ([[0]], [1.0], {}),
        ([[2**63 - 2], [2**31 - 1]], [1.0], {}),
        ([[0]] * 64, [1.0], {}),
    ],
)
@pytest.mark.parametrize("name", ["x.tns", "x.mtx", "x.ttx", "x.npz", "x.mat"])
def test_awkward_sparse_tensors_round_trip(tmp_path, name, coords, values, options):
    round_trip(tmp_path / name, tc.sparse(coords, values, **options))


@pytest.mark.parametrize("name", ["x.tns", "x.tns.gz", "x.ttx", "x.npz", "x.mat"])
def test_many_blocks_round_trip(tmp_path, name):
    random = np.random.default_rng(0)
    values = random.standard_normal(300_000)
    round_trip(tmp_path / name, tc.sparse(random.integers(0, 999, (3, len(values))), values))
    round_trip(tmp_path / name, values.reshape(100, 30, 100))


def test_float64_files_are_plain(tmp_path):
    tc.write(path := tmp_path / "x.tns.gz", tc.sparse([[1, 0], [2, 0]], [-1.5, 5.0]))
    assert gzip.decompress(path.read_bytes()) == b"1 1 5\n2 3 -1.5\n"
    tc.write(path := tmp_path / "x.tns", [[1.0, 2.0], [3.0, 4.0]])
    assert path.read_text() == "tensor\n2\n2 2\n1\n3\n2\n4\n"


@pytest.mark.parametrize("layout", ["b-csf", "mlir", "toolbox"])
@pytest.mark.parametrize("shape", [(5,), (5, 6), (5, 6, 7)])
def test_layouts_with_sizes_round_trip(tmp_path, layout, shape):
    tensor = tc.sparse([[1, 2]] * len(shape), [3, 4], shape)
    tc.write(path := tmp_path / "x.tns", tensor, layout=layout)
    assert "tcompiler" not in path.read_text()
    assert np.array_equal(tc.read(path).to_dense(), tensor.to_dense())


def test_what_a_file_loses_is_said(tmp_path, caplog):
    tensor = tc.sparse([[0]], [1], shape=(2,)).with_labels({"who": ["Ada", "Bo"]})
    tc.write(path := tmp_path / "x.tns", tensor, layout="frostt")
    assert path.read_text() == "1 1\n"
    assert "loses the empty slices" in caplog.messages[0]
    assert "no place for the labels" in caplog.messages[1]


@pytest.mark.parametrize(
    ("name", "tensor", "layout", "cause"),
    [
        ("x.tns", [1.0], "mlir", "only sparse"),
        ("x.tns", [1j], "toolbox", "complex"),
        ("x.tns", [1.0], "other", "'frostt', 'b-csf'"),
        ("x.npz", [1.0], "toolbox", "leave out layout="),
    ],
)
def test_refused_layouts(tmp_path, name, tensor, layout, cause):
    with pytest.raises(tc.Error, match=cause):
        tc.write(tmp_path / name, tensor, layout=layout)
    assert not list(tmp_path.iterdir())


def test_version_1(tmp_path):
    (path := tmp_path / "x.tns").write_text(VERSION_1)
    tensor = tc.read(path)
    assert tensor.to_dense().tolist() == [[-7, 0, 0, 0, 0], [0, 0, 2**53 + 1, 0, 0]]
    tc.write(path, tensor)
    assert path.read_text() == VERSION_1
    path.write_text(VERSION_1[: VERSION_1.index("2 3")])
    with pytest.raises(tc.Error, match="expected 2 entries and found 1"):
        tc.read(path)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("x.npy", tc.sparse([[0]], [1.0]), r"to_dense\(\).*\.tns"),
        ("x.txt", [1.0], r"\.npy, .*\.tns, .*\.gz"),
        ("x.npz.gz", [1.0], "names no format"),
        ("x.csv", [1j], "complex"),
        ("absent/x.tns", [1.0], "no folder"),
        ("x.tns", ["a"], "element type"),
        ("x.npy", [[1], []], "not an array"),
        ("x.tns", np.ma.masked_equal([1, 2], 1), "mask"),
    ],
)
def test_refused_writes_leave_nothing(tmp_path, name, tensor, cause):
    with pytest.raises(tc.Error, match=cause):
        tc.write(tmp_path / name, tensor)
    assert not list(tmp_path.iterdir())


def test_check_writable(tmp_path):
    check_writable(tmp_path / "x.npy")
    assert not list(tmp_path.iterdir())
    (tmp_path / "folder.tns").mkdir()
    for name in ("x.txt", "absent/x.tns", "folder.tns", "x.npy"):
        with pytest.raises(tc.Error, match=name):
            check_writable(tmp_path / name, sparse=True)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "disk full"), tc.Error), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failed_write_keeps_the_old_file(tmp_path, monkeypatch, failure, raised):
    def fail_after_one_block(coordinates, values):
        if values[0]:
            raise failure
        return b"0\n"

    (path := tmp_path / "x.tns").write_text("old")
    monkeypatch.setattr(sink, "print_rows", fail_after_one_block)
    with pytest.raises(raised):
        tc.write(path, np.arange(1e6))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")
def test_permissions_and_links(tmp_path):
    (ordinary := tmp_path / "ordinary").touch()
    tc.write(path := tmp_path / "x.npy", [1])
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    (link := tmp_path / "link.npy").symlink_to(path)
    tc.write(link, [2])
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert np.load(path).tolist() == [2]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("code", [">f8", ">c8", "<i4"])
def test_npy_under_any_name_in_any_order(tmp_path, code, pack):
    array = np.arange(150_000).reshape(50, 3, 1000).astype(code, order="F")
    (path := tmp_path / "x.tns").write_bytes(pack(npy_bytes(array)))
    back = tc.read(path)
    assert np.array_equal(back, array)
    assert back.dtype.isnative
    assert back.flags.writeable


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy_bytes(np.ones(9))[:-1], "truncated"),
        (gzip.compress(npy_bytes(np.ones(9))[:-1], mtime=0), "truncated"),
        (npy_bytes(np.ones(9))[:30], "header is damaged"),
        (npy_bytes(np.ones(9)) * 2, "holds more"),
        (npy_bytes(np.array([None])), "Python objects"),
        (npy_bytes(np.array(["a"])), "element type"),
        (npy_header((10**6, 10**6)), "truncated"),
        (npy_header((-1,)), "impossible shape"),
        (npy_header((10**30, 0)), "impossible shape"),
        (b"", "header is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_npy(tmp_path, content, cause):
    (path := tmp_path / "x.npy").write_bytes(content)
    with pytest.raises(tc.Error, match=rf"x\.npy: .*{cause}"):
        tc.read(path)
