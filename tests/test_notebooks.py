"""What a notebook shows."""

from xml.etree import ElementTree

import numpy as np
import pytest
from support import random_sparse

import tcompiler as tc


def shown(value):
    return ElementTree.fromstring(f"<div>{value._repr_html_().replace('<hr>', '')}</div>")


def rows(value):
    return [[cell.text for cell in row] for row in shown(value).iter("tr")]


@pytest.mark.parametrize(
    "format", ["coo", "csc", "dcsr", "compressed,dense", "bsr(2,3)", "bsc(4,4)"]
)
def test_a_sparse_tensor_shows_ten_of_its_entries(format):
    X = random_sparse((9, 7), 30, format=format)
    heading, *body = rows(X)
    assert heading == ["mode 0", "mode 1", "value"]
    assert body.pop(5) == ["…"] * 3
    entries = {(int(i), int(j), float(value)) for i, j, value in body}
    assert len(entries) == 10
    assert entries <= set(zip(*X.coords, X.values, strict=True))


def test_labels_are_shown_as_text():
    labels = {"<b>": ["a & b", "<script>"], "year": [2001, 2002]}
    X = tc.sparse(([0, 1], [1, 0]), [1, 2]).with_labels(labels)
    assert rows(X) == [["<b>", "year", "value"], ["a & b", "2002", "1"], ["<script>", "2001", "2"]]


@pytest.mark.parametrize("shape", [(0, 3), (10**18,) * 20])
def test_an_empty_tensor_shows_its_size(shape):
    X = tc.sparse([], [], shape)
    assert "0 entries" in "".join(shown(X).itertext())
    assert not rows(X)


@pytest.mark.parametrize("target", [tc.CPU(), tc.MPI(processes=4)])
def test_a_plan_shows_its_program_and_steps(target):
    plan = tc.compile("y[i] = x[i] < 1  # <b>", target=target).plan(x=np.ones(8))
    assert [block.text for block in shown(plan).iter("pre")] == [plan.program, str(plan)]
