"""What the decompositions share: checks of data, checkpoints, progress and Ctrl-C."""

import json
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.algorithms.fitting import checkpoints, loop
from tcompiler.algorithms.fitting.data import checked_data
from tcompiler.forking import no_fork
from tcompiler.io import progress

SAMPLES = Path(__file__).parent / "samples"
X = np.arange(12.0).reshape(3, 4) % 5
OBSERVED = np.arange(12).reshape(3, 4) % 3 > 0


@pytest.mark.parametrize("data_format", ["dense", "csc"])
@pytest.mark.parametrize("mask_format", ["dense", "coo"])
def test_what_is_not_observed_is_zero(data_format, mask_format):
    gappy = tc.asarray(np.where(OBSERVED, X, np.nan), data_format)
    data = checked_data(gappy, tc.asarray(OBSERVED.astype(int), mask_format))
    np.testing.assert_array_equal(tc.asarray(data.tensor, "dense"), X * OBSERVED)
    assert (data.observed, data.squared_norm) == (8, (X[OBSERVED] ** 2).sum())
    if mask_format == "coo":
        np.testing.assert_array_equal(data.tensor.coords, np.nonzero(OBSERVED))


def test_a_mask_is_advised_only_where_one_is_taken():
    with pytest.raises(tc.Error, match="fill missing values in"):
        tc.tucker(X * np.nan, (1, 1))
    with pytest.raises(tc.Error, match="with a mask"):
        tc.cp(X * np.nan, 1)


def test_a_masked_array_and_rescaling():
    np.testing.assert_array_equal(checked_data(np.ma.array(X, mask=~OBSERVED)).mask, OBSERVED)
    for factor in (1e-310, 1e-200, 1e300):
        data = checked_data(X * factor, rescale=True)
        np.testing.assert_array_equal(data.tensor * data.scale, X * factor)
        assert 1 <= data.tensor.max() < 2


@pytest.mark.parametrize(
    ("tensor", "mask", "message"),
    [
        (np.where(X == 4, np.nan, X), None, r"nan at \(1, 0\), and 1 more.*mask"),
        (tc.sparse([[2], [1]], np.inf), None, r"inf at \(2, 1\)"),
        (X * 0, None, "no nonzero entry"),
        (X[:0], None, "empty"),
        (X[0], None, "at least 2 modes"),
        (X * 1j, None, "real"),
        (X * 1e200, None, "too large"),
        (X, OBSERVED.T, "mask has shape"),
        (X, OBSERVED * 0.5, "mask holds 0.5"),
        (X, OBSERVED & False, "no cell"),
    ],
)
def test_bad_data(tensor, mask, message):
    with pytest.raises(tc.Error, match=message):
        checked_data(tensor, mask)


class Walk:
    """A random walk that updates in place, and calls `midway` when a step is half done."""

    def __init__(self, midway):
        self.rng, self.factors, self.midway = np.random.default_rng(1), np.ones((2, 3, 1)), midway

    def step(self):
        self.factors[0] += self.rng.random((3, 1))
        self.midway()
        self.factors[1] += self.rng.random((3, 1))
        return {"fit": self.factors.sum()}

    def stopped(self):
        return "converged" if self.factors.sum() > 60 else None

    def state(self):
        return {"rng": self.rng.bit_generator.state, "factors": list(self.factors.copy())}

    def restore(self, state):
        self.rng.bit_generator.state, self.factors = state["rng"], np.array(state["factors"])

    def model(self):
        return tc.CPModel(None, self.factors)


def walk(limit, at=None, event=None, data=(X,), name="walk", options=None, **rest):
    steps = iter(range(1, 1000))
    driver = Walk(lambda: next(steps) == at and event())
    options = {"rank": 1, "init": [X]} | (options or {})
    return loop.run(
        lambda: driver, checked_data(*data), name=name, options=options, limit=limit, **rest
    )


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def assert_same_run(found, expected):
    np.testing.assert_array_equal(found.factors, expected.factors)
    assert [r | {"seconds": 0} for r in found.history] == [
        r | {"seconds": 0} for r in expected.history
    ]


@pytest.fixture(autouse=True)
def _ctrl_c_works_as_at_a_terminal():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


def test_the_history_and_why_a_run_ends():
    model = walk(3)
    assert [record["iteration"] for record in model.history] == [1, 2, 3]
    assert json.loads(json.dumps(model.history)) == model.history
    assert (model.stopped, walk(99).stopped, walk(0).history) == ("limit", "converged", [])


def swallowed():
    try:
        ctrl_c()
    except KeyboardInterrupt:
        return


def disguised():
    try:
        ctrl_c()
    except KeyboardInterrupt as error:
        raise RuntimeError from error


def while_compiling(times=1):
    with no_fork():
        for _ in range(times):
            ctrl_c()


