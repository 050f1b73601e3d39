"""`.npz` and `.mat` files, and opening what we write in other libraries."""

import gzip
import io
import json
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import pyttb
import scipy.io
import scipy.sparse
import sparse
from file_support import assert_damage_is_refused_or_harmless, entries
from scipy.io.matlab import MatlabObject
from support import dense, random_dense, random_sparse

import tcompiler as tc

SAMPLES = Path(__file__).parent / "samples"
MATRIX = random_sparse((4, 6), 9).to_dense()
CUBE = random_sparse((3, 4, 5), 20).to_dense()
COO = {"format": b"coo", "shape": [2, 3], "data": [1.0], "row": [1], "col": [2]}
CSR = {"format": b"csr", "shape": [2, 3], "data": [1.0], "indices": [2], "indptr": [0, 0, 1]}
GCXS = {**CSR, "format": "gcxs", "fill_value": 0.0, "compressed_axes": [0]}
SPTENSOR = {"subs": [[2.0, 1.0, 3.0]], "vals": 7.0, "size": np.uint8([200, 200, 200])}


def saved(save, *arguments, **options):
    save(buffer := io.BytesIO(), *arguments, **options)
    return buffer.getvalue()


def npz(**arrays):
    return saved(np.savez, **arrays)


def mat(**variables):
    return saved(scipy.io.savemat, variables)


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def cell(*arrays):
    cells = np.empty(len(arrays), object)
    for place, array in enumerate(arrays):
        cells[place] = array
    return cells


def instance(classname, **fields):
    record = np.empty((1, 1), [(name, object) for name in fields])
    for name, value in fields.items():
        record[name][0, 0] = value
    return MatlabObject(record, classname)


def described(**changes):
    return json.dumps({"version": 1, "format": "coo", "modes": None} | changes)


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    "array",
    [
        *(scipy.sparse.coo_array(MATRIX).asformat(name) for name in ("coo", "csr", "csc", "dia")),
        scipy.sparse.csr_matrix(MATRIX.astype(np.complex64)),
        scipy.sparse.bsr_array(MATRIX, blocksize=(2, 3)),
        scipy.sparse.dia_array((np.arange(1.0, 16).reshape(3, 5), [-1, 0, 2]), shape=(3, 4)),
        scipy.sparse.csr_array(([1, 2, 3], [2, 0, 2], [0, 3, 3]), shape=(2, 3)),
        scipy.sparse.csr_array((3, 0)),
        scipy.sparse.coo_array(CUBE),
        scipy.sparse.coo_array(MATRIX[0]),
        scipy.sparse.csr_array(MATRIX[0]),
    ],
)
def test_scipy_archives(read, array, compressed):
    tensor = read(saved(scipy.sparse.save_npz, array, compressed))
    assert tensor.dtype == array.dtype
    assert np.array_equal(tensor.to_dense(), array.toarray())


@pytest.mark.parametrize("axes", [None, (0,), (1,), (2,), (0, 1), (0, 2), (1, 2)])
def test_pydata_archives(read, axes):
    array = sparse.COO(CUBE) if axes is None else sparse.GCXS.from_numpy(CUBE, axes)
    content = saved(sparse.save_npz, array)
    assert np.array_equal(read(content).to_dense(), CUBE)
    older = {name: a for name, a in np.load(io.BytesIO(content)).items() if name != "format"}
    assert np.array_equal(read(npz(**older)).to_dense(), CUBE)


def test_duplicates_in_an_archive_are_summed_and_reported(read, caplog):
    assert entries(read(npz(**COO | {"row": [1, 1], "col": [2, 2], "data": [3, 4]}))) == {(1, 2): 7}
    assert caplog.messages[0].endswith("summed 1 duplicate entry")


def test_plain_arrays_in_an_archive(read):
    assert np.array_equal(read(gzip.compress(npz(a=CUBE.astype(">f4", order="F")))), CUBE)
    assert np.array_equal(read(npz(a=CUBE, b=MATRIX, c=[None]), variable="b"), MATRIX)


