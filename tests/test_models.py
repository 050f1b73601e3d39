"""CP and Tucker models: their values, scores, plots, conversions and files."""

import itertools
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import subspace_angles
from support import run_python

import tcompiler as tc

SAMPLES = Path(__file__).parent / "samples"
SHAPE = (4, 3, 5)
LABELS = {
    "who": np.array(["Bo", "$x^$", "Ada", "Zoë"]),
    "size": np.array([30, 10, 20]),
    "day": np.datetime64("2024-02-27") + np.arange(5),
}
FACTS = {
    "fit": 0.5,
    "loss": -1.25,
    "loss_is_exact": False,
    "history": [{"epoch": 1, "loss": float("inf"), "accepted": False, "seconds": 0.1}],
    "stopped": "interrupted",
}


def make(kind, seed=0, **facts):
    """A model, and its full array by NumPy."""
    rng = np.random.default_rng(seed)
    A, B, C = (rng.normal(size=(extent, 2)) for extent in SHAPE)
    if kind == "cp":
        w = np.array([0.1, -3])
        return tc.CPModel(w, [A, B, C], **facts), np.einsum("r,ir,jr,kr->ijk", w, A, B, C)
    if kind == "tucker":
        G = rng.normal(size=(2, 2, 2))
        return tc.TuckerModel(G, [A, B, C], **facts), np.einsum("abc,ia,jb,kc->ijk", G, A, B, C)
    G = rng.normal(size=(2, 3, 2))
    return tc.TuckerModel(G, [C, A], (-1, 0), **facts), np.einsum("ajc,ia,kc->ijk", G, A, C)


kinds = pytest.mark.parametrize("kind", ["cp", "tucker", "partial"])


def close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-13)


def assert_same(found, model):
    assert type(found) is type(model)
    np.testing.assert_equal(vars(found), vars(model))


@kinds
def test_values(kind):
    model, full = make(kind)
    assert (model.shape, model.ndim, model.dtype) == (SHAPE, 3, np.float64)
    close(model.to_dense(), full)
    close(model.norm(), np.linalg.norm(full))
    close(model.predict(np.nonzero(full > 0)), full[full > 0])
    close(model.predict(np.ix_([3, 0], [1], range(5))), full[np.ix_([3, 0], [1], range(5))])
    close(model.predict(tc.asarray(full * (full > 0), "csf(2,0,1)")), full[full > 0])
    assert model.predict((3, 2, 4)) == pytest.approx(full[3, 2, 4])
    assert model.predict([[], [], []]).shape == (0,)


@kinds
def test_sorting_keeps_the_tensor_and_the_facts(kind):
    model, full = make(kind, labels=LABELS, **FACTS)
    ordered = model.sorted()
    for each in (model, model.normalized(), ordered):
        close(each.to_dense(), full)
    for factor in ordered.factors:
        close(np.linalg.norm(factor, axis=0), 1)
    if kind == "cp":
        assert ordered.weights[0] > ordered.weights[1] > 0
    else:
        assert np.linalg.norm(ordered.core[0]) > np.linalg.norm(ordered.core[1])
        assert np.linalg.norm(ordered.core[..., 0]) > np.linalg.norm(ordered.core[..., 1])
    assert (ordered.fit, ordered.interrupted, list(ordered.labels)) == (0.5, True, list(LABELS))


def test_extreme_and_zero_columns():
    model = make("cp")[0]
    A, B, C = model.factors
    close(
        tc.CPModel(model.weights, [A * 1e200, B * 1e200, C * 1e-200]).norm() / 1e200, model.norm()
    )
    empty = tc.CPModel(None, [A * [0, 1], B, C]).sorted()
    assert empty.weights[1] == 0
    assert np.isfinite(empty.factors[0]).all()
    assert empty.score(empty) == pytest.approx(1)
    single = tc.CPModel(None, [np.float32(f) for f in model.factors])
    assert single.sorted().dtype == np.float32