@pytest.mark.parametrize(
    ("event", "at", "done"),
    [
        (ctrl_c, 1, 0),
        (ctrl_c, 4, 3),
        (disguised, 4, 3),
        (swallowed, 4, 4),
        (while_compiling, 4, 4),
        (lambda: while_compiling(2), 4, 3),
    ],
)
def test_ctrl_c_keeps_the_last_whole_step_and_the_run_goes_on(event, at, done, path, caplog):
    model = walk(6, at, event, checkpoint=path)
    assert model.interrupted
    assert f"interrupted after {done} iterations" in caplog.text
    assert_same_run(model, walk(done))
    assert_same_run(walk(9, checkpoint=path), walk(9))


def test_a_second_ctrl_c_gets_out(monkeypatch):
    monkeypatch.setattr(Walk, "model", lambda _: ctrl_c())
    with pytest.raises(KeyboardInterrupt):
        walk(6, 2, ctrl_c)


def test_a_run_in_another_thread():
    found = []
    (thread := threading.Thread(target=lambda: found.append(walk(2)))).start()
    thread.join()
    assert_same_run(found[0], walk(2))


def test_a_crash_loses_only_the_steps_since_the_last_checkpoint(path, monkeypatch):
    monkeypatch.setattr(loop, "SHORTEST_INTERVAL", 0)
    with pytest.raises(ZeroDivisionError):
        walk(6, 2, lambda: 1 / 0, checkpoint=path)
    assert_same_run(walk(6, 6, pytest.fail, checkpoint=path), walk(6))
    assert list(path.parent.iterdir()) == [path]


def test_a_finished_run_takes_no_step_and_a_reserved_name_serves(path):
    path.touch()
    first = walk(99, checkpoint=path)
    again = walk(200, 1, pytest.fail, (np.asfortranarray(X),), checkpoint=path)
    assert (again.history, again.stopped) == (first.history, "converged")


def test_a_full_disk_does_not_end_the_run(path, monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(checkpoints.npz, "write_saved", full)
    assert_same_run(walk(3, checkpoint=path), walk(3))
    assert "No space left" in caplog.text
    assert not list(path.parent.iterdir())


def test_the_version_1_sample(path):
    shutil.copy(SAMPLES / "checkpoint-1.npz", path)
    assert_same_run(walk(5, 3, pytest.fail, checkpoint=path), walk(5))
    with pytest.raises(tc.Error, match="this is a checkpoint"):
        tc.read(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (X + 1,)}, "other data"),
        ({"data": (X.reshape(4, 3),)}, "other data"),
        ({"data": (X, OBSERVED)}, "another mask"),
        ({"name": "cp"}, "of walk, not of cp"),
        ({"options": {"rank": 2}}, "rank=1, not 2"),
        ({"options": {"init": [-X]}}, "another init"),
        ({"limit": 2}, "3 iterations, and the limit is 2"),
    ],
)
def test_the_checkpoint_of_another_call_is_left_alone(changes, message, path):
    shutil.copy(SAMPLES / "checkpoint-1.npz", path)
    with pytest.raises(tc.Error, match=message):
        walk(**{"limit": 9, "at": 1, "event": pytest.fail, "checkpoint": path} | changes)
    assert path.read_bytes() == (SAMPLES / "checkpoint-1.npz").read_bytes()


def test_other_files_and_bad_paths_are_refused_before_any_step(path):
    def rewritten(**changes):
        with np.load(SAMPLES / "checkpoint-1.npz") as file:
            description = json.loads(file["tcompiler"].item())
            description["facts"] |= changes.pop("facts", {})
            with path.open("wb") as out:
                np.savez(out, **dict(file) | {"tcompiler": json.dumps(description | changes)})
        return path.read_bytes()

    for content, message in [
        (b"my thesis", "not a checkpoint"),
        ((SAMPLES / "version-1.npz").read_bytes(), "not a checkpoint"),
        ((SAMPLES / "model-1-cp.npz").read_bytes(), "not a checkpoint"),
        ((SAMPLES / "checkpoint-1.npz").read_bytes()[:999], "truncated"),
        (rewritten(version=2), "version 2.*upgrade"),
        (rewritten(facts={"state": {}}), "damaged"),
        (rewritten(facts={"history": 1}), "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(tc.Error, match=message):
            walk(9, 1, pytest.fail, checkpoint=path)
        assert path.read_bytes() == content
    for bad, message in [
        (path.parent, "folder"),
        (path.parent / "no" / "x", "no folder"),
        (1, "path"),
    ]:
        with pytest.raises(tc.Error, match=message):
            walk(9, 1, pytest.fail, checkpoint=bad)


def test_only_a_long_run_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e9)
    walk(3, progress=True)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    walk(3)
    assert capsys.readouterr() == ("", "")
    walk(3, progress=True)
    out, err = capsys.readouterr()
    assert (out, "1/3" in err, "fit 9." in err) == ("", True, True)
