"""The main job from an installed package, outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

from support import MTTKRP

ROOT = Path(__file__).parents[1]


def call(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_wheel_and_a_git_url(tmp_path):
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
    call(sys.executable, "-m", "venv", scripts.parent, cwd=tmp_path)
    (tmp_path / "X.tns").write_text("1 1 1 2.0\n2 1 1 3.0\n")
    (tmp_path / "F.tns").write_text("matrix\n2\n1 2\n1 10\n")
    job = ["run", MTTKRP, "X=X.tns", "B=F.tns", "C=F.tns"]
    for package, command in (
        (next(tmp_path.glob("*.whl")), [scripts / "tcompiler"]),
        (f"git+{source.as_uri()}", [scripts / "python", "-m", "tcompiler"]),
    ):
        call(scripts / "pip", "install", "--no-compile", package, cwd=tmp_path)
        assert "M: dense 2 x 2 float64; sum 505," in call(*command, *job, cwd=tmp_path)
        call(scripts / "pip", "uninstall", "--yes", "tcompiler", cwd=tmp_path)
