"""Labels in a file of their own: JSON that maps each mode's name, in order, to a list."""

import json
import os

import numpy as np

from tcompiler.io.compression import split_suffix
from tcompiler.io.file_formats import named_by
from tcompiler.io.problems import Defect, PathName, file_name, naming, quoted
from tcompiler.io.reading import read
from tcompiler.io.replacing import destination
from tcompiler.io.sink import new_file
from tcompiler.io.source import Source
from tcompiler.native.memory import Array, require


def read_labels(path: PathName) -> dict[str, Array]:
    """The labels in a JSON file, or those of the tensor in a file that keeps them."""
    name = file_name(path)
    tensor = read(name) if named_by(name) else None
    with naming(name, "read"):
        if tensor is not None:
            if (labels := getattr(tensor, "labels", None)) is None:
                raise Defect("this tensor has no labels; give a JSON file or a labelled .npz file")
            return dict(labels)
        with open(name, "rb") as file:
            text = Source(name, file, os.fstat(file.fileno()).st_size).seekable().read()
        try:
            lists = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise Defect(f"this is not JSON ({error}); correct it") from None
        if not isinstance(lists, dict):
            raise Defect('expected an object such as {"user": ["Ada", "Bo"], "day": [1, 2]}')
        return {mode: _array(mode, items) for mode, items in lists.items()}


def check_labels_writable(path: PathName) -> None:
    name = file_name(path)
    with naming(name, "write"):
        if not split_suffix(name)[0].endswith(".json"):
            raise Defect("labels are written as JSON; end the name in .json or .json.gz")
        destination(name)


def write_labels(path: PathName, labels: dict[str, Array]) -> None:
    name = file_name(path)
    lists = {
        mode: (array if array.dtype.kind in "iuf" else array.astype(str)).tolist()
        for mode, array in labels.items()
    }
    with naming(name, "write"), new_file(name) as sink:
        sink.file.write(sink.packed(json.dumps(lists).encode() + b"\n"))


def _array(mode: str, items: object) -> Array:
    if isinstance(items, list) and (types := set(map(type, items))) <= {str}:
        require(4 * len(items) * max(map(len, items), default=0), f"the labels of {quoted(mode)}")
        return np.array(items, str)
    if isinstance(items, list) and types <= {int, float}:
        return np.array(items)
    raise Defect(
        f"the labels of {quoted(mode)} are not a list of texts or of numbers; correct them"
    )
