"""The language's operators in CSL. Those that are called have their text in the operator table."""

import re

from tcompiler.errors import InvalidValue
from tcompiler.ir.operators import OPERATORS, Csl

SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
SYMBOLS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
IN_LANES = {"add": "@fadds", "sub": "@fsubs", "mul": "@fmuls", "neg": "@fnegs", "abs": "@fabss"}


def called(name: str) -> Csl | None:
    """The function that computes an operation of Loops; None if it needs none."""
    if (operator := OPERATORS.get(name)) is None:
        return None
    if operator.csl is None and operator.symbol is None:
        raise InvalidValue(f"{name} does not run on the mesh; use the CPU")
    return operator.csl


def is_written(function: Csl) -> bool:
    """Whether a program defines it, as <math> lacks it."""
    return ";" in function.text


def definitions(name: str) -> dict[str, str]:
    """The bodies that a call of `name` needs, each after those that it calls."""
    if (function := called(name)) is None or not is_written(function):
        return {}
    found: dict[str, str] = {}
    for other in re.findall(r"(?<![\w.@])(\w+)\(", function.text):
        found |= definitions(other)
    return found | {name: function.text}
