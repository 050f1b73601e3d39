"""`write`: from a tensor to a file, whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike

from tcompiler.errors import FileFailure, InvalidType, InvalidValue, MissingFile
from tcompiler.io.file_formats import FILE_FORMATS, Writer
from tcompiler.io.options import Tensor
from tcompiler.io.problems import PathName, file_name, naming
from tcompiler.storage.elements import element_type
from tcompiler.storage.tensor import SparseTensor


def write(path: PathName, tensor: SparseTensor | ArrayLike) -> None:
    """Write a tensor in the format that the suffix names: `.tns`, `.tns.gz` or `.npy`.

    Reading it back gives the same shape, element type and values. A failure changes nothing.
    """
    name = file_name(path)
    with naming(name, "write"):
        writer = _writer(name, sparse=isinstance(tensor, SparseTensor))
        checked = _checked(tensor)
        with _replacing(_destination(name)) as file:
            writer(file, checked)


def check_writable(path: PathName, *, sparse: bool = False) -> None:
    """Refuse now what `write` would refuse later about this path. Nothing is created."""
    name = file_name(path)
    with naming(name, "write"):
        _writer(name, sparse=sparse)
        _destination(name)


def _writer(name: str, *, sparse: bool) -> Writer:
    for kind in FILE_FORMATS:
        for suffix, writer in kind.writers.items():
            if not name.lower().endswith(suffix):
                continue
            if sparse and not kind.holds_sparse:
                raise InvalidType(
                    f"{suffix} holds only dense arrays; call to_dense() first, or write to .tns"
                )
            return writer
    known = ", ".join(sorted(suffix for kind in FILE_FORMATS for suffix in kind.writers))
    raise InvalidValue(f"the suffix names no format that can be written; use one of {known}")


def _checked(tensor: SparseTensor | ArrayLike) -> Tensor:
    if isinstance(tensor, SparseTensor):
        return tensor
    if np.ma.is_masked(tensor):
        raise InvalidType("a file cannot hold a mask; call filled() first")
    try:
        array = np.asarray(tensor)
    except (TypeError, ValueError) as error:
        raise InvalidType(f"the tensor is not an array: {error}") from None
    return array.astype(element_type(array.dtype, f"the {type(tensor).__name__}"), copy=False)


def _destination(name: str) -> Path:
    # A link stays a link: it is the file behind it that is replaced.
    target = Path(os.path.realpath(name))
    if not target.parent.is_dir():
        raise MissingFile(f"there is no folder {target.parent}; create it first")
    if target.exists() and not target.is_file():
        raise FileFailure("this is a folder or a device, not a file; choose another name")
    for place in (target.parent, target):
        if place.exists() and not os.access(place, os.W_OK):
            raise FileFailure(f"{place} is read-only; change its permissions or the path")
    return target


@contextlib.contextmanager
def _replacing(target: Path) -> Iterator[BinaryIO]:
    """A new file that takes the target's place once it is complete and on the disk."""
    # Not from tempfile, whose files only their owner may read.
    temporary = target.with_name(f".tcompiler-{os.urandom(8).hex()}.part")
    try:
        with open(temporary, "xb") as file:
            with contextlib.suppress(OSError):
                shutil.copymode(target, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
