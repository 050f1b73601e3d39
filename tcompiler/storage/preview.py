"""A sparse tensor as a notebook shows it: its size, and the first and last entries."""

import math
from collections.abc import Mapping

import numpy as np

from tcompiler import display
from tcompiler.native.memory import Array
from tcompiler.native.sizes import format_bytes
from tcompiler.storage.layout import Layout

_AT_EACH_END = 5
_LONGEST_LABEL = 40


def as_html(layout: Layout, labels: Mapping[str, Array] | None) -> str:
    count, shape = layout.count, layout.shape
    facts = [
        " x ".join(f"{extent:,}" for extent in shape),
        f"{count:,} {'entry' if count == 1 else 'entries'}",
        f"density {count / max(math.prod(shape), 1):.3g}",
        str(layout.values.dtype),
        str(layout.format),
        format_bytes(sum(array.nbytes for array in layout.arrays())),
    ]
    shown = {*range(min(count, _AT_EACH_END)), *range(max(count - _AT_EACH_END, 0), count)}
    columns, values = layout.entries_at(np.array(sorted(shown), np.int64))
    if labels:
        columns = [names[column] for names, column in zip(labels.values(), columns, strict=True)]
    heading = [*(labels or (f"mode {mode}" for mode in range(len(shape)))), "value"]
    rows = [[*map(_cell, entry)] for entry in zip(*columns, values, strict=True)]
    if len(rows) < count:
        rows.insert(_AT_EACH_END, ["…"] * len(heading))
    return display.line("SparseTensor", facts) + (display.table(heading, rows) if rows else "")


def _cell(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"
