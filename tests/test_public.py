"""The public names, and their place in the manual."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import tcompiler as tc

DOCS = Path(__file__).parents[1] / "docs"
PUBLIC = {name: getattr(tc, name) for name in tc.__all__} | {
    f"{module}.{name}": getattr(getattr(tc, module), name)
    for module in ("tenalg", "emulator")
    for name in getattr(tc, module).__all__
    if name not in tc.__all__
}


def test_the_index_lists_the_public_names_and_no_others():
    listed = re.findall(r"\[`([\w.]+)`\]\(", (DOCS / "api.md").read_text(encoding="utf-8"))
    assert sorted(listed) == sorted(PUBLIC)
    assert [name for name, value in PUBLIC.items() if not value.__doc__] == []


@pytest.mark.parametrize("name", [name for name in tc.__all__ if inspect.isclass(PUBLIC[name])])
def test_each_member_has_a_docstring_and_is_in_the_manual(name):
    manual = "".join(page.read_text(encoding="utf-8") for page in DOCS.glob("*.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", manual, re.DOTALL))))
    kind = PUBLIC[name]
    for member in set(dir(kind)) - {*dir(Exception), *dir(tuple)}:
        if not member.startswith("_"):
            assert member in words
            value = getattr(kind, member)
            assert value.__doc__ or not (callable(value) or isinstance(value, property)), member


@pytest.mark.parametrize(
    ("make", "remedy"),
    [
        (lambda: tc.Kernel("y[i] = x[i]"), "tcompiler.compile"),
        (lambda: tc.SparseTensor(([0], [0]), [1.0], shape=(2, 2)), "tcompiler.sparse"),
        (lambda: tc.compile("y[i] = x[i]", target=tc.CPU), r"CPU\(\)"),
    ],
)
def test_a_class_in_place_of_a_call_names_the_call(make, remedy):
    with pytest.raises(tc.Error, match=remedy):
        make()


@pytest.mark.parametrize(
    "use", ["S * 2", "S @ x", "x @ S", "x + S", "np.sum(S)", "S == 0", "S != x"]
)
def test_a_sparse_tensor_refuses_operators(use):
    S = tc.sparse(([0], [1]), [1.0], shape=(2, 2))
    with pytest.raises(tc.Error, match=r"SparseTensor has no .*evaluate") as caught:
        eval(use, {"S": S, "x": np.ones(2), "np": np})
    assert isinstance(caught.value, TypeError)
    assert S in {S}
    assert S not in (None, "random")
