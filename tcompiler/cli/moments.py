"""The `moment` command."""

import argparse
import sys
import time
from collections.abc import Iterator

import numpy as np

from tcompiler.algorithms import moment_programs as programs
from tcompiler.algorithms import summaries
from tcompiler.algorithms.accumulator import MomentAccumulator
from tcompiler.algorithms.moments import checked_order, result_type
from tcompiler.algorithms.samples import Samples, checked_samples
from tcompiler.backends.cpu.target import CPU
from tcompiler.cli import report
from tcompiler.cli.arguments import SAMPLE_FLAGS
from tcompiler.errors import InvalidValue
from tcompiler.io import check_writable, write
from tcompiler.io.options import Options
from tcompiler.io.problems import counted, listed, quoted
from tcompiler.io.samples import SampleFile, open_samples
from tcompiler.native.memory import DType
from tcompiler.planner.reasons import format_seconds
from tcompiler.storage.symmetric import SymmetricTensor, in_type


def moment(arguments: argparse.Namespace) -> None:
    order, target = checked_order(arguments.order), CPU(arguments.threads)
    if arguments.output is not None:
        check_writable(arguments.output)
    options = Options(
        shape=arguments.shape,
        order=arguments.matrix_order,
        columns=None if arguments.columns is None else tuple(arguments.columns),
        **{name: getattr(arguments, name) for name in SAMPLE_FLAGS},
    )
    start = time.perf_counter()
    with open_samples(arguments.input, options, arguments.header, arguments.progress) as file:
        seen: list[tuple[int, DType]] = []
        parts = _checked_parts(file, seen)
        if arguments.center or arguments.cumulant or arguments.standardize:
            result = _central(parts, order, arguments, file.names, target)
        else:
            result = summaries.raw_moment(parts, order, target)
    result = in_type(result, seen[0][1])
    seconds = format_seconds(time.perf_counter() - start)
    if arguments.output is not None:
        write(arguments.output, result)
    name = f"{'K' if arguments.cumulant else 'M'}{order}"
    print(report.describe_result(name, result, with_values=arguments.output is None), flush=True)
    rows, columns = counted(sum(rows for rows, _ in seen), "row"), counted(len(result), "column")
    names = f" ({listed(file.names)})" if file.names else ""
    print(f"{rows} of {columns}{names} in {seconds}", file=sys.stderr)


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
    columns = np.arange(len(result))
    variances = totals.moment(2, center=True)[columns, columns]
    if constant := np.flatnonzero(variances == 0).tolist():
        name = quoted(names[constant[0]]) if names else constant[0]
        raise InvalidValue(
            f"column {name} is constant, so it cannot be standardised; leave it out with --columns"
        )
    operands = {"T": result, "s": variances**-0.5}
    return programs.symmetric_result(order, programs.scaled(order), operands, target)