@pytest.mark.parametrize("format", ["coo", "csf(2,0,1)", "compressed,compressed,dense"])
def test_our_archive_keeps_format_and_labels(tmp_path, format):
    labels = {
        "who": np.array(["Zoë", "", 'a,"b"\n'], object),
        "day": np.arange("2024-01-01", "2024-01-05", dtype="M8[D]"),
        "../size": [5, 4, 3, 2, 1],
    }
    tensor = random_sparse((3, 4, 5), 9, dtype="int16", format=format).with_labels(labels)
    tc.write(tmp_path / "x.npz", tensor)
    back = tc.read(tmp_path / "x.npz")
    assert (back.format, back.dtype, entries(back)) == (tensor.format, "int16", entries(tensor))
    assert list(back.labels) == list(labels)
    assert all(np.array_equal(back.labels[name], labels[name]) for name in labels)
    with pytest.raises(tc.Error, match="Python objects"):
        tc.write(tmp_path / "x.npz", tensor.with_labels(labels | {"who": ["a", 1, None]}))


def test_version_1_samples():
    tensor = tc.read(SAMPLES / "version-1.npz")
    assert (tensor.shape, tensor.format, tensor.dtype) == ((2, 3), "csc", "float32")
    assert entries(tensor) == {(0, 2): 1.5, (1, 0): -2}
    labels = {name: array.tolist() for name, array in tensor.labels.items()}
    assert labels == {"who": ["Ada", "Zoë"], "year": [2023, 2024, 2025]}
    vector = tc.read(SAMPLES / "version-1.mat")
    assert (vector.dtype, vector.tolist()) == ("int16", [1, -2, 3])


def test_a_pickle_in_an_archive_is_not_run(read, tmp_path):
    class Trace:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for arrays in ({"a": [Trace()]}, COO | {"data": [Trace()]}, {"tcompiler": Trace()}):
        with pytest.raises(tc.Error, match="Python objects"):
            read(npz(**arrays))
    assert not (tmp_path / "ran").exists()