@pytest.mark.parametrize("kind", ["cp", "tucker"])
def test_a_huge_model_costs_only_what_is_asked(kind):
    rng, extent = np.random.default_rng(0), 10**5
    factors, weights = list(rng.random((3, extent, 2))), np.array([2.0, 3.0])
    core = np.zeros((2, 2, 2))
    core[[0, 1], [0, 1], [0, 1]] = weights
    model = tc.CPModel(weights, factors) if kind == "cp" else tc.TuckerModel(core, factors)
    coords = rng.integers(extent, size=(3, 10**6))
    rows = np.prod([factor[column] for factor, column in zip(factors, coords, strict=True)], 0)
    close(model.predict(coords), rows @ weights)
    close(model.norm() ** 2, weights @ np.prod([f.T @ f for f in factors], 0) @ weights)
    with pytest.raises(MemoryError, match="8 PB"):
        model.to_dense()


def test_prediction_by_label():
    model, full = make("cp", labels=LABELS)
    cells = {"day": ["2024-02-29", "2024-02-27"], "who": ["Zoë", "Ada"], "size": 10, "other": 0}
    close(model.predict(cells), [full[3, 1, 2], full[2, 1, 0]])
    held_out = tc.sparse([[0, 1], [0, 0], [0, 0]], 1.0)
    names = {"who": ["Ada", "Bo"], "size": [20], "day": LABELS["day"][4:]}
    close(model.predict(held_out.with_labels(names)), [full[2, 2, 4], full[0, 2, 4]])
    for change, message in [
        ({"who": "Al"}, "'who' has no label 'Al'"),
        ({"size": 40}, "'size' has no label '40'"),
        ({"day": "2024-02-29T12"}, "'day' has no label"),
        ({"day": "soon"}, "dates"),
    ]:
        with pytest.raises(tc.Error, match=message):
            model.predict(cells | change)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict([[0], [3], [0]]), "coordinate 3 in mode 1.*extent 3"),
        (lambda m: m.predict([[-1], [0], [0]]), "coordinate -1"),
        (lambda m: m.predict([[0.5], [0], [0]]), "float64"),
        (lambda m: m.predict(np.zeros((9, 3), int)), "transpose"),
        (lambda m: m.predict([[0, 1], [0, 1, 2], [0]]), "broadcast"),
        (lambda m: m.predict(3), "one integer array a mode"),
        (lambda m: m.predict({"a": 1}), "no labels"),
        (lambda m: m.predict(tc.sparse([[0], [0], [0]], 1.0)), r"shape \(1, 1, 1\)"),
        (lambda m: m.score(m.factors[:2]), "different shapes"),
        (lambda m: m.score(make("tucker")[0]), "CP model.*not TuckerModel"),
        (lambda m: make("tucker")[0].score(m), "Tucker model, not CPModel"),
        (lambda m: m.score([f * np.nan for f in m.factors]), "NaN"),
        (lambda m: m.with_labels({"a": [1]}), "names 1 mode,"),
        (lambda m: m.plot("x.png", components=[2]), "no component 2"),
        (lambda m: m.plot("x.txt"), r"\.png"),
        (lambda m: m.save("x.csv"), r"\.npz, or as a ktensor"),
        (lambda m: make("tucker")[0].save("x.tns"), r"written to \.npz;"),
        (lambda m: tc.cp(m, 1), "to_dense"),
        (lambda m: tc.CPModel([1, 2, 3], m.factors), "2 columns"),
        (lambda m: tc.CPModel(None, [np.ones(3)]), r"\(extent, rank\)"),
        (lambda m: tc.CPModel([1j, 1], m.factors), "complex"),
        (lambda m: tc.TuckerModel(np.ones((2, 2, 3)), m.factors), "mode 2 of the core"),
        (lambda m: tc.TuckerModel(np.ones((2, 2)), m.factors), "3 factors"),
        (lambda m: tc.TuckerModel(np.ones((2, 2, 2)), m.factors, (0, 1, -2)), "distinct"),
    ],
)
def test_refusals(call, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tc.Error, match=message):
        call(make("cp")[0])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("weigh", [True, False])
