"""Reading `.tns` files: layouts, the forms that people save them in, and refusals."""

import bz2
import csv
import gzip
import lzma
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from file_support import entries

import tcompiler as tc
from tcompiler.io import pipeline
from tcompiler.io.text import MAX_LINE_BYTES

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the shared data folder is absent")

BODY = "1 1 2 5.0\n2 3 1 -1.5\n"
ENTRIES = {(0, 0, 1): 5.0, (1, 2, 0): -1.5}
STAMP = "# tcompiler version=1 shape=(3) dtype={} entries=1\n"


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize(
    "content",
    [
        BODY,
        BODY.rstrip(),
        BODY.replace("\n", "\r\n"),
        BODY.replace("\n", "\r"),
        BODY.replace(" ", "\t"),
        BODY.replace(" ", ","),
        BODY.replace(" ", " ; "),
        "  2  3 1\t -1.5  \n\n 1 1 2 +5. \n \n",
        "# a\n% b\n// c\n; extended FROSTT format\n1 1 2 5\n #\n%\n//\n;\n2 3 1 -1.5\n# end",
        "i,j,k,value\n" + BODY.replace(" ", ","),
        '"first mode";"j";"k";"n"\n' + BODY.replace(" ", ";"),
        "i j k value\n" + BODY,
        '"1","1","2","5"\n"2","3","1","-1.5"\n',
        "1 1 2 0.5D+01\n2 3 1 -15d-1\n",
        "1.0 1.000000000000000000e+00 0.2e1 5\n2. 30e-1 1 -1.5\n",
        *(BODY.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")),
        ("\ufeff" + BODY).encode("utf-16-be"),
        b"# caf\xe9\n" + BODY.encode(),
        gzip.compress(BODY.encode(), mtime=0),
        *(
            pack(BODY[:5].encode()) + pack(BODY[5:].encode())
            for pack in (bz2.compress, lzma.compress)
        ),
        b"".join(gzip.compress(bytes([byte]), mtime=0) for byte in BODY.encode()) + bytes(9),
    ],
)
def test_forms_of_one_file(read, content):
    tensor = read(content)
    assert (tensor.shape, tensor.dtype, entries(tensor)) == ((2, 3, 2), np.float64, ENTRIES)


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize(
    "content",
    [
        "3\n2 3 4\n" + BODY,
        "3 2\n2 3 4\n" + BODY,
        "\ufeffsptensor\n3 \n2 3 4 \n2 \n" + BODY,
        "sptensor indices-start-at-one\n3\n2 3 4\n2\n" + BODY,
        "sptensor indices-start-at-zero\n3\n2 3 4\n2\n0 0 1 5\n1 2 0 -1.5\n",
        "sptensor\n3\n2 3 4\n2\n0 0 1 5\n1 2 0 -1.5\n",
        "3,2\n2,3,4\n" + BODY.replace(" ", ","),
    ],
)
def test_layouts_with_sizes(read, content):
    tensor = read(content)
    assert (tensor.shape, entries(tensor)) == ((2, 3, 4), ENTRIES)


@pytest.mark.parametrize(
    ("content", "options", "shape", "expected"),
    [
        ("2 5\n3 4\n", {}, (3,), {(1,): 5, (2,): 4}),
        ("2 0\n3 4\n1 1\n", {}, (3,), {(0,): 1, (1,): 0, (2,): 4}),
        ("2 0\n3 4\n", {}, (3, 4), {}),
        ("2 0\n3 4\n", {"shape": [5]}, (5,), {(1,): 0, (2,): 4}),
        ("2 1\n3 4\n1 2 7\n", {}, (3, 4), {(0, 1): 7}),
        ("1\n4\n2 7\n", {}, (4,), {(1,): 7}),
        ("sptensor\n2\n3 0\n0\n", {}, (3, 0), {}),
        ("", {"shape": (2, 2)}, (2, 2), {}),
        (BODY, {"shape": (9, 9, 9), "format": "csf(2,0,1)"}, (9, 9, 9), ENTRIES),
        ("0 2 5\n", {"index_base": 0}, (1, 3), {(0, 2): 5}),
        ("1 1\n2147483648 2\n", {}, (2**31,), {(0,): 1, (2**31 - 1,): 2}),
        ("1 1\n9007199254740994 2\n", {}, (2**53 + 2,), {(0,): 1, (2**53 + 1,): 2}),
        ("9223372036854775807 2\n", {}, (2**63 - 1,), {(2**63 - 2,): 2}),
        ("tensor\n1\n2\n0\n3\n", {"format": "coo"}, (2,), {(1,): 3}),
    ],
)
@pytest.mark.usefixtures("chunking")
def test_edge_cases(read, content, options, shape, expected):
    tensor = read(content, **options)
    assert (tensor.shape, entries(tensor)) == (shape, expected)


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize(
    ("content", "order", "expected"),
    [
        ("tensor\n2\n2 3\n1\n4\n2\n5\n3\n6\n", None, [[1, 2, 3], [4, 5, 6]]),
        ("matrix\n2\n2 3\n1\n4\n2\n5\n3\n6\n", "F", [[1, 2, 3], [4, 5, 6]]),
        ("matrix\n2\n2 3\n1\n2\n3\n4\n5\n6\n", "C", [[1, 2, 3], [4, 5, 6]]),
        ("facmatrix\n2\n2 3\n1 2 3\n4 5 6\n", None, [[1, 2, 3], [4, 5, 6]]),
        ("matrix\n2\n1 2\n1\n2\n", None, [[1, 2]]),
        ("ktensor\n2\n2 1\n1\n3.0\nmatrix\n2\n2 1\n1\n2\nmatrix\n2\n1 1\n5\n", None, [[15], [30]]),
    ],
)
def test_dense_bodies(read, content, order, expected):
    assert read(content, order=order).tolist() == expected


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("", 1, "no entries.*shape="),
        ("# nothing\n\n", 1, "no entries"),
        (BODY + "1 1\n", 3, "expected 4 fields and found 2"),
        (BODY.replace("\n", "\r\n") + "\r\n1 1 1 1 1", 4, "expected 4 fields and found 5"),
        (BODY + "1 1 1 2e-", 3, "unfinished number"),
        (BODY + "1 1 1 -", 3, "unfinished number"),
        (BODY + "1 1 1-1\n", 3, "not a number"),
        (BODY + "1 1 1 1_0\n", 3, "underscore"),
        (BODY + "1 1 1 nano\n", 3, "not a number"),
        (BODY + "i j k value\n", 3, "'i' is not a number"),
        (BODY + "1,1,1,1\n", 3, "separators|decimal comma"),
        ("A title\n" + BODY, 1, "not a number"),
        ("who,where\nAda,Rome\n", 2, "CSV of labelled events"),
        ("value,i,j\n1,1,1\n", 1, "values is not the last"),
        (",i,value\n1,1,1\n", 1, "empty field"),
        ("1 2 3,5\n", 1, "has a decimal comma"),
        ("1 2 3\n1 2 3,5\n", 2, "has a decimal comma"),
        ("1;2;3,5\n", 1, "has a decimal comma"),
        ("1,2 3,5\n", 1, "mixed separators"),
        ("1,2,3\n1,,3\n", 2, "empty field"),
        ("1;2;3\n;2;3\n", 2, "empty field"),
        (BODY + "1 1.5 1 1\n", 3, "mode 1 is '1.5'.*not a whole number"),
        ("1.00000000000000000000001 1\n", 1, "not a whole number"),
        ("9007199254740993.0 1\n", 1, "plain integer"),
        ("nan 1\n", 1, "not a whole number"),
        ("9223372036854775808 1\n", 1, "mode 0 is 9223372036854775808"),
        (BODY + "1 -2 1 1\n", 3, "coordinate -2 in mode 1"),
        (BODY + "#\n1 1 0 1\n", 4, "coordinate 0 in mode 2.*index_base=0"),
        ("sptensor indices-start-at-one\n1\n2\n1\n0 1\n", 5, "index_base=0"),
        ("sptensor\n2\n2 2\n2\n0 0 1\n1 2 1\n", 6, "equals the mode's size.*line 5"),
        ("sptensor sideways\n", 1, "indices-start-at-one"),
        ("sptensor\n3\n2 3\n", 3, "expected 3 fields for the sizes and found 2"),
        ("sptensor\n3\n", 2, "ends before the sizes"),
        ("3\n2 3\n" + BODY, 2, "expected 3 fields for the sizes and found 2"),
        ("3\n2 2 4\n" + BODY, 4, "coordinate 3 in mode 1 is outside its size 2"),
        ("3 3\n2 3 4\n" + BODY, 4, "expected 3 entries and found 2"),
        ("1 " * 66, 1, "65 modes"),
        ("1\n", 1, "0 modes"),
        (BODY.encode("utf-16-le"), 1, "UTF-16"),
        (BODY.encode("utf-16")[:-1], 2, "UTF-16"),
        ("tensor\n1\n3\n1\n2\n", 5, "expected 3 values and found 2"),
        ("tensor\n1\n1\n1\n2\n", 5, "expected 1 value and found 2"),
        ("tensor\n1\n3\n1,5\n", 4, "decimal comma"),
        ("tensor\n2\n999999999 999999999\n1\n", 4, "and found 1"),
        ("matrix\n2\n2 2\n1\n2\n3\n4\n", 3, 'ambiguous.*order="F"'),
        ("ktensor\n1\n2\n1\n1\nmatrix\n2\n3 1\n", 8, "for factor 0"),
        (STAMP.format("int8") + "1 128\n", 2, "outside -128 to 127"),
        (STAMP.format("uint8") + "1 -1\n", 2, "outside 0 to 255"),
        (STAMP.format("int64") + "1 1.5\n", 2, "not a whole number"),
        (STAMP.format("float16"), 1, "comment is damaged"),
        ("# tcompiler version=2 anything\n", 1, "version 2.*upgrade"),
    ],
)
def test_refusals_name_the_file_line_and_cause(read, content, line, cause):
    with pytest.raises(tc.Error, match=rf"x\.tns, line {line}: .*(?:{cause})") as refusal:
        read(content)
    assert isinstance(refusal.value, ValueError)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (BODY, {"shape": (2, 2, 2)}, "outside its size 2"),
        (BODY, {"shape": (2, 3)}, "expected 3 fields and found 4"),
        ("3\n2 3 4\n" + BODY, {"shape": (5, 5, 5)}, r"declares shape \(2, 3, 4\)"),
        (BODY, {"index_base": 2}, "0 or 1"),
        (BODY, {"order": "K"}, "by rows"),
        (BODY, {"format": "tns"}, "unknown format"),
        (BODY, {"index_base": (1, 0)}, "2 items.*3 modes"),
        (BODY, {"index_base": "1"}, "0 or 1"),
        (BODY, {"encoding": "zlib"}, "not a known text encoding"),
        (BODY, {"variable": "X"}, "variable= does not apply"),
        (BODY, {"labels": {"a": "xy"}}, "list of its labels"),
        (BODY, {"labels": {"a": [1], "b": [1], "c": [1]}}, "outside its size 1"),
        (b"PK\x03\x04", {}, r"\.npz"),
        (b"MATLAB 5.0 MAT-file", {}, r"\.mat"),
        (b"\x89HDF\r\n", {}, "HDF5"),
        (b"sptn\x03\0\0\0", {}, "GenTen"),
        (b"\x80\x04K\x01.", {}, "pickle"),
        (b"\x28\xb5\x2f\xfd", {}, "zstd"),
        (bytes(40), {"name": "x.bin"}, "SPLATT"),
    ],
)
def test_wrong_options_and_other_formats(read, content, options, cause):
    with pytest.raises(tc.Error, match=cause):
        read(content, **options)


