"""The main job from an installed package, outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

from support import MTTKRP

ROOT = Path(__file__).parents[1]


def call(*command, cwd):
    words = [*map(str, command)]
    done = subprocess.run(words, cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_and_a_git_url(tmp_path, monkeypatch):
    # Or each of the processes below would compile NumPy and numba to bytecode again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    source, scripts = tmp_path / "source", tmp_path / "environment" / "bin"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    call("git", "init", cwd=source)
    call("git", "add", ".", cwd=source)
    call(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "commit",
        "--no-gpg-sign",
        "-m.",
        cwd=source,
    )
    call(sys.executable, "-m", "build", "--outdir", tmp_path, source, cwd=tmp_path)
    call(sys.executable, "-m", "venv", "--without-pip", scripts.parent, cwd=tmp_path)
    pip = [sys.executable, "-m", "pip", "--python", scripts / "python"]
    (tmp_path / "X.tns").write_text("1 1 1 2.0\n2 1 1 3.0\n")
    (tmp_path / "F.tns").write_text("matrix\n2\n1 2\n1 10\n")
    job = ["run", MTTKRP, "X=X.tns", "B=F.tns", "C=F.tns"]

    def works(package, *command):
        call(*pip, "install", "--no-compile", package, cwd=tmp_path)
        return "M: dense 2 x 2 float64; sum 505," in call(*command, *job, cwd=tmp_path)

    assert works(next(tmp_path.glob("*.whl")), scripts / "tcompiler")
    call(scripts / "tcompiler", "build", "s = 2 * a", "a=1.5", "-o", "kernel", cwd=tmp_path)
    loading = "import tcompiler as tc; print(tc.load('kernel')(a=4))"
    assert call(scripts / "python", "-c", loading, cwd=tmp_path) == "8.0\n"
    in_the_clone = "import tcompiler as tc; print(tc.evaluate('s = 2 * a', a=4.0))"
    assert call(scripts / "python", "-c", in_the_clone, cwd=source) == "8.0\n"
    call(*pip, "uninstall", "--yes", "tcompiler", cwd=tmp_path)
    assert works(f"git+{source.as_uri()}", scripts / "python", "-m", "tcompiler")
