"""A file of samples, of which each rank reads a share."""

import argparse
from typing import Any

import numpy as np

from tcompiler.io.events.numbers import NumberTable
from tcompiler.io.file_formats import recognise
from tcompiler.io.options import Options
from tcompiler.io.problems import Defect
from tcompiler.io.samples import chosen_columns, is_number_table
from tcompiler.io.source import Source
from tcompiler.io.text import reading_text
from tcompiler.kernel.kernel import compile
from tcompiler.kernel.ranks import MPI
from tcompiler.kernel.ranks.reading import ReadingRanks, on_ranks, tensor_in
from tcompiler.records import replace
from tcompiler.storage.formats import SYMMETRIC


def read_samples(
    arguments: argparse.Namespace, options: Options, target: MPI
) -> tuple[Any, list[str] | None]:
    """The distributed matrix of the chosen columns, and their names if they have any."""

    def reader(
        source: Source, ranks: ReadingRanks
    ) -> tuple[Any, list[str] | None, list[int] | None]:
        kind = recognise(source, plain := replace(options, columns=None))
        if is_number_table(source, kind, options, arguments.header):
            with reading_text(source, options.encoding) as text:
                table = NumberTable(text, options, arguments.header)
                rows = np.concatenate([np.empty((0, len(table.names))), *table.blocks()])
            extents = ranks.total(len(rows)), len(table.names)
            return ranks.dense(rows.reshape(-1), extents, "C"), table.names, None
        X = tensor_in(source, ranks, kind, plain)
        if (format := getattr(X, "format", None)) == SYMMETRIC:
            raise Defect("the file holds a symmetric tensor, not samples")
        shape = (*X.shape, 1) if X.ndim == 1 and format == "dense" else X.shape
        return X, *chosen_columns(shape, getattr(X, "labels", None), options, source.name)

    X, names, places = on_ranks(target, arguments.input, arguments.progress, reader)
    if X.ndim == 1:
        X = compile("Y[n,a] = X[n] * one[a]", target=target)(X=X, one=np.ones(1, X.dtype))
    if places is not None:
        X = compile("Y[n,a] = X[n,I[a]]", target=target)(X=X, I=np.array(places))
    return X, names
