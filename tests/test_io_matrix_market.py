"""Matrix Market files."""

import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from file_support import assert_damage_is_refused_or_harmless, entries
from support import dense

import tcompiler as tc

GENERAL = "%%MatrixMarket matrix coordinate real general\n% note\n2 3 2\n1 1 5\n2 3 -1.5\n"


def file(kind, body):
    return f"%%MatrixMarket {kind}\n" + body.replace(" / ", "\n") + "\n"


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize(
    "content",
    [
        GENERAL,
        GENERAL.upper(),
        GENERAL.rstrip(),
        GENERAL.replace("\n", "\r\n\r\n"),
        GENERAL.replace(" ", "\t"),
        GENERAL.replace(" ", ","),
        GENERAL.replace("-1.5", "-15D-1").replace("1 1 5", "1.0 1e0 5"),
        GENERAL.replace("2 3 2\n", "2 3 2\nrow col value\n"),
        GENERAL[1:],
        "\n# exported\n" + GENERAL,
        GENERAL.encode("utf-16"),
        GENERAL.encode("utf-8-sig"),
        gzip.compress(GENERAL.encode(), mtime=0),
    ],
)
def test_forms_of_one_file(read, content):
    tensor = read(content, "x.mtx")
    assert (tensor.shape, entries(tensor)) == ((2, 3), {(0, 0): 5, (1, 2): -1.5})


@pytest.mark.parametrize(
    ("kind", "body", "dtype", "expected"),
    [
        ("matrix array real general", "2 2 / 1 / 2 / 3 / 4", "f8", [[1, 3], [2, 4]]),
        ("matrix array double symmetric", "2 2 / 1 / 2 / 3", "f8", [[1, 2], [2, 3]]),
        ("matrix array integer skew-symmetric", "2 2 / 4", "i8", [[0, -4], [4, 0]]),
        (
            "matrix array complex hermitian",
            "2 2 / 1 0 / 2 1 / 3 0",
            "c16",
            [[1, 2 - 1j], [2 + 1j, 3]],
        ),
        ("matrix coordinate pattern symmetric", "2 2 2 / 1 1 / 2 1", "f8", [[1, 1], [1, 0]]),
        ("matrix coordinate real symmetric", "2 2 2 / 1 2 3 / 1 2 4", "f8", [[0, 7], [7, 0]]),
        ("matrix coordinate real hermitian", "2 2 1 / 2 1 3", "f8", [[0, 3], [3, 0]]),
        ("matrix coordinate real symmetric", "1 1 0", "f8", [[0]]),
        (
            "vector coordinate unsigned-integer general",
            f"2 1 / 2 {2**64 - 1}",
            "u8",
            [0, 2**64 - 1],
        ),
        ("vector array real general", "2 / 1 / 2", "f8", [1, 2]),
        ("tensor array real general", "2 1 2 / 1 / 2 / 3 / 4", "f8", [[[1, 3]], [[2, 4]]]),
        ("tensor coordinate pattern general", "1 2 1 1 / 1 2 1", "f8", [[[0], [1]]]),
    ],
)
def test_kinds_under_any_name(read, kind, body, dtype, expected):
    tensor = read(file(kind, body), "x.txt")
    assert (tensor.dtype, dense(tensor).tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("2 2 1\n1 1 1\n", "line 1: .*banner is missing"),
        (file("matrix coordinate real", "2 2 0"), "line 1: the banner has 4 words"),
        (file("matrix coordinate text general", "2 2 0"), "field 'text' is unknown"),
        (file("matrix array pattern general", "2 2"), "cannot be a pattern"),
        (file("matrix coordinate real general", ""), "ends before the sizes"),
        (file("matrix coordinate real general", "2 2"), "line 2: expected 3 fields"),
        (file("matrix coordinate real general", "2 2 2 / 1 1 1"), "expected 2 entries and found 1"),
        (file("matrix coordinate real general", "2 2 0 / 1 1 1"), "expected 0 entries and found 1"),
        (file("matrix coordinate real general", f"2 2 {10**18} / 1 1 1"), "and found 1"),
        (file("matrix coordinate real general", "2 2 1 / 0 1 1"), "line 3: .*index_base=0"),
        (file("matrix coordinate real general", "2 2 1 / 1 3 1"), "3 in mode 1 .* size 2"),
        (file("matrix coordinate real general", "2 2 1 / 1 1 1,5"), "decimal comma"),
        (file("matrix coordinate integer general", "2 2 1 / 1 1 1.5"), "not a whole number"),
        (file("matrix coordinate pattern general", "2 2 1 / 1 1 1"), "expected 2 fields"),
        (file("matrix coordinate real symmetric", "2 3 0"), "only a square matrix"),
        (file("tensor coordinate real symmetric", "2 2 2 0"), "only a square matrix"),
        (
            file("matrix coordinate real symmetric", "3 3 3 / 2 1 1 / 3 2 1 / 2 3 1"),
            r"both \(3, 2\)",
        ),
        (file("matrix coordinate real skew-symmetric", "2 2 1 / 2 2 1"), r"zero.*\(2, 2\)"),
        (file("matrix array complex hermitian", "1 1 / 1 1"), r"is real.*\(1, 1\)"),
        (file("matrix array integer skew-symmetric", f"2 2 / {-(2**63)}"), "negated"),
        (file("vector coordinate integer general", f"1 2 / 1 {2**63 - 1} / 1 1"), "add up to more"),
        (file("matrix array real general", "999999999 999999999 / 1"), "and found 1"),
        (file("matrix array real symmetric", "999999999 999999999 / 1"), "and found 1"),
        (file("matrix array real general", "1 1 / 1 / 2"), "found 2.*ignore_extra"),
    ],
)
def test_refusals(read, content, cause):
    with pytest.raises(tc.Error, match=rf"x\.mtx.*{cause}"):
        read(content, "x.mtx")


def test_damage(read):
    content = file("matrix coordinate complex hermitian", "3 3 2 / 1 1 1 0 / 3 2 1 1").rstrip()
    assert_damage_is_refused_or_harmless(read, content.encode(), "x.mtx")


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.coo_array])
def test_files_that_scipy_writes(tmp_path, symmetry, store):
    rng = np.random.default_rng(0)
    half = rng.normal(size=(9, 18)).view(complex) * (rng.random((9, 9)) < 0.3)
    image = {
        "general": 0,
        "symmetric": half.T,
        "skew-symmetric": -half.T,
        "hermitian": half.T.conj(),
    }
    matrix = half + image[symmetry]
    scipy.io.mmwrite(tmp_path / "x.mtx", store(matrix), symmetry=symmetry)
    assert np.array_equal(dense(tc.read(tmp_path / "x.mtx")), matrix)


def test_version_1(read):
    stamp = "% tcompiler version=1 shape=(3) dtype=int8 entries=1"
    tensor = read(file("matrix coordinate integer general", stamp + " / 3 1 1 / 2 1 -7"))
    assert (tensor.dtype, tensor.to_dense().tolist()) == ("int8", [0, -7, 0])
