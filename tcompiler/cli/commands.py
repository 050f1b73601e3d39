"""What each command does. Results go to standard output, and messages to standard error."""

import argparse
import json
import os
import sys
import time
from typing import Any

from tcompiler import __version__
from tcompiler.algorithms.models.model import Model
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.cli import report
from tcompiler.cli.build import build_folder
from tcompiler.cli.decompositions import decompose
from tcompiler.cli.files import file_options, in_type, read_file
from tcompiler.cli.model_report import describe_model, model_heading
from tcompiler.cli.moments import moment as moment
from tcompiler.cli.operands import by_name, load_operands
from tcompiler.cli.targets import is_first
from tcompiler.errors import Error, InvalidValue, counted
from tcompiler.io import check_writable, write
from tcompiler.io.file_formats import named_by
from tcompiler.io.label_files import check_labels_writable, write_labels
from tcompiler.io.reading import in_format
from tcompiler.io.replacing import destination
from tcompiler.io.writing import write_tensor
from tcompiler.ir.checks import normal_name, results_of
from tcompiler.kernel.devices import Elsewhere
from tcompiler.kernel.kernel import Kernel, compile
from tcompiler.kernel.ranks.writing import on_first_rank
from tcompiler.native import cache_folder
from tcompiler.native.host import processor, usable_cores
from tcompiler.native.memory import Array, available_bytes
from tcompiler.native.sizes import format_bytes
from tcompiler.storage.elements import ELEMENT_TYPES
from tcompiler.storage.tensor import SparseTensor

cp = gcp = tucker = decompose


def _kernel(arguments: argparse.Namespace, reproducible: bool = False) -> Kernel:
    return compile(
        arguments.source,
        formats=by_name(arguments.format, "--format"),
        outputs=arguments.result,
        target=arguments.on,
        memory_limit=arguments.memory_limit,
        reproducible=reproducible,
    )


def _output_paths(texts: list[str], results: tuple[str, ...]) -> dict[str, str]:
    pairs = []
    for text in texts:
        name, sign, path = text.partition("=")
        if sign and normal_name(name) in results:
            pairs.append((name, path))
        elif len(results) == 1:
            pairs.append((results[0], text))
        else:
            raise InvalidValue(
                f"the results are {', '.join(results)}, so write -o NAME=FILE, not {text}"
            )
    paths = by_name(pairs, "-o for")
    if len(set(map(os.path.realpath, paths.values()))) < len(paths):
        raise InvalidValue("two results cannot be written to one file")
    return paths


def _delivered(result: Any, path: str | None, labels: dict[str, Array] | None) -> Any:
    """Write a result, and give it whole. Of a distributed one, only the first rank gets that."""
    format = getattr(result, "format", None)
    if isinstance(result, DistributedTensor):
        result = on_first_rank(result, destination(path).parent if path else None)
    if path is not None:
        keeps = isinstance(result, SparseTensor) and (kind := named_by(path)) and kind.holds_labels
        write_tensor(path, result.with_labels(labels) if keeps else result, None, format)
    return result