def test_endless_line(read):
    with pytest.raises(tc.Error, match=r"line 3: .*longer than the limit"):
        read(BODY + "1" * (MAX_LINE_BYTES + 1))


def test_unusable_paths(tmp_path):
    for path, builtin in [
        (tmp_path / "absent.tns", FileNotFoundError),
        (tmp_path, OSError),
        ("a\0b", ValueError),
        (0, TypeError),
    ]:
        with pytest.raises(builtin) as refusal:
            tc.read(path)
        assert isinstance(refusal.value, tc.Error)


def test_every_cut_or_damaged_gzip_is_refused(read):
    packed = gzip.compress(BODY.encode() * 3)
    for length in range(2, len(packed)):
        with pytest.raises(tc.Error, match="gzip data is truncated"):
            read(packed[:length])
    for damaged in (packed[:-5] + bytes([packed[-5] ^ 1]) + packed[-4:], packed + b"junk"):
        with pytest.raises(tc.Error, match="gzip data is damaged"):
            read(damaged)


@pytest.mark.parametrize(("name", "pack"), [("bzip2", bz2.compress), ("xz", lzma.compress)])
def test_other_compressions(read, name, pack):
    packed = pack(BODY.encode() * 30_000)
    assert read(packed).values.tolist() == [150_000, -45_000]
    for length in range(6, len(packed), 7):
        with pytest.raises(tc.Error, match=f"{name} data is truncated"):
            read(packed[:length])
    with pytest.raises(tc.Error, match=f"{name} data is damaged"):
        read(packed[:40] + bytes([packed[40] ^ 1]) + packed[41:])


