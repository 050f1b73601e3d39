"""Reading the files that a command names, as its flags say."""

import argparse
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tcompiler.algorithms.files import read
from tcompiler.backends.mpi.tensor import DistributedTensor, Shares, shares_of
from tcompiler.cli.arguments import FILE_FLAGS
from tcompiler.cli.targets import by_blocks, ranks_of
from tcompiler.errors import InvalidValue
from tcompiler.io.fields import EXACT_FLOAT_LIMIT
from tcompiler.io.file_formats import FILE_FORMATS, named_by
from tcompiler.io.label_files import read_labels
from tcompiler.io.saved import Saveable
from tcompiler.ir.checks import normal_name
from tcompiler.kernel.ranks import Target
from tcompiler.records import replace
from tcompiler.storage.formats import SYMMETRIC
from tcompiler.storage.symmetric import SymmetricTensor, from_packed, packed_of
from tcompiler.storage.tensor import SparseTensor, copies_of


def file_options(
    arguments: argparse.Namespace, paths: Mapping[str, str]
) -> dict[str, dict[str, Any]]:
    """The options of `read` for each of `paths`, by name.

    A flag may start with `NAME=`. If not, it is for every file of a format that takes it.
    """
    options: dict[str, dict[str, Any]] = {name: {} for name in paths}
    for option, flag in FILE_FLAGS.items():
        spelled = "--" + option.replace("_", "-")
        general: dict[str, Any] = {}
        for text in getattr(arguments, option):
            name, sign, rest = text.partition("=")
            is_named = bool(sign and rest) and normal_name(name) in paths
            try:
                value = flag.parse(rest if is_named else text)
            except argparse.ArgumentTypeError as error:
                raise InvalidValue(f"{spelled}: {error}") from None
            if (options[normal_name(name)] if is_named else general).setdefault(
                option, value
            ) != value:
                raise InvalidValue(f"{spelled} is given twice")
        takers = [name for name, path in paths.items() if len(paths) == 1 or _takes(path, option)]
        if general and not takers:
            raise InvalidValue(f"{spelled} applies to none of the files; write {spelled} NAME=...")
        for name in takers:
            options[name] = general | options[name]
    for each in options.values():
        each |= {"ignore_extra": arguments.ignore_extra, "progress": arguments.progress}
    return options


def read_file(
    path: str,
    options: Mapping[str, Any],
    shape: tuple[int, ...] | None,
    reader: Callable[..., Any] = read,
) -> Any:
    labels = read_labels(options["labels"]) if options.get("labels") is not None else None
    return reader(path, **{**options, "labels": labels, "shape": shape})


def read_tensor(
    path: str, options: Mapping[str, Any], shape: tuple[int, ...] | None, target: Target
) -> Any:
    reader = ranks.read if (ranks := ranks_of(target)) else read
    if isinstance(tensor := read_file(path, options, shape, reader), Saveable):
        raise InvalidValue(
            f"{path} is a model; take a part of it with --variable factor_0, "
            "or multiply it out with: tcompiler convert --format dense"
        )
    return tensor


def _takes(path: str, option: str) -> bool:
    kind = named_by(path)
    if any(option in each.own_options for each in FILE_FORMATS):
        return kind is not None and option in kind.own_options
    return option not in ("labels", "index_base") or kind is None or kind.holds_sparse


def operand_in_type(tensor: Any, dtype: str, target: Target) -> Any:
    """As `in_type`, for a tensor that may be distributed."""
    if tensor.dtype == dtype:
        return tensor
    if isinstance(tensor, DistributedTensor) and tensor.format == SYMMETRIC:
        shares = shares_of(tensor)
        held = replace(shares.held, tensor=replace(shares.held.tensor, dtype=np.dtype(dtype)))
        own = in_type(tensor.local, dtype)
        return DistributedTensor(Shares(shares.world, held, own), symmetric=True)
    return by_blocks(lambda block: in_type(block, dtype), tensor, target)


def in_type(tensor: Any, dtype: str) -> Any:
    """`tensor` with another element type. A float type may round, and nothing else may be lost."""
    if isinstance(tensor, SymmetricTensor):
        return from_packed(in_type(packed_of(tensor), dtype), tensor.ndim, len(tensor))
    is_sparse = isinstance(tensor, SparseTensor)
    old = copies_of(tensor).primary.values if is_sparse else tensor
    if old.dtype == dtype:
        return tensor
    with np.errstate(all="ignore"):
        new = (old if np.dtype(dtype).kind == "c" else old.real).astype(dtype)
        if new.dtype.kind in "fc":
            lost = np.isfinite(old) & ~np.isfinite(new)
            lost |= new.dtype.kind == "f" and old.dtype.kind == "c" and old.imag != 0
        else:
            lost = (new != old) | (new.astype(old.dtype) != old)
    if np.any(lost):
        raise InvalidValue(f"{dtype} cannot hold the value {old[lost][0]}; choose another --dtype")
    if new.dtype.kind in "iu" and old.dtype.kind in "fc" and np.any(abs(old) >= EXACT_FLOAT_LIMIT):
        raise InvalidValue(
            f"values as large as {abs(old).max():.3g} were read as floats, which may have rounded "
            f"them, so they cannot become {dtype}; use a file that declares an integer type"
        )
    if not is_sparse:
        return new
    return SparseTensor(replace(copies_of(tensor).primary, values=new)).with_labels(tensor.labels)
