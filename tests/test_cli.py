"""The command line."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import MTTKRP, mttkrp_by_entries, random_dense, run_python

import tcompiler as tc
from tcompiler.cli import main

FLIGHTS = Path(__file__).parents[1] / "examples" / "data" / "flights.tns.gz"
RANDOM = [MTTKRP, f"X={FLIGHTS}", "B=random", "C=random"]


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return call


def test_run_writes_the_result_and_reports_the_time(command):
    X = tc.read(FLIGHTS)
    factors = [random_dense(extent, 5) for extent in X.shape]
    np.save("B.npy", factors[1])
    np.save("C.npy", factors[2])
    status, out, err = command("run", MTTKRP, f"X={FLIGHTS}", "-o", "M.npy", "B=B.npy", "C=C.npy")
    expected = mttkrp_by_entries(X, factors, 0)
    np.testing.assert_allclose(np.load("M.npy"), expected)
    assert status == 0
    assert out.startswith(f"M: dense 16 x 5 float64; sum {int(expected.sum())}.")
    assert all(step in err for step in ("read X", "plan", "compile", "Compute M", "write M.npy"))


def test_random_operands_follow_the_seed_and_the_sizes(command):
    runs = [command("run", *RANDOM, "--size", "r=3", "--seed", seed)[1] for seed in "112"]
    assert runs[0] == runs[1] != runs[2]
    assert "16 x 3 float32" in command("run", *RANDOM, "--size", "r=3", "--dtype", "float32")[1]


def test_extents_reach_random_operands_through_statements_and_gathers(command):
    source = "T[a,c] = X[a,b,c]; y[s] = T[I[s],k] * v[k]"
    status, out, _ = command("run", source, f"X={FLIGHTS}", "I=random", "v=random", "--size", "s=7")
    assert (status, out[:18]) == (0, "y: dense 7 float64")


def test_numbers_and_several_results(command):
    source = "s = a * X[i,j,k]; Y[i,j] = X[i,j,k]; Z[k,i] = X[i,j,k]"
    status, out, _ = command("run", source, f"X={FLIGHTS}", "a=-2", "-o", "Y=Y.tns")
    assert status == 0
    assert "s = -673552.0" in out
    assert f"Z[0,0] = {tc.read(FLIGHTS).to_dense()[0, :, 0].sum()}" in out
    np.testing.assert_array_equal(tc.read("Y.tns").to_dense(), tc.read(FLIGHTS).to_dense().sum(2))


def test_plan(command):
    arguments = ["plan", *RANDOM, "--size", "r=32", "--threads", "1"]
    assert "r runs in vector lanes" in command(*arguments)[1]
    assert json.loads(command(*arguments, "--json")[1])["threads"] == 1
    assert "def kernel(" in command(*arguments, "--source")[1]
    assert "Convert X to csf(2,1,0)" in command(*arguments, "--format", "X=csf(2,1,0)")[1]


def test_info(command):
    out = command("info", str(FLIGHTS))[1]
    assert all(fact in out for fact in ("16 x 105 x 365", "79,707 entries", "sum 336776"))
    assert "usable cores" in command("info")[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "COMMAND"),
        (["gpc", "x.tns"], "did you mean gcp?"),
        (["draw"], "the commands are run, plan"),
        (["gcp", "x.tns", "--rnak", "2"], "unknown flag --rnak; did you mean --rank?"),
        (["cp", "x.tns", "--rank=2", "--max_iters=3"], "did you mean --max-iters?"),
        (["run", "y[i]", "=", "x[i]", "x=random"], "in quotes"),
        (["run", *RANDOM, "--size", "j=105", "r=2"], "write --size r=2"),
        (["run", "M[i = X[i]"], "^"),
        (["run", *RANDOM], "--size r=N"),
        (["run", *RANDOM[:3], "--size", "r=2"], "missing operand C"),
        (["run", *RANDOM, "D=1", "--size", "r=2"], "unknown operand D"),
        (["run", *RANDOM, "B=1"], "given twice"),
        (["run", *RANDOM, "--size", "r=2,j=3"], "gives it 105"),
        (["run", *RANDOM, "--size", "q=2"], "--size names q"),
        (["run", *RANDOM, "--size", "r=-1"], "whole number"),
        (["run", *RANDOM, "--size", "r=1000000000000"], "bytes"),
        (["run", *RANDOM, "--size", "r=2", "--threads", "0"], "threads"),
        (["run", *RANDOM, "--size", "r=2", "-o", "no/M.npy"], "no/M.npy"),
        (["run", "y[i] = X[i]", f"X={FLIGHTS}"], "3 modes"),
        (["run", "Y[i,j] = X[i,j,k]", f"X={FLIGHTS}", "-o", "Y.npy"], ".tns"),
        (["run", "s = X[i,j]", "X=absent.tns"], "absent.tns"),
        (["run", "s = X[i,j]", "X=ragged.tns"], "line 2"),
        (["run", "s = X[i,j]", "X"], "NAME=VALUE"),
        (["info", "cut.tns.gz"], "cut.tns.gz"),
    ],
)
def test_refusals(command, arguments, cause):
    Path("ragged.tns").write_text("1 1 1.0\n2 2\n3 3 3.0\n")
    Path("cut.tns.gz").write_bytes(FLIGHTS.read_bytes()[:5000])
    status, out, err = command(*arguments)
    assert (status, out) == (2, "")
    assert err.startswith("tcompiler: error: ")
    assert cause in err
    assert sorted(path.name for path in Path().iterdir()) == ["cut.tns.gz", "ragged.tns"]


@pytest.mark.parametrize("words", [[], ["gcp"]])
def test_help_as_a_command(command, words):
    status, out, _ = command("help", *words)
    assert (status, out) == command(*words, "--help")[:2]
    assert out.startswith(" ".join(["usage: tcompiler", *words, "[-h]"]))


def test_help_imports_nothing_heavy():
    code = """
