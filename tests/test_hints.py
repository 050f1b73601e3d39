"""Refusals that speak the caller's terms, and say what was probably meant."""

from unittest import mock

import numpy as np
import pytest

import tcompiler as tc
from tcompiler.cli import main
from tcompiler.errors import counted
from tcompiler.frontends import parser

ONES = np.ones(3)


def test_plurals():
    nouns = ["mode", "index", "unique entry", "index array", "pass"]
    assert [counted(1, noun) for noun in nouns] == [f"1 {noun}" for noun in nouns]
    assert counted(0, "mode") == "0 modes"
    many = [counted(1000, noun).removeprefix("1,000 ") for noun in nouns]
    assert many == ["modes", "indices", "unique entries", "index arrays", "passes"]
    with pytest.raises(tc.Error, match="has 1 index, and A has 2 modes"):
        tc.evaluate("y = A[i]", A=np.eye(2))
    with pytest.raises(tc.Error, match="has 1 mode, counted from 0"):
        tc.ttv(ONES, ONES, 1)


@pytest.mark.parametrize(
    ("second", "target", "cause"),
    [
        ("x.npy", None, "^operand 1 is a str"),
        (tc.Spec((3,)), None, "^operand 1 is a Spec"),
        (ONES * 1e300, tc.WSE((1, 1)), "^operand 1 has a largest magnitude"),
    ],
)
def test_einsum_numbers_its_operands(second, target, cause):
    with pytest.raises(tc.Error, match=cause):
        tc.einsum("i,i", ONES, second, target=target)


def test_columns_in_one_string(read):
    with pytest.raises(tc.Error, match=r"give several as a list: \['a', 'b'\]"):
        read("a,b\nx,y\n", "t.csv", columns="a, b")
    assert read('"a,b",a,b\nw,x,y\n', "t.csv", columns="a,b").shape == (1,)


@pytest.mark.parametrize(
    ("value", "hint"),
    [("rand", "did you mean x=random?"), ("ones", "a file, a number or 'random'"), ("r.npy", "")],
)
def test_a_word_that_names_no_file(value, hint, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["run", "y = x[i]", f"x={value}"]) == 2
    message = capsys.readouterr().err.strip()
    assert message.endswith(hint) if hint else "random" not in message


def test_load_points_to_read(tmp_path):
    tc.write(tmp_path / "model.npz", tc.CPModel(np.ones(1), [np.ones((2, 1))] * 2))
    with pytest.raises(ValueError, match=r"for a tensor or a model, use tcompiler\.read"):
        tc.load(tmp_path / "model.npz")


def test_the_reference_refuses_what_memory_cannot_hold():
    x = np.broadcast_to(1.0, 5 * 10**6)
    with pytest.raises(tc.Error) as refused:
        tc.reference("Y[i,j] = x[i] + x[j]", x=x)
    assert isinstance(refused.value, MemoryError)


@pytest.mark.parametrize(
    "model",
    [tc.CPModel(np.ones(1), [np.ones((2, 1))] * 2), tc.TuckerModel(np.eye(2), [np.eye(2)] * 2)],
    ids=["cp", "tucker"],
)
def test_a_score_refuses_what_memory_cannot_hold(model):
    with (
        mock.patch.object(type(model), "_unit", side_effect=MemoryError),
        pytest.raises(tc.Error, match="not enough memory"),
    ):
        model.score(model)


def test_a_command_parses_its_program_once(capsys):
    with mock.patch.object(parser, "parse_generated", wraps=parser.parse_generated) as parsing:
        assert main(["plan", "y = x[i]", "x=random", "--size", "i=3"]) == 0
    assert parsing.call_count == 1