def run(arguments: argparse.Namespace) -> None:
    kernel = _kernel(arguments)
    program = kernel._request.program
    names = results_of(program, arguments.result)
    paths = _output_paths(arguments.output, names)
    written = paths if is_first(arguments.on) else {}
    for path in written.values():
        check_writable(path)
    if arguments.repeat < 1:
        raise InvalidValue("--repeat must be at least 1")
    seconds: dict[str, float] = {}
    operands, labels = load_operands(arguments, program, seconds, draw=True)

    start = time.perf_counter()
    planned = kernel.plan(operands)
    planning = time.perf_counter() - start
    for name, path in written.items():
        try:
            check_writable(path, sparse=planned._is_sparse(name))
        except Error:
            # The path passed before, so only the kind of result can be at fault.
            advice = f"write it to .tns or .npz, or add --format {name}=dense"
            raise InvalidValue(f"{name} is sparse; {advice}") from None
    profile = kernel.profile(operands)
    seconds |= profile.seconds | {"plan": planning}

    results = dict(zip(names, profile.result if len(names) > 1 else [profile.result], strict=True))
    lines = []
    for name, result in results.items():
        start = time.perf_counter()
        whole = _delivered(result, written.get(name), labels.get(name))
        if name in paths:
            seconds[f"write {paths[name]}"] = time.perf_counter() - start
        if whole is not None:
            lines.append(report.describe_result(name, whole, with_values=name not in paths))
    print(*lines, sep="\n", flush=True)
    if profile.cycles:
        print(report.describe_cycles("Emulated cycles:", profile.cycles), file=sys.stderr)
    if isinstance(arguments.on, Elsewhere):
        machine = arguments.on._timed_on(profile)
    else:
        data = planned.to_dict()
        threads = max(step.get("threads", 1) for step in data["steps"])
        machine = f"{counted(threads, 'thread')}, {data['vectors']}"
    print(report.describe_times(f"Time ({machine}):", seconds), file=sys.stderr)
    if arguments.repeat > 1:
        later = (kernel.profile(operands) for _ in range(arguments.repeat - 1))
        fastest = min(later, key=lambda call: sum(call.seconds.values()))
        if fastest.cycles:
            heading = "Emulated cycles of a later call:"
            print(report.describe_cycles(heading, fastest.cycles), file=sys.stderr)
        heading = f"The fastest of {arguments.repeat - 1} more calls:"
        print(report.describe_times(heading, fastest.seconds), file=sys.stderr)


def plan(arguments: argparse.Namespace) -> None:
    kernel = _kernel(arguments, reproducible=arguments.repeated)
    planned = kernel.plan(load_operands(arguments, kernel._request.program, {}, draw=False)[0])
    if arguments.json:
        print(json.dumps(planned.to_dict(), indent=2))
    else:
        print(planned.source if arguments.code else planned)


def build(arguments: argparse.Namespace) -> None:
    build_folder(_kernel(arguments), arguments)


def convert(arguments: argparse.Namespace) -> None:
    if (arguments.output is None) == (arguments.named_output is None):
        raise InvalidValue("name one file to write, as in: tcompiler convert in.csv out.npz")
    source, path = arguments.input, arguments.output or arguments.named_output or ""
    check_writable(path, layout=arguments.layout)
    if arguments.save_labels is not None:
        check_labels_writable(arguments.save_labels)
    if arguments.dtype not in (None, *ELEMENT_TYPES):
        raise InvalidValue(f"--dtype is one of {', '.join(ELEMENT_TYPES)}")
    tensor = read_file(source, file_options(arguments, {"": source})[""], arguments.shape)
    labels, kind = getattr(tensor, "labels", None), named_by(path)
    if arguments.save_labels is not None:
        if labels is None:
            raise InvalidValue(f"{source} has no labels; leave out --save-labels")
        if arguments.format == "dense" or not (kind and kind.holds_labels):
            tensor = tensor.with_labels(None)
    if isinstance(tensor, Model) and arguments.format is not None:
        tensor = tensor.to_dense()
    elif isinstance(tensor, Model) and (
        arguments.dtype or not (kind and tensor._KIND in kind.write_saved)
    ):
        raise InvalidValue(f"{source} is a model; to multiply it out, add --format dense")
    if arguments.dtype is not None:
        tensor = in_type(tensor, arguments.dtype)
    if arguments.format is not None:
        tensor = in_format(tensor, arguments.format, source)
    write(path, tensor, layout=arguments.layout)
    if arguments.save_labels is not None and labels is not None:
        write_labels(arguments.save_labels, labels)
    heading = model_heading if isinstance(tensor, Model) else report.heading
    print(f"{path}: {heading(tensor)}", file=sys.stderr)


def info(arguments: argparse.Namespace) -> None:
    options = file_options(arguments, {path: path for path in arguments.files})
    for path in arguments.files:
        found = read_file(path, options[path], arguments.shape)
        print((describe_model if isinstance(found, Model) else report.describe_file)(path, found))
    if not arguments.files:
        cpu = processor()
        print(f"tcompiler {__version__}")
        print(f"  processor: {cpu.name}, {cpu.vectors}, {counted(usable_cores(), 'usable core')}")
        print(f"  caches that plans count on: {', '.join(map(format_bytes, cpu.cache_bytes))}")
        print(f"  memory available: {format_bytes(available_bytes())}")
        print(f"  compiled kernels are kept in {cache_folder.folder()}")
