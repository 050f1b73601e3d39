"""Tables of events."""

import csv
import gzip
import io
import re
from collections import Counter

import numpy as np
import pytest
from file_support import entries
from hypothesis import given
from hypothesis import strategies as st
from support import random_sparse

import tcompiler as tc
from tcompiler.io import pipeline
from tcompiler.io.text import MAX_LINE_BYTES

TABLE = 'user,item,amount\nZoë,"tea, green",1.5\nAda,cake,2\nZoë,"tea, green",-4\n'
SUMS = {("Ada", "cake"): 2, ("Zoë", "tea, green"): -2.5}
CHOSEN = {"columns": ["user", "item"], "value": "amount"}


def separated(mark):
    return TABLE.replace(",", mark).replace(f"tea{mark}", "tea,")


def events(tensor):
    labels = [array.tolist() for array in tensor.labels.values()]
    return {
        tuple(each[n] for each, n in zip(labels, place, strict=True)): value
        for place, value in entries(tensor).items()
    }


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize("options", [CHOSEN, {"value": "amount"}], ids=["columns", "value"])
@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.rstrip(),
        *(TABLE.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n \n", ",\n", "\n,,\n")),
        *map(separated, (";", "\t", "|", " ; ")),
        separated("\t").replace('"', ""),
        separated(";").replace('"', ""),
        TABLE.replace(",", ", ").replace(",  ", ", "),
        "sep=;\n" + separated(";"),
        "Sales,,\n,,\n" + TABLE,
        "Sales of tea, cake\n\n# made: today\n" + TABLE + "# end\n",
        "Who and what,,Sum\n" + TABLE,
        "# " + TABLE,
        TABLE.replace("user,item", '" user ","item"').replace("Ada", '"Ada "').replace("2", '"2"'),
        TABLE.replace("Zoë", "Zoe\u0308", 1).replace(" ", "\xa0", 1).replace("Ada", "Ada\0"),
        TABLE.replace("1.5", "15D-1").replace("-4", "\N{MINUS SIGN}4").replace("2", "+2."),
        *(TABLE.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")),
        gzip.compress(TABLE.encode(), mtime=0),
    ],
)
def test_forms_of_one_table(read, content, options):
    tensor = read(content, "x.csv", **options)
    assert (list(tensor.labels), tensor.shape, events(tensor)) == (["user", "item"], (2, 2), SUMS)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (TABLE.encode("cp1252"), {"encoding": "cp1252"}),
        (TABLE.encode("utf-16-le"), {"encoding": "utf-16-le"}),
        (separated(";").replace(".", ","), {"decimal": ","}),
        (separated(":"), {"separator": ":"}),
        (separated(" "), {}),
        (TABLE.partition("\n")[2], {"names": ["user", "item", "amount"]}),
        (TABLE.replace("user,item,amount", "USER,Item,Amount"), {}),
        (TABLE + "Bo,,1\nCy,jam,\nDi,jam,NA\nTotal,,0.5\n", {"missing": "drop"}),
    ],
)
def test_options(read, content, options):
    tensor = read(content, "x.dat", **CHOSEN, **options)
    assert (tensor.shape, events(tensor)) == ((2, 2), SUMS)


