"""Writing a tensor as a table: a row for each entry, with its labels or its coordinates."""

import re
from collections.abc import Sequence

import numpy as np

from tcompiler.errors import InvalidType
from tcompiler.io.options import Tensor
from tcompiler.io.printer import print_rows
from tcompiler.io.problems import quoted, warn
from tcompiler.io.sink import Sink
from tcompiler.io.tns import shape_shows
from tcompiler.native.memory import Array, require
from tcompiler.native.routine import Routine
from tcompiler.storage.tensor import SparseTensor

_NEWLINE = ord("\n")
_FORMULA = re.compile(r"[=@]|[+-].*[(|!]", re.S)


def write(sink: Sink, tensor: Tensor) -> None:
    if tensor.dtype.kind == "c" or not tensor.ndim:
        raise InvalidType("a table holds no complex values and no scalar; write to .npz or .tns")
    separator = "\t" if sink.suffix == ".tsv" else ","
    if not isinstance(tensor, SparseTensor):
        require(8 * tensor.ndim * tensor.size, f"listing {tensor.size:,} coordinates")
        coordinates = list(np.indices(tensor.shape).reshape(tensor.ndim, tensor.size))
        _write_coordinates(sink, coordinates, tensor, separator)
    elif (labels := tensor.labels) is not None:
        _write_labels(sink, tensor, labels, separator)
    else:
        _write_coordinates(sink, tensor.coords, tensor.values, separator)
        if not shape_shows(tensor):
            warn(sink.name, f"a table loses the empty slices at the end of shape {tensor.shape}")


def _write_coordinates(
    sink: Sink, coordinates: Sequence[Array], values: Array, separator: str
) -> None:
    def printer(columns: Sequence[Array], part: Array) -> bytes:
        return print_rows(columns, part).replace(b" ", separator.encode())

    names = [*(f"mode_{mode}" for mode in range(len(coordinates))), "value\n"]
    sink.write_rows(separator.join(names).encode(), coordinates, values, printer)


def _write_labels(
    sink: Sink, tensor: SparseTensor, labels: dict[str, Array], separator: str
) -> None:
    """Every label is quoted, which tells a numeric one from a coordinate."""
    texts = [array.astype(str).tolist() for array in labels.values()]
    pieces = [_cell(text, separator) for each in texts for text in each]
    offsets = np.cumsum([0, *map(len, pieces)])
    firsts = np.cumsum([0, *tensor.shape[:-1]])[:, None]
    cells = np.frombuffer(b"".join(pieces), np.uint8)

    def printer(columns: Sequence[Array], part: Array) -> bytes:
        numbers, chosen = np.frombuffer(print_rows([], part), np.uint8), np.array(columns) + firsts
        text = np.empty(len(numbers) + (offsets[chosen + 1] - offsets[chosen]).sum(), np.uint8)
        _join(*chosen.shape, chosen, offsets, cells, numbers, text)
        return text.tobytes()

    value = next(
        n for n in ("value", "values", "val", "_".join([*labels, "value"])) if n not in labels
    )
    header = b"".join(_cell(name, separator) for name in labels) + _cell(value, "\n")
    sink.write_rows(header, tensor.coords, tensor.values, printer)
    for name, column, each in zip(labels, tensor.coords, texts, strict=True):
        if not np.bincount(column, minlength=len(each)).all():
            warn(sink.name, f"a table loses the labels of {quoted(name)} that have no entry")
        if formula := next(filter(_FORMULA.match, [name, *each]), None):
            warn(sink.name, f"a spreadsheet would run {quoted(formula)}; import the labels as text")


def _cell(text: str, end: str) -> bytes:
    return ('"' + text.replace('"', '""') + '"' + end).encode(errors="backslashreplace")


@Routine
def _join(
    modes: int, rows: int, chosen: Array, offsets: Array, cells: Array, numbers: Array, text: Array
) -> int:
    at, number = 0, 0
    for row in range(rows):
        for mode in range(modes):
            cell = chosen[mode * rows + row]
            for place in range(offsets[cell], offsets[cell + 1]):
                text[at] = cells[place]
                at += 1
        while True:
            text[at] = numbers[number]
            at, number = at + 1, number + 1
            if text[at - 1] == _NEWLINE:
                break
    return at