import contextlib, sys, tcompiler.cli
with contextlib.suppress(SystemExit):
    tcompiler.cli.main(["--help"])
print("numpy" in sys.modules)
"""
    assert run_python(code).endswith("\nFalse")


def test_the_main_job_on_a_large_real_tensor(command, shared):
    path = shared / "data" / "sparse" / "sotu-trigrams.tns.gz"
    assert (
        command(
            "run", MTTKRP, f"X={path}", "B=random", "C=random", "--size", "r=32", "-o", "M.npy"
        )[0]
        == 0
    )
    X, rng = tc.read(path), np.random.default_rng(0)
    factors = [None, *(rng.random((extent, 32)) for extent in X.shape[1:])]
    np.testing.assert_allclose(np.load("M.npy"), mttkrp_by_entries(X, factors, 0))


SALES = "shop;item;day;amount\nRome;tea;10;1,5\nOslo;jam;9;2\nRome;tea;9;4\nOslo;;9;1\n"
SUMMED = ["--columns", "shop,item", "--value", "amount", "--decimal", ",", "--missing", "drop"]


def test_convert_keeps_the_tensor_through_every_format(command):
    source, expected = str(FLIGHTS), tc.read(FLIGHTS).to_dense()
    for target in ("x.npz", "x.mat", "x.ttx.gz", "x.csv", "x.tns"):
        status, out, err = command("convert", source, target)
        assert (status, out, err) == (
            0,
            "",
            f"{target}: sparse 16 x 105 x 365 float64, 79,707 entries\n",
        )
        source = target
    assert (
        command("convert", source, "-o", "x.npy", "--format", "dense", "--dtype", "int16")[0] == 0
    )
    assert np.load("x.npy").dtype == np.int16
    assert np.array_equal(np.load("x.npy"), expected)
    assert command("convert", "x.npy", "x.tns", "--format", "coo", "--layout", "mlir")[0] == 0
    assert Path("x.tns").read_text().splitlines()[1:3] == ["3 79707", "16 105 365"]


def test_convert_a_table_and_carry_its_labels(command):
    Path("sales.csv").write_text(SALES)
    assert command("convert", "sales.csv", "x.mtx", *SUMMED, "--save-labels", "x.json")[0] == 0
    assert json.loads(Path("x.json").read_text()) == {
        "shop": ["Oslo", "Rome"],
        "item": ["jam", "tea"],
    }
    assert command("convert", "x.mtx", "x.npz", "--labels", "x.json", "--dtype", "float32")[0] == 0
    assert tc.read("x.npz").to_dense().tolist() == [[2, 0], [0, 5.5]]
    assert "    'shop': 'Oslo', 'Rome'\n" in command("info", "x.npz")[1]
    assert "    'day': 9, 10\n" in command("info", "sales.csv", "--columns", "day")[1]


def test_info_shows_few_labels_and_no_control_characters(command):
    Path("x.csv").write_text(
        "key\n\x1b[31mred\x1b[0m!\n" + "".join(f"k{n:03}\x1bx\n" for n in range(100))
    )
    line = command("info", "x.csv")[1].splitlines()[-1]
    assert line.isprintable()
    assert line.endswith(r"'k002\x1bx', ..., 'k099\x1bx'")


def test_run_takes_tables_and_archives_and_labels_its_results(command):
    Path("sales.csv").write_text(SALES)
    np.savez("prices.npz", old=[1, 1], new=[10, 100])
    program = [
        "Y[j,i] = X[i,j] * p[j]",
        "X=sales.csv",
        "p=prices.npz",
        *SUMMED,
        "--variable",
        "p=new",
    ]
    assert command("plan", *program)[0] == command("run", *program, "-o", "Y.csv")[0] == 0
    assert Path("Y.csv").read_text() == '"item","shop","value"\n"jam","Oslo",20\n"tea","Rome",550\n'


def test_an_index_may_not_pair_different_labels(command):
    Path("a.csv").write_text("from,to\na,b\nb,c\n")
    Path("b.csv").write_text("from,to\nb,c\nc,c\n")
    paths = ["T[i,j] = A[i,j]; s = T[i,j] * A[j,k]", "A=a.csv"]
    assert "--same-labels to,from" in command("run", *paths)[2]
    assert command("run", *paths, "--same-labels", "from,to")[1] == "s = 1.0\n"
    both = ["s = A[i,j] * B[i,j]", "A=a.csv", "B=b.csv"]
    assert "labels differ" in command("run", *both)[2]
    assert command("convert", "a.csv", "a.npz", "--same-labels", "from,to")[0] == 0
    assert command("run", *both, "--labels", "a.npz")[1] == "s = 1.0\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["x.tns"], "name one file to write"),
        (["absent.tns", "y.txt"], "names no format"),
        (["x.tns", "y.npy"], "--format dense"),
        (["x.tns", "y.npz", "--dtype", "int8"], "cannot hold the value 1.5"),
        (["x.tns", "y.npz", "--dtype", "float32"], "cannot hold the value 1e+300"),
        (["x.tns", "y.npz", "--dtype", "half"], "--dtype is one of"),
        (["x.tns", "y.npz", "--save-labels", "y.json"], "has no labels"),
        (["x.tns", "y.npz", "--save-labels", "y.npz"], "JSON"),
        (["x.tns", "y.npz", "--labels", "x.tns"], "has no labels"),
        (["x.tns", "y.npz", "--index-base", "2"], "0 or 1"),
        (["x.tns", "y.npz", "--order", "C", "--order", "F"], "given twice"),
        (["x.tns", "y.npz", "--variable", "A"], "does not apply"),
        (["x.tns", "y.mtx", "--layout", "mlir"], "no layout"),
    ],
)
def test_refused_conversions_write_nothing(command, arguments, cause):
    Path("x.tns").write_text("1 1 1.5\n2 2 1e300\n")
    status, out, err = command("convert", *arguments)
    assert (status, out) == (2, "")
    assert cause in err
    assert [path.name for path in Path().iterdir()] == ["x.tns"]


def test_convert_refuses_integers_that_reading_may_have_rounded(tmp_path, capsys):
    (source := tmp_path / "b.tns").write_text("1 1 9007199254740993\n")
    assert main(["convert", str(source), str(tmp_path / "o.tns"), "--dtype", "int64"]) == 2
    assert "may have rounded" in capsys.readouterr().err
