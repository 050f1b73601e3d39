"""Files whose rows are samples: tables of numbers, and matrices."""

import gzip
import io

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.io import samples
from tcompiler.io.options import Options

ROWS = [[1.5, -2, 300], [4, 0.25, 6e-3], [7, 8, 9.5]]
BODY = "1.5,-2,300\n4,0.25,6e-3\n7,8,9.5\n"
NAMED = "a,b c,d\n" + BODY
NAMES, NUMBERS = ["a", "b c", "d"], ["0", "1", "2"]


@pytest.fixture
def load(tmp_path):
    def call(content, name="x.csv", header=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with samples.open_samples(tmp_path / name, Options(**options), header, False) as file:
            parts = [tc.asarray(part, "dense") for part in file.parts]
        return file.names, np.concatenate(parts).tolist()

    return call


def saved(**options):
    np.savetxt(buffer := io.StringIO(), ROWS, **options)
    return buffer.getvalue()


def indexed(labels, separator):
    lines = BODY.replace(",", separator).splitlines(keepends=True)
    return "".join(label + separator + line for label, line in zip(labels, lines, strict=True))


YEARS = ["2019", "2020", "2021"]
FORMS = {
    "plain": (BODY, NUMBERS),
    "names": (NAMED, NAMES),
    "Excel": ("\ufeff" + NAMED.replace("\n", "\r\n") + ",,\r\n\r\n", NAMES),
    "a mark before a number": ("\ufeff" + BODY.rstrip(), NUMBERS),
    "UTF-16": (NAMED.replace(",", "\t").encode("utf-16"), NAMES),
    "semicolons": (NAMED.replace(",", ";"), NAMES),
    "decimal commas": (NAMED.replace(",", ";").replace(".", ","), NAMES),
    "decimal commas alone": (BODY.replace(",", ";").replace(".", ","), NUMBERS),
    "quotes": ('"' + NAMED.replace(",", '","').replace("\n", '"\n"')[:-1], NAMES),
    "gzip": (gzip.compress(NAMED.encode()), NAMES),
    "blanks": (NAMED.replace(",", " , "), NAMES),
    "a trailing separator": (NAMED.replace("\n", ",\n"), NAMES),
    "the same alone": (BODY.replace("\n", ",\n"), NUMBERS),
    "titles": ("sep=,\nMeasurements,,\nof May,,\n\n" + NAMED, NAMES),
    "a title apart": ("Measurements\n\n" + BODY, NUMBERS),
    "comments": ("# made, by hand\n" + NAMED + "# end\n", NAMES),
    "an index": (",a,b c,d\n" + "".join(f"7,{line}\n" for line in BODY.split()), NAMES),
    "numbered columns": ("0,1,2\n" + saved(delimiter=","), NUMBERS),
    "quoted years": ('"2019","2020","2021"\n' + BODY, YEARS),
    "an index saved twice": ("Unnamed: 0,a,b c,d\n" + indexed("012", ","), NAMES),
    "the same above years": ("Unnamed: 0,2019,2020,2021\n" + indexed("012", ","), YEARS),
    "write.table": ('"a" "b c" "d"\n' + indexed(['"1"', '"2"', '"3"'], " "), NAMES),
    "write.table with years": (
        '"2019" "2020" "2021"\n' + indexed(['"u v"', '"w"', '"x"'], " "),
        YEARS,
    ),
    "write.table with commas": ('"a","b c","d"\n' + indexed(['"1"', '"2"', '"3"'], ","), NAMES),
    "write.table with tabs": ("a\tb c\td\n" + indexed("uvw", "\t"), NAMES),
    "to_string": ("     x   y   z\n" + indexed("074", "   "), ["x", "y", "z"]),
    "to_string without names": ("     0   1   2\n" + indexed("012", "   "), NUMBERS),
    "savetxt": (saved(), NUMBERS),
    "savetxt with names": (saved(delimiter=",", header="a,b c,d"), NAMES),
    "aligned": (saved(fmt="%12.4f", header="x y z", footer="the end"), ["x", "y", "z"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_a_table(load, chunking, form):
    content, names = FORMS[form]
    assert load(content) == (names, ROWS)


def test_one_column(load):
    assert load("1\n2.5\n") == (["0"], [[1], [2.5]])
    assert load("body mass\n1\n2.5\n") == (["body mass"], [[1], [2.5]])
    assert load("mass\n1,5\n2,5\n", decimal=",") == (["mass"], [[1.5], [2.5]])


def test_choosing_columns(load):
    assert load(NAMED, columns=("D", "0")) == (["d", "a"], [[300, 1.5], [6e-3, 4], [9.5, 7]])
    assert load(BODY, columns=("1:",))[1] == [row[1:] for row in ROWS]
    assert load("1,2,red\n3,4,blue\n", columns=(":2",))[1] == [[1, 2], [3, 4]]
    assert load('x,note\n1,"a,\nb"\n3,\n', columns=("x",))[1] == [[1], [3]]
    assert load("x,2020\n1,2\n", columns=("x", "2020")) == (["x", "2020"], [[1, 2]])


def test_the_header_can_be_stated(load):
    assert load(BODY, header=True) == (["1.5", "-2", "300"], ROWS[1:])
    assert load("0,1\n2.5,3.5\n", header=False)[1] == [[0, 1], [2.5, 3.5]]
    assert load("0,1\n2,3\n")[1] == [[0, 1], [2, 3]]


def test_a_doubtful_first_row_is_pointed_out(load, caplog):
    for content, doubtful in [
        ("3,2,1\n1.5,2.5,3.5\n", True),
        ("2019,2020,2021\n5,3,4\n7,9,2\n", True),
        ("400.5,401,401.5\n0.3,0.2,0.4\n", True),
        ("1,2,3\n4,5,6\n", False),
        (BODY, False),
        ("0.1,0.3,0.4\n0.3,0.2,0.4\n", False),
        ('"1,5","2,5"\n3,"4,5"\n', False),
        ('"1","2"\n"3",NA\n"5","6"\n', False),
    ]:
        caplog.clear()
        assert load(content, missing="drop")[0][0] == "0"
        assert ("taken as a sample" in caplog.text) == doubtful, content


def test_options_settle_doubt(load):
    years, rows = "2019,2020\n1.5,2.5\n3.5,4.5\n", [[1.5, 2.5], [3.5, 4.5]]
    assert load(years, header=True) == (YEARS[:2], rows)
    assert load(years, header=False)[1] == [[2019, 2020], *rows]
    assert load("1,5 2,5\n3,5 4,5\n", decimal=",")[1] == rows
    assert load('"a" "b"\n"1" 1,5 2,5\n"2" 3,5 4,5\n', decimal=",") == (["a", "b"], rows)
    assert load("Unnamed: 0,a\n7,1\n", columns=("Unnamed: 0",))[1] == [[7]]


def test_rounded_integers_are_pointed_out(load, caplog):
    load("t\n1700000000000000000\n")
    assert not caplog.text
    load("t\n1700000000000000001\n")
    assert "in column 't' are rounded" in caplog.text


def test_incomplete_rows_can_be_dropped(load, caplog):
    assert load("a,b\n1,\n2,3\nNA,4\nnan,5\n", missing="drop")[1] == [[2, 3]]
    assert "left out 3 rows" in caplog.text


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (NAMED + "1,,3\n", {}, "line 5: the cell in column 'b c' is missing"),
        (NAMED + "1,2,NaN\n", {}, "line 5: the cell in column 'd' is missing"),
        ("1,,\n" + BODY, {}, "line 1: the cell in column '1' is missing"),
        (NAMED + "\n1,2,3 kg\n", {}, "line 6: '3 kg' in column 'd' is not a number"),
        (NAMED + "1,2\n", {}, "line 5: expected 3 cells and found 2"),
        (BODY + "1,2,3,4\n", {}, "line 4: expected 3 cells and found 4"),
        ("mass\n1,5\n2,5\n", {}, "line 2: '1,5' .* --decimal"),
        ("1,5 2,5\n3 -4,5\n", {}, "line 1: '1,5' .* --decimal"),
        ("a b\n1,5 2,5\n3,5 4,5\n", {}, "line 2: '1,5' .* --decimal"),
        ("2019,2020\n1.5,2.5\n3.5,4.5\n", {}, "line 1: .* --header, or else --no-header"),
        ("a,b\n" + BODY, {}, "line 2: expected 2 cells and found 3"),
        ("a,b\n1,5,2\n2,5,3\n", {}, "line 2: expected 2 cells and found 3"),
        ("Unnamed: 0\n1\n", {}, "no column has a name"),
        (NAMED + '1,"2,3\n', {}, "line 5: a quote in this row is not closed"),
        ("1,x,3\n" + BODY, {}, "line 1: the first row holds both numbers and the text 'x'"),
        ("#DIV/0!,2,3\n" + BODY, {}, "line 1: .*'#DIV/0!'"),
        ("#N/A,2,3\n" + BODY, {}, "line 1: the cell in column '0' is missing"),
        ("1 2\n3  4\n#N/A 5\n", {}, "line 3: the cell in column '0' is missing"),
        ("a,b,c\nm,kg,s\n" + BODY, {}, "line 2: 'm' in column 'a' is not a number"),
        ("a;b\n1,234;5\n", {}, "line 2: '1,234' .* decimal comma"),
        ("", {}, "the table is empty"),
        (NAMED, {"columns": ("e",)}, "no column 'e'; the columns are 'a', 'b c', 'd'"),
        (NAMED, {"columns": ("1:4",)}, "no column 1:4; the file has 3 columns"),
        (NAMED, {"columns": ("a", "0")}, "column 'a' is chosen twice"),
    ],
)
def test_refusals(load, chunking, content, options, message):
    with pytest.raises(tc.Error, match=r"x\.csv.*" + message):
        load(content, **options)


def test_a_table_comes_in_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_PART_BYTES", 1 << 20)
    (tmp_path / "x.csv").write_text(BODY * 100_000)
    with samples.open_samples(tmp_path / "x.csv", Options(), None, False) as file:
        sizes = [len(part) for part in file.parts]
    assert sum(sizes) == 300_000
    assert max(sizes) < 100_000


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.mat", "x.mtx", "x.tns", "x.csv"])
@pytest.mark.parametrize("format", ["dense", "csr"])
def test_tensor_files(load, tmp_path, name, format):
    tc.write(tmp_path / name, tc.asarray(ROWS, "dense" if name == "x.npy" else format))
    assert load(None, name) == (None, ROWS)
    assert load(None, name, columns=("2", "0")) == (["2", "0"], [row[::-2] for row in ROWS])


def test_an_array_is_mapped(load, tmp_path):
    np.save(path := tmp_path / "x.npy", np.asfortranarray(ROWS, ">f8"))
    with samples.open_samples(path, Options(), None, False) as file:
        (part,) = file.parts
    assert isinstance(part, np.memmap)
    assert part.tolist() == ROWS
    assert load(gzip.compress(path.read_bytes()), "x.npy.gz")[1] == ROWS
    with pytest.raises(tc.Error, match="truncated"):
        load(path.read_bytes()[:-1], "cut.npy")
