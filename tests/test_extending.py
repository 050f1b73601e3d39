"""A function, a format and a target are each one row. Here rows are added, and used end to end."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.cli import main, values
from tcompiler.cli.target_flags import TARGETS, TargetRow
from tcompiler.io.file_formats import FILE_FORMATS, FileFormat
from tcompiler.ir.operators import OPERATORS, Csl, Operator, float_function, functions
from tcompiler.kernel.devices import Device
from tcompiler.records import record
from tcompiler.storage.formats import NAMED_FORMATS, Named

DOCS = Path(__file__).parents[1] / "docs"
X = np.linspace(0.5, 4, 64)
MESH = tc.WSE((1, 1))


@pytest.fixture
def new_functions(monkeypatch):
    rows = {
        "cbrt": float_function(np.cbrt, "np.cbrt(a)", "1 / (3 * cbrt(a)^2)"),
        "hypot": float_function(
            np.hypot,
            "sqrt(a * a + b * b)",
            "a / hypot(a, b)",
            "b / hypot(a, b)",
            csl=Csl(
                "const c = max(a, b);\nconst d = min(a, b);\nreturn math.sqrt_f32(c * c + d * d);"
            ),
            commutative=True,
        ),
        "cube": Operator(lambda a: a**3, "a * a * a", ("3 * a^2",), csl=Csl("return a * a * a;")),
    }
    for name, row in rows.items():
        monkeypatch.setitem(OPERATORS, name, row)


@pytest.mark.usefixtures("new_functions")
class TestANewFunction:
    def test_has_values_and_gradients(self):
        source = "y = sum[i](cbrt(x[i]) + hypot(x[i], 3))"
        value, slope = tc.grad(source, ["x"])(x=X)
        assert value == pytest.approx((np.cbrt(X) + np.hypot(X, 3)).sum())
        assert tc.reference(source, x=X) == pytest.approx(value)
        np.testing.assert_allclose(slope, X ** (-2 / 3) / 3 + X / np.hypot(X, 3))

    def test_runs_in_lanes_if_its_text_can(self):
        kernel = tc.compile("y[i] = hypot(x[i], 3)")
        assert "Lanes(" in kernel.plan(x=X).source
        np.testing.assert_allclose(kernel(x=X), np.hypot(X, 3))

    def test_has_types_absence_and_symmetry(self):
        small = np.array([3], np.int8)
        assert tc.reference("y[i] = hypot(x[i], 4)", x=small).dtype == np.float32
        sparse = tc.Spec((9, 9), format="csr", nnz=5)
        assert tc.compile("Y[i,j] = cbrt(A[i,j])").plan(A=sparse)._is_sparse("Y")
        pairs = tc.compile("Y[i,j] = hypot(x[i], x[j])", formats={"Y": "symmetric"})
        assert pairs.plan(x=X).to_dict()["tensors"]["Y"]["format"] == "symmetric"

    def test_is_planned_for_ranks(self):
        kernel = tc.compile("y[i] = cbrt(x[i])", target=tc.MPI(processes=2))
        assert "np.cbrt(" in kernel.plan(x=X).source

    def test_runs_on_the_mesh_or_is_refused_by_name(self):
        found = tc.compile("y[i] = hypot(x[i], 3)", target=MESH)(x=X)
        np.testing.assert_allclose(found, np.hypot(X, 3), rtol=1e-6)
        with pytest.raises(tc.Error, match="cbrt does not run on the mesh"):
            tc.compile("y[i] = cbrt(x[i])", target=MESH).plan(x=X)
        # Nothing says how large its result can be, which float32 must hold exactly.
        with pytest.raises(tc.Error, match="cube of integers does not run on the mesh"):
            tc.compile("y[i] = cube(n[i])", target=MESH)(n=np.array([4097]))


def test_a_new_name_for_a_storage_format(monkeypatch, tmp_path):
    slices = Named(lambda ndim: ["dense", *["compressed"] * (ndim - 1)])
    monkeypatch.setitem(NAMED_FORMATS, "csf1", slices)
    dense = np.arange(8.0).reshape(2, 2, 2)
    tensor = tc.asarray(dense, "csf1")
    assert tensor.format == tc.asarray(dense, "dense,compressed,compressed").format == "csf1"
    tc.write(tmp_path / "x.npz", tensor)
    found = tc.read(tmp_path / "x.npz")
    assert found.format == "csf1"
    np.testing.assert_array_equal(found.to_dense(), dense)


@pytest.fixture
def json_files(tmp_path, monkeypatch):
    row = FileFormat(
        "JSON",
        None,
        (".json",),
        lambda source, options: np.array(json.loads(b"".join(source.chunks)), float),
        lambda sink, tensor: sink.file.write(json.dumps(tensor.tolist()).encode()),
        holds_sparse=False,
    )
    monkeypatch.chdir(tmp_path)
    FILE_FORMATS.append(row)
    yield
    FILE_FORMATS.remove(row)


def test_a_new_file_format(json_files, capsys):
    tc.write("a.npy", matrix := np.arange(6.0).reshape(3, 2))
    assert main(["convert", "a.npy", "a.json"]) == main(["info", "a.json"]) == 0
    assert "dense 3 x 2" in capsys.readouterr().out
    np.testing.assert_array_equal(tc.read("a.json"), matrix)
    assert main(["moment", "a.json", "--order", "2", "-o", "m.json"]) == 0
    np.testing.assert_allclose(json.loads(Path("m.json").read_text()), matrix.T @ matrix / 3)
    with pytest.raises(tc.Error, match=r"\.json holds only dense"):
        tc.write("s.json", tc.asarray(matrix, "coo"))
    with pytest.raises(tc.Error, match=r"use one of .*\.json"):
        tc.write("a.yaml", matrix)


@record
class Gain(Device):
    """The CPU, with results multiplied by `gain`, so that it shows who has made them."""

    gain: int = 1
    _called = "the amplifier"

    def _calls(self, job):
        return Amplified(self.gain, tc.Kernel(job.request, tc.CPU(), True, job.request_for))


@record
class Amplified:
    gain: int
    kernel: tc.Kernel

    def plan(self, operands, out):
        return self.kernel.plan(operands, out=out)

    def call(self, admit, out):
        return self.kernel(admit(), out=out) * self.gain

    def profile(self, admit, out):
        return tc.Profile(self.call(admit, out), {"all": 1.0})


def test_a_new_target(monkeypatch, capsys):
    assert tc.compile("y = sum[i](x[i])", target=Gain(2))(x=X) == pytest.approx(2 * X.sum())
    assert tc.einsum("i->", X, target=Gain(3)) == pytest.approx(3 * X.sum())
    with pytest.raises(tc.Error, match="does not run on the amplifier"):
        tc.gcp(np.eye(2), 1, target=Gain())

    monkeypatch.setattr(tc, "Gain", Gain, raising=False)
    flags = {"gain": {"type": values.count}}
    monkeypatch.setitem(TARGETS, "amp", TargetRow("Gain", Gain._called, "amp", flags, True))
    assert main(["run", "y = x + 1", "x=2.5", "--target", "amp", "--gain", "10"]) == 0
    assert main(["run", "y = x + 1", "x=2.5", "--gain", "10"]) == 2
    out, err = capsys.readouterr()
    assert "35" in out
    assert "Time (the amplifier)" in err
    assert "--gain is for the amplifier; add --target amp" in err


def test_the_manual_and_the_help_name_every_row(capsys):
    def page(name):
        return (DOCS / f"{name}.md").read_text(encoding="utf-8")

    listed = re.search(r"^\| Functions \|.*", page("language"), re.MULTILINE)[0]
    assert set(functions()) <= set(re.findall(r"\w+", listed))
    assert [name for name in NAMED_FORMATS if f'`"{name}' not in page("python")] == []
    with pytest.raises(SystemExit):
        main(["convert", "--help"])
    for text in page("files"), capsys.readouterr().out:
        assert [s for row in FILE_FORMATS for s in row.suffixes if s not in text] == []
