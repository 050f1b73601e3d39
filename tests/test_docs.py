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


def test_links_to_headings():
    for page in PAGES:
        for link, anchor in re.findall(r"\]\(([\w./-]*)#(.*?)\)", page.read_text(encoding="utf-8")):
            text = (page.parent / (link or page.name)).read_text(encoding="utf-8").lower()
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in anchors, (page.name, link)


def test_the_poisson_example_lowers_its_loss(capsys):
    runpy.run_path(str(ROOT / "examples" / "poisson_cp.py"))
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 5
    assert losses == sorted(set(losses), reverse=True)


@pytest.fixture
def example(tmp_path, monkeypatch):
    def run(name):
        monkeypatch.chdir(tmp_path)
        found = runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
        assert (tmp_path / f"{name}.png").stat().st_size
        return found

    return run


def test_the_fluorescence_example_finds_the_three_spectra(example):
    found = example("fluorescence")
    assert found["model"].fit == pytest.approx(0.97495148, abs=1e-7)
    assert sorted(found["peaks"]) == pytest.approx([286, 305, 358], abs=4)


def test_the_flights_example_finds_the_airlines(example, capsys):
    found = example("flights")
    assert found["flights"].sum() == pytest.approx(336_776, rel=0.03)
    out = capsys.readouterr().out
    assert all(network in out for network in ("by DL, to ATL", "by US, to CLT"))


def test_the_custom_loss_restores_the_peaks(example):
    errors = example("custom_loss")["errors"]
    assert errors["censored loss"] < 0.03 < 0.15 < errors["least squares"]


def test_the_contraction_example_checks_and_explains_each_product(capsys):
    runpy.run_path(str(ROOT / "examples" / "contraction.py"))
    assert capsys.readouterr().out.count("Compute C") == 3


def test_the_bounds_example_cuts_the_rank_index_last():
    plans = runpy.run_path(str(ROOT / "examples" / "mttkrp_bounds.py"))["plans"]
    assert all(plan.words >= plan.lower_bound for plan in plans.values())
    assert [plan.grid["r"] for plan in plans.values()] == [1, 1, 4, 8, 16]


def test_the_mesh_example_picks_a_quick_strategy():
    cycles = runpy.run_path(str(ROOT / "examples" / "ttv_on_mesh.py"))["cycles"]
    assert cycles["auto"] <= 1.1 * min(cycles.values()) < cycles["reduce"]
