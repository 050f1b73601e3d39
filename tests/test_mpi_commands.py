"""The commands under `mpiexec`, and plans for a cluster."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
from mpi_job import mpiexec
from support import MTTKRP, run_python

import tcompiler as tc
from tcompiler.cli import main

# One job runs every command, and keeps what each rank gave and printed.
_RUNNER = """
import contextlib, io, json, sys
from mpi4py import MPI
from tcompiler.cli import main

outcomes = {}
for name, arguments in json.loads(sys.argv[1]).items():
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main(arguments)
        except SystemExit as stop:
            status = stop.code
    outcomes[name] = status, out.getvalue(), err.getvalue()
with open(f"rank-{MPI.COMM_WORLD.rank}.json", "w") as file:
    json.dump(outcomes, file)
"""
_FIT = ["--rank", "2", "--max-iters", "2", "--tol", "0"]
_RANDOM = ["I=random", "x=random", "--size", "s=70001,i=70003", "--shape", "x=70003"]
SAME = {
    "mttkrp": ["run", MTTKRP, "X=x.tns", "B=random", "C=random", "--size", "r=2"],
    "random": ["run", "y[s] = x[I[s]]; z[i] = x[i]", *_RANDOM, "--result", "y"],
    "labels": ["run", "Y[i,j] = X[i,j,k]", "X=x.npz", "--dtype", "float32"],
    "cp": ["cp", "x.npz", *_FIT],
    "masked": ["cp", "x.tns", *_FIT, "--mask", "stored"],
    "tucker": ["tucker", "x.tns", *_FIT],
    "table": ["moment", "samples.csv", "--order", "2", "--standardize", "--columns", "a,c"],
    "matrix": ["moment", "samples.npy", "--order", "2", "--cumulant", "--columns", "2,0"],
}
REFUSED = {
    "bad.tns, line 20001": ["cp", "bad.tns", "--rank", "2", "--target", "mpi"],
    "no folder": ["run", "y = x[i]", "x=x.tns", "-o", "absent/y.npy", "--target", "mpi"],
    "Y is sparse": [*SAME["labels"], "-o", "Y.npy", "--target", "mpi"],
    "has 4 places": [*SAME["cp"], "--grid", "2x2x1", "--target", "mpi"],
    "required: --rank": ["cp", "x.tns", "--target", "mpi"],
    "add --target mpi to share": [*SAME["cp"], "-o", "each.npz"],
}
_GCP = ["gcp", "x.tns", "--rank", "2", "--max-epochs", "1", "--epoch-iters", "5"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("commands"), np.random.default_rng(0)
    X = tc.sparse(rng.integers(8, size=(3, 300)), 1.0)
    tc.write(folder / "x.tns", X)
    tc.write(folder / "x.npz", X.with_labels({name: np.arange(8) + 5 for name in "abc"}))
    (folder / "bad.tns").write_text("1 1 1\n" * 20_000 + "1 x 1\n")
    np.save(folder / "samples.npy", samples := rng.random((20_000, 3)))
    np.savetxt(folder / "samples.csv", samples, delimiter=",", header="a,b,c")
    commands = {
        n: [*a, "-o", f"{n}.npz", "--target", "mpi"] for n, a in (SAME | {"gcp": _GCP}).items()
    }
    program = [sys.executable, "-c", _RUNNER, json.dumps(commands | REFUSED)]
    subprocess.run(
        [*mpiexec(2), *program], cwd=folder, stdin=subprocess.DEVNULL, check=True, timeout=600
    )
    return folder, [json.loads((folder / f"rank-{n}.json").read_text()) for n in range(2)]


def _values(found):
    return found.to_dense() if hasattr(found, "to_dense") else found


@pytest.mark.parametrize("name", SAME)
def test_ranks_give_what_one_process_gives(job, name, monkeypatch, capsys):
    folder, (first, second) = job
    assert first[name][0] == 0, first[name]
    assert second[name] == [0, "", ""]
    monkeypatch.chdir(folder)
    assert main([*SAME[name], "-o", "alone.npz"]) == 0
    found, expected = tc.read(f"{name}.npz"), tc.read("alone.npz")
    assert (type(found), found.dtype) == (type(expected), expected.dtype)
    assert str(getattr(found, "labels", None)) == str(getattr(expected, "labels", None))
    np.testing.assert_allclose(_values(found), _values(expected), rtol=1e-6, atol=1e-9)
    heading = re.compile(r": ([^;\n]*)")
    assert heading.search(first[name][1])[1] == heading.search(capsys.readouterr().out)[1]


def test_gcp_writes_one_model(job):
    folder, (first, second) = job
    assert (first["gcp"][0], second["gcp"]) == (0, [0, "", ""]), first["gcp"]
    assert tc.read(folder / "gcp.npz").shape == (8, 8, 8)


@pytest.mark.parametrize("cause", REFUSED)
def test_a_refusal_is_one_message(job, cause):
    folder, (first, second) = job
    status, out, err = first[cause]
    assert (status, out, err.count("\n"), second[cause]) == (2, "", 1, [2, "", ""])
    assert cause in err
    assert not (folder / "each.npz").exists()


def test_a_plan_for_a_cluster_needs_no_mpi(tmp_path, capsys):
    tc.write(path := tmp_path / "B.npy", np.ones((128, 1024)))
    operands = ["X=random", f"B={path}", "C=random", "--size", "i=128,k=128"]
    arguments = ["plan", MTTKRP, *operands, "--target", "mpi", "--processes", "4096"]
    code = (
        f"import sys; sys.modules['mpi4py'] = None; import tcompiler.cli as c; c.main({arguments})"
    )
    shown = run_python(code)
    assert main([*arguments, "--json"]) == 0
    data = json.loads(capsys.readouterr().out)
    assert np.prod([*data["grid"].values()]) == data["processes"] == 4096
    assert 0 < data["lower_bound"] <= data["words"] < data["bytes_per_rank"]
    assert f"{data['words']:,} words (lower bound" in shown
    assert "whole on every rank" not in shown

    assert main([*arguments, "--json", "--grid", "i=128,r=32"]) == 0
    assert json.loads(capsys.readouterr().out)["grid"] == {"i": 128, "j": 1, "k": 1, "r": 32}
    assert main([*arguments[:-4], "--processes", "4"]) == 2
    assert "add --target mpi" in capsys.readouterr().err
