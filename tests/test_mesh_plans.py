"""Plans for the mesh, what is refused, exported folders and the commands."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import MTTKRP, random_dense, random_sparse

import tcompiler as tc
from tcompiler.cli import main

TTV = "Y[i,j] = X[i,j,k] * v[k]"
X, V = random_sparse((9, 8, 7), 120), random_dense(7)
WAFER = (750, 994)


def planned(source, operands, *target, **options):
    return tc.compile(source, target=tc.WSE(*target), **options).plan(operands)


def test_a_plan_explains_itself():
    plan = planned(
        MTTKRP, {"X": X, "B": random_dense(8, 16), "C": tc.Spec((7, 16), "f4")}, (3, 2), "reduce"
    )
    for words in (
        "float32; rounded to it: X (float64), B (float64).",
        "reduce on 3 x 2 PEs",
        "r, whole; 16 on a PE, as descriptor operations",
        "dense partial results on a PE, added along x by a chain, then along y by a chain",
    ):
        assert words in str(plan)
    assert all(word in plan.source for word in ("@fmacs", "@set_color_config", "[*]i16"))
    data = json.loads(json.dumps(plan.to_dict()))
    assert data["cycles"] == plan.cycles
    assert sum(data["stages"][0]["memory"].values()) == plan.bytes_per_pe


def test_auto_is_no_worse_than_any_strategy():
    operands = {"X": random_sparse((64, 64, 64), 512), "v": random_dense(64)}

    def emulated(*target):
        return tc.compile(TTV, target=tc.WSE(*target)).profile(operands).cycles["total"]

    auto = emulated((4, 4))
    assert auto <= 1.02 * min(emulated((4, 4), s) for s in ("reduce", "segments", "fibres"))
    assert 3 * auto < emulated((16, 1), "reduce")


@pytest.mark.parametrize("strategy", ["auto", "reduce"])
def test_plans_for_the_whole_wafer(strategy):
    tensor, factor = tc.Spec((10**6,) * 3, format="coo", nnz=10**10), tc.Spec((10**6, 32))
    plan = planned(MTTKRP, {"X": tensor, "B": factor, "C": factor}, WAFER, strategy)
    assert plan.bytes_per_pe <= 43_008
    assert plan.to_dict()["stages"][0]["rounds"] > 1
    # Each entry comes in, with its indices, over at most 16 channels.
    assert plan.cycles["copy_in"] > 2 * 10**10 / 16


@pytest.mark.parametrize("strategy", ["auto", "reduce", "fibres"])
def test_a_spec_predicts_a_uniform_tensor(strategy):
    tensor, v, target = random_sparse((40, 40, 40), 3000), random_dense(40), ((4, 4), strategy)
    spec = tc.Spec(tensor.shape, format="coo", nnz=tensor.nnz)
    emulated = tc.compile(TTV, target=tc.WSE(*target)).profile(X=tensor, v=v).cycles["total"]
    predicted = planned(TTV, {"X": spec, "v": v}, *target).cycles["total"]
    assert predicted == pytest.approx(emulated, rel=0.15)


def test_a_chain_of_matrices_is_contracted_in_a_good_order():
    matrix = tc.Spec((500, 500))
    plan = planned(
        "y[i] = A[i,j] * B[j,k] * x[k]", {"A": matrix, "B": matrix, "x": tc.Spec((500,))}
    )
    assert plan.flops == 4 * 500**2


@pytest.mark.parametrize(
    ("source", "operands", "words"),
    [
        ("y[i] = 2 * x[i]", {"x": np.ones(3, complex)}, "no complex numbers"),
        ("y[i] = c * x[i]", {"x": np.ones(3), "c": 1j}, "no complex numbers"),
        ("J[s] = I[s] + 1; y[s] = x[J[s]]", {"x": V, "I": np.arange(3)}, r"J\[s\] is computed"),
        ("y[i] = x[i]", {"x": np.array([np.inf, -1e300])}, r"x has a largest magnitude of 1e\+300"),
        ("y[i] = x[i]", {"x": np.array([0, -1e-50])}, "x has a largest magnitude of 1e-50"),
        ("y[i] = c * x[i]", {"x": V, "c": 1e39}, r"^c has a largest magnitude of 1e\+39"),
        ("y[i] = 1e40 * x[i] / 1e39", {"x": V}, r"for y has a largest magnitude of 1e\+40"),
        ("s = x[i]", {"x": np.array([2**24, 1])}, "s could reach 16,777,217"),
        ("y[i] = x[i] == n", {"x": np.array([2**24]), "n": 2**24 + 1}, "could reach 16,777,217"),
        ("t[i] = x[i] * x[i]; y[i] = t[i] / 2", {"x": np.int8([12])}, "144 and wrap in int8"),
        ("y[i] = x[i] - 2", {"x": np.uint8([1, 3])}, "-1 and wrap in uint8"),
        ("H[I[s]] += 100", {"H": np.int8([0]), "I": np.array([0, 0])}, "200 and wrap in int8"),
        ("y[i] = 2^x[i]", {"x": np.array([-1])}, "negative power of an integer"),
        ("p = prod[i](x[i])", {"x": np.ones(20_000)}, "more terms than a PE holds"),
        ("y[i] = x[i]", {"x": tc.Spec((3,))}, "is a Spec"),
    ],
)
def test_what_the_mesh_cannot_do_is_refused_by_name(source, operands, words):
    with pytest.raises(tc.Error, match=words):
        tc.compile(source, target=tc.WSE((2, 2)))(operands)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mesh": 4}, "two integers"),
        ({"mesh": (2.0, 2)}, "two integers"),
        ({"mesh": (0, 2)}, "from 1 x 1 to 750 x 994"),
        ({"mesh": (751, 2)}, "from 1 x 1 to 750 x 994"),
        ({"strategy": "fibers"}, "'fibres'"),
        ({"arch": "wse1"}, "'wse3'"),
    ],
)
def test_bad_targets(options, words):
    with pytest.raises(tc.Error, match=words):
        tc.WSE(**options)


@pytest.mark.parametrize(
    "call",
    [
        lambda target: tc.gcp(X, 2, target=target),
        lambda target: tc.tucker(X, (2, 2, 2), target=target),
        lambda target: tc.moment(random_dense(5, 3), 3, target=target),
        lambda target: tc.cumulant(random_dense(5, 3), 3, target=target),
        lambda target: tc.cp(X, 2, mask=X.to_dense() > 0, target=target),
        lambda target: tc.khatri_rao([random_dense(2, 2)] * 2, target=target),
    ],
)
def test_other_operations_refuse_the_mesh(call):
    with pytest.raises(tc.Error, match="does not run on the mesh"):
        call(tc.WSE())


def test_einsum_refuses_another_dtype():
    with pytest.raises(tc.Error, match="dtype is float64, and the mesh computes in float32"):
        tc.einsum("i,i", V, V, dtype="float64", target=tc.WSE())


def emulate(folder, *arguments):
    command = [sys.executable, "-m", "tcompiler", "emulate", folder, "--", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_an_exported_folder_runs_as_it_is(tmp_path):
    source, folder = f"{TTV}; größe[j] = tanh(max[i](Y[i,j]) / 9) + 1", tmp_path / "a folder"
    operands = {"X": X.to_format("csf(2,0,1)"), "v": V}
    planned(source, operands, (3, 2), "reduce", outputs=["Y", "größe"]).export(folder)
    assert "cslc layout.csl" in (folder / "commands.sh").read_text()
    assert (folder / "pe.csl").read_text().isascii()
    done = emulate(folder)
    assert (done.returncode, "SUCCESS" in done.stdout) == (0, True), done.stderr

    np.save(tmp_path / "v.npy", 2 * V)
    np.save(tmp_path / "X.npy", X.values / 4)
    assert emulate(folder, *(f"{name}={tmp_path / name}.npy" for name in "Xv")).returncode == 0
    with np.load(folder / "results.npz") as results:
        product = X.to_dense() @ (V / 2)
        np.testing.assert_allclose(results["Y.values"], product[*results["Y.coords"]], rtol=1e-5)
        np.testing.assert_allclose(results["größe"], np.tanh(product.max(0) / 9) + 1, rtol=1e-5)

    text = (folder / "pe.csl").read_text()
    (folder / "pe.csl").write_text(text.replace("math.tanh_f32", "math.exp_f32"))
    done = emulate(folder)
    assert (done.returncode, "differs from the result on the CPU" in done.stderr) == (1, True)


def test_a_spec_is_exported_with_all_its_entries(tmp_path):
    operands = {"A": tc.Spec((30, 30), format="csr", nnz=400), "x": tc.Spec((30,))}
    planned("y[i] = A[i,j] * x[j]", operands).export(tmp_path / "a")
    assert "entries   400," in (tmp_path / "a" / "plan.txt").read_text()


def test_a_kept_folder_runs(tmp_path):
    shutil.copytree(Path(__file__).parent / "samples" / "mesh-program-1", folder := tmp_path / "a")
    assert emulate(folder).returncode == 0
    with np.load(folder / "results.npz") as results:
        assert results["y"].tolist() == [210, 0, 3]


def test_commands(tmp_path, capsys):
    tc.write(tensor := tmp_path / "X.npz", X)
    np.save(vector := tmp_path / "v.npy", V)
    program = [TTV, f"X={tensor}", f"v={vector}", "--target", "wse", "--mesh", "2x3"]
    assert main(["run", *program, "--strategy", "reduce", "-o", str(tmp_path / "Y.npz")]) == 0
    np.testing.assert_allclose(tc.read(tmp_path / "Y.npz").to_dense(), X.to_dense() @ V, rtol=1e-5)
    assert "Emulated cycles" in capsys.readouterr().err
    assert main(["plan", *program, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mesh"] == [2, 3]
    program[2] = "v=random"
    assert main(["build", *program, "-o", str(tmp_path / "built")]) == 0
    assert "@set_rectangle" in (tmp_path / "built" / "layout.csl").read_text()
    assert main(["cp", str(tensor), "--rank", "2", "--max-iters", "1", "--target", "wse"]) == 0
    assert main(["plan", *program[:3], "--mesh", "2x2"]) == 2
    assert "--mesh is for the mesh; add --target wse" in capsys.readouterr().err
