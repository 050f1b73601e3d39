"""Following the labels of files through a program, to its results."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tcompiler.errors import InvalidValue
from tcompiler.ir.checks import reads
from tcompiler.ir.expr import Program
from tcompiler.native.memory import Array


class _Mode(NamedTuple):
    operand: str
    name: str
    labels: Array


def result_labels(program: Program, operands: Mapping[str, Any]) -> dict[str, dict[str, Array]]:
    """The labels of each statement that has them in all its modes.

    Kernels pair coordinates, so an index over two modes with different labels is refused.
    """
    known: dict[tuple[str, int], _Mode] = {}
    for operand, tensor in operands.items():
        for place, mode in enumerate((getattr(tensor, "labels", None) or {}).items()):
            known[operand, place] = _Mode(operand, *mode)
    results = {}
    for statement in program.statements:
        target, by_index = statement.target, dict[object, _Mode]()
        for access in reads(statement):
            for place, index in enumerate(access.subscripts):
                if isinstance(index, str) and (mode := known.get((access.name, place))):
                    _check_alike(index, by_index.setdefault(index, mode), mode)
        modes = {
            n: by_index[index] for n, index in enumerate(target.subscripts) if index in by_index
        }
        known |= {(target.name, place): mode for place, mode in modes.items()}
        labels: dict[str, Array] = {}
        for place, mode in modes.items():
            labels[f"{mode.name}_{place}" if mode.name in labels else mode.name] = mode.labels
        if labels and len(labels) == len(target.subscripts):
            results[target.name] = labels
    return results


def _check_alike(index: str, first: _Mode, second: _Mode) -> None:
    if first is second or np.array_equal(first.labels.astype(str), second.labels.astype(str)):
        return
    remedy = "give both files one list of labels with --labels FILE"
    if first.operand == second.operand:
        remedy = f"read the table with --same-labels {first.name},{second.name}"
    raise InvalidValue(
        f"index {index} runs over {first.name!r} of {first.operand} and {second.name!r} of "
        f"{second.operand}, whose labels differ; {remedy}"
    )
