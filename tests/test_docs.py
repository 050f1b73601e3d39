"""The examples in the manual, and the example scripts."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from tcompiler.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks" / "README.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_page(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {}
    for link in re.findall(r"\]\((?!https?:)([\w./-]+\.\w+)[#)]", text):
        assert (page.parent / link).exists(), link
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, namespace)
        for line in re.findall(r"^tcompiler (.*)", block.replace("\\\n", ""), re.MULTILINE):
            assert main(shlex.split(line, comments=True)) == 0


def test_the_poisson_example_lowers_its_loss(capsys):
    runpy.run_path(str(ROOT / "examples" / "poisson_cp.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 5
    assert losses == sorted(set(losses), reverse=True)
