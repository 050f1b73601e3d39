"""The commands `cp`, `gcp` and `tucker`."""

import argparse
import itertools
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import tcompiler
from tcompiler.algorithms.fitting.blocks import is_sparse, own_block
from tcompiler.algorithms.fitting.team import Team
from tcompiler.algorithms.models.cp import CPModel
from tcompiler.algorithms.models.model import Model
from tcompiler.algorithms.models.plotting import check_plottable
from tcompiler.algorithms.models.tucker import TuckerModel
from tcompiler.backends.mpi.tensor import DistributedTensor
from tcompiler.cli import report
from tcompiler.cli.files import file_options, operand_in_type, read_tensor
from tcompiler.cli.model_report import describe_model
from tcompiler.cli.targets import by_blocks, is_first, ranks_of
from tcompiler.errors import InvalidValue
from tcompiler.io.file_formats import named_by
from tcompiler.io.label_files import read_labels
from tcompiler.io.problems import listed
from tcompiler.io.writing import check_model_writable
from tcompiler.kernel.ranks import Target
from tcompiler.native.memory import Array, require
from tcompiler.planner.reasons import format_seconds
from tcompiler.storage.formats import SYMMETRIC
from tcompiler.storage.labels import checked_labels
from tcompiler.storage.tensor import SparseTensor, sparse

_Labels = dict[str, Array] | None


def decompose(arguments: argparse.Namespace) -> None:
    """Only the options that were given are passed on, so the defaults are the function's."""
    kind = TuckerModel if arguments.command == "tucker" else CPModel
    options = {name: getattr(arguments, name) for name in arguments.options}
    options = {name: value for name, value in options.items() if value is not None}
    options |= {"target": arguments.on, "progress": arguments.progress}
    if writes := is_first(arguments.on):
        _check_paths(arguments, kind)
    if arguments.init not in (None, "random", "svd"):
        options["init"] = kind.load(arguments.init)

    paths = {"X": arguments.input}
    if options.get("mask") not in (None, *_MASKS):
        paths["mask"] = arguments.mask
    for flag in ("labels", "value"):
        # These are not for the mask, unless they say so.
        texts = getattr(arguments, flag)
        texts[:] = [text if text.startswith(("X=", "mask=")) else f"X={text}" for text in texts]
    reading = file_options(arguments, paths)
    X, labels = _labelled_tensor(arguments, reading["X"])
    if "mask" in paths:
        options["mask"] = _mask_in_file(arguments, reading["mask"], X.shape, labels)
    elif "mask" in options:
        options["mask"] = _MASKS[arguments.mask](X, arguments.on)
    if "modes" in options:
        options["modes"] = [_mode(text, labels) for text in arguments.modes]
    _check_same_labels(getattr(options.get("init"), "labels", None), labels, "--init")

    print(f"{arguments.input}: {report.heading(X)}", file=sys.stderr)
    began = time.perf_counter()
    model = getattr(tcompiler, arguments.command)(X, arguments.rank, **options).with_labels(labels)
    seconds = format_seconds(time.perf_counter() - began)
    if writes and arguments.output is not None:
        model.save(arguments.output)
    if writes and arguments.plot is not None:
        model.plot(arguments.plot)
    print(describe_model(arguments.output or "model", model), flush=True)
    hint = "; -o FILE.npz writes the model" * (arguments.output is None)
    print(f"{arguments.command} took {seconds}{hint}", file=sys.stderr)
    if model.interrupted:
        raise KeyboardInterrupt


def _check_paths(arguments: argparse.Namespace, kind: type[Model]) -> None:
    written = {
        "-o": arguments.output,
        "--checkpoint": arguments.checkpoint,
        "--plot": arguments.plot,
    }
    read = {"INPUT": arguments.input, "--mask": getattr(arguments, "mask", None)}
    files = {flag: os.path.realpath(path) for flag, path in (written | read).items() if path}
    for first, second in itertools.combinations(files, 2):
        if first in written and files[first] == files[second]:
            raise InvalidValue(f"{first} and {second} name the same file")
    if arguments.output is not None:
        check_model_writable(arguments.output, kind._KIND)
    if arguments.plot is not None:
        check_plottable(arguments.plot)


def _is_table(path: str, options: dict[str, Any]) -> bool:
    kind = named_by(path)
    return "columns" in (kind.own_options if kind else options)


def _labelled_tensor(arguments: argparse.Namespace, options: dict[str, Any]) -> tuple[Any, _Labels]:
    """The labels come apart from the tensor, as a dense array cannot carry them."""
    labels, shape = None, arguments.shape
    if (
        "labels" in options
        and named_by(arguments.input)
        and not _is_table(arguments.input, options)
    ):
        labels = read_labels(options.pop("labels"))
        shape = shape or tuple(map(len, labels.values()))
    X = read_tensor(arguments.input, options, shape, arguments.on)
    X = X if arguments.dtype is None else operand_in_type(X, arguments.dtype, arguments.on)
    return X, getattr(X, "labels", None) if labels is None else checked_labels(labels, X.shape)


def _mask_in_file(
    arguments: argparse.Namespace, options: dict[str, Any], shape: tuple[int, ...], labels: _Labels
) -> Any:
    """A table lists the observed cells, by the labels of the data."""
    if not _is_table(arguments.mask, options):
        mask = read_tensor(arguments.mask, options, shape, arguments.on)
        _check_same_labels(getattr(mask, "labels", None), labels, "--mask")
        return mask
    if labels is None:
        raise InvalidValue("--mask is a table, and the data has no labels; give --labels FILE")
    options |= {"labels": labels, "columns": options.get("columns") or list(labels)}
    table = (ranks_of(arguments.on) or tcompiler).read(arguments.mask, **options)
    return by_blocks(
        lambda own: sparse(own.coords, own.values != 0, own.shape), table, arguments.on
    )


def _stored(X: Any, target: Target) -> Any:
    if not is_sparse(X):
        raise InvalidValue("--mask stored is for a sparse file; a dense one stores every cell")
    return by_blocks(lambda own: sparse(own.coords, True, own.shape), X, target)


def _finite(X: Any, target: Target) -> Any:
    if is_sparse(X) and all(Team(target).everyones(np.isfinite(own_block(X)[0].values).all())):
        return None
    is_packed = isinstance(X, DistributedTensor) and X.format == SYMMETRIC
    return by_blocks(_finite_cells, X.gather() if is_packed else X, target)


def _finite_cells(X: Any) -> Array:
    if not isinstance(X, SparseTensor):
        mask: Array = np.isfinite(X)
        return mask
    require(math.prod(X.shape), "a mask of every cell")
    mask, gaps = np.ones(X.shape, bool), ~np.isfinite(X.values)
    mask[tuple(column[gaps] for column in X.coords)] = False
    return mask


_MASKS: dict[str, Callable[[Any, Target], Any]] = {"stored": _stored, "finite": _finite}


def _mode(text: str, labels: _Labels) -> int:
    if labels and text in labels:
        return list(labels).index(text)
    try:
        return int(text)
    except ValueError:
        names = f", or among {listed(labels)}" if labels else ""
        raise InvalidValue(f"--modes are numbers from 0{names}, and not {text!r}") from None


def _check_same_labels(theirs: _Labels, ours: _Labels, flag: str) -> None:
    for (name, known), given in zip((ours or {}).items(), (theirs or {}).values(), strict=False):
        if not np.array_equal(known.astype(str), given.astype(str)):
            raise InvalidValue(
                f"{flag} has other labels of {name!r} than the data; "
                "give the data those with --labels FILE"
            )