def test_the_score_is_that_of_the_best_assignment(weigh):
    for seed in range(20):
        rng = np.random.default_rng(seed)
        P, Q = (tc.CPModel(None, [rng.random((n, 4)) for n in SHAPE]).normalized() for _ in "PQ")
        pairs = np.abs(np.prod([p.T @ q for p, q in zip(P.factors, Q.factors, strict=True)], 0))
        a, b = P.weights[:, None], Q.weights
        pairs *= 1 - abs(a - b) / np.maximum(a, b) if weigh else 1
        best = max(itertools.permutations(range(4)), key=lambda p: pairs[p, range(4)].sum())
        assert P.score(Q, weights=weigh) == pytest.approx(pairs[best, range(4)].mean())
        assert tuple(P.match(Q, weights=weigh)) == best


def test_scores_of_unequal_ranks_and_labels():
    model = make("cp", labels=LABELS)[0]
    part = tc.CPModel(model.weights[1:], [-factor[:, 1:] for factor in model.factors])
    assert (model.score(part), part.score(model)) == pytest.approx((1, 0.5))
    assert part.match(model).tolist() == [-1, 0]
    with pytest.raises(tc.Error, match="labels of 'size' differ"):
        model.score(model.with_labels(LABELS | {"size": [1, 2, 3]}))


def test_the_tucker_score_ignores_rotations():
    model, turn = make("tucker")[0], np.array([[1.0, 2], [-1, 3]])
    core = np.einsum("ab,bjk->ajk", np.linalg.inv(turn), model.core)
    assert model.score((core, [model.factors[0] @ turn, *model.factors[1:]])) == pytest.approx(1)
    doubled = (2 * model.core, model.factors)
    assert (model.score(doubled), model.score(doubled, cores=False)) == pytest.approx((0.5, 1))
    (other, theirs), full = make("partial", seed=1), model.to_dense()
    pairs = zip(model.factors[::-2], other.factors, strict=True)
    spans = np.prod([np.cos(subspace_angles(*pair)).mean() for pair in pairs])
    sign = np.sign(np.vdot(full, theirs))
    other = tc.TuckerModel(other.core * sign, other.factors, other.modes)
    agreement = abs(np.vdot(full, theirs)) / max(np.vdot(full, full), np.vdot(theirs, theirs))
    assert other.score(model) == pytest.approx(spans * agreement)
    assert model.score(other) == pytest.approx(spans * agreement * 2 / 3)


@kinds
def test_other_libraries(kind):
    import tensorly

    model, full = make(kind)
    toolbox, theirs = model.to_pyttb(), model.to_tensorly()
    close(toolbox.full().data, full)
    close((tensorly.cp_to_tensor if kind == "cp" else tensorly.tucker_to_tensor)(theirs), full)
    for other, back in [(toolbox, model.from_pyttb), (theirs, model.from_tensorly)]:
        close(back(other).to_dense(), full)
        assert model.score(other) == pytest.approx(1)
    close(model.from_tensorly(tuple(theirs)).to_dense(), full)
    assert not np.shares_memory(theirs.factors[0], model.factors[0])


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib") as refusal:
        make("cp")[0].plot("x.png")
    assert isinstance(refusal.value, tc.Error)


def test_a_plot_has_the_labels_and_picks_among_many(tmp_path):
    words = np.array([f"word {n}" for n in range(20_000)])
    factors = [np.ones((4, 2)), np.zeros((20_000, 2)), np.ones((60, 2))]
    factors[1][[7, 9], 1] = 2, -3
    labels = {"$who^$": LABELS["who"], "word": words, "day": LABELS["day"][0] + np.arange(60)}
    figure = tc.CPModel(None, factors, labels=labels).plot(tmp_path / "x.png", components=[1])
    who, word, day = figure.axes
    assert [tick.get_text() for tick in who.get_xticklabels()] == list(LABELS["who"])
    assert [tick.get_text() for tick in word.get_xticklabels()][:2] == ["word 9", "word 7"]
    assert (word.get_title(), day.get_title()) == ("word (the largest 12 of 20,000)", "day")
    assert (tmp_path / "x.png").read_bytes().startswith(b"\x89PNG")
    figure = make("partial")[0].plot(tmp_path / "x.svg", components=1)
    assert [panel.get_title() for panel in figure.axes] == ["mode 2", "mode 0"]