def test_damage_is_named_rather_than_the_nonsense_it_makes(read):
    packed = gzip.compress(BODY.encode() * 100_000, compresslevel=0)
    with pytest.raises(tc.Error, match="gzip data is damaged"):
        read(packed.replace(b"5.0", b"5x0", 1))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (BODY, ""),
        (BODY * 2, ".*summed 2 duplicate entries"),
        ("sptensor\n1\n2\n1\n0 1\n", ".*line 5 has a coordinate 0, so it is read as 0-based"),
        ("i j k\n1 2 3\n", ".*the last column, 'k', is read as the values"),
        ("1,2,3,5\n", r".*the shape is \(1, 2, 3\)"),
        (STAMP.format("int8") + "1 12", ".*last value may be cut off"),
    ],
)
def test_what_the_reader_says(read, caplog, content, said):
    read(content)
    assert re.fullmatch(said, "".join(caplog.messages))


@pytest.mark.parametrize("cores", [1, 4])
def test_many_blocks_unsorted_with_duplicates(read, monkeypatch, cores):
    monkeypatch.setattr(pipeline, "usable_cores", lambda: cores)
    rows = np.random.default_rng(0).integers(1, 300, (200_000, 3))
    content = "".join(f"{i} {j} {value}\n" for i, j, value in rows.tolist())
    expected = np.zeros((299, 299))
    np.add.at(expected, (rows[:, 0] - 1, rows[:, 1] - 1), rows[:, 2])
    assert np.array_equal(read(content, format="dense"), expected)
    with pytest.raises(tc.Error, match="line 200001: "):
        read(content + "1 1\n" + content)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes here")