@pytest.mark.parametrize(
    ("content", "name", "options", "expected"),
    [
        ("a,b\nx,y\nx,y\nz,y\n", "x.txt", {}, {("x", "y"): 2, ("z", "y"): 1}),
        ("word\nto be\nor not\nto be\n", "x.csv", {}, {("or not",): 1, ("to be",): 2}),
        ("count,a\n2,x\n3,x\n", "x.csv", {}, {("x",): 5}),
        (",a,b\n0,x,y\n1,x,y\n", "x.csv", {}, {("x", "y"): 2}),
        ("a,b,c\nx,y,\n", "x.csv", {"columns": ["b", "a"]}, {("y", "x"): 1}),
        ("a,b,value\n7,0,2\n", "x.csv", {"value": "value"}, {(7, 0): 2}),
        ('a\tb\n"Fats" Waller\t5" nail\n', "x.tsv", {}, {('"Fats" Waller', '5" nail'): 1}),
        (
            'a,b\n"say ""hi""\r\nnow",#1\n#2,NA\n',
            "x.csv",
            {},
            {('say "hi"\nnow', "#1"): 1, ("#2", "NA"): 1},
        ),
    ],
)
def test_counting(read, content, name, options, expected):
    tensor = read(content, name, **options)
    assert (tensor.dtype, events(tensor)) == (np.float64, expected)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("i,j,value\n2,3,5\n", {}),
        ("2,3,5\n", {}),
        (",i,j,value\n0,2,3,5\n", {}),
        ('"","i","j","value"\n"1",2,3,5\n', {}),
        ("i,j,value\n2,3,5\n,,\n", {}),
        ("i,j,value,\n2,3,5,\n", {}),
        ("value,i,j\n2,2,3\n3,2,3\n", {}),
        ("Title\ni,j,value\n1,2,5\n", {"index_base": 0}),
        ("sep=;\ni;j;value\n2;3;5,0\n", {"decimal": ","}),
        ("row;column;rating\n1;2;5\n", {"index_base": 0}),
        ("sptensor\n2\n2 3\n1\n2 3 5\n", {}),
    ],
)
def test_coordinates_in_a_csv_file_are_not_labels(read, content, options):
    tensor = read(content, "x.csv", **options)
    assert (tensor.labels, entries(tensor)) == (None, {(1, 2): 5})


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        ("10 9 -1 9.0", [-1, 9, 10]),
        ("2.5 10 1e-03", [0.001, 2.5, 10.0]),
        ("2.000e+00 1.000e+01", [2, 10]),
        ("9007199254740993 9007199254740992", [2**53, 2**53 + 1]),
        ("9223372036854775808 1", ["1", "9223372036854775808"]),
        ("02134 2134 10001", ["02134", "10001", "2134"]),
        ("1.10 1.1 1.2", ["1.1", "1.10", "1.2"]),
        ("12E3 5", ["12E3", "5"]),
        ("b B a 10 9 nan é", ["10", "9", "B", "a", "b", "nan", "é"]),
    ],
)
def test_type_and_order_of_labels(read, cells, labels):
    for order in (cells.split(), cells.split()[::-1]):
        tensor = read("\n".join(["key", *order]), columns=["key"])
        assert repr(tensor.labels["key"].tolist()) == repr(labels)
        assert tensor.values.sum() == len(order)


def test_given_labels_fix_order_and_shape(read):
    labels = {"month": ["Jan", "Feb", "Mar"], "hour": range(24)}
    tensor = read("month,hour\nFeb,07\nJan,23\nFeb,7.0\n", "x.csv", labels=labels)
    assert (tensor.shape, entries(tensor)) == ((3, 24), {(0, 23): 1, (1, 7): 2})
    other = read("month,hour\nMay,1\nMar,2\n", "x.csv", labels=tensor.labels, missing="drop")
    assert (other.shape, entries(other)) == ((3, 24), {(2, 2): 1})
    assert read("month,hour\n", "x.csv", labels=labels).shape == (3, 24)


def test_dropped_rows_leave_no_labels(read):
    tensor = read("a,b\nNA,10\nm,null\nz,9\n", "x.csv", missing="drop")
    assert (tensor.shape, events(tensor)) == ((2, 2), {("NA", 10): 1, ("z", 9): 1})


def test_columns_that_share_labels(read):
    tensor = read("from,by,to\nb,bus,c\na,car,b\n", "x.csv", same_labels=["from", "to"])
    assert tensor.labels["from"].tolist() == tensor.labels["to"].tolist() == ["a", "b", "c"]
    assert entries(tensor) == {(0, 1, 1): 1, (1, 0, 2): 1}


