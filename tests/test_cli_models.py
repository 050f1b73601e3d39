"""The commands `cp`, `gcp` and `tucker`, and model files in the other commands."""

import inspect
import itertools
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from test_cli import command  # noqa: F401

import tcompiler as tc
from tcompiler.cli.arguments import parse_arguments

# ruff: noqa: F811

SAMPLE = Path(__file__).parent / "samples" / "model-1-cp.npz"
LABELS = {"who": ["Ada", "Bo", "Cy", "Di"], "what": ["cake", "milk", "tea"], "day": [1, 2, 3, 4, 5]}
COUNTS = np.random.default_rng(0).poisson(2, (4, 3, 5)).astype(float)
RUNS = {
    "cp": ["--tol", "0", "--max-iters"],
    "gcp": ["--loss", "poisson", "--epoch-iters", "5", "--max-fails", "99999", "--max-epochs"],
    "tucker": ["--tol", "0", "--init", "random", "--max-iters"],
}


def table(path, counts):
    cells = zip(itertools.product(*LABELS.values()), counts.ravel().astype(int), strict=True)
    rows = [",".join(map(str, cell)) for cell, count in cells for _ in range(count)]
    Path(path).write_text("\n".join(["who,what,day", *rows[::-1]]))


@pytest.fixture
def fit(command):
    table("events.csv", COUNTS)

    def call(name, *flags, input="events.csv"):
        status, out, err = command(name, input, "--rank", "2", "-o", "model.npz", *flags)
        assert status == 0, err
        assert out.startswith("model.npz: ")
        return tc.read("model.npz")

    return call


def assert_same_factors(found, expected):
    np.testing.assert_equal(found.factors, expected.factors)
    assert (found.fit, found.loss) == (expected.fit, expected.loss)
    assert len(found.history) == len(expected.history)


@pytest.mark.parametrize("name", RUNS)
def test_every_option_of_a_function_is_a_flag(name):
    parameters = inspect.signature(getattr(tc, name)).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    flags = parse_arguments([name, "x", "--rank", "1"]).options
    assert {*flags, "progress", "target"} == keywords


@pytest.mark.parametrize("name", RUNS)
def test_a_resumed_run_ends_as_an_unbroken_one(name, fit):
    unbroken = fit(name, *RUNS[name], "5")
    assert {mode: list(labels) for mode, labels in unbroken.labels.items()} == LABELS
    first = fit(name, *RUNS[name], "2", "--checkpoint", "run")
    resumed = fit(name, *RUNS[name], "5", "--checkpoint", "run")
    assert_same_factors(resumed, unbroken)
    assert resumed.history[:2] == first.history


def test_the_command_is_the_function(fit):
    expected = tc.cp(tc.read("events.csv"), 2, seed=3)
    assert_same_factors(fit("cp", "--seed", "3", "--plot", "x.png"), expected)
    assert Path("x.png").stat().st_size
    again = fit("cp", "--init", "model.npz", "--max-iters", "1")
    assert again.fit >= expected.fit
    assert fit("tucker", "--modes", "day,0", "--max-iters", "0").modes == (2, 0)


def test_masks_and_labels_of_a_dense_file(fit):
    observed = np.arange(COUNTS.size).reshape(COUNTS.shape) % 7 > 0
    np.save("gaps.npy", np.where(observed, COUNTS, np.nan))
    np.save("mask.npy", observed)
    tc.write("known.tns", tc.sparse(np.nonzero(observed), COUNTS[observed]))
    table("mask.csv", observed)
    Path("labels.json").write_text(json.dumps(LABELS))
    expected = tc.cp(COUNTS, 2, mask=observed, seed=0, max_iters=3)
    for input, mask in [
        ("gaps.npy", "finite"),
        ("gaps.npy", "mask.npy"),
        ("gaps.npy", "mask.csv"),
        ("known.tns", "stored"),
    ]:
        model = fit(
            "cp", "--mask", mask, "--max-iters", "3", "--labels", "labels.json", input=input
        )
        assert model.fit == pytest.approx(expected.fit)
        assert list(model.labels) == list(LABELS)


def test_ctrl_c_writes_the_model_and_exits_130(fit):
    fit("cp", *RUNS["cp"], "1")
    flags = ["--rank", "2", "-o", "kept.npz", "--checkpoint", "run", *RUNS["cp"], str(10**9)]
    with subprocess.Popen(
        [sys.executable, "-m", "tcompiler", "cp", "events.csv", *flags],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not Path("run").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, "Traceback" in err, "interrupted after" in err) == (
        130,
        False,
        True,
    )
    assert "stopped: interrupted" in out
    kept = tc.read("kept.npz")
    assert kept.interrupted
    assert_same_factors(kept, fit("cp", *RUNS["cp"], str(len(kept.history))))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("cp absent.tns --rank 2 -o no/model.npz", "no folder"),
        ("gcp absent.tns --rank 2 -o model.npy", "a model is written to .npz"),
        ("tucker absent.tns --ranks 2,2 -o model.tns", "a model is written to .npz"),
        ("cp absent.tns --rank 2 --plot x.doc", ".png"),
        ("cp x.npz --rank 2 -o ./x.npz", "-o and INPUT name the same file"),
        ("cp events.csv --rank 2 -o x.npz --checkpoint x.npz", "name the same file"),
        ("cp events.csv", "--rank"),
        ("cp events.csv --rank 0", "at least 1"),
        ("cp events.csv --rank 2 --tol soon", "expected a number"),
        ("cp events.csv --rank 2 --checkpoint sample.npz", "not a checkpoint"),
        ("cp events.csv --rank 2 --init sample.npz", "other labels of 'who'"),
        ("tucker events.csv --rank 2 --init sample.npz", "not a Tucker model"),
        ("tucker events.csv --rank 2 --modes when", "among 'who'"),
        ("gcp events.csv --rank 2 --loss poison", "did you mean 'poisson'"),
        ("cp sample.npz --rank 2", "is a model"),
        ("run y=X[i,j,k] X=sample.npz", "is a model"),
        ("moment sample.npz", "is a model"),
        ("convert sample.npz x.npy", "--format dense"),
    ],
)
def test_refusals(arguments, message, command, tmp_path):
    table("events.csv", COUNTS)
    Path("sample.npz").write_bytes(SAMPLE.read_bytes())
    status, out, err = command(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err
    assert len(list(tmp_path.iterdir())) == 2


def test_the_other_commands_know_a_model(command):
    model = tc.read(SAMPLE)
    out = command("info", str(SAMPLE))[1]
    for text in (
        "CP model of 4 x 3 x 5 float64, rank 2",
        "loss -1.25 (estimated)",
        "1 epoch",
        "'Ada'",
    ):
        assert text in out
    command("convert", str(SAMPLE), "full.npy", "--format", "dense")
    np.testing.assert_array_equal(np.load("full.npy"), model.to_dense())
    command("convert", str(SAMPLE), "ktensor.tns")
    np.testing.assert_array_equal(tc.CPModel.load("ktensor.tns").factors[2], model.factors[2])
    command("convert", str(SAMPLE), "B.npy", "--variable", "factor_1")
    np.testing.assert_array_equal(np.load("B.npy"), model.factors[1])