@pytest.mark.parametrize("name", ["x.tns", "x.npz", "x.mat", "x.mtx.xz", "x.csv"])
def test_pipe(tmp_path, read, name):
    tc.write(tmp_path / name, read(BODY))
    content = (tmp_path / name).read_bytes()
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
    assert entries(tc.read(pipe)) == ENTRIES


# The options that settle the doubt about a file, and the cause of its refusal without them.
DOUBTFUL = {
    "splatt/small4_zeroidx.tns": ({"index_base": (1, 1, 1, 0)}, "index_base"),
    "taco/d432.ttx": ({"ignore_extra": True}, "expected 24 values and found 32.*ignore_extra"),
    "pyttb/matrix.tns": ({"order": "C"}, "ambiguous.*order="),
}


def test_files_of_other_tools(shared):
    folder = shared / "data" / "formats"
    rows = list(csv.DictReader((folder / "expected.tsv").read_text().splitlines(), delimiter="\t"))
    assert len(rows) == len(list(folder.glob("*/*")))
    for row in rows:
        path, (options, cause) = folder / row["path"], DOUBTFUL.get(row["path"], ({}, None))
        if cause:
            with pytest.raises(tc.Error, match=cause):
                tc.read(path)
        tensor = tc.read(path, **options)
        is_dense = isinstance(tensor, np.ndarray)
        assert is_dense == bool(re.search(r"array|^\w+ (k?tensor|matrix)$", row["kind"])), path
        assert "x".join(map(str, tensor.shape)) == row["shape"], path
        if is_dense:
            values, places = tensor.ravel().tolist(), range(tensor.size)
        else:
            values = tensor.values.tolist()
            places = np.ravel_multi_index(tensor.coords, tensor.shape).tolist()
            assert tensor.nnz == int(row["stored"]), path
        figures = {
            "nonzeros": np.count_nonzero(values),
            "sum": sum(values),
            "fro_norm": sum(abs(value) ** 2 for value in values) ** 0.5,
            "weighted_sum": sum(v * (n + 1) for v, n in zip(values, places, strict=True)),
        }
        for name, figure in figures.items():
            expected = (
                int(row[name])
                if isinstance(figure, int)
                else pytest.approx(complex(row[name]), rel=1e-11)
            )
            assert figure == expected, (path, name)


def test_a_base_for_each_mode_and_labels(read):
    tensor = read("0 2 5\n", index_base=[0, 1], labels={"who": ["Ada", "Bo"], "day": [7, 8, 9]})
    assert (tensor.shape, entries(tensor)) == ((2, 3), {(0, 1): 5})
    assert tensor.labels["day"].tolist() == [7, 8, 9]


@pytest.mark.parametrize(
    ("progress", "terminal", "wait", "shown"),
    [
        (None, True, 0, True),
        (None, True, 60, False),
        (None, False, 0, False),
        (True, False, 0, True),
        (False, True, 0, False),
    ],
)
def test_progress(read, capsys, monkeypatch, progress, terminal, wait, shown):
    monkeypatch.setattr("tcompiler.io.progress.QUIET_SECONDS", wait)
    monkeypatch.setattr("sys.stderr.isatty", lambda: terminal)
    assert entries(read(BODY, progress=progress)) == ENTRIES
    out, err = capsys.readouterr()
    assert out == ""
    assert "x.tns: 100%" in err if shown else err == ""


@needs_data
def test_real_tensor():
    tensor = tc.read(DATA / "sparse" / "flights-5d.tns.gz")
    assert (tensor.shape, tensor.nnz) == ((4043, 3, 104, 12, 19), 270_780)
    assert (tensor.values.sum(), (tensor.values**2).sum()) == (334_264, 512_090)