@pytest.mark.usefixtures("chunking")
@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (TABLE + "Bo,,1\n", CHOSEN, "line 5: .*'item' is missing.*missing=\"drop\""),
        (TABLE + '"B\no",jam,1\nBo,jam,n/a\n', CHOSEN, "line 7: .*'amount' is missing"),
        (TABLE + "Bo,jam\n", CHOSEN, "line 5: expected 3 cells and found 2"),
        (TABLE + "Bo,jam,1,5\n", CHOSEN, "line 5: expected 3 cells and found 4"),
        (TABLE + "Bo,jam, red,\n", {"columns": "item"}, "line 5: expected 3 cells and found 4"),
        (TABLE + 'Bo,jam,"1,5"\n', CHOSEN, "line 5: '1,5' .*decimal comma"),
        (TABLE + 'Bo,jam,"1,234.5"\n', CHOSEN, "line 5: .*thousands"),
        (TABLE + "Bo,jam,1_0\n", CHOSEN, "line 5: '1_0' .*not a number"),
        (TABLE + "Bo,jam,#REF!\n", CHOSEN, "line 5: '#REF!' .*not a number"),
        (TABLE + "Bo,jam,2e\n", CHOSEN | {"missing": "drop"}, "line 5: '2e' .*not a number"),
        (TABLE, CHOSEN | {"decimal": ","}, "line 2: '1.5' .*not a number"),
        (TABLE + 'Bo,"jam,1\nCy,jam,1\n', CHOSEN, "line 5: a quote .* not closed"),
        (TABLE + 'Bo,"jam,1\nCy,"jam",1\n', CHOSEN, "line 5: text follows a closing quote"),
        (TABLE.encode("cp1252"), CHOSEN, "line 2: .*not UTF-8.*encoding="),
        (TABLE.encode("utf-16-le"), CHOSEN, "UTF-16"),
        (TABLE, {"columns": ["who"]}, "no column 'who'; the columns are 'user', 'item', 'amount'"),
        (TABLE, {"columns": ["user", "user"]}, "chosen twice"),
        (TABLE, {"columns": ["user"], "value": "user"}, "chosen twice"),
        (TABLE, CHOSEN | {"labels": {"user": ["Zoë"]}}, "line 3: 'Ada' is not among the labels"),
        (TABLE, CHOSEN | {"labels": {"user": ["a", "a"]}}, "not distinct"),
        (TABLE, CHOSEN | {"shape": (3, 3)}, r"labels give shape \(2, 2\)"),
        (TABLE, {"missing": "skip"}, '"refuse" or "drop"'),
        (TABLE, {"separator": ";;"}, "one ASCII character"),
        (TABLE, {"columns": [0]}, "names of columns"),
        ("a,b\nx,y\nz,w\n", {"columns": ["x", "y"]}, "no column 'x'"),
        ("a,b\nx,y,z\nu,v,w\n", {}, "line 2: expected 2 cells and found 3"),
        ("a,b\nx,1\ny,NA\n", {"columns": ["a", "b"]}, "line 3: .*'b' is missing"),
        ("a,a\nx,y\n", {"missing": "drop"}, "2 columns are named 'a'"),
        ("Ada,tea,3\nBo,jam,4\n", {"missing": "drop"}, "line 1: expected the names.*names="),
        ("user,item\n1,2\n", {}, "every column holds numbers.*columns=.*index_base="),
        ("Title\ni,j,value\n0,2,3\n", {}, "column 'i' are not whole numbers from 1 up"),
        ("user,item\n", {"columns": "user"}, "no rows"),
        ("", {"columns": "user"}, "empty"),
    ],
)
def test_refusals(read, content, options, cause):
    with pytest.raises(tc.Error, match=cause):
        read(content, "x.csv", **options)


def test_limits(read):
    with pytest.raises(tc.Error, match=r"line 3: a quote .* not closed"):
        read('a\nx\n"' + "y\n" * MAX_LINE_BYTES + '"\n', "x.csv")
    with pytest.raises(tc.Error, match=r"line 3: .*longer than the limit"):
        read("a\nx\n" + "y" * 5000, "x.csv")
    with pytest.raises(tc.Error, match="65 modes"):
        read((",".join(f"c{n}" for n in range(65)) + "\n") * 2, "x.csv")