HUGE = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npz(a=[1], b=[2]), "several arrays; choose one of 'a', 'b' with variable="),
        (npz(a=["text"]), "element type"),
        (npz(), "no .npy array"),
        (zipped("events.csv", "a,b\n"), "only 'events.csv'; unpack"),
        (zipped("xl/workbook.xml", ""), "spreadsheet"),
        (zipped("a.npy", saved(np.lib.format.write_array_header_1_0, HUGE)), "truncated"),
        (npz(**COO | {"row": [2]}), "coordinate 2 in mode 0"),
        (npz(**COO | {"row": [1.0]}), "'row' should be .* integers"),
        (npz(**COO | {"row": [1, 1]}), "indices do not fit"),
        (npz(**COO | {"shape": [2, -3]}), "extent outside"),
        (npz(**COO | {"format": b"lil"}), "no format 'lil'"),
        (npz(**COO | {"format": b"csr"}), "'indices' is missing"),
        (npz(**CSR | {"indices": [-1]}), "coordinate -1 in mode 1"),
        (npz(**CSR | {"indptr": [0, 2, 1]}), "pointers do not rise"),
        (npz(**CSR | {"indptr": [0, 0, 10**15]}), "pointers do not rise"),
        (npz(**CSR | {"shape": [10**15, 3]}), "index pointers, and the file has 3"),
        (npz(**CSR | {"format": b"bsr", "data": np.ones((1, 2, 2))}), "do not tile"),
        (npz(**GCXS | {"fill_value": np.nan}), "fill_value is nan"),
        (npz(**GCXS | {"compressed_axes": [2]}), "compressed_axes does not fit"),
        (npz(**GCXS | {"shape": [2, 1, 2]}), "coordinate 1 in mode 1"),
        (npz(tcompiler=described(version=3)), "version 3.*upgrade"),
        (npz(tcompiler="{"), "description is damaged"),
        (npz(tcompiler=described(modes=["a"]), shape=[2], coords=[[0]], data=[1]), "'labels_0'"),
        (mat(A=MATRIX, s={"B": CUBE, "note": "text"}), "choose one of 'A', 's.B' with"),
        (mat(note="text"), "no numeric array or tensor in 'note'"),
        (mat(X=SPTENSOR | {"subs": [[0, 1, 1]]}), "mode 0 of subs holds 0.*add 1"),
        (mat(X=SPTENSOR | {"subs": [[1, 1.5, 1]]}), "mode 1 of subs holds 1.5"),
        (mat(X=SPTENSOR | {"subs": [[1, 1, 201]]}), "holds 201.*1 to 200"),
        (mat(X=SPTENSOR | {"vals": [1, 2]}), r"subs has shape \(1, 3\)"),
        (mat(X=SPTENSOR | {"type": "incomplete"}), "incomplete"),
        (mat(X={"data": MATRIX, "size": [4, 7]}), "does not fill"),
        (mat(X={"lambda": [1, 2], "u": cell(MATRIX, MATRIX)}), "do not fit the weights"),
        (mat(X={"lambda": 1, "u": cell(*[np.ones((999, 1))] * 6)}), "expanding a ktensor"),
        (mat(A=MATRIX)[:132] + struct.pack("<I", 2**32 - 8), "declares 4,294,967,288 bytes"),
        (b"MATLAB 7.3 MAT-file".ljust(512) + b"\x89HDF", "save -v7"),
        (saved(scipy.io.savemat, {"A": MATRIX}, format="4"), "save -v7"),
        (b"# Created by Octave\n# name: a\n# type: scalar\n1\n", "save -v7"),
        (b"1,5\n2,5\n", "decimal comma"),
        (b"1 2\n3\n", "line 2: expected 2 fields"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(read, content, cause):
    with pytest.raises(tc.Error, match=rf"x\.mat.*{cause}"):
        read(content, "x.mat")


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (CUBE.astype(np.complex64), CUBE),
        (MATRIX > 1, MATRIX > 1),
        (scipy.sparse.csc_array(MATRIX * 1j), MATRIX * 1j),
        (scipy.sparse.csc_array(MATRIX > 1), MATRIX > 1),
        (scipy.sparse.csc_array((2, 3)), np.zeros((2, 3))),
        ({"name": "a problem", "A": scipy.sparse.csc_array(MATRIX)}, MATRIX),
        (instance("tensor", data=MATRIX, size=np.uint8([4, 6, 1])), MATRIX[..., None]),
        (
            instance(
                "sptensor", subs=np.argwhere(CUBE) + 1.0, vals=CUBE[CUBE != 0], size=CUBE.shape
            ),
            CUBE,
        ),
        ({"subs": np.empty((0, 0)), "vals": np.empty((0, 0)), "size": [2, 3]}, np.zeros((2, 3))),
        (
            instance("ktensor", **{"lambda": np.arange(6)}, u=cell(MATRIX, MATRIX[:3])),
            MATRIX * np.arange(6) @ MATRIX[:3].T,
        ),
        (
            {
                "core": {"data": MATRIX, "size": [4, 6, 1]},
                "u": cell(MATRIX.T, MATRIX, np.ones((2, 1))),
            },
            np.stack([MATRIX.T @ MATRIX @ MATRIX.T] * 2, axis=2),
        ),
    ],
)
def test_mat_files(read, variable, expected, compressed):
    content = saved(scipy.io.savemat, {"X": variable, "note": "text"}, do_compression=compressed)
    assert np.array_equal(dense(read(content)), expected)


def test_a_damaged_directory_hides_no_array(read):
    """With one of the two hidden, the other would be read without a question."""
    content = npz(a=[1], b=[2])
    for at in range(content.index(b"PK\x01\x02"), len(content)):
        for byte in (0, 1, 255):
            with pytest.raises(tc.Error):
                read(content[:at] + bytes([byte]) + content[at + 1 :], "x.npz")


def test_choosing_from_a_mat_file(read):
    content = mat(A=MATRIX, s={"X": SPTENSOR, "v": [1, 2, 3]})
    assert entries(read(content, variable="s.X")) == {(1, 0, 2): 7}
    assert read(content, variable="s.v", shape=[3]).tolist() == [1, 2, 3]
    with pytest.raises(tc.Error, match="no array 'B'; choose one of 'A', 's'"):
        read(content, variable="B")
    with pytest.raises(tc.Error, match=r"declares shape \(4, 6\)"):
        read(content, variable="A", shape=(6, 4))