def test_dates_in_text_are_plotted_in_order(tmp_path):
    days = np.datetime64("2024-02-20") + np.arange(30)
    labels = {"day": days[::-1].astype(str), "code": [f"2024-{n:02}" for n in range(30)]}
    model = tc.CPModel(None, [np.arange(30.0)[:, None]] * 2, labels=labels)
    day, code = model.plot(tmp_path / "x.svg").axes
    assert (day.get_title(), code.get_title()) == ("day", "code (the largest 12 of 30)")
    assert np.array_equal(day.lines[-1].get_xdata(), days)
    assert day.lines[-1].get_ydata().tolist() == list(range(29, -1, -1))


@kinds
def test_files_and_pickles_keep_everything(kind, tmp_path):
    (model, full), path = make(kind, labels=LABELS, **FACTS), tmp_path / "model.npz"
    model.save(path)
    for found in (type(model).load(path), tc.read(path), pickle.loads(pickle.dumps(model))):
        assert_same(found, model)
    close(tc.read(path, format="dense"), full)
    with np.load(path) as arrays:
        close(arrays["factor_1"], model.factors[1])
    assert pickle.loads(pickle.dumps(tc.read)) is tc.read


@kinds
def test_the_version_1_samples(kind):
    found = tc.read(SAMPLES / f"model-1-{kind}.npz")
    assert_same(found, make(kind, labels=LABELS, **FACTS)[0])
    assert_same(pickle.loads((SAMPLES / "models-1.pickle").read_bytes())[kind], found)


def test_ktensor_text(tmp_path):
    import pyttb

    model, full = make("cp")
    tc.write(tmp_path / "x.tns", model)
    tc.write(tmp_path / "x.tns.gz", model)
    close(pyttb.import_data(str(tmp_path / "x.tns")).full().data, full)
    close(tc.read(tmp_path / "x.tns"), full)
    assert_same(tc.CPModel.load(tmp_path / "x.tns.gz"), model)


def test_damaged_newer_and_other_files_are_refused(tmp_path):
    path = tmp_path / "x.npz"
    with np.load(SAMPLES / "model-1-cp.npz") as file:
        arrays = dict(file)
    description = json.loads(arrays["tcompiler"].item())
    for changes, message in [
        ({"tcompiler": json.dumps(description | {"version": 2})}, "version 2.*upgrade"),
        ({"tcompiler": json.dumps(description | {"facts": {"history": 3}})}, "damaged.*history"),
        ({"tcompiler": "[]"}, "damaged"),
        ({"weights": np.ones(3)}, "damaged.*columns"),
        ({"weights": None}, "damaged.*missing"),
        ({"factor_1": None}, "damaged"),
        ({"factor_2": None}, "damaged"),
        ({"labels_0": np.arange(9)}, "damaged.*labels"),
        ({"weights": np.array([{}, {}])}, "Python objects"),
    ]:
        np.savez(path, **{n: array for n, array in (arrays | changes).items() if array is not None})
        with pytest.raises(tc.Error, match=f"x.npz.*{message}"):
            tc.read(path)
    path.write_bytes((SAMPLES / "model-1-cp.npz").read_bytes()[:900])
    with pytest.raises(tc.Error, match="truncated"):
        tc.CPModel.load(path)
    with pytest.raises(tc.Error, match="a Tucker model, and not a CP model"):
        tc.CPModel.load(SAMPLES / "model-1-tucker.npz")
    with pytest.raises(tc.Error, match="a tensor, and not a Tucker model"):
        tc.TuckerModel.load(SAMPLES / "version-1.npz")


def test_reading_a_tensor_does_not_import_the_compiler():
    code = "import sys, tcompiler as tc; tc.read; print('tcompiler.planner' in sys.modules)"
    assert run_python(code) == "False"


def test_repr():
    assert repr(make("cp", **FACTS)[0]) == (
        "CPModel(shape=(4, 3, 5), rank=2, fit=0.5, loss=-1.25, history=<1 record>, "
        "stopped='interrupted')"
    )
    assert repr(make("partial", labels=LABELS)[0]) == (
        "TuckerModel(shape=(4, 3, 5), ranks=(2, 2), modes=(2, 0), names=('who', 'size', 'day'))"
    )
