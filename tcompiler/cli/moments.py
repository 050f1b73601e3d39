"""The `moment` command."""

import argparse
import sys
import time
from collections.abc import Iterator

import numpy as np

from tcompiler.algorithms.accumulator import MomentAccumulator
from tcompiler.algorithms.moments import programs, summaries, tensors
from tcompiler.algorithms.moments.samples import Samples, checked_samples
from tcompiler.algorithms.moments.tensors import checked_order, result_type
from tcompiler.backends.cpu.target import CPU
from tcompiler.cli import report
from tcompiler.cli.arguments import SAMPLE_FLAGS
from tcompiler.cli.shared_samples import read_samples
from tcompiler.cli.targets import is_first, ranks_of
from tcompiler.errors import InvalidValue, counted
from tcompiler.io import check_writable, write
from tcompiler.io.options import Options
from tcompiler.io.problems import listed, quoted
from tcompiler.io.samples import SampleFile, open_samples
from tcompiler.kernel.ranks import MPI
from tcompiler.native.memory import DType
from tcompiler.planner.reasons import format_seconds
from tcompiler.storage.symmetric import SymmetricTensor, in_type

# The tensor, the number of rows, and the names of the columns.
_Found = tuple[SymmetricTensor, int, list[str] | None]


def moment(arguments: argparse.Namespace) -> None:
    order = checked_order(arguments.order)
    if writes := arguments.output is not None and is_first(arguments.on):
        check_writable(arguments.output)
    options = Options(
        shape=arguments.shape,
        order=arguments.matrix_order,
        columns=None if arguments.columns is None else tuple(arguments.columns),
        **{name: getattr(arguments, name) for name in SAMPLE_FLAGS},
    )
    start = time.perf_counter()
    if ranks := ranks_of(arguments.on):
        result, count, names = _on_ranks(arguments, options, order, ranks)
    else:
        result, count, names = _streamed(arguments, options, order, arguments.on)
    seconds = format_seconds(time.perf_counter() - start)
    if writes:
        write(arguments.output, result)
    name = f"{'K' if arguments.cumulant else 'M'}{order}"
    print(report.describe_result(name, result, with_values=arguments.output is None), flush=True)
    rows, columns = counted(count, "row"), counted(len(result), "column")
    shown = f" ({listed(names)})" if names else ""
    print(f"{rows} of {columns}{shown} in {seconds}", file=sys.stderr)


def _streamed(arguments: argparse.Namespace, options: Options, order: int, target: CPU) -> _Found:
    with open_samples(arguments.input, options, arguments.header, arguments.progress) as file:
        seen: list[tuple[int, DType]] = []
        parts = _checked_parts(file, seen)
        if arguments.center or arguments.cumulant or arguments.standardize:
            result = _central(parts, order, arguments, file.names, target)
        else:
            result = summaries.raw_moment(parts, order, target)
    return in_type(result, seen[0][1]), sum(rows for rows, _ in seen), file.names


def _on_ranks(arguments: argparse.Namespace, options: Options, order: int, target: MPI) -> _Found:
    X, names = read_samples(arguments, options, target)
    if not X.shape[0]:
        raise InvalidValue(f"{arguments.input}: there are no rows of numbers")
    if arguments.cumulant:
        result = tensors.cumulant(X, order, target=target)
    else:
        result = tensors.moment(X, order, arguments.center or arguments.standardize, target=target)
    if arguments.standardize:
        covariance = tensors.cumulant(X, 2, target=target)
        scaled = _standardised(result, covariance, names, CPU(target.threads))
        result = in_type(scaled, result.dtype)
    return result, X.shape[0], names


def _checked_parts(file: SampleFile, seen: list[tuple[int, DType]]) -> Iterator[Samples]:
    """The matrices that have rows. `seen` receives the rows of each, and its type of result."""
    for part in map(checked_samples, file.parts):
        if part.shape[0]:
            seen.append((part.shape[0], result_type(part)))
            yield part
    if not seen:
        raise InvalidValue("there are no rows of numbers")


def _central(
    parts: Iterator[Samples],
    order: int,
    arguments: argparse.Namespace,
    names: list[str] | None,
    target: CPU,
) -> SymmetricTensor:
    totals = MomentAccumulator(order, keep="central", target=target)
    for part in parts:
        totals.update(part)
    result = totals.cumulant() if arguments.cumulant else totals.moment(center=True)
    if not arguments.standardize:
        return result
    return _standardised(result, totals.moment(2, center=True), names, target)


def _standardised(
    result: SymmetricTensor, covariance: SymmetricTensor, names: list[str] | None, target: CPU
) -> SymmetricTensor:
    order, columns = result.ndim, np.arange(len(result))
    variances = covariance[columns, columns].astype(np.float64)
    if constant := np.flatnonzero(variances == 0).tolist():
        name = quoted(names[constant[0]]) if names else constant[0]
        raise InvalidValue(
            f"column {name} is constant, so it cannot be standardised; leave it out with --columns"
        )
    operands = {"T": result, "s": variances**-0.5}
    return programs.symmetric_result(order, programs.scaled(order), operands, target)