@pytest.mark.parametrize(
    ("content", "options", "said"),
    [
        (TABLE, CHOSEN, None),
        (TABLE, {}, "the modes are 'user', 'item', 'amount', and rows are counted"),
        (
            TABLE.replace("amount", "value"),
            {},
            "the modes are 'user', 'item', and 'value' is summed",
        ),
        ("Sales\na,b\nx,y\n", {}, "line 2 is taken as the names"),
        (TABLE.replace("amount", "count"), {"columns": "user"}, "rows are counted"),
        (TABLE + ",,1\n", CHOSEN | {"missing": "drop"}, "left out 1 row"),
        (TABLE + "Total,,9\n", {"columns": "user"}, "line 5 looks like totals"),
        ("a\nAda\nBo\nADA.\n", {}, "'Ada' and 'ADA.' in column 'a' look alike"),
        ("a\n31/01/2024\n1/2/2024\n", {}, "dates in column 'a' are sorted as text"),
        ("user,item,value\n7,9,1\n", {}, "read as coordinates"),
        ("a\n1.1\n1.10\n", {}, "to keep '1.1' and '1.10' apart"),
        ("Ada,tea\nAda,jam\n", {}, "'Ada' is both a column's name and its label"),
        (TABLE, CHOSEN | {"format": "dense"}, "labels are dropped"),
    ],
)
def test_what_the_reader_says(read, caplog, content, options, said):
    read(content, "x.csv", **options)
    # Without options, the choice of columns is reported last.
    guessed = not options and not re.search("the modes are|coordinates", said)
    expected = [said] * bool(said) + ["the modes are"] * guessed
    assert all(part in message for part, message in zip(expected, caplog.messages, strict=True))


LABEL = st.text('ab1 ,;"\n\t#é', max_size=6).map(lambda text: f"<{text}>")


@given(
    rows=st.lists(st.tuples(LABEL, LABEL, st.integers(-9, 9)), min_size=1, max_size=20),
    separator=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_any_table_that_python_writes(tmp_path_factory, rows, separator, quoting):
    path, expected = tmp_path_factory.getbasetemp() / "any.csv", Counter()
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator, quoting=quoting).writerows(
            [("a", "b", "value"), *rows]
        )
    for a, b, value in rows:
        expected[a, b] += value
    assert events(tc.read(path)) == dict(expected)
    tc.write(path, tc.read(path))
    assert events(tc.read(path)) == dict(expected)


@pytest.mark.parametrize("cores", [1, 4])
def test_many_blocks_and_labels(read, monkeypatch, cores):
    monkeypatch.setattr(pipeline, "usable_cores", lambda: cores)
    numbers = np.random.default_rng(0).integers(40_000, size=(100_000, 2)).tolist()
    rows = [(f"user {a}", "x,\n" * (b % 9) + "y", b) for a, b in numbers]
    csv.writer(text := io.StringIO()).writerows([("a", "b", "value"), *rows])
    expected = Counter()
    for a, b, value in rows:
        expected[a, b] += value
    assert events(read(text.getvalue(), "x.csv")) == dict(expected)
    last = text.getvalue().count("\n") + 1
    with pytest.raises(tc.Error, match=f"line {last}: expected 3 cells"):
        read(text.getvalue() + "a,b\n", "x.csv")


@pytest.mark.parametrize("name", ["x.csv", "x.tsv", "x.csv.gz"])
@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float32", "float64"])
def test_tables_round_trip(tmp_path, name, dtype):
    path, tensor = tmp_path / name, random_sparse((3, 4), 60, dtype=dtype)
    for plain in (tensor, tensor.to_dense()):
        tc.write(path, plain)
        assert np.array_equal(tc.read(path).to_dense(), tensor.to_dense())
    for first in (["a b", 'c"', "d,\te"], [-5, 0, 2024], [0.1, 0.5, 2.0]):
        labelled = tensor.with_labels({"first": first, "year": range(2020, 2024)})
        tc.write(path, labelled)
        assert events(tc.read(path)) == events(labelled)


def test_the_text_of_a_table(tmp_path, caplog):
    tensor = tc.sparse([[1], [0]], [2.5], (2, 1))
    tc.write(path := tmp_path / "x.csv", tensor)
    assert path.read_text() == "mode_0,mode_1,value\n2,1,2.5\n"
    tc.write(path, tensor.with_labels({"who": ["unused", "=1+1"], "year": [2024]}))
    assert path.read_text() == '"who","year","value"\n"=1+1","2024",2.5\n'
    assert "labels of 'who' that have no entry" in caplog.messages[0]
    assert "a spreadsheet would run '=1+1'" in caplog.messages[1]


def test_an_index_that_pandas_saved_twice_is_no_mode(read, caplog):
    assert read("Unnamed: 0,shop,item\n0,a,x\n1,b,x\n", "x.csv").shape == (2, 1)
    assert "column 1 has no name" in caplog.text