def test_text_named_mat(read):
    assert read("+1.0e+00 2 \n3 4 \n", "mode1.mat").tolist() == [[1, 2], [3, 4]]
    assert read("1.5\n2\n", "lambda.mat").tolist() == [1.5, 2]


def test_files_saved_by_matlab():
    """SciPy ships them, from several versions of MATLAB and in both byte orders."""
    folder = Path(scipy.io.matlab.__file__).parent / "tests" / "data"
    kinds = ("3dmatrix", "complex", "double", "matrix", "minus", "multi", "sparse", "bool")
    paths = [path for kind in kinds for path in folder.glob(f"test{kind}*_[678]*.mat")]
    if not paths:
        pytest.skip("this SciPy is installed without its test data")
    for path in [*paths, folder / "logical_sparse.mat"]:
        for name, *_ in scipy.io.whosmat(path):
            expected = scipy.io.loadmat(path)[name]
            expected = expected.toarray() if scipy.sparse.issparse(expected) else expected
            assert np.array_equal(dense(tc.read(path, variable=name)), expected), path


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.npz", (SAMPLES / "version-1.npz").read_bytes()),
        ("x.npz", npz(**CSR)),
        ("x.mat", mat(X=instance("sptensor", **SPTENSOR))),
        ("x.mat", mat(X=scipy.sparse.csc_array(MATRIX * 1j))),
        ("x.mat", mat(X={"core": MATRIX[:2, :1], "u": cell(MATRIX[:, :2], MATRIX[:, :1])})),
        ("x.mat", saved(scipy.io.savemat, {"X": CUBE}, do_compression=True)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage(read, name, content):
    assert_damage_is_refused_or_harmless(read, content, name)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "float64", "complex128"])
@pytest.mark.parametrize("shape", [(7,), (4, 6), (3, 4, 5)])
def test_other_libraries_open_our_files(tmp_path, shape, dtype):
    tensor = random_sparse(shape, 9, dtype=dtype, format="csf")
    expected = tensor.to_dense()
    tc.write(path := tmp_path / "x.npz", tensor)
    for loaded in (scipy.sparse.load_npz(path).toarray(), sparse.load_npz(path).todense()):
        assert loaded.dtype == dtype
        assert np.array_equal(loaded, expected)

    tc.write(path := tmp_path / "x.mat", expected)
    assert np.array_equal(scipy.io.loadmat(path)["X"].reshape(shape), expected)
    tc.write(path, tensor)
    if scipy.sparse.issparse(loaded := scipy.io.loadmat(path)["X"]):
        assert np.array_equal(loaded.toarray(), expected)
    else:
        subs, vals, size = loaded[0, 0]
        assert size.tolist() == [list(shape)]
        assert np.array_equal(subs.T - 1, tensor.coords)
        assert np.array_equal(vals[:, 0], tensor.values)

    for written in (tensor, expected) if len(shape) < 3 else ():
        tc.write(path := tmp_path / "x.mtx.gz", written)
        loaded = scipy.sparse.coo_array(scipy.io.mmread(path)).toarray()
        assert np.array_equal(loaded.reshape(shape), expected)


@pytest.mark.parametrize("name", ["x.npz", "x.mtx", "x.mat"])
def test_writing_the_tensors_of_other_libraries(tmp_path, name):
    for kind in (scipy.sparse.csc_array, scipy.sparse.coo_matrix, sparse.COO, pyttb.tensor):
        tc.write(tmp_path / name, kind(np.asfortranarray(MATRIX)))
        assert np.array_equal(dense(tc.read(tmp_path / name)), MATRIX)


def test_pyttb_both_ways(tmp_path):
    path, full = str(tmp_path / "x.tns"), random_dense(3, 4, 5)
    for tensor in (random_sparse((3, 4, 9), 9, dtype="int32"), full, full.astype(np.int8)):
        tc.write(path, tensor, layout="toolbox")
        loaded = pyttb.import_data(path)
        assert np.array_equal(loaded.double(), dense(tensor))
        pyttb.export_data(loaded, path)
        assert np.array_equal(dense(tc.read(path)), dense(tensor))
