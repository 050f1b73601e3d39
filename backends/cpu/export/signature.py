"""What an exported kernel takes and gives, as its manifest says it."""

from typing import Any, NamedTuple

import numpy as np

from tcompiler.native.memory import DType

DENSE, SPARSE, SYMMETRIC, NUMBER = "dense", "sparse", "symmetric", "number"
ENTRY_POINTS = ("run", "workspace", "prepare", "release", "unsupported")


class Argument(NamedTuple):
    """An operand or a result. An open extent is known by its name."""

    name: str
    kind: str
    dtype: DType
    shape: tuple[int | str, ...]
    # How the program first reads it, or how it assigns it.
    written: str
    # The format that was planned for, if it is sparse.
    format: str | None = None
    # An earlier operand that it must be.
    same_as: str | None = None

    def as_data(self) -> dict[str, Any]:
        return self._asdict() | {"dtype": self.dtype.name}


def argument_from(data: dict[str, Any]) -> Argument:
    known = {field: data[field] for field in Argument._fields if field in data}
    return Argument(**known)._replace(dtype=np.dtype(data["dtype"]), shape=tuple(data["shape"]))


class Signature(NamedTuple):
    program: str
    operands: tuple[Argument, ...]
    results: tuple[Argument, ...]
    # The least and the greatest value of each open extent.
    extents: dict[str, tuple[int, int]]
    most_threads: int

    def as_data(self) -> dict[str, Any]:
        listed = {f: [*map(Argument.as_data, getattr(self, f))] for f in ("operands", "results")}
        return self._asdict() | listed


def signature_from(data: dict[str, Any]) -> Signature:
    operands, results = (tuple(map(argument_from, data[f])) for f in ("operands", "results"))
    extents = {name: (least, most) for name, (least, most) in data["extents"].items()}
    return Signature(data["program"], operands, results, extents, data["most_threads"])
